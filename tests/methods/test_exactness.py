"""Ways in which a step goes wrong without any error."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx

import snugfit
from snugfit.chat.examples import Example, Response
from snugfit.engine.batch import Batch
from snugfit.engine.packs import pack_batch

from support.jobs import (
    OFFLINE,
    ONLINE,
    PLAIN_STEP,
    build_trainer,
    relative_error,
    step_gradients,
    train,
)
from support.stock import gradients_of, of_role, sample_logprobs
from support.subwords import byte_tokenizer, write_reciter
from support.tiny import random_rows, stock_logprobs, stock_model, words, write_rows

TARGETS = (1, 3, 20, 100, 1, 20, 3)


def uneven_rows(method):
    """Four rows and a short last step of three. With its stop token, each has one of TARGETS."""
    rng = np.random.default_rng(0)
    rows = []
    for index, count in enumerate(TARGETS):
        text = " " + words(rng.integers(5, 50, count - 1)) if count > 1 else "<eos>"
        rest = {
            "sft": {"completion": text},
            "kto": {"completion": text, "label": index % 2 == 0},
        }.get(method, {"chosen": text, "rejected": " w4 w4"})
        rows.append({"prompt": words(rng.integers(5, 50, 2 + index)), **rest})
    return rows


@pytest.mark.parametrize("method", OFFLINE + ONLINE)
def test_splitting_a_batch_changes_no_gradient(tiny, tmp_path, method, monkeypatch):
    options = PLAIN_STEP | {"lr": 0.125, "max_response_tokens": 100}
    options["data"] = write_rows(tmp_path / "rows.jsonl", uneven_rows(method))
    if method in ONLINE:
        options |= {"samples_per_prompt": 2, "beta": 0.1, "max_response_tokens": 20}
        options["stop_token"] = ["w20", "w21", "w22"]
    results, pack_counts = [], []
    for packs in (1, 2, 4):
        trainer = build_trainer(method, tiny(num_hidden_layers=1), tmp_path, **options)
        pack_counts.append([])

        def split(batch, _budget, _ranks, *more, packs=packs):
            made = pack_batch(batch, 10_000, packs, *more)
            pack_counts[-1].append(sum(len(pack.rows) > 0 for pack in made))
            return made

        monkeypatch.setattr("snugfit.engine.model.pack_batch", split)
        results.append([step_gradients(trainer, step) for step in (1, 2)])
    assert [max(counts) for counts in pack_counts] == [1, 2, 4]
    for steps in results[1:]:
        for (figures, gradients), (expected, whole) in zip(steps, results[0], strict=True):
            assert figures["loss"] == approx(expected["loss"], abs=1e-5)
            assert relative_error(gradients, whole) < 3e-5


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.6, "temperature": 1.5}], ids=str
)
@pytest.mark.parametrize("method", ONLINE)
def test_kl_is_zero_at_the_start_however_it_samples(tiny, tmp_path, method, sampling, caplog):
    options = {"beta": 0.1, "batch_size": 2, "max_response_tokens": 4, **sampling}
    figures, _ = build_trainer(method, tiny(), tmp_path, **options).step(1)
    assert figures["kl"] == approx(0, abs=1e-9)
    assert ("KL are biased" in caplog.text) == ("top_k" in sampling or "top_p" in sampling)


def test_sampled_kl_matches_the_exact_value(tiny, tmp_path):
    first, second = (tiny(vocab_size=10, num_hidden_layers=1, seed=s, gain=0.6) for s in (0, 1))
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "w3 w4"}])
    options = {"samples_per_prompt": 1500, "max_response_tokens": 1, "temperature": 0.8}
    trainer = build_trainer("rloo", first, tmp_path, data=data, batch_size=1, **options)
    optimizer = trainer.optimizers["policy"]
    for name, weight in stock_model(second).state_dict().items():
        optimizer.state.write("master", name, weight)

    with torch.no_grad():
        logits = [stock_model(f)(torch.tensor([[3, 4]])).logits[0, -1] for f in (first, second)]
    reference, policy = ((each / 0.8).log_softmax(0) for each in logits)
    d = policy - reference
    exact = float(policy.exp() @ d)
    error = math.sqrt(policy.exp() @ ((-d).exp() - 1 + d - exact).square() / 1500)
    assert exact > 10 * error
    assert trainer.step(1)[0]["kl"] == approx(exact, abs=3 * error)


@pytest.mark.parametrize("temperature", [0.5, 1.5])
def test_temperature_is_applied_on_every_side(tiny, tmp_path, temperature):
    trainer = build_trainer("ppo", tiny(), tmp_path, temperature=temperature)
    method, model = trainer.method, stock_model(tiny())
    batch = method.sample(trainer.data.training.of_step(1))
    expected = torch.zeros(batch.mask.shape)
    for row, example in zip(expected, batch.examples, strict=True):
        ids = example.responses[0].ids
        row[: len(ids)] = stock_logprobs(model, example.prompt, ids, temperature).detach()
    old, ratios = method.policy.logprobs(batch), []

    def watch(logprobs, old):
        ratios.append((logprobs.detach() - old).exp())
        return {"loss": logprobs.sum()}

    method.policy.backward(batch, watch, old=old)
    for logprobs in (batch.sampler_logprobs, old, method.reference.logprobs(batch)):
        torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.cat(ratios), torch.ones_like(old), atol=1e-5, rtol=0)


def test_temperature_zero_is_refused(tiny):
    with pytest.raises(snugfit.InputError, match="--temperature must be above 0"):
        snugfit.plan("grpo", model=tiny(), temperature=0)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_sampler_and_trainer_agree_also_after_a_large_update(tiny, tmp_path, lora_rank):
    options = {"pin": ["decode_rows=3", "pack_tokens=30"], "log_samples": -1}
    options |= {"lora_rank": lora_rank, "samples_per_prompt": 2, "lr": 0.05}
    result = train("grpo", tiny(), tmp_path, steps=1, **options)
    train("grpo", tiny(), tmp_path / "two", steps=2, **options)
    lines = (tmp_path / "two/run/samples.jsonl").read_text().splitlines()
    samples = [json.loads(line) for line in lines]

    def largest_gap(folder, step):
        own = [sample for sample in samples if sample["step"] == step]
        expected = torch.cat(sample_logprobs(stock_model(folder), own)).detach()
        return (expected - torch.tensor([p for s in own for p in s["logprobs"]])).abs().max()

    assert largest_gap(tiny(), 1) < 1e-4
    assert largest_gap(result.model, 2) < 1e-4
    assert largest_gap(tiny(), 2) > 0.5
    assert result.metrics[0]["logprob_gap"] < 1e-5


@pytest.mark.parametrize("method", ["rloo", "grpo", "ppo"])
def test_in_bf16_the_gap_is_logged_and_nothing_is_clipped(tiny, tmp_path, method):
    options = {"precision": "bf16", "lr": 0, "update_epochs": 2, "samples_per_prompt": 2}
    options["pin"] = ["decode_rows=3", "pack_tokens=30"]
    figures, _ = build_trainer(method, tiny(), tmp_path, **options).step(1)
    assert 0 < figures["logprob_gap"] < 0.05
    assert figures["clipped"] == 0


def test_dropout_is_off_and_stays_in_the_config(tiny, tmp_path):
    peft = pytest.importorskip("peft")
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.5)
    base, adapter = tiny("gpt2", **rates), tmp_path / "adapter"
    settings = peft.LoraConfig(lora_dropout=0.5, init_lora_weights=False, fan_in_fan_out=True)
    peft.get_peft_model(stock_model(base), settings).save_pretrained(adapter)

    for name, model in (("config.json", base), ("adapter_config.json", str(adapter))):
        trainer = build_trainer("ppo", model, tmp_path)
        batch = Batch([Example([3, 4], (Response([5, 6, 7]),))])
        assert torch.equal(*(trainer.method.policy.logprobs(batch) for _ in range(2)))
        assert trainer.step(1)[0]["kl"] == approx(0, abs=1e-9)

        result = train("dpo", model, tmp_path / name, steps=1)
        assert result.metrics[0]["loss"] == approx(math.log(2), abs=1e-6)
        exported = json.loads((result.model / name).read_text())
        assert {exported[key] for key in (rates if model == base else ["lora_dropout"])} == {0.5}


def test_training_receives_exactly_the_sampled_ids(tmp_path):
    tokenizer = byte_tokenizer(["sun", "flower"])
    half_a_character = tokenizer.encode("é", add_special_tokens=False)[0]
    prompt = tokenizer.encode("?")
    sampled = [*tokenizer.convert_tokens_to_ids(["su", "n"]), half_a_character, 1]
    assert len(tokenizer.tokenize("sun")) == 1
    folder = write_reciter(tmp_path / "model", tokenizer, [prompt[-1], *sampled])
    seen = []

    def reward(completions, completion_ids):
        seen.append((completions, completion_ids))
        return [1.0]

    # Every token's advantage is then 1, so the update is that of plain likelihood.
    options = PLAIN_STEP | {"beta": 0, "gae_lambda": 1, "whiten_advantages": False, "top_k": 1}
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "?"}])
    trainer = build_trainer("ppo", folder, tmp_path, data=data, reward=reward, **options)
    _, gradients = step_gradients(trainer)
    assert seen == [(["sun\N{REPLACEMENT CHARACTER}"], [sampled])]
    model = stock_model(folder)
    expected = gradients_of(-stock_logprobs(model, prompt, sampled).mean(), model)
    assert relative_error(of_role(gradients, "policy"), expected) < 1e-4


def test_a_pair_computes_its_prompt_once(tiny, tmp_path):
    rows = random_rows(4, prompt=(10, 10), response=(1, 1))["pairs"]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    trainer = build_trainer("dpo", tiny(), tmp_path, data=data, reference_free=True)
    embedded = []
    embedding = trainer.method.policy.trunk.backbone.stock.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, ids: embedded.append(ids[0].numel()))
    trainer.step(1)
    assert sum(embedded) == 4 * (9 + 2 * 4)  # each branch opens with the prompt's last token


def test_no_method_file_mentions_how_it_is_run():
    files = [*Path(snugfit.__file__).parent.glob("methods/*.py")]
    pattern = re.compile(r"device|cuda|\brank\b|\.ranks\b|micro.?batch", re.IGNORECASE)
    assert len(files) > 8
    assert [file.name for file in files if pattern.search(file.read_text())] == []

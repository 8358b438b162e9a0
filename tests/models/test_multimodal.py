"""A multimodal checkpoint trains on text as it is, held to the whole stock model."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    Mistral3Model,
)

from snugfit import InputError
from snugfit.chat.examples import Example, Response
from snugfit.engine.batch import Batch
from snugfit.export.results import export_run
from snugfit.job.spec import resolve_job
from snugfit.models.source import ModelSource
from snugfit.rollout.sampling import SamplingParams

from support.groups import on_ranks
from support.jobs import PLAIN_STEP, build_trainer, job_options, relative_error, train
from support.multimodal import (
    add_tensors,
    stored_tensors,
    write_whole_model,
)
from support.runs import config_of, run_on, trainer_on
from support.tiny import (
    EOS,
    edit_json,
    stock_logprobs,
    stock_model,
    tiny_config,
    words,
    write_rows,
)

NAMED = ("gemma3", "mistral3", "qwen3_vl")
PROMPT, CHOSEN, REJECTED = [5, 9, 4, 17, 8, 8, 30], [6, 7, 21, 3], [21, 3, 9, 9, 4, 40, 12]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folders = {}

    def folder(family):
        if family not in folders:
            folders[family] = write_whole_model(tmp_path_factory.mktemp(family), family)
        return folders[family]

    return folder


def stock_whole(folder):
    return stock_model(folder, AutoModelForImageTextToText)


def logprobs(model):
    with torch.no_grad():
        return stock_logprobs(model, PROMPT, REJECTED)


def our_logprobs(trainer):
    return trainer.models["policy"].logprobs(Batch([Example(PROMPT, (Response(REJECTED),))]))[0]


def is_text(name):
    return "language_model." in name or "lm_head." in name


@pytest.mark.parametrize(
    ("family", "size"), [*((name, 2) for name in NAMED), ("gemma3", 1), ("qwen3_vl_moe", 1)]
)
def test_a_step_of_dpo_is_the_stock_models_and_leaves_all_else_as_it_was(
    family, size, whole, tmp_path
):
    base = whole(family)
    row = {
        "prompt": words(PROMPT),
        "chosen": f" {words(CHOSEN)}",
        "rejected": f" {words(REJECTED)}",
    }
    data = write_rows(tmp_path / "pair.jsonl", [row])
    changes = {"data": data, "steps": 1, "batch_size": 1, "beta": 0.1, "pin": [f"shards={size}"]}
    run = run_on(size, "dpo", job_options("dpo", base, tmp_path, **changes, **PLAIN_STEP))

    stock = stock_whole(base)
    chosen, rejected = (stock_logprobs(stock, PROMPT, [*r, EOS]).sum() for r in (CHOSEN, REJECTED))
    margin = chosen - rejected
    (-torch.nn.functional.logsigmoid(0.1 * (margin - margin.detach()))).backward()
    trained = dict(stock_whole(run / "model").named_parameters())
    text = {name: weight for name, weight in stock.named_parameters() if is_text(name)}
    moved = {name: (weight - trained[name]).detach() for name, weight in text.items()}
    assert relative_error(moved, {name: weight.grad for name, weight in text.items()}) < 1e-4

    before, after = stored_tensors(base), stored_tensors(run / "model")
    assert after.keys() == before.keys()
    others = [name for name in before if not is_text(name)]
    assert len(others) > 5
    for name in others:
        torch.testing.assert_close(after[name], before[name], rtol=0, atol=0)
    processor = "preprocessor_config.json"
    assert (run / "model" / processor).read_bytes() == Path(base, processor).read_bytes()


def sample(ranks, options):
    trainer = trainer_on(ranks, "grpo", options)
    names = [name for name, _ in trainer.models["policy"].trunk.backbone.named_parameters()]
    rng = np.random.default_rng(0)
    batch = trainer.sampler.sample([Example(PROMPT, ())], 1, SamplingParams(), rng)
    return names, list(batch.responses[0].ids), batch.sampler_logprobs[0]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("family", NAMED)
def test_samples_have_the_stock_logprobs_and_no_tower_is_loaded(family, size, whole, tmp_path):
    options = job_options("grpo", whole(family), tmp_path, pin=[f"shards={size}"])
    names, ids, found = on_ranks(size, sample, options)[0]
    assert not [name for name in names if "vis" in name or "projector" in name]
    expected = stock_logprobs(stock_whole(whole(family)), PROMPT, ids)
    torch.testing.assert_close(found[: len(ids)], expected, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize("family", NAMED)
def test_an_adapter_loads_in_peft_on_the_whole_model_and_merges(family, whole, tmp_path):
    base = whole(family)
    result = train("sft", base, tmp_path, lora_rank=2, lr=0.03)
    adapted = PeftModel.from_pretrained(stock_whole(base), result.model)
    assert all(is_text(name) for name, _ in adapted.named_parameters() if "lora_" in name)
    expected = logprobs(adapted)
    assert (expected - logprobs(stock_whole(base))).abs().max() > 0.1
    ours = our_logprobs(build_trainer("sft", str(result.model), tmp_path / "again"))
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)
    export_run(result.output, tmp_path / "merged", merge=True)
    assert stored_tensors(tmp_path / "merged").keys() == stored_tensors(base).keys()
    torch.testing.assert_close(
        logprobs(stock_whole(tmp_path / "merged")), expected, atol=1e-5, rtol=0
    )


def test_pefts_adapter_with_token_rows_and_a_norm_trains_on_and_loads_there_again(whole, tmp_path):
    base = whole("mistral3")
    settings = LoraConfig(
        target_modules=r".*language_model.*\.(q|down)_proj",
        alpha_pattern={"language_model.layers.1.mlp.down_proj": 30},
        modules_to_save=["language_model.norm"],
        trainable_token_indices={"language_model.embed_tokens": [9, 21]},
        init_lora_weights=False,
    )
    theirs = get_peft_model(stock_whole(base), settings)
    for weight in (weight for weight in theirs.parameters() if weight.requires_grad):
        weight.data += 0.05
    theirs.save_pretrained(tmp_path / "theirs")
    trainer = build_trainer("sft", str(tmp_path / "theirs"), tmp_path, steps=1)
    torch.testing.assert_close(our_logprobs(trainer), logprobs(theirs), atol=1e-5, rtol=0)
    trainer.step(1)
    result = train("sft", str(tmp_path / "theirs"), tmp_path, steps=1)
    again = PeftModel.from_pretrained(stock_whole(base), result.model)
    torch.testing.assert_close(our_logprobs(trainer), logprobs(again), atol=1e-5, rtol=0)


def test_a_reward_model_loads_as_the_stock_classifier(whole, tmp_path):
    result = train("reward", whole("gemma3"), tmp_path, steps=1)
    _, report = AutoModelForSequenceClassification.from_pretrained(
        result.model, output_loading_info=True
    )
    assert not report["missing_keys"]
    assert len(train("reward", str(result.model), tmp_path / "again", steps=1).metrics) == 1


def test_a_head_in_the_files_unties_a_config_that_ties_by_default(tmp_path):
    base = write_whole_model(tmp_path / "base", "mistral3")
    edit_json(tmp_path / "base/config.json", tie_word_embeddings=True)
    ours = our_logprobs(build_trainer("sft", base, tmp_path))
    torch.testing.assert_close(ours, logprobs(stock_whole(base)), atol=1e-5, rtol=0)
    add_tensors(base, {name: None for name in stored_tensors(base) if "lm_head" in name})
    assert ModelSource.find(base).config.tie_word_embeddings


def test_a_head_in_a_lone_file_on_the_hub_unties_it_too(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--maker--whole", "a" * 40
    base = write_whole_model(repository / "snapshots" / commit, "mistral3")
    edit_json(Path(base, "config.json"), tie_word_embeddings=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert not ModelSource.find("maker/whole", commit).config.tie_word_embeddings


def test_the_plans_disk_has_room_for_the_towers(tmp_path):
    base = write_whole_model(tmp_path / "base", "mistral3")
    built = sum(t.nbytes for name, t in stored_tensors(base).items() if "mtp" not in name)
    assert build_trainer("sft", base, tmp_path, save_every=0).plan.disk_bytes == built


def test_the_template_of_a_processor_serves_a_tokenizer_without_one(tmp_path):
    base = write_whole_model(tmp_path / "base", "mistral3")
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    Path(base, "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert ModelSource.find(base).load_tokenizer().chat_template == template
    kept = train("sft", base, tmp_path / "kept", steps=1).model
    other = train("sft", base, tmp_path / "other", steps=1, chat_template=f"w3 {template}").model
    assert (kept / "chat_template.json").exists()
    assert not (other / "chat_template.json").exists()


def test_logits_are_the_whole_models_where_its_text_model_alone_would_cap_them(tmp_path):
    text = tiny_config("gemma3_text", final_logit_softcapping=0.5)
    base = write_whole_model(tmp_path / "base", "gemma3", text, mm_tokens_per_image=4)
    ours = our_logprobs(build_trainer("sft", base, tmp_path))
    torch.testing.assert_close(ours, logprobs(stock_whole(base)), atol=1e-5, rtol=0)


def test_a_whole_model_that_reads_text_otherwise_than_its_decoder_is_refused(
    whole, tmp_path, monkeypatch
):
    stock = Mistral3Model.forward

    def forward(self, *args, **kwargs):
        output = stock(self, *args, **kwargs)
        output.last_hidden_state += 1
        return output

    monkeypatch.setattr(Mistral3Model, "forward", forward)
    with pytest.raises(InputError, match=r"is a mistral3 model.*differ from the stock"):
        resolve_job(config_of("sft", job_options("sft", whole("mistral3"), tmp_path)))

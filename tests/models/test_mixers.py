"""Gemma-4, gpt-oss and latent attention against stock transformers, on one rank and two."""

import numpy as np
import pytest
import torch

from snugfit.chat.examples import Example
from snugfit.rollout.sampling import SamplingParams

from support.groups import on_ranks
from support.jobs import PLAIN_STEP, build_trainer, job_options, relative_error
from support.mixers import MIXERS, write_family
from support.runs import only_the_cpu, read_lines, run_on, trainer_on  # noqa: F401
from support.stock import stock_dpo
from support.tiny import stock_logprobs, stock_model, words, write_rows

PAIRS = [
    ([5, 9, 4, 17, 8, 8, 30], [6, 7], [21, 3, 9, 9, 4, 40, 12]),
    ([11], [14, 25, 16, 33, 34, 49, 3], [8]),
]
PROMPTS = [Example([9]), Example([3 + n * n % 47 for n in range(45)])]
OFFLOADING = ["recompute_blocks=4", "offload_activations=true"]


@pytest.mark.parametrize("name", MIXERS)
def test_dpo_moves_the_exported_weights_as_stock_does(name, tmp_path):
    folder, lr = write_family(tmp_path / "model", name), 0.02
    rows = [
        {"prompt": words(prompt), "chosen": f" {words(chosen)}", "rejected": f" {words(other)}"}
        for prompt, chosen, other in PAIRS
    ]
    plain = {**PLAIN_STEP, "lr": lr, "lr_schedule": "constant", "batch_size": 2, "beta": 0.1}
    plain["data"] = write_rows(tmp_path / "pairs.jsonl", rows)
    start, (losses, expected) = (
        stock_model(folder).state_dict(),
        stock_dpo(stock_model(folder), PAIRS, 2, lr),
    )
    for size, pins in [(1, OFFLOADING), (2, ["shards=2", "recompute_blocks=1"])]:
        options = job_options("dpo", folder, tmp_path / str(size), pin=pins, **plain)
        metrics = read_lines(run_on(size, "dpo", options) / "metrics.jsonl")
        assert [line["loss"] for line in metrics] == pytest.approx(losses, rel=1e-4)
        exported = stock_model(f"{options['output']}/model").state_dict()
        for part in ("", "self_attn", *["sinks"] * (name == "gpt-oss")):
            moves = ({k: w[k] - start[k] for k in start if part in k} for w in (exported, expected))
            assert relative_error(*moves) < 1e-3


def sample(ranks, options):
    sampler = trainer_on(ranks, "grpo", options).sampler
    batch = sampler.sample(PROMPTS, 2, SamplingParams(), np.random.default_rng(0))
    return [(e.prompt, r.ids) for e in batch.examples for r in e.responses], batch.sampler_logprobs


@pytest.mark.parametrize("name", MIXERS)
def test_sampled_log_probabilities_are_stocks(name, tmp_path):
    """Prompts and responses both go round a window's ring, and the one rank is short of pages."""
    folder = write_family(tmp_path / "model", name)
    model, sharded = stock_model(folder), ["shards=2", "generate=shards"]
    for size, limit, pins in [(1, 36, ["cache_tokens=176"]), (2, 6, sharded)]:
        limits = {"max_prompt_tokens": 48, "max_response_tokens": limit}
        options = job_options("grpo", folder, tmp_path, pin=pins, **limits)
        sequences, logprobs = on_ranks(size, sample, options)[0]
        expected = torch.stack([stock_logprobs(model, *each) for each in sequences])
        torch.testing.assert_close(logprobs, expected, atol=2e-4, rtol=0)


def gap_after_an_update(ranks, options):
    trainer = trainer_on(ranks, "grpo", options)
    assert trainer.step(1)[0]["grad_norm"] > 0
    return trainer.step(2)[0]["logprob_gap"]


@pytest.mark.parametrize(("size", "quantize"), [(1, "nf4"), (2, None), (3, "int8")])
def test_absorbing_a_latents_matrix_takes_its_adapter_format_and_shards(size, quantize, tmp_path):
    """Three ranks cut that matrix inside a head."""
    pins = [f"shards={size}", "generate=shards"] * (size > 1)
    changes = {"lora_rank": 4, "quantize": quantize, "pin": pins, "lr": 0.05}
    folder = write_family(tmp_path / "model", "deepseek-v3", first_k_dense_replace=2)
    options = job_options("grpo", folder, tmp_path, max_response_tokens=4, **changes)
    assert max(on_ranks(size, gap_after_an_update, options)) < 1e-4


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("gemma-4 with borrowed keys", [(2, 112, 2, 16), (2, 432, 2, 32)]),
        ("gpt-oss", [(2, 112, 2, 16), (2, 432, 2, 16)]),
        ("glm-4.7-flash", [(1, 432, 1, 40)] * 2),
    ],
)
def test_the_cache_holds_only_windows_and_latents_and_the_plan_counts_that(name, shapes, tmp_path):
    """In pages: a prompt of 6, two responses of 10, and a scratch page. A ring has 2."""
    sizes = {"max_prompt_tokens": 96, "max_response_tokens": 160, "samples_per_prompt": 2}
    sizes["data"] = write_rows(tmp_path / "rows.jsonl", [{"prompt": words([5] * 96)}])
    trainer = build_trainer(
        "grpo", write_family(tmp_path / "model", name), tmp_path, batch_size=1, **sizes
    )
    choices = trainer.plan.choices
    room = choices.cache_tokens, choices.window_tokens, choices.decode_rows
    tensors = list(dict.fromkeys(trainer.sampler.view.new_cache(*room).tensors))
    assert [tensor.shape for tensor in tensors] == shapes
    assert trainer.plan.phases["generate"]["cache"] == sum(tensor.nbytes for tensor in tensors)

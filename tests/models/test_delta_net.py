"""Qwen3.5, whose gated delta net carries a state along each sequence, against stock."""

import functools

import numpy as np
import pytest
import torch
from peft import PeftModel
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoModelForImageTextToText

from snugfit.chat.examples import Example
from snugfit.engine import levers
from snugfit.models.stock_kernels import in_plain_torch
from snugfit.rollout.sampling import SamplingParams

from support import tiny
from support.groups import on_ranks
from support.jobs import (
    PLAIN_STEP,
    assert_same_online_steps,
    build_trainer,
    job_options,
    relative_error,
)
from support.qwen3_5 import TEXT_MODELS, write_qwen3_5
from support.runs import only_the_cpu, read_lines, run_on, trainer_on  # noqa: F401
from support.stock import stock_dpo
from support.tiny import EOS, stock_model, words, write_rows

PAIRS = [
    ([5, 9, 4, 17, 8, 8, 30], [6, 7], [21, 3, 9, 9, 4, 40, 12]),
    ([11], [14, 25, 16, 33, 34, 49, 3], [8]),
    ([13, 44, 7], [20], [5, 5, 19]),
]
PROMPTS = [Example([9]), Example([4, 8]), Example([3 + n * n % 47 for n in range(70)])]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return functools.cache(lambda kind="dense": write_qwen3_5(tmp_path_factory.mktemp(kind), kind))


def whole_model(folder):
    return stock_model(folder, AutoModelForImageTextToText)


def stock_logprobs(*arguments):
    with in_plain_torch():
        return tiny.stock_logprobs(*arguments)


@pytest.mark.parametrize("kind", TEXT_MODELS)
def test_dpo_moves_the_exported_weights_as_stock_does(kind, qwen, tmp_path):
    folder, lr = qwen(kind), 0.02
    rows = [
        {"prompt": words(prompt), "chosen": f" {words(chosen)}", "rejected": f" {words(other)}"}
        for prompt, chosen, other in PAIRS
    ]
    plain = {**PLAIN_STEP, "lr": lr, "lr_schedule": "constant", "batch_size": 3, "beta": 0.1}
    plain["data"] = write_rows(tmp_path / "pairs.jsonl", rows)
    with in_plain_torch():
        start, (losses, expected) = (
            whole_model(folder).state_dict(),
            stock_dpo(whole_model(folder), PAIRS, 2, lr),
        )
    saving = ["recompute_blocks=2", "offload_activations=true", "mlp_chunks=2"]
    for size, pins in [(1, saving), (2, ["shards=2"])]:
        options = job_options("dpo", folder, tmp_path / str(size), pin=pins, **plain)
        metrics = read_lines(run_on(size, "dpo", options) / "metrics.jsonl")
        assert [line["loss"] for line in metrics] == pytest.approx(losses, rel=1e-4)
        exported = whole_model(f"{options['output']}/model").state_dict()
        for part in ("", "self_attn", "in_proj_qkv", "in_proj_a", "in_proj_b", "conv1d", "A_log"):
            moves = ({k: w[k] - start[k] for k in start if part in k} for w in (exported, expected))
            assert relative_error(*moves) < 2e-3, part


def test_peft_loads_the_adapter_of_the_recurrent_layer_and_gives_the_next_loss(qwen, tmp_path):
    prompt, response, _ = PAIRS[0]
    row = {"prompt": words(prompt), "completion": f" {words(response)}"}
    options = {"data": write_rows(tmp_path / "row.jsonl", [row]), "batch_size": 1, "lr": 0.05}
    options |= {"lora_rank": 4, "lora_targets": ["attention"], "lr_schedule": "constant"}
    one, two = (
        run_on(1, "sft", job_options("sft", qwen(), tmp_path / str(steps), steps=steps, **options))
        for steps in (1, 2)
    )
    adapted = PeftModel.from_pretrained(whole_model(qwen()), one / "model")
    assert sum("linear_attn" in n and "lora_B" in n for n, _ in adapted.named_parameters()) == 5
    loss = -stock_logprobs(adapted, prompt, [*response, EOS]).mean().item()
    before, after = (line["loss"] for line in read_lines(two / "metrics.jsonl"))
    assert loss == pytest.approx(after, rel=1e-4) and after < 0.9 * before


def sample(ranks, options):
    sampler = trainer_on(ranks, "grpo", options).sampler
    batch = sampler.sample(PROMPTS, 2, SamplingParams(), np.random.default_rng(0))
    return [(e.prompt, r.ids) for e in batch.examples for r in e.responses], batch.sampler_logprobs


@pytest.mark.parametrize(
    ("kind", "size", "pins"),
    [
        ("dense", 1, ["cache_tokens=176"]),  # so few pages that rows are pre-empted
        ("dense", 2, ["shards=2", "generate=shards"]),
        ("experts", 1, ["decode_rows=3"]),
        ("experts", 2, ["shards=2", "generate=shards"]),
    ],
)
def test_sampled_log_probabilities_are_stocks(kind, size, pins, qwen, tmp_path):
    limits, model = {"max_prompt_tokens": 70, "max_response_tokens": 36}, whole_model(qwen(kind))
    options = job_options("grpo", qwen(kind), tmp_path, pin=pins, **limits)
    sequences, logprobs = on_ranks(size, sample, options)[0]
    expected = torch.stack([stock_logprobs(model, *each) for each in sequences])
    torch.testing.assert_close(logprobs, expected, atol=2e-4, rtol=0)


def gap_after_an_update(ranks, options):
    trainer = trainer_on(ranks, "grpo", options)
    return [trainer.step(step)[0]["logprob_gap"] for step in (1, 2)][1]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "quantize"), [(2, "nf4"), (3, "int8")])
def test_decoding_from_shards_takes_the_adapter_and_the_format(size, quantize, qwen, tmp_path):
    """Three ranks cannot divide the heads, so each keeps them all."""
    pins = [f"shards={size}", "generate=shards"]
    options = job_options(
        "grpo", qwen(), tmp_path, lora_rank=4, quantize=quantize, pin=pins, lr=0.05
    )
    assert max(on_ranks(size, gap_after_an_update, options)) < 1e-4


def test_the_cache_has_a_state_for_each_prompt_and_row_and_the_plan_counts_them(qwen, tmp_path):
    """One prompt, two rows and the scratch slot. States stay in fp32."""
    sizes = {"max_prompt_tokens": 96, "max_response_tokens": 160, "samples_per_prompt": 2}
    sizes["data"] = write_rows(tmp_path / "rows.jsonl", [{"prompt": words([5] * 96)}])
    trainer = build_trainer("grpo", qwen(), tmp_path, batch_size=1, precision="bf16", **sizes)
    choices = trainer.plan.choices
    room = choices.cache_tokens, choices.window_tokens, choices.decode_rows
    states, keys = trainer.sampler.view.new_cache(*room).tensors
    assert states.shape == (1, 4, 4 * 16 * 64 + 3 * 320) and states.dtype == torch.float32
    assert trainer.plan.phases["generate"]["cache"] == states.nbytes + keys.nbytes


@pytest.mark.slow
def test_a_block_compiles_whole_and_once_for_each_kind_of_pass(qwen, tmp_path, monkeypatch):
    """A prefill, a decode step and an update, with packs and waves that differ between steps."""
    options = PLAIN_STEP | {"lr": 0.1, "samples_per_prompt": 3, "pin": "attention=portable"}
    plain, compiled = (build_trainer("grpo", qwen(), tmp_path, **options) for _ in range(2))
    counter = CompileCounterWithBackend("aot_eager")
    whole = functools.partial(torch.compile, backend=counter, fullgraph=True, dynamic=False)
    monkeypatch.setattr(levers, "compiled", functools.cache(whole))
    block = compiled.method.policy.trunk.backbone.blocks[0]
    block.forward = functools.partial(levers._run_compiled, block)
    assert_same_online_steps(compiled, plain)
    assert counter.frame_count == 3

"""`--precision fp8` through the reference, against stock models that round by hand."""

from functools import partial

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from snugfit.cli.main import main
from snugfit.kernels import KernelPlan

from support.fp8 import RoundedLinear, block_linears, rest_in_fp32
from support.jobs import (
    PLAIN_STEP,
    build_trainer,
    job_options,
    relative_error,
    step_gradients,
    train,
)
from support.levers import LEVERS, ppo_options
from support.mixers import write_family
from support.moe import tiny_moe
from support.runs import assert_same_run, failing_at, interrupted, run_on
from support.stock import gradients_of
from support.tiny import EOS, stock_logprobs, stock_model, words, write_rows

FP8 = PLAIN_STEP | {"precision": "fp8"}
FLIPS = 0.01
"""A last bit that differs now and then tips a code over. No rounding at all differs by 0.1."""


@pytest.fixture(autouse=True)
def in_fp32():
    with rest_in_fp32():
        yield


def test_loss_and_gradients_are_those_of_a_stock_model_that_rounds_by_hand(tiny, tmp_path):
    prompt, response = [5, 9, 30, 4], [7, 12, 41, 8, 8, 23]
    row = {"prompt": words(prompt), "completion": f" {words(response)}"}
    data = write_rows(tmp_path / "row.jsonl", [row])
    trainer = build_trainer("sft", tiny(), tmp_path, **FP8, data=data, batch_size=1)
    figures, gradients = step_gradients(trainer)

    def stock_step(model):
        loss = -stock_logprobs(model, prompt, [*response, EOS]).mean()
        return loss.item(), gradients_of(loss, model)

    model = stock_model(tiny())
    assert 0.03 < relative_error(gradients, stock_step(model)[1]) < 0.3
    for layer in block_linears(model):
        layer.forward = partial(lambda own, inputs: RoundedLinear.apply(inputs, own.weight), layer)
    loss, expected = stock_step(model)
    assert figures["loss"] == pytest.approx(loss, rel=1e-5)
    assert relative_error(gradients, expected) < 1e-4


@pytest.mark.parametrize(
    ("family", "lora_rank"), [("gpt2", 4), ("qwen3_moe", 0), ("gpt-oss", 4), ("minimax", 4)]
)
def test_a_family_stays_within_fp8s_error_of_fp32(family, lora_rank, tiny, tmp_path):
    if family == "gpt-oss":
        folder = write_family(tmp_path / "model", family)
    else:
        folder = tiny(family) if family == "gpt2" else tiny_moe(tiny, family)
    (ours, gradients), (theirs, expected) = (
        step_gradients(build_trainer("sft", folder, tmp_path, **options, lora_rank=lora_rank))
        for options in (FP8, PLAIN_STEP)
    )
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=0.02)
    assert 0.03 < relative_error(gradients, expected) < 0.4


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_frozen_weights_rest_in_fp8_and_the_policy_starts_as_its_reference(
    lora_rank, tiny, tmp_path
):
    options = FP8 | {"lora_rank": lora_rank, "pin": "reference=live"}
    trainer = build_trainer("dpo", tiny_moe(tiny), tmp_path, **options)
    frozen = trainer.models["reference"].trunk.backbone
    assert {part.dtype for _, layer in frozen.linears() for part in layer.stored()} == {torch.uint8}
    assert trainer.step(1)[0]["loss"] == pytest.approx(0.693147, abs=1e-5)


@pytest.mark.parametrize(
    "name", [pytest.param("everything", marks=pytest.mark.slow), "streamed under adapters"]
)
def test_levers_change_nothing_in_fp8_either(name, tiny, tmp_path):
    lora_rank, pins = LEVERS[name]
    options = ppo_options(tiny, lora_rank) | FP8
    (ours, gradients), (theirs, expected) = (
        step_gradients(
            build_trainer("ppo", tiny(num_hidden_layers=3), tmp_path, **options, pin=each)
        )
        for each in (pins, [])
    )
    assert ours["reward"] == pytest.approx(theirs["reward"], abs=FLIPS)
    assert relative_error(gradients, expected) < FLIPS


@pytest.mark.slow
@pytest.mark.parametrize(("family", "lora_rank"), [("llama", 4), ("qwen3_moe", 0)])
def test_fused_and_compiled_layers_round_as_they_do_alone(family, lora_rank, tiny, tmp_path):
    whole = partial(torch.compile, backend="aot_eager", fullgraph=True)
    folder = tiny() if family == "llama" else tiny_moe(tiny)
    plain, fused = (
        build_trainer("sft", folder, tmp_path, **FP8 | {"lr": 0.1}, lora_rank=lora_rank)
        for _ in range(2)
    )
    backbone = fused.models["policy"].trunk.backbone
    adapters = ("policy", None) if lora_rank else ()
    backbone.use_kernels(KernelPlan(fused_linears=True, fused_mlp=adapters, fp8=True))
    for block in backbone.blocks:  # the portable attention is not for compiling
        block.mlp.forward = whole(block.mlp.forward)
    for step in (1, 2):  # an adapter starts as nothing
        assert (
            relative_error(step_gradients(fused, step)[1], step_gradients(plain, step)[1]) < FLIPS
        )


@pytest.mark.parametrize("lora_rank", [0, pytest.param(4, marks=pytest.mark.slow)])
def test_a_resumed_run_is_bit_identical(lora_rank, tiny, tmp_path):
    changes = {"precision": "fp8", "rollout_precision": "fp8", "lora_rank": lora_rank, "beta": 0.1}
    changes |= {"steps": 2, "save_every": 1, "max_response_tokens": 4, "samples_per_prompt": 2}
    whole = run_on(1, "grpo", job_options("grpo", tiny(), tmp_path / "whole", **changes))
    options = job_options("grpo", tiny(), tmp_path / "parts", **changes)
    interrupted(1, "grpo", options, 2)
    assert_same_run(run_on(1, "grpo", options, failing_at(1)), whole)


def test_an_adapter_is_exported_for_its_unrounded_base(tiny, tmp_path):
    result = train("sft", tiny(), tmp_path, precision="fp8", lora_rank=4)
    assert main(["export", str(result.output), "--merge", "--to", str(tmp_path / "merged")]) == 0
    expected = PeftModel.from_pretrained(stock_model(tiny()), result.model).merge_and_unload()
    merged = load_file(tmp_path / "merged/model.safetensors")
    assert relative_error(merged, expected.state_dict()) < 1e-6

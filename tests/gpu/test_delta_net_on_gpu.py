"""Qwen3.5's tuned path (fla, compiled blocks, CUDA graphs) against its portable one."""

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from snugfit.kernels import delta_rule_ops
from snugfit.kernels.delta_rule import DeltaSizes
from snugfit.kernels.ops import WORKSPACES
from snugfit.kernels.segments import segment_table
from snugfit.models.rows import PackedSequence, Tree
from snugfit.rollout.sampling import SamplingParams

from support.compiling import compiled_or_not
from support.jobs import (
    PLAIN_STEP,
    assert_same_online_steps,
    build_trainer,
    masters,
    relative_error,
)
from support.qwen3_5 import write_qwen3_5
from support.tiny import random_rows, write_rows

pytestmark = pytest.mark.gpu

WIDE_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


@pytest.fixture(autouse=True)
def no_search(monkeypatch):
    monkeypatch.delattr("triton.runtime.Autotuner._bench")


def cramped_trainer(kind, folder, *pins, **options):
    model = write_qwen3_5(folder / "model", kind, **WIDE_HEADS)
    data = write_rows(folder / "long.jsonl", random_rows(24, prompt=(1, 300))["prompts"])
    options |= {"data": data, "max_prompt_tokens": 300, "max_response_tokens": 40}
    options |= {"pin": ["cache_tokens=480", "decode_rows=5", *pins], "samples_per_prompt": 3}
    return build_trainer("grpo", model, folder, **options)


@compiled_or_not
def test_in_bf16_fla_samples_and_learns_as_the_portable_path_does(compiling, tmp_path):
    tuned = cramped_trainer("dense", tmp_path, compiling, precision="bf16", **PLAIN_STEP)
    rounded, exact = (
        cramped_trainer("dense", tmp_path, "attention=portable", precision=each, **PLAIN_STEP)
        for each in ("bf16", "fp32")
    )
    assert tuned.plan.choices.graphs
    compiled_by_proof = counters["stats"]["unique_graphs"]

    prompts = tuned.data.training.of_step(1)
    batch = tuned.sampler.sample(prompts, 3, SamplingParams(), np.random.default_rng(0))
    expected = exact.method.policy.logprobs(batch)
    rounding = (rounded.method.policy.logprobs(batch) - expected).abs().mean()
    assert (batch.sampler_logprobs - expected).abs().mean() < 2 * rounding

    def gradients(trainer):
        before, policy = masters(trainer), trainer.method.policy
        policy.backward(batch, lambda logprobs: {"loss": logprobs.sum() / batch.mask.sum()})
        policy.step()
        return {name: before[name] - after for name, after in masters(trainer).items()}

    assert relative_error(gradients(tuned), gradients(exact)) < 0.1
    assert counters["stats"]["unique_graphs"] == compiled_by_proof


@compiled_or_not
def test_in_fp32_the_steps_with_experts_are_the_portable_paths(compiling, tmp_path):
    options = PLAIN_STEP | {"lr": 0.1, "lora_rank": 8}
    tuned = cramped_trainer("experts", tmp_path, compiling, **options)
    assert tuned.plan.choices.graphs
    portable = cramped_trainer("experts", tmp_path, "attention=portable", **options)
    assert_same_online_steps(tuned, portable)


@pytest.mark.parametrize("lengths", [[(96, [8096])], [(1, [7])] * 1024, [(30, [2] * 17)] * 128])
def test_no_division_of_a_pack_takes_more_than_the_declared_workspace(lengths):
    sizes = DeltaSizes(key_heads=16, key_dim=128, value_heads=32, value_dim=128, taps=4)
    row = PackedSequence.of([Tree([0] * stem, [[0] * n for n in some]) for stem, some in lengths])
    shapes = [(8192, 8192), (8192, 32), (8192, 32), (8192, 4), (8192, 32, 128)]
    tensors = [torch.rand(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
    tensors[1] = -tensors[1].float()
    triton = trains_filters = True
    arguments = tensors, segment_table(row.segments), list(sizes), triton, trains_filters
    torch.cuda.reset_peak_memory_stats()
    grads = delta_rule_ops._backward(*arguments)
    in_passing = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert all(grad.isfinite().all() for grad in grads)
    assert in_passing <= sum(WORKSPACES["snugfit::delta_rule_backward"](*arguments))

"""Qwen3.5's tuned path (fla, compiled blocks, CUDA graphs) against its portable one."""

import pytest
import torch
from torch._dynamo.utils import counters

from snugfit.kernels import delta_rule_ops
from snugfit.kernels.delta_rule import DeltaSizes
from snugfit.kernels.ops import WORKSPACES
from snugfit.kernels.segments import segment_table
from snugfit.models.rows import PackedSequence, Tree

from support.jobs import PLAIN_STEP, build_trainer, relative_error, step_gradients
from support.qwen3_5 import write_qwen3_5
from support.tiny import random_rows, write_rows

pytestmark = pytest.mark.gpu

WIDE_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


@pytest.fixture(autouse=True)
def no_search(monkeypatch):
    monkeypatch.delattr("triton.runtime.Autotuner._bench")


@pytest.mark.parametrize(
    ("kind", "precision", "tolerance"), [("dense", "bf16", 0.1), ("experts", "fp32", 1e-3)]
)
def test_the_tuned_path_gives_the_portable_ones_gradients(kind, precision, tolerance, tmp_path):
    folder = write_qwen3_5(tmp_path / "model", kind, **WIDE_HEADS)
    rows = random_rows(24, prompt=(1, 200), response=(1, 200))["pairs"]
    options = PLAIN_STEP | {"data": write_rows(tmp_path / "long.jsonl", rows), "batch_size": 24}
    options |= {"max_prompt_tokens": 200, "max_response_tokens": 202, "precision": precision}
    portable = build_trainer("dpo", folder, tmp_path, **options, pin="attention=portable")
    tuned = build_trainer("dpo", folder, tmp_path, **options)
    assert tuned.plan.choices.tuned and tuned.plan.choices.compile
    assert relative_error(step_gradients(tuned)[1], step_gradients(portable)[1]) < tolerance


@pytest.mark.parametrize(
    ("kind", "precision", "gap"), [("dense", "bf16", 3e-3), ("experts", "fp32", 1e-4)]
)
def test_graphs_sample_what_the_trainer_scores_and_nothing_compiles_again(
    kind, precision, gap, tmp_path
):
    folder = write_qwen3_5(tmp_path / "model", kind, **WIDE_HEADS)
    data = write_rows(tmp_path / "long.jsonl", random_rows(24, prompt=(1, 300))["prompts"])
    options = {"data": data, "max_prompt_tokens": 300, "max_response_tokens": 40, "lora_rank": 8}
    options |= {"precision": precision, "pin": ["cache_tokens=480", "decode_rows=5"]}
    trainer = build_trainer("grpo", folder, tmp_path, **options, samples_per_prompt=3)
    assert trainer.plan.choices.compile and trainer.plan.choices.graphs
    compiled_by_proof = counters["stats"]["unique_graphs"]
    assert max(trainer.step(step)[0]["logprob_gap"] for step in range(1, 5)) < gap
    assert counters["stats"]["unique_graphs"] == compiled_by_proof


@pytest.mark.parametrize("lengths", [[(96, [8096])], [(1, [7])] * 1024, [(30, [2] * 17)] * 128])
def test_no_division_of_a_pack_takes_more_than_the_declared_workspace(lengths):
    sizes = DeltaSizes(key_heads=16, key_dim=128, value_heads=32, value_dim=128, taps=4)
    row = PackedSequence.of([Tree([0] * stem, [[0] * n for n in some]) for stem, some in lengths])
    shapes = [(8192, 8192), (8192, 32), (8192, 32), (8192, 4), (8192, 32, 128)]
    tensors = [torch.rand(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
    tensors[1] = -tensors[1].float()
    arguments = tensors, segment_table(row.segments), list(sizes), True
    torch.cuda.reset_peak_memory_stats()
    grads = delta_rule_ops._backward(*arguments)
    in_passing = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert all(grad.isfinite().all() for grad in grads)
    assert in_passing <= sum(WORKSPACES["snugfit::delta_rule_backward"](*arguments))

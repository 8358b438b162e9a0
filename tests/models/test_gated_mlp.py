"""Fused MLPs, which a GPU compiles, run here uncompiled."""

from unittest.mock import patch

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from transformers.models.llama.modeling_llama import LlamaMLP

from snugfit.kernels import KernelPlan
from snugfit.kernels.gated import gated_matmul
from snugfit.models.backbone import Backbone
from snugfit.models.layers.mlp import GatedMlp

from support.jobs import PLAIN_STEP, assert_same_online_steps, build_trainer
from support.tiny import tiny_config

UNFUSED = {"pin": "attention=portable"}  # on a GPU, a trainer would fuse its MLPs itself


def first_mlp(family="llama", **changes):
    return Backbone(tiny_config(family, **changes), torch.float32).layers[0].feed_forward


@pytest.mark.parametrize(
    ("family", "changes", "activation"),
    [
        ("llama", {}, "silu"),
        ("gemma2", {}, "gelu_tanh"),
        ("llama", {"hidden_act": "gelu_new"}, "gelu_tanh"),
        ("llama", {"hidden_act": "gelu"}, None),
        ("llama", {"hidden_act": "relu2"}, None),
        ("llama", {"mlp_bias": True}, None),
        ("bitnet", {}, None),  # which has a norm inside
        ("phi3", {}, None),
        ("opt", {}, None),
        ("gpt2", {}, None),
    ],
)
def test_only_the_usual_gated_mlp_is_recognised(family, changes, activation):
    assert first_mlp(family, **changes).activation == activation


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x).clamp(max=1000)) * m.up_proj(x)),
        lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x)) * m.up_proj(x).clamp(max=1000)),
        lambda m, x: m.down_proj(m.act_fn(m.up_proj(x)) * m.gate_proj(x)),
        lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x)) * m.up_proj(x)) * 1.01,
        lambda m, x, routing: None,
    ],
    ids=["clamped gates", "clamped values", "swapped", "scaled", "another argument"],
)
def test_the_same_layers_put_together_otherwise_are_left_alone(forward, monkeypatch):
    monkeypatch.setattr(LlamaMLP, "forward", forward)
    assert first_mlp().activation is None


@pytest.mark.parametrize(("family", "lora_rank"), [("llama", 4), ("gemma2", 20), ("qwen3", 40)])
def test_fusing_changes_no_sample_and_no_gradient(family, lora_rank, tiny, tmp_path):
    options = PLAIN_STEP | {"lr": 0.1, "lora_rank": lora_rank, "beta": 0.1, "samples_per_prompt": 3}
    options |= UNFUSED
    plain, fused = (build_trainer("grpo", tiny(family), tmp_path, **options) for _ in range(2))
    backbone = fused.method.policy.trunk.backbone
    names = list(backbone.state_dict())
    backbone.use_kernels(KernelPlan(fused_mlp=("policy", None)))
    assert all(isinstance(block.mlp, GatedMlp) for block in backbone.blocks)
    assert list(backbone.state_dict()) == names
    assert_same_online_steps(fused, plain)


def test_a_fused_mlp_keeps_two_wide_tensors_as_the_plan_counts(tiny, tmp_path):
    pytest.importorskip("triton")
    trainer = build_trainer("sft", tiny(), tmp_path, lora_rank=4, **UNFUSED)
    backbone = trainer.method.policy.trunk.backbone
    backbone.use_kernels(KernelPlan(triton=True, fused_mlp=("policy", None)))
    backbone.context.adapter = "policy"
    mlp, shapes = backbone.blocks[0].mlp, []
    width, hidden = mlp.up_proj.weight.shape
    with saved_tensors_hooks(lambda tensor: shapes.append(tensor.shape), lambda _: None):
        mlp(mlp.up_proj.weight.new_ones(1, 7, hidden))
    assert shapes.count((7, width)) == 2


@pytest.mark.parametrize(("adapter", "launches"), [(None, 1), ("policy", 0)])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@torch.no_grad()
def test_a_decode_step_gates_within_its_matmul_unless_adapted(
    family, adapter, launches, tiny, tmp_path
):
    pytest.importorskip("triton")
    trainer = build_trainer("sft", tiny(family), tmp_path, lora_rank=4, **UNFUSED)
    backbone = trainer.method.policy.trunk.backbone
    block, backbone.context.adapter = backbone.blocks[0], adapter
    block.mlp.up_proj.lora_B["policy"].normal_()
    hidden = torch.randn(1, 5, block.mlp.up_proj.in_features).to(block.mlp.up_proj.weight)
    expected = block.mlp(hidden)
    backbone.use_kernels(KernelPlan(triton=True, fused_decode=True))
    backbone.context.decoding = True
    with patch("snugfit.models.layers.mlp.gated_matmul", side_effect=gated_matmul) as launch:
        torch.testing.assert_close(block.mlp(hidden), expected)
    assert launch.call_count == launches


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_in_16_bits_a_new_adapter_changes_no_bit(family, tiny, tmp_path):
    pytest.importorskip("triton")
    trainer = build_trainer("sft", tiny(family), tmp_path, lora_rank=4, **UNFUSED)
    backbone = trainer.method.policy.trunk.backbone.half()
    backbone.use_kernels(KernelPlan(triton=True, fused_mlp=("policy", None)))
    mlp = backbone.blocks[0].mlp
    hidden = torch.randn(1, 70, mlp.up_proj.in_features).to(mlp.up_proj.weight)
    backbone.context.adapter = "policy"
    adapted = mlp(hidden)
    backbone.context.adapter = None
    assert torch.equal(mlp(hidden), adapted)

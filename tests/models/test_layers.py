"""Layer descriptions, weight formats and the plan's kernels: each is said once, and obeyed."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaAttention
from transformers.models.smollm3.modeling_smollm3 import SmolLM3Attention

from snugfit.chat.examples import Example
from snugfit.kernels.formats import QuantisedFormat, weight_format
from snugfit.models.attention import AttentionParams, TorchAttention
from snugfit.models.backbone import Backbone
from snugfit.models.families import choose_path
from snugfit.models.layers.attention import Attention
from snugfit.models.layers.experts import Experts
from snugfit.models.layers.mlp import MLP
from snugfit.models.rows import PackedSequence, Tree
from snugfit.rollout.sampling import SamplingParams

from support.jobs import build_trainer
from support.tiny import stock_greedy, stock_model, tiny_config

LATE_EXPERTS = {"first_k_dense_replace": 3, "n_routed_experts": 4, "num_experts_per_tok": 2}


def layers_of(family, **changes):
    return Backbone(tiny_config(family, num_hidden_layers=5, **changes), torch.float32).layers


@pytest.mark.parametrize(
    ("family", "changes", "kinds"),
    [
        ("llama", {}, [0, 0, 0, 0, 0]),
        ("gpt2", {}, [0, 0, 0, 0, 0]),  # though each layer has its own scale
        ("gemma2", {}, [0, 1, 0, 1, 0]),
        ("smollm3", {}, [0, 0, 0, 3, 0]),  # the fourth has no RoPE
        ("glm4_moe", LATE_EXPERTS, [0, 0, 0, 3, 3]),
    ],
)
def test_blocks_of_one_kind_have_equal_descriptions(family, changes, kinds):
    layers = layers_of(family, **changes)
    assert list(map(layers.index, layers)) == kinds
    assert set(pickle.loads(pickle.dumps(layers))) == set(layers)


def test_a_description_says_what_a_layer_caches_and_how_it_shards():
    dense, *_, sparse = layers_of("glm4_moe", **LATE_EXPERTS)
    assert (type(dense.feed_forward), dense.static) == (MLP, True)
    routed = sparse.feed_forward
    assert (type(routed), routed.count, routed.active, sparse.static) == (Experts, 4, 2, True)
    assert routed.parallel.rowwise == "mlp.shared_experts.down_proj"

    layer = layers_of("llama")[0]
    assert layer.mixer.cache_shape(64, 8) == (2, 64, 2, 16)
    assert layer.mixer.cache_shape(64, 8, shards=3) == (2, 64, 1, 16)
    for shards, group, rowwise in [
        (2, 1, ["self_attn.o_proj", "mlp.down_proj"]),
        (3, 1, ["mlp.down_proj"]),
        (2, 32, ["self_attn.o_proj"]),
    ]:
        splits = layer.tensor_parallel(shards, lambda columns, group=group: group)
        assert [split.rowwise for split in splits] == rowwise


def test_the_comparison_sees_a_kind_of_layer_that_first_comes_late(monkeypatch):
    config, stock_forward = tiny_config("smollm3", num_hidden_layers=8), SmolLM3Attention.forward
    assert not choose_path(config, "some/model").general

    def forward(self, hidden_states, **kwargs):
        mixed = hidden_states if self.use_rope else hidden_states.cumsum(1)
        return stock_forward(self, mixed, **kwargs)

    monkeypatch.setattr(SmolLM3Attention, "forward", forward)
    assert "differ from the stock ones" in choose_path(config, "some/model").general


@dataclasses.dataclass(frozen=True)
class RoomyAttention(Attention):
    """A new kind of mixer, which no table lists."""

    precedence = 1

    @classmethod
    def describe(cls, block, config):
        is_marked = getattr(getattr(block, "self_attn", None), "roomy", False)
        return super().describe(block, config) if is_marked else None

    def cache_shape(self, tokens, *rest):
        return super().cache_shape(tokens + 16, *rest)


def test_a_new_kind_of_mixer_needs_only_its_class(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(LlamaAttention, "roomy", property(lambda m: m.layer_idx), raising=False)
    model = tiny(rms_norm_eps=2e-6)  # traces are kept by config, and this one is no plain Llama
    sampler = build_trainer("grpo", model, tmp_path, max_response_tokens=6).sampler
    assert [cache.shape[1] for cache in sampler.view.new_cache(32, 0, 1).tensors] == [32, 48]
    prompt, greedy = Example([5, 9, 4]), SamplingParams(top_k=1)
    (response,) = sampler.sample([prompt], 1, greedy, np.random.default_rng(0)).responses
    assert list(response.ids) == stock_greedy(stock_model(model), prompt.prompt, 6)


def test_position_ids_have_no_say_in_the_mask():
    row = PackedSequence.of([Tree([3, 4, 5], [[6, 7, 8], [9, 10]])])
    three_axes = dataclasses.replace(row, position_ids=np.zeros((3, 8), np.int64))
    states, windowed = torch.randn(3, 1, 2, 8, 4), AttentionParams(1.0, 2, None)
    outputs = (
        TorchAttention(r, states.device).attend(*states, windowed) for r in (row, three_axes)
    )
    assert torch.equal(*outputs)


class Fp8(QuantisedFormat):
    """A new format, which no table lists, with a scale for each row."""

    name, codes_per_byte, scale_bytes = "test-fp8", 1, 4

    def group_size(self, columns):
        return columns

    def quantise(self, weight, group):
        scales = weight.float().abs().amax(1, keepdim=True) / 448
        return (weight / scales).to(torch.float8_e4m3fn), scales

    def dequantise(self, codes, scales, out, triton):
        out.copy_(codes.float() * scales)


@pytest.mark.parametrize("name", [None, "int8", "nf4", "test-fp8"])
@pytest.mark.parametrize("shape", [(6, 128), (3, 6, 48)], ids=["linear", "experts"])
def test_a_format_holds_a_weight_in_the_bytes_that_it_says(name, shape):
    stored_as, weight = weight_format(name), torch.randn(shape).bfloat16()
    stored = stored_as.pack(weight, shape[-1])
    assert [tensor.shape for tensor in stored] == list(stored_as.stored_shapes(shape).values())
    assert sum(tensor.nbytes for tensor in stored) == stored_as.nbytes(shape, 2)
    assert (stored_as.unpack(stored, weight.dtype) - weight).norm() < 0.12 * weight.norm()


def test_a_new_format_multiplies_forward_and_backward():
    backbone = Backbone(tiny_config(), torch.float32, quantize="test-fp8")
    layer = backbone.blocks[0].mlp.up_proj
    stored = layer.format.pack(torch.randn(96, 48), 48)
    layer.weight, layer.scales = (torch.nn.Parameter(tensor, False) for tensor in stored)
    weight = layer.format.unpack(stored, torch.float32)

    inputs = torch.randn(1, 3, 48, requires_grad=True)
    outputs = layer(inputs)
    torch.testing.assert_close(outputs, inputs @ weight.T)
    outputs.sum().backward()
    torch.testing.assert_close(inputs.grad, weight.sum(0).expand_as(inputs))

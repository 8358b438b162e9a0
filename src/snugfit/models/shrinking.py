"""A small copy of any family's config, which still has every kind of its layers."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers.initialization import no_init_weights

from snugfit.models.layers import signature
from snugfit.models.stock import stock_model
from snugfit.models.weights import named_generator

VOCABULARY = 50
WINDOW = 3
_MOST_WEIGHTS = 100_000_000
_NARROW = 256
"""A model no wider than this keeps its width and its heads."""

# Sizes on which no other depends, by a pattern for their names, with the most that each may be.
_LIMITS = {
    r".*(intermediate|ffn|feed_forward|inner).*|dff|dim_ff|.*_embed_dim|.*embedding_size": 64,
    r".*_rank|hc_lowrank|.*d_state|.*state_size|hidden_size_per_layer_input": 16,
    r"(mamba_)?chunk_size": 8,
    r"(moe_)?num_experts|n_routed_experts|num_local_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|n_group|num_expert_group": 2,
    r"linear_num(_value)?_heads|index(er)?_n(um)?_heads": 2,
    r"topk_group|linear_num_key_heads|(mamba_)?n_groups|o_groups": 1,
    r"sliding_window(_size)?|attention_chunk_size|(attention_)?window_size": WINDOW,
    r"local_attention": 2 * WINDOW,
    r"attn_logit_softcapping": 2.0,
    r".*vocab(_size.*)?(?<!divisible_by)": VOCABULARY,
}
_DEPTHS = r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers|num_blocks|depth"
_HEADS = r"(swa_)?num_attention_heads(_per_layer)?|n_heads?|num_heads|.*attention_heads"
_KEY_HEADS = r"(swa_)?num_(key_value|kv|global_key_value)_heads|kv_n_heads|num_query_groups"
_WIDTHS = r"hidden_size|d_model|n_embd|emb(edding)?_dim|lru_width|attention_hidden_size"
_FOUR_HEADS = ("codegen", "diffllama")


def shrink(config: Any) -> Any:
    """With as few of its first layers as show every kind."""
    depth = getattr(config, "num_hidden_layers", 0)
    deep = narrowed(config, depth)
    kinds = _kinds(deep)
    fewest = max(2, 1 + max(map(kinds.index, kinds), default=depth))
    for layers in (layers for layers in (fewest, 3 * fewest) if layers < depth):
        with suppress(Exception):  # some other setting names a later layer
            shallow = narrowed(config, layers)
            shallow.validate()
            if set(_kinds(shallow)) == set(kinds):  # else a kind depends on the depth
                return shallow
    return deep


def narrowed(config: Any, layers: int) -> Any:
    """The first `layers` layers, with heads as wide as before and all else small."""
    depth = getattr(config, "num_hidden_layers", 0)
    varying = config.per_layer_attributes or set()
    small = copy.deepcopy(config.per_layer_config[0] if varying else config)
    changes = dict(_changes(small, depth, layers))
    vars(small).update(changes)
    if varying := varying - changes.keys():
        own = enumerate(config.per_layer_config[:layers])
        small.per_layer_config = {i: {key: getattr(c, key) for key in varying} for i, c in own}
    parts = {name: part for name in small.sub_configs if (part := getattr(small, name))}
    for name, part in parts.items():
        setattr(small, name, narrowed(part, 1))
    before, after = (getattr(c.get_text_config(), "hidden_size", 0) for c in (config, small))
    for name, part in parts.items():  # where another part meets the text model
        for key, value in vars(part).items():
            if re.search("size|dim", key) and value == before:
                vars(getattr(small, name))[key] = after
    return small


def small_model(build: Callable[[], Any]) -> Any:
    """Builds a model that should be small, with weights under which each of its parts matters."""
    with torch.device("meta"), no_init_weights():
        if sum(map(torch.numel, build().parameters())) > _MOST_WEIGHTS:
            raise ValueError("its config cannot be shrunk")
    model = build()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.is_floating_point():
                scale = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1
                weight.normal_(std=scale, generator=named_generator(0, name))
                weight += weight.ndim == 1 and name.endswith("weight")
    return model.eval()


def _kinds(config: Any) -> list[tuple[Any, ...]]:
    """Of each block, if the model has one list of them."""
    with torch.device("meta"), no_init_weights():
        stock = stock_model(config, torch.float32, "eager")
    depth = getattr(config, "num_hidden_layers", 0)
    lists = (m for m in stock.modules() if isinstance(m, nn.ModuleList) and len(m) == depth)
    return [(*signature(block, config, i),) for i, block in enumerate(next(lists, ()))]


def _changes(config: Any, depth: int, layers: int) -> Iterator[tuple[str, Any]]:
    settings = vars(config)
    limits = _LIMITS | {_DEPTHS: layers or 1} | _width_limits(config)
    for key, value in settings.items():
        limit = next((most for keys, most in limits.items() if re.fullmatch(keys, key)), None)
        if isinstance(value, list | tuple) and len(value) == depth:
            yield key, [each if limit is None else min(each, limit) for each in value[:layers]]
        elif isinstance(value, list) and re.search("layer_ids|_layers$|_idxs", key):
            yield key, [index for index in value if not isinstance(index, int) or index < layers]
        elif re.fullmatch(r"(pad|bos|eos|decoder_start)_token_id", key) and value is not None:
            yield key, 0
        elif key == "vocab_size":  # a toy's may be too small for the comparison's tokens
            yield key, VOCABULARY
        elif type(value) in (int, float) and limit is not None:
            yield key, min(value, limit)
    if shared := settings.get("num_kv_shared_layers"):  # counted from the end
        yield "num_kv_shared_layers", max(0, shared - (depth - layers))
    if settings.get("attention_types"):
        yield "attention_types", [[config.attention_layers[:layers], 1]]


def _width_limits(config: Any) -> dict[str, int]:
    """The width, and the sizes that must agree with it."""
    settings, width = vars(config), getattr(config, "hidden_size", 0)
    if not isinstance(width, int) or width <= _NARROW:
        return {}

    def first(keys: str) -> Any:
        found = (v for k, v in settings.items() if type(v) is int and re.fullmatch(keys, k))
        return next(found, None)

    heads, few = first(_HEADS) or width // 64, 4 if config.model_type in _FOUR_HEADS else 2
    small = few * (first("head_dim") or min(width // heads, _NARROW))
    limits = {_HEADS: few, _KEY_HEADS: few if first(_KEY_HEADS) == heads else few // 2}
    if expansion := first("(mamba_)?expand"):  # a state-space layer's heads fill its inner width
        inner, head = expansion * small, first("mamba_d_head|mamba_head_dim|head_dim") or small
        limits = {"mamba_d_ssm": inner, "(mamba_(n|num)|num)_heads": inner // head} | limits
    if "attention_head_dim" in settings:  # Zamba attends over its state beside the embedding
        limits |= {"attention_hidden_size": 2 * small, "attention_head_dim": small}
        limits |= {"n_mamba_heads": 2, "mamba_headdim": small, "kv_channels": small // 2}
    return limits | {_WIDTHS: small}

"""Which linear layers of a family can run tensor-parallel, exchanging once per pair."""

from enum import Enum, auto

from snugfit.models.backbone import Backbone
from snugfit.planner.storage import group_size

# In these, nothing between the layers of a pair mixes heads or channels.
_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text")
_Pair = tuple[tuple[str, ...], str]
_ATTENTION: dict[str, _Pair] = {
    **dict.fromkeys(_LLAMA_LIKE, (("q_proj", "k_proj", "v_proj"), "o_proj")),
    "opt": (("q_proj", "k_proj", "v_proj"), "out_proj"),
}
_MLP: dict[str, _Pair] = {
    **dict.fromkeys(_LLAMA_LIKE, (("gate_proj", "up_proj"), "down_proj")),
    "opt": (("fc1",), "fc2"),
    "gpt2": (("c_fc",), "mlp.c_proj"),
}


class Side(Enum):
    OPENS = auto()
    """Split by outputs: a rank computes its own heads or channels."""
    CLOSES = auto()
    """Split by inputs: the ranks' results are summed."""


def opening_layers(backbone: Backbone) -> list[tuple[str, ...]]:
    """The names of layers that read the same input, where the family is known."""
    family = backbone.stock.config.model_type
    return [pairs[family][0] for pairs in (_ATTENTION, _MLP) if family in pairs]


def splits_heads(backbone: Backbone, shards: int) -> bool:
    _, kv_heads, _ = backbone.attention_sizes
    pair = _ATTENTION.get(backbone.stock.config.model_type)
    return kv_heads % shards == 0 and _divides(backbone, pair, shards)


def tensor_parallel_sides(backbone: Backbone, shards: int) -> dict[str, Side]:
    """By projection name. One that is not listed is split by outputs, which are then gathered."""
    family = backbone.stock.config.model_type
    pairs = [_ATTENTION[family]] if splits_heads(backbone, shards) else []
    if _divides(backbone, _MLP.get(family), shards):
        pairs.append(_MLP[family])
    sides = {}
    for name, _ in backbone.projections():
        for opening, closing in pairs:
            if name.endswith(opening):
                sides[name] = Side.OPENS
            elif name.endswith(closing):
                sides[name] = Side.CLOSES
    return sides


def _divides(backbone: Backbone, pair: _Pair | None, shards: int) -> bool:
    if pair is None:
        return False
    widths = {layer.in_features for name, layer in backbone.projections() if name.endswith(pair[1])}
    return all(
        width % (shards * (group_size(width) if backbone.grouped_columns else 1)) == 0
        for width in widths
    )

"""LoRA on experts, in the two forms that PEFT's files have.

PEFT wraps a module of experts once for each adapted stack, the first innermost, and joins all
experts' factors: A is [experts * rank, in] and B [out, rank * experts]. Before transformers 5,
each expert had linear layers, and so factors, of its own.
"""

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.models.backbone import Backbone
from snugfit.models.experts import ExpertLinear
from snugfit.models.source import PEFT_PREFIX
from snugfit.models.tensor_files import TensorFiles

_INNER = ".base_layer"
_ONE_EXPERTS_GATE = re.compile(r".*\.experts\.0\.(gate_proj|w1)\.lora_A\.weight")
# A stack's layers in each expert, by what the module around the experts was called.
_EARLIER_LAYERS = {
    "mlp": {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)},
    "block_sparse_moe": {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)},
}


class Factors(NamedTuple):
    """A layer's two matrices, and the names in a file that they came from."""

    lora_A: Tensor
    lora_B: Tensor
    names: list[str]


def factor_names(module: str) -> list[str]:
    return [f"{PEFT_PREFIX}{module}.lora_{side}.weight" for side in "AB"]


def read_stack(files: TensorFiles, layer: str, linear: ExpertLinear) -> Factors | None:
    """The factors for a stack, if the file has them."""
    module, _, stack = layer.rpartition(".")
    inner, names = factor_names(module + _INNER), factor_names(module)
    if inner[0] in files.shapes:
        names = names if stack == "down_proj" else inner
    elif files.shapes.get(names[0], ())[1:] != (linear.in_features,):
        return _read_one_by_one(files, layer, linear.experts)
    if (
        not all(name in files.shapes for name in names)
        or files.shapes[names[0]][0] % linear.experts
    ):
        return None
    lora_A, lora_B = map(files.read, names)
    lora_A, lora_B = (
        lora_A.unflatten(0, (linear.experts, -1)),
        lora_B.unflatten(1, (-1, linear.experts)),
    )
    return Factors(lora_A, lora_B.permute(2, 0, 1).contiguous(), names)


def _read_one_by_one(files: TensorFiles, layer: str, experts: int) -> Factors | None:
    """Gate and up share a stack, so their updates become one of twice the rank."""
    block, _, _, stack = layer.rsplit(".", 3)
    for around, layers in _EARLIER_LAYERS.items():
        pairs = [
            [
                factor_names(f"{block}.{around}.experts.{index}.{own}")
                for own in layers.get(stack, ())
            ]
            for index in range(experts)
        ]
        names = [name for expert in pairs for pair in expert for name in pair]
        if names and all(name in files.shapes for name in names):
            lora_A = [torch.cat([files.read(a) for a, _ in expert]) for expert in pairs]
            lora_B = [torch.block_diag(*(files.read(b) for _, b in expert)) for expert in pairs]
            return Factors(torch.stack(lora_A), torch.stack(lora_B), names)
    return None


def with_joined_ranks(settings: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """The settings for a file with these names, once its gates' and ups' updates are joined."""
    if not any(map(_ONE_EXPERTS_GATE.fullmatch, names)):
        return settings
    alpha = settings.get("lora_alpha", 8) * (2**0.5 if settings.get("use_rslora") else 2)
    joined = {"rank_pattern": 2 * settings.get("r", 8), "alpha_pattern": alpha}
    return settings | {
        name: {r".*\.gate_up_proj": value} | (settings.get(name) or {})
        for name, value in joined.items()
    }


def stored_names(backbone: Backbone, adapter: str) -> dict[str, str]:
    """PEFT's names for the factors of an adapter's stacks, by their names here."""
    layers = [name for name, own in backbone.adaptable(adapter) if isinstance(own, ExpertLinear)]
    names: dict[str, str] = {}
    for layer in layers:
        module, _, stack = layer.rpartition(".")
        module += _INNER * (stack != "down_proj" and f"{module}.down_proj" in layers)
        names |= {f"{layer}.lora_{side}.weight": f"{module}.lora_{side}.weight" for side in "AB"}
    return names


def joined(name: str, factor: Tensor) -> Tensor:
    """A stack's factor as PEFT stores it."""
    return factor.flatten(0, 1) if ".lora_A." in name else factor.permute(1, 2, 0).flatten(1)


def target_settings(
    backbone: Backbone, adapter: str, outer: Callable[[str], str]
) -> dict[str, Any]:
    """The settings that make PEFT adapt the layers that have this adapter, and no others.

    `outer` gives a module's name in the whole model.
    """
    linears = backbone.linears(with_tower=True)
    layers = {name: own for name, own in linears if adapter in own.lora_scales}
    stacks = {name for name, own in layers.items() if isinstance(own, ExpertLinear)}
    names = {name for name, _ in backbone.stock.named_modules()}
    has_stacks = any(isinstance(own, ExpertLinear) for _, own in backbone.linears())

    def endings(some: set[str], parts: int) -> set[str]:
        return {".".join(name.split(".")[-parts:]) for name in some}

    def shortest(wanted: set[str]) -> list[str]:
        # PEFT takes a bare gate_proj to name the experts' too.
        for parts in (2,) if has_stacks else (1, 2):
            if not endings(wanted, parts) & endings(names - wanted, parts):
                return sorted(endings(wanted, parts))
        return sorted(map(outer, wanted))

    settings = {"target_modules": shortest(layers.keys() - stacks)}
    return settings | ({"target_parameters": shortest(stacks)} if stacks else {})

"""The dense MLP, whose steps are fused where it is the usual gated one."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Self

import torch
from torch import Tensor, nn

from snugfit.kernels import KernelPlan, ops
from snugfit.kernels.formats.rowwise import as_weight
from snugfit.kernels.gated import gated_matmul
from snugfit.kernels.mlp import ACTIVATIONS, adapted_mlp, fp8_mlp, gate, unadapted_mlp
from snugfit.models.layers import FeedForward, TensorParallel
from snugfit.models.layers.attention import LLAMA_LIKE
from snugfit.models.linear import LoRALinear

GATED_LAYERS = ("gate_proj", "up_proj", "down_proj")
# In these families, nothing between the colwise layers and the rowwise one mixes channels.
_PARALLEL = {
    **dict.fromkeys(LLAMA_LIKE, GATED_LAYERS),
    "opt": ("fc1", "fc2"),
    "gpt2": ("c_fc", "mlp.c_proj"),
}
_first, _second = itemgetter((..., [0])), itemgetter((..., [1]))


@dataclass(frozen=True)
class MLP(FeedForward):
    """Taken for any block that no other kind recognises."""

    precedence = 0
    activation: str | None
    """That of a gated MLP which `GatedMlp` can replace."""

    @classmethod
    def describe(cls, block: nn.Module, config: Any) -> Self:
        return cls(
            gate_activation(block.mlp) if hasattr(block, "mlp") else None,
            module="mlp" if hasattr(block, "mlp") else None,
            parallel=TensorParallel.find(block, _PARALLEL.get(config.model_type)),
        )

    def install(self, block: Any, kernels: KernelPlan) -> None:
        if self.activation and (kernels.fused_mlp or (kernels.triton and kernels.fused_decode)):
            block.mlp = GatedMlp(block.mlp, self.activation, ops.gate if kernels.triton else gate)


def gate_activation(mlp: Any) -> str | None:
    """A module's activation, if it computes what `GatedMlp` does and nothing more."""
    parts = dict(mlp.named_children())
    if set(parts) != {*GATED_LAYERS, "act_fn"} or list(mlp.parameters(recurse=False)):
        return None
    layers = [parts[name] for name in GATED_LAYERS]
    if not all(type(layer) is LoRALinear and layer.bias is None for layer in layers):
        return None

    # Every pair of some numbers, which grow large enough to meet a clamp, through stand-ins.
    numbers = torch.linspace(-12, 12, 49, dtype=torch.float64).sinh()
    pairs = torch.cartesian_prod(numbers, numbers)[None]
    probe = copy.copy(mlp)
    vars(probe).update(gate_proj=_first, up_proj=_second, down_proj=torch.asinh)
    with suppress(Exception):  # it needs more than an input and those layers
        outputs = probe.forward(pairs)
        for name, activation in ACTIVATIONS.items():
            if torch.allclose(outputs, torch.asinh(activation(_first(pairs)) * _second(pairs))):
                return name
    return None


class GatedMlp(nn.Module):
    """Takes a stock MLP's place, with its layers under their names."""

    def __init__(self, stock: Any, activation: str, kernel: Callable[..., Any]) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = stock.gate_proj, stock.up_proj
        self.down_proj, self.act_fn = stock.down_proj, stock.act_fn
        self._activation, self._gate = activation, kernel

    def forward(self, hidden: Tensor) -> Tensor:
        layers = (self.gate_proj, self.up_proj, self.down_proj)
        context, is_shard = self.down_proj.context, self.down_proj.collective is not None
        if context.decoding and self._decodes_gated():
            both = self.gate_proj.weight, self.up_proj.weight
            states = gated_matmul(hidden.flatten(0, -2), *both, self._activation)
            return self.down_proj(states.view(*hidden.shape[:-1], -1))
        if context.decoding or is_shard or context.adapter not in context.kernels.fused_mlp:
            return self.down_proj(self.act_fn(self.gate_proj(hidden)) * self.up_proj(hidden))

        rows, weights = hidden.flatten(0, -2), [layer.weight for layer in layers]
        updates = [layer.active_update() for layer in layers]
        if self.down_proj.runs_in_fp8:
            rounded, tuned = [as_weight(layer.stored()) for layer in layers], context.kernels.triton
            outputs = fp8_mlp(rows, rounded, updates, self._gate, self._activation, tuned)
        elif any(update is not None for update in updates):
            outputs = adapted_mlp(rows, weights, updates, self._gate, self._activation)
        else:
            outputs = unadapted_mlp(rows, weights, self._gate, self._activation)
        return outputs.view(*hidden.shape[:-1], -1)

    def _decodes_gated(self) -> bool:
        """With adapters, each tile would make two sets of LoRA's hidden states."""
        kernels = self.down_proj.context.kernels
        are_plain = all(
            not layer.format.name and layer.active_update() is None and layer.collective is None
            for layer in (self.gate_proj, self.up_proj)
        )
        return kernels.triton and kernels.fused_decode and are_plain

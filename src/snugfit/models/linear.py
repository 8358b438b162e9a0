"""The linear layers of the blocks, which carry the LoRA adapters and may be quantised."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from snugfit.kernels.products import LoRAWeights, adapted_products
from snugfit.kernels.select import Kernels, select_kernels
from snugfit.planner.storage import CODES_PER_BYTE, HIGHEST_FUSED_RANK, group_size


@dataclass
class ForwardContext:
    """How all of a backbone's layers are to run."""

    adapter: str | None = None
    decoding: bool = False
    """Rows are few, and need no gradients."""
    long_rope: bool = False
    """With LongRoPE, whether the pass takes the frequencies for long sequences."""


class LoRALinear(nn.Module):
    """Takes a stock linear layer's place and its parameter names. The weight is [out, in]."""

    def __init__(self, weight: Tensor, bias: nn.Parameter | None, context: ForwardContext) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight = nn.Parameter(weight)
        self.bias = bias
        self.quantisation: str | None = None
        self.lora_A = nn.ParameterDict()
        self.lora_B = nn.ParameterDict()
        self.lora_scales: dict[str, float] = {}
        self.context = context
        self.fused: Callable[[Tensor], Tensor] | None = None
        """A faster way to the outputs of `unfused`."""
        self.exchange: Callable[[Tensor], Tensor] | None = None
        """Combines the ranks' outputs, where the weight is one shard of a matrix."""

    def can_quantise(self, kind: str) -> bool:
        return self.in_features % CODES_PER_BYTE[kind] == 0

    def make_quantised(self, kind: str, tuned: bool) -> None:
        """Turn a skeleton's weight into codes and scales, if its width allows."""
        if not self.can_quantise(kind):
            return
        self.quantisation, self.tuned = kind, tuned
        # The codes become bytes as they load: before torch 2.13, FSDP2 shards only floats.
        self.weight, self.scales = (
            nn.Parameter(self.weight.new_empty(self.out_features, self.in_features // per), False)
            for per in (CODES_PER_BYTE[kind], group_size(self.in_features))
        )

    def add_adapter(self, name: str, down: Tensor, up: Tensor, scale: float) -> None:
        """Attach the update `scale · up @ down`, with `down` [rank, in] and `up` [out, rank]."""
        self.lora_A[name] = nn.Parameter(down, requires_grad=False)
        self.lora_B[name] = nn.Parameter(up, requires_grad=False)
        self.lora_scales[name] = scale

    def active_update(self) -> LoRAWeights | None:
        name = self.context.adapter
        if name is None or name not in self.lora_scales:
            return None
        return LoRAWeights(self.lora_A[name], self.lora_B[name], self.lora_scales[name])

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.unfused(inputs) if self.fused is None else self.fused(inputs)
        return outputs if self.exchange is None else self.exchange(outputs)

    def unfused(self, inputs: Tensor) -> Tensor:
        if self.quantisation is None:
            outputs = linear(inputs, self.weight, self.bias)
        else:
            outputs = _product(
                inputs, self.weight, self.scales, self.quantisation, self.tuned, True
            )
            outputs = outputs if self.bias is None else outputs + self.bias
        update = self.active_update()
        return outputs if update is None else outputs + update.apply(inputs)


# One opaque operator, so that neither autograd nor the compiler keeps the unpacked weight.
@torch.library.custom_op("snugfit::quantised_product", mutates_args=[])
def _product(
    inputs: Tensor, codes: Tensor, scales: Tensor, kind: str, tuned: bool, transposed: bool
) -> Tensor:
    weight = select_kernels(tuned).dequantise(codes, scales, kind)
    return inputs @ (weight.T if transposed else weight)


@_product.register_fake
def _(
    inputs: Tensor, codes: Tensor, scales: Tensor, kind: str, tuned: bool, transposed: bool
) -> Tensor:
    width = len(codes) if transposed else codes.shape[1] * CODES_PER_BYTE[kind]
    return inputs.new_empty((*inputs.shape[:-1], width))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, ctx.kind, ctx.tuned, ctx.transposed = inputs
    ctx.save_for_backward(codes, scales)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    codes, scales = ctx.saved_tensors
    return _product(grad, codes, scales, ctx.kind, ctx.tuned, not ctx.transposed), *[None] * 5


_product.register_autograd(_backward, setup_context=_remember)


class FusedLinearGroup:
    """Linear layers that read the same input, such as q, k and v, computed together.

    The stock block still calls each member. The first call computes the outputs of all.
    """

    def __init__(self, members: Sequence[LoRALinear], kernels: Kernels) -> None:
        self._members, self._decode_products = tuple(members), kernels.products
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}
        """By place: an input, and the output that the member has not yet asked for."""
        for place, member in enumerate(members):
            member.fused = partial(self.output, place)

    def output(self, place: int, inputs: Tensor) -> Tensor:
        if place not in self._waiting or self._waiting[place][0] is not inputs:
            for member, outputs in enumerate(self._outputs(inputs)):
                self._waiting[member] = (inputs, outputs)
        return self._waiting.pop(place)[1]

    def _outputs(self, inputs: Tensor) -> list[Tensor]:
        members, rows = self._members, inputs.flatten(0, -2)
        weights = [member.weight for member in members]
        updates = [member.active_update() for member in members]
        present = [update for update in updates if update is not None]
        if members[0].context.decoding and all(len(u.down) <= HIGHEST_FUSED_RANK for u in present):
            products: Sequence[Tensor] = self._decode_products(rows, weights, updates)
        elif len(present) == len(members) and not weights[0].requires_grad:
            products = adapted_products(rows, weights, present)
        else:
            return [member.unfused(inputs) for member in members]
        return [
            (product if member.bias is None else product + member.bias).view(*inputs.shape[:-1], -1)
            for member, product in zip(members, products, strict=True)
        ]

"""The linear layers of the blocks, which carry the LoRA adapters and may be quantised."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from snugfit.kernels.products import LowRank
from snugfit.kernels.select import select_kernels
from snugfit.planner.storage import CODES_PER_BYTE, group_size


@dataclass
class Switch:
    """How all of a backbone's layers are to run."""

    adapter: str | None = None
    decoding: bool = False
    """Rows are few, and need no gradients."""
    long_rope: bool = False
    """With LongRoPE, whether the pass takes the frequencies for long sequences."""


class Projection(nn.Module):
    """Takes a stock linear layer's place and its parameter names. The weight is [out, in]."""

    def __init__(self, weight: Tensor, bias: nn.Parameter | None, switch: Switch) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight = nn.Parameter(weight)
        self.bias = bias
        self.quantisation: str | None = None
        self.lora_A = nn.ParameterDict()
        self.lora_B = nn.ParameterDict()
        self.lora_scales: dict[str, float] = {}
        self.switch = switch
        self.bundled: Callable[[Tensor], Tensor] | None = None
        """A faster way to the outputs of `alone`."""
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

    def active_update(self) -> LowRank | None:
        name = self.switch.adapter
        if name is None or name not in self.lora_scales:
            return None
        return LowRank(self.lora_A[name], self.lora_B[name], self.lora_scales[name])

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.alone(inputs) if self.bundled is None else self.bundled(inputs)
        return outputs if self.exchange is None else self.exchange(outputs)

    def alone(self, inputs: Tensor) -> Tensor:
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

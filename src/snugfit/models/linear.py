"""The linear layers of the blocks, which carry the LoRA adapters and may be quantised."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from snugfit.kernels import KernelPlan, fp8
from snugfit.kernels.direct import direct_matmul
from snugfit.kernels.formats import ROWWISE_FP8, WeightFormat, weight_format
from snugfit.kernels.formats.rowwise import FP8_MATMULS, as_weight
from snugfit.kernels.matmul import LoRAWeights, fused_lora_matmul, with_updates


@dataclass
class ForwardContext:
    """How all of a backbone's layers are to run."""

    kernels: KernelPlan
    adapter: str | None = None
    decoding: bool = False
    """Rows are few, and need no gradients."""
    decode_matmul: Callable[..., Sequence[Tensor]] | None = None
    """The kernel for a group of unquantised linear layers while decoding, if the plan names one."""
    long_rope: bool = False
    """With LongRoPE, whether the pass takes the frequencies for long sequences."""
    scalar: bool = False
    """Whether a scalar head reads the pass, and not the language head."""


def is_linear(module: nn.Module) -> bool:
    """Whether a `LoRALinear` computes the same. Falcon's only adds its bias in a second step."""
    return type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"


class Adaptable(nn.Module):
    """A module whose `weight` [out, in], or stack of them, can carry LoRA adapters."""

    weight: Any

    def allow_adapters(self, shape: Sequence[int], context: ForwardContext) -> None:
        self.out_features, self.in_features = shape[-2:]
        self.lora_A = nn.ParameterDict()
        self.lora_B = nn.ParameterDict()
        self.lora_scales: dict[str, float] = {}
        self.context = context

    def add_adapter(self, name: str, lora_A: Tensor, lora_B: Tensor, scale: float) -> None:
        """Attach the update `scale · B @ A`, with A [rank, in] and B [out, rank]."""
        self.lora_A[name] = nn.Parameter(lora_A, requires_grad=False)
        self.lora_B[name] = nn.Parameter(lora_B, requires_grad=False)
        self.lora_scales[name] = scale

    def active_update(self) -> LoRAWeights | None:
        name = self.context.adapter
        if name is None or name not in self.lora_scales:
            return None
        return LoRAWeights(self.lora_A[name], self.lora_B[name], self.lora_scales[name])


class LoRALinear(Adaptable):
    """Takes a stock linear layer's place and its parameter names. The weight is [out, in]."""

    def __init__(self, weight: Tensor, bias: nn.Parameter | None, context: ForwardContext) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = bias
        self.format: WeightFormat = weight_format(None)
        self.quantisable = True
        """False where a quantised checkpoint leaves it unquantised."""
        self._stored_names: tuple[str, ...] = ("weight",)
        self._suits_fp8 = False
        self.allow_adapters(weight.shape, context)
        self.fused: Callable[[Tensor], Tensor] | None = None
        """A faster way to the outputs of `unfused`."""
        self.collective: Callable[[Tensor], Tensor] | None = None
        """Combines the ranks' outputs, where the weight is one shard of a matrix."""

    def store_as(self, wanted: WeightFormat) -> None:
        """Turn a skeleton's weight into the tensors of that format, if its shape allows."""
        shape = self.weight.shape
        self.format = wanted.for_shape(shape) if self.quantisable else weight_format(None)
        self._suits_fp8 = weight_format(ROWWISE_FP8).for_shape(shape).name is not None
        shapes = self.format.stored_shapes(shape)
        self._stored_names = tuple(shapes)
        # They take their own types as they load: before torch 2.13, FSDP2 shards only floats.
        for name, size in shapes.items() if self.format.name else ():
            setattr(self, name, nn.Parameter(self.weight.new_empty(size), False))

    def stored(self) -> list[Tensor]:
        """The tensors in which its format holds the weight."""
        return [getattr(self, name) for name in self._stored_names]

    @property
    def runs_in_fp8(self) -> bool:
        """A decode step reads FP8 weights, but leaves its inputs unrounded."""
        return self.context.kernels.fp8 and self._suits_fp8 and not self.context.decoding

    @property
    def matmuls(self) -> WeightFormat:
        """What multiplies by the stored weight."""
        return FP8_MATMULS if self.runs_in_fp8 else self.format

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.unfused(inputs) if self.fused is None else self.fused(inputs)
        return outputs if self.collective is None else self.collective(outputs)

    def unfused(self, inputs: Tensor) -> Tensor:
        outputs = self.matmuls.linear(inputs, self.stored(), self.bias, self.context.kernels)
        update = self.active_update()
        return outputs if update is None else outputs + update.apply(inputs)


class FusedLinearGroup:
    """Linear layers that read the same input, such as q, k and v, computed together.

    The stock block still calls each member. The first call computes the outputs of all.
    """

    def __init__(self, members: Sequence[LoRALinear]) -> None:
        self._members = tuple(members)
        self._formats = tuple({member.format.name for member in members})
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
        context, (name, *other_formats) = members[0].context, self._formats
        in_fp8 = [member.runs_in_fp8 for member in members]
        if other_formats or any(in_fp8) != all(in_fp8):  # some may be left unquantised
            return [member.unfused(inputs) for member in members]
        if all(in_fp8) and len(present) in (0, len(members)):
            rounded = [as_weight(member.stored()) for member in members]
            outputs: Sequence[Tensor] = fp8.matmuls(rows, rounded, context.kernels.triton)
            outputs = with_updates(rows, outputs, present) if present else outputs
        elif name and context.decoding and context.kernels.triton and context.kernels.fused_decode:
            outputs = direct_matmul(rows, name, [member.stored() for member in members], updates)
        elif not name and context.decoding and context.decode_matmul is not None:
            outputs = context.decode_matmul(rows, weights, updates)
        elif not name and len(present) == len(members) and not weights[0].requires_grad:
            outputs = fused_lora_matmul(rows, weights, present)
        else:
            return [member.unfused(inputs) for member in members]
        return [
            (output if member.bias is None else output + member.bias).view(*inputs.shape[:-1], -1)
            for member, output in zip(members, outputs, strict=True)
        ]

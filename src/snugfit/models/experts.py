"""The experts function that snugfit registers with transformers, and the stacks that it multiplies.

Each token is copied once for each of its experts, and the copies are sorted by expert. Every shape
then follows from the number of tokens alone, and only `ends` says who chose what.

    chosen   a: 2 0   b: 0 1   c: 2 0
    rows     a b c | b | a c              ends  3 4 6
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from snugfit.models.attention import IMPLEMENTATION
from snugfit.models.linear import ForwardContext, LoRALinear


class ExpertLinear(LoRALinear):
    """One linear layer of every expert. Its weight and its adapters' have the experts on axis 0."""

    def __init__(self, weight: Tensor, context: ForwardContext) -> None:
        super().__init__(weight, None, context)
        self.experts = len(weight)
        self.first = 0
        """Where the weight is a shard, the first expert in it."""

    def forward(self, inputs: Tensor, ends: Tensor) -> Tensor:  # type: ignore[override]
        context, update = self.context, self.active_update()
        stored, matmuls = self.stored(), self.matmuls
        return matmuls.grouped(inputs, stored, ends, context.kernels, update, context.decoding)


def is_experts(module: nn.Module) -> bool:
    """Whether a stock module follows transformers' common interface for experts."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def keeps_stacks(experts: Any) -> bool:
    """Whether they stay stock, for a format 1 checkpoint with their state as [experts, in, out]."""
    return experts.is_transposed and getattr(experts.config, "keeps_stacks", False)


def stack_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def replace_stacks(experts: Any, context: ForwardContext) -> None:
    """Give a stock module's stacks to `ExpertLinear`s. Its state dict keeps the stock names."""
    for name in stack_names(experts):
        weight = getattr(experts, name).detach()
        delattr(experts, name)
        weight = weight.mT.contiguous() if experts.is_transposed else weight
        experts.add_module(name, ExpertLinear(weight, context))
    experts.register_state_dict_post_hook(_to_stock_names)
    experts.register_load_state_dict_pre_hook(_from_stock_names)
    experts.config._experts_implementation = IMPLEMENTATION
    experts.config.output_router_logits = False  # or the stock model would keep every layer's


def _to_stock_names(experts: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in stack_names(experts):
        state[prefix + name] = state.pop(f"{prefix}{name}.weight")


def _from_stock_names(experts: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in stack_names(experts):
        state[f"{prefix}{name}.weight"] = state.pop(prefix + name)


def _mix(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum of its experts' outputs. `chosen` is [tokens, active]."""
    up_name, down_name = stack_names(experts)
    up, down = getattr(experts, up_name), getattr(experts, down_name)
    own = len(down.weight)
    if not own:  # a team may have more ranks than there are experts
        return down.collective(torch.zeros_like(hidden))

    # A shard's own experts sort first.
    keys, order = ((chosen.flatten() - down.first) % down.experts).int().sort(stable=True)
    groups = torch.arange(own, dtype=keys.dtype, device=keys.device)
    ends = torch.searchsorted(keys, groups, right=True, out_int32=True)
    places = torch.empty_like(order).scatter_(
        0, order, torch.arange(len(order), device=ends.device)
    )
    places, tokens = places.view(chosen.shape), order // chosen.shape[1]
    ids, weights = chosen.flatten()[order], weights.flatten()[order, None]

    def weighted(rows: Tensor) -> Tensor:
        return (rows * weights).to(hidden.dtype)

    def bias(name: str) -> Tensor:
        return embedding(ids, getattr(experts, f"{name}_bias"))

    rows = up(_Dispatch.apply(hidden, tokens, places), ends)
    rows = rows + bias(up_name) if experts.has_bias else rows
    rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    if getattr(experts, "has_post_expert_norm", False):
        rows = down(rows, ends) + (bias(down_name) if experts.has_bias else 0)
        rows = weighted(experts._apply_post_expert_norm(rows, ids))
    else:  # weighted where they are narrow, so that no backward pass needs the wide outputs
        rows = down(weighted(rows), ends)
        rows = rows + weighted(bias(down_name)) if experts.has_bias else rows
    if down.collective is None:
        return _Combine.apply(rows, tokens, places)
    return down.collective(torch.where(keys[:, None] < own, rows, 0)[places].sum(1))


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _mix)


# Each of these two is the other's gradient. Autograd's own would add atomically, in any order.
class _Dispatch(torch.autograd.Function):
    """From tokens to rows. `tokens` is each row's token, and `places` each token's rows."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return hidden[tokens]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (places,) = ctx.saved_tensors
        return grad[places].sum(1), None, None


class _Combine(torch.autograd.Function):
    """From rows to their tokens' sums."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        return rows[places].sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (tokens,) = ctx.saved_tensors
        return grad[tokens], None, None

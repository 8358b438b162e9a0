"""Stock routers, with what training needs of them: their choice, their scores and an adapter.

Each family scores and weighs its experts in its own way, and all choose with a top-k. So a choice
is read, or forced, at that one call, and the weights that follow from it stay the router's own.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from snugfit.models.linear import Adaptable, ForwardContext

FREE = -1
"""In place of a forced expert, leaves the choice to the router."""


class _TopK(NamedTuple):
    values: Tensor
    indices: Tensor


class Routing(TorchFunctionMode):
    """What is asked of one router in a pass, and what it leaves behind."""

    def __init__(self, count: int, active: int) -> None:
        super().__init__()
        self.count, self.active = count, active
        self.forced: Tensor | None = None
        """[tokens, active]: the experts to choose."""
        self.records = False
        self.chosen: Tensor | None = None
        """[tokens, active], if it `records`."""
        self.keeps_scores = False
        self.scores: Tensor | None = None
        """[tokens, count]: the softmax of its logits, if it `keeps_scores` and has gradients."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_top_k = func is torch.topk or func is Tensor.topk
        # Some routers first take the best of each group, and then the best groups.
        if not is_top_k or args[0].shape[1:] != (self.count,) or result[1].shape[1] != self.active:
            return result
        if self.forced is None:
            self.chosen = result[1]
            return result
        indices = torch.where(self.forced == FREE, result[1], self.forced)
        return _TopK(args[0].gather(1, indices), indices)


class Router(nn.Module):
    """A second base class for a stock router, which runs it under its `routing`."""

    routing: Routing

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        routing = self.routing
        if routing.records or routing.forced is not None:
            with routing:
                outputs = super().forward(*args, **kwargs)
        else:
            outputs = super().forward(*args, **kwargs)
        if routing.keeps_scores and torch.is_grad_enabled():
            results = outputs if isinstance(outputs, tuple) else (outputs,)
            logits = next(each for each in results if each.shape[-1] == routing.count)
            routing.scores = logits.flatten(0, -2).float().softmax(-1)
        return outputs


class AdaptableRouter(Router, Adaptable):
    """PEFT's "all-linear" adapts a router too. Being small, its matrix has the update added."""

    @property
    def weight(self) -> Any:
        weight: Any = self._parameters["weight"]
        if (update := self.active_update()) is None:
            return weight
        return weight + update.scale * (update.lora_B @ update.lora_A).to(weight.dtype)


def take_over(router: Any, routing: Routing, context: ForwardContext) -> None:
    """Make a stock router a `Router`, in place."""
    weight = router._parameters.get("weight")
    is_adaptable = weight is not None and not isinstance(router, Adaptable)
    stock: Any = type(router)
    router.__class__ = _derived(AdaptableRouter if is_adaptable else Router, stock)
    router.routing = routing
    if is_adaptable:
        router.allow_adapters(weight.shape, context)


@cache  # one class for all blocks, so that they share a compiled graph
def _derived(ours: type, stock: type) -> type:
    return type(stock.__name__, (ours, stock), {})

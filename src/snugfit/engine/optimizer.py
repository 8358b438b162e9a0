"""Precision and updates: fp32 masters and gradients for weights that rest in the compute type."""

import logging
import math
import weakref
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm

from snugfit.config import OptimizerOptions
from snugfit.engine.adamw8bit import AdamW8bit
from snugfit.engine.host import HostBuffer, SpareZeros
from snugfit.engine.loss_scale import LossScale
from snugfit.engine.sharding import like, local, whole
from snugfit.engine.trunk import Trunk
from snugfit.planner.memory import OPTIMIZER_PIECE

log = logging.getLogger(__name__)

_NORM_PIECE = 1 << 22  # summing more squares than this in fp32 loses digits on a CPU
_WIDENED_PIECE = 1 << 20  # a larger fp32 temporary takes fresh pages, at ten times the sum's cost


class Optimizer:
    """Gradients exist only from the first backward pass of an update until its step."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        options: OptimizerOptions,
        trunk: Trunk,
        *,
        host: SpareZeros | None = None,
        average_decay: float | None = None,
    ) -> None:
        """With `host`, which lends the gradients their memory, all state is on the host."""
        on_host = host is not None
        self._host = host
        self.parameters, self.options, self.rate = dict(parameters), options, options.lr
        self.loss_scale = LossScale.of(fp16=trunk.backbone.dtype is torch.float16)
        self.skipped_last_step = False
        self._trunk, self._ranks = trunk, trunk.ranks
        self._home = torch.device("cpu") if on_host else trunk.device
        piece = min(OPTIMIZER_PIECE, max(weight.numel() for weight in parameters.values()))
        self._staging = HostBuffer(4 * piece, trunk.device) if on_host else None

        # An fp32 weight that stays in place is its own master.
        separate = on_host or trunk.spec.name in trunk.choices.parked
        trunk.use()
        self.masters = {
            name: local(weight).to(self._home, torch.float32, copy=separate)
            for name, weight in parameters.items()
        }
        self._average_decay = average_decay
        self.averages = {
            name: master.to("cpu", copy=True)
            for name, master in self.masters.items()
            if average_decay
        }
        self._gradients: dict[bool, Tensor] = {}
        """The part of one buffer for sharded weights, and that for whole ones. Each is reduced."""
        self._rule = self._update_rule()
        # Weakly: the garbage collector cannot see a cycle through these hooks, so no weight would
        # ever be freed, not even for a retry after running out of memory.
        collect = partial(Optimizer._collect, weakref.proxy(self))
        for name, weight in parameters.items():
            weight.requires_grad_().register_post_accumulate_grad_hook(partial(collect, name))

    def backward(self, loss: Tensor) -> None:
        self._allocate_gradients()
        (loss * self.loss_scale.scale).backward()

    def step(self, loss: float) -> float:
        """Update the weights, unless the loss or the gradient is not finite. Returns its norm."""
        self._reduce_gradients()
        scale, limit = self.loss_scale.scale, self.options.max_grad_norm
        norm = self._gradient_norm() / scale
        finite = math.isfinite(norm) and math.isfinite(loss)
        self.loss_scale.record(finite)
        self.skipped_last_step = not finite
        if finite:
            factor = (limit / norm if 0 < limit < norm else 1.0) / scale
            for buffer in self._gradients.values() if factor != 1 else ():
                buffer *= factor
            self._apply(self.rate)
            for name, average in self.averages.items():
                average.lerp_(self.masters[name].cpu(), 1 - (self._average_decay or 0))
        else:
            log.warning("The loss or its gradient is not finite, so this update is skipped.")
        self.discard_gradients()
        return norm

    def take_empty_step(self) -> None:
        """A real step that changes no weight. It leaves all state allocated, and zero."""
        self._reduce_gradients()
        self._apply(0.0)
        self.discard_gradients()
        for state in self._rule.state.values():
            for value in state.values():
                value.zero_()

    def discard_gradients(self) -> None:
        if self._host is not None and self._gradients:
            self._host.give_back(self._gradients[True])
        self._gradients.clear()
        for name, master in self.masters.items():
            master.grad = self.parameters[name].grad = None

    def state(self) -> dict[str, Tensor]:
        """All that a checkpoint needs, as "kind/name", sharded as the weights are. No copies."""
        tensors = {}
        for name, master in self.masters.items():
            kinds = {"master": master, **self._rule.state.get(master, {})}
            if self.averages:
                kinds["average"] = self.averages[name]
            for kind, part in kinds.items():
                tensors[f"{kind}/{name}"] = like(self.parameters[name], part) if part.ndim else part
        return tensors

    def whole_weight(self, name: str, part: Tensor) -> Tensor:
        """A master or an average, whole and in the compute type. The whole team must ask."""
        weight = self.parameters[name]
        if not isinstance(weight, DTensor):
            return part
        return whole(like(weight, part.to(self._trunk.device, weight.dtype)))

    def write_weights(self) -> None:
        """Round the masters into the weights, in place: generation and graphs point at those."""
        self._trunk.use()
        weights = [local(weight) for weight in self.parameters.values()]
        if self._staging is None:
            torch._foreach_copy_(weights, list(self.masters.values()))
            return
        for weight, master in zip(weights, self.masters.values(), strict=True):
            for target, source in _pieces(weight, master):
                target.copy_(self._staging.like(target).copy_(source))

    def _apply(self, rate: float) -> None:
        for group in self._rule.param_groups:
            group["lr"] = rate
        self._rule.step()
        self.write_weights()

    def _allocate_gradients(self) -> None:
        if self._gradients:
            return
        kinds: dict[bool, list[Tensor]] = {True: [], False: []}
        for name, master in self.masters.items():
            kinds[isinstance(self.parameters[name], DTensor)].append(master)
        totals = [sum(map(torch.numel, masters)) for masters in kinds.values()]
        count = sum(totals)
        buffer = self._host.take(count) if self._host else torch.zeros(count, device=self._home)
        self._gradients = dict(zip(kinds, buffer.split(totals), strict=True))
        masters = [*kinds[True], *kinds[False]]
        for master, part in zip(masters, buffer.split([m.numel() for m in masters]), strict=True):
            master.grad = part.view_as(master)

    def _collect(self, name: str, weight: Tensor) -> None:
        """Move a gradient into fp32 as it arrives: summing packs in bf16 would lose digits."""
        total = self.masters[name].grad
        assert weight.grad is not None and total is not None
        # FSDP2 averages over the team, but each loss is already its share of the whole step.
        factor = self._ranks.shards if isinstance(weight, DTensor) else 1
        if self._staging is None:
            total.add_(local(weight.grad), alpha=factor)
        else:
            for target, source in _pieces(total, local(weight.grad).contiguous()):
                staged = self._staging.like(source).copy_(source)
                for part, addend in _pieces(target, staged, _WIDENED_PIECE):
                    part.add_(addend, alpha=factor)
        weight.grad = None

    def _reduce_gradients(self) -> None:
        self._allocate_gradients()
        self._ranks.sum_over_teams(self._gradients[True])
        self._ranks.sum_over_all(self._gradients[False])

    def _gradient_norm(self) -> float:
        sharded, whole = (
            float(get_total_norm(self._gradients[kind].split(_NORM_PIECE))) ** 2
            for kind in (True, False)
        )
        # Every rank takes the first team's figures, so all clip and skip alike.
        squares = self._ranks.gather(sharded + (whole if self._ranks.leads else 0.0))
        return math.sqrt(sum(squares[: self._ranks.shards]))

    def _update_rule(self) -> torch.optim.Optimizer:
        options, masters = self.options, self.masters.values()
        groups = [
            {"params": [m for m in masters if m.ndim > 1], "weight_decay": options.weight_decay},
            {"params": [m for m in masters if m.ndim <= 1], "weight_decay": 0.0},
        ]
        betas = (options.adam_beta1, options.adam_beta2)
        if options.optimizer == "adamw":
            return torch.optim.AdamW(groups, betas=betas, eps=options.adam_epsilon, fused=True)
        if options.optimizer == "adamw8bit":
            widths = {self.masters[name]: p.shape[-1] for name, p in self.parameters.items()}
            return AdamW8bit(groups, betas, options.adam_epsilon, widths)
        # Tensor by tensor: the batched forms keep a temporary as large as all the weights.
        rule = torch.optim.RMSprop if options.optimizer == "rmsprop" else torch.optim.SGD
        return rule(groups, foreach=False)


def _pieces(
    target: Tensor, source: Tensor, size: int = OPTIMIZER_PIECE
) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(*(t.view(-1).split(size) for t in (target, source)), strict=True)

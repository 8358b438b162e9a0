"""One model's updates. The device does all the arithmetic, wherever the state rests."""

import logging
import math
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from snugfit.config import OptimizerOptions
from snugfit.distributed.sharding import like, local, whole
from snugfit.engine.optim.gradients import Gradients
from snugfit.engine.optim.loss_scale import FIRST_FP16_SCALE, LossScale
from snugfit.engine.optim.pieces import Pieces
from snugfit.engine.optim.staging import Staging
from snugfit.engine.optim.state import TrainingState
from snugfit.engine.trunk import Trunk
from snugfit.kernels.updates import Step
from snugfit.planner.sizes import StateLayout

log = logging.getLogger(__name__)


class Entry(NamedTuple):
    """One tensor of a checkpoint. It is put together, or taken apart, only when its turn comes."""

    blank: Tensor
    """Has its shape, type and sharding, and no data."""
    read: Callable[[], Tensor]
    write: Callable[[Tensor], None]
    """Both go by this rank's part, on the host."""


class Optimizer:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        options: OptimizerOptions,
        trunk: Trunk,
        layout: StateLayout,
        staging: Staging,
        average_decay: float | None = None,
    ) -> None:
        self.parameters, self.options, self.rate = dict(parameters), options, options.lr
        fp16 = trunk.backbone.dtype is torch.float16
        self.loss_scale = LossScale(dynamic=fp16, scale=FIRST_FP16_SCALE if fp16 else 1.0)
        self.skipped_last_step = False
        self.average_decay = average_decay or 0.0
        self._trunk, self._staging, self._count = trunk, staging, 0

        trunk.use()
        rule, shares = options.optimizer, layout.on_host
        self._pieces = pieces = Pieces(parameters, layout.piece, grouped=rule == "adamw8bit")
        self.gradients = Gradients(pieces, layout, trunk, staging)
        self.state = TrainingState(pieces, rule, shares, bool(average_decay), trunk)
        for operands in self.state.by_piece() if self.state.copies else ():
            staging.run(self._copy_weight, operands)
        staging.finish()
        # Weakly: the garbage collector cannot see a cycle through these hooks, so no weight would
        # ever be freed, not even for a retry after running out of memory.
        collect = partial(Optimizer._collect, weakref.proxy(self))
        for name, weight in parameters.items():
            weight.requires_grad_().register_post_accumulate_grad_hook(partial(collect, name))

    def backward(self, loss: Tensor) -> None:
        self.gradients.allocate()
        (loss * self.loss_scale.scale).backward()
        self.gradients.settle()

    def step(self, loss: float) -> float:
        """Update the weights, unless the loss or the gradient is not finite. Returns its norm."""
        scale, limit = self.loss_scale.scale, self.options.max_grad_norm
        norm = self.gradients.reduce() / scale
        finite = math.isfinite(norm) and math.isfinite(loss)
        self.loss_scale.record(finite)
        self.skipped_last_step = not finite
        if finite:
            self._count += 1
            self._apply(self._count, self.rate, (limit / norm if 0 < limit < norm else 1.0) / scale)
        else:
            log.warning("The loss or its gradient is not finite, so this update is skipped.")
        self.discard_gradients()
        return norm

    def take_empty_step(self) -> None:
        """Before the first update: a real step on zeros, which changes no weight and no moment."""
        self.gradients.reduce()
        self._apply(1, 0.0, 1.0, decay=False)
        self.discard_gradients()

    def discard_gradients(self) -> None:
        self.gradients.discard()
        for weight in self.parameters.values():
            weight.grad = None

    def entries(self) -> dict[str, Entry]:
        """All that a checkpoint needs, as "kind/name", sharded as the weights are."""
        state, entries = self.state, {}
        counter = Entry(torch.zeros(()), lambda: torch.tensor(float(self._count)), self._set_count)
        for name, weight in self.parameters.items():
            for kind in state.kinds:
                read, write = partial(state.read, kind, name), partial(state.write, kind, name)
                blank = like(weight, state.blank(kind, name))
                entries[f"{kind}/{name}"] = Entry(blank, read, write)
            if self.options.optimizer != "sgd":
                entries[f"step/{name}"] = counter
        return entries

    def whole_weight(self, name: str, kind: str) -> Tensor:
        """A "master" or an "average", as an export holds it. The whole team must ask."""
        weight, trunk = self.parameters[name], self._trunk
        part = self.state.read(kind, name, weight.dtype if trunk.spec.trained else None)
        return whole(like(weight, part.to(trunk.device))) if isinstance(weight, DTensor) else part

    def weights_are_finite(self) -> bool:
        """On this rank."""
        self._trunk.use()
        parts = [part for part in map(local, self.parameters.values()) if part.numel()]
        return all(end.isfinite() for part in parts for end in part.aminmax())

    def _copy_weight(self, weight: Tensor, **state: Tensor) -> None:
        for kind in self.state.copies:
            state[kind].copy_(weight)

    def _set_count(self, count: Tensor) -> None:
        self._count = int(count)

    def _collect(self, name: str, weight: Tensor) -> None:
        assert weight.grad is not None
        # FSDP2 averages over the team, but each loss is already its share of the whole step.
        factor = self._trunk.ranks.shards if isinstance(weight, DTensor) else 1
        self.gradients.add(name, local(weight.grad).reshape(-1), factor)
        weight.grad = None

    def _apply(self, count: int, rate: float, scale: float, *, decay: bool = True) -> None:
        options, totals = self.options, self.gradients.allocate()
        plain = Step(
            rule=options.optimizer,
            number=count,
            lr=rate,
            weight_decay=0.0,
            betas=(options.adam_beta1, options.adam_beta2),
            eps=options.adam_epsilon,
            gradient_scale=scale,
            average_decay=self.average_decay,
        )
        decaying = plain._replace(weight_decay=options.weight_decay * decay)

        def update(step: Step, weight: Tensor, gradient: Tensor, **state: Tensor) -> None:
            self._trunk.kernels.update(step, weight, gradient, state)

        for index, operands in enumerate(self.state.by_piece()):
            operands["gradient"] = totals.piece(index, written=False)
            step = decaying if self._pieces[index].decays else plain
            self._staging.run(partial(update, step), operands)
        self._staging.finish()

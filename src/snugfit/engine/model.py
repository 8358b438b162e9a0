"""Models as methods use them. Packs, devices and ranks stay behind them."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from snugfit.engine.batch import SAMPLER_LOGPROBS, Batch
from snugfit.engine.metrics import Metrics, PhaseProfiler
from snugfit.engine.optim.optimizer import Optimizer
from snugfit.engine.packs import Pack, forked_after, is_split, pack_batch, with_tokens
from snugfit.engine.trajectories import Indices, padded
from snugfit.engine.trunk import Trunk
from snugfit.errors import InputError
from snugfit.models.heads import ChunkedHead
from snugfit.models.multimodal import in_tower
from snugfit.models.rows import PackedSequence

Loss = Callable[..., Mapping[str, Tensor]]
"""Takes a model's outputs for some responses. Returns "loss" and any other metrics, each as those
responses' share of the whole step, so that shares add up however the step is split."""


@dataclass(eq=False, repr=False)
class Model(ABC):
    """A trunk, perhaps with an adapter, in one role. A subclass says what it puts out."""

    _extra_outputs: ClassVar[int] = 0
    """For each response, beyond one for each token."""

    role: str
    trunk: Trunk
    adapter: str | None
    metrics: Metrics
    profiler: PhaseProfiler
    whole_groups: bool
    """Whether a loss compares a prompt's responses, and so needs them together."""

    def __post_init__(self) -> None:
        self.optimizer: Optimizer | None = None
        self.updates = 0
        self.forward_hooks: list[Callable[[Batch, list[tuple[Pack, Tensor]]], None]] = []
        """Called after each pass over a batch, with the packs that ran here and their outputs."""
        (role,) = (role for role in self.trunk.spec.roles if role.name == self.role)
        self.replays, self.balance = role.replays, role.balance
        self._learning = self._grad_enabled = True
        self._logged: defaultdict[str, float] = defaultdict(float)

    def own_parameters(self) -> dict[str, nn.Parameter]:
        """What training this model changes."""
        backbone = self.trunk.backbone
        if self.adapter is not None:
            return backbone.adapter_parameters(self.adapter)
        return {
            name: tensor
            for name, tensor in backbone.base_tensors().items()
            if isinstance(tensor, nn.Parameter)
            and (self.trunk.spec.trains_tower or not in_tower(name))
        }

    def backward(self, batch: Batch, loss: Loss, /, **arguments: Any) -> None:
        """Add the gradient of `loss(outputs, **arguments)` to that of the coming step.

        The loss is called on a few responses at a time. A tensor among the arguments has one row
        per response, and is cut to match; anything else is passed as it is.
        """
        assert self.optimizer or not self._learning, f"the {self.role} is frozen"
        for name, value in arguments.items():
            if isinstance(value, Tensor) and value.ndim and len(value) != len(batch):
                raise InputError(f"{name} has {len(value)} rows for {len(batch)} responses.")
        as_run, short = self._as_run(batch)
        if is_split(as_run, self.trunk.choices.pack_tokens, short, groups=self.whole_groups):
            loss, arguments = _with_gradient, {"grads": self._output_grads(batch, loss, arguments)}
            if not self._learning:
                return
        with self.profiler.phase("update"):
            self._run_packs(batch, loss, arguments)

    def step(self) -> None:
        """Update the weights from the gradients since the last step."""
        if self._learning:
            assert self.optimizer is not None, f"the {self.role} is frozen"
            self.updates += 1  # first, so that a step that fails halfway counts as a change
            with self.profiler.phase("optimizer"):
                self._logged["grad_norm"] = self.optimizer.step(self._logged.get("loss", 0.0))
        for name, value in self._logged.items():
            self.metrics.from_method(
                name if self.role == "policy" else f"{self.role}_{name}", value
            )
        self._logged.clear()

    def abandon_update(self) -> None:
        """Forget the backward passes since the last step."""
        self._logged.clear()
        if self.optimizer is not None:
            self.optimizer.discard_gradients()

    @contextmanager
    def measuring(self, only: bool = True, *, as_update: bool = False) -> Iterator[None]:
        """Within this, `backward` and `step` report their metrics and change nothing.

        `as_update` runs the update's own forward pass, so that nothing has to be compiled anew.
        """
        before = self._learning, self._grad_enabled
        if only:
            self._learning, self._grad_enabled = False, self._grad_enabled and as_update
        try:
            yield
        finally:
            self._learning, self._grad_enabled = before

    @torch.no_grad()
    def outputs(self, batch: Batch) -> Tensor:
        """What a loss would be given, for the whole batch and without gradients."""
        with self.profiler.phase("score"):
            outputs = [(pack, self._forward(pack)) for pack in self._own_packs(batch)]
        for hook in self.forward_hooks:
            hook(batch, outputs)
        own = [(p.rows, out.cpu().numpy()[self._present(batch, p.rows)]) for p, out in outputs]
        extra = self._extra_outputs
        gathered = torch.zeros(len(batch), batch.width + extra)
        for rows, values in chain(*self.trunk.ranks.gather(own)):
            gathered.numpy()[rows] += padded(values, batch.sizes[rows] + extra, batch.width + extra)
        return gathered

    def _output_grads(self, batch: Batch, loss: Loss, arguments: Mapping[str, Any]) -> Tensor:
        """d loss / d outputs, from a pass ahead of the update (Gao et al. 2021, gradient caching).

        Given those, each response can run its backward pass alone, whatever else the loss reads.
        """
        outputs = self.outputs(batch).requires_grad_()
        arguments = {
            name: batch.sampler_logprobs if value is SAMPLER_LOGPROBS else value
            for name, value in arguments.items()
        }
        with torch.enable_grad():
            share = _checked(loss(outputs, **arguments))
        for name, value in share.items():
            self._logged[name] += float(value.detach())
        return torch.autograd.grad(share["loss"], outputs)[0]

    def _run_packs(self, batch: Batch, loss: Loss, arguments: Mapping[str, Any]) -> None:
        shares, outputs = [], []
        for pack in self._own_packs(batch):
            with torch.set_grad_enabled(self._grad_enabled):
                output = self._forward(pack)
                if len(pack.rows):
                    own = {name: self._cut(value, pack) for name, value in arguments.items()}
                    share = _checked(loss(output, **own))
                else:  # an idle rank still takes part in its team's gathers and reductions
                    share = {"loss": output.sum()}
                if self._learning and self.trunk.balance:
                    share = self._balanced(share, self.trunk.balance.finish(), pack.batch)
            if self.optimizer and self._learning:
                self.optimizer.backward(share["loss"])
            shares += [(name, value.detach()) for name, value in share.items()]
            outputs.append((pack, output.detach()))
        for name, value in chain(*self.trunk.ranks.gather([(k, float(v)) for k, v in shares])):
            self._logged[name] += value
        for hook in self.forward_hooks:
            hook(batch, outputs)

    def _balanced(self, share: Mapping[str, Tensor], total: Tensor, batch: Batch) -> Any:
        """With a pack's share of the mean balance loss of the batch's sequences."""
        balance = total / int(batch.trajectories.branches.sizes.sum())
        return {**share, "loss": share["loss"] + self.balance * balance, "balance_loss": balance}

    def _own_packs(self, batch: Batch) -> list[Pack]:
        ranks = self.trunk.ranks
        as_run, short = self._as_run(batch)
        packs = pack_batch(as_run, self.trunk.choices.pack_tokens, ranks.size, short)
        own = [pack for pack in ranks.share(packs) if len(pack.rows) or ranks.shards > 1]
        return with_tokens(as_run, own, experts=self.replays)

    def _as_run(self, batch: Batch) -> tuple[Batch, int | None]:
        """What is packed, and the longest sequence that takes LongRoPE's short frequencies."""
        return batch, self.trunk.backbone.short_positions

    def _forward(self, pack: Pack) -> Tensor:
        context = self.trunk.backbone.context
        context.long_rope, context.scalar = pack.is_long, isinstance(self, ScalarModel)
        return self.trunk.run(pack.trees(), self.adapter, partial(self._read, pack), pack.experts)

    def _cut(self, value: Any, pack: Pack) -> Any:
        if value is SAMPLER_LOGPROBS:
            return self.trunk.upload(pack.trajectories.logprobs(pack.batch.width))
        if not isinstance(value, Tensor):
            return value
        return self.trunk.upload(value[pack.rows] if value.ndim else value)

    def _spread(self, values: Tensor, places: np.ndarray) -> Tensor:
        """Put values where the mask `places` is true, in a tensor of zeros."""
        index = self.trunk.upload(np.flatnonzero(places))
        return values.new_zeros(places.size).index_copy(0, index, values).view(places.shape)

    def _present(self, batch: Batch, rows: Indices) -> np.ndarray:
        """Where these responses have outputs, and not padding."""
        return np.arange(-self._extra_outputs, batch.width) < batch.sizes[rows, None]

    @abstractmethod
    def _read(self, pack: Pack, row: PackedSequence, hidden: Tensor) -> Tensor:
        """The fp32 outputs for a pack's responses, from its last hidden states."""


def _with_gradient(outputs: Tensor, grads: Tensor) -> dict[str, Tensor]:
    """Zero, with `grads` as its gradient."""
    return {"loss": ((outputs - outputs.detach()) * grads).sum()}


def _checked(share: Any) -> Mapping[str, Tensor]:
    if not isinstance(share, Mapping) or "loss" not in share:
        raise InputError('A loss function must return a dictionary, such as {"loss": total}.')
    for name, value in share.items():
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise InputError(f"The {name!r} that a loss function returns must be a scalar tensor.")
    return share


class LanguageModel(Model):
    def logprobs(self, batch: Batch) -> Tensor:
        """[responses, width]: each trained token's log-probability, at the batch's temperature."""
        return self.outputs(batch)

    def sequence_logprobs(self, batch: Batch) -> Tensor:
        """[responses]: the sums of `logprobs`."""
        return self.logprobs(batch).sum(1)

    def _as_run(self, batch: Batch) -> tuple[Batch, int | None]:
        """A token is drawn with the frequencies for the length before it, and so scored."""
        short = self.trunk.backbone.short_positions
        if short is None or batch.sampled is None:
            return batch, short
        return forked_after(batch, short + 1), short + 1

    def _read(self, pack: Pack, row: PackedSequence, hidden: Tensor) -> Tensor:
        trunk = self.trunk
        states = pack.states(row.branch_starts)
        trained = states >= 0
        states = states[trained]
        transform = trunk.source.transform._replace(temperature=pack.batch.temperature)
        logprobs = ChunkedHead(transform, trunk.choices.head_tokens, trunk.kernels).logprobs(
            hidden.index_select(0, trunk.upload(states)),
            trunk.upload(row.tokens[states + 1]),
            trunk.backbone.active_head(),
        )
        return self._spread(logprobs, trained)


class ScalarModel(Model):
    """A reward model or a critic. Outputs are [responses, width + 1]: the one at i has seen the
    first i tokens of the response."""

    _extra_outputs = 1

    def __init__(self, *args: Any, head: Tensor) -> None:
        super().__init__(*args)
        weight = head.to(self.trunk.device, self.trunk.backbone.dtype, copy=True)
        self.head = nn.Parameter(weight, requires_grad=False)
        self.pad_id = getattr(self.trunk.source.model.config, "pad_token_id", None)

    def own_parameters(self) -> dict[str, nn.Parameter]:
        return super().own_parameters() | {"score.weight": self.head}

    def score_places(self, batch: Batch) -> Tensor:
        """[responses, 1]: the output that stock transformers takes, at the last non-pad token."""
        own = (np.array(r.ids) for example in batch.own_examples() for r in example.responses)
        places = [np.flatnonzero(ids != self.pad_id).max(initial=-1) + 1 for ids in own]
        return batch.gathered(torch.tensor(places, dtype=torch.int64))[:, None]

    def scores(self, batch: Batch) -> Tensor:
        """[responses]"""
        return self.outputs(batch).gather(1, self.score_places(batch))[:, 0]

    def _read(self, pack: Pack, row: PackedSequence, hidden: Tensor) -> Tensor:
        present = self._present(pack.batch, pack.rows)
        branch, offset = np.nonzero(present)
        states = self.trunk.upload(row.branch_starts[branch] + offset)
        return self._spread(linear(hidden.float(), self.head.float())[states, 0], present)

"""Tensor-parallel generation over FSDP2's resting shards. Only activations cross between ranks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import _functional_collectives as collectives
from torch.nn.functional import linear, pad

from snugfit.engine.sharding import local, local_region, span
from snugfit.engine.trunk import Trunk
from snugfit.models.attention import Layout, Scoring
from snugfit.models.parallel import Side, splits_heads, tensor_parallel_sides
from snugfit.models.projection import Projection
from snugfit.rollout.view import View, second_skeleton

# Renamed in torch 2.13.
_all_gather = getattr(collectives, "all_gather_single", collectives.all_gather_tensor)


@dataclass(frozen=True)
class Team:
    group: Any
    index: int
    size: int

    def sum(self, partial_sum: Tensor) -> Tensor:
        return collectives.wait_tensor(collectives.all_reduce(partial_sum, "sum", self.group))

    def join(self, part: Tensor, width: int) -> Tensor:
        """Each rank's span of the last axis, side by side."""
        padded = pad(part, (0, -(-width // self.size) - part.shape[-1]))[None].contiguous()
        parts = collectives.wait_tensor(_all_gather(padded, 0, self.group))
        return parts.movedim(0, -2).flatten(-2)[..., :width].contiguous()


class ShardView(View):
    def __init__(self, trunk: Trunk) -> None:
        super().__init__(trunk)
        assert trunk.ranks.mesh is not None
        mesh = trunk.ranks.mesh["shards"]
        self._team = team = Team(mesh.get_group(), mesh.get_local_rank(), mesh.size())
        self.team_size = team.size
        self.backbone = second_skeleton(trunk)

        sources = trunk.backbone.base_tensors()
        for name, tensor in self.backbone.base_tensors().items():
            tensor.data = local(sources[name])
        sides = tensor_parallel_sides(trunk.backbone, team.size)
        for name, source in trunk.backbone.projections():
            projection = self.backbone.stock.get_submodule(name)
            _narrow_projection(projection, source, sides.get(name), team)
        self._narrow_embedding()

        self._own_heads: slice | None = None
        if splits_heads(trunk.backbone, team.size):
            self.kv_heads //= team.size
            for module in self.backbone.modules():
                if hasattr(module, "num_heads"):  # OPT reshapes by this, the others by head width
                    module.num_heads //= team.size  # type: ignore[assignment, operator]
        else:
            self._own_heads, self._counts = _key_heads_of(team, self.kv_heads)
            self.kv_heads = self._own_heads.stop - self._own_heads.start

    def hidden(self, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        if self._own_heads is not None:
            heads = self._own_heads
            layout = _SomeHeads(layout, heads.start, heads.stop, self._counts, self._team)
        return super().hidden(tokens, positions, layout)

    def raw_logits(self, hidden: Tensor) -> Tensor:
        head = self.backbone.active_head()
        if head.weight is not self.backbone.language_head.weight:  # an adapter's is whole
            return super().raw_logits(hidden)
        raw = self._team.join(linear(hidden, head.weight), self.trunk.spec.shape.vocabulary)
        raw = raw if head.bias is None else raw + head.bias
        return head.with_rows(raw, head.row_logits(hidden))

    def _narrow_embedding(self) -> None:
        """Each rank looks up the tokens of its own rows, and gives zeros for the rest."""
        embedding = self.backbone.stock.get_input_embeddings()
        rows, _ = local_region(self.trunk.backbone.stock.get_input_embeddings().weight)
        embedding.padding_idx = None
        stock_forward = embedding.forward

        def forward(tokens: Tensor) -> Tensor:
            own = (tokens >= rows.start) & (tokens < rows.stop)
            found = stock_forward(torch.where(own, tokens - rows.start, 0))
            return self._team.sum(found * own[..., None])

        embedding.forward = forward


def _narrow_projection(
    projection: Projection, source: Projection, side: Side | None, team: Team
) -> None:
    """Cut the bias and the adapters, which are whole on each rank, to match the weight's shard."""
    outputs = inputs = slice(None)
    exchange: Callable[[Tensor], Tensor] | None = None
    if side is Side.CLOSES:
        inputs = span(source.in_features, team.index, team.size)
        exchange = team.sum
    else:
        outputs = span(source.out_features, team.index, team.size)
        if side is None:
            exchange = partial(team.join, width=source.out_features)
    projection.exchange = exchange
    if source.bias is not None:
        added_elsewhere = side is Side.CLOSES and team.index > 0
        projection.bias = (
            None if added_elsewhere else nn.Parameter(source.bias.data[outputs], False)
        )
    for name, scale in source.lora_scales.items():
        down, up = source.lora_A[name].data[:, inputs], source.lora_B[name].data[outputs]
        projection.add_adapter(name, down, up, scale)


def _key_heads_of(team: Team, kv_heads: int) -> tuple[slice, bool]:
    """A rank's key heads, and whether its result counts: with few heads, some ranks double up."""
    start, stop = (index * kv_heads // team.size for index in (team.index, team.index + 1))
    return slice(start, max(stop, start + 1)), stop > start


@dataclass(frozen=True)
class _SomeHeads:
    """Where the projections give every rank all heads, each caches and attends with only some."""

    inner: Any
    start: int
    stop: int
    counts: bool
    team: Team

    def at_block(self, index: int) -> "_SomeHeads":
        return replace(self, inner=self.inner.at_block(index))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        group = query.shape[1] // key.shape[1]
        own, queries = slice(self.start, self.stop), slice(self.start * group, self.stop * group)
        output = self.inner.attend(query[:, queries], key[:, own], value[:, own], scoring)
        before, after = queries.start, query.shape[1] - queries.stop
        output = pad(
            output if self.counts else torch.zeros_like(output), (0, 0, 0, 0, before, after)
        )
        return self.team.sum(output.contiguous())

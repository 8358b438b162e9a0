"""Views of the trainer's weights for generation: whole, gathered, or tensor-parallel shards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import _functional_collectives as collectives
from torch.nn.functional import linear, pad

from snugfit.distributed.sharding import fill, local, local_region, span, whole
from snugfit.engine import levers
from snugfit.engine.trunk import Trunk
from snugfit.models.attention import AttentionMetadata, AttentionParams
from snugfit.models.backbone import Backbone
from snugfit.models.experts import ExpertLinear
from snugfit.models.layers.attention import own_kv_heads
from snugfit.models.linear import LoRALinear
from snugfit.models.multimodal import in_tower
from snugfit.rollout.fp8_copy import FP8Copy
from snugfit.rollout.kv_cache import KVCache


class WeightView:
    """A trunk that is whole on this rank, which generates its share of the prompts alone."""

    team_size, team_rank = 1, 0
    """How many ranks decode the same completions together, and which of them this is."""

    def __init__(self, trunk: Trunk) -> None:
        self.trunk, self.backbone = trunk, trunk.backbone

    @contextmanager
    def opened(self) -> Iterator[None]:
        yield

    def new_cache(self, tokens: int, window_tokens: int, rows: int) -> KVCache:
        mixers = [layer.mixer for layer in self.backbone.layers]
        dtype = torch.uint8 if self.trunk.choices.fp8_rollouts else self.backbone.dtype
        place = self.team_size, self.team_rank, dtype, self.trunk.device
        return KVCache.of(mixers, tokens, window_tokens, rows, *place)

    def hidden(self, tokens: Tensor, positions: Tensor, attn_metadata: AttentionMetadata) -> Tensor:
        return self.backbone(tokens, positions, attn_metadata, lambda hidden: hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        head = self.backbone.active_head()
        return head.with_rows(linear(hidden, head.weight, head.bias), head.row_logits(hidden))


class ReplicaView(WeightView):
    """A trunk that is gathered, or rounded to FP8, once for each rollout and freed after it."""

    def __init__(self, trunk: Trunk) -> None:
        super().__init__(trunk)
        self.backbone = second_skeleton(trunk)
        self._copy = FP8Copy(self.backbone, trunk.backbone)

    @contextmanager
    def opened(self) -> Iterator[None]:
        try:
            for tensor, source in self._copy.unrounded:
                tensor.data = whole(source)
            with self._copy.made_from(whole):
                yield
        finally:
            for tensor, _ in self._copy.unrounded:
                tensor.data = tensor.new_empty(0)


def view_of(trunk: Trunk) -> WeightView:
    if trunk.ranks.shards > 1 and trunk.choices.generate == "shards":
        return ShardView(trunk)
    is_copied = trunk.ranks.shards > 1 or trunk.choices.copies_for_rollouts(trunk.spec)
    return ReplicaView(trunk) if is_copied else WeightView(trunk)


def second_skeleton(trunk: Trunk) -> Backbone:
    """The trunk's model again, free of FSDP2's hooks, with empty tensors to point at weights."""
    backbone = trunk.skeleton(in_fp8=trunk.choices.copies_for_rollouts(trunk.spec))
    types = {t: source.dtype for t, source in FP8Copy(backbone, trunk.backbone).unrounded}
    for tensor in backbone.base_tensors().values():
        fill(tensor, torch.empty(0, dtype=types.get(tensor, torch.uint8), device=trunk.device))
    for path, theirs in trunk.backbone.adaptable():
        if in_tower(path):  # which is whole on each rank, and serves as it is
            continue
        ours = backbone.stock.get_submodule(path)
        for name, scale in theirs.lora_scales.items():
            ours.add_adapter(name, theirs.lora_A[name].data, theirs.lora_B[name].data, scale)
    backbone.share_replacements(trunk.backbone)
    if trunk.choices.compile:
        levers.compile_blocks(backbone)
    return backbone.to(trunk.device)


# Renamed in torch 2.13.
_all_gather = getattr(collectives, "all_gather_single", collectives.all_gather_tensor)


@dataclass(frozen=True)
class TensorParallelGroup:
    group: Any
    index: int
    size: int

    def all_reduce(self, partial_sum: Tensor) -> Tensor:
        return collectives.wait_tensor(collectives.all_reduce(partial_sum, "sum", self.group))

    def all_gather(self, part: Tensor, width: int) -> Tensor:
        """Each rank's span of the last axis, side by side."""
        padded = pad(part, (0, -(-width // self.size) - part.shape[-1]))[None].contiguous()
        parts = collectives.wait_tensor(_all_gather(padded, 0, self.group))
        return parts.movedim(0, -2).flatten(-2)[..., :width].contiguous()


class ShardView(WeightView):
    """Tensor-parallel generation over FSDP2's resting shards. Only activations cross ranks."""

    def __init__(self, trunk: Trunk) -> None:
        super().__init__(trunk)
        assert trunk.ranks.mesh is not None
        mesh = trunk.ranks.mesh["shards"]
        self.team_size, self.team_rank = mesh.size(), mesh.get_local_rank()
        self._team = team = TensorParallelGroup(mesh.get_group(), self.team_rank, self.team_size)
        self.backbone = second_skeleton(trunk)

        self._copy = FP8Copy(self.backbone, trunk.backbone)
        for tensor, resting in self._copy.unrounded:
            tensor.data = local(resting)
        styles = trunk.backbone.tensor_parallel_styles(team.size)
        for name, source in trunk.backbone.linears():
            layer = self.backbone.stock.get_submodule(name)
            if isinstance(layer, ExpertLinear):
                _narrow_experts(layer, source, team)
            else:
                _narrow_linear(layer, source, styles.get(source), team)
        self._narrow_embedding()

        self._divides_heads = []
        for block, layer in zip(self.backbone.blocks, self.backbone.layers, strict=True):
            if is_split := layer.mixer.splits(team.size, self.backbone.group_size):
                layer.mixer.narrow(block, team.size, team.index)
            self._divides_heads.append(layer.mixer.caches_by_head and not is_split)

    @contextmanager
    def opened(self) -> Iterator[None]:
        with self._copy.made_from(local):
            yield

    def hidden(self, tokens: Tensor, positions: Tensor, attn_metadata: AttentionMetadata) -> Tensor:
        attn_metadata = _HeadParallelAttention(attn_metadata, self._team, self._divides_heads)
        return super().hidden(tokens, positions, attn_metadata)

    def logits(self, hidden: Tensor) -> Tensor:
        head = self.backbone.active_head()
        if head.weight is not self.backbone.language_head.weight:  # an adapter's is whole
            return super().logits(hidden)
        vocabulary = self.trunk.spec.shape.vocabulary
        logits = self._team.all_gather(linear(hidden, head.weight), vocabulary)
        logits = logits if head.bias is None else logits + head.bias
        return head.with_rows(logits, head.row_logits(hidden))

    def _narrow_embedding(self) -> None:
        """Each rank looks up the tokens of its own rows, and gives zeros for the rest."""
        embedding = self.backbone.stock.get_input_embeddings()
        rows, _ = local_region(self.trunk.backbone.stock.get_input_embeddings().weight)
        embedding.padding_idx = None
        stock_forward = embedding.forward

        def forward(tokens: Tensor) -> Tensor:
            own = (tokens >= rows.start) & (tokens < rows.stop)
            found = stock_forward(torch.where(own, tokens - rows.start, 0))
            return self._team.all_reduce(found * own[..., None])

        embedding.forward = forward


def _narrow_linear(
    layer: LoRALinear, source: LoRALinear, style: str | None, team: TensorParallelGroup
) -> None:
    """Cut the bias and the adapters, which are whole on each rank, to match the weight's shard."""
    outputs = inputs = slice(None)
    collective: Callable[[Tensor], Tensor] | None = None
    if style == "rowwise":
        inputs = span(source.in_features, team.index, team.size)
        collective = team.all_reduce
    else:
        outputs = span(source.out_features, team.index, team.size)
        if style is None:
            collective = partial(team.all_gather, width=source.out_features)
    layer.collective = collective
    if source.bias is not None:
        added_elsewhere = style == "rowwise" and team.index > 0
        layer.bias = None if added_elsewhere else nn.Parameter(source.bias.data[outputs], False)
    for name, scale in source.lora_scales.items():
        lora_A, lora_B = source.lora_A[name].data[:, inputs], source.lora_B[name].data[outputs]
        layer.add_adapter(name, lora_A, lora_B, scale)


def _narrow_experts(layer: ExpertLinear, source: LoRALinear, team: TensorParallelGroup) -> None:
    """A rank has some experts whole, and adds what they make of every token to the others'."""
    own = span(layer.experts, team.index, team.size)
    layer.first, layer.collective = own.start, team.all_reduce
    for name, scale in source.lora_scales.items():
        layer.add_adapter(name, source.lora_A[name].data[own], source.lora_B[name].data[own], scale)


@dataclass(frozen=True)
class _HeadParallelAttention(AttentionMetadata):
    """Where the projections give every rank all heads, each caches and attends with only some."""

    inner: AttentionMetadata
    team: TensorParallelGroup
    applies: Sequence[bool] = ()
    """For each block. The linear layers of others give a rank only its own heads anyway."""

    def at_block(self, index: int) -> AttentionMetadata:
        inner = self.inner.at_block(index)
        return _HeadParallelAttention(inner, self.team) if self.applies[index] else inner

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        own, counts = own_kv_heads(key.shape[1], self.team.size, self.team.index)
        group = query.shape[1] // key.shape[1]
        queries = slice(own.start * group, own.stop * group)
        if params.sinks is not None:
            params = AttentionParams(*params[:3], params.sinks[queries])
        output = self.inner.attend(query[:, queries], key[:, own], value[:, own], params)
        before, after = queries.start, query.shape[1] - queries.stop
        output = pad(output if counts else torch.zeros_like(output), (0, 0, 0, 0, before, after))
        return self.team.all_reduce(output.contiguous())

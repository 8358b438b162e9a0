"""The weights that generation reads. They are the trainer's own, so nothing needs syncing."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.functional import linear

from snugfit.engine import levers
from snugfit.engine.sharding import fill, whole
from snugfit.engine.trunk import Trunk
from snugfit.models.attention import Layout
from snugfit.models.backbone import Backbone


class View:
    """A trunk that is whole on this rank, which generates its share of the prompts alone."""

    team_size = 1
    """How many ranks decode the same completions together."""

    def __init__(self, trunk: Trunk) -> None:
        self.trunk, self.backbone = trunk, trunk.backbone
        _, self.kv_heads, self.head_dim = trunk.backbone.attention_sizes

    @contextmanager
    def opened(self) -> Iterator[None]:
        yield

    def hidden(self, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        return self.backbone(tokens, positions, layout, lambda hidden: hidden)

    def raw_logits(self, hidden: Tensor) -> Tensor:
        head = self.backbone.active_head()
        return head.with_rows(linear(hidden, head.weight, head.bias), head.row_logits(hidden))


class ReplicaView(View):
    """A sharded trunk, gathered once for each rollout and freed after it."""

    def __init__(self, trunk: Trunk) -> None:
        super().__init__(trunk)
        self.backbone = second_skeleton(trunk)
        for (_, ours), (_, theirs) in zip(
            self.backbone.projections(), trunk.backbone.projections(), strict=True
        ):
            for name, scale in theirs.lora_scales.items():
                ours.add_adapter(name, theirs.lora_A[name].data, theirs.lora_B[name].data, scale)

    @contextmanager
    def opened(self) -> Iterator[None]:
        sources = self.trunk.backbone.base_tensors()
        tensors = self.backbone.base_tensors()
        try:
            for name, tensor in tensors.items():
                tensor.data = whole(sources[name])
            yield
        finally:
            for tensor in tensors.values():
                tensor.data = tensor.new_empty(0)


def second_skeleton(trunk: Trunk) -> Backbone:
    """The trunk's model again, free of FSDP2's hooks, with empty tensors to point at weights."""
    backbone = trunk.skeleton()
    sources = trunk.backbone.base_tensors()
    for name, tensor in backbone.base_tensors().items():
        fill(tensor, torch.empty(0, dtype=sources[name].dtype, device=trunk.device))
    backbone.share_replacements(trunk.backbone)
    if trunk.choices.compile:
        levers.compile_blocks(backbone)
    return backbone.to(trunk.device)

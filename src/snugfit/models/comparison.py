"""Holding our forward passes to the stock one, on a shrunken copy of a model's config.

Some families ignore a registered attention function, mix tokens outside it, or let a token see
those after it. All of those give wrong numbers without an error.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from snugfit.kernels.logits import LogitTransform
from snugfit.models.attention import AttentionParams, TorchAttention
from snugfit.models.backbone import Backbone
from snugfit.models.general import on_general_path
from snugfit.models.general.passes import StockCache
from snugfit.models.general.survey import read_transform
from snugfit.models.multimodal import Multimodal
from snugfit.models.rows import PackedSequence, Tree
from snugfit.models.shrinking import WINDOW, shrink, small_model
from snugfit.models.stock import stock_model

_TOLERANCE = 1e-4
# Prompts and branches are each longer than a shrunken window, and together than a chunk.
_TREES = (
    Tree([3, 9, 4, 17, 26], [[5, 11, 6, 19], [21, 7, 8, 30, 10]]),
    Tree([12, 13], [[14, 25, 16]]),
)


class Comparison:
    """A shrunken stock model with every kind of layer, and the logits that it gives.

    A multimodal model gives them as a whole, since it may change its text model's logits or mask.
    """

    def __init__(self, config: Any, multimodal: Multimodal | None = None) -> None:
        self._small = shrink(config)
        self._stock = small_model(lambda: stock_model(self._small, torch.float32, "eager"))
        self._whole = multimodal.around(self._stock) if multimodal else self._stock
        self._sequences = [[*tree.prefix, *each] for tree in _TREES for each in tree.branches]
        self._expected = [
            self._whole(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
            for ids in self._sequences
        ]

    def packed(self) -> LogitTransform:
        """What the family does to its raw logits. Raises unless packed rows give the stock ones."""
        backbone, row = self._backbone(self._small), PackedSequence.of(_TREES)
        attn_metadata = _CheckedAttention(row, backbone)
        tokens, positions = torch.from_numpy(row.tokens), torch.from_numpy(row.position_ids)
        logits = backbone(tokens, positions, attn_metadata, backbone.language_head)
        if attn_metadata.calls != [layer.mixer.attention_calls for layer in backbone.layers]:
            raise ValueError("not all of its blocks use the registered attention function once")

        transform, _ = read_transform(self._whole)
        sizes = [len(branch) for tree in _TREES for branch in tree.branches]
        for start, size, expected in zip(row.branch_starts, sizes, self._expected, strict=True):
            ours = transform.apply(logits[start : start + size])
            _check(ours, expected[-size:], "its packed logits differ from the stock ones")
        return transform

    def general(self) -> tuple[str, bool]:
        """The attention that the general path takes, and whether the stock cache is right."""
        with suppress(Exception):  # a fused kernel may drop a cap or a mask
            return "", self._check_general("")
        return "eager", self._check_general("eager")

    def _check_general(self, attention: str) -> bool:
        backbone = self._backbone(on_general_path(self._small, attention))
        survey, head = backbone.survey, backbone.active_head()
        assert survey is not None

        def logits(states: Tensor) -> Tensor:
            return survey.transform.apply(torch.nn.functional.linear(states, *head[:2]))

        for count, fault in (
            (None, "its logits differ from the stock ones"),
            (-3, "it is not causal: later tokens change a token's logits"),
        ):
            tokens = torch.tensor(self._sequences[0][:count])
            _check(backbone(tokens, tokens, None, logits), self._expected[0][:count], fault)
        with suppress(Exception):
            self._check_cache(backbone, logits)
            return True
        return False

    def _check_cache(self, backbone: Backbone, logits: Any) -> None:
        """As sampling uses it: a prompt's rows decode together beside another's, and one ends."""
        (first, second), shared = self._sequences[:2], len(_TREES[0].prefix)
        cache, neighbour = StockCache(backbone.stock), StockCache(backbone.stock)
        cache.extend(torch.tensor([first[:shared]]))
        cache.select([0, 0])
        neighbour.extend(torch.tensor([self._sequences[2]]))
        for place in range(shared, len(second)):
            rows = [0, 1] if place < len(first) else [1]
            if place == len(first):
                cache.select(rows)
            states = cache.extend(torch.tensor([[self._sequences[row][place]] for row in rows]))
            expected = torch.stack([self._expected[row][place] for row in rows])
            _check(logits(states), expected, "its cache changes its logits")

    def _backbone(self, config: Any) -> Backbone:
        backbone, state = Backbone(config, torch.float32), self._stock.state_dict()
        for name in backbone.stored_transposed:
            state[name] = state[name].mT
        backbone.stock.load_state_dict(state, assign=True)
        return backbone


def _check(ours: Tensor, expected: Tensor, fault: str) -> None:
    if not (error := float((ours - expected).norm() / expected.norm())) < _TOLERANCE:
        raise ValueError(f"{fault} by {error:.2%}")


class _CheckedAttention(TorchAttention):
    def __init__(self, row: PackedSequence, backbone: Backbone) -> None:
        super().__init__(row, torch.device("cpu"))
        self._layers, self._block, self.calls = backbone.layers, 0, [0] * len(backbone.layers)

    def at_block(self, index: int) -> "_CheckedAttention":
        self._block = index
        return self

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        self.calls[self._block] += 1
        self._layers[self._block].mixer.check(query, key, value, params)
        if params.window not in (None, WINDOW):
            raise ValueError("its attention does not have the window that its config gives")
        return super().attend(query, key, value, params)

"""Forward passes of a stock model, which stop short of its logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import ALL_CACHE_NAMES

from snugfit.models.general import is_encoder


def head_inputs(stock: Any, tokens: Tensor, **arguments: Any) -> tuple[Tensor, Any]:
    """What the language head is given for `tokens` [rows, tokens], and the stock output.

    The whole model runs, since some transform their states between the last block and the head.
    """
    given = []

    def withhold(head: Any, inputs: tuple[Tensor]) -> Tensor:
        given.append(inputs[0])
        return inputs[0][:, :0]

    with stock.get_output_embeddings().register_forward_pre_hook(withhold):
        output = stock(input_ids=tokens, return_dict=True, **arguments)
    return given[0], output


def scalar_inputs(stock: Any, tokens: Tensor) -> Tensor:
    """What a scalar head reads for `tokens` [1, tokens]. An encoder gives its score at each."""
    if is_encoder(stock.config):
        return stock(input_ids=tokens, return_dict=True).logits.expand(*tokens.shape, 1)
    return decoder_of(stock)(input_ids=tokens, use_cache=False, return_dict=True)[0]


def decoder_of(stock: Any) -> Any:
    """The model less its head."""
    return stock.model if stock.base_model is stock else stock.base_model


class StockCache:
    """Continuations of one sequence, in the family's own cache.

    All rows have one length, so they decode together without padding or a mask.
    """

    def __init__(self, stock: Any) -> None:
        self._stock, self._length, self._shift = stock, 0, 0
        self.held: dict[str, Any] = {}
        """By the name under which the model takes it."""

    def extend(self, tokens: Tensor, whole_model: Any = None) -> Tensor:
        """The head's input [rows, width] after `tokens` [rows, tokens].

        Only the first call may give several tokens: some recurrences would start afresh.
        If those have images, they go through the `whole_model`.
        """
        arguments, start = dict(self.held), self._length
        self._length += tokens.shape[1]
        # Bamba does not count on from its cache.
        if self._shift or self._stock.config.model_type == "bamba":
            positions = torch.arange(start, self._length).to(tokens) + self._shift
            arguments["position_ids"] = positions.expand_as(tokens)
        stock = whole_model or self._stock
        states, output = head_inputs(stock, tokens, use_cache=True, **arguments)
        if whole_model and getattr(whole_model.base_model, "rope_deltas", None) is not None:
            self._shift = int(whole_model.base_model.rope_deltas)  # of multimodal RoPE
        self.held = {name: output[name] for name in ALL_CACHE_NAMES if name in output}
        return states[:, -1].clone()

    def select(self, rows: Sequence[int]) -> None:
        """Keep these rows, each as often as it is named."""
        index = torch.tensor(rows, device=self._stock.device)
        for cache in self.held.values():
            cache.reorder_cache(index)

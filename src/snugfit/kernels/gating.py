"""The middle of a gated MLP, with those halves of its three LoRA updates that touch its width."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn.functional import gelu, silu

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
}


def gate(
    gates: Tensor, values: Tensor, narrow: Tensor, wide: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    """The MLP's states [rows, width], and the narrow product [rows, rank] of the last update.

    `gates` and `values` [rows, width] lack their updates, whose narrow products lie side by side in
    `narrow` [rows, 2 · rank]. `wide` [3, width, rank] holds their `up`, then the last one's `down`.
    """
    for_gates, for_values = narrow.chunk(2, 1)
    gates, values = gates + for_gates @ wide[0].T, values + for_values @ wide[1].T
    states = ACTIVATIONS[activation](gates) * values
    return states, states @ wide[2]

"""The gated delta rule and its short convolution in plain PyTorch (arXiv 2412.06464).

A causal convolution and SiLU turn each token's channels into a query, a key and a value, and the
first two are scaled to unit length. Each value head then updates a matrix S, [key_dim, value_dim]:

    S ← exp(decay) · S        S ← S + beta · k (v − Sᵀk)ᵀ        output = Sᵀq / √key_dim
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from snugfit.kernels.segments import MOST_STATES, Wave

NORM_EPSILON = 1e-6
_STEP_ROWS = MOST_STATES // 2  # a step holds twice as many copies of a state as a wave does


class State(NamedTuple):
    """All that some sequences remember of their tokens so far, in fp32."""

    matrices: Tensor
    """[sequences, value_heads, key_dim, value_dim]"""
    tails: Tensor
    """[sequences, taps − 1, channels]: the convolution's last inputs."""

    def take(self, places: Tensor) -> "State":
        """A copy of those at `places`. At -1 it is the state of a sequence with no tokens yet."""
        matrices, tails = self.matrices[places], self.tails[places]
        for part in (matrices, tails):
            part.flatten(1).masked_fill_(places[:, None] < 0, 0)
        return State(matrices, tails)


class DeltaSizes(NamedTuple):
    """Of one layer. A key head serves several neighbouring value heads."""

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    taps: int

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values, which lie side by side in the channels."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.value_heads * self.value_dim

    @property
    def matrix_elements(self) -> int:
        return self.value_heads * self.key_dim * self.value_dim

    @property
    def state_elements(self) -> int:
        return self.matrix_elements + (self.taps - 1) * sum(self.widths)

    def state(self, slots: Tensor) -> State:
        """A view of a cache, [slots, state_elements]."""
        matrices, tails = slots[:, : self.matrix_elements], slots[:, self.matrix_elements :]
        shape = self.value_heads, self.key_dim, self.value_dim
        return State(matrices.unflatten(1, shape), tails.unflatten(1, (self.taps - 1, -1)))


class DeltaInputs(NamedTuple):
    """What the rule reads of a row of tokens, or the gradients of that."""

    channels: Tensor
    """[tokens, channels], before the convolution."""
    decay: Tensor
    """[tokens, value_heads] in fp32: a logarithm, so at most 0."""
    beta: Tensor
    """[tokens, value_heads]"""
    filters: Tensor
    """[channels, taps]. The last tap reads the token itself."""

    def of_tokens(self, tokens: slice | tuple[slice, None]) -> "DeltaInputs":
        channels, decay, beta, filters = self
        return DeltaInputs(channels[tokens], decay[tokens], beta[tokens], filters)


def forward(
    sizes: DeltaSizes,
    inputs: DeltaInputs,
    wave: Wave,
    initial: State | None,
    output: Tensor | None,
    keeps: bool,
) -> Tensor | None:
    """Write a wave's rows of `output`, [tokens, value_heads, value_dim].

    Each segment starts from its `initial` state, or from nothing. With `keeps`, this returns
    their final matrices.
    """
    shape = len(wave.spans), sizes.value_heads, sizes.key_dim, sizes.value_dim
    finals = inputs.decay.new_empty(shape) if keeps else None
    for place, chunks in enumerate(wave.chunk_slices()):
        state = _start(sizes, inputs, initial, place)
        for tokens in chunks:
            rows, state = _chunk(sizes, inputs.of_tokens(tokens), state)
            if output is not None:
                output[tokens] = rows
        if finals is not None:
            finals[place] = state.matrices
    return finals


def backward(
    sizes: DeltaSizes,
    inputs: DeltaInputs,
    wave: Wave,
    initial: State | None,
    output_grad: Tensor,
    final_grads: Tensor | None,
    grads: DeltaInputs,
) -> State | None:
    """Write a wave's rows of `grads`, add to the filters' if any, and return `initial`'s."""
    initial_grads = initial and State(*map(torch.empty_like, initial))
    for place, chunks in enumerate(wave.chunk_slices()):
        states = [_start(sizes, inputs, initial, place)]
        for tokens in chunks[:-1]:
            states.append(_chunk(sizes, inputs.of_tokens(tokens), states[-1])[1])
        grad = _start(sizes, inputs, None, place)
        if final_grads is not None:
            grad = grad._replace(matrices=final_grads[place])
        for tokens in reversed(chunks):
            pull = torch.func.vjp(partial(_chunk, sizes), inputs.of_tokens(tokens), states.pop())[1]
            own, grad = pull((output_grad[tokens].float(), grad))
            grads.channels[tokens], grads.decay[tokens], grads.beta[tokens] = own[:3]
            if len(grads.filters):
                grads.filters.add_(own.filters)
        if initial_grads is not None:
            initial_grads.matrices[place], initial_grads.tails[place] = grad
    return initial_grads


def step(
    sizes: DeltaSizes, inputs: DeltaInputs, slots: Tensor, sources: Tensor, targets: Tensor
) -> Tensor:
    """One token of each of many sequences, whose states move from `sources` to `targets`.

    Those are rows of `slots`. No sequence may read a slot that another one writes.
    """
    cache, outputs = sizes.state(slots), []
    for start in range(0, len(sources), _STEP_ROWS):
        rows = slice(start, start + _STEP_ROWS)
        output, state = _chunk(sizes, inputs.of_tokens((rows, None)), cache.take(sources[rows]))
        cache.matrices[targets[rows]], cache.tails[targets[rows]] = state
        outputs.append(output[:, 0].to(inputs.channels.dtype))
    return torch.cat(outputs)


def _start(sizes: DeltaSizes, inputs: DeltaInputs, initial: State | None, place: int) -> State:
    if initial is None:
        initial, place = sizes.state(inputs.decay.new_zeros(1, sizes.state_elements)), 0
    return State(initial.matrices[place], initial.tails[place])


def _chunk(sizes: DeltaSizes, inputs: DeltaInputs, state: State) -> tuple[Tensor, State]:
    """Some neighbouring tokens at once, in fp32. Any leading axes are further sequences."""
    tokens = inputs.channels.shape[-2]
    history = torch.cat((state.tails, inputs.channels.float()), -2)
    convolved = history[..., :tokens, :] * inputs.filters[:, 0]
    for tap in range(1, sizes.taps):
        convolved = convolved + history[..., tap : tap + tokens, :] * inputs.filters[:, tap]
    queries, keys, values = silu(convolved).split(sizes.widths, -1)

    # From here on, heads come before tokens.
    query, key = _unit_heads(sizes, queries) * sizes.key_dim**-0.5, _unit_heads(sizes, keys)
    value = values.unflatten(-1, (sizes.value_heads, -1)).transpose(-2, -3)
    beta, decayed = inputs.beta.float().mT[..., None], inputs.decay.mT.cumsum(-1)[..., None]
    # [i, j]: how much of what token j wrote is left at token i.
    left = (decayed - decayed.mT).tril().exp().tril()
    # What a token writes depends on what the earlier ones wrote, which is a triangular system.
    errors = beta * (value - decayed.exp() * (key @ state.matrices))
    overlaps = beta * (key @ key.mT) * left
    written = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)

    output = decayed.exp() * (query @ state.matrices) + (query @ key.mT * left) @ written
    last = decayed[..., -1:, :]
    matrices = last.exp() * state.matrices + (key * (last - decayed).exp()).mT @ written
    return output.transpose(-2, -3), State(matrices, history[..., tokens:, :].clone())


def _unit_heads(sizes: DeltaSizes, channels: Tensor) -> Tensor:
    heads = channels.unflatten(-1, (sizes.key_heads, -1)).transpose(-2, -3)
    unit = heads * (heads.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()
    return unit.repeat_interleave(sizes.value_heads // sizes.key_heads, -3)

"""The gated delta rule on a GPU: our convolution around fla's chunked kernels.

The convolution reads each segment where it lies in the row, and writes the separate queries, keys
and values that fla takes, so nothing is gathered or split for it.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from fla.ops.common import chunk_delta_h, chunk_o
from fla.ops.gated_delta_rule import chunk_bwd_wy, chunk_fwd_intra, chunk_fwd_wy
from fla.ops.gated_delta_rule.chunk_bwd import chunk_gated_delta_rule_bwd
from fla.ops.utils import cumsum
from fla.ops.utils.constant import RCP_LN2
from fla.utils import IS_NVIDIA_HOPPER
from torch import Tensor
from triton.runtime import Autotuner, Heuristics

from snugfit.kernels.delta_rule import NORM_EPSILON, DeltaInputs, DeltaSizes, State
from snugfit.kernels.segments import CHUNK_TOKENS, Wave

CHUNK, EPSILON = tl.constexpr(CHUNK_TOKENS), tl.constexpr(NORM_EPSILON)
_BLOCK_TOKENS, _BLOCK_CHANNELS = 16, 128
_FASTEST_ON_HOPPER = {
    "chunk_gated_delta_rule_fwd_kernel_inter_solve": (64, 2, 3),
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": (64, 8, 3),
    "chunk_gated_delta_rule_bwd_kernel_wy_dqkg": (128, 4, 1),
}
"""A tile's values, warps and stages."""


def _fix_configurations() -> None:
    """Left alone, fla would compile and time every configuration, for minutes.

    Of those that it would try on this GPU, each kernel keeps the nearest to tiles of 64, four
    warps and two stages, unless others were measured.
    """
    measured = _FASTEST_ON_HOPPER if IS_NVIDIA_HOPPER else {}

    def distance(name: str, config: triton.Config) -> tuple[int, ...]:
        (values, warps, wanted), stages = measured.get(name, (64, 4, 2)), config.num_stages
        tiles = sum(abs(n - (values if side == "BV" else 64)) for side, n in config.kwargs.items())
        return tiles, abs(config.num_warps - warps), abs(stages - wanted), stages

    for module in (chunk_delta_h, chunk_o, chunk_bwd_wy, chunk_fwd_intra, chunk_fwd_wy, cumsum):
        for name, kernel in vars(module).items():
            tuner = kernel.fn if isinstance(kernel, Heuristics) else kernel
            if isinstance(tuner, Autotuner):
                prune = tuner.early_config_prune or (lambda configs, _: configs)
                allowed = prune(tuner.configs, {"K": 128, "V": 128})
                tuner.configs = [min(allowed, key=partial(distance, name))]


_fix_configurations()


@triton.jit
def _own_chunk(starts, offsets, chunks, ROWS: tl.constexpr = CHUNK):
    """This program's segment: its start in the row and in the wave, its length, and the tokens."""
    segment = tl.load(chunks + 2 * tl.program_id(0))
    first = tl.load(chunks + 2 * tl.program_id(0) + 1) * CHUNK + tl.program_id(2) * ROWS
    tokens = first + tl.arange(0, ROWS)
    offset = tl.load(offsets + segment)
    length = tl.load(offsets + segment + 1) - offset
    return segment, tl.load(starts + segment), offset, length, tokens[:, None]


@triton.jit
def _tap(channels, tails, segment, start, places, mask, columns, WIDTH, TAPS):
    """The inputs at these places of a segment. Those before its start are its tail's."""
    values = tl.load(channels + (start + places) * WIDTH + columns, mask & (places >= 0), 0.0)
    values = values.to(tl.float32)
    if tails is not None:
        rows = (segment + 1) * (TAPS - 1) + places
        values += tl.load(tails + rows * WIDTH + columns, mask & (places < 0), 0.0)
    return values


@triton.jit
def _activate(
    channels,
    filters,
    tails,
    starts,
    offsets,
    chunks,
    heads,
    channel_grads,
    filter_grads,
    FIRST: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    NORMALISE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """One head of `ROWS` tokens. Given `channel_grads`, it reads gradients from `heads`."""
    segment, start, offset, length, tokens = _own_chunk(starts, offsets, chunks, ROWS)
    head, within = tl.program_id(1), tl.arange(0, BLOCK_DIM)[None, :]
    columns, mask = FIRST + head * DIM + within, (tokens < length) & (within < DIM)
    total = tl.zeros((ROWS, BLOCK_DIM), tl.float32)
    for tap in tl.static_range(TAPS):
        places = tokens + tap - (TAPS - 1)
        weights = tl.load(filters + columns * TAPS + tap, within < DIM, 0.0).to(tl.float32)
        total += weights * _tap(channels, tails, segment, start, places, mask, columns, WIDTH, TAPS)
    sigmoid = tl.sigmoid(total)
    values = total * sigmoid
    if NORMALISE:
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) + EPSILON)
        values *= scale

    own = heads + ((offset + tokens) * tl.num_programs(1) + head) * DIM + within
    if channel_grads is None:
        tl.store(own, values, mask)
    else:
        grads = tl.load(own, mask, 0.0).to(tl.float32)
        if NORMALISE:
            grads = scale * (grads - values * tl.sum(values * grads, 1, keep_dims=True))
        grads *= sigmoid * (1 + total * (1 - sigmoid))
        tl.store(channel_grads + (offset + tokens) * WIDTH + columns, grads, mask)
    if filter_grads is not None:
        for tap in tl.static_range(TAPS):
            places = tokens + tap - (TAPS - 1)
            read = _tap(channels, tails, segment, start, places, mask, columns, WIDTH, TAPS)
            share = filter_grads + (tl.program_id(0).to(tl.int64) * TAPS + tap) * WIDTH + columns
            tl.store(share, tl.sum(grads * read, 0, keep_dims=True), within < DIM)


@triton.jit
def _spread(grads, filters, places, length, columns, WIDTH, TAPS):
    """The gradient of the inputs at these places, from those of the tokens that read them."""
    total = tl.zeros((places.shape[0], columns.shape[1]), tl.float32)
    for tap in tl.static_range(TAPS):
        readers = places + (TAPS - 1) - tap
        mask = (readers >= 0) & (readers < length) & (columns < WIDTH)
        weights = tl.load(filters + columns * TAPS + tap, columns < WIDTH, 0.0).to(tl.float32)
        total += weights * tl.load(grads + readers * WIDTH + columns, mask, 0.0).to(tl.float32)
    return total


@triton.jit
def _convolve_backward(
    grads,
    filters,
    starts,
    offsets,
    chunks,
    channel_grads,
    tail_grads,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    segment, start, offset, length, tokens = _own_chunk(starts, offsets, chunks)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    own = grads + offset * WIDTH
    total = _spread(own, filters, tokens, length, columns, WIDTH, TAPS)
    mask = (tokens < length) & (columns < WIDTH)
    tl.store(channel_grads + (start + tokens) * WIDTH + columns, total, mask)
    if tail_grads is not None:  # noqa: SIM102 (the first is decided when compiling)
        if tl.load(chunks + 2 * tl.program_id(0) + 1) == 0:
            places = tl.arange(0, BLOCK_TAPS)[:, None] - (TAPS - 1)
            tail = _spread(own, filters, places, length, columns, WIDTH, TAPS)
            rows = (segment + 1) * (TAPS - 1) + places
            tl.store(tail_grads + rows * WIDTH + columns, tail, (places < 0) & (columns < WIDTH))


def _launch_activate(
    sizes: DeltaSizes,
    inputs: DeltaInputs,
    wave: Wave,
    initial: State | None,
    heads: list[Tensor],
    grads: tuple[Tensor | None, Tensor | None] = (None, None),
) -> None:
    # A sum for the filters' gradient is faster over a whole chunk.
    rows = _BLOCK_TOKENS if grads[1] is None else CHUNK_TOKENS
    for place, own in enumerate(heads):
        count, dim = own.shape[-2:]
        _activate[len(wave.chunks), count, CHUNK_TOKENS // rows](
            inputs.channels,
            inputs.filters,
            initial and initial.tails,
            wave.starts,
            wave.offsets,
            wave.chunks,
            own,
            *grads,
            FIRST=sum(sizes.widths[:place]),
            DIM=dim,
            BLOCK_DIM=triton.next_power_of_2(dim),
            NORMALISE=place < 2,
            WIDTH=sum(sizes.widths),
            TAPS=sizes.taps,
            ROWS=rows,
        )


def _run_states(
    sizes: DeltaSizes, inputs: DeltaInputs, wave: Wave, initial: State | None, keeps: bool
) -> tuple[dict[str, Any], Tensor | None]:
    """fla's forward pass short of its outputs: what it makes, by its names, and the last states."""
    beta, decay = inputs.beta[wave.tokens][None], inputs.decay[wave.tokens][None]
    shapes = [(sizes.key_heads, sizes.key_dim)] * 2 + [(sizes.value_heads, sizes.value_dim)]
    q, k, v = (inputs.channels.new_empty(*beta.shape[:2], *shape) for shape in shapes)
    _launch_activate(sizes, inputs, wave, initial, [q, k, v])

    chunks, start = _chunks(wave), initial and initial.matrices
    g = cumsum.chunk_local_cumsum(g=decay, scale=RCP_LN2, **chunks)
    w, u, A = chunk_fwd_intra.chunk_gated_delta_rule_fwd_intra(k=k, v=v, g=g, beta=beta, **chunks)
    h, v_new, final = chunk_delta_h.chunk_gated_delta_rule_fwd_h(
        k=k, w=w, u=u, g=g, initial_state=start, output_final_state=keeps, **chunks
    )
    made = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "A": A, "w": w, "h": h, "v_new": v_new}
    return made | {"initial_state": start, "scale": sizes.key_dim**-0.5}, final


def _chunks(wave: Wave) -> dict[str, Any]:
    return {"cu_seqlens": wave.offsets, "chunk_indices": wave.chunks, "chunk_size": CHUNK_TOKENS}


def forward(
    sizes: DeltaSizes,
    inputs: DeltaInputs,
    wave: Wave,
    initial: State | None,
    output: Tensor | None,
    keeps: bool,
) -> Tensor | None:
    made, final = _run_states(sizes, inputs, wave, initial, keeps)
    if output is not None:
        read = {name: made[name] for name in ("q", "k", "h", "g", "scale")}
        output[wave.tokens] = chunk_o.chunk_fwd_o(v=made["v_new"], **read, **_chunks(wave))[0]
    return final


def backward(
    sizes: DeltaSizes,
    inputs: DeltaInputs,
    wave: Wave,
    initial: State | None,
    output_grad: Tensor,
    final_grads: Tensor | None,
    grads: DeltaInputs,
) -> State | None:
    made, _ = _run_states(sizes, inputs, wave, initial, False)
    *heads, beta_grad, decay_grad, matrix_grads, _, _ = chunk_gated_delta_rule_bwd(
        **made, **_chunks(wave), do=output_grad[wave.tokens][None], dht=final_grads
    )
    del made
    grads.beta[wave.tokens], grads.decay[wave.tokens] = beta_grad[0], decay_grad[0]

    width = sum(sizes.widths)
    convolved = inputs.channels.new_empty(beta_grad.shape[1], width)
    is_trained = len(grads.filters) > 0
    shares = inputs.decay.new_empty(len(wave.chunks), sizes.taps, width) if is_trained else None
    _launch_activate(sizes, inputs, wave, initial, heads, (convolved, shares))
    if shares is not None:
        grads.filters.add_(shares.sum(0).T)
    tail_grads = None if initial is None else torch.empty_like(initial.tails)
    _convolve_backward[len(wave.chunks), triton.cdiv(width, _BLOCK_CHANNELS)](
        convolved,
        inputs.filters,
        wave.starts,
        wave.offsets,
        wave.chunks,
        grads.channels,
        tail_grads,
        WIDTH=width,
        TAPS=sizes.taps,
        BLOCK_TAPS=triton.next_power_of_2(sizes.taps),
        BLOCK=_BLOCK_CHANNELS,
    )
    return None if tail_grads is None else State(matrix_grads, tail_grads)

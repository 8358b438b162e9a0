"""The gated delta rule over a whole row as PyTorch operators, for either set of kernels.

A branch must not inherit its sibling's state. So the prefixes run first, and then the branches,
each from its prefix's final state. Gradients return the same way. Only the inputs are saved.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from snugfit.kernels import delta_rule, segments
from snugfit.kernels.delta_rule import DeltaInputs, DeltaSizes, State
from snugfit.kernels.ops import WORKSPACES
from snugfit.kernels.segments import CHUNK_TOKENS, MOST_SEGMENTS, MOST_STATES, Wave


def _kernels(triton: bool) -> ModuleType:
    if not triton:
        return delta_rule
    from snugfit.kernels import delta_rule_triton

    return delta_rule_triton


@torch.library.custom_op("snugfit::delta_rule", mutates_args=[])
def over_trees(tensors: list[Tensor], table: Tensor, shape: list[int], triton: bool) -> Tensor:
    """[tokens, value_heads, value_dim], from `DeltaInputs`, a `segment_table` and `DeltaSizes`."""
    kernels, sizes, inputs = _kernels(triton), DeltaSizes(*shape), _contiguous(tensors)
    output = _empty_output(tensors, table, shape)
    for stems, branches in segments.families(table, output.device):
        matrices = kernels.forward(sizes, inputs, stems, None, output, bool(branches))
        for wave in branches:
            final = State(matrices, _final_tails(inputs, stems))
            kernels.forward(sizes, inputs, wave, final.take(wave.sources), output, False)
    return output


@torch.library.custom_op("snugfit::delta_rule_backward", mutates_args=[])
def _backward(
    tensors: list[Tensor], table: Tensor, shape: list[int], triton: bool, trains_filters: bool
) -> list[Tensor]:
    """Of the inputs, given those and the output's gradient. The filters' is in fp32, or empty."""
    kernels, sizes, inputs = _kernels(triton), DeltaSizes(*shape), _contiguous(tensors[:4])
    output_grad = tensors[4].contiguous()
    grads = DeltaInputs(*_empty_grads(tensors, table, shape, triton, trains_filters))
    grads.filters.zero_()
    for stems, branches in segments.families(table, output_grad.device):
        if not branches:
            kernels.backward(sizes, inputs, stems, None, output_grad, None, grads)
            continue
        matrices = kernels.forward(sizes, inputs, stems, None, None, True)
        final = State(matrices, _final_tails(inputs, stems))
        totals = State(*map(torch.zeros_like, final))
        for wave in branches:
            initial = final.take(wave.sources)
            shares = kernels.backward(sizes, inputs, wave, initial, output_grad, None, grads)
            # A product, since the order of atomic sums would vary.
            is_own = torch.arange(len(matrices), device=matrices.device)[:, None] == wave.sources
            for total, share in zip(totals, shares, strict=True):
                total.flatten(1).addmm_(is_own.float(), share.flatten(1))
            del initial, shares, share
        kernels.backward(sizes, inputs, stems, None, output_grad, totals.matrices, grads)
        places = stems.last_tokens(sizes.taps - 1)
        tails = totals.tails.masked_fill_(places[..., None] < 0, 0).to(grads.channels.dtype)
        rows = stems.starts[:, None] + places.clamp(min=0)
        grads.channels.index_add_(0, rows.flatten(), tails.flatten(0, 1))
    return list(grads)


@torch.library.custom_op("snugfit::delta_rule_extend", mutates_args=["slots"])
def extend(
    tensors: list[Tensor], table: Tensor, shape: list[int], triton: bool, slots: Tensor
) -> Tensor:
    """As `over_trees`, for states that come from a cache, [1, slots, state], and go to it."""
    kernels, sizes, inputs = _kernels(triton), DeltaSizes(*shape), _contiguous(tensors)
    output, cache = _empty_output(tensors, table, shape), sizes.state(slots[0])
    for wave in segments.waves(table, output.device):
        initial = cache.take(wave.sources)
        cache.matrices[wave.targets] = kernels.forward(sizes, inputs, wave, initial, output, True)
        cache.tails[wave.targets] = _final_tails(inputs, wave, initial.tails)
    return output


@torch.library.custom_op("snugfit::delta_rule_step", mutates_args=["slots"])
def step(
    tensors: list[Tensor], moves: Tensor, shape: list[int], triton: bool, slots: Tensor
) -> Tensor:
    """One token of each sequence. `moves` [2, rows] are the slots that each reads and writes."""
    moves = moves.contiguous()
    arguments = DeltaSizes(*shape), _contiguous(tensors), slots[0], moves[0], moves[1]
    if not triton:
        return delta_rule.step(*arguments)
    from snugfit.kernels import delta_step_triton

    return delta_step_triton.step(*arguments)


def _contiguous(tensors: list[Tensor]) -> DeltaInputs:
    return DeltaInputs(*(tensor.contiguous() for tensor in tensors))


def _final_tails(inputs: DeltaInputs, wave: Wave, initial: Tensor | None = None) -> Tensor:
    """A segment that is shorter than its tail keeps the end of the one that it started from."""
    count = inputs.filters.shape[1] - 1
    places = wave.last_tokens(count)[..., None]
    own = inputs.channels[wave.starts[:, None] + places[..., 0].clamp(min=0)].float()
    if initial is None:
        return own.masked_fill_(places < 0, 0)
    return own.where(places >= 0, initial.take_along_dim(places.clamp(max=-1) + count, 1))


def _empty_output(tensors: list[Tensor], table: Tensor, shape: list[int], *_: object) -> Tensor:
    sizes = DeltaSizes(*shape)
    return tensors[0].new_empty(tensors[0].shape[0], sizes.value_heads, sizes.value_dim)


def _empty_grads(
    tensors: list[Tensor], table: Tensor, shape: list[int], triton: bool, trains_filters: bool
) -> list[Tensor]:
    filters = tensors[3].new_empty(tensors[3].shape if trains_filters else 0, dtype=torch.float32)
    return [*(tensor.new_empty(tensor.shape) for tensor in tensors[:3]), filters]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, table, *ctx.settings = inputs
    ctx.trains_filters = tensors[3].requires_grad
    ctx.save_for_backward(*tensors, table)


def _grads(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    *tensors, table = ctx.saved_tensors
    *grads, filters = _backward([*tensors, grad], table, *ctx.settings, ctx.trains_filters)
    return [*grads, filters.to(tensors[3].dtype) if ctx.trains_filters else None], None, None, None


def _workspace(
    tensors: list[Tensor], table: Tensor, shape: list[int], triton: bool, *_: object
) -> list[int]:
    """The most that any row of this many tokens takes, however it is divided."""
    sizes, training = DeltaSizes(*shape), len(tensors) > len(DeltaInputs._fields)
    tokens, element = len(tensors[0]), tensors[0].element_size()
    # Final states and the initial ones of a wave; in the backward pass, their gradients too.
    states = (4 if training else 2) * MOST_STATES * 4 * sizes.state_elements
    if not triton:
        chunk = CHUNK_TOKENS * (sum(sizes.widths) + sizes.value_heads * CHUNK_TOKENS)
        passing = 4 * (4 * chunk + 3 * sizes.matrix_elements)
        between_chunks = tokens * (4 * sizes.state_elements // CHUNK_TOKENS)
        return [states, 3 * passing, between_chunks] if training else [states, passing]

    # fla keeps a matrix for each chunk, and a segment's last chunk may hold a single token.
    matrices = (2 if training else 1) * element * sizes.matrix_elements
    fixed = max(states + MOST_STATES * matrices, MOST_SEGMENTS * matrices)
    keys, values = sizes.value_heads * sizes.key_dim, sizes.widths[2]
    each = sum(sizes.widths) + sizes.value_heads * CHUNK_TOKENS + keys + 3 * values
    each += (2 * keys + values + 2 * sizes.widths[0]) * training
    return [fixed, tokens * (each * element + matrices // CHUNK_TOKENS)]


for _operator in (over_trees, extend, step):
    _operator.register_fake(_empty_output)
_backward.register_fake(_empty_grads)
over_trees.register_autograd(_grads, setup_context=_save)
WORKSPACES["snugfit::delta_rule"] = WORKSPACES["snugfit::delta_rule_backward"] = _workspace

"""The gated delta rule's kernels, held to its definition applied one token at a time."""

import sys

import pytest
import torch
from torch.nn.functional import pad, silu

from snugfit.kernels import delta_rule_ops, segments
from snugfit.kernels.delta_rule import DeltaSizes
from snugfit.kernels.segments import NO_STATE, Segment, segment_table
from snugfit.models.rows import PackedSequence, Tree

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported", "ignore:`torch.jit")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = DeltaSizes(key_heads=1, key_dim=16, value_heads=2, value_dim=24, taps=4)
QWEN = DeltaSizes(key_heads=16, key_dim=128, value_heads=32, value_dim=128, taps=4)
ON_A_GPU = pytest.param(True, QWEN, torch.bfloat16, marks=pytest.mark.gpu)
FINEST_FOR_FLA = torch.float32 if DEVICE == "cpu" else torch.float16
KERNELS = [(False, SMALL, torch.float32), (True, SMALL, FINEST_FOR_FLA), ON_A_GPU]
# Prefixes that are empty, shorter than a tail and longer than a chunk; and a tree with no fork.
FORKS = [(66, [3, 65]), (0, [2, 1]), (2, [1, 5]), (4, [3])]


@pytest.fixture(autouse=True)
def interpretable(triton, monkeypatch):
    """One of fla's loops casts its counter, which the interpreter leaves a plain integer."""
    if triton and DEVICE == "cpu":
        language = pytest.importorskip("triton.language")
        if sys.modules.get("fla") is None:  # it is hidden where there is no GPU
            sys.modules.pop("fla", None)
        module = pytest.importorskip("fla.ops.common.chunk_delta_h")

        def counters(*bounds):
            return (language.full((), each, language.int32) for each in range(*bounds))

        monkeypatch.setattr(module, "range", counters, raising=False)


def drawn(sizes, tokens, dtype):
    torch.manual_seed(0)
    width, heads = sum(sizes.widths), sizes.value_heads
    channels, filters = torch.randn(tokens, width), torch.randn(width, sizes.taps) / 2
    decay, beta = -torch.rand(tokens, heads) / 8, torch.rand(tokens, heads)
    tensors = channels.to(dtype), decay, beta.to(dtype), filters.to(dtype)
    return [tensor.to(DEVICE).requires_grad_() for tensor in tensors]


def by_definition(sizes, inputs, places):
    """The outputs of the one sequence that these tokens make."""
    channels, decay, beta = (tensor[places].float() for tensor in inputs[:3])
    windows = pad(channels, (0, 0, sizes.taps - 1, 0)).unfold(0, sizes.taps, 1)
    queries, keys, values = silu((windows * inputs[3].float()).sum(-1)).split(sizes.widths, -1)

    def unit(flat):
        heads = flat.view(len(places), sizes.key_heads, -1)
        heads = heads / (heads.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        return heads.repeat_interleave(sizes.value_heads // sizes.key_heads, 1)[..., None]

    state, outputs = 0, []
    values = values.view(len(places), sizes.value_heads, 1, -1)
    for q, k, v, g, b in zip(unit(queries), unit(keys), values, decay, beta, strict=True):
        state = state * g.exp()[:, None, None]
        state = state + b[:, None, None] * k * (v - (state * k).sum(1, keepdim=True))
        outputs.append((state * q).sum(1) / sizes.key_dim**0.5)
    return torch.stack(outputs)


def assert_close(ours, theirs, dtype):
    tolerance = {torch.bfloat16: 2e-2, torch.float16: 5e-3, torch.float32: 2e-5}[dtype]
    assert (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm()


def check_trees(lengths, triton, sizes, dtype, *, trains_filters=True):
    trees = [Tree([0] * stem, [[0] * size for size in branches]) for stem, branches in lengths]
    used = sum(tree.size for tree in trees)
    row, inputs = PackedSequence.of(trees, used + 3), drawn(sizes, used + 3, dtype)
    inputs[3].requires_grad_(trains_filters)
    ours = delta_rule_ops.over_trees(inputs, segment_table(row.segments), list(sizes), triton)
    assert ours.isfinite().all()

    theirs, start = [], 0
    for stem, branches in lengths:
        prefix, start = [*range(start, start + stem)], start + stem
        for number, size in enumerate(branches):
            outputs = by_definition(sizes, inputs, [*prefix, *range(start, start := start + size)])
            theirs.append(outputs[stem if number else 0 :])
    results = ours[:used], torch.cat(theirs)
    assert_close(*results, dtype)
    slopes = torch.randn_like(results[1])
    trained = [tensor for tensor in inputs if tensor.requires_grad]
    grads = (torch.autograd.grad((result * slopes).sum(), trained) for result in results)
    for pair in zip(*grads, strict=True):
        assert_close(*pair, dtype)


@pytest.mark.parametrize(("triton", "sizes", "dtype"), KERNELS)
def test_frozen_filters_change_no_other_gradient(triton, sizes, dtype):
    check_trees([(19, [2, 35])], triton, sizes, dtype, trains_filters=False)


@pytest.mark.parametrize(("triton", "sizes", "dtype"), KERNELS)
def test_each_branch_continues_its_prefix_alone_and_gradients_return(triton, sizes, dtype):
    is_interpreted = triton and DEVICE == "cpu"  # which takes a second a chunk
    check_trees([(65, [3, 2]), (2, [1, 4])] if is_interpreted else FORKS, triton, sizes, dtype)


@pytest.mark.parametrize(("triton", "sizes", "dtype"), [KERNELS[0], ON_A_GPU])
@pytest.mark.parametrize("lengths", [[(3, [2] * 40), *[(2, [1, 2])] * 17], [(1, [2])] * 70])
def test_many_short_rows_run_in_several_small_waves(lengths, triton, sizes, dtype):
    check_trees(lengths, triton, sizes, dtype)
    row = PackedSequence.of([Tree([0] * stem, [[0] * n for n in some]) for stem, some in lengths])
    families = segments.families(segment_table(row.segments), torch.device("cpu"))
    most = segments.MOST_STATES if families[0].branches else segments.MOST_SEGMENTS
    counts = [len(wave.spans) for stems, branches in families for wave in (stems, *branches)]
    assert len(families) > 1 and max(counts) <= most


@pytest.mark.parametrize(("triton", "sizes", "dtype"), KERNELS)
@torch.no_grad()
def test_a_cached_state_is_inherited_stepped_and_extended(triton, sizes, dtype):
    """Slot 1 has a prefix. Rows in slots 2 and 3 inherit it, and one in slot 4 has none."""
    inputs = drawn(sizes, 19, dtype)
    slots = torch.full((1, 5, sizes.state_elements), torch.nan, device=DEVICE)

    def run(operator, tokens, table):
        own = [*(tensor[tokens] for tensor in inputs[:3]), inputs[3]]
        return operator(own, table, list(sizes), triton, slots)

    def step(tokens, sources):
        return run(delta_rule_ops.step, tokens, torch.tensor([sources, [2, 3, 4]], device=DEVICE))

    later = [Segment(0, 1, 2, 2), Segment(1, 5, 4, 4)]
    outputs = [
        run(delta_rule_ops.extend, slice(0, 5), segment_table([Segment(0, 5, NO_STATE, 1)])),
        step(slice(5, 8), [1, 1, NO_STATE]),
        step(slice(8, 11), [2, 3, 4]),
        run(delta_rule_ops.extend, slice(11, 16), segment_table(later)),
        step(slice(16, 19), [2, 3, 4]),
    ]
    for places in ([*range(5), 5, 8, 11, 16], [*range(5), 6, 9, 17], [7, 10, *range(12, 16), 18]):
        assert_close(torch.cat(outputs)[places], by_definition(sizes, inputs, places), dtype)

"""Each Triton kernel against its reference: on the GPU if there is one, else in the interpreter."""

import pytest
import torch

from snugfit.kernels.logits import LogitTransform
from snugfit.kernels.quantised import levels, quantise
from snugfit.kernels.select import PORTABLE, select_kernels
from snugfit.planner.storage import PAGE_TOKENS, group_size

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
TRANSFORMS = [LogitTransform(), LogitTransform(scale=0.5, cap=3.0, temperature=0.7)]


def close(ours, theirs, dtype):
    tolerance = 1e-5 if dtype is torch.float32 else 1e-2
    assert (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def tuned():
    return select_kernels(tuned=True)


def paged_rows(shared, positions, heads, kv_heads, dim, dtype):
    """Rows with scattered pages, in a cache whose unwritten slots hold NaN."""
    width = max(positions) // PAGE_TOKENS + 2
    pages = (torch.randperm(len(shared) * width) + 1).view(len(shared), width).int()
    cache = torch.full((2, (pages.numel() + 1) * PAGE_TOKENS, kv_heads, dim), torch.nan)
    pasts = []
    for row, stem, position in zip(pages, shared, positions, strict=True):
        slots = (row[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten()
        own_start = -(-stem // PAGE_TOKENS) * PAGE_TOKENS
        held = torch.cat((slots[:stem], slots[own_start : own_start + position - stem]))
        cache[:, held] = torch.randn(2, position, kv_heads, dim)
        pasts.append(cache[:, held])
    states = [torch.randn(len(shared), count, dim) for count in (heads, kv_heads, kv_heads)]
    floats = [tensor.to(DEVICE, dtype) for tensor in (*states, cache)]
    whole = [pages, torch.tensor(shared).int(), torch.tensor(positions)]
    return [*floats, *(tensor.to(DEVICE) for tensor in whole)], pasts


@pytest.mark.parametrize(("window", "softcap"), [(None, None), (20, 2.0)])
def test_the_reference_decode_step_is_plain_attention(window, softcap):
    arguments, pasts = paged_rows([0, 5, 16], [0, 40, 16], 4, 2, 8, torch.float32)
    output = PORTABLE.decode_attention(*arguments, 0.3, window, softcap).cpu()
    for row, past in enumerate(pasts):
        query, key, value = (states[row].cpu() for states in arguments[:3])
        keys, values = torch.cat((past, torch.stack((key, value))[:, None]), 1)[
            :, -(window or 999) :
        ]
        scores = torch.einsum("hd,khd->hk", query, keys.repeat_interleave(2, 1)) * 0.3
        scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
        expected = torch.einsum("hk,khd->hd", scores.softmax(1), values.repeat_interleave(2, 1))
        close(output[row], expected, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "softcap", "programs"),
    [(6, 2, 16, None, None, 1), (2, 2, 24, 70, 2.0, 24), (2, 1, 256, None, 50.0, 12)],
)
def test_decode_attention(
    tuned, monkeypatch, dtype, heads, kv_heads, dim, window, softcap, programs
):
    monkeypatch.setattr("snugfit.kernels.attention_triton.WANTED_PROGRAMS", programs)
    ours, _ = paged_rows([0, 5, 32, 21], [0, 5, 200, 85], heads, kv_heads, dim, dtype)
    theirs = [tensor.clone() for tensor in ours]
    scoring = (dim**-0.5, window, softcap)
    close(
        tuned.decode_attention(*ours, *scoring), PORTABLE.decode_attention(*theirs, *scoring), dtype
    )
    torch.testing.assert_close(ours[3], theirs[3], equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_logprobs_and_slopes_are_those_of_autograd(tuned, dtype, transform):
    raw = (4 * torch.randn(3, 9001, device=DEVICE)).to(dtype)
    targets, weights = torch.tensor([0, 9000, 4097], device=DEVICE), torch.randn(3, device=DEVICE)
    leaf = raw.float().clone().requires_grad_()
    expected = transform.apply(leaf).log_softmax(1).gather(1, targets[:, None])[:, 0]
    expected.backward(weights)
    for kernels in (PORTABLE, tuned):
        logprobs, log_totals = kernels.target_logprobs(raw, targets, transform)
        close(logprobs, expected, torch.float32)
        span = raw[:, 4000:].contiguous()
        kernels.write_slopes(span, targets - 4000, log_totals, weights, transform)
        close(span, leaf.grad[:, 4000:], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("floored", [False, True])
def test_sampling(tuned, dtype, transform, floored):
    raw = (4 * torch.randn(12, 9001, device=DEVICE)).to(dtype)
    uniforms = torch.rand(12, device=DEVICE)
    floors = raw.topk(5).values[:, -1].float().contiguous() if floored else None
    if floored:
        uniforms[:2] = torch.tensor([0.0, 1 - 2.0**-24])
    tokens, logprobs = tuned.sample(raw, uniforms, floors, transform)
    expected_tokens, expected_logprobs = PORTABLE.sample(raw, uniforms, floors, transform)
    assert tokens.tolist() == expected_tokens.tolist()
    close(logprobs, expected_logprobs, torch.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_nan_still_gives_a_token_of_the_vocabulary(tuned):
    raw, uniforms = torch.full((2, 70), torch.nan, device=DEVICE), torch.rand(2, device=DEVICE)
    for kernels in (PORTABLE, tuned):
        tokens, _ = kernels.sample(raw, uniforms, None, LogitTransform())
        assert 0 <= tokens.min() <= tokens.max() < 70


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kind", "error"), [("int8", 0.01), ("nf4", 0.1)])
@pytest.mark.parametrize("columns", [128, 48])
def test_quantised_weights_come_back(tuned, dtype, kind, error, columns):
    weight = torch.randn(70, columns, device=DEVICE).to(dtype)
    weight[0] = 0
    stored = quantise(weight, kind, group_size(columns))
    restored = PORTABLE.dequantise(*stored, kind)
    assert (restored - weight).float().norm() < error * weight.float().norm()
    assert not restored[0].any()
    assert torch.equal(tuned.dequantise(*stored, kind), restored)


def test_nf4_has_the_published_levels():
    steps = levels("nf4", torch.device("cpu"))
    assert len(steps) == 16
    assert steps[[0, 1, 7, 8, 14, 15]].tolist() == pytest.approx(
        [-1, -0.6961928, 0, 0.0795803, 0.7229568, 1], abs=1e-6
    )

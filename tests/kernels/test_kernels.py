"""Each Triton kernel against its reference: on the GPU if there is one, else in the interpreter."""

import random
from functools import partial

import pytest
import torch

from snugfit.kernels import ops
from snugfit.kernels.attention import PAGE_TOKENS, padded_length
from snugfit.kernels.formats import weight_format
from snugfit.kernels.gated import gated_matmul
from snugfit.kernels.logits import LogitTransform
from snugfit.kernels.matmul import LoRAWeights, fused_lora_matmul
from snugfit.kernels.mlp import ACTIVATIONS, adapted_mlp
from snugfit.kernels.select import PORTABLE, select_kernels
from snugfit.models.attention import TritonAttention
from snugfit.models.rows import PackedSequence, Tree

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
TRANSFORMS = [LogitTransform(), LogitTransform(scale=0.5, cap=3.0, temperature=0.7)]


def close(ours, theirs, dtype):
    tolerance = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 1e-2}[dtype]
    assert (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def tuned():
    return select_kernels(triton=True)


def check_row_attention(tuned, dtype, lengths, heads, kv_heads, dim, window, softcap):
    trees = [Tree([0] * stem, [[0] * size for size in branches]) for stem, branches in lengths]
    row = PackedSequence.of(trees, padded_length(sum(tree.size for tree in trees)))
    sight = TritonAttention.of(tuned.row_attention, row, torch.device(DEVICE)).mask_info
    counts = (heads, heads, kv_heads, kv_heads)
    drawn = [torch.randn(len(row.tokens), count, dim, device=DEVICE).to(dtype) for count in counts]

    def results(kernels, dtype):
        slopes, *states = (tensor.to(dtype, copy=True).requires_grad_() for tensor in drawn)
        output = kernels.row_attention(*states, sight, 2 * dim**-0.5, window, softcap, None)
        return output, *torch.autograd.grad(output, states, slopes)

    for pair in zip(results(tuned, dtype), results(PORTABLE, torch.float32), strict=True):
        close(*pair, dtype)


@pytest.mark.parametrize("seed", range(4))
def test_row_attention_follows_any_trees(tuned, seed):
    """In fp16, which the interpreter knows and which has the tiles of bf16."""
    rng = random.Random(seed)
    sizes = [1, 5, 64, 90, 128, 270]
    lengths = [(rng.choice([0, *sizes]), rng.choices(sizes, k=count)) for count in (2, 0, 1)]
    window = [None, 7, 200, 270][seed % 4]
    check_row_attention(tuned, torch.float16, lengths, 1, 1, 16, window, None)


@pytest.mark.parametrize(
    "shape", [(8, 4, 24, None, 2.0), (2, 1, 136, None, 2.0), (1, 1, 136, 150, None)]
)
@pytest.mark.filterwarnings("ignore:overflow")  # of weights that are then masked
def test_row_attention_with_shared_and_wide_heads(tuned, shape):
    check_row_attention(tuned, torch.float16, [(70, [190, 33])], *shape)


@pytest.mark.parametrize("dtype", [torch.float16, DTYPES[1]])
@pytest.mark.parametrize("dim", [16, 256])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_hidden_score_that_overflows_reaches_no_gradient(tuned, dtype, dim):
    """Each token sees only itself, and would give half of the other keys a weight of e^400."""
    row = PackedSequence.of([], padded_length(1))
    sight = TritonAttention.of(tuned.row_attention, row, torch.device(DEVICE)).mask_info
    query = torch.ones(len(row.tokens), 1, dim, device=DEVICE, dtype=dtype)
    query[::2] = -1
    states = [tensor.requires_grad_() for tensor in (query, -query, torch.ones_like(query))]
    output = tuned.row_attention(*states, sight, 200 / dim, None, None, None)
    *score_grads, value_grad = torch.autograd.grad(output.sum(), states)
    assert not any(grad.any() for grad in score_grads)
    close(value_grad, torch.ones_like(value_grad), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape",
    [
        (12, 2, 128, None, None),
        (4, 1, 256, None, None),
        (8, 4, 256, 600, 50.0),
        (8, 4, 256, 600, 2.0),  # a cap that the scores reach
    ],
)
@pytest.mark.parametrize("other_tiles", [False, True], ids=["this card", "not a Hopper"])
def test_row_attention_at_real_sizes(tuned, monkeypatch, dtype, shape, other_tiles):
    if other_tiles:
        monkeypatch.setattr("snugfit.kernels.row_attention_triton.is_hopper", lambda device: False)
    lengths = [(700, [1, 900, 330]), (0, [5]), (190, [64] * 9), (1100, [])]
    check_row_attention(tuned, dtype, lengths, *shape)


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
    output = PORTABLE.decode_attention(*arguments, [], 0.3, window, softcap, None, None, None).cpu()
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
    ("heads", "kv_heads", "dim", "window", "softcap"),
    [(6, 2, 16, None, None), (2, 2, 24, 70, 2.0), (2, 1, 256, None, 50.0)],
)
def test_decode_attention(tuned, dtype, heads, kv_heads, dim, window, softcap):
    ours, _ = paged_rows([0, 5, 32, 21], [0, 5, 200, 85], heads, kv_heads, dim, dtype)
    theirs = [tensor.clone() for tensor in ours]
    scoring = ([], dim**-0.5, window, softcap, None, None, None)
    close(
        tuned.decode_attention(*ours, *scoring), PORTABLE.decode_attention(*theirs, *scoring), dtype
    )
    torch.testing.assert_close(ours[3], theirs[3], equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("window", [None, 150])
def test_odd_rows_which_read_their_prefix_last_miss_no_key(tuned, window):
    """In fp16, which the interpreter knows and which has the launch of bf16."""
    rows = [130, 130, 0, 64, 200, 200], [300, 300, 9, 64, 201, 290]
    ours, _ = paged_rows(*rows, 4, 2, 16, torch.float16)
    theirs = [tensor.float() if tensor.is_floating_point() else tensor for tensor in ours]
    scoring = ([], 0.25, window, None, None, None, None)
    expected = PORTABLE.decode_attention(*theirs, *scoring)
    close(tuned.decode_attention(*ours, *scoring), expected, torch.float16)


def test_each_step_keeps_its_draws_and_sets_up_the_next(tuned):
    numbers, ids = torch.rand(4, 130, device=DEVICE), torch.randint(99, (3, 130), device=DEVICE)
    for kernels in (PORTABLE, tuned):
        tokens, positions, steps = torch.zeros(3, 130, dtype=torch.int64, device=DEVICE)
        uniforms, history = numbers.clone(), (torch.zeros_like(ids), torch.zeros_like(numbers[:3]))
        for line in ids:
            kernels.advance((line, -uniforms[0]), history, tokens, positions, uniforms, steps)
            assert torch.equal(tokens, line)
        assert torch.equal(history[0], ids) and torch.equal(history[1], -numbers[:3])
        assert (positions == 3).all()


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_logprobs_and_slopes_are_those_of_autograd(tuned, dtype, transform):
    raw = (4 * torch.randn(3, 9001, device=DEVICE)).to(dtype)
    targets, weights = torch.tensor([0, 9000, 4097], device=DEVICE), torch.randn(3, device=DEVICE)
    leaf = raw.float().clone().requires_grad_()
    expected = transform.apply(leaf).log_softmax(1).gather(1, targets[:, None])[:, 0]
    expected.backward(weights)
    for kernels in (PORTABLE, tuned):
        logprobs, lse = kernels.target_logprobs(raw, targets, transform)
        close(logprobs, expected, torch.float32)
        span = raw[:, 4000:].contiguous()
        kernels.logprob_backward_(span, targets - 4000, lse, weights, transform)
        close(span, leaf.grad[:, 4000:], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("floored", [False, True])
@pytest.mark.filterwarnings("ignore:divide by zero")  # the log of a block with nothing left
def test_sampling(tuned, dtype, transform, floored):
    raw = (4 * torch.randn(12, 9001, device=DEVICE)).to(dtype)
    uniforms = torch.rand(12, device=DEVICE)
    floors = raw.topk(5).values[:, -1].float().contiguous() if floored else None
    if floored:
        uniforms[:2] = torch.tensor([0.0, 1 - 2.0**-24])
    tokens, logprobs, entropies = tuned.sample(raw, uniforms, floors, transform)
    expected_tokens, expected_logprobs, expected_entropies = PORTABLE.sample(
        raw, uniforms, floors, transform
    )
    assert tokens.tolist() == expected_tokens.tolist()
    close(logprobs, expected_logprobs, torch.float32)
    close(entropies, expected_entropies, torch.float32)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16])
@pytest.mark.parametrize(
    ("top_p", "transform"), [(1e-9, TRANSFORMS[0]), (0.6, TRANSFORMS[1]), (0.97, TRANSFORMS[0])]
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # some places among the floats are NaN
def test_top_p_keeps_the_tokens_that_sorting_does(tuned, dtype, top_p, transform):
    """In rows that are mixed, all negative, and full of ties, each with an impossible token."""
    raw = 3 * torch.randn(3, 4200).to(DEVICE)
    raw[1], raw[2], raw[:, 7] = raw[1] - 20, raw[2].round(), -torch.inf
    raw = raw.to(dtype)
    ours, sorted_ = (each.top_p_thresholds(raw, top_p, transform) for each in (tuned, PORTABLE))
    assert torch.equal(raw >= ours[:, None], raw >= sorted_[:, None])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_nan_still_gives_a_token_of_the_vocabulary(tuned):
    raw, uniforms = torch.full((2, 70), torch.nan, device=DEVICE), torch.rand(2, device=DEVICE)
    for kernels in (PORTABLE, tuned):
        tokens, *_ = kernels.sample(raw, uniforms, None, LogitTransform())
        assert 0 <= tokens.min() <= tokens.max() < 70


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kind", "error"), [("int8", 0.01), ("nf4", 0.1)])
@pytest.mark.parametrize("columns", [128, 48])
def test_quantised_weights_come_back(tuned, dtype, kind, error, columns):
    weight = torch.randn(70, columns, device=DEVICE).to(dtype)
    weight[0] = 0
    stored = weight_format(kind).pack(weight, columns)
    restored = weight_format(kind).unpack(stored, dtype)
    assert (restored - weight).float().norm() < error * weight.float().norm()
    assert not restored[0].any()
    assert torch.equal(weight_format(kind).unpack(stored, dtype, triton=True), restored)


def layers(rows, depth, widths, ranks, dtype):
    """An input, weights and updates. A `down` is cut from a wider matrix, as a shard's is."""

    def normal(*shape):
        return (torch.randn(shape, device=DEVICE) / shape[1] ** 0.5).to(dtype)

    updates = [
        LoRAWeights(normal(rank, 2 * depth)[:, depth:], normal(width, rank), 1.5) if rank else None
        for width, rank in zip(widths, ranks, strict=True)
    ]
    return normal(rows, depth), [normal(width, depth) for width in widths], updates


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "depth", "widths", "ranks"),
    [
        (1, 24, [40], [0]),
        (19, 72, [48, 8, 8], [4, 0, 20]),
        (2, 2304, [0], [4]),  # a later rank's shard of a shared expert's gate, which has one row
        pytest.param(9, 1536, [1536, 256, 256], [0] * 3, marks=pytest.mark.gpu),
        pytest.param(64, 9728, [2560], [32], marks=pytest.mark.gpu),
        pytest.param(250, 8960, [1536], [64], marks=pytest.mark.gpu),
        pytest.param(130, 1536, [1536, 256, 256], [16] * 3, marks=pytest.mark.gpu),
        pytest.param(100, 4096, [4096], [16], marks=pytest.mark.gpu),
        pytest.param(200, 1024, [12288] * 2, [64] * 2, marks=pytest.mark.gpu),
        pytest.param(64, 4096, [14336] * 2, [64] * 2, marks=pytest.mark.gpu),
        pytest.param(64, 2560, [9728] * 2, [32] * 2, marks=pytest.mark.gpu),
        pytest.param(128, 1024, [12288] * 2, [16] * 2, marks=pytest.mark.gpu),
        pytest.param(256, 1536, [8960] * 2, [16] * 2, marks=pytest.mark.gpu),
    ],
)
def test_decode_products(tuned, dtype, rows, depth, widths, ranks):
    arguments = layers(rows, depth, widths, ranks, dtype)
    for pair in zip(tuned.lora_matmul(*arguments), PORTABLE.lora_matmul(*arguments), strict=True):
        close(*pair, dtype)


def test_decode_products_whose_tiles_have_a_tail(tuned):
    from snugfit.kernels.decode_tiles import is_hopper, tiling_for

    inputs, weights, _ = arguments = layers(3, 24, [17000, 70], [4, 0], torch.float16)
    assert tiling_for(inputs, [*map(len, weights)], 1, 16).tail or not is_hopper(inputs.device)
    for pair in zip(tuned.lora_matmul(*arguments), PORTABLE.lora_matmul(*arguments), strict=True):
        close(*pair, torch.float16)


@pytest.mark.parametrize(
    ("dtype", "rows", "depth", "width", "activation"),
    [
        (torch.float32, 70, 24, 37, "gelu_tanh"),
        (torch.float32, 2, 24, 0, "silu"),  # a later rank's shard
        (torch.float16, 3, 24, 8549, "silu"),
        *(
            pytest.param(torch.bfloat16, *case, marks=pytest.mark.gpu)
            for case in [
                *((rows, 1536, 8960, "silu") for rows in (8, 128, 250, 512)),
                (100, 2048, 12288, "gelu_tanh"),
                (40, 576, 1536, "silu"),
            ]
        ),
    ],
)
def test_gated_products(dtype, rows, depth, width, activation):
    inputs, (gate, up), _ = layers(rows, depth, [width] * 2, [0, 0], dtype)
    gates, ups = (inputs.float() @ weight.float().T for weight in (gate, up))
    close(gated_matmul(inputs, gate, up, activation), ACTIVATIONS[activation](gates) * ups, dtype)


def test_decode_products_take_an_adapter_stored_by_columns(tuned):
    inputs, weights, (update,) = layers(3, 24, [40], [4], torch.float32)
    arguments = inputs, weights, [update._replace(lora_A=update.lora_A.T.contiguous().T)]
    close(*tuned.lora_matmul(*arguments), *PORTABLE.lora_matmul(*arguments), torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
def test_fused_lora_matmul_have_the_gradients_of_plain_ones(dtype):
    inputs, weights, updates = layers(33, 24, [40, 8], [4, 6], dtype)
    leaves = [leaf.requires_grad_() for leaf in (inputs, *updates[0][:2], *updates[1][:2])]
    slopes = [torch.randn(33, width, device=DEVICE, dtype=dtype) for width in (40, 8)]

    def results(function):
        outputs = function(inputs, weights, updates)
        return [*outputs, *torch.autograd.grad(outputs, leaves, slopes)]

    for pair in zip(results(fused_lora_matmul), results(PORTABLE.lora_matmul), strict=True):
        close(*pair, dtype)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16])
@pytest.mark.parametrize(
    ("rows", "depth", "width", "ranks", "activation"),
    [
        (70, 24, 96, [4, 6, 3], "silu"),
        (1030, 8, 10, [0, 20, 0], "gelu_tanh"),
        (3, 8, 1030, [2, 0, 16], "gelu_tanh"),
        pytest.param(2432, 4096, 14336, [16] * 3, "silu", marks=pytest.mark.gpu),
        pytest.param(1152, 2304, 9216, [32] * 3, "gelu_tanh", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("hopper", [True, pytest.param(False, marks=pytest.mark.gpu)])
def test_a_fused_mlp_has_the_gradients_of_its_layers(
    tuned, monkeypatch, hopper, dtype, rows, depth, width, ranks, activation
):
    if not hopper:
        monkeypatch.setattr("snugfit.kernels.mlp_triton.is_hopper", lambda device: False)
    inputs, weights, updates = layers(rows, depth, [width] * 2, ranks[:2], dtype)
    _, last_weight, last_update = layers(1, width, [depth], ranks[2:], dtype)
    inputs, weights, updates = inputs * depth**0.5, weights + last_weight, updates + last_update
    slopes = torch.randn_like(inputs)

    def layer_by_layer(inputs, weights, updates):
        gates, values = PORTABLE.lora_matmul(inputs, weights[:2], updates[:2])
        states = ACTIVATIONS[activation](gates) * values
        return PORTABLE.lora_matmul(states, weights[2:], updates[2:])[0]

    def results(function, dtype):
        def leaf(tensor):
            return tensor.to(dtype, copy=True).requires_grad_()

        start = leaf(inputs)
        own = [u and LoRAWeights(leaf(u.lora_A), leaf(u.lora_B), u.scale) for u in updates]
        output = function(start, [weight.to(dtype) for weight in weights], own)
        leaves = [start, *(matrix for u in own if u for matrix in u[:2])]
        return output, *torch.autograd.grad(output, leaves, slopes.to(dtype))

    fused = partial(adapted_mlp, gate=ops.gate, activation=activation)
    for pair in zip(results(fused, dtype), results(layer_by_layer, torch.float64), strict=True):
        close(*pair, dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.filterwarnings("ignore:overflow")
def test_the_gate_stays_finite_on_huge_inputs(tuned, activation):
    gates = torch.tensor([[-1e6, -200, -30, 0, 30, 200, 1e6]], device=DEVICE, requires_grad=True)
    others = torch.ones_like(gates), gates.new_zeros(1, 32), gates.new_zeros(3, 7, 16)
    states, _ = ops.gate(gates, *others, activation)
    torch.testing.assert_close(states, gates.relu())
    slopes = torch.autograd.grad(states.sum(), gates)[0]
    torch.testing.assert_close(slopes, (gates.sign() + 1) / 2)


def test_nf4_has_the_published_levels():
    steps = weight_format("nf4").levels(torch.device("cpu"))
    assert len(steps) == 16
    assert steps[[0, 1, 7, 8, 14, 15]].tolist() == pytest.approx(
        [-1, -0.6961928, 0, 0.0795803, 0.7229568, 1], abs=1e-6
    )

"""FP8's matmuls and weights, in the reference and the kernels, against rounding by hand."""

import pytest
import torch

from snugfit.kernels import fp8
from snugfit.kernels.direct import direct_grouped_matmul, direct_matmul
from snugfit.kernels.formats import ROWWISE_FP8, weight_format
from snugfit.kernels.formats.rowwise import as_weight
from snugfit.kernels.fp8_codes import rounded
from snugfit.kernels.matmul import LoRAWeights

from support.fp8 import RoundedLinear, as_on_a_card, by_hand  # noqa: F401

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
TOLERANCE = 6e-3 if DEVICE == "cuda" else 1e-6
"""Of bf16's last bit. Rounding a factor in any other way would be off by 3e-2."""

pytestmark = pytest.mark.usefixtures("as_on_a_card")


def draw(*shape):
    """Rows of very different sizes."""
    generator = torch.Generator().manual_seed(sum(shape))
    sizes = torch.randn(*shape[:-1], 1, generator=generator).exp()
    return (torch.randn(shape, generator=generator) * sizes).bfloat16().to(DEVICE, DTYPE)


def held(weight, trained):
    if trained:
        return fp8.Weight(weight.requires_grad_())
    return as_weight(weight_format(ROWWISE_FP8).pack(weight, weight.shape[-1]))


def assert_close(ours, theirs):
    assert (ours.float() - theirs).norm() <= TOLERANCE * theirs.norm()


def test_a_row_is_rounded_to_three_bits_of_mantissa_under_a_power_of_two():
    # The scale is 4, the least for which 1000 is within 448. Ties go to the even code.
    row = torch.tensor([[1000, -17, 19, 4.2, 0.1, 0.012, 0.003, 0], [0] * 8], device=DEVICE)
    expected = [[1024, -16, 20, 4, 0.1015625, 0.015625, 0, 0], [0] * 8]
    assert rounded(row).tolist() == by_hand(row).tolist() == expected


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_any_size_of_number_rounds_alike(size):
    rows = draw(64, 48) ** 3 * size
    assert torch.equal(rounded(rows), by_hand(rows))


def test_an_update_too_small_for_bf16_tips_no_code_over():
    weight, inputs = draw(32, 64), draw(4, 64)
    moved = fp8.Weight(weight * (1 + 1e-4)), fp8.Weight(weight * (1 - 1e-4))
    assert torch.equal(*fp8.matmuls(inputs, moved, tuned=False))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_rounding_hides_no_overflow(bad):
    assert rounded(torch.tensor([[1.0, bad]], device=DEVICE)).isnan().any()


def test_a_weight_rests_in_a_byte_and_unpacks_as_it_was_rounded():
    stored_as, weight = weight_format(ROWWISE_FP8), draw(3, 32, 384)
    stored = stored_as.pack(weight, 384)
    assert sum(part.nbytes for part in stored) == stored_as.nbytes(weight.shape, 2) == 96 * 387
    for triton in (False, True):
        assert torch.equal(stored_as.unpack(stored, DTYPE, triton), by_hand(weight))
    assert stored_as.for_shape((24, 384)).name is None


@pytest.mark.parametrize(
    ("rows", "width", "depth"),
    [(3, 48, 80), *(pytest.param(64, width, 2560, marks=pytest.mark.gpu) for width in (48, 6144))],
)
def test_a_decode_step_reads_the_codes_and_leaves_its_inputs_and_adapter(rows, width, depth):
    inputs, stack = draw(rows, depth), draw(2, width, depth)
    stored = weight_format(ROWWISE_FP8).pack(stack, depth)
    update = LoRAWeights(draw(32, depth), draw(width, 32), 0.02)
    expected = inputs.float() @ by_hand(stack).float().mT
    (outputs,) = direct_matmul(inputs, ROWWISE_FP8, [[part[0] for part in stored]], [update])
    assert_close(outputs, expected[0] + update.apply(inputs))

    ends = torch.tensor([1, rows], dtype=torch.int32, device=DEVICE)
    outputs = direct_grouped_matmul(inputs, ROWWISE_FP8, stored, ends)
    assert_close(outputs, torch.cat((expected[0, :1], expected[1, 1:])))


@pytest.mark.parametrize("tuned", [False, True], ids=["reference", "kernels"])
@pytest.mark.parametrize("trained", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize(
    ("rows", "width", "depth"),
    [(37, 144, 160), (1, 24, 40), pytest.param(1024, 4096, 14336, marks=pytest.mark.gpu)],
)
def test_a_matmul_and_its_gradients_round_both_factors(rows, width, depth, trained, tuned):
    inputs, weight, grads = draw(rows, depth), draw(width, depth), draw(rows, width)
    leaves = [each.float().clone().requires_grad_() for each in (inputs, weight)]
    expected = RoundedLinear.apply(*leaves)
    expected.backward(grads.float())

    (outputs,) = fp8.matmuls(inputs.requires_grad_(), [held(weight, trained)], tuned)
    outputs.backward(grads)
    # Hopper's fast sums lose a little at each step along a long row.
    assert (outputs - expected).norm() <= TOLERANCE * max(1, depth / 4096) * expected.norm()
    assert_close(inputs.grad, leaves[0].grad)
    if trained:
        assert_close(weight.grad, leaves[1].grad)


@pytest.mark.parametrize("tuned", [False, True], ids=["reference", "kernels"])
@pytest.mark.parametrize("trained", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize(
    "counts", [[5, 0, 70, 1], pytest.param([700, 0, 9], marks=pytest.mark.gpu)]
)
def test_each_expert_rounds_as_a_layer_of_its_own(counts, trained, tuned):
    rows, ends = sum(counts), torch.tensor(counts, device=DEVICE).cumsum(0).int()
    inputs, stack, grads = draw(rows, 160), draw(len(counts), 144, 160), draw(rows, 144)
    leaf = inputs.float().clone().requires_grad_()
    parts = zip(leaf.split(counts), stack.float(), strict=True)
    expected = torch.cat([RoundedLinear.apply(own, matrix) for own, matrix in parts if len(own)])
    expected.backward(grads.float())

    (outputs,) = fp8.matmuls(inputs.requires_grad_(), [held(stack, trained)], tuned, ends)
    outputs.backward(grads)
    assert_close(outputs, expected)
    assert_close(inputs.grad, leaf.grad)
    if trained:
        pairs = zip(grads.float().split(counts), leaf.split(counts), strict=True)
        assert_close(stack.grad, torch.stack([slopes.T @ own for slopes, own in pairs]))

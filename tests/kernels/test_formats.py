"""Weight formats against what their files mean, worked out here one number at a time."""

import itertools
import math

import pytest
import torch

from snugfit.kernels.formats import weight_format

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FORMATS = ["int8", "nf4", "mxfp4", "fp8-128", "bnb-nf4-64", "bnb-fp4-128"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def small_float(code, exponent_bits, mantissa_bits):
    """Sign, exponent and mantissa, with subnormals and no infinity."""
    sign, rest = divmod(code, 1 << exponent_bits + mantissa_bits)
    exponent, mantissa = divmod(rest, 1 << mantissa_bits)
    bias = (1 << exponent_bits - 1) - 1
    size = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (max(exponent, 1) - bias)
    return -size if sign else size


def assert_unpacks_to(name, stored, shape, number_at):
    stored_as = weight_format(name)
    assert [part.shape for part in stored] == list(stored_as.stored_shapes(shape).values())
    places = itertools.product(*map(range, shape))
    expected = torch.tensor([number_at(*place) for place in places]).view(shape)
    assert torch.equal(stored_as.unpack(stored, torch.float32), expected)
    assert torch.equal(stored_as.unpack(stored, torch.bfloat16), expected.bfloat16())
    pytest.importorskip("triton")
    on_device = [part.to(DEVICE) for part in stored]
    assert torch.equal(stored_as.unpack(on_device, torch.float32, triton=True).cpu(), expected)


def test_mxfp4_is_e2m1_times_a_power_of_two():
    codes = torch.arange(256, dtype=torch.uint8).view(2, 4, 32)
    scales = torch.randint(100, 140, (2, 4, 2), dtype=torch.uint8)
    scales[0, 0, 0] = 0

    def number_at(expert, row, column):
        code = int(codes[expert, row, column // 2]) >> 4 * (column % 2) & 15
        return small_float(code, 2, 1) * 2.0 ** (int(scales[expert, row, column // 32]) - 127)

    assert_unpacks_to("mxfp4", (codes, scales), (2, 4, 64), number_at)


@pytest.mark.parametrize("columns", [64, 40], ids=["whole blocks", "a last one cut short"])
def test_fp8_is_e4m3_times_its_blocks_scale(columns):
    codes = (torch.arange(10 * columns) % 256).view(10, columns).to(torch.uint8)
    codes[codes % 128 == 127] = 0  # not a number
    scales = torch.rand(3, 2)
    stored = weight_format("fp8-32").from_blocks(codes.view(torch.float8_e4m3fn), scales, 4)

    def number_at(row, column):
        return small_float(int(codes[row, column]), 4, 3) * float(scales[row // 4, column // 32])

    assert_unpacks_to("fp8-32", stored, (10, columns), number_at)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(("shape", "block"), [((4, 128), 64), ((5, 48), 64), ((6, 64), 256)])
def test_the_blocks_of_bitsandbytes_run_on_across_rows(kind, shape, block):
    name, size = f"bnb-{kind}-{block}", math.prod(shape)
    packed = torch.randint(256, (size // 2, 1), dtype=torch.uint8)
    absmax, levels = torch.rand(-(-size // block)), weight_format(name).levels(torch.device("cpu"))

    def number_at(row, column):
        place = row * shape[1] + column
        code = int(packed[place // 2]) >> 4 * (1 - place % 2) & 15
        return float(levels[code]) * float(absmax[place // block])

    assert_unpacks_to(name, weight_format(name).from_flat(packed, absmax, shape), shape, number_at)


def test_the_levels_of_bitsandbytes_are_nf4s_and_a_float_of_four_bits():
    nf4, ours, fp4 = (
        weight_format(name).levels(torch.device("cpu"))
        for name in ("bnb-nf4-64", "nf4", "bnb-fp4-64")
    )
    torch.testing.assert_close(nf4, ours, rtol=0, atol=1e-6)
    assert fp4[[1, 2, 3, 6, 15]].tolist() == pytest.approx([1 / 192, 2 / 3, 1, 1 / 6, -1 / 4])


@pytest.mark.parametrize("name", FORMATS)
def test_a_stack_packs_as_its_shards_do_on_any_dimension(name):
    stored_as, weight = weight_format(name), torch.randn(2, 6, 256).bfloat16()
    weight[0, 0] = 0
    stored = stored_as.pack(weight, 256)
    assert sum(part.nbytes for part in stored) == stored_as.nbytes(weight.shape, 2)
    whole = stored_as.unpack(stored, torch.float32)
    assert (whole - weight).norm() < 0.14 * weight.norm()
    assert not whole[0, 0].any()
    for axis, half in itertools.product(range(3), range(2)):
        shard = [part.chunk(2, axis)[half].contiguous() for part in stored]
        assert all(map(torch.equal, shard, stored_as.pack(weight.chunk(2, axis)[half], 256)))
        assert torch.equal(stored_as.unpack(shard, torch.float32), whole.chunk(2, axis)[half])


@pytest.mark.parametrize(("name", "columns"), [("mxfp4", 48), ("nf4", 7), ("bnb-nf4-64", 7)])
def test_a_shape_that_a_format_cannot_hold_stays_unquantised(name, columns):
    assert weight_format(name).for_shape((4, columns)).name is None

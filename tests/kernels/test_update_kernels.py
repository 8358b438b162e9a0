"""The optimizers' arithmetic: on the GPU if there is one, else in Triton's interpreter."""

import math

import pytest
import torch

from snugfit.engine.optim.state import MOMENTS
from snugfit.kernels.select import select_kernels
from snugfit.kernels.updates import Step, read_master, write_master

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BESIDE = {torch.bfloat16: {"remainder": torch.int16}, torch.float16: {"master": torch.float32}}


def start_from(master, rule, dtype, group=64):
    kinds = BESIDE.get(dtype, {}) | MOMENTS[rule]
    state = {
        kind: master.new_zeros(len(master) // (group if "peaks" in kind else 1), dtype=own)
        for kind, own in kinds.items()
    }
    weight = torch.empty_like(master, dtype=dtype)
    write_master(master, weight, state)
    return weight, state | {"average": master.clone()}


def step_of(rule, count, **changes):
    """Betas that fp32 holds exactly, since PyTorch's fused AdamW rounds them to it on a GPU."""
    return Step(rule, count, 1e-2, 0.1, (0.875, 1 - 2**-10), 1e-8, 0.5, 0.9)._replace(**changes)


def test_a_bf16_weight_and_its_remainder_are_any_fp32_number_exactly():
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(-(2**31), 2**31, (1 << 18,), generator=generator).to(torch.int32)
    edges = torch.tensor([0x8000, 0x7FFF, 0x18000, 0, -(2**31), 0x7F800000], dtype=torch.int32)
    master = torch.cat([bits, edges]).view(torch.float32).to(DEVICE)
    master = master[~master.isnan()]
    weight, state = start_from(master, "sgd", torch.bfloat16)
    assert torch.equal(read_master(weight, state).view(torch.int32), master.view(torch.int32))
    ties = master.view(torch.int32) & 0xFFFF == 0x8000
    assert torch.equal(weight[~ties], master.bfloat16()[~ties])


@pytest.mark.parametrize("tuned", [False, True])
def test_a_master_that_is_not_a_number_leaves_such_a_weight(tuned):
    master = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32, device=DEVICE)
    weight, state = start_from(torch.ones(3, device=DEVICE), "sgd", torch.bfloat16)
    select_kernels(tuned).update(step_of("sgd", 1), weight, master.view(torch.float32), state)
    assert weight.isnan().all() and read_master(weight, state).isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("rule", "group"), [*((rule, 64) for rule in MOMENTS), ("adamw8bit", 4), ("adamw8bit", 1)]
)
def test_the_fused_update_matches_its_reference(rule, group, dtype):
    torch.manual_seed(0)
    weight, state = start_from(torch.randn(64 * 21, device=DEVICE), rule, dtype, group)
    for count in (1, 2, 3):
        gradient = torch.randn_like(weight, dtype=torch.float32) * 10.0 ** -(count * 2)
        gradient[:128] = 0
        own_weight, own = weight.clone(), {kind: value.clone() for kind, value in state.items()}
        select_kernels(True).update(step_of(rule, count), own_weight, gradient.clone(), own)
        select_kernels(False).update(step_of(rule, count), weight, gradient, state)
        ours, theirs = read_master(own_weight, own), read_master(weight, state)
        torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-7)
        assert ((own_weight - ours).abs() <= (ours.to(dtype) - ours).abs()).all()
        for kind in state.keys() - {"remainder"}:
            if kind.endswith("codes"):  # a value at the edge of a code may fall either way
                gaps = (own[kind].int() - state[kind].int()).abs()[128:]
                assert gaps.max() <= 1 and gaps.sum() <= 3
            else:
                assert (own[kind] - state[kind]).norm() <= 1e-6 * state[kind].norm()


@pytest.mark.parametrize("tuned", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_adamw8bit_follows_adamw(tuned):
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-3, 0, 128)[torch.randperm(128, generator=generator)]
    drift = torch.randn(8, 128, generator=generator) * 0.3
    exact = torch.zeros(1024, device=DEVICE)
    plain = torch.optim.AdamW([exact], lr=1e-2, weight_decay=0.1)
    rounded, state = start_from(exact, "adamw8bit", torch.float32)
    del state["average"]
    for count in range(1, 301):
        noisy = (drift + torch.randn(8, 128, generator=generator)) * sizes
        exact.grad = noisy.flatten().to(DEVICE)
        plain.step()
        step = step_of("adamw8bit", count, gradient_scale=1.0, betas=(0.9, 0.999))
        select_kernels(tuned).update(step, rounded, exact.grad, state)
    assert math.isfinite(rounded.norm()) and (rounded - exact).norm() < 0.1 * exact.norm()
    assert sum(value.nbytes for value in state.values()) < 2.2 * len(rounded)


@pytest.mark.parametrize("first", [True, False])
def test_a_large_gradient_is_added_in_fp32(first, monkeypatch):
    monkeypatch.setattr("snugfit.kernels.updates_triton._FEWEST_ACCUMULATED", 1000)
    gradient, earlier = torch.randn(2, 5001, device=DEVICE)
    total = earlier.clone().fill_(math.nan) if first else earlier.clone()
    select_kernels(True).accumulate(total, gradient.half(), 2, first)
    assert torch.equal(total, 2 * gradient.half().float() + (0 if first else earlier))

"""Where training state rests changes no weight. These run on the GPU where there is one."""

import pytest
import torch

from snugfit.engine.host import HostPool
from snugfit.engine.optim.staging import Operand, Staging
from snugfit.run_dir.checkpoints import CheckpointManager
from snugfit.run_dir.tensor_store import load_tensors
from snugfit.training.planning import local_device

from support.jobs import build_trainer, masters
from support.levers import ppo_options
from support.placements import PLACEMENTS, SETTINGS, assert_follows_pytorch, drive


def trainer_with(pins, model, folder, method="sft", **options):
    pins = [*pins, "compile=false"]
    return build_trainer(method, model, folder, pin=pins, **SETTINGS | options)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("pins", PLACEMENTS.values(), ids=PLACEMENTS)
def test_twenty_steps_give_the_weights_of_plain_adamw(pins, precision, tiny, tmp_path):
    assert_follows_pytorch(trainer_with(pins, tiny(), tmp_path, precision=precision))


# RMSprop adds its decay to the gradient, and where the two cancel it magnifies their rounding.
@pytest.mark.parametrize(("rule", "decay"), [("rmsprop", 0), ("sgd", 0.1)])
def test_the_other_rules_follow_pytorch_too(rule, decay, tiny, tmp_path):
    options = {"optimizer": rule, "weight_decay": decay, "precision": "bf16"}
    assert_follows_pytorch(trainer_with(PLACEMENTS["in shares"], tiny(), tmp_path, **options), rule)


def test_an_adapter_in_shares_follows_pytorch(tiny, tmp_path):
    options = {"lora_rank": 4, "precision": "bf16"}
    assert_follows_pytorch(trainer_with(PLACEMENTS["in shares"], tiny(), tmp_path, **options))


def test_two_parked_models_take_turns_on_one_host_buffer(tiny, tmp_path):
    pins = [*PLACEMENTS["in shares"], "parked=policy,critic", "park_optimizer=true"]
    options = ppo_options(tiny, 0) | {"precision": "bf16"}
    trainer = trainer_with(pins, tiny(num_hidden_layers=3), tmp_path, "ppo", **options)
    for role in ("critic", "policy"):
        assert_follows_pytorch(trainer, role=role)
        trainer.models["policy"].trunk.use(generating=True)


def test_adamw8bit_is_the_same_in_every_placement(tiny, tmp_path):
    def trained(pins):
        trainer = trainer_with(
            pins, tiny(), tmp_path, optimizer="adamw8bit", precision="bf16", max_grad_norm=0
        )
        drive(trainer, range(20))
        return masters(trainer)

    first, *others = map(trained, PLACEMENTS.values())
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@pytest.mark.parametrize("rule", ["adamw", "adamw8bit"])
@pytest.mark.parametrize(
    ("before", "after"), [("on the host", "in shares"), ("in shares", "on the device")]
)
def test_a_checkpoint_resumes_on_another_placement(before, after, rule, tiny, tmp_path):
    options = {"optimizer": rule, "precision": "bf16", "max_grad_norm": 0}
    first, second = (
        trainer_with(PLACEMENTS[name], tiny(), tmp_path, **options) for name in (before, after)
    )
    drive(first, range(5))
    store = CheckpointManager(tmp_path, first.ranks)
    store.save(5, first.state_tensors(), first.state_dict())
    load_tensors(second.state_tensors(), store.newest().folder, second.ranks)
    for trainer in (first, second):
        drive(trainer, range(5, 10))
    torch.testing.assert_close(masters(second), masters(first), rtol=0, atol=0)


def test_the_device_gets_no_more_than_its_share_and_a_master_takes_two_bytes(tiny, tmp_path):
    trainer = trainer_with(PLACEMENTS["in shares"], tiny(), tmp_path, precision="bf16")
    optimizer = trainer.optimizers["policy"]
    count = sum(weight.numel() for weight in optimizer.parameters.values())
    arrays = optimizer.state._arrays | {"gradient": optimizer.gradients.allocate()}
    expected = {"remainder": (2, 0.3), "exp_avg": (4, 0.5), "exp_avg_sq": (4, 0.5)}
    expected["gradient"] = (4, 0.6)
    assert arrays.keys() == expected.keys()
    for kind, (size, share) in expected.items():
        on_device, on_host = len(arrays[kind].device_bytes), len(arrays[kind].host.bytes)
        assert on_device + on_host == size * count
        assert share - 1 / 15 < on_device / (size * count) <= share


def test_operands_larger_than_a_slot_pass_in_parts_that_keep_their_groups():
    device = local_device()
    numbers, sums = torch.arange(6400.0), torch.zeros(100)
    factors, parts = torch.arange(6400.0, device=device) % 3, []

    def work(numbers, sums, factors):
        parts.append(len(numbers))
        sums.copy_(numbers.mul_(factors).view(-1, 64).sum(1))

    staging = Staging(4096, device)
    operands = {"numbers": Operand(numbers, True), "sums": Operand(sums, True, read=False)}
    staging.run(work, operands | {"factors": Operand(factors)})
    torch.get_device_module(device).synchronize()
    assert parts == [512] * 12 + [256]
    assert torch.equal(numbers, torch.arange(6400.0) * factors.cpu())
    assert torch.equal(sums, numbers.view(-1, 64).sum(1))


def test_host_gradients_reuse_memory_but_never_share_it():
    pool = HostPool(local_device())
    first = pool.take(8)
    pool.give_back(first)
    assert pool.take(6) is first
    assert pool.take(6) is not first
    pool.give_back(first)
    assert len(pool.take(9).bytes) == 9

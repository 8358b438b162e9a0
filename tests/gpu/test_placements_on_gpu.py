"""Models wide enough for copies to take longer than their launches, so that a race would show."""

import pytest
import torch

from support.jobs import PLAIN_STEP, build_trainer, relative_error, step_gradients, train
from support.placements import PLACEMENTS, SETTINGS, assert_follows_pytorch
from support.runs import exported

pytestmark = pytest.mark.gpu

WIDE = {"hidden_size": 1024, "intermediate_size": 7000, "num_hidden_layers": 5}
SMALL_PACKS = ["pack_tokens=30", "attention=portable"]


@pytest.mark.parametrize("attention", ["tuned", "portable"])
def test_each_placement_gives_the_weights_of_plain_adamw(attention, tiny, tmp_path):
    for pins in PLACEMENTS.values():
        pins = [*pins, f"attention={attention}", "compile=false"]
        options = SETTINGS | {"precision": "bf16", "pin": pins}
        assert_follows_pytorch(build_trainer("sft", tiny(**WIDE), tmp_path, **options))


@pytest.mark.parametrize(
    ("lora_rank", "pins"),
    [(0, ["host_optimizer=policy"]), (4, ["streamed=policy", "streamed_blocks=4"])],
    ids=str,
)
def test_copies_beside_a_backward_pass_change_no_gradient(lora_rank, pins, tiny, tmp_path):
    options = PLAIN_STEP | {"lr": 0.01, "lora_rank": lora_rank, "batch_size": 12}
    plain, pinned = (
        build_trainer("sft", tiny(**WIDE), tmp_path, **options, pin=[*each, *SMALL_PACKS])
        for each in ([], pins)
    )
    for step in (1, 2, 3):
        assert (
            relative_error(step_gradients(pinned, step)[1], step_gradients(plain, step)[1]) < 1e-4
        )


@pytest.mark.parametrize(
    ("lora_rank", "pins"),
    [
        (0, ["shards=2", *PLACEMENTS["in shares"], "parked=policy,reference"]),
        (0, ["shards=1", *PLACEMENTS["in shares"]]),
        (4, ["shards=2", "streamed=policy", "streamed_blocks=4", "generate_streamed_blocks=3"]),
    ],
    ids=str,
)
def test_two_nccl_ranks_train_alike_with_the_hosts_help(lora_rank, pins, tiny, tmp_path):
    options = PLAIN_STEP | {"lr": 0.01, "lora_rank": lora_rank, "max_response_tokens": 4}
    model = tiny(**WIDE)
    alone = train("rloo", model, tmp_path / "one", **options, pin=SMALL_PACKS)
    options |= {"ranks": 2, "memory_limit": "6GiB"}
    together = train("rloo", model, tmp_path / "two", **options, pin=[*pins, *SMALL_PACKS])
    for ours, theirs in zip(together.metrics, alone.metrics, strict=True):
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3)
    torch.testing.assert_close(exported(together.model), exported(alone.model), rtol=0, atol=1e-5)

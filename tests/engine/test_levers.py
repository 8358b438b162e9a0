"""An exact lever changes only cost."""

import pytest

from support.jobs import OFFLINE, ONLINE, PLAIN_STEP, build_trainer, relative_error, step_gradients
from support.levers import LEVERS, ppo_options


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    def two_steps(lora_rank, pins=()):
        options = ppo_options(tiny, lora_rank) | PLAIN_STEP | {"lr": 0.05, "pin": list(pins)}
        trainer = build_trainer(
            "ppo", tiny(num_hidden_layers=3), tmp_path_factory.mktemp("job"), **options
        )
        return [step_gradients(trainer, step) for step in (1, 2)]

    unpinned = {rank: two_steps(rank) for rank in (0, 4)}
    return unpinned, two_steps


@pytest.mark.parametrize(("lora_rank", "pins"), LEVERS.values(), ids=LEVERS)
def test_a_lever_leaves_loss_and_gradients(plain, lora_rank, pins):
    unpinned, two_steps = plain
    for ours, theirs in zip(two_steps(lora_rank, pins), unpinned[lora_rank], strict=True):
        for name in ("loss", "critic_loss", "reward", "kl", "grad_norm"):
            assert ours[0][name] == pytest.approx(theirs[0][name], rel=1e-4, abs=1e-6)
        assert relative_error(ours[1], theirs[1]) < 1e-4
        assert ours[0]["logprob_gap"] < 1e-5


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("method", [*OFFLINE, *ONLINE])
def test_every_method_takes_the_levers_together(method, lora_rank, tiny, tmp_path):
    pins = ["recompute_blocks=3", "offload_activations=true", "mlp_chunks=2", "pack_tokens=40"]
    pins += ["host_optimizer=policy", "head_tokens=7", *["streamed=policy"] * bool(lora_rank)]
    options = PLAIN_STEP | {"lora_rank": lora_rank}
    (ours, pinned), (theirs, free) = (
        step_gradients(
            build_trainer(method, tiny(num_hidden_layers=3), tmp_path, **options, pin=each)
        )
        for each in (pins, [])
    )
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-4, abs=1e-6)
    assert relative_error(pinned, free) < 1e-4


def weight_bytes(model):
    return sum(p.untyped_storage().nbytes() for p in model.trunk.backbone.large_matrices())


def test_parked_and_streamed_weights_really_leave(tiny, tmp_path):
    pins = ["parked=reward,critic", "streamed=reference"]
    folder = tiny(num_hidden_layers=3)
    trainer = build_trainer("ppo", folder, tmp_path, **ppo_options(tiny, 0), pin=pins)
    trainer.step(1)
    models = trainer.models
    models["policy"].trunk.use()
    assert weight_bytes(models["reward"]) == weight_bytes(models["critic"]) == 0
    assert weight_bytes(models["reference"]) == 2 * 50 * 48 * 4  # its embedding and head


@pytest.mark.parametrize(("packs", "generation"), [(3, 6), (6, 0), (4, 3)])
def test_a_phase_begins_with_only_the_blocks_that_its_plan_counts(
    packs, generation, tiny, tmp_path
):
    pins = [f"streamed_blocks={packs}", f"generate_streamed_blocks={generation}"]
    trainer = build_trainer("grpo", tiny(num_hidden_layers=6), tmp_path, lora_rank=4, pin=pins)
    trunk = trainer.models["policy"].trunk
    trainer.step(1)
    for generating, streamed in ((True, generation), (False, packs)):
        trunk.use(generating=generating)
        matrices = [block.mlp.down_proj.weight for block in trunk.backbone.blocks]
        present = sum(matrix.untyped_storage().nbytes() > 0 for matrix in matrices)
        assert 6 - streamed <= present <= 6 - max(0, streamed - 2)

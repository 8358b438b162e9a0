"""The number of ranks, and how they share the models, changes no result."""

import math
import random
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from snugfit.engine.model import Model
from snugfit.engine.optim.optimizer import Optimizer
from snugfit.errors import SnugfitError

from support.groups import on_ranks
from support.jobs import (
    OFFLINE,
    ONLINE,
    PLAIN_STEP,
    job_options,
    masters,
    relative_error,
)
from support.placements import PLACEMENTS, SETTINGS, assert_follows_pytorch
from support.runs import exported, metrics, run_on, saved_steps, saved_tensors, trainer_on
from support.tiny import stock_model, words, write_model, write_rows

# At the first weights every DPO margin is zero, so rounding decides the accuracy.
_NOT_COMPARED = {"step_seconds", "peak_bytes", "planned_bytes", "accuracy"}


def gradients(ranks, method, options):
    """For each step: its figures, its samples and its raw gradients, all at the first weights."""
    trainer, steps = trainer_on(ranks, method, options | PLAIN_STEP), []
    start = [(entry.write, entry.read()) for entry in trainer.state_tensors().values()]
    before = masters(trainer)
    for step in range(1, options["steps"] + 1):
        figures, samples = trainer.step(step)
        moved = {name: before[name] - after for name, after in masters(trainer).items()}
        steps.append((figures, [sample["completion_ids"] for sample in samples], moved))
        for write, values in start:
            write(values)
    return steps


def assert_one_rank_gradients(size, pins, method, options):
    (expected,) = on_ranks(1, gradients, method, options)
    for rank, found in enumerate(on_ranks(size, gradients, method, options | {"pin": pins})):
        for (figures, samples, ours), (alone, drawn, theirs) in zip(found, expected, strict=True):
            assert samples == ([] if rank else drawn)
            names = {name for name in (*figures, *alone) if not name.startswith("seconds/")}
            for name in names - _NOT_COMPARED:
                if (figures[name], alone[name]) != (None, None):
                    assert figures[name] == pytest.approx(alone[name], rel=1e-5, abs=1e-5), name
            assert relative_error(ours, theirs) < 1e-5
    return expected


def rows_with_lengths(method, lengths):
    """Each length counts the stop token."""
    rng, rows = random.Random(0), []
    for index, length in enumerate(lengths):
        first, second = (" " + words(rng.choices(range(3, 50), k=length - 1)) for _ in range(2))
        row = {"prompt": words(rng.choices(range(3, 50), k=4))}
        if method in ("dpo", "reward"):
            row |= {"chosen": first, "rejected": second + " w9"}
        else:
            row |= {"completion": first} | ({"label": index % 2 == 0} if method == "kto" else {})
        rows.append(row)
    return rows


@pytest.mark.parametrize("method", OFFLINE)
def test_one_two_and_three_ranks_give_the_same_losses_and_weights(method, tiny, tmp_path):
    def run(size):
        changes = {"steps": 3, "batch_size": 5, "lr": 1e-4, "pin": [f"shards={size}"]}
        return run_on(size, method, job_options(method, tiny(), tmp_path / str(size), **changes))

    alone = run(1)
    start, weights = exported(tiny()), exported(alone / "model")
    assert all((weights[name] - start[name]).abs().max() > 1e-4 for name in start.keys() & weights)
    for together in (run(2), run(3)):
        losses = [[line["loss"] for line in metrics(folder)] for folder in (together, alone)]
        assert losses[0] == pytest.approx(losses[1], abs=1e-5)
        torch.testing.assert_close(exported(together / "model"), weights, rtol=0, atol=1e-5)


@pytest.mark.parametrize("method", OFFLINE)
def test_rows_of_very_different_lengths_on_two_ranks(method, tiny, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", rows_with_lengths(method, [1, 3, 20, 100, 7, 2]))
    options = job_options(method, tiny(), tmp_path, data=data, max_response_tokens=101)
    assert_one_rank_gradients(2, ["shards=2", "pack_tokens=120"], method, options)


@pytest.mark.parametrize("method", ONLINE)
def test_the_same_rollouts_give_the_same_update(method, tiny, tmp_path):
    """The second batch is short. Advantages are whitened, and figures taken, over all ranks."""
    changes = {"batch_size": 7, "samples_per_prompt": 3, "log_samples": -1}
    options = job_options(
        method, tiny(), tmp_path, reward_model=tiny(scalar=True, seed=1), **changes
    )
    steps = assert_one_rank_gradients(2, ["shards=2", "generate=shards"], method, options)
    assert [len(samples) for _, samples, _ in steps] == [21, 15]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "pins", "changes"),
    [
        (2, ["shards=1"], {}),
        (3, ["shards=3", "generate=replica", "pack_tokens=30"], {}),
        (3, ["shards=3", "generate=shards"], {"lora_rank": 4, "quantize": "int8"}),
        (2, ["shards=2", "generate=replica"], {"lora_rank": 4, "quantize": "nf4"}),
        (2, ["shards=2", "generate=shards", "host_optimizer=policy,critic"], {}),
        (2, ["shards=2", "parked=reference,reward,critic", "recompute_blocks=2"], {}),
        (2, ["shards=2", "recompute_blocks=2", "offload_activations=true", "mlp_chunks=2"], {}),
        (2, ["shards=1", "streamed=reference,reward"], {}),
        (2, ["shards=1", "host_gradients=0.5", "parked=policy,critic", "pack_tokens=30"], {}),
        (3, ["shards=3", "generate=shards", "parked=policy", "streamed=reference,reward"], {}),
        (4, ["shards=2", "generate=shards"], {}),
        (4, ["shards=2", "generate=replica"], {"lora_rank": 4}),
    ],
    ids=str,
)
def test_ppo_with_four_models_in_any_layout(size, pins, changes, tiny, tmp_path):
    changes = changes | {"reward_model": tiny(scalar=True, seed=1), "log_samples": -1}
    options = job_options("ppo", tiny(), tmp_path, steps=1, batch_size=5, **changes)
    assert_one_rank_gradients(size, pins, "ppo", options)


@pytest.mark.parametrize(
    ("size", "pins"),
    [
        (3, ["generate=shards", "generate_streamed_blocks=3", "recompute_blocks=2"]),
        (2, ["generate=replica", "streamed_blocks=4", "pack_tokens=30"]),
    ],
    ids=str,
)
def test_an_adapter_trains_and_generates_over_streamed_shards(size, pins, tiny, tmp_path):
    changes = {"lora_rank": 4, "log_samples": -1, "batch_size": 5}
    model = tiny(num_hidden_layers=5, intermediate_size=70)  # uneven over three ranks
    options = job_options("rloo", model, tmp_path, **changes)
    assert_one_rank_gradients(size, [f"shards={size}", "streamed=policy", *pins], "rloo", options)


def follows_pytorch(ranks, options):
    assert_follows_pytorch(trainer_on(ranks, "sft", options))


@pytest.mark.parametrize(("size", "shards"), [(2, 1), (3, 3), (4, 2)])
def test_state_in_shares_gives_plain_adamw_on_many_ranks(size, shards, tiny, tmp_path):
    pins = [f"shards={shards}", *PLACEMENTS["in shares"]]
    options = job_options("sft", tiny(), tmp_path, **SETTINGS, precision="bf16", pin=pins)
    on_ranks(size, follows_pytorch, options)


@pytest.mark.parametrize("shards", [1, 2])
def test_one_long_row_four_short_and_one_to_evaluate(shards, tiny, tmp_path):
    lengths = [200, 2, 3, 2, 3]
    changes = {
        "data": write_rows(tmp_path / "rows.jsonl", rows_with_lengths("sft", lengths)),
        "eval_data": write_rows(tmp_path / "eval.jsonl", rows_with_lengths("sft", [6])),
        "steps": 1,
        "batch_size": 5,
        "max_response_tokens": 200,
    }
    pins = [f"shards={shards}"]
    options = job_options("sft", tiny(), tmp_path / "one", **changes)
    ((figures, _, _),) = assert_one_rank_gradients(2, pins, "sft", options)
    assert figures["tokens"] == sum(lengths) + 4 * len(lengths)

    together = run_on(2, "sft", job_options("sft", tiny(), tmp_path / "two", pin=pins, **changes))
    (ours,), (theirs,) = metrics(together), metrics(run_on(1, "sft", options))
    assert ours["eval_loss"] == pytest.approx(theirs["eval_loss"], abs=1e-5)


@pytest.mark.parametrize("shards", [1, 2])
def test_each_rank_uses_other_experts_and_one_is_unused(shards, tmp_path):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 1, "num_hidden_layers": 1}
    model = write_model(tmp_path / "model", "mixtral", **sizes)
    file = Path(model, "model.safetensors")
    weights = load_file(file)
    # A token's embedding points far along one of three axes, and each axis picks one expert.
    for axis, tokens in enumerate((slice(0, 15), slice(15, 30), slice(30, 50))):
        weights["model.embed_tokens.weight"][tokens, axis] = 30
    (router,) = (weights[name] for name in weights if name.endswith(".gate.weight"))
    router.zero_()[:3, :3] = torch.eye(3)
    save_file(weights, file, {"format": "pt"})
    texts = [[3, 4, 16, 17, 5, 18], [30, 31, 32, 33, 34, 35]]
    stock = stock_model(model)
    routes = [stock(torch.tensor([ids]), output_router_logits=True).router_logits for ids in texts]
    assert [set(logits.argmax(-1).tolist()) for (logits,) in routes] == [{0, 1}, {2}]

    rows = [{"prompt": words(ids[:2]), "completion": " " + words(ids[2:])} for ids in texts]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    options = job_options("sft", model, tmp_path, data=data, steps=1, batch_size=2)
    ((_, _, moved),) = assert_one_rank_gradients(2, [f"shards={shards}"], "sft", options)
    (experts,) = (moved[name] for name in moved if name.endswith("experts.down_proj"))
    assert [bool(expert.any()) for expert in experts] == [True, True, True, False]


def test_cached_reference_scores_on_two_ranks(tiny, tmp_path):
    def losses(name, reference, model=None):
        pins = ["shards=2", f"reference={reference}"]
        options = job_options("dpo", model or tiny(), tmp_path / name, steps=5, pin=pins)
        return [line["loss"] for line in metrics(run_on(2, "dpo", options))]

    live = losses("live", "live")
    assert losses("computed", "cached") == pytest.approx(live, abs=1e-5)
    assert losses("read back", "cached") == pytest.approx(live, abs=1e-5)
    assert losses("other", "cached", tiny(seed=5))[0] == pytest.approx(math.log(2), abs=1e-5)


def overflowing(updates):
    """On rank 1 alone, one number of these updates' gradients is infinite."""

    @contextmanager
    def fault(ranks):
        step, calls = Optimizer.step, []

        def spoilt(optimizer, loss):
            calls.append(loss)
            if ranks.rank == 1 and len(calls) in updates:
                optimizer.gradients.allocate().piece(0).tensor[0] = math.inf
            return step(optimizer, loss)

        with patch.object(Optimizer, "step", spoilt):
            yield

    return fault


def weights_around_an_overflow(ranks, options):
    trainer = trainer_on(ranks, "sft", options)
    scale, seen = trainer.optimizers["policy"].loss_scale, []
    with overflowing({2})(ranks):
        for step in (1, 2, 3):
            trainer.step(step)
            seen.append((masters(trainer), scale.scale))
    return seen


@pytest.mark.parametrize(("size", "shards"), [(2, 1), (2, 2), (4, 2)])
def test_an_overflow_on_one_rank_is_skipped_by_all(size, shards, tiny, tmp_path):
    options = job_options("sft", tiny(), tmp_path, precision="fp16", pin=[f"shards={shards}"])
    for first, skipped, third in on_ranks(size, weights_around_an_overflow, options):
        torch.testing.assert_close(skipped[0], first[0], rtol=0, atol=0)
        assert skipped[1] == first[1] / 2
        assert 0 < relative_error(third[0], first[0]) < 0.1


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_repeated_overflows_stop_with_advice_and_a_good_checkpoint(precision, tiny, tmp_path):
    changes = {"precision": precision, "pin": ["shards=2"]}
    options = job_options("sft", tiny(), tmp_path / "spoilt", steps=40, **changes)
    with pytest.raises(SnugfitError, match=r"not finite 3 times in a row.*lower --lr"):
        run_on(2, "sft", options, overflowing(range(2, 41)))
    assert saved_steps(options["output"]) == [len(metrics(options["output"]))]
    sound = run_on(2, "sft", job_options("sft", tiny(), tmp_path / "sound", steps=1, **changes))
    torch.testing.assert_close(
        saved_tensors(options["output"]), saved_tensors(sound), rtol=0, atol=0
    )


def tokens_run(ranks, options):
    trainer, forward, sizes = trainer_on(ranks, "sft", options), Model._forward, []

    def counting(model, pack):
        sizes.append(sum(len(t.prefix) + sum(map(len, t.branches)) for t in pack.trees()))
        return forward(model, pack)

    with patch.object(Model, "_forward", counting):
        trainer.step(1)
    return sizes


def test_ranks_get_as_many_tokens_and_not_as_many_rows(tiny, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", rows_with_lengths("sft", [36, 6, 6, 6, 6]))
    changes = {"batch_size": 5, "max_response_tokens": 40, "pin": ["shards=2", "pack_tokens=100"]}
    options = job_options("sft", tiny(), tmp_path, data=data, **changes)
    assert on_ranks(2, tokens_run, options) == [[40], [40]]


@pytest.mark.parametrize("method", ONLINE)
def test_online_methods_learn_on_two_ranks(method, tiny, tmp_path):
    changes = {"steps": 16, "batch_size": 12, "samples_per_prompt": 4, "max_response_tokens": 4}
    options = job_options(method, tiny(), tmp_path, lr=3e-3, pin=["shards=2"], **changes)
    rewards = [line["reward"] for line in metrics(run_on(2, method, options))]
    assert rewards[0] < 0.35
    assert min(rewards[-3:]) > 0.55

"""Generating on several ranks, from the resting shards or from a gathered replica."""

from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import snugfit
from snugfit.chat.examples import Example
from snugfit.distributed.fake import phantom_ranks
from snugfit.reporting.observer import Observer
from snugfit.rollout.runner import ModelRunner
from snugfit.rollout.sampling import SamplingParams
from snugfit.training.dry_run import worst_case_phases

from support.graphs import running_ahead
from support.groups import Group, on_ranks
from support.jobs import job_options, masters, relative_error
from support.runs import run_on, trainer_on
from support.slow_rank import last_rank_held_back
from support.tiny import EOS, FAMILIES, stock_greedy, stock_model, write_model

PROMPTS = [[5], [7, 8, 9, 10, 11, 12, 13], [20, 3, 41]]
LIMIT = 8


def greedy(trainer, prompts=PROMPTS, stop_ids=frozenset()):
    examples = [Example(prompt, ()) for prompt in prompts]
    params = SamplingParams(top_k=1, stop_ids=stop_ids)
    batch = trainer.sampler.sample(examples, 1, params, np.random.default_rng(0))
    return [list(response.ids) for response in batch.responses]


def greedy_around_an_update(ranks, options):
    trainer = trainer_on(ranks, "rloo", options)
    before = greedy(trainer)
    figures, _ = trainer.step(1)
    return before, greedy(trainer), figures["logprob_gap"]


def assert_greedy_as_on_one_rank(model, folder, sizes, generate="shards", **changes):
    large_step = {"optimizer": "sgd", "lr": 1.0, "beta": 0, "max_response_tokens": LIMIT}
    options = job_options("rloo", model, folder, batch_size=2, **large_step | changes)
    ((before, after, _),) = on_ranks(1, greedy_around_an_update, options)
    assert before != after
    for size in sizes:
        pins = [f"shards={size}", f"generate={generate}"]
        for *tokens, gap in on_ranks(size, greedy_around_an_update, options | {"pin": pins}):
            assert tokens == [before, after]
            assert gap < 1e-4
    return before


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_from_the_shards_before_and_after_an_update(family, tiny, tmp_path):
    """Three ranks divide no family's heads, and Mistral has fewer key heads than two."""
    before = assert_greedy_as_on_one_rank(tiny(family), tmp_path, (2, 3))
    stock = stock_model(tiny(family))
    assert before == [stock_greedy(stock, prompt, LIMIT) for prompt in PROMPTS]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "quantize", "generate"),
    [
        ("qwen2", None, "shards"),
        ("gpt2", "int8", "shards"),
        ("llama", "nf4", "shards"),
        ("opt", "nf4", "replica"),
    ],
)
def test_greedy_tokens_with_an_adapter(family, quantize, generate, tiny, tmp_path):
    changes = {"lora_rank": 4, "quantize": quantize}
    assert_greedy_as_on_one_rank(tiny(family), tmp_path, (2, 3), generate, **changes)


class Exchanges(TorchDispatchMode):
    """Records the shape of every tensor that goes into a collective."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "c10d" in operator.namespace and "wait" not in operator.__name__:
            floats = [t for t in tree_leaves(args) if torch.is_tensor(t) and t.is_floating_point()]
            self.shapes += [tuple(tensor.shape) for tensor in floats]
        return operator(*args, **kwargs or {})


def watch_generation(ranks, options):
    trainer = trainer_on(ranks, "rloo", options)
    trainer.step(1)
    view = trainer.sampler.view
    trained, read = view.trunk.backbone.base_tensors(), view.backbone.base_tensors()
    with Exchanges() as exchanges:
        greedy(trainer, [[5]] * 7)
    own = {n: t.to_local() if isinstance(t, DTensor) else t for n, t in trained.items()}
    return {
        "dtypes": {tensor.dtype for tensor in read.values()},
        "copied": [name for name in trained if read[name].data_ptr() != own[name].data_ptr()],
        "held": {name: read[name].numel() / t.numel() for name, t in trained.items() if t.ndim > 1},
        "exchanged": exchanges.shapes,
        "key heads": view.new_cache(1, 1, 1).tensors[0].shape[2],
    }


@pytest.mark.parametrize("size", [2, 3])
def test_in_bf16_generation_reads_the_training_shards_and_gathers_no_weight(size, tiny, tmp_path):
    pins = [f"shards={size}", "generate=shards", "decode_rows=7"]
    options = job_options("rloo", tiny(), tmp_path, precision="bf16", pin=pins)
    for seen in on_ranks(size, watch_generation, options):
        assert seen["dtypes"] == {torch.bfloat16}
        assert seen["copied"] == []
        assert max(seen["held"].values()) < 1.1 / size
        assert seen["key heads"] == 1
        # No weight has an axis of 7, and every activation has one for the 7 completions.
        assert seen["exchanged"]
        assert all(7 in shape for shape in seen["exchanged"])


def graphs_captured(ranks, options):
    trainer = trainer_on(ranks, "rloo", options)
    runner = running_ahead(trainer.sampler).runner
    runner._choices = replace(runner._choices, attention="tuned")
    with patch("snugfit.kernels.splits.MERGE_KEYS", -1):
        greedy(trainer)
    return set(runner.graphs)


def test_a_team_with_uneven_key_heads_captures_the_same_graphs(tiny, tmp_path):
    """A rank that warmed a graph up alone would run collectives that the others do not."""
    model = tiny(num_attention_heads=3, num_key_value_heads=3, hidden_size=48)
    options = job_options("rloo", model, tmp_path, pin=["shards=2", "generate=shards"])
    first, second = on_ranks(2, graphs_captured, options)
    assert first == second and all(launch.parts for key in first for launch in key[1])


def test_a_replica_is_gathered_once_for_a_rollout_and_then_freed(tiny, tmp_path):
    options = job_options("rloo", tiny(), tmp_path, pin=["shards=2", "generate=replica"])
    for seen in on_ranks(2, watch_generation, options):
        assert len(seen["exchanged"]) == 2 * len(seen["held"])  # each shard, and its whole
        assert set(seen["held"].values()) == {0}


def test_ranks_do_not_repeat_each_others_samples(tiny, tmp_path):
    def draw(ranks, options):
        trainer = trainer_on(ranks, "rloo", options)
        batch = trainer.context.sample([Example([5, 6], ())] * 2, np.random.default_rng(0))
        return [tuple(response.ids) for response in batch.responses]

    options = job_options("rloo", tiny(), tmp_path, pin=["shards=1"])
    first, second = on_ranks(2, draw, options)
    assert first == second
    assert len(set(first)) == len(first) == 8


@pytest.fixture(scope="module")
def counting_model(tmp_path_factory):
    """After any word it says the next, and after w40 it stops."""
    folder = write_model(tmp_path_factory.mktemp("counting"), hidden_size=64, gain=0.0)
    file = Path(folder, "model.safetensors")
    weights = load_file(file)
    weights["model.embed_tokens.weight"] = torch.eye(50, 64)
    for word in range(3, 41):
        weights["lm_head.weight"][word + 1 if word < 40 else EOS, word] = 10
    save_file(weights, file, {"format": "pt"})
    return folder


def decode_steps(ranks, options, prompts):
    trainer = trainer_on(ranks, "rloo", options)
    with patch.object(ModelRunner, "_step", autospec=True, side_effect=ModelRunner._step) as step:
        return greedy(trainer, prompts, frozenset({EOS})), step.call_count


@pytest.mark.parametrize("generate", ["shards", "replica"])
@pytest.mark.parametrize("prompts", [[[39], [11]], [[11]]], ids=["2 and 30", "an idle rank"])
def test_ranks_stop_generating_at_different_times(generate, prompts, counting_model, tmp_path):
    pins = ["shards=2", f"generate={generate}"]
    options = job_options("rloo", counting_model, tmp_path, max_response_tokens=200, pin=pins)
    results = on_ranks(2, decode_steps, options, prompts)
    for completions, _ in results:
        assert completions == [[*range(word + 1, 41), EOS] for (word,) in prompts]
    assert max(steps for _, steps in results) == 30


def with_a_slow_rank(ranks, options):
    sampler = trainer_on(ranks, "rloo", options).sampler
    sampler.takes_work, rng = True, np.random.default_rng(0)
    prompts, params = [Example([5 + n, 9]) for n in range(5)], SamplingParams(stop_ids={3, 4, 5})
    with last_rank_held_back(sampler, ranks):
        batches = [sampler.sample(prompts, 3, params, rng) for _ in range(2)]
    samples = [([list(r.ids) for r in b.responses], b.sampled.finished.tolist()) for b in batches]
    return samples, [batch.trajectories.holders.tolist() for batch in batches]


def test_a_rank_with_room_takes_waiting_rows_and_no_sample_changes(tiny, tmp_path):
    pins = ["shards=1", "decode_rows=2"]
    options = job_options("rloo", tiny(), tmp_path, max_response_tokens=5, pin=pins)
    ((expected, _),) = on_ranks(1, with_a_slow_rank, options)
    assert expected[0] != expected[1] and len(set(expected[0][1])) == 2
    for samples, holders in on_ranks(2, with_a_slow_rank, options):
        assert samples == expected
        assert holders == [[0] * 8 + [1] * 2 + [0] * 5] * 2


def test_sharded_decoding_states_its_cost_first_and_shows_progress(tiny, tmp_path):
    told = tmp_path / "told"

    class Recording(Observer):
        def planned(self, plan):
            self.doing(" ".join(plan.notes))

        def doing(self, activity, share=None):
            with told.open("a") as file:
                print(activity, share, sep="|", file=file)

    options = job_options("rloo", tiny(), tmp_path, steps=1, pin=["shards=2", "generate=shards"])
    run_on(2, "rloo", options, observer=Recording)
    events = [line.split("|") for line in told.read_text().splitlines()]
    activities = [activity for activity, _ in events]
    (note,) = (i for i, text in enumerate(activities) if "times as long" in text)
    assert note < activities.index("Loading the weights")
    shares = [float(share) for activity, share in events if activity == "Generating"]
    assert len(shares) >= 10
    assert shares == sorted(shares)
    assert shares[-1] == 1


@pytest.mark.parametrize("hardware", [None, "2xH100-80GB", "8xA100-40GB"])
def test_with_room_to_spare_the_plan_does_not_decode_from_shards(hardware, tiny):
    ranks = {} if hardware else {"ranks": 2}
    plan = snugfit.plan("rloo", model=tiny(), hardware=hardware, **ranks)
    assert plan.fits
    assert plan.choices.generate == "replica"


def as_rank_0_of_4(_, options):
    torch.distributed.destroy_process_group()
    with phantom_ranks(torch.device("cpu"), 4, 4) as ranks:
        trainer = trainer_on(ranks, "ppo", options)
        before = masters(trainer)
        figures, _ = trainer.step(1)
        phases = []
        for phase, run in worst_case_phases(trainer.spec, trainer.plan, ranks):
            run()
            phases.append(phase)
        head = trainer.models["policy"].trunk.backbone.language_head.weight
        return figures, relative_error(masters(trainer), before), len(head.to_local()), phases


@pytest.mark.parametrize(("generate", "lora_rank"), [("shards", 4), ("replica", 0)])
def test_one_process_plays_rank_0_of_four(generate, lora_rank, tiny, tmp_path):
    pins = ["shards=4", f"generate={generate}"]
    options = job_options(
        "ppo", tiny(), tmp_path, lora_rank=lora_rank, samples_per_prompt=4, pin=pins
    )
    with Group(1) as alone:
        ((figures, moved, rows, phases),) = alone.run(as_rank_0_of_4, options)
    assert figures["grad_norm"] > 0
    assert moved > 0
    assert rows == 13  # of 50
    assert {"load", "generate", "update", "save"} <= set(phases)

"""Figures on held-out rows, during and after training."""

import weakref
from statistics import mean

import pytest
import torch
from pytest import approx
from torch.utils._python_dispatch import TorchDispatchMode

from snugfit.config.methods import METHOD_OPTIONS

from support.jobs import OFFLINE, ONLINE, build_trainer, train
from support.rewards import low_words
from support.stock import standalone_scores
from support.tiny import random_rows, stock_logprobs, stock_model, words, write_rows


def held_out(folder, method, count=7, **spans):
    rows = random_rows(count, seed=1, **spans)[METHOD_OPTIONS[method].rows]
    return rows, write_rows(folder / f"held-out-{count}.jsonl", rows)


def ids_of(text):
    return [int(word[1:]) for word in text.split()]


@pytest.mark.parametrize("method", OFFLINE + ONLINE)
def test_evaluation_is_reported_when_asked_and_changes_no_training(tiny, tmp_path, method):
    options = {"steps": 3, "batch_size": 2, "max_response_tokens": 10, "save_every": 0}
    model, (_, file) = tiny(num_hidden_layers=1), held_out(tmp_path, method, 3)
    metrics = train(method, model, tmp_path, eval_data=file, eval_every=2, **options).metrics
    figure = "eval_reward" if method in ONLINE else "eval_loss"
    assert [figure in line for line in metrics] == [False, True, True]
    assert metrics[1][figure] >= 0

    plain = build_trainer(method, model, tmp_path, **options)
    for line in metrics:
        figures, _ = plain.step(line["step"])
        for name in ("loss", "grad_norm", "tokens"):
            assert figures[name] == line[name]


def test_sft_is_evaluated_by_the_mean_over_all_tokens(tiny, tmp_path):
    rows, file = held_out(tmp_path, "sft")
    result = train("sft", tiny(), tmp_path, eval_data=file)
    model = stock_model(result.model)
    logprobs = [
        stock_logprobs(model, ids_of(r["prompt"]), [*ids_of(r["completion"]), 1]) for r in rows
    ]
    assert result.metrics[-1]["eval_loss"] == approx(-torch.cat(logprobs).mean().item(), rel=1e-5)


def test_a_reward_model_is_evaluated_by_its_accuracy_over_all_pairs(tiny, tmp_path):
    rows, file = held_out(tmp_path, "reward", 13)
    result = train("reward", tiny(), tmp_path, eval_data=file)
    chosen, rejected = (
        torch.tensor(standalone_scores(result.model, [row["prompt"] + row[side] for row in rows]))
        for side in ("chosen", "rejected")
    )
    assert result.metrics[-1]["eval_accuracy"] == approx((chosen > rejected).float().mean().item())
    assert result.metrics[-1]["eval_margin"] == approx((chosen - rejected).mean().item(), abs=1e-5)


def test_an_online_method_is_evaluated_on_the_same_draws_each_time(tiny, tmp_path):
    given = []

    def reward(completion_ids):
        given.extend(low_words(completion_ids))
        return low_words(completion_ids)

    _, file = held_out(tmp_path, "rloo")
    trainer = build_trainer("rloo", tiny(), tmp_path, eval_data=file, reward=reward)
    figures = trainer.evaluate()
    assert len(given) == 7 * 4 and figures["eval_reward"] == approx(mean(given))
    assert trainer.evaluate() == figures


class LiveBytes(TorchDispatchMode):
    """The most bytes that tensors made within it held at one time."""

    def __init__(self):
        super().__init__()
        self.peak, self._total, self._known = 0, 0, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            if id(storage) not in self._known:
                self._known.add(id(storage))
                self._total += storage.nbytes()
                self.peak = max(self.peak, self._total)
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        return result

    def _free(self, key, size):
        self._known.discard(key)
        self._total -= size


@pytest.mark.parametrize(("method", "many"), [("sft", 2000), ("reward", 200), ("ppo", 200)])
def test_evaluation_memory_does_not_depend_on_the_row_count(tiny, tmp_path, method, many):
    peaks = []
    for count in (10, many):
        rows, file = held_out(tmp_path, method, count, prompt=(2, 2), response=(1, 1))
        rows[3]["prompt"] = words([7] * 200)  # training prompts have at most 8 tokens
        write_rows(tmp_path / file, rows)
        options = {"batch_size": 10, "max_prompt_tokens": 200, "eval_data": file}
        if method == "ppo":
            options["max_response_tokens"] = 2
        trainer = build_trainer(method, tiny(num_hidden_layers=1), tmp_path, **options)
        assert len(trainer.data.held_out) == count
        with LiveBytes() as live:
            trainer.evaluate()
        planned = trainer.plan.phases["evaluate"]
        assert (
            200 * 48 * 4
            < live.peak
            <= sum(v for k, v in planned.items() if k not in ("runtime", "batch"))
        )
        peaks.append(live.peak)
    assert peaks[1] == approx(peaks[0], rel=0.01)

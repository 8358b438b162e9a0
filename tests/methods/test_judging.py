"""The figures by which an online run is judged, against stock models and the logged samples."""

from statistics import stdev

import pytest
import torch
from pytest import approx

from support.groups import on_ranks
from support.jobs import job_options
from support.runs import trainer_on
from support.tiny import stock_model

STOPS = ["w20", "w21", "w22"]


@torch.no_grad()
def stock_logits(model, sample):
    """Those from which each token of the completion was drawn."""
    ids = torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])
    return model(ids).logits[0, len(sample["prompt_ids"]) - 1 : -1]


def stock_entropy(model, samples, temperature=1.0):
    logits = torch.cat([stock_logits(model, sample) for sample in samples]) / temperature
    return float(torch.distributions.Categorical(logits=logits).entropy().mean())


def first_step(ranks, options):
    return trainer_on(ranks, "grpo", options).step(1)


@pytest.mark.parametrize(("size", "pins"), [(1, []), (2, ["shards=2", "generate=shards"])])
def test_a_step_has_the_entropy_and_spread_of_all_its_samples(tiny, tmp_path, size, pins):
    changes = {"temperature": 0.7, "log_samples": -1, "stop_token": STOPS, "pin": pins}
    (line, samples), *_ = on_ranks(
        size, first_step, job_options("grpo", tiny(), tmp_path, **changes)
    )
    assert line["entropy"] == approx(stock_entropy(stock_model(tiny()), samples, 0.7), rel=1e-5)
    assert line["reward_std"] == approx(stdev(sample["reward"] for sample in samples), rel=1e-5)

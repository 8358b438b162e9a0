"""Later turns of a request, held to stock transformers on the whole sequence."""

import numpy as np
import pytest
import torch

from snugfit.rollout.sampling import SamplingParams
from snugfit.rollout.scheduler import Prefix, Request

from support.jobs import build_trainer
from support.mixers import MIXERS
from support.moe import tiny_moe
from support.qwen3_5 import TEXT_MODELS
from support.tiny import stock_logprobs, stock_model, write_model

FAMILIES = {name: {"family": name} for name in ("llama", "gemma2")}
FAMILIES |= {name: MIXERS[name] for name in ("gemma-4 with borrowed keys", "deepseek-v3")}
FAMILIES["qwen3.5"] = TEXT_MODELS["dense"]
LIMIT = 72


def play(sampler):
    """Six requests, each with turns of up to 9 tokens between given ones. Replies come late."""
    rng, requests = np.random.default_rng(0), []
    for prompt in ([*range(3, 22)], [9]):
        prefix = Prefix(prompt[:-1])
        requests += [Request(prefix, prompt[-1], rng.random(LIMIT), turn_tokens=9) for _ in "abc"]
    with sampler.engine(SamplingParams(stop_ids=frozenset(range(5))), resumes=True) as engine:
        engine.add(requests)
        waiting = []
        while (ended := engine.step()) is not None or waiting:
            due, waiting = waiting, ended or []
            for request in due:
                given = [*range(10, 11 + 7 * request.tokens[-1] % 20)]
                if len(request.tokens) + len(given) < LIMIT:
                    engine.resume(request, given)
                else:
                    engine.release(request)
    return requests


def assert_as_stock(requests, model):
    for request in requests:
        prompt = [*request.prefix.tokens, request.last_prompt_token]
        ours = torch.tensor(request.logprobs)
        theirs = stock_logprobs(model, prompt, list(request.tokens)).detach()
        assert request.turn_start > LIMIT // 3
        torch.testing.assert_close(ours, theirs * (ours != 0), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_turn_has_stocks_logprobs_with_room_or_without(family, tmp_path):
    model = write_model(tmp_path / "model", **FAMILIES[family])
    options = {"max_prompt_tokens": 19, "max_response_tokens": LIMIT}
    roomy, cramped = (
        play(build_trainer("grpo", model, tmp_path, pin=pins, **options).sampler)
        for pins in ([], ["cache_tokens=208", "decode_rows=3"])
    )
    assert_as_stock(roomy + cramped, stock_model(model))
    assert [request.tokens for request in roomy] == [request.tokens for request in cramped]


def test_turns_on_the_general_path_have_stocks_logprobs(tiny, tmp_path):
    options = {"max_prompt_tokens": 19, "max_response_tokens": LIMIT, "pin": ["decode_rows=4"]}
    requests = play(build_trainer("grpo", tiny("bloom"), tmp_path, **options).sampler)
    assert_as_stock(requests, stock_model(tiny("bloom")))


@pytest.mark.parametrize("pins", [[], ["cache_tokens=208", "decode_rows=3"]], ids=str)
def test_the_experts_of_every_turn_are_recorded(pins, tiny, tmp_path):
    folder, options = tiny_moe(tiny), {"max_prompt_tokens": 19, "max_response_tokens": LIMIT}
    model = stock_model(folder)
    for request in play(build_trainer("grpo", folder, tmp_path, pin=pins, **options).sampler):
        ids = torch.tensor([[*request.prefix.tokens, *request.past_inputs]])
        logits = model(ids, output_router_logits=True).router_logits
        expected = torch.cat([layer.topk(2).indices for layer in logits], 1)
        assert np.frombuffer(request.all_experts, np.int16).tolist() == expected.flatten().tolist()

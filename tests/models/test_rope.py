"""Rotary embeddings that depend on a sequence's length, held to stock transformers."""

import numpy as np
import pytest
import torch

from snugfit.chat.examples import Example, Response
from snugfit.engine.batch import Batch
from snugfit.errors import InputError
from snugfit.rollout.sampling import SamplingParams

from support.groups import on_ranks
from support.jobs import PLAIN_STEP, build_trainer, relative_error, step_gradients
from support.stock import gradients_of
from support.tiny import stock_logprobs, stock_model, write_model

SHORT = 12
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0 + n / 10 for n in range(8)],
    "long_factor": [3.0 + n for n in range(8)],
    "original_max_position_embeddings": SHORT,
}
IDS = np.random.default_rng(0).integers(3, 50, 64).tolist()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def written(family, rope, **changes):
        rope = rope | {"rope_theta": 100.0}
        return write_model(tmp_path_factory.mktemp(family), family, rope_parameters=rope, **changes)

    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    return {
        "longrope": written("llama", LONGROPE, max_position_embeddings=64),
        "phi3": written("phi3", LONGROPE, hidden_size=64, original_max_position_embeddings=SHORT),
        "dynamic": written(
            "llama", {"rope_type": "dynamic", "factor": 4.0}, max_position_embeddings=28
        ),
        "yarn": written("qwen2", yarn, max_position_embeddings=16),
    }


def drawn_logprobs(model, prompt, response):
    """As generation finds them: each from a forward pass over the tokens before it."""
    ids = [*prompt, *response]
    places = range(len(prompt), len(ids))
    return torch.stack(
        [model(torch.tensor([ids[:n]])).logits[0, -1].log_softmax(-1)[ids[n]] for n in places]
    )


@pytest.mark.parametrize("kind", ["longrope", "phi3", "dynamic", "yarn"])
def test_a_row_scores_as_it_does_alone_in_stock_whatever_its_neighbours(kind, models, tmp_path):
    lengths = (3, SHORT - 4, SHORT - 3, 24)
    examples = [
        Example(IDS[:4], tuple(Response(IDS[n : 2 * n]) for n in lengths)),
        Example(IDS[:16], (Response(IDS[20:22]),)),
        Example(IDS[5:7], (Response(IDS[30:35]),)),
    ]
    batch, model = Batch(examples), stock_model(models[kind])
    ours = build_trainer("sft", models[kind], tmp_path).method.policy.logprobs(batch)
    for row, owner, response in zip(ours, batch.owners, batch.responses, strict=True):
        expected = stock_logprobs(model, examples[owner].prompt, response.ids)
        torch.testing.assert_close(row[: len(expected)], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["longrope", "phi3", "dynamic"])
def test_sampler_and_trainer_both_follow_stock_generation(kind, models, tmp_path):
    trainer = build_trainer("grpo", models[kind], tmp_path, pin=["decode_rows=5"])
    prompts = [Example(IDS[:size]) for size in (1, 2, 7, SHORT, SHORT + 1, 16)]
    params = SamplingParams(stop_ids=frozenset(range(5)))
    batch = trainer.sampler.sample(prompts, 2, params, np.random.default_rng(0))
    scored, model = trainer.method.policy.logprobs(batch), stock_model(models[kind])
    torch.testing.assert_close(scored, batch.sampler_logprobs, atol=1e-5, rtol=0)
    for row, owner, response in zip(scored, batch.owners, batch.responses, strict=True):
        expected = drawn_logprobs(model, prompts[owner].prompt, response.ids)
        torch.testing.assert_close(row[: len(expected)], expected, atol=1e-5, rtol=0)


def test_a_pair_on_both_sides_of_the_short_length_has_the_stock_gradient(models, tmp_path):
    trainer = build_trainer("dpo", models["longrope"], tmp_path, **PLAIN_STEP)
    model, examples = stock_model(models["longrope"]), trainer.data.training.of_step(1)
    assert any(len({len(e.prompt) + len(r.ids) > SHORT for r in e.responses}) > 1 for e in examples)
    sums = [stock_logprobs(model, e.prompt, r.ids).sum() for e in examples for r in e.responses]
    margins = torch.stack(sums[::2]) - torch.stack(sums[1::2])
    beta = trainer.config.algorithm.beta
    loss = -torch.nn.functional.logsigmoid(beta * (margins - margins.detach())).mean()
    assert relative_error(step_gradients(trainer)[1], gradients_of(loss, model)) < 1e-4


def online_step(ranks, model, folder, pins):
    return step_gradients(build_trainer("grpo", model, folder, ranks, **PLAIN_STEP, pin=pins))


def test_an_online_step_with_longrope_is_the_same_however_it_is_split(models, tmp_path):
    (whole,) = on_ranks(1, online_step, models["longrope"], tmp_path, [])
    pins = ["pack_tokens=30", "shards=2", "generate=shards"]
    split = on_ranks(2, online_step, models["longrope"], tmp_path, pins)[0]
    assert max(whole[0]["logprob_gap"], split[0]["logprob_gap"]) < 1e-5
    assert relative_error(split[1], whole[1]) < 1e-4


@pytest.mark.parametrize(("kind", "positions"), [("yarn", 64), ("dynamic", 28)])
def test_rows_may_be_as_long_as_the_frequencies_hold(kind, positions, models, tmp_path):
    build_trainer("sft", models[kind], tmp_path, max_response_tokens=positions - 16)
    with pytest.raises(InputError, match=f"{positions} positions"):
        build_trainer("sft", models[kind], tmp_path, max_response_tokens=positions - 15)

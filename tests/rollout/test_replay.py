"""An update takes the experts that the sampler chose, whatever its own routers would."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from snugfit.chat.examples import Example
from snugfit.engine.batch import Batch
from snugfit.rollout.sampling import SamplingParams

from support.groups import on_ranks
from support.jobs import PLAIN_STEP, job_options, masters, relative_error
from support.moe import tiny_moe
from support.runs import trainer_on
from support.stock import gradients_of
from support.tiny import stock_logprobs, stock_model

PROMPTS = [Example([5, 9, 4, 17, 8, 30]), Example([11]), Example([7, 7, 20])]


def noise_for(name, weight):
    generator = torch.Generator().manual_seed(len(name))
    return torch.randn(weight.shape, generator=generator) * 0.2 * name.endswith("mlp.gate.weight")


def sample_perturb_and_update(ranks, options):
    trainer = trainer_on(ranks, "grpo", options)
    policy, params = trainer.method.policy, SamplingParams(stop_ids=frozenset(range(8)))
    parts = [
        trainer.sampler.sample(some, 2, params, np.random.default_rng(0))
        for some in (PROMPTS[:1], PROMPTS[1:])
    ]
    batch = Batch.joined(parts).select(np.array([5, 0, 1, 2]))
    for name, weight in policy.own_parameters().items():
        if name.endswith("mlp.gate.weight"):
            master = policy.optimizer.state.read("master", name)
            policy.optimizer.state.write("master", name, master + noise_for(name, weight))
    before = masters(trainer)
    policy.backward(batch, lambda logprobs: {"loss": logprobs.sum()})
    policy.step()
    gradients = {name: before[name] - after for name, after in masters(trainer).items()}
    return [(e.prompt, r.ids) for e in batch.examples for r in e.responses], gradients


def with_choices_of(chooser, model, prompt, response):
    """Stock log-probabilities of `model`, each of whose top-k calls picks what `chooser`'s did."""
    top_k, choices = torch.topk, []

    def recording(*args, **kwargs):
        choices.append(top_k(*args, **kwargs))
        return choices[-1]

    def replaying(scores, *_, **__):
        indices = choices.pop(0).indices
        return scores.gather(-1, indices), indices

    with patch("torch.topk", recording):
        stock_logprobs(chooser, prompt, response)
    with patch("torch.topk", replaying):
        return stock_logprobs(model, prompt, response)


@pytest.mark.parametrize(
    ("family", "size", "pins"),
    [
        ("qwen3_moe", 1, []),
        ("glm4_moe", 1, ["recompute_blocks=2", "mlp_chunks=2", "pack_tokens=20", "decode_rows=3"]),
        ("mixtral", 2, ["shards=2", "generate=shards"]),
        ("minimax", 1, []),
        ("qwen3_moe", 3, ["shards=1"]),
    ],
    ids=str,
)
def test_an_update_with_a_perturbed_router_uses_the_samplers_experts(
    family, size, pins, tiny, tmp_path
):
    folder = tiny_moe(tiny, family)
    options = job_options("grpo", folder, tmp_path, pin=pins, max_response_tokens=6, **PLAIN_STEP)
    (samples, gradients), *_ = on_ranks(size, sample_perturb_and_update, options)

    sampler, perturbed = stock_model(folder), stock_model(folder)
    for name, weight in perturbed.named_parameters():
        weight.data += noise_for(name, weight)
    replayed = sum(with_choices_of(sampler, perturbed, *sample).sum() for sample in samples)
    chosen_anew = sum(stock_logprobs(perturbed, *sample).sum() for sample in samples)
    assert relative_error(gradients, gradients_of(replayed, perturbed)) < 1e-4
    assert relative_error(gradients, gradients_of(chosen_anew, perturbed)) > 0.1

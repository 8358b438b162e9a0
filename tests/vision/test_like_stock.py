"""Rows with none, one and two images of different sizes, held to the whole stock model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid

from snugfit.chat.examples import Example, Response
from snugfit.engine.batch import Batch
from snugfit.rollout.sampling import SamplingParams
from snugfit.rollout.scheduler import Prefix, Request

from support.groups import on_ranks
from support.jobs import PLAIN_STEP, masters, relative_error
from support.runs import trainer_on
from support.tiny import EOS, VOCABULARY
from support.vision import GENERAL, PACKED, PROMPTS, RESPONSES, Stock, image_options

RATE, PLACEHOLDER = 0.05, VOCABULARY - 1
_SLOW = [(family, 2) for family in (*PACKED, "llava")]
_SLOW += [(family, 1) for family in ("qwen3_5", "gemma4", "qwen2_5_vl")]
CASES = [("qwen3_vl", 1), ("gemma3", 1), *(pytest.param(*c, marks=pytest.mark.slow) for c in _SLOW)]


def pins(family, size):
    """On two ranks, one has a pack without images while the other has some."""
    return [f"shards={size}"] + ["pack_tokens=16"] * (size > 1 and family in PACKED)


def two_steps(ranks, method, options):
    """Their losses, and how far each weight moved, by its name in the whole model."""
    trainer = trainer_on(ranks, method, options)
    before, outer = masters(trainer), trainer.spec.sources["policy"].model.nesting.outer
    losses = [trainer.step(step)[0]["loss"] for step in (1, 2)]
    after = masters(trainer)
    return losses, {outer(k.removeprefix("policy/")): after[k] - before[k] for k in before}


def stock_steps(stock, method, trains_tower):
    weights = {
        name: weight
        for name, weight in stock.model.named_parameters()
        if trains_tower or "language_model." in name or "lm_head" in name
    }
    before = {name: weight.detach().clone() for name, weight in weights.items()}

    def logprobs(side):
        pairs = zip(PROMPTS, RESPONSES, strict=True)
        return [stock.logprobs(*prompt, [*pair[side], EOS]) for prompt, pair in pairs]

    losses, reference = [], None
    for _ in range(2):
        if method == "sft":
            loss = -torch.cat(logprobs(0)).mean()
        else:
            chosen, rejected = (torch.stack([x.sum() for x in logprobs(side)]) for side in (0, 1))
            reference = (chosen - rejected).detach() if reference is None else reference
            loss = -logsigmoid(0.1 * (chosen - rejected - reference)).mean()
        loss.backward()
        torch.optim.SGD(weights.values(), RATE).step()
        stock.model.zero_grad()
        losses.append(loss.item())
    return losses, {name: weights[name].detach() - before[name] for name in before}


@pytest.mark.parametrize("method", ["sft", "dpo"])
@pytest.mark.parametrize(("family", "size"), CASES)
def test_losses_and_gradients_are_the_stock_models(family, size, method, seeing, tmp_path):
    trains_tower = (method == "sft") == (size == 1)
    changes = PLAIN_STEP | {"lr": RATE, "pin": pins(family, size), "train_vision": trains_tower}
    changes |= {"beta": 0.1} if method == "dpo" else {}
    options = image_options(method, seeing(family), tmp_path, **changes)
    losses, moved = on_ranks(size, two_steps, method, options)[0]
    expected_losses, expected = stock_steps(Stock(seeing(family)), method, trains_tower)
    assert losses == pytest.approx(expected_losses, rel=1e-4)
    assert relative_error(moved, expected) < 1e-3
    if trains_tower:
        tower = [name for name in expected if "language_model." not in name and "lm_" not in name]
        assert relative_error(*({k: d[k] for k in tower} for d in (moved, expected))) < 1e-3


def sampled(ranks, options):
    """For each of the prompts in their order: two completions with their log-probabilities."""
    trainer = trainer_on(ranks, "grpo", options)
    params = SamplingParams(stop_ids=frozenset([PLACEHOLDER]))  # which the stock model refuses
    examples = trainer.data.training.examples[:]
    batch = trainer.sampler.sample(examples, 2, params, np.random.default_rng(0))
    scored = trainer.models["policy"].logprobs(batch)
    is_general = bool(trainer.plan.general)
    return [list(r.ids) for r in batch.responses], batch.sampler_logprobs, scored, is_general


@pytest.mark.parametrize(("family", "size"), CASES)
def test_sampled_logprobs_are_the_stock_models(family, size, seeing, tmp_path):
    views = [f"generate={'shards' if family in ('qwen3_vl', 'gemma4') else 'replica'}"] * (size > 1)
    options = image_options("grpo", seeing(family), tmp_path, pin=[f"shards={size}", *views])
    responses, logprobs, scored, is_general = on_ranks(size, sampled, options)[0]
    assert is_general == (family in GENERAL)
    torch.testing.assert_close(scored, logprobs, atol=1e-4, rtol=0)
    stock = Stock(seeing(family))
    for row, ids in enumerate(responses):
        # Gemma-4 reads the placeholders of video as padding too.
        ids = ids[: next((n for n, token in enumerate(ids) if token >= PLACEHOLDER - 1), len(ids))]
        with torch.no_grad():
            expected = stock.logprobs(*PROMPTS[row // 2], ids) if ids else torch.zeros(0)
        torch.testing.assert_close(logprobs[row, : len(ids)], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_vl", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_later_turns_and_preempted_requests_see_their_images(family, seeing, tmp_path):
    """The given tokens hold a placeholder, which is then a token like any other."""
    limits = {"max_prompt_tokens": 56, "max_response_tokens": 60, "pin": ["cache_tokens=160"]}
    options = image_options("grpo", seeing(family), tmp_path, **limits)
    trainer = on_ranks(1, trainer_on, "grpo", options)[0]
    examples, rng = trainer.data.training.examples[1:], np.random.default_rng(0)
    requests = [
        Request(Prefix(one.prefix, one.images), one.prompt[-1], rng.random(60), turn_tokens=16)
        for one in examples
    ]
    with trainer.sampler.engine(SamplingParams(), resumes=True) as engine:
        engine.add(requests)
        while (ended := engine.step()) is not None:
            for request in ended:
                if len(request.tokens) < 50:
                    engine.resume(request, [7, PLACEHOLDER, 8])
                else:
                    engine.release(request)
    assert engine.preemptions
    pairs = zip(examples, requests, strict=True)
    batch = Batch([replace(one, responses=(Response(list(r.tokens)),)) for one, r in pairs])
    found = torch.tensor([list(request.logprobs) for request in requests])
    expected = trainer.models["policy"].logprobs(batch) * (found != 0)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_vl", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_images_in_a_response_and_in_its_forks_are_read_as_in_a_prompt(family, seeing, tmp_path):
    trainer = on_ranks(1, trainer_on, "sft", image_options("sft", seeing(family), tmp_path))[0]
    policy, example = trainer.models["policy"], trainer.data.training.examples[2]
    prompt, reply = list(example.prompt), list(example.responses[0].ids)
    cut = prompt.index(13)  # between its images
    rest, trained = prompt[cut:] + reply, [False] * len(prompt[cut:]) + [True] * len(reply)
    forked = Response(rest * 2, trained * 2, forks=((len(rest), 0),))
    found = policy.logprobs(Batch([Example(prompt[:cut], (forked,), images=example.images)]))[0]
    expected = policy.logprobs(Batch([example]))[0]
    torch.testing.assert_close(found[trained * 2], expected.repeat(2), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_an_episodes_turns_see_its_own_image(seeing, tmp_path):
    """The two prompts differ only in their pixels."""
    rows = [{"prompt": messages, "images": images} for messages, images in PROMPTS[1::2]]
    changes = {"data": rows, "batch_size": 2, "reply": lambda **_: "w9", "max_turns": 2}
    changes |= {"max_turn_tokens": 4, "max_response_tokens": 24, "samples_per_prompt": 2}
    options = image_options("grpo", seeing("qwen3_5"), tmp_path, **changes)
    figures, _ = trainer_on(None, "grpo", options).step(1)
    assert figures["turns"] == 2 and figures["logprob_gap"] < 1e-5

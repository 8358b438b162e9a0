"""`--rollout-precision fp8`, against a stock model whose weights and cache are rounded by hand."""

import sys

import numpy as np
import pytest
import torch

from snugfit.chat.examples import Example
from snugfit.rollout.sampling import SamplingParams

from support.fp8 import block_linears, by_hand
from support.jobs import build_trainer, masters
from support.mixers import MIXERS, write_family
from support.tiny import stock_model, write_model

PROMPTS = [Example(list(range(3, 19))), Example([9]), Example([7, 30, 4])]
FP8 = {"rollout_precision": "fp8", "beta": 0}


def round_keys_and_values(model, monkeypatch):
    family = sys.modules[type(model).__module__]
    stock = family.eager_attention_forward

    def attend(module, query, key, value, *rest, **more):
        return stock(module, query, by_hand(key), by_hand(value), *rest, **more)

    monkeypatch.setattr(family, "eager_attention_forward", attend)


@torch.no_grad()
@pytest.mark.parametrize(
    "settings",
    [
        {"family": "qwen3"},
        pytest.param(MIXERS["gemma-4 with borrowed keys"], marks=pytest.mark.slow),
    ],
    ids=["plain", "windows and borrowed keys"],
)
def test_the_sampler_is_the_trained_model_with_rounded_weights_and_cache(
    settings, tmp_path, monkeypatch
):
    """After an update, and in a cache so small that completions are filled in again."""
    folder = write_model(tmp_path / "model", **settings)
    pins = ["cache_tokens=128", "decode_rows=5"]
    with torch.enable_grad():
        options = FP8 | {"max_response_tokens": 40, "lr": 0.01, "pin": pins}
        trainer = build_trainer("grpo", folder, tmp_path, **options)
        trainer.step(1)
    model = stock_model(folder)
    round_keys_and_values(model, monkeypatch)
    for name, weight in masters(trainer).items():
        model.get_parameter(name.removeprefix("policy/")).copy_(weight)
    for layer in block_linears(model):
        layer.weight.copy_(by_hand(layer.weight.bfloat16()))

    batch, gaps = trainer.sampler.sample(PROMPTS, 2, SamplingParams(), np.random.default_rng(0)), []
    for row, response in enumerate(batch.responses):
        prompt = PROMPTS[row // 2].prompt
        ids = torch.tensor([[*prompt, *response.ids]])
        logits = model(ids).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]
        gaps.append((batch.sampler_logprobs[row, : len(expected)] - expected).abs())
    assert torch.cat(gaps).median() < 1e-5 and torch.cat(gaps).max() < 0.05  # a code may tip over


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("glm-4.7-flash", {"lora_rank": 4}),
        ("gpt-oss", {"lora_rank": 4, "quantize": "nf4"}),
    ],
)
def test_latent_and_windowed_caches_hold_codes_and_the_gap_is_reported(family, options, tmp_path):
    folder = write_family(tmp_path / "model", family)
    trainer = build_trainer("grpo", folder, tmp_path, **FP8, **options, pin="keep_cache=true")
    assert 1e-3 < trainer.step(1)[0]["logprob_gap"] < 0.15
    cache = trainer.sampler.runner._cache
    assert {block.states.dtype for block in cache.blocks} == {torch.uint8}
    held = sum(tensor.nbytes for tensor in set(cache.tensors))
    assert held <= trainer.plan.phases["generate"]["cache"] <= 1.2 * held


def test_the_copy_is_what_the_plan_counts_and_is_gone_after_a_rollout(tiny, tmp_path):
    trainer = build_trainer("grpo", tiny(), tmp_path, **FP8, lora_rank=4)
    copy = trainer.sampler.view.backbone

    def held():
        return sum(part.nbytes for _, layer in copy.linears() for part in layer.stored())

    with trainer.sampler.runner.opened():
        assert held() == trainer.plan.phases["generate"]["fp8 copy"]
    assert held() == 0

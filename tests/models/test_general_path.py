"""The general path against stock transformers and PEFT, and the choice between the two paths."""

import functools
import weakref

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig
from transformers.models.bloom.modeling_bloom import BloomForCausalLM
from transformers.models.llama.modeling_llama import LlamaAttention

import snugfit
from snugfit.chat.examples import Example, Response
from snugfit.engine.batch import Batch
from snugfit.errors import InputError
from snugfit.models.families import choose_path
from snugfit.rollout.sampling import SamplingParams

from support.general import GENERAL, settings
from support.jobs import (
    OFFLINE,
    ONLINE,
    PLAIN_STEP,
    build_trainer,
    job_options,
    relative_error,
    step_gradients,
    train,
)
from support.tiny import stock_logprobs, stock_model, tiny_config, write_model

PROMPTS = [Example([5, 9, 4, 17, 8, 8, 30]), Example([11])]


@pytest.fixture(scope="module")
def general(tmp_path_factory):
    @functools.cache
    def folder(family, **changes):
        changes = settings(GENERAL, family) | changes
        return write_model(tmp_path_factory.mktemp(family), family, **changes)

    return folder


def assert_samples_as_stock(trainer, stock):
    params = SamplingParams(0.8, stop_ids=frozenset(range(3, 9)))
    batch = trainer.sampler.sample(PROMPTS, 3, params, np.random.default_rng(0))
    assert len(set(batch.lengths[:3].tolist())) > 1  # so rows leave a cache that others keep
    scores = iter(batch.sampler_logprobs)
    for example in batch.examples:
        for response in example.responses:
            expected = stock_logprobs(stock, example.prompt, response.ids, 0.8)
            torch.testing.assert_close(next(scores)[: len(expected)], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", GENERAL)
def test_an_adapter_samples_and_exports_as_peft_computes_it(family, general, tmp_path):
    result = train("dpo", general(family), tmp_path, lora_rank=2, lr=0.05)
    adapted = AutoPeftModelForCausalLM.from_pretrained(result.model).eval()
    before, after = (
        stock_logprobs(m, [5, 9], [4, 7]) for m in (stock_model(general(family)), adapted)
    )
    assert (before - after).abs().max() > 0.01
    trainer = build_trainer("grpo", str(result.model), tmp_path / "next")
    assert trainer.spec.job.policy.shape.caches == "together"
    assert_samples_as_stock(trainer, adapted)


@pytest.mark.parametrize("method", [*OFFLINE, *ONLINE])
def test_every_method_takes_the_step_that_packed_rows_take(method, tiny, tmp_path, monkeypatch):
    def step():
        trainer = build_trainer(method, tiny("mistral"), tmp_path, **PLAIN_STEP)
        return trainer.spec.job.policy.shape.general, *step_gradients(trainer)

    _, expected, expected_gradients = step()
    monkeypatch.setattr("snugfit.models.families.PACKED_FAMILIES", ())
    reason, figures, gradients = step()
    assert reason
    assert figures["loss"] == pytest.approx(expected["loss"], abs=1e-5)
    assert relative_error(gradients, expected_gradients) < 1e-4


@pytest.mark.parametrize(
    ("options", "pins"),
    [
        ({}, ["recompute_blocks=2", "offload_activations=true", "host_optimizer=policy,critic"]),
        ({}, ["parked=policy,reference,critic", "head_tokens=3", "decode_rows=3"]),
        ({"lora_rank": 2, "quantize": "nf4"}, ["streamed=policy", "recompute_blocks=1"]),
    ],
)
def test_a_lever_changes_no_step(options, pins, general, tmp_path):
    options = options | PLAIN_STEP | {"samples_per_prompt": 2, "batch_size": 2}
    (expected, expected_gradients), (figures, gradients) = (
        step_gradients(build_trainer("ppo", general("lfm2"), tmp_path, **options, pin=each))
        for each in (None, pins)
    )
    assert figures["reward"] == expected["reward"]
    assert figures["logprob_gap"] < 1e-5
    assert relative_error(gradients, expected_gradients) < 1e-4


@pytest.mark.parametrize(
    "pin", ["pack_tokens=64", "mlp_chunks=2", "compile=true", "graphs=true", "cache_tokens=256"]
)
def test_a_lever_that_does_not_apply_is_refused(pin, general, tmp_path):
    options = job_options("grpo", general("bloom"), tmp_path, pin=[pin])
    with pytest.raises(InputError, match="general path"):
        snugfit.plan("grpo", hardware="1xH100-80GB", **options)


@pytest.mark.parametrize(("family", "caches"), [("rwkv", "apart"), ("recurrent_gemma", None)])
def test_a_stock_cache_is_used_only_as_far_as_it_is_right(family, caches, tiny, tmp_path):
    """RWKV's takes one row. RecurrentGemma keeps its state in its modules, for all callers."""
    model = tiny(family, head_dim=12, num_hidden_layers=3)
    trainer = build_trainer("grpo", model, tmp_path)
    assert trainer.spec.job.policy.shape.caches == caches
    assert_samples_as_stock(trainer, stock_model(model))


def test_the_plan_names_the_path_and_its_cost(general, tiny, tmp_path):
    options = job_options("grpo", general("mamba"), tmp_path, samples_per_prompt=3)
    plan = snugfit.plan("grpo", hardware="1xH100-80GB", **options)
    assert list(plan.as_json()["general"]) == ["policy"]
    assert "general path" in plan.notes[0] and "12 passes of one sequence" in plan.notes[0]
    assert not snugfit.plan("grpo", **options | {"model": tiny()}).general


class LiveBytes(TorchDispatchMode):
    """The most bytes that the tensors made within it held at one time."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def storages(tree):
            return {t.untyped_storage() for t in tree_leaves(tree) if isinstance(t, torch.Tensor)}

        result = op(*args, **kwargs or {})
        for storage in storages(result) - storages((args, kwargs)):
            self.add(storage.nbytes())
            weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


@pytest.mark.parametrize(("family", "recomputed"), [("bloom", 0), ("bloom", 3), ("bert", 0)])
def test_the_plan_holds_a_real_pass_closely(family, recomputed, general, tmp_path):
    options = {"max_prompt_tokens": 10, "max_response_tokens": 290, "lora_rank": 2}
    options |= {"pin": [f"recompute_blocks={recomputed}"]}
    trainer = build_trainer("sft", general(family, num_hidden_layers=3), tmp_path, **options)
    batch = Batch([Example([3] * 10, (Response([4] * 290),))])
    with LiveBytes() as live:
        trainer.method.policy.backward(batch, lambda logprobs: {"loss": logprobs.mean()})
    parts = trainer.plan.phases["update"]
    planned = sum(parts.get(name, 0) for name in ("activations", "head", "gradients"))
    assert live.peak <= planned < 1.2 * live.peak


@pytest.mark.parametrize("argument", [{"position_bias": 0.0}, {"novel": 1}, {"is_causal": False}])
def test_an_unknown_argument_to_attention_leads_here_even_if_it_changes_nothing_yet(
    argument, monkeypatch
):
    forward = functools.partialmethod(LlamaAttention.forward, **argument)
    monkeypatch.setattr(LlamaAttention, "forward", forward)
    assert next(iter(argument)) in choose_path(tiny_config(), "some/model").general


def test_a_sparse_indexer_that_no_short_row_shows_leads_here():
    config = AutoConfig.for_model("deepseek_v32", num_hidden_layers=4)  # with 30 GB in one tensor
    assert "not known" in choose_path(config, "some/model").general


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (tiny_config("gemma3_text", use_bidirectional_attention=True), "not causal"),
        (AutoConfig.for_model("t5"), "not a plain decoder"),
        (AutoConfig.for_model("vit"), "not a causal language model"),
    ],
)
def test_what_neither_path_can_train_is_refused_with_the_reason(config, reason):
    with pytest.raises(InputError, match=f"is a {config.model_type} model.*{reason}"):
        choose_path(config, "some/model")


def test_without_a_shrunken_copy_the_model_itself_must_be_causal(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("snugfit.models.shrinking._MOST_WEIGHTS", 0)
    trainer = build_trainer("grpo", tiny(), tmp_path)
    assert "no shrunken copy" in trainer.plan.general["policy"]
    assert trainer.job.policy.shape.caches is None
    assert trainer.step(1)[0]["logprob_gap"] < 1e-5
    with pytest.raises(InputError, match="not causal"):
        build_trainer("sft", tiny("gemma3_text", use_bidirectional_attention=True), tmp_path)


def test_a_huge_buffer_is_counted_again_as_a_hole_while_the_card_has_room(tmp_path):
    AutoConfig.for_model("bloom", hidden_size=256, n_head=16, n_layer=2).save_pretrained(tmp_path)
    options = {"model": str(tmp_path), "hardware": "1xH100", "batch_size": 1}
    options |= {"max_prompt_tokens": 96, "max_response_tokens": 4000, "lora_rank": 4}
    roomy = snugfit.plan("sft", **options)
    scores = 16 * 4096**2 * 4
    assert scores < roomy.phases["update"]["fragmentation"] < 1.5 * scores
    limit = roomy.peak_bytes - scores // 2
    tight = snugfit.plan("sft", **options, memory_limit=f"{limit}B")
    assert (tight.choices, tight.peak_bytes) == (roomy.choices, limit)


def test_a_transform_of_the_logits_that_the_head_cannot_repeat_is_refused(monkeypatch):
    def forward(self, *args, stock=BloomForCausalLM.forward, **kwargs):
        output = stock(self, *args, **kwargs)
        output.logits = output.logits.clamp(min=-20)
        return output

    monkeypatch.setattr(BloomForCausalLM, "forward", forward)
    with pytest.raises(InputError, match="more to its logits"):
        choose_path(tiny_config("bloom", layer_norm_epsilon=2e-5), "some/model")

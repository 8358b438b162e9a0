"""Adapters that PEFT wrote give what PEFT gives, or are refused by name."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from snugfit.chat.examples import Example, Response
from snugfit.engine.batch import Batch
from snugfit.errors import InputError
from snugfit.export.results import export_run
from snugfit.job.spec import resolve_job
from snugfit.models.identity import BASE_RECORD
from snugfit.rollout.sampling import SamplingParams

from support.groups import on_ranks
from support.jobs import PLAIN_STEP, build_trainer, job_options, step_gradients, train
from support.runs import config_of, exported, only_the_cpu  # noqa: F401
from support.stock import standalone_scores
from support.tiny import edit_json, stock_logprobs, stock_model, words, write_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = [5, 9, 14, 33, 7, 21, 9, 5, 40]
BATCH = Batch([Example(IDS[:1], (Response(IDS[1:]),))])
ENDS = ["embed_tokens", "lm_head"]
KINDS = {
    "rows": ("llama", {"trainable_token_indices": [9, 5]}),
    "rows of both ends": (
        "llama",
        {"trainable_token_indices": dict(zip(ENDS, ([9], [7, 5]), strict=True))},
    ),
    "tied and scaled rows": ("gemma2", {"trainable_token_indices": [33, 5, 9]}),
    "rows that untie": (
        "qwen2",
        {"trainable_token_indices": dict(zip(ENDS, ([9], [7, 5]), strict=True))},
    ),
    "rows of a head with a bias": ("phi", {"trainable_token_indices": {"lm_head": [9, 14]}}),
    "rows and a head": ("llama", {"trainable_token_indices": [9], "modules_to_save": ["lm_head"]}),
    "ends and norms": ("qwen3", {"modules_to_save": [*ENDS, "norm", "q_norm", "input_layernorm"]}),
    "one of two tied ends": ("gemma2", {"modules_to_save": ["embed_tokens"]}),
    "ends kept tied": ("qwen2", {"modules_to_save": ENDS, "ensure_weight_tying": True}),
    "positions": ("gpt2", {"modules_to_save": ["wpe", "ln_f"], "target_modules": ["c_attn"]}),
    "scales": (
        "llama",
        {"use_rslora": True, "rank_pattern": {"v_proj": 3}, "alpha_pattern": {"q_proj": 5}},
    ),
}


def resized(base, vocabulary):
    model = stock_model(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def write_adapter(base, folder, vocabulary=None, **settings):
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | settings)
    model = get_peft_model(resized(base, vocabulary), config)
    with torch.no_grad():
        for weight in model.parameters():
            weight += weight.requires_grad * 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return str(folder)


def logprobs(model):
    return stock_logprobs(model, IDS[:1], IDS[1:])


def in_peft(base, adapter, **options):
    return PeftModel.from_pretrained(stock_model(base), adapter, **options).eval()


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)


def test_modules_that_an_earlier_peft_saved_by_part_of_their_name_are_used(tiny, tmp_path):
    saved = ["norm", "input_layernorm", "post_attention_layernorm"]
    adapter = write_adapter(tiny(), tmp_path / "adapter", modules_to_save=saved)
    expected = logprobs(in_peft(tiny(), adapter))
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"modules_to_save": ["norm"]}))
    policy = build_trainer("sft", adapter, tmp_path).method.policy
    assert_close(policy.logprobs(BATCH)[0], expected)


@pytest.mark.parametrize("kind", KINDS)
def test_it_scores_learns_exports_and_merges_as_in_peft(kind, tiny, tmp_path):
    family, settings = KINDS[kind]
    base = tiny(family)
    adapter = write_adapter(base, tmp_path / "adapter", **settings)
    options = PLAIN_STEP | {"lr": 0.1, "steps": 1, "pin": ["head_tokens=5"]}
    trainer = build_trainer("sft", adapter, tmp_path, **options)
    theirs = in_peft(base, adapter, is_trainable=True)
    assert_close(trainer.method.policy.logprobs(BATCH)[0], logprobs(theirs))
    trained = [weight for weight in theirs.parameters() if weight.requires_grad]
    job = trainer.job
    counted = (w for n, w in theirs.named_parameters() if w.requires_grad and "lora_" not in n)
    assert job.policy.replaced_weights == sum(map(torch.numel, counted))

    rows = trainer.data.training.of_step(1)
    tokens = torch.cat([stock_logprobs(theirs, e.prompt, e.responses[0].ids) for e in rows])
    (-tokens.mean()).backward()
    torch.optim.SGD(trained, 0.1).step()
    run = train("sft", adapter, tmp_path, **options).output
    assert_close(logprobs(in_peft(base, run / "model")), logprobs(theirs))
    export_run(run, tmp_path / "merged", merge=True)
    assert_close(logprobs(stock_model(tmp_path / "merged")), logprobs(theirs))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("phi", {"modules_to_save": ENDS}),
        ("qwen2", {"trainable_token_indices": [51]}),
        ("llama", {"trainable_token_indices": [50, 51], "modules_to_save": ["lm_head"]}),
    ],
)
def test_tokens_that_were_added_to_its_base_come_with_it(family, settings, tiny, tmp_path):
    base, ids = tiny(family), [*IDS, 50, 51, 7]
    adapter = write_adapter(base, tmp_path / "adapter", 52, **settings)
    trainer = build_trainer("rloo", adapter, tmp_path / "a", reward_model=tiny(scalar=True))
    (ours,) = trainer.method.policy.logprobs(Batch([Example(ids[:1], (Response(ids[1:]),))]))
    run = train("sft", adapter, tmp_path, steps=1, lr=0).output
    export_run(run, tmp_path / "merged", merge=True)
    models = [PeftModel.from_pretrained(resized(base, 52), f) for f in (adapter, run / "model")]
    for model in (*models, stock_model(tmp_path / "merged")):
        assert_close(ours, stock_logprobs(model, ids[:1], ids[1:]))


def sampled(ranks, adapter, folder, pins):
    trainer = build_trainer("grpo", adapter, folder, ranks, **PLAIN_STEP, pin=pins)
    batch = trainer.sampler.sample([Example(IDS)], 4, SamplingParams(), np.random.default_rng(0))
    return batch.responses[0].ids, batch.sampler_logprobs[0], step_gradients(trainer)[1]


@pytest.mark.parametrize(
    ("kind", "generate"),
    [
        ("tied and scaled rows", "shards"),
        ("ends and norms", "shards"),
        ("rows and a head", "replica"),
    ],
)
def test_sharded_ranks_sample_as_peft_and_learn_as_one_rank(kind, generate, tiny, tmp_path):
    family, settings = KINDS[kind]
    adapter = write_adapter(tiny(family), tmp_path / "adapter", **settings)
    *_, gradients = sampled(None, adapter, tmp_path, [])
    pins = ["shards=2", f"generate={generate}", "recompute_blocks=2"]
    ids, drawn, shared = on_ranks(2, sampled, adapter, tmp_path, pins)[0]
    assert_close(drawn, stock_logprobs(in_peft(tiny(family), adapter), IDS, ids))
    assert_close(shared, gradients)


@pytest.mark.parametrize("kind", ["rows of both ends", "tied and scaled rows", "ends kept tied"])
def test_a_reward_model_made_from_it_keeps_its_embeddings(kind, tiny, tmp_path):
    family, settings = KINDS[kind]
    adapter = write_adapter(tiny(family), tmp_path / "adapter", **settings)
    model = train("reward", adapter, tmp_path, steps=1).output / "model"
    assert any("embed_tokens" in name for name in exported(model))
    trainer = build_trainer("rloo", tiny(family), tmp_path, lora_rank=2, reward_model=str(model))
    models = trainer.models
    assert models["reward"].trunk is models["policy"].trunk
    (score,) = models["reward"].scores(Batch([Example(IDS[:1], (Response([*IDS[1:], 1]),))]))
    assert float(score) == pytest.approx(standalone_scores(model, [words(IDS)])[0], abs=1e-5)
    assert_close(models["policy"].logprobs(BATCH)[0], logprobs(stock_model(tiny(family))))


@pytest.mark.parametrize(
    "setting",
    [
        *({"init_lora_weights": kind} for kind in ("pissa", "pissa_niter_4", "olora", "loftq")),
        *({"init_lora_weights": kind} for kind in ("corda", "mica", "not_invented_yet")),
        {"use_dora": True},
        {"lora_bias": True},
        {"layer_replication": [[0, 1], [0, 2]]},
        {"not_invented_yet": {}},
        {"modules_to_save": ["mlp"]},
        {"trainable_token_indices": [3, 50]},
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_refused_before_planning(setting, tiny, tmp_path):
    adapter = write_adapter(tiny(), tmp_path / "adapter")
    edit_json(Path(adapter, "adapter_config.json"), **setting)
    with pytest.raises(InputError, match=next(iter(setting))):
        resolve_job(config_of("sft", job_options("sft", adapter, tmp_path)))


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"bias": "all"}, r"\.bias"), ({"target_modules": ["q_proj", "lm_head"]}, "lm_head")],
)
def test_a_tensor_that_would_be_left_out_is_refused_before_planning(
    settings, named, tiny, tmp_path
):
    adapter = write_adapter(tiny("qwen2"), tmp_path / "adapter", **settings)
    with pytest.raises(InputError, match=named):
        train("sft", adapter, tmp_path)
    assert not (tmp_path / "run/plan.json").exists()


def test_an_adapter_follows_a_base_that_moved_and_notices_one_that_changed(tmp_path):
    base = Path(write_model(tmp_path / "base"))
    run = train("sft", str(base), tmp_path, lora_rank=2, steps=1).output
    adapter, moved = run / "model", shutil.copytree(base, tmp_path / "moved")
    write_model(base, seed=1)
    export_run(run, tmp_path / "later", merge=False)
    for folder in (adapter, tmp_path / "later"):
        with pytest.raises(InputError, match="trained on: its weights have changed"):
            build_trainer("sft", str(folder), tmp_path / "next")

    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(moved))
    build_trainer("sft", str(adapter), tmp_path / "next")
    edit_json(moved / "config.json", rms_norm_eps=0.1)
    with pytest.raises(InputError, match="its rms_norm_eps has changed"):
        build_trainer("sft", str(adapter), tmp_path / "next")
    (adapter / BASE_RECORD).write_text("[]")
    with pytest.raises(InputError, match="is damaged"):
        build_trainer("sft", str(adapter), tmp_path / "next")
    (adapter / BASE_RECORD).unlink()
    build_trainer("sft", str(adapter), tmp_path / "next")


def test_an_adapter_gets_its_base_quantised_as_it_was_trained(tiny, tmp_path, caplog):
    first = train("sft", tiny(), tmp_path / "a", lora_rank=2, quantize="nf4").output
    export_run(first, tmp_path / "merged", merge=True)
    trainer = build_trainer("rloo", str(first / "model"), tmp_path, reward_model=tiny(scalar=True))
    assert_close(
        trainer.method.policy.logprobs(BATCH)[0], logprobs(stock_model(tmp_path / "merged"))
    )
    assert trainer.models["reward"].trunk.spec.quantize is None

    second = train("sft", str(first / "model"), tmp_path / "b", steps=1).output
    assert (second / "model" / BASE_RECORD).read_text() == (
        first / "model" / BASE_RECORD
    ).read_text()
    build_trainer("sft", str(first / "model"), tmp_path, quantize="int8")
    assert "trained on its base in nf4" in caplog.text

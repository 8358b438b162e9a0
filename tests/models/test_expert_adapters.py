"""LoRA on experts, against PEFT."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import snugfit
from snugfit.chat.examples import Example, Response
from snugfit.engine.batch import Batch
from snugfit.errors import InputError
from snugfit.export.results import export_run

from support.jobs import build_trainer, job_options, train
from support.mixers import write_family
from support.moe import tiny_moe
from support.tiny import stock_logprobs, stock_model

PROMPT, RESPONSE = [5, 9, 4, 17], [21, 3, 9, 40, 12, 1]


def assert_scores_as(model, folder, tmp_path):
    trainer = build_trainer("sft", str(folder), tmp_path / "scoring")
    ours = trainer.method.policy.logprobs(Batch([Example(PROMPT, (Response(RESPONSE),))]))[0]
    torch.testing.assert_close(ours, stock_logprobs(model, PROMPT, RESPONSE), atol=2e-5, rtol=0)
    return trainer


@pytest.mark.parametrize(
    ("family", "targets", "adapted"),
    [
        *((family, None, ["experts", "self_attn"]) for family in ("qwen3_moe", "mixtral")),
        ("glm4_moe", None, ["experts", "mlp", "self_attn", "shared_experts"]),
        ("glm4_moe", ["mlp"], ["mlp", "shared_experts"]),
        ("glm4_moe", ["experts"], ["experts"]),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_an_adapter_loads_in_peft_and_merges_as_there(family, targets, adapted, tiny, tmp_path):
    base, run = tiny_moe(tiny, family), tmp_path / "run"
    train("sft", base, tmp_path, lora_rank=3, lora_targets=targets, lr=0.02, save_every=2)
    stored = load_file(run / "model/adapter_model.safetensors")
    modules = {name.replace("experts.lora", "experts..lora").split(".")[-4] for name in stored}
    assert sorted(modules) == adapted
    assert all(tensor.any() for tensor in stored.values())

    peft = PeftModel.from_pretrained(stock_model(base), run / "model").eval()
    assert sum(".lora_" in name for name, _ in peft.named_parameters()) == len(stored)
    job = assert_scores_as(peft, run / "model", tmp_path).spec.job
    assert job.adapter_weights(job.policy) == sum(map(torch.numel, stored.values()))
    export_run(run, tmp_path / "merged", merge=True)
    assert_scores_as(stock_model(tmp_path / "merged"), run / "model", tmp_path)


@pytest.mark.parametrize("name", ["gpt-oss", "gemma-4 with experts"])
@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_transposed_stacks_and_those_of_a_multimodal_model_do_too(name, tmp_path):
    base, run = write_family(tmp_path / "base", name), tmp_path / "run"
    kind = AutoModelForCausalLM if name == "gpt-oss" else AutoModelForImageTextToText
    train("sft", base, tmp_path, lora_rank=3, lr=0.02, save_every=2)
    peft = PeftModel.from_pretrained(stock_model(base, kind), run / "model").eval()
    stacks = [weight for key, weight in peft.named_parameters() if ".experts.lora_B" in key]
    assert len(stacks) == 2 and all(weight.any() for weight in stacks)
    assert_scores_as(peft, run / "model", tmp_path)
    export_run(run, tmp_path / "merged", merge=True)
    assert_scores_as(stock_model(tmp_path / "merged", kind), run / "model", tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj"]},
        {
            "target_modules": [],
            "target_parameters": ["experts.down_proj", "experts.gate_up_proj"],
            "rank_pattern": {"down_proj": 2},
            "alpha_pattern": {"gate_up_proj": 5},
        },
        {
            "target_modules": [],
            "target_parameters": ["gate.weight", "q_proj.weight"],
            "alpha_pattern": {"gate.weight": 20, "q_proj": 1},
        },
    ],
    ids=["all-linear", "one stack", "patterns", "a router and a linear layer"],
)
def test_pefts_adapter_loads_here(settings, tiny, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(r=3, init_lora_weights=False, **settings)
    peft = get_peft_model(stock_model(tiny_moe(tiny)), config).eval()
    peft.save_pretrained(tmp_path / "adapter")
    assert_scores_as(peft, tmp_path / "adapter", tmp_path)


@pytest.mark.parametrize(
    ("family", "around", "layers"),
    [
        ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")),
        ("mixtral", "block_sparse_moe", ("w1", "w3", "w2")),
    ],
)
def test_an_adapter_with_factors_for_each_expert_loads(family, around, layers, tiny, tmp_path):
    torch.manual_seed(0)
    base, adapter, factors = tiny_moe(tiny, family), tmp_path / "adapter", {}
    model = stock_model(base)
    for index, block in enumerate(model.model.layers):
        stacks = *block.mlp.experts.gate_up_proj.data.chunk(2, 1), block.mlp.experts.down_proj.data
        for layer, stack in zip(layers, stacks, strict=True):
            for expert, weight in enumerate(stack):
                name = f"base_model.model.model.layers.{index}.{around}.experts.{expert}.{layer}"
                a, b = torch.randn(2, weight.shape[1]) / 8, torch.randn(len(weight), 2) / 8
                factors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
                weight += 3 * b @ a
    config = LoraConfig(r=2, lora_alpha=6, target_modules=layers, base_model_name_or_path=base)
    config.save_pretrained(adapter)
    save_file(factors, adapter / "adapter_model.safetensors")
    assert_scores_as(model, adapter, tmp_path)

    train("sft", str(adapter), tmp_path, steps=1)
    peft = PeftModel.from_pretrained(stock_model(base), tmp_path / "run/model").eval()
    assert_scores_as(peft, tmp_path / "run/model", tmp_path)


def test_targets_tell_layers_of_one_name_apart(tiny, tmp_path):
    train("sft", tiny("gpt2"), tmp_path, lora_rank=2, lora_targets=["attention"])
    settings = json.loads((tmp_path / "run/model/adapter_config.json").read_text())
    assert settings["target_modules"] == ["attn.c_attn", "attn.c_proj"]
    with pytest.raises(InputError, match="adapts attention, and training continues it"):
        train("sft", str(tmp_path / "run/model"), tmp_path / "more", lora_targets=["mlp"])


@pytest.mark.parametrize(
    ("rank", "message"), [(0, "needs a --lora-rank"), (2, "--lora-targets: .* has no experts")]
)
def test_targets_that_would_adapt_nothing_are_refused(rank, message, tiny, tmp_path):
    options = job_options("sft", tiny(), tmp_path, lora_rank=rank, lora_targets=["experts"])
    with pytest.raises(InputError, match=message):
        snugfit.plan("sft", **options)

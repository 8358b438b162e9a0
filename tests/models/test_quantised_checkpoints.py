"""Checkpoints that are stored quantised give what their own library's unpacking gives."""

import copy
import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel

import snugfit
from snugfit import InputError
from snugfit.chat.examples import Example, Response
from snugfit.distributed.sharding import local, whole
from snugfit.engine.batch import Batch
from snugfit.export.results import export_run
from snugfit.models.backbone import Backbone
from snugfit.models.source import ModelSource
from snugfit.models.weights import Checkpoint
from snugfit.rollout.sampling import SamplingParams

from support.groups import on_ranks
from support.jobs import PLAIN_STEP, build_trainer, job_options, relative_error, train
from support.multimodal import add_tensors, stored_tensors, whole_config, write_whole_model
from support.quantised import WRITERS, to_fp8
from support.runs import trainer_on
from support.tiny import EOS, edit_json, stock_logprobs, stock_model, words, write_model, write_rows

PROMPT, RESPONSE = [5, 9, 4, 17, 8], [21, 3, 9, 9, 4, 40, 12]
HELD_AS_CODES = {"mxfp4": 4, "fp8-32": 11, "bnb-nf4-64": 6, "bnb-fp4-64": 4}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Gives a checkpoint's folder, and a copy of its library's unpacked model."""

    @functools.cache
    def written(name):
        folder = tmp_path_factory.mktemp(name) / "model"
        return str(folder), WRITERS[name](folder)

    return lambda name: copy.deepcopy(written(name))


def logprobs(model):
    with torch.no_grad():
        return stock_logprobs(model, PROMPT, RESPONSE)


def held_weights(backbone):
    """The quantised ones, unpacked, as the stock model has them."""
    names = {tensor: name for name, tensor in backbone.base_tensors().items()}
    found = {}
    for _, layer in backbone.linears():
        if layer.format.name:
            name = names[layer.weight]
            weight = layer.format.unpack([*map(whole, layer.stored())], torch.float32)
            found[name] = weight.mT if name in backbone.stored_transposed else weight
    return found


def load_for_lora(ranks, options):
    trainer = trainer_on(ranks, "sft", options)
    policy = trainer.models["policy"]
    held = sum(local(tensor).nbytes for tensor in policy.trunk.backbone.base_tensors().values())
    scores = policy.logprobs(Batch([Example(PROMPT, (Response(RESPONSE),))]))[0]
    return held_weights(policy.trunk.backbone), scores, held, trainer.plan.phases["load"]["weights"]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", WRITERS)
def test_for_lora_the_codes_are_held_as_they_are_and_planned_so(name, size, stored, tmp_path):
    folder, library = stored(name)
    options = job_options("sft", folder, tmp_path, lora_rank=2, pin=[f"shards={size}"])
    weights, scores, held, planned = on_ranks(size, load_for_lora, options)[0]
    assert len(weights) == HELD_AS_CODES[name]
    expected = {key: library.state_dict()[key] for key in weights}
    torch.testing.assert_close(weights, expected, rtol=2e-7, atol=0)
    torch.testing.assert_close(scores, logprobs(library), rtol=0, atol=1e-4)
    if size == 1:
        assert planned == pytest.approx(held, rel=0.01)


def sample(ranks, options):
    sampler = trainer_on(ranks, "grpo", options).sampler
    batch = sampler.sample([Example(PROMPT, ())], 1, SamplingParams(), np.random.default_rng(0))
    return list(batch.responses[0].ids), batch.sampler_logprobs[0]


@pytest.mark.parametrize("name", ["mxfp4", "fp8-32", "bnb-nf4-64"])
def test_two_ranks_sample_from_shards_of_the_codes(name, stored, tmp_path):
    folder, library = stored(name)
    pins = ["shards=2", "generate=shards"]
    ids, found = on_ranks(2, sample, job_options("grpo", folder, tmp_path, lora_rank=2, pin=pins))[
        0
    ]
    expected = stock_logprobs(library, PROMPT, ids)
    torch.testing.assert_close(found[: len(ids)], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", WRITERS)
def test_all_weights_train_unpacked_and_are_exported_so(name, stored, tmp_path):
    folder, library = stored(name)
    row = {"prompt": words(PROMPT), "completion": f" {words(RESPONSE)}"}
    data = write_rows(tmp_path / "row.jsonl", [row])
    result = train("sft", folder, tmp_path, data=data, steps=1, batch_size=1, **PLAIN_STEP)
    (-stock_logprobs(library, PROMPT, [*RESPONSE, EOS]).mean()).backward()
    trained = stock_model(result.model).state_dict()
    before = dict(library.named_parameters())
    moved = {key: weight.detach() - trained[key] for key, weight in before.items()}
    assert relative_error(moved, {key: weight.grad for key, weight in before.items()}) < 1e-4
    assert "quanti" not in (result.model / "config.json").read_text()
    assert {tensor.dtype for tensor in stored_tensors(result.model).values()} == {torch.float32}


@pytest.mark.parametrize("name", WRITERS)
def test_a_merge_is_pefts_on_the_unpacked_base_and_the_adapter_trains_on(name, stored, tmp_path):
    folder, library = stored(name)
    before = logprobs(library)
    result = train("sft", folder, tmp_path, lora_rank=2, lr=0.03)
    expected = logprobs(PeftModel.from_pretrained(library, result.model))
    assert (expected - before).abs().max() > 0.05
    export_run(result.output, tmp_path / "merged", merge=True)
    torch.testing.assert_close(
        logprobs(stock_model(tmp_path / "merged")), expected, rtol=0, atol=1e-4
    )
    assert "quanti" not in (tmp_path / "merged/config.json").read_text()
    (again,) = on_ranks(1, load_for_lora, job_options("sft", str(result.model), tmp_path / "again"))
    torch.testing.assert_close(again[1], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", WRITERS)
def test_a_config_alone_plans_what_the_files_do(name, stored, tmp_path):
    folder, _ = stored(name)
    shutil.copy(f"{folder}/config.json", tmp_path)
    options = {"lora_rank": 2, "hardware": "1xH100-80GB", "pin": ["compile=false"]}
    plans = [snugfit.plan("sft", model=model, **options) for model in (folder, str(tmp_path))]
    assert plans[0].phases == plans[1].phases


def test_a_config_may_name_what_it_leaves_unquantised_as_its_files_do(tmp_path):
    skipped = ["vision_tower", "language_model.model.layers.1.mlp", "o_proj"]
    settings = {"load_in_4bit": True, "llm_int8_skip_modules": skipped}
    whole_config("gemma3").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=settings)
    layers = ModelSource.find(str(tmp_path)).config.quantised_layers
    assert [name.rpartition(".")[2] for name in layers if ".layers.1." in name] == [
        "k_proj",
        "q_proj",
        "v_proj",
    ]
    assert "model.layers.0.mlp.up_proj" in layers


def test_transposed_stacks_in_partial_blocks_and_a_quantised_tower(tmp_path):
    """As Qwen3-VL's experts are stored: fused, and [experts, in, out]."""
    folder = write_whole_model(tmp_path / "base", "qwen3_vl_moe")
    stacks = {k: v for k, v in stored_tensors(folder).items() if ".experts." in k}
    hub_shapes = {"gate_up_proj": (4, 48, 64), "down_proj": (4, 32, 48)}
    add_tensors(folder, {k: v.reshape(hub_shapes[k.split(".")[-1]]) for k, v in stacks.items()})
    to_fp8(folder, r"\.experts\.|attn\.qkv\.weight", block=(32, 32))
    files = stored_tensors(folder)

    def unpacked(name):
        scales = files[f"{name}_scale_inv"].repeat_interleave(32, -1).repeat_interleave(32, -2)
        return files[name].float() * scales[tuple(map(slice, files[name].shape))]

    expected = {name.replace("language_model.", ""): unpacked(name).mT for name in stacks}
    trainer = build_trainer("sft", folder, tmp_path, lora_rank=2)
    held = held_weights(trainer.models["policy"].trunk.backbone)
    torch.testing.assert_close(held, expected, rtol=0, atol=0)
    exported = stored_tensors(train("sft", folder, tmp_path, steps=1, lr=1e-12).model)
    assert exported.keys() == {name for name in files if not name.endswith("_scale_inv")}
    for name in (*stacks, "model.visual.blocks.0.attn.qkv.weight"):
        torch.testing.assert_close(exported[name], unpacked(name))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes' 8 bits"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp8 with experts in fp4"),
        ({"quant_method": "fp8", "weight_block_size": [32]}, r"fp8 with blocks of \[32\]"),
    ],
)
def test_another_format_is_refused_with_what_to_use(settings, named, tiny, tmp_path):
    config = json.loads(Path(tiny(), "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    with pytest.raises(InputError, match=f"is stored in {named}, .* with --quantize nf4"):
        snugfit.plan("sft", model=str(tmp_path))


def test_quantising_again_is_refused(stored):
    with pytest.raises(InputError, match=r"already stored in fp8-32\. Leave out --quantize"):
        snugfit.plan("sft", model=stored("fp8-32")[0], lora_rank=2, quantize="nf4")


@pytest.mark.parametrize(
    ("scales", "cause"), [(None, "has no scales"), (torch.ones(3, 3), r"its scales are \[3, 3\]")]
)
def test_codes_without_their_scales_are_refused(scales, cause, tmp_path):
    folder, name = write_model(tmp_path / "base"), "model.layers.0.mlp.up_proj.weight"
    to_fp8(folder, "up_proj")
    add_tensors(folder, {f"{name}_scale_inv": scales})
    source = ModelSource.find(folder)
    with pytest.raises(InputError, match=cause):
        Checkpoint(source, Backbone(source.config, torch.float32)).read(name, torch.Size((96, 48)))


def test_codes_that_the_config_does_not_declare_are_refused(tmp_path):
    folder = write_model(tmp_path / "base")
    to_fp8(folder, "up_proj")
    edit_json(Path(folder, "config.json"), quantization_config=None)
    with pytest.raises(InputError, match=r"up_proj\.weight .* has no quantization_config"):
        build_trainer("sft", folder, tmp_path, lora_rank=2)


def test_mxfp4_without_a_scale_for_each_block_is_refused(stored, tmp_path):
    folder = shutil.copytree(stored("mxfp4")[0], tmp_path / "base")
    name = "model.layers.0.mlp.experts.down_proj_scales"
    add_tensors(folder, {name: stored_tensors(folder)[name][..., :1]})
    with pytest.raises(InputError, match="not one byte for each block"):
        build_trainer("sft", str(folder), tmp_path, lora_rank=2)

"""Checkpoints are read and written a tensor at a time, under the hub's names."""

import math
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from snugfit import InputError
from snugfit.export.results import export_run
from snugfit.job.spec import resolve_job
from snugfit.models.backbone import Backbone
from snugfit.models.conversions import NameMapping
from snugfit.models.source import ModelSource
from snugfit.models.weights import Checkpoint
from snugfit.training.models import load_models
from snugfit.training.planning import plan_run

from support.footprint import footprint, needs_glibc, unmap_large_blocks
from support.groups import Group
from support.jobs import build_trainer, job_options, masters, train
from support.mixers import MIXERS
from support.multimodal import add_tensors, stored_tensors
from support.runs import attempt, config_of
from support.tiny import stock_model, tiny_config, word_tokenizer, write_model

EXPERTS = {
    "mixtral": {"num_local_experts": 12},  # more than ten, which do not sort as text
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


def opened(folder):
    source = ModelSource.find(str(folder))
    return Checkpoint(source, Backbone(source.config, torch.float32))


def test_any_region_of_fused_experts_is_what_transformers_loads(tiny):
    folder = tiny("mixtral", **EXPERTS["mixtral"])
    checkpoint = opened(folder)
    assert "model.layers.0.block_sparse_moe.experts.11.w3.weight" in checkpoint.files.shapes
    regions = [(), (slice(9, 12),), (slice(12, 12),), (slice(1, 3), slice(40, 120), slice(8, 9))]
    for name, expected in stock_model(folder).state_dict().items():
        for region in regions if expected.ndim == 3 else regions[:1]:
            assert checkpoint.read(name, expected.shape, region).equal(expected[region])


@pytest.mark.parametrize("family", ["hrm_text", "olmo_hybrid"])
def test_split_and_joined_tensors_are_what_transformers_loads_and_come_back(family, tmp_path):
    base = write_model(tmp_path, family, num_key_value_heads=4)
    if family == "olmo_hybrid":  # on the hub, the values' convolution is wider than the others
        names = [f"model.layers.0.linear_attn.{part}_conv1d.weight" for part in "qkv"]
        joined = torch.cat([stored_tensors(base)[name] for name in names])
        quarter = len(joined) // 4
        add_tensors(
            base, dict(zip(names, joined.tensor_split([quarter, 2 * quarter]), strict=True))
        )
    stock, files = stock_model(base), stored_tensors(base)
    state, shapes = stock.state_dict(), {name: tensor.shape for name, tensor in files.items()}
    conversions = [*NameMapping(stock).conversions(shapes, state)]
    assert any(len(each.shapes) + len(each.stored) > 2 for each in conversions)
    for each in conversions:
        for name in each.shapes:
            assert each.read(name, (), lambda stored, _: files[stored]).equal(state[name])
        for stored in each.stored:
            made = {name: state[name] for name in each.shapes}
            assert each.revert(stored, made).equal(files[stored])


@pytest.mark.parametrize("family", EXPERTS)
def test_an_export_has_the_tensors_of_its_input_and_the_trained_values(family, tmp_path):
    base = write_model(tmp_path / "base", family, **EXPERTS[family])
    unbuilt = {"model.layers.2.mlp.experts.0.up_proj.weight": torch.arange(6).view(2, 3).half()}
    add_tensors(base, unbuilt)
    run = train("sft", base, tmp_path, steps=1).output
    export_run(run, tmp_path / "again", merge=False)
    trainer = build_trainer("sft", base, tmp_path / "live", steps=1)
    trainer.step(1)
    trained = {name.removeprefix("policy/"): value for name, value in masters(trainer).items()}
    before = {name: (t.shape, t.dtype) for name, t in stored_tensors(base).items()}
    for folder in (run / "model", tmp_path / "again"):
        after = stored_tensors(folder)
        assert {name: (t.shape, t.dtype) for name, t in after.items()} == before
        assert all(after[name].equal(tensor) for name, tensor in unbuilt.items())
        torch.testing.assert_close(stock_model(folder).state_dict(), trained, rtol=0, atol=0)


def test_a_model_without_files_is_exported_as_transformers_would_save_it(tiny, tmp_path):
    base = tiny("mixtral", **EXPERTS["mixtral"])
    result = train("sft", base, tmp_path, steps=1, random_weights=True)
    assert stored_tensors(result.model).keys() == stored_tensors(base).keys()


@pytest.mark.parametrize(
    ("lost", "cause"),
    [(["w1"], "gate_up_proj do not fit together"), (["w1", "w3"], r"\[11, 192, 48\], but its")],
)
def test_a_missing_expert_is_refused(lost, cause, tiny, tmp_path):
    base = shutil.copytree(tiny("mixtral", **EXPERTS["mixtral"]), tmp_path / "base")
    add_tensors(base, {f"model.layers.1.block_sparse_moe.experts.4.{w}.weight": None for w in lost})
    with pytest.raises(InputError, match=cause):
        opened(base).read("model.layers.1.mlp.experts.gate_up_proj", torch.Size((12, 192, 48)))


def test_a_tied_head_may_be_stored_again_but_not_with_other_values(tmp_path):
    base = write_model(tmp_path / "base", tie_word_embeddings=True)
    head = stored_tensors(base)["model.embed_tokens.weight"].clone()
    add_tensors(base, {"lm_head.weight": head})
    assert build_trainer("sft", base, tmp_path).method.policy.trunk.backbone.is_tied
    head[-1, -1] += 1
    add_tensors(base, {"lm_head.weight": head})
    with pytest.raises(InputError, match=r"tie_word_embeddings, but its lm_head\.weight differs"):
        build_trainer("sft", base, tmp_path / "again")


def test_an_index_without_its_map_is_refused(tiny, tmp_path):
    shutil.copy(f"{tiny()}/config.json", tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"metadata": {}}')
    with pytest.raises(InputError, match="has no weight_map"):
        opened(tmp_path)


def test_a_routers_bias_stays_in_fp32_as_transformers_keeps_it():
    config = tiny_config(**MIXERS["deepseek-v3"])
    tensors = Backbone(config, torch.bfloat16).base_tensors()
    assert {t.dtype for name, t in tensors.items() if "correction_bias" in name} == {torch.float32}


def write_wide_experts(folder):
    """Returns the size of its weights, about 190 MiB."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_local_experts": 16}
    config = tiny_config("mixtral", num_hidden_layers=8, **sizes)
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).state_dict()
    tensors = {name: like.shape for name, like in shapes.items() if ".experts." not in name}
    for layer, expert in ((layer, expert) for layer in range(8) for expert in range(16)):
        name = f"model.layers.{layer}.block_sparse_moe.experts.{expert}.w%d.weight"
        tensors |= {name % 1: (512, 256), name % 2: (256, 512), name % 3: (512, 256)}
    # One block, which leaves no holes in the heap for a later measurement to wander through.
    sizes = [math.prod(shape) for shape in tensors.values()]
    parts = zip(tensors.items(), torch.full((sum(sizes),), 0.01).split(sizes), strict=True)
    tensors = {name: part.view(shape) for (name, shape), part in parts}
    config.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return sum(tensor.nbytes for tensor in tensors.values())


def load_and_merge(ranks, options, small):
    unmap_large_blocks()
    assert (
        attempt(ranks, "sft", options | {"model": small, "output": f"{options['output']}0"}) is None
    )
    spec = resolve_job(config_of("sft", options))
    plan = plan_run(spec, ranks, None)
    with footprint() as loading:
        load_models(spec, plan, ranks)
    assert attempt(ranks, "sft", options) is None
    with footprint() as merging:
        ranks.on_leader(lambda: export_run(options["output"], f"{options['output']}1", merge=True))
    return loading, merging, sum(plan.phases["load"].values())


@pytest.mark.slow
@needs_glibc
def test_two_ranks_each_load_half_of_the_experts_and_a_merge_holds_few(tiny, tmp_path):
    size = write_wide_experts(tmp_path / "base")
    changes = {"lora_rank": 1, "steps": 1, "batch_size": 2, "pin": ["shards=2"]}
    options = job_options("sft", str(tmp_path / "base"), tmp_path, **changes)
    try:
        with Group(2) as group:
            results = group.run(load_and_merge, options, tiny("mixtral", **EXPERTS["mixtral"]))
    finally:
        shutil.rmtree(tmp_path)
    for loading, merging, planned in results:
        assert 0.45 * size < loading.growth < 0.65 * size
        assert loading.peak <= planned
        assert merging.growth < size / 3

"""A model's identity follows its content, and nothing else."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from snugfit.models import identity
from snugfit.models.identity import identify
from snugfit.models.source import ModelSource

from support.tiny import edit_json, stock_model


def identity_of(folder, **parts):
    return identify(ModelSource.find(str(folder)), **parts)


def nudge(folder, name, place):
    tensors = load_file(folder / "model.safetensors")
    tensors[name][place] += 1e-3
    save_file(tensors, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")


@pytest.fixture
def copy(tiny, tmp_path):
    return Path(shutil.copytree(tiny(), tmp_path / "copy"))


def test_a_model_that_is_moved_divided_or_pickled_is_the_same(tiny, copy, tmp_path):
    model = stock_model(tiny())
    model.save_pretrained(tmp_path / "divided", max_shard_size="50KB")
    model.config.save_pretrained(tmp_path / "pickled")
    torch.save(model.state_dict(), tmp_path / "pickled/pytorch_model.bin")
    edit_json(copy / "config.json", use_cache=False, attention_dropout=0.1, dtype="float16")
    record = json.loads(json.dumps(identity_of(tiny()).record()))
    for folder in (copy, tmp_path / "divided", tmp_path / "pickled"):
        assert identity_of(folder).change_since(record) is None
        assert identity_of(folder).digest == identity_of(tiny()).digest


def test_one_changed_weight_makes_another_model(tiny, copy):
    record = identity_of(copy).record()
    nudge(copy, "model.layers.1.mlp.up_proj.weight", (41, 7))
    assert identity_of(copy).change_since(record) == "its weights have changed"
    assert identity_of(copy, weights=False) == identity_of(tiny(), weights=False)


@pytest.mark.parametrize(
    "change",
    [{"rms_norm_eps": 0.1}, {"hidden_act": "gelu"}, {"rope_parameters": {"rope_theta": 50.0}}],
)
def test_a_changed_setting_makes_another_model_and_is_named(change, copy):
    before = identity_of(copy)
    edit_json(copy / "config.json", **change)
    assert next(iter(change)) in identity_of(copy).change_since(before.record())
    assert identity_of(copy).digest != before.digest


def test_sampling_a_large_model_sees_each_tensor_and_each_tokens_row(copy, monkeypatch):
    monkeypatch.setattr(identity, "_MOST_READ", 1000)
    monkeypatch.setattr(identity, "_PIECE", 8)
    changes = [(name, ...) for name in load_file(copy / "model.safetensors")]
    changes += [("model.embed_tokens.weight", 43), ("lm_head.weight", 17)]
    seen = {identity_of(copy).weights}
    for name, place in changes:
        nudge(copy, name, place)
        seen.add(identity_of(copy).weights)
    assert len(seen) == 1 + len(changes)

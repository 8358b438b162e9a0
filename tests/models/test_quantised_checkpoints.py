"""Checkpoints that are stored quantised give what their own library's unpacking gives."""

import copy
import functools
import json
from pathlib import Path

import pytest
import torch

import snugfit
from snugfit import InputError
from snugfit.models.backbone import Backbone
from snugfit.models.source import ModelSource
from snugfit.models.weights import Checkpoint

from support.jobs import PLAIN_STEP, relative_error, train
from support.multimodal import add_tensors, stored_tensors
from support.quantised import WRITERS, to_fp8
from support.tiny import EOS, stock_logprobs, stock_model, words, write_model, write_rows

PROMPT, RESPONSE = [5, 9, 4, 17, 8], [21, 3, 9, 9, 4, 40, 12]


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


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes' 8 bits"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp8 with experts in fp4"),
    ],
)
def test_another_format_is_refused_with_what_to_use(settings, named, tiny, tmp_path):
    config = json.loads(Path(tiny(), "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    with pytest.raises(InputError, match=f"is stored in {named}, .* with --quantize nf4"):
        snugfit.plan("sft", model=str(tmp_path))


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

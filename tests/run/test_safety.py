"""Files from elsewhere run no code, and a run folder is safe to pass on."""

import json
import pickle
import shutil
import zlib
from pathlib import Path

import pytest
import torch

from snugfit.errors import InputError
from snugfit.export.results import export_run

from support.faulty import FAULTY
from support.jobs import job_options
from support.runs import checkpoints, contents, exported, interrupted, run_on
from support.tiny import random_rows, write_rows


class Trap:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def replace_file(checkpoint, name, data):
    """With its checksum, as someone who means it would."""
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    manifest["files"][name] = zlib.crc32(data)
    (checkpoint / name).write_bytes(data)
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture
def unfinished(tiny, tmp_path):
    options = job_options("sft", tiny(), tmp_path, save_every=1)
    return options, interrupted(1, "sft", options, 2)


def test_a_checkpoints_index_runs_no_code(unfinished, tmp_path):
    options, run = unfinished
    replace_file(checkpoints(run)[0], ".metadata", pickle.dumps(Trap(tmp_path / "sprung")))
    with pytest.raises(InputError, match="cannot be read safely"):
        run_on(1, "sft", options)
    with pytest.raises(InputError, match="cannot be read safely"):
        export_run(run, tmp_path / "exported", merge=False)
    assert not (tmp_path / "sprung").exists()


def test_a_checkpoints_tensors_run_no_code(unfinished, tmp_path):
    options, run = unfinished
    (file,) = checkpoints(run)[0].glob("*.distcp")
    torch.save(Trap(tmp_path / "sprung"), tmp_path / "trap")
    trap = (tmp_path / "trap").read_bytes()
    index = pickle.loads((file.parent / ".metadata").read_bytes())
    for place in index.storage_data.values():
        place.offset, place.length = 0, len(trap)
    replace_file(file.parent, ".metadata", pickle.dumps(index))
    replace_file(file.parent, file.name, trap)
    with pytest.raises(InputError, match="cannot be read safely"):
        run_on(1, "sft", options)
    assert not (tmp_path / "sprung").exists()


def test_pickled_weights_run_no_code(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "base")
    weights = exported(model) | {"extra": Trap(tmp_path / "sprung")}
    torch.save(weights, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    with pytest.raises(InputError, match="cannot be read safely"):
        run_on(1, "sft", job_options("sft", str(model), tmp_path))
    assert not (tmp_path / "sprung").exists()


def test_a_models_own_code_is_not_run(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "base")
    (model / "custom.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    config = json.loads((model / "config.json").read_text())
    config |= {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="code"):
        run_on(1, "sft", job_options("sft", str(model), tmp_path))
    assert not (tmp_path / "sprung").exists()


def test_a_runs_config_runs_no_code(unfinished, tmp_path):
    _, run = unfinished
    with (run / "config.yaml").open("a") as file:
        file.write(f"trap: !!python/object/apply:os.mkdir ['{tmp_path / 'sprung'}']\n")
    with pytest.raises(InputError, match="not valid YAML"):
        export_run(run, tmp_path / "exported", merge=False)
    assert not (tmp_path / "sprung").exists()


def test_a_checkpoint_of_a_newer_format_is_refused_and_kept(unfinished):
    options, run = unfinished
    manifest = checkpoints(run)[0] / "manifest.json"
    manifest.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match="has format 2, from a newer snugfit"):
        run_on(1, "sft", options)
    assert manifest.exists()


def test_no_secret_reaches_the_run_folder(tiny, tmp_path, monkeypatch):
    secret = "made-up-0123456789"
    monkeypatch.setenv("HF_TOKEN", secret)
    data = write_rows(tmp_path / "rows.jsonl", random_rows()["responses"])
    options = job_options("sft", tiny(), tmp_path, data=data, judge_api_key=secret, save_every=1)
    interrupted(1, FAULTY, options, 2)
    files = contents(run_on(1, FAULTY, options | {"judge_api_key": f"{secret}-renewed"}))
    assert {"config.yaml", "README.md", "manifest.json"} <= {file.name for file in files}
    assert [file for file, data in files.items() if secret.encode() in data] == []

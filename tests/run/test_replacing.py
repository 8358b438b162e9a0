"""An export replaces only what its own run wrote, and all of that at once."""

import os
import shutil
from itertools import count
from pathlib import Path

import pytest
from transformers import PreTrainedTokenizerFast

from snugfit.errors import InputError, SnugfitError
from snugfit.export.results import export_run
from snugfit.run_dir import replacing
from snugfit.run_dir.replacing import Ledger, retire

from support.jobs import train

OLD = {"adapter_config.json": "old", "adapter_model.safetensors": "old", "README.md": "old"}
NEW = {"config.json": "new", "model.safetensors": "new", "README.md": "new", "more/a.jinja": "new"}
MINE = {"notes.txt": "mine", "evals/scores.json": "mine"}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def held(folder):
    return {str(f.relative_to(folder)): f.read_text() for f in folder.rglob("*") if f.is_file()}


def export(run, target, files):
    run.mkdir(parents=True, exist_ok=True)
    with replacing.replacing(target, Ledger(run)) as folder:
        fill(folder, files)


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    """Two runs with the same options, and so with the same model."""
    folder = tmp_path_factory.mktemp("runs")
    return [train("sft", tiny(), folder / name, lora_rank=2, steps=1).output for name in "ab"]


def killed_at(change, action):
    """Whether a process that runs `action` got as far as that change to the file system."""
    if not (child := os.fork()):
        changes = count()

        def mortal(function):
            return lambda *a, **k: os._exit(9) if next(changes) == change else function(*a, **k)

        for name in ("rename", "replace", "unlink", "link", "rmdir"):
            setattr(os, name, mortal(getattr(os, name)))
        try:
            action()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0


@pytest.mark.parametrize("exchanges", [True, False])
def test_a_kill_at_any_moment_leaves_one_whole_model_and_the_users_files(
    exchanges, tmp_path, monkeypatch
):
    if not exchanges:
        monkeypatch.setattr(replacing, "_exchange", lambda *_: False)
    for change in count():
        run, target = tmp_path / str(change) / "run", tmp_path / str(change) / "target"
        export(run, target, OLD)
        fill(target, MINE)
        if not killed_at(change, lambda: export(run, target, NEW)):  # noqa: B023
            break
        if not exchanges and not target.exists():
            (aside,) = target.parent.glob("target-replaced-*")
            aside.rename(target)
        assert held(target) in (OLD | MINE, NEW | MINE)
        export(run, target, NEW)
        assert held(target) == NEW | MINE
        assert not list(target.parent.glob(".*"))
    assert change > 5
    assert held(target) == NEW | MINE
    assert sorted(path.name for path in target.parent.iterdir()) == ["run", "target"]


def test_the_working_directory_stays_the_same_folder(tmp_path, monkeypatch):
    export(tmp_path / "run", tmp_path / "target", OLD)
    monkeypatch.chdir(tmp_path / "target")
    fill(Path(), MINE)
    export(tmp_path / "run", Path(), NEW)
    assert held(Path()) == NEW | MINE


def test_an_edited_file_is_the_users(tmp_path):
    run, target = tmp_path / "run", tmp_path / "target"
    export(run, target, NEW)
    fill(target, {"README.md": "mine"})
    export(run, target, NEW)
    fill(target, {"config.json": "mine"})
    with pytest.raises(InputError, match=r"config\.json that .* has been changed since"):
        export(run, target, NEW)
    assert held(target) == NEW | {"README.md": "mine", "config.json": "mine"}


@pytest.mark.parametrize("has_ledger", [True, False])
def test_retiring_a_result_hands_the_users_files_on(has_ledger, tmp_path):
    export(tmp_path, tmp_path / "model", OLD)
    fill(tmp_path / "model", mine := MINE | {"README.md": "mine"})
    if not has_ledger:
        (tmp_path / "written.txt").unlink()
    previous = (tmp_path / "model").rename(tmp_path / "model-previous")
    export(tmp_path, tmp_path / "model", NEW)
    retire(tmp_path, previous, tmp_path / "model")
    assert held(tmp_path / "model") == NEW | mine
    assert not previous.exists()


def test_a_merge_that_the_user_saved_beside_an_older_runs_adapter_stays(tmp_path):
    merged = {"config.json": "mine", "model.safetensors": "mine"}
    fill(previous := tmp_path / "model-previous", OLD | merged)
    export(tmp_path, tmp_path / "model", new := dict.fromkeys(OLD, "new"))
    retire(tmp_path, previous, tmp_path / "model")
    assert held(tmp_path / "model") == new | merged | {"README.md": "old"}


def test_no_run_replaces_what_another_wrote(runs, tmp_path):
    one, other = runs
    export_run(other, tmp_path / "exported", merge=False)
    shutil.copytree(other / "model", tmp_path / "copied")
    for target in (other / "model", other / "model-ema", *tmp_path.glob("*ed")):
        with pytest.raises(InputError, match=r"another run|not known to have written"):
            export_run(one, target, merge=True)
        assert not (target / "config.json").exists()


def test_a_full_disk_under_the_tokenizer_is_a_message(runs, tmp_path, monkeypatch):
    def onto_a_full_disk(self, folder):
        self.backend_tokenizer.save("/dev/full")

    export_run(runs[0], tmp_path / "target", merge=False)
    monkeypatch.setattr(PreTrainedTokenizerFast, "save_pretrained", onto_a_full_disk)
    with pytest.raises(SnugfitError, match="target could not be written: No space left"):
        export_run(runs[0], tmp_path / "target", merge=True)
    assert (tmp_path / "target/adapter_config.json").exists()

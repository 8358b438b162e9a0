"""Exporting from a run folder's newest checkpoint, without the run."""

from pathlib import Path

import torch

from snugfit.engine.ranks import Ranks
from snugfit.errors import InputError
from snugfit.methods.registry import find_method
from snugfit.options import build_config, read_config_file
from snugfit.run.casting import cast_models
from snugfit.run.checkpoints import Checkpoints
from snugfit.run.export import Export, check_target
from snugfit.run.folder import RunFolder
from snugfit.run.inputs import policy_renderer
from snugfit.run.tensor_store import StoredTensors


def export_run(run: str | Path, target: str | Path, *, merge: bool) -> int:
    """Returns the step that was exported."""
    folder, target = RunFolder(run), Path(target).expanduser()
    if not folder.config.exists():
        raise InputError(f"{folder.path} is not a run folder: it has no config.yaml.")
    saved = Checkpoints(folder.checkpoints, Ranks(torch.device("cpu"))).newest()
    if saved is None:
        raise InputError(f"{folder.path} has no checkpoint yet.")
    values = read_config_file(folder.config)
    method = values.pop("method")
    casting = cast_models(
        build_config(method, find_method(method).Options, values), only_policy=True
    )
    if merge and "policy" not in casting.adapters:
        raise InputError(f"{folder.path} trained all weights, so there is no adapter to --merge.")
    check_target(target, casting)

    tensors = StoredTensors(saved.folder)
    export = Export(casting, saved.state["precision"], merge=merge)
    export.write(
        target, lambda name: tensors.read(f"policy/master/{name}"), policy_renderer(casting)
    )
    return saved.step

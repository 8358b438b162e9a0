"""Exporting a run's policy: from its live ranks, or from its newest checkpoint without the run."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snugfit.config import Config, ModelOptions
from snugfit.config.load import build_config
from snugfit.config.methods import METHOD_OPTIONS
from snugfit.config.values import user_path
from snugfit.distributed.ranks import Ranks
from snugfit.engine.optim.optimizer import Optimizer
from snugfit.errors import InputError, SnugfitError
from snugfit.export.export import Export, check_target
from snugfit.job.adapting import with_tokens
from snugfit.job.prepare import policy_renderer
from snugfit.job.spec import JobSpec, resolve_job
from snugfit.models.weights import SCORE_HEAD
from snugfit.planner.plan import Plan
from snugfit.resume.resuming import base_record, check_frozen_weights, newest_checkpoint
from snugfit.run_dir.checkpoints import CheckpointManager
from snugfit.run_dir.folder import RunFolder
from snugfit.run_dir.recorded import located
from snugfit.run_dir.replacing import RESULTS, Ledger, check_replaceable
from snugfit.run_dir.tensor_store import StoredTensors

_TRAINED = "policy/master/"
_OTHER_OPTIONS = ("seed", "chat_template", "chat_template_kwargs", "stop_token")


def export_live(
    spec: JobSpec, plan: Plan, policy: Optimizer, folder: RunFolder, ranks: Ranks
) -> None:
    """From the running ranks. The leader writes, and its team hands it one tensor at a time."""

    def write(kind: str, target: Path) -> None:
        def read(name: str) -> Tensor:
            return policy.whole_weight(ranks.from_leader(name), kind)

        # The others wait for each name on the host, where a slow disk trips no timeout.
        failure = None
        if ranks.leads:
            try:
                export = Export(spec, plan.choices.precision)
                export.write(folder, target, read, spec.renderers["policy"])
            except SnugfitError as error:
                failure = error
        while isinstance(message := ranks.from_leader(failure), str):
            if ranks.rank < plan.choices.shards:
                policy.whole_weight(message, kind)
        if message is not None:
            raise message

    if policy.average_decay:
        write("average", folder.averaged_model)
    write("master", folder.model)  # last, since it marks the run as finished


def export_run(run: str | Path, target: str | Path, *, merge: bool) -> int:
    """From the newest checkpoint. Returns the step that was exported."""
    folder, target = RunFolder(run), user_path(target)
    options = folder.require_options()
    saved = newest_checkpoint(CheckpointManager(folder.checkpoints, Ranks(torch.device("cpu"))))
    if saved is None:
        finished = f"has finished, and kept no checkpoint. Its result is {folder.model}"
        state = finished if folder.exported() else "has no checkpoint yet"
        raise InputError(f"{folder.path} {state}.")
    tensors = StoredTensors(saved.folder)
    scalar = _TRAINED + SCORE_HEAD in tensors.read_metadata().state_dict_metadata
    config = _policy_config(options, folder.started_in(), scalar)
    try:
        spec = resolve_job(config, only_policy=True)
    except InputError as error:
        raise InputError(
            f"An export needs the model that the run began with. {error} "
            f"If it has moved, set its new place as `model` in {folder.config}."
        ) from error
    if merge and "policy" not in spec.adapters:
        raise InputError(f"{folder.path} trained all weights, so there is no adapter to --merge.")
    if merge or "policy" not in spec.adapters:  # a whole model takes the base's config
        check_frozen_weights(spec, saved.state)
    if (adapter := spec.adapters.get("policy")) and (base := base_record(spec, saved.state)):
        spec = spec.with_adapter(replace(adapter, base=base))
    spec = with_tokens(spec, saved.state["trained_tokens"])
    check_target(target, spec)
    _check_holds_nothing_else(target, folder)
    export = Export(spec, saved.state["precision"], merge=merge)
    export.write(folder, target, lambda name: tensors.read(_TRAINED + name), policy_renderer(spec))
    return saved.step


def _check_holds_nothing_else(target: Path, folder: RunFolder) -> None:
    place = target.resolve()
    if place == folder.path.resolve() or place.is_relative_to(folder.checkpoints.resolve()):
        raise InputError(f"{target} holds the run itself. Choose another folder.")
    host = RunFolder(place.parent)
    if place.name in RESULTS and host.path != folder.path.resolve() and host.stored_options():
        raise InputError(f"{target} holds the result of another run. Choose another folder.")
    check_replaceable(target, Ledger(folder.path))


def _policy_config(options: Mapping[str, Any], started_in: Path, scalar: bool) -> Config:
    """A built-in method with the same head stands in, so no method or reward file is run."""
    names = {field.name for field in fields(ModelOptions)} | set(_OTHER_OPTIONS)
    values = {name: value for name, value in options.items() if name in names}
    for name in ("model", "tokenizer", "chat_template"):
        values[name] = located(values.get(name), started_in)
    method = "reward" if scalar else "rloo" if "stop_token" in values else "sft"
    return build_config(method, METHOD_OPTIONS[method], values)

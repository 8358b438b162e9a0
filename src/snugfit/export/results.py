"""Exporting a run's policy: from its live ranks, or from a checkpoint without the run."""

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
from snugfit.resume.migration import is_legacy, upgraded
from snugfit.resume.resuming import base_record, check_frozen_weights
from snugfit.run_dir.checkpoints import CheckpointManager
from snugfit.run_dir.folder import BEST_MODEL, RunFolder
from snugfit.run_dir.recorded import located
from snugfit.run_dir.replacing import RESULTS, Ledger, check_replaceable
from snugfit.run_dir.tensor_store import StoredTensors

_TRAINED = "policy/master/"
_OTHER_OPTIONS = ("seed", "chat_template", "chat_template_kwargs", "stop_token")


def export_live(
    spec: JobSpec, plan: Plan, policy: Optimizer, folder: RunFolder, ranks: Ranks
) -> None:
    """A run's results, from its running ranks."""
    if policy.average_decay:
        export_policy(spec, plan, policy, ranks, folder, folder.averaged_model, "average")
    export_policy(spec, plan, policy, ranks, folder, folder.model)  # last, as it marks the end


def export_policy(
    spec: JobSpec,
    plan: Plan,
    policy: Optimizer,
    ranks: Ranks,
    folder: RunFolder,
    target: Path,
    kind: str = "master",
    files: Mapping[str, str] | None = None,
) -> None:
    """The leader writes, and its team hands it one tensor at a time. `files` go with the model."""

    def read(name: str) -> Tensor:
        return policy.whole_weight(ranks.from_leader(name), kind)

    # The others wait for each name on the host, where a slow disk trips no timeout.
    failure = None
    if ranks.leads:
        try:
            export = Export(spec, plan.choices.precision)
            export.write(folder, target, read, spec.renderers["policy"], files)
        except SnugfitError as error:
            failure = error
    while isinstance(message := ranks.from_leader(failure), str):
        if ranks.rank < plan.choices.shards:
            policy.whole_weight(message, kind)
    if message is not None:
        raise message


def export_run(run: str | Path, target: str | Path, *, merge: bool, step: int | None = None) -> int:
    """From the checkpoint of a `step`, or the newest. Returns the step that was exported."""
    folder, target = RunFolder(run), user_path(target)
    options = folder.require_options()
    checkpoints = CheckpointManager(folder.checkpoints, Ranks(torch.device("cpu")))
    saved = checkpoints.newest() if step is None else checkpoints.of_step(step)
    if saved is None:
        finished = f"has finished, and kept no checkpoint. Its result is {folder.model}"
        state = finished if folder.exported() else "has no checkpoint yet"
        raise InputError(f"{folder.path} {state}.")
    saved = replace(saved, state=upgraded(saved.state))
    tensors = StoredTensors(saved.folder)
    scalar = _TRAINED + SCORE_HEAD in tensors.read_metadata().state_dict_metadata
    config = _policy_config(options, folder.started_in(), scalar)
    try:
        spec = resolve_job(config, only_policy=True, is_legacy=is_legacy(saved.state))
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
    is_result = place.name in (*RESULTS, BEST_MODEL)
    if is_result and host.path != folder.path.resolve() and host.stored_options():
        raise InputError(f"{target} holds the result of another run. Choose another folder.")
    if place == folder.best_model.resolve() and folder.best():
        raise InputError(f"{target} holds the run's best weights. Choose another folder.")
    check_replaceable(target, Ledger(folder.path))


def _policy_config(options: Mapping[str, Any], started_in: Path, scalar: bool) -> Config:
    """A built-in method with the same head stands in, so no method or reward file is run."""
    names = {field.name for field in fields(ModelOptions)} | set(_OTHER_OPTIONS)
    values = {name: value for name, value in options.items() if name in names}
    for name in ("model", "tokenizer", "chat_template"):
        values[name] = located(values.get(name), started_in)
    method = "reward" if scalar else "rloo" if "stop_token" in values else "sft"
    return build_config(method, METHOD_OPTIONS[method], values)

"""Whether the run in a folder may go on, and from where."""

from collections.abc import Mapping
from typing import Any

from snugfit.errors import InputError
from snugfit.run.checkpoints import SavedStep
from snugfit.run.folder import RunFolder
from snugfit.run.inputs import Inputs


def data_facts(inputs: Inputs) -> dict[str, Any]:
    """Stored with each checkpoint and export, to tell later whether the data is the same."""
    return {"data": inputs.fingerprint(), "rows": len(inputs.training.examples)}


def finished_steps(folder: RunFolder, data: Mapping[str, Any], steps: int) -> int | None:
    """How many steps the folder's model has had, if no more are asked for."""
    exported = folder.exported()
    if exported is None:
        return None
    _check_data(folder, exported, data)
    return exported["step"] if exported["step"] >= steps else None


def check_resumable(
    folder: RunFolder, saved: SavedStep | None, data: Mapping[str, Any], steps: int
) -> None:
    if saved is None:
        if folder.exported() is not None:
            raise InputError(
                f"{folder.path} has finished, and kept no checkpoint to go on from. "
                f"Train on with --model {folder.model} and another --output."
            )
        return
    _check_data(folder, saved.state, data)
    if saved.step > steps:
        raise InputError(f"{folder.path} is at step {saved.step}, past the {steps} asked for.")


def _check_data(folder: RunFolder, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if then["data"] != now["data"]:
        raise InputError(
            f"The data is not what {folder.path} was trained on: its rows or their tokens have "
            f"changed ({then['rows']} rows then, {now['rows']} now). "
            "Restore it, or use another --output."
        )

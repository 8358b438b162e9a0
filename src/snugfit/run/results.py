"""Exporting from the live ranks. The leader writes, and its team hands it one tensor at a time."""

from pathlib import Path

from torch import Tensor

from snugfit.errors import SnugfitError
from snugfit.run.export import Export
from snugfit.run.folder import RunFolder
from snugfit.run.trainer import Trainer


def write_results(trainer: Trainer, folder: RunFolder) -> None:
    """The model comes last, since it marks the run as finished."""
    optimizer = trainer.assembly.optimizers["policy"]
    if optimizer.average_decay:
        _write(trainer, folder, "average", folder.averaged_model)
    _write(trainer, folder, "master", folder.model)


def _write(trainer: Trainer, folder: RunFolder, kind: str, target: Path) -> None:
    ranks, spec = trainer.ranks, trainer.spec
    optimizer = trainer.assembly.optimizers["policy"]

    def read(name: str) -> Tensor:
        return optimizer.whole_weight(ranks.from_leader(name), kind)

    # The others wait for each name on the host, where a slow disk trips no collective's timeout.
    failure = None
    if ranks.leads:
        try:
            export = Export(spec, trainer.plan.choices.precision)
            renderer = trainer.inputs.renderers["policy"]
            export.write(folder, target, read, renderer)
        except SnugfitError as error:
            failure = error
    while isinstance(message := ranks.from_leader(failure), str):
        if ranks.rank < ranks.shards:
            optimizer.whole_weight(message, kind)
    if message is not None:
        raise message

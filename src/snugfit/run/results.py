"""Exporting from the live ranks. The leader writes, and its team hands it one tensor at a time."""

from pathlib import Path

from torch import Tensor

from snugfit.engine.optimizer import Optimizer
from snugfit.engine.ranks import Ranks
from snugfit.errors import SnugfitError
from snugfit.planner.plan import Plan
from snugfit.run.export import Export
from snugfit.run.folder import RunFolder
from snugfit.run.spec import JobSpec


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

"""Running a job in this process, as one of torchrun's, or in children that it starts."""

import logging

from snugfit.config import Config
from snugfit.distributed.ranks import Ranks
from snugfit.errors import OutOfMemoryError
from snugfit.launch.children import run_children
from snugfit.launch.rank import MakeObserver, release_memory, run_rank
from snugfit.launch.serialize import serialize_job
from snugfit.launch.torchrun import launched_ranks, run_launched
from snugfit.training.planning import default_ranks, local_device, use_expandable_segments

log = logging.getLogger(__name__)


def run_job(config: Config, make_observer: MakeObserver) -> None:
    launched = launched_ranks()
    if launched is not None and launched > 1:
        run_launched(config, make_observer)
        return
    count = launched or config.resources.ranks or default_ranks()
    while True:  # the run itself counts its retries, and ends them with another error
        try:
            if count == 1:
                use_expandable_segments()
                run_rank(config, Ranks(local_device()), make_observer)
            else:
                run_children(serialize_job(config, make_observer), count)
            return
        except OutOfMemoryError as error:
            log.warning("%s", str(error))  # a kept record must not keep the traceback's tensors
        finally:
            release_memory()

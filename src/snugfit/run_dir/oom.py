"""Running out of memory in spite of the plan. The count is on disk, so it outlasts the ranks."""

import json
import re
from pathlib import Path

import torch

from snugfit.errors import DoesNotFitError, OutOfMemoryError
from snugfit.run_dir.files import read_record, write_whole

MAX_OOM_RETRIES = 4

# CUDA, cuBLAS, NCCL and Triton allocate for themselves, and fail with errors of their own.
_SIGNS = re.compile(
    r"out[ _]?of[ _]?memory|_ALLOC(ATION)?_FAILED|cudaErrorMemoryAllocation|can't allocate memory"
    r"|Failed to (CUDA (host )?)?[cm]?alloc|std::bad_alloc",
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out, also if a library such as torch's compiler wrapped the error."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if not isinstance(error, RuntimeError):
        return False
    cause = error.__cause__
    return bool(_SIGNS.search(str(error))) or (cause is not None and is_out_of_memory(cause))


class OomRetries:
    """The count of retries since the run last got as far as a regular checkpoint."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> tuple[int, int | None]:
        """How many there were, and the peak of the plan that failed last."""
        noted = read_record(self._path, "times", "planned_bytes")
        return (noted["times"], noted["planned_bytes"]) if noted else (0, None)

    def note(self, times: int, planned_bytes: int, saved_step: int) -> DoesNotFitError:
        """Returns the error to raise: an OutOfMemoryError while another try is allowed."""
        if times > MAX_OOM_RETRIES:
            self.clear()
            return DoesNotFitError(
                f"The run ran out of memory {times} times, with ever tighter plans. Is another "
                f"process taking memory? The same command carries on from step {saved_step + 1}."
            )
        write_whole(self._path, json.dumps({"times": times, "planned_bytes": planned_bytes}))
        return OutOfMemoryError(
            f"Out of memory (retry {times} of {MAX_OOM_RETRIES}). "
            f"The run starts again from step {saved_step + 1}, with a tighter plan."
        )

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)

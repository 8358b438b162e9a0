"""Running out of memory in spite of the plan. The count is on disk, so it outlasts the ranks."""

import json
from pathlib import Path

import torch

from snugfit.errors import DoesNotFitError, OutOfMemoryError
from snugfit.run.files import write_whole

MOST_SHORTAGES = 4

# CUDA, cuBLAS, NCCL and Triton allocate for themselves, and fail with errors of their own.
_SIGNS = ("out of memory", "_ALLOC_FAILED", "can't allocate memory")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)


class Shortages:
    """Those since the run last got as far as a regular checkpoint."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> tuple[int, int | None]:
        """How many there were, and the peak of the plan that failed last."""
        if not self._path.exists():
            return 0, None
        noted = json.loads(self._path.read_text())
        return noted["times"], noted["planned_bytes"]

    def note(self, times: int, planned_bytes: int, saved_step: int) -> DoesNotFitError:
        """Returns the error to raise: an OutOfMemoryError while another try is allowed."""
        if times > MOST_SHORTAGES:
            self.clear()
            return DoesNotFitError(
                f"The run ran out of memory {times} times, with ever tighter plans. Is another "
                f"process taking memory? The same command carries on from step {saved_step + 1}."
            )
        write_whole(self._path, json.dumps({"times": times, "planned_bytes": planned_bytes}))
        return OutOfMemoryError(
            f"Out of memory (retry {times} of {MOST_SHORTAGES}). "
            f"The run starts again from step {saved_step + 1}, with a tighter plan."
        )

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)

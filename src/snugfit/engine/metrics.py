"""A step's metrics, and the time and memory that each phase of a run takes."""

import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from snugfit.planner.memory import CUDA_CONTEXT

STEP = "step"
"""The one span that is divided into phases. What falls in none of them keeps this name."""

_STATUS, _CLEAR = Path("/proc/self/status"), Path("/proc/self/clear_refs")
_RESET_PEAK = "5"


class Metrics:
    """Accumulates the metrics of one step, from whoever measures them."""

    def __init__(self) -> None:
        self._from_method: defaultdict[str, list[float]] = defaultdict(list)
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._weights: defaultdict[str, float] = defaultdict(float)
        self._counts: defaultdict[str, int] = defaultdict(int)

    def mean(self, name: str, value: float, weight: float = 1.0) -> None:
        """Report a metric whose reports are averaged."""
        if weight:
            self._sums[name] += value * weight
            self._weights[name] += weight

    def from_method(self, name: str, value: float) -> None:
        """Report a method's own metric. It takes the place of any other mean of that name."""
        self._from_method[name].append(value)

    def count(self, name: str, amount: int) -> None:
        """Report a metric whose reports are added up."""
        self._counts[name] += amount

    def take(self) -> dict[str, float]:
        """All metrics since the last call."""
        metrics = {name: total / self._weights[name] for name, total in self._sums.items()}
        metrics |= {name: sum(values) / len(values) for name, values in self._from_method.items()}
        metrics |= self._counts
        for collected in (self._sums, self._weights, self._counts, self._from_method):
            collected.clear()
        return metrics


class PhaseProfiler:
    """Seconds and peak memory by phase: resident bytes on a CPU, and with the context on a GPU."""

    def __init__(self, device: torch.device) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        """By phase, of the latest span."""
        self.peak_bytes = 0
        """Of the latest span. On a GPU, all that the allocator has reserved."""
        self.phase_bytes: defaultdict[str, int] = defaultdict(int)
        """The most so far. On a GPU only tensors, since memory stays reserved between phases."""
        self._device = device
        self._open: list[str] = []
        self._since = 0.0

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        """A step, or work between steps, such as a save. It leaves its peak readable."""
        self.seconds.clear()
        self.peak_bytes, self._open = 0, [name]
        self._restart()
        try:
            yield
            self._charge()
        finally:
            self._open = []

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Part of a step. Its time leaves out that of any phase inside it."""
        if self._open[:1] != [STEP]:
            yield
            return
        self._charge()
        self._restart()
        self._open.append(name)
        try:
            yield
            self._charge()
            self._restart()
        finally:
            self._open.pop()

    def _charge(self) -> None:
        device, name = self._device, self._open[-1]
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            used = torch.cuda.max_memory_allocated(device) + CUDA_CONTEXT
            held = torch.cuda.max_memory_reserved(device) + CUDA_CONTEXT
        else:
            used = held = host_peak_bytes()
        self.seconds[name] += time.perf_counter() - self._since
        self.phase_bytes[name] = max(self.phase_bytes[name], used)
        self.peak_bytes = max(self.peak_bytes, held)

    def _restart(self) -> None:
        self._since = time.perf_counter()
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            with suppress(OSError):  # elsewhere than on Linux, the peak is that of the whole run
                _CLEAR.write_text(_RESET_PEAK)


def host_peak_bytes() -> int:
    with suppress(OSError):
        for line in _STATUS.read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024

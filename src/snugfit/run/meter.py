"""Measuring the memory that this process really uses."""

import os
import resource
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

from snugfit.planner.memory import CUDA_CONTEXT

_STATUS, _CLEAR = Path("/proc/self/status"), Path("/proc/self/clear_refs")
_RESET_PEAK = "5"


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with suppress(OSError):  # elsewhere than on Linux, the peak is that of the whole run
            _CLEAR.write_text(_RESET_PEAK)


def peak_bytes(device: torch.device) -> int:
    """Since `reset_peak`: reserved bytes and the context on a GPU, else resident bytes."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) + CUDA_CONTEXT
    return host_peak_bytes()


def process_gpu_bytes() -> int | None:
    """All that this process holds on its GPU now, by the driver's count, if the driver tells."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError):
        for line in subprocess.run(query, capture_output=True, text=True).stdout.splitlines():
            process, mebibytes = map(int, line.split(","))
            if process == os.getpid():
                return mebibytes << 20
    return None


def host_peak_bytes() -> int:
    with suppress(OSError):
        for line in _STATUS.read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)

"""A user's own method: SFT that goes wrong on its last rank, as the variable FAULT says."""

import os
import re
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from snugfit.config import option
from snugfit.config.methods import SftOptions
from snugfit.methods.sft import Sft

FAULTY = f"{__file__}:Faulty"


@dataclass(frozen=True)
class FaultyOptions(SftOptions):
    mark: str = option("", "A file that is made when the fault strikes, so that it strikes once.")
    judge_api_key: str = option("", "A credential, such as a method that calls a service takes.")


class Faulty(Sft):
    Options = FaultyOptions

    def step(self, examples):
        fault, mark = os.environ.get("FAULT"), Path(self.options.mark)
        last = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
        if fault and last and self.step_number == 4 and not mark.exists():
            _strike(fault, mark)
        super().step(examples)


def _strike(fault, mark):
    if fault in ("raise", "spin"):  # as a reward that runs generated code might leave behind
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
    mark.touch()
    if fault == "memory":
        raise torch.OutOfMemoryError("CUDA out of memory.")
    if fault == "nccl":
        raise dist.DistBackendError("NCCL error\nLast error:\nFailed to CUDA calloc 10485760 bytes")
    if fault == "raise":
        raise ZeroDivisionError("the first cause")
    if fault == "sleep":
        time.sleep(120)
    used = int(resource.getrusage(resource.RUSAGE_SELF).ru_utime)
    resource.setrlimit(resource.RLIMIT_CPU, (used + 120, used + 120))
    re.fullmatch("(a+)+b", "a" * 64)  # runs on, and lets no other thread run

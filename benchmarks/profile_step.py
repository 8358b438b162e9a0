"""List the kernels that take the most time in one step of a workload, phase by phase.

    python benchmarks/profile_step.py rloo-8b [--tiny]

Without a GPU it lists PyTorch's operators, whose times include those of the operators they call.
"""

import argparse
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import workloads
from ours import train_options
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import snugfit
from snugfit.engine.metrics import PhaseProfiler
from snugfit.training.trainer import Trainer

PROFILED_STEP = 3
PHASES = ("generate", "score", "update", "optimizer")
ROWS = 20


class Kernels:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.launches: defaultdict[str, Counter[str]] = defaultdict(Counter)

    @contextmanager
    def recording(self, phase: str) -> Iterator[None]:
        kind = "CUDA" if torch.cuda.is_available() else "CPU"
        with profile(activities=[getattr(ProfilerActivity, kind)]) as recorded:
            yield
        # The raw events: the profiler's own tables take minutes for a rollout's.
        for event in recorded.profiler.kineto_results.events():
            if event.device_type() == getattr(DeviceType, kind):
                self.seconds[phase][event.name()] += event.duration_ns() / 1e9
                self.launches[phase][event.name()] += 1

    def show(self, figures: dict[str, Any]) -> None:
        """`figures` are those of a step that was not slowed by the profiler."""
        for phase, seconds in self.seconds.items():
            whole = figures[f"seconds/{phase}"]
            print(f"\n{phase}: {whole:.3f} s, of which kernels take {seconds.total():.3f} s")
            for name, own in seconds.most_common(ROWS):
                print(f"{own:8.3f} s {self.launches[phase][name]:8} x  {name[:110]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=workloads.WORKLOADS)
    parser.add_argument("--tiny", action="store_true", help="Shrink the job, for a dry run.")
    given, kernels = parser.parse_args(), Kernels()
    stock_step, stock_phase = Trainer.step, PhaseProfiler.phase

    @contextmanager
    def recorded_phase(profiler: PhaseProfiler, name: str) -> Iterator[None]:
        with (
            kernels.recording(name) if name in PHASES else nullcontext(),
            stock_phase(profiler, name),
        ):
            yield

    def step(trainer: Trainer, number: int) -> Any:
        with patch.object(
            PhaseProfiler, "phase", recorded_phase if number == PROFILED_STEP else stock_phase
        ):
            return stock_step(trainer, number)

    with tempfile.TemporaryDirectory() as scratch, patch.object(Trainer, "step", step):
        load = workloads.write(given.name, Path(scratch), given.tiny)
        options = train_options(load, Path(scratch), PROFILED_STEP)
        metrics = snugfit.train(load.method, random_weights=True, **options).metrics
    kernels.show(metrics[-2])


if __name__ == "__main__":
    main()

import mmap
from unittest.mock import patch

import pytest
import torch

from snugfit.engine import metrics as module
from snugfit.engine.metrics import STEP, PhaseProfiler

from support.footprint import MIB, needs_glibc
from support.jobs import train


def test_a_phase_has_its_own_time_and_only_a_step_is_divided():
    profiler, now = PhaseProfiler(torch.device("cpu")), [0]
    with patch.object(module.time, "perf_counter", lambda: now[0]):
        with profiler.span(STEP):
            now[0] += 1
            for _ in range(2):
                with profiler.phase("reward"):
                    now[0] += 10
                    with profiler.phase("score"):
                        now[0] += 100
        assert profiler.seconds == {STEP: 1, "reward": 20, "score": 200}
        with profiler.span("evaluate"), profiler.phase("score"):
            now[0] += 5
        assert profiler.seconds == {"evaluate": 5}


@needs_glibc
def test_a_peak_is_charged_to_the_phase_that_had_it():
    profiler = PhaseProfiler(torch.device("cpu"))
    with profiler.span(STEP):
        # Mapped, since malloc may keep what it frees, depending on what ran before.
        with profiler.phase("update"), mmap.mmap(-1, 300 * MIB) as memory:
            for start in range(0, len(memory), mmap.PAGESIZE):
                memory[start] = 1
        with profiler.phase("optimizer"):
            pass
    assert profiler.peak_bytes == profiler.phase_bytes["update"]
    assert profiler.phase_bytes["update"] - profiler.phase_bytes["optimizer"] > 250 * MIB


@needs_glibc
def test_the_peak_of_a_stretch_can_be_read_from_outside():
    """Rehearsals, and the tests of loading, rely on that."""
    profiler = PhaseProfiler(torch.device("cpu"))
    with profiler.span("load"):
        torch.ones(300 * MIB, dtype=torch.uint8)
    assert module.host_peak_bytes() >= profiler.phase_bytes["load"]


def test_the_phases_of_a_step_add_up_to_it(tiny, tmp_path):
    for line in train("ppo", tiny(), tmp_path).metrics:
        phases = [seconds for name, seconds in line.items() if name.startswith("seconds/")]
        assert len(phases) == 6
        assert sum(phases) == pytest.approx(line["step_seconds"])

"""Timing whole steps of `snugfit train` on a workload, with the planner's own choices."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from threading import Timer
from typing import Any, NamedTuple

import workloads
from floor import Group, floor_seconds, tower_seconds
from transformers import AutoConfig

from snugfit.models.shape import measure_shape

Line = dict[str, Any]


class Observed(NamedTuple):
    step_ends: list[float]
    """In seconds since the command began."""
    recompiles_after_step_2: int
    """Of blocks, and with a cold cache of Triton's kernels too."""
    kernels_compiled: int
    host_bytes: int


def measure(
    name: str, steps: int, flags: Sequence[str], timeout: int, *, warm: bool, tiny: bool
) -> Line:
    """Seconds are the median of the steps after the first, or those of the only step."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        load = workloads.write(name, folder, tiny)
        seen = _run([*_command(load, folder, steps), *flags], folder, timeout, warm, load)
        lines = _read(folder / "run" / "metrics.jsonl")
        plan = json.loads((folder / "run" / "plan.json").read_text())
        config = AutoConfig.from_pretrained(folder / "model")
        shape = measure_shape(config.get_text_config())
        floors = [floor_seconds(load, shape, step) for step in _lengths(load, folder)]
        if load.image_side:
            floors = [floor | {"images": tower_seconds(load, config)} for floor in floors]

    phase, ends, timed = load.only_phase, seen.step_ends, lines[1:] or lines
    seconds = [after - before for before, after in pairwise(ends)]  # with what lies between steps
    if phase or not seconds:
        seconds = [line[f"seconds/{phase}" if phase else "step_seconds"] for line in timed]
    phases = [key for key in lines[-1] if key.startswith("seconds/")]
    planned = plan["phase_seconds"][phase] if phase else plan["step_seconds"]
    return {
        "hardware": plan["hardware"],
        "step_seconds": median(seconds),
        "planned_seconds": None if load.mean_completion else planned,
        "floor_seconds": fmean(f[phase] if phase else sum(f.values()) for f in floors),
        "each_step": [round(each, 3) for each in seconds],
        "phases": {key: round(median(line[key] for line in timed), 3) for key in phases},
        "planned_phases": plan["phase_seconds"],
        "first_step_seconds": ends[0],
        "recompiles_after_step_2": seen.recompiles_after_step_2,
        "kernels_compiled": seen.kernels_compiled,
        "peak_bytes": max(line["peak_bytes"] for line in lines),
        "planned_bytes": plan["peak_bytes"],
        "capacity_bytes": plan["capacity_bytes"],
        "host_bytes": seen.host_bytes,
        "planned_host_bytes": plan["host_bytes"],
        "logprob_gap": lines[-1].get("logprob_gap"),
        "choices": plan["choices"],
    }


def train_options(load: workloads.Workload, folder: Path, steps: int) -> dict[str, Any]:
    options = load.options(str(folder / "model")) | {
        "tokenizer": folder / "tokenizer",
        "data": folder / "data.jsonl",
        "output": folder / "run",
        "steps": steps,
        "save_every": 0,
    }
    if load.mean_completion:
        options["log_samples"] = -1  # their lengths give the floor
    if load.online and "reward_model" not in options:
        options["reward"] = f"{workloads.__file__}:reward"
    return options


def _command(load: workloads.Workload, folder: Path, steps: int) -> list[str]:
    flags = workloads.as_flags(train_options(load, folder, steps))
    return [sys.executable, "-m", "snugfit", "train", load.method, "--random-weights", *flags]


def _run(
    command: list[str], folder: Path, timeout: int, warm: bool, load: workloads.Workload
) -> Observed:
    environment = os.environ | {"TORCH_LOGS": "recompiles"}
    if load.memory_gib:  # a job's limit on the host, as the planner finds it
        environment["SLURM_MEM_PER_NODE"] = str(load.memory_gib[1] << 10)
    if not warm:
        environment["SNUGFIT_CACHE"] = f"{folder}/cache"
        environment["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/inductor"
        environment["TRITON_CACHE_DIR"] = f"{folder}/triton"
    start, ends, compiles = time.time(), [], 0
    with subprocess.Popen(
        command, stdout=sys.stderr, stderr=subprocess.PIPE, text=True, env=environment
    ) as run:
        timer = Timer(timeout, run.kill)
        timer.daemon = True
        timer.start()
        for line in run.stderr or ():
            if re.match(r"step \d+/", line):
                ends.append(time.time() - start)
            compiles += len(ends) >= 2 and "Recompiling function" in line
            if "[__recompiles]" not in line or len(ends) >= 2:
                print(f"{time.time() - start:6.1f} s  {line}", end="", file=sys.stderr)
        timer.cancel()
        _, status, usage = os.wait4(run.pid, 0)
        run.returncode = os.waitstatus_to_exitcode(status)
    if run.returncode and time.time() - start >= timeout:
        raise subprocess.TimeoutExpired(command, timeout)
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, command)
    kernel_times = [path.stat().st_mtime - start for path in folder.glob("triton/*/*.cubin")]
    compiles += sum(ends[1] < seconds for seconds in kernel_times) if len(ends) > 1 else 0
    return Observed(ends, compiles, len(kernel_times), usage.ru_maxrss << 10)


def _lengths(load: workloads.Workload, folder: Path) -> list[list[Group]]:
    """Step by step: what was sampled if it stops at random, or else the data."""
    if not load.mean_completion:
        groups = []
        for row in _read(folder / "data.jsonl"):
            prompt, *responses = (len(text.split()) for key, text in row.items() if key != "image")
            lengths = [words + 1 for words in responses]
            lengths = lengths or [load.response[1]] * load.samples_per_prompt
            groups.append(Group(load.before_prompt + prompt, lengths))
        size = load.rows_per_step
        return [groups[start : start + size] for start in range(0, len(groups), size)]
    steps: dict[int, dict[str, Group]] = defaultdict(dict)
    for sample in _read(folder / "run" / "samples.jsonl"):
        step, empty = steps[sample["step"]], Group(len(sample["prompt_ids"]), [])
        step.setdefault(sample["prompt"], empty).responses.append(len(sample["completion_ids"]))
    sampled = [list(groups.values()) for groups in steps.values()]
    return sampled[1:] or sampled


def _read(path: Path) -> list[Line]:
    return [json.loads(line) for line in path.read_text().splitlines()]

"""Time whole steps of `snugfit train` on the workloads, with the planner's own choices.

    python benchmarks/speed.py grpo-1.5b sft-8b [--steps 5] [--warm] [--tiny] [-- SNUGFIT FLAGS]

Prints one JSON line for each. Seconds a step is the median of the steps after the first.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workloads

GIB = 1 << 30


def command(name: str, folder: Path, steps: int, tiny: bool) -> list[str]:
    load = workloads.write(name, folder, tiny)
    options = {
        "model": folder / "model",
        "tokenizer": folder / "tokenizer",
        "data": folder / "data.jsonl",
        "output": folder / "run",
        "steps": steps,
        "save-every": 0,
        "batch-size": load.rows_per_step,
        "lora-rank": load.lora_rank,
        "max-prompt-tokens": load.limits[0],
        "max-response-tokens": load.limits[1],
    }
    if load.online:
        options["samples-per-prompt"] = load.samples_per_prompt
        options["reward"] = f"{workloads.__file__}:reward"
    flags = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    return [sys.executable, "-m", "snugfit", "train", load.method, "--random-weights", *flags]


def measure(name: str, given: argparse.Namespace, more: list[str]) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        metrics = folder / "run" / "metrics.jsonl"
        cold = {
            "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor",
            "TRITON_CACHE_DIR": f"{scratch}/triton",
        }
        arguments = command(name, folder, given.steps, given.tiny) + more
        environment = os.environ | ({} if given.warm else cold)
        start = time.monotonic()
        with subprocess.Popen(arguments, stdout=sys.stderr, env=environment) as run:
            while run.poll() is None and not metrics.exists():
                time.sleep(0.1)
            first_step = time.monotonic() - start
        if run.returncode:
            raise SystemExit(f"{name} failed with status {run.returncode}")
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
        plan = json.loads((folder / "run" / "plan.json").read_text())
    return {
        "workload": name,
        "hardware": plan["hardware"],
        "step_seconds": round(statistics.median(line["step_seconds"] for line in lines[1:]), 3),
        "planned_seconds": round(plan["step_seconds"], 3),
        "each_step": [round(line["step_seconds"], 2) for line in lines],
        "first_step_seconds": round(first_step, 1),
        "peak_gib": round(max(line["peak_bytes"] for line in lines) / GIB, 2),
        "planned_gib": round(plan["peak_bytes"] / GIB, 2),
        "logprob_gap": lines[-1].get("logprob_gap"),
    }


def main() -> None:
    own, more = sys.argv[1:], []
    if "--" in own:
        own, more = own[: own.index("--")], own[own.index("--") + 1 :]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=workloads.WORKLOADS)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--warm", action="store_true", help="Keep the compile cache.")
    parser.add_argument("--tiny", action="store_true", help="Shrink the model, for a dry run.")
    given = parser.parse_args(own)
    for name in given.names:
        print(json.dumps(measure(name, given, more)), flush=True)


if __name__ == "__main__":
    main()

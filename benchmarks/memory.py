"""Hold plans to measurements: `snugfit rehearse` on each job, and a table of the results.

    python benchmarks/memory.py [PART OF A NAME ...] [--keep FILE] [--same-experts]

Jobs run side by side as far as their plans fit this GPU and this host together.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import psutil
from jobs import JOBS, Job, with_same_experts
from results import local_card
from workloads import as_flags

GIB = 1 << 30
Report = dict[str, Any]


def snugfit(command: str, job: Job) -> Report:
    flags = as_flags(job.options)
    arguments = [sys.executable, "-m", "snugfit", command, job.method, *flags, "--json"]
    start = time.monotonic()
    done = subprocess.run(arguments, capture_output=True, text=True)
    report = json.loads(done.stdout) if done.stdout else {"error": done.stderr[-3000:]}
    return report | {"wall_seconds": time.monotonic() - start}


def rehearse_all(jobs: dict[str, Job], keep: Path | None) -> None:
    query = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    gpu_room = int(subprocess.check_output(query).split()[0]) << 20
    host_room = psutil.virtual_memory().available
    running: dict[Future[Report], str] = {}
    with ThreadPoolExecutor(len(jobs)) as pool:
        plans = dict(
            zip(jobs, pool.map(lambda job: snugfit("plan", job), jobs.values()), strict=True)
        )

        def share(*names: str) -> float:
            """Of this GPU or of this host, whichever they would fill more."""
            chosen = [plans[name] for name in names]
            host = sum(plan["host_bytes"] / int(plan["hardware"].split("x")[0]) for plan in chosen)
            return max(host / host_room, sum(plan["peak_bytes"] for plan in chosen) / gpu_room)

        waiting = sorted(jobs, key=share, reverse=True)
        while waiting or running:
            for name in list(waiting):
                if not running or share(*running.values(), name) < 1:
                    running[pool.submit(snugfit, "rehearse", jobs[name])] = name
                    waiting.remove(name)
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                report = future.result() | {"job": running.pop(future), "card": local_card()}
                print(table_row(report), flush=True)
                if keep:
                    with keep.open("a") as file:
                        print(json.dumps(report), file=file)


def table_row(report: Report) -> str:
    if not report.get("passed"):
        return f"| {report['job']} | failed: {report.get('overflowed') or report.get('error')} |"
    keys = (
        "capacity_bytes",
        "peak_bytes",
        "measured_peak_bytes",
        "host_bytes",
        "measured_host_bytes",
    )
    capacity, planned, measured, *host = (f"{report[key] / GIB:.1f}" for key in keys)
    margin = f"{report['peak_bytes'] / report['measured_peak_bytes'] - 1:+.1%}"
    return f"| {' | '.join([report['job'], capacity, planned, measured, margin, *host])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="Run the jobs whose names hold one of these.")
    parser.add_argument(
        "--keep", metavar="FILE", type=Path, help="Append each whole report, as JSON."
    )
    parser.add_argument(
        "--same-experts", action="store_true", help="Route every token to the same experts."
    )
    given = parser.parse_args()
    jobs = {k: v for k, v in JOBS.items() if not given.parts or any(p in k for p in given.parts)}
    print("| Job | Card | Planned | Measured | Plan over measured | Host planned | Host measured |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        if given.same_experts:
            jobs = {
                f"{name}, same experts": with_same_experts(job, Path(tempfile.mkdtemp(dir=scratch)))
                for name, job in jobs.items()
            }
        rehearse_all(jobs, given.keep)


if __name__ == "__main__":
    main()

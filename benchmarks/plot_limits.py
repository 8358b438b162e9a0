"""Plot a workload's speed against its memory limit, from the lines that speed.py has kept.

    python benchmarks/speed.py sft-8b --keep limits.jsonl
    for limit in 8 16 24 40; do
        python benchmarks/speed.py sft-8b --keep limits.jsonl --trl none --warm \\
            -- --memory-limit ${limit}GiB
    done
    python benchmarks/plot_limits.py limits.jsonl sft-8b limits.svg

Needs matplotlib.
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

GIB = 1 << 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kept", type=Path)
    parser.add_argument("workload")
    parser.add_argument("picture", type=Path)
    given = parser.parse_args()
    lines = [json.loads(line) for line in given.kept.read_text().splitlines()]
    lines = [line for line in lines if line["workload"] == given.workload and "failure" not in line]
    own = {
        line["capacity_bytes"] / GIB: line["step_seconds"]
        for line in lines
        if line["trainer"] == "snugfit"
    }
    if not own:
        parser.error(f"{given.kept} has no run of snugfit on {given.workload}")

    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*sorted(own.items()), strict=True), marker="o", label="snugfit")
    if peer := [line["step_seconds"] for line in lines if line["trainer"] == "trl"]:
        axes.axhline(min(peer), color="grey", linestyle="--", label="TRL's best, with no limit")
    axes.set(title=given.workload, xlabel="--memory-limit, GiB", ylabel="seconds a step")
    axes.set(xlim=(0, None), ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(given.picture)


if __name__ == "__main__":
    main()

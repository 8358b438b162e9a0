"""Keep the GPU figures in results.jsonl, and write the manual's tables from it.

    python benchmarks/results.py [FILE ...]

Each FILE holds what `speed.py`, `memory.py` or `agent.py` wrote with `--keep`. Run this at the
commit that was measured. A measurement replaces the earlier one of the same job.
"""

import argparse
import json
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results.jsonl"
PAGES = (ROOT / "docs/memory.md", ROOT / "docs/performance.md")
GIB = 1 << 30
PEERS = {"trl": "TRL", "unsloth": "Unsloth"}

Line = dict[str, Any]
Row = dict[str, str]

_TABLE = re.compile(r"(<!-- results: (\w+) -->\n)(?:\|.*\n)*")
_SECONDS = ("step_seconds", "planned_seconds", "floor_seconds", "first_step_seconds")
_SECONDS += ("instant_seconds", "slow_seconds", "less_waiting")
_BYTES = ("peak_bytes", "planned_bytes", "capacity_bytes", "host_bytes", "planned_host_bytes")


def read(path: Path = RESULTS) -> list[Line]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def local_card() -> str:
    """Asked of the driver, since a CUDA context here would take memory from the measured job."""
    if not shutil.which("nvidia-smi"):
        return "CPU"
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
    return re.sub(r"^NVIDIA | \d+GB.*", "", subprocess.check_output(query, text=True).strip())


def as_result(kept: Line, commit: str) -> Line:
    """In every result, `peak_bytes` and `host_bytes` are the measured ones."""
    if "job" in kept:
        names = {"kind": "rehearsal", "name": kept["job"]}
        kept = kept | {
            "planned_bytes": kept["peak_bytes"],
            "planned_host_bytes": kept["host_bytes"],
            "peak_bytes": kept["measured_peak_bytes"],
            "host_bytes": kept["measured_host_bytes"],
            "step_seconds": None,
        }
    elif "slow_seconds" in kept:
        names = {"kind": "episodes", "name": "agent"}
    else:
        variant = kept.get("settings") or " ".join(kept.get("flags", ()))
        names = {"kind": kept["trainer"], "name": kept["workload"], "variant": variant}
        names |= {"warm": True} if kept.get("warm") else {}
    figures = {key: round(kept[key], 3) for key in (*_SECONDS, *_BYTES) if kept.get(key)}
    return names | {"commit": commit, "card": kept["card"]} | figures


def merged(results: list[Line], newer: list[Line]) -> list[Line]:
    by_job = {(r["kind"], r["name"], r.get("variant")): r for r in (*results, *newer)}
    return list(by_job.values())


def _number(value: float | None, unit: float = 1) -> str:
    if value is None:
        return "–"
    return f"{value / unit:.1f}" if unit == GIB else f"{value:#.3g}".rstrip(".")


def _over(line: Line, planned: str, measured: str) -> str:
    return f"{line[planned] / line[measured] - 1:+.1%}" if planned in line else "–"


def _origin(line: Line) -> Row:
    return {"Card, commit": f"{line['card']}, {line['commit']}"}


def _memory(line: Line) -> Row:
    return {
        "Planned": _number(line["planned_bytes"], GIB),
        "Measured": _number(line["peak_bytes"], GIB),
        "Plan over measured": _over(line, "planned_bytes", "peak_bytes"),
        "Host planned": _number(line["planned_host_bytes"], GIB),
        "Host measured": _number(line.get("host_bytes"), GIB),
    }


def _rehearsals(results: list[Line]) -> Iterator[Row]:
    for line in sorted((r for r in results if r["kind"] == "rehearsal"), key=lambda r: r["name"]):
        limit = {"Limit": _number(line["capacity_bytes"], GIB)}
        yield {"Job": line["name"]} | limit | _memory(line) | _origin(line)


def _runs(results: list[Line]) -> Iterator[Row]:
    for line in (r for r in results if r["kind"] == "snugfit"):
        name = {"Workload": f"`{line['name']} {line['variant']}".rstrip() + "`"}
        seconds = {"Planned seconds over measured": _over(line, "planned_seconds", "step_seconds")}
        yield name | _memory(line) | seconds | _origin(line)


def _speed(results: list[Line]) -> Iterator[Row]:
    for line in (r for r in results if r["kind"] == "snugfit" and not r["variant"]):
        peers = [r for r in results if r["kind"] in PEERS and r["name"] == line["name"]]
        peer = min(peers, key=lambda r: r["step_seconds"], default={})
        theirs = peer.get("step_seconds")
        seconds, floor = line["step_seconds"], line.get("floor_seconds")
        first = line.get("first_step_seconds")
        yield {
            "Workload": f"`{line['name']}`",
            "Seconds a step": _number(seconds),
            "Fastest peer": f"{PEERS[peer['kind']]} {_number(theirs)}" if peer else "–",
            "Times as fast": f"{theirs / seconds:.1f}" if theirs else "–",
            "Share of the floor": f"{floor / seconds:.0%}" if floor else "–",
            "Seconds to step 1": f"{first:.0f}{', warm' * ('warm' in line)}" if first else "–",
        } | _origin(line)


def _limits(results: list[Line]) -> Iterator[Row]:
    for line in (r for r in results if (r["kind"], r["name"]) == ("snugfit", "sft-8b")):
        limit = {"`--memory-limit`": line["variant"].removeprefix("--memory-limit ") or "None"}
        yield limit | {"Seconds a step": _number(line["step_seconds"])} | _origin(line)


def _episodes(results: list[Line]) -> Iterator[Row]:
    for line in (r for r in results if r["kind"] == "episodes"):
        yield {
            "Workload": f"`{line['name']}`",
            "With instant replies": _number(line["instant_seconds"]),
            "With slow ones": _number(line["slow_seconds"]),
            "The longest episode's waits": _number(line["slow_seconds"] - line["less_waiting"]),
            "Planned memory over measured": _over(line, "planned_bytes", "peak_bytes"),
        } | _origin(line)


TABLES: dict[str, Callable[[list[Line]], Iterator[Row]]] = {
    "rehearsals": _rehearsals,
    "runs": _runs,
    "speed": _speed,
    "limits": _limits,
    "episodes": _episodes,
}


def with_tables(page: str, results: list[Line]) -> str:
    def table(marker: re.Match[str]) -> str:
        rows = list(TABLES[marker[2]](results))
        rule = ["---", *["--:"] * (len(rows[0]) - 2), "---"]
        lines = [rows[0].keys(), rule, *(row.values() for row in rows)]
        return marker[1] + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)

    return _TABLE.sub(table, page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--commit", default="HEAD", help="The one that was measured.")
    given = parser.parse_args()
    query = ["git", "-C", str(ROOT), "rev-parse", "--short=7", given.commit]
    commit = subprocess.check_output(query, text=True).strip()
    kept = [line for file in given.files for line in read(file)]
    finished = [line for line in kept if line.get("passed", "peak_bytes" in line)]
    results = merged(read(), [as_result(line, commit) for line in finished])
    RESULTS.write_text("".join(json.dumps(result) + "\n" for result in results))
    for page in PAGES:
        page.write_text(with_tables(page.read_text(encoding="utf-8"), results), encoding="utf-8")


if __name__ == "__main__":
    main()

"""How the time and the private memory of loading data grow with the number of rows.

    python benchmarks/data_scaling.py [--rows 100000 1000000] [--tokenizer NAME]

Each size is loaded in a fresh process with an empty cache, and then again from that cache.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

WORDS = ("sun", "rain", "river", "stone", "green", "quiet", "walks", "under", "seven", "light")
SECONDS_BETWEEN_SAMPLES = 0.5


def write_rows(path: Path, count: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            prompt, completion = (" ".join(rng.choices(WORDS, k=4)) for _ in range(2))
            row = {"prompt": f"{number} {prompt}", "completion": f" {completion}"}
            print(json.dumps(row), file=file)


def private_bytes() -> int:
    """Resident pages that no file backs. Mapped tokens are shared, and the system can drop them."""
    process = psutil.Process()
    memory = process.memory_info()
    total = memory.rss - memory.shared
    for worker in process.children():
        with suppress(psutil.Error):
            total += worker.memory_full_info().uss
    return total


def cpu_seconds() -> float:
    """With those of the workers that have ended."""
    return sum(os.times()[:4])


def measure(path: str, tokenizer_name: str) -> dict[str, float]:
    from transformers import AutoTokenizer

    from snugfit.data.load import DataLoader, load_examples
    from snugfit.data.overlong import Limits
    from snugfit.data.render import Renderer
    from snugfit.data.tokenising import Recipe

    renderer = Renderer(AutoTokenizer.from_pretrained(tokenizer_name))
    before = peak = private_bytes()
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(SECONDS_BETWEEN_SAMPLES):
            peak = max(peak, private_bytes())

    def prepare_first_step() -> int:
        examples = load_examples([path], Recipe("responses", Limits(64, 64)), renderer)
        examples.fingerprint()
        assert all(example.responses for example in DataLoader(examples, 8, 0).of_step(1))
        return len(examples)

    threading.Thread(target=watch, daemon=True).start()
    wall, cpu = time.perf_counter(), cpu_seconds()
    rows = prepare_first_step()
    wall, cold = time.perf_counter() - wall, cpu_seconds()
    prepare_first_step()
    done.set()
    return {
        "rows": rows,
        "wall_seconds": wall,
        "cpu_seconds": cold - cpu,
        "cached_cpu_seconds": cpu_seconds() - cold,
        "private_mib_before": before / 2**20,
        "private_mib_peak": max(peak, private_bytes()) / 2**20,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.measure:
        figures = measure(given.measure, given.tokenizer)
        print(json.dumps({name: round(value, 2) for name, value in figures.items()}))
        return
    for count in given.rows:
        with tempfile.TemporaryDirectory() as folder:
            write_rows(path := Path(folder, "rows.jsonl"), count)
            command = [sys.executable, __file__, "--measure", path, "--tokenizer", given.tokenizer]
            subprocess.run(command, env=os.environ | {"SNUGFIT_CACHE": folder}, check=True)


if __name__ == "__main__":
    main()

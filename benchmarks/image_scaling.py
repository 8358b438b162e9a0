"""How the host's memory grows with the number of images.

    python benchmarks/image_scaling.py [--images 1000 10000] [--held]

Each size is one epoch of `snugfit train sft` on the CPU, with a tiny Qwen3-VL, small images and an
empty cache. `--held` puts the images into the rows, as data URLs.
"""

import argparse
import base64
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workloads

ROWS_A_STEP = 50


def write_rows(folder: Path, count: int, side: int, held: bool) -> None:
    with (folder / "data.jsonl").open("w") as file:
        for number in range(count):
            image = workloads.write_image(folder, number, side)
            if held:
                content = base64.b64encode((folder / image).read_bytes()).decode()
                image = f"data:image/jpeg;base64,{content}"
            print(json.dumps({"prompt": "w5 w6", "completion": "w7", "image": image}), file=file)


def measure(folder: Path, count: int, held: bool) -> dict[str, float]:
    load = workloads.write("sft-images", folder, tiny=True)
    write_rows(folder, count, load.image_side, held)
    options = {name: folder / name for name in ("model", "tokenizer", "output")}
    options |= {"data": folder / "data.jsonl", "batch_size": ROWS_A_STEP, "save_every": 0}
    command = [sys.executable, "-m", "snugfit", "train", "sft", "--random-weights"]
    environment = os.environ | {"SNUGFIT_CACHE": f"{folder}/cache", "CUDA_VISIBLE_DEVICES": ""}
    start = time.perf_counter()
    run = subprocess.Popen(
        command + workloads.as_flags(options), stdout=sys.stderr, env=environment
    )
    _, status, usage = os.wait4(run.pid, 0)
    if status:
        sys.exit(f"The run on {count} images failed.")
    seconds = round(time.perf_counter() - start)
    return {"images": count, "seconds": seconds, "peak_resident_mib": usage.ru_maxrss >> 10}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, nargs="+", default=[1_000, 10_000])
    parser.add_argument("--held", action="store_true")
    given = parser.parse_args()
    for count in given.images:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measure(Path(folder), count, given.held)), flush=True)


if __name__ == "__main__":
    main()

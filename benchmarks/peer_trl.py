"""Time TRL on one workload, and print one JSON line.

    python benchmarks/peer_trl.py dpo-8b --micro-batch 2 --set use_liger_kernel=true

Weights are bfloat16, TRL's fastest and smallest setting. `--set` takes any field of TRL's config.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
import trl
import workloads
from datasets import Dataset, Image
from peft import LoraConfig
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    TrainerCallback,
)

from snugfit.planner.memory import CUDA_CONTEXT

TRAINERS = {"sft": "SFT", "dpo": "DPO", "grpo": "GRPO", "rloo": "RLOO"}
DECODER_LAYERS = r".*language_model.*_proj"
"""The tower stays frozen, as it does in snugfit."""
QUIET = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.time())
        print(f"TRL has ended step {len(self.ends)}", file=sys.stderr, flush=True)

    @property
    def seconds(self) -> list[float]:
        """Of each step after the first."""
        return [after - before for before, after in pairwise(self.ends)]


def with_images(rows: list[dict[str, Any]], folder: Path, tokenizer: Any) -> tuple[Dataset, Any]:
    """The rows as TRL's vision data, and their processor: with torchvision, if that is there."""

    class ImagesOnly(transformers.Qwen3VLProcessor):
        def check_argument_for_proper_class(self, *_: object) -> None:
            """A dry run has no torchvision, and so no video processor."""

    for row in rows:
        row["prompt"] = [{"role": "user", "content": row["prompt"]}]
        row["completion"] = [{"role": "assistant", "content": row["completion"].strip()}]
        row["image"] = str(folder / row["image"])
    images = transformers.Qwen2VLImageProcessor.from_pretrained(folder / "model")
    processor = ImagesOnly(images, tokenizer, None, chat_template=tokenizer.chat_template)
    return Dataset.from_list(rows).cast_column("image", Image()), processor


def train(given: argparse.Namespace, folder: Path, clock: Clock) -> float:
    """Returns the seconds spent on writing the workload, which are not TRL's."""
    start = time.time()
    load = workloads.write(given.name, folder, given.tiny)
    writing = time.time() - start
    gpu = torch.cuda.is_available()
    with torch.device("cuda" if gpu else "cpu"):
        kind = AutoModelForImageTextToText if load.image_side else AutoModelForCausalLM
        model = kind.from_config(
            AutoConfig.from_pretrained(folder / "model"),
            dtype=torch.bfloat16,
            attn_implementation=given.attention,
        )
    sequences = load.rows_per_step * load.samples_per_prompt
    micro_batch = min(given.micro_batch, sequences)
    settings: dict[str, Any] = QUIET | {
        "output_dir": str(folder / "out"),
        "max_steps": given.steps,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": sequences // micro_batch,
        "use_cpu": not gpu,
    }
    more: dict[str, Any] = {}
    if load.online:
        settings["num_generations"] = load.samples_per_prompt
        settings["max_completion_length"] = load.response[1]
        more["reward_funcs"] = workloads.reward
    else:
        settings["max_length"] = sum(load.limits)
    if load.method != "sft":
        settings["beta"] = load.beta
    if load.lora_rank:
        targets = DECODER_LAYERS if load.image_side else "all-linear"
        more["peft_config"] = LoraConfig(
            r=load.lora_rank, target_modules=targets, task_type="CAUSAL_LM"
        )
    settings |= {key: json.loads(value) for key, value in (s.split("=", 1) for s in given.set)}

    rows = [json.loads(line) for line in (folder / "data.jsonl").read_text().splitlines()]
    data, processor = Dataset.from_list(rows), AutoTokenizer.from_pretrained(folder / "tokenizer")
    if load.image_side:
        data, processor = with_images(rows, folder, processor)
    getattr(trl, f"{TRAINERS[load.method]}Trainer")(
        model=model,
        args=getattr(trl, f"{TRAINERS[load.method]}Config")(**settings),
        train_dataset=data,
        processing_class=processor,
        callbacks=[clock],
        **more,
    ).train()
    return writing


def main() -> None:
    names = [name for name, load in workloads.WORKLOADS.items() if load.method in TRAINERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=names)
    parser.add_argument("--micro-batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=1 + workloads.STEPS)
    parser.add_argument("--attention", default="sdpa")
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=JSON")
    parser.add_argument("--tiny", action="store_true", help="Shrink the job, for a dry run.")
    given, clock = parser.parse_args(), Clock()
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        writing = train(given, Path(scratch), clock)
    peak = torch.cuda.max_memory_reserved() + CUDA_CONTEXT if torch.cuda.is_available() else None
    result = {
        "step_seconds": statistics.median(clock.seconds),
        "each_step": [round(each, 3) for each in clock.seconds],
        "first_step_seconds": clock.ends[0] - psutil.Process().create_time() - writing,
        "peak_bytes": peak,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()

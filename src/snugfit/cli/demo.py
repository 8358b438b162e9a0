"""`snugfit demo`: GRPO teaches a small chat model to answer sums briefly."""

import random
import re
from functools import partial
from statistics import mean
from typing import Any

from rich.table import Table

from snugfit.api import Result, train
from snugfit.config.keywords import Keywords
from snugfit.models.source import ModelSource
from snugfit.run_dir.folder import RunFolder
from snugfit.terminal.console import results
from snugfit.text import printable

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LIMIT = 12
_HELD_OUT = 48
_SHOWN = 5


def right(completions: list[Any], total: list[int], **_: Any) -> list[float]:
    """1 if the last number is the sum."""
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [
        float(found[-1:] == [str(wanted)]) for found, wanted in zip(numbers, total, strict=True)
    ]


def stopped(stop_ids: list[int], completion_ids: list[list[int]], **_: Any) -> list[float]:
    """1 if the answer ended by itself, within the limit."""
    return [float(ids[-1] in stop_ids) for ids in completion_ids]


def task_options() -> Keywords:
    """What `snugfit.train("grpo", ...)` takes, less the output."""
    return {
        "model": _MODEL,
        "data": _sums()[_HELD_OUT:],
        "ranks": 1,
        "steps": 30,
        "batch_size": 4,  # with 2, a few hard sums decide the reward of the last steps
        "samples_per_prompt": 8,
        "max_prompt_tokens": 48,
        "max_response_tokens": _LIMIT,
        "lora_rank": 16,
        "lora_alpha": 32,
        "lr": 1e-4,
        "reward": [right, partial(stopped, ModelSource.find(_MODEL).stop_ids())],
        "reward_weights": [0.5, 0.5],
    }


def judged_options() -> Keywords:
    return {"eval_data": _sums()[:_HELD_OUT], "eval_samples": 1}


def run_demo(output: str, seed: int) -> None:
    result = train("grpo", **task_options() | judged_options() | {"output": output, "seed": seed})
    if "initial_eval_reward" in result.metrics[0]:  # unless an earlier snugfit began this run
        _show(result)
    rewards = [line["reward"] for line in result.metrics]
    results.print(
        f"\nTraining reward: {mean(rewards[:5]):.2f} over the first five steps, "
        f"{mean(rewards[-5:]):.2f} over the last five."
    )
    results.print(
        "The model mostly learns brevity, not arithmetic: it knew most of these sums, "
        f"and now it says them within {_LIMIT} tokens and stops."
    )
    results.print(f"The adapter is in {result.model}, and the report in {result.report}")


def _sums() -> list[dict[str, Any]]:
    system = {"role": "system", "content": "Be brief."}
    rows = [
        {"prompt": [system, {"role": "user", "content": f"What is {a} + {b}?"}], "total": a + b}
        for a in range(20)
        for b in range(20)
    ]
    random.Random(0).shuffle(rows)
    return rows


def _show(result: Result) -> None:
    """Both evaluations draw one sample for each question, with the same random numbers."""
    table = Table(f"{_HELD_OUT} held-out sums", "before", "after", box=None, pad_edge=False)
    samples = list(RunFolder(result.output).read_eval_samples())
    for pair in zip(samples[:_SHOWN], samples[-_HELD_OUT:], strict=False):
        texts = (printable(one["completion"]) + ("" if one["finished"] else "…") for one in pair)
        table.add_row(pair[0]["prompt"][-1]["content"], *(" ".join(t.split()) for t in texts))
    table.add_row()
    first, last = result.metrics[0], result.metrics[-1]
    for name in ("right", "stopped", "score"):
        key = "eval_reward" if name == "score" else f"eval_reward/{name}"
        table.add_row(name, f"{first['initial_' + key]:.2f}", f"{last[key]:.2f}")
    results.print()
    results.print(table, soft_wrap=False)

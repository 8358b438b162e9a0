"""`snugfit demo`: GRPO teaches a small chat model to answer sums briefly."""

import random
import re
from collections.abc import Callable
from functools import partial
from statistics import mean
from typing import Any

import numpy as np
from rich.table import Table

from snugfit.api import train
from snugfit.config.keywords import Keywords
from snugfit.config.load import build_config
from snugfit.config.methods import GrpoOptions
from snugfit.data.load import load_data
from snugfit.distributed.ranks import Ranks
from snugfit.job.prepare import policy_renderer
from snugfit.job.spec import resolve_job
from snugfit.launch.rank import sharing_the_cores
from snugfit.models.source import ModelSource
from snugfit.rewards.completions import Completion, decode_groups
from snugfit.rollout.sampling import SamplingParams
from snugfit.terminal.console import results
from snugfit.text import printable
from snugfit.training.models import load_models, make_sampler
from snugfit.training.planning import local_device, plan_ahead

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


def run_demo(output: str, seed: int) -> None:
    options = task_options() | {"output": output, "seed": seed}
    result = train("grpo", **options)
    questions = options | {"data": _sums()[:_HELD_OUT]}
    with sharing_the_cores():
        before, after = _answers(questions), _answers(questions | {"model": result.model})

    _show(before, after)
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


def _answers(options: Keywords) -> list[Completion]:
    """One sample for each question, drawn as in training and with the same numbers each time."""
    spec = resolve_job(build_config("grpo", GrpoOptions, options))
    renderer = policy_renderer(spec)
    prompts, _ = load_data(spec.config, renderer)
    plan = plan_ahead(spec, None, None)
    sampler = make_sampler(spec, load_models(spec, plan, Ranks(local_device())))
    assert sampler is not None
    params = SamplingParams(stop_ids=renderer.stop_ids)
    batch = sampler.sample(prompts, 1, params, np.random.default_rng(0))
    return [completion for (completion,) in decode_groups(batch, renderer)]


def _show(before: list[Completion], after: list[Completion]) -> None:
    table = Table(f"{len(before)} held-out sums", "before", "after", box=None, pad_edge=False)
    stop_ids = ModelSource.find(_MODEL).stop_ids()
    scores: dict[str, Callable[[Completion], float]] = {
        "right": lambda answer: right([answer.content], [answer.example.columns["total"]])[0],
        "stopped": lambda answer: answer.ids[-1] in stop_ids,
        "score": lambda answer: (scores["right"](answer) + scores["stopped"](answer)) / 2,
    }
    for pair in list(zip(before, after, strict=True))[:_SHOWN]:
        texts = (printable(a.text) + ("" if a.ids[-1] in stop_ids else "…") for a in pair)
        question = pair[0].example.columns["prompt"][-1]["content"]
        table.add_row(question, *(" ".join(text.split()) for text in texts))
    table.add_row()
    for name, score in scores.items():
        table.add_row(name, *(f"{mean(map(score, answers)):.2f}" for answers in (before, after)))
    results.print()
    results.print(table, soft_wrap=False)

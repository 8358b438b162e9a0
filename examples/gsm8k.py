"""Rewards for GSM8K, whose rows have a `question`, and an `answer` that ends in "#### 72".

    snugfit train grpo --model HuggingFaceTB/SmolLM2-135M-Instruct --data gsm8k.jsonl \
        --reward examples/gsm8k.py:correct --output runs/gsm8k

Add `--reward examples/gsm8k.py:concludes --reward-weights 1 0.1` for a model that is seldom right
at first. A function takes the data's columns by name, each with one entry per completion.

These are a pattern for your own. The built-in `--reward answer` also reads fractions and LaTeX.
"""

import re
from decimal import Decimal
from typing import Any

Completion = str | list[dict[str, str]]
"""A list of one message if the model has a chat template."""

NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")


def correct(completions: list[Completion], answer: list[str], **_: Any) -> list[float]:
    """1 if the completion's last number is the answer."""
    return [
        float(last_number(text_of(completion)) == last_number(solution))
        for completion, solution in zip(completions, answer, strict=True)
    ]


def concludes(completions: list[Completion], **_: Any) -> list[float]:
    """1 if the last line states a single number, as a conclusion does."""
    last_lines = (text_of(completion).strip().rpartition("\n")[2] for completion in completions)
    return [float(len(NUMBER.findall(line)) == 1) for line in last_lines]


def last_number(text: str) -> Decimal | None:
    numbers = NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def text_of(completion: Completion) -> str:
    """Without any reasoning, so that a number in an unfinished thought earns nothing."""
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    return text.rpartition("</think>")[2].partition("<think>")[0]

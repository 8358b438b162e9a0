"""Teach SmolLM2-135M-Instruct to multiply three-digit numbers with a calculator, on a CPU.

    python examples/calculator.py [--seed N] [--sft-steps N] [--grpo-steps N] [--held-out N]

A short SFT shows two ways to answer: one demonstration in three calls the tool, and the others
write the product down at once. The model can imitate both, but gets it right only with the tool.
GRPO finds that out from the reward alone. Accuracy is on held-out products, sampled as in training.
"""

import argparse
import random
from pathlib import Path
from typing import Any

from transformers.utils import get_json_schema

import snugfit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Row = dict[str, Any]


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: One number.
        b: The other.
    """
    return int(a) * int(b)


def question(a: int, b: int) -> Row:
    return {"prompt": [{"role": "user", "content": f"What is {a} times {b}?"}], "answer": a * b}


def demonstration(a: int, b: int, uses_tool: bool) -> Row:
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
    exchange = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "multiply", "content": str(a * b)},
    ]
    answer = {"role": "assistant", "content": f"It is {a * b}."}
    messages = [*question(a, b)["prompt"], *(exchange if uses_tool else []), answer]
    return {"messages": messages, "tools": [get_json_schema(multiply)]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sft-steps", type=int, default=16)
    parser.add_argument("--grpo-steps", type=int, default=16)
    parser.add_argument("--held-out", type=int, default=64)
    parser.add_argument("--output", type=Path, default=Path("runs/calculator"))
    given = parser.parse_args()

    pairs = [(a, b) for a in range(100, 1000) for b in range(a, 1000)]
    drawn = random.Random(0).sample(pairs, 3000)  # without replacement, so the parts share none
    shown, practised, held_out = drawn[:1000], drawn[1000:2000], drawn[2000:]
    folder, shared = given.output / f"seed-{given.seed}", {"seed": given.seed, "save_every": 0}
    episodes = {"tools": multiply, "reward": "answer", "max_turns": 2, "max_response_tokens": 112}

    def accuracy(model: str | Path) -> float:
        rows = [question(*pair) for pair in held_out[: given.held_out]]
        options = {"data": rows, "batch_size": len(rows), "eval_samples": 1, "seed": given.seed}
        return snugfit.evaluate("grpo", model=model, **options, **episodes)["eval_reward"]

    demonstrations = [demonstration(*pair, place % 3 == 0) for place, pair in enumerate(shown)]
    sft = snugfit.train(
        "sft",
        model=MODEL,
        data=demonstrations[: 3 * given.sft_steps],
        batch_size=3,
        lr=2e-4,
        lr_schedule="linear",
        output=folder / "sft",
        **shared,
    )
    grpo = snugfit.train(
        "grpo",
        model=sft.model,
        data=[question(*pair) for pair in practised],
        steps=given.grpo_steps,
        batch_size=1,
        samples_per_prompt=8,
        lr=1e-5,
        output=folder / "grpo",
        **shared,
        **episodes,
    )
    for stage, model in (("before", MODEL), ("after SFT", sft.model), ("after GRPO", grpo.model)):
        print(f"Held-out accuracy {stage}: {accuracy(model):.2f}")


if __name__ == "__main__":
    main()

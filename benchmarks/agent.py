"""Time the generation of episodes when some replies are slow, against instant replies.

    python benchmarks/agent.py [--tiny] [--steps N]

Qwen3-4B with LoRA plays 64 episodes of 8 turns, each of 128 sampled tokens and 256 given ones. One
reply in 16 waits 5 s. No row should wait for another's reply, so the slow rollout may take 1.3
times the instant one, and the longest wait of any one episode.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import ours
import workloads

import snugfit

TURNS, ONE_IN, SLACK = 8, 16, 1.3
# Around a reply it writes four tokens: the end of each turn, and the start of the next.
TEMPLATE = (
    "{% for m in messages %}{{ 'w3' if m.role == 'user' else 'w4' }} {{ m.content }} <eos> "
    "{% endfor %}{{ 'w4' if add_generation_prompt }}"
)
Line = dict[str, Any]


def is_slow(turn: Line) -> bool:
    """A draw that is seeded by what the model said."""
    return random.Random(turn["content"]).randrange(ONE_IN) == 0


def reply(messages: list[Line], tokens: int, seconds: float) -> str:
    time.sleep(seconds * is_slow(messages[-1]))
    return " ".join(["w5"] * (tokens - 4))


def reward(completion_ids: list[list[int]]) -> list[float]:
    return [ids[0] % 2 for ids in completion_ids]


def measure(seconds: float, steps: int, tiny: bool) -> Line:
    """Of the steps after the first, which also compiles."""
    sampled, given = (4, 8) if tiny else (128, 256)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        options = ours.train_options(workloads.write("agent", folder, tiny), folder, steps) | {
            "random_weights": True,
            "columns": "question=prompt",
            "chat_template": TEMPLATE,
            "max_prompt_tokens": None,
            "max_response_tokens": TURNS * (sampled + given),
            "reply": partial(reply, tokens=given, seconds=seconds),
            "reward": reward,
            "max_turns": TURNS,
            "max_turn_tokens": sampled,
        }
        lines = snugfit.train("grpo", **options).metrics[1:]
        samples = [*map(json.loads, (folder / "run/samples.jsonl").read_text().splitlines())]

    waits = dict.fromkeys(range(1, steps + 1), 0.0)
    for sample in samples:
        own = seconds * sum(map(is_slow, sample["messages"][1:-1:2]))
        waits[sample["step"]] = max(waits[sample["step"]], own)
    return {
        "generate_seconds": median(line["seconds/generate"] for line in lines),
        "less_waiting": median(line["seconds/generate"] - waits[line["step"]] for line in lines),
        "turns": lines[-1]["turns"],
        "preemptions": sum(line["preemptions"] for line in lines),
        "peak_bytes": max(line["peak_bytes"] for line in lines),
        "planned_bytes": lines[-1]["planned_bytes"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, help="Of each run, and 2 at least.")
    parser.add_argument("--tiny", action="store_true", help="Shrink the job, for a dry run.")
    given = parser.parse_args()
    waits = (0, 0.05 if given.tiny else 5)
    instant, slow = (measure(seconds, given.steps, given.tiny) for seconds in waits)
    holds = {
        "time": slow["less_waiting"] <= SLACK * instant["generate_seconds"],
        "cache": not instant["preemptions"] and not slow["preemptions"],
        "plan": all(run["peak_bytes"] <= run["planned_bytes"] for run in (instant, slow)),
    }
    print(json.dumps({"instant": instant, "slow": slow, "holds": holds}, indent=1))
    sys.exit(not (given.tiny or all(holds.values())))


if __name__ == "__main__":
    main()

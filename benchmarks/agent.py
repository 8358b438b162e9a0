"""Time the generation of episodes when some replies are slow, against instant replies.

    python benchmarks/agent.py [--tiny] [--pairs N] [--keep FILE]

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
from results import local_card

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


def wait_in(step: int, seconds: float) -> float:
    """Step 1 warms up. Then steps with instant replies and with slow ones take turns."""
    return seconds if step > 1 and step % 2 else 0


def reply(messages: list[Line], tokens: int, seconds: float, metrics: Path) -> str:
    step = 1 + (metrics.read_text().count("\n") if metrics.exists() else 0)
    time.sleep(wait_in(step, seconds) * is_slow(messages[-1]))
    return " ".join(["w5"] * (tokens - 4))


def reward(completion_ids: list[list[int]]) -> list[float]:
    return [ids[0] % 2 for ids in completion_ids]


def measure(pairs: int, tiny: bool) -> Line:
    sampled, given, seconds = (4, 8, 0.5) if tiny else (128, 256, 5)
    with tempfile.TemporaryDirectory() as scratch:
        folder, run = Path(scratch), Path(scratch, "run")
        load = workloads.write("agent", folder, tiny)
        options = ours.train_options(load, folder, 1 + 2 * pairs) | {
            "random_weights": True,
            "columns": "question=prompt",
            "chat_template": TEMPLATE,
            "max_prompt_tokens": None,
            "max_response_tokens": TURNS * (sampled + given),
            "reply": partial(reply, tokens=given, seconds=seconds, metrics=run / "metrics.jsonl"),
            "reward": reward,
            "max_turns": TURNS,
            "max_turn_tokens": sampled,
        }
        lines = snugfit.train("grpo", **options).metrics
        samples = [*map(json.loads, (run / "samples.jsonl").read_text().splitlines())]

    waits = dict.fromkeys(range(1, len(lines) + 1), 0.0)
    for sample in samples:
        own = wait_in(sample["step"], seconds) * sum(map(is_slow, sample["messages"][1:-1:2]))
        waits[sample["step"]] = max(waits[sample["step"]], own)
    instant, slow = lines[1::2], lines[2::2]
    return {
        "instant_seconds": median(line["seconds/generate"] for line in instant),
        "slow_seconds": median(line["seconds/generate"] for line in slow),
        "less_waiting": median(line["seconds/generate"] - waits[line["step"]] for line in slow),
        "turns": lines[-1]["turns"],
        "preemptions": sum(line["preemptions"] for line in lines),
        "peak_bytes": max(line["peak_bytes"] for line in lines),
        "planned_bytes": lines[-1]["planned_bytes"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=3, help="Of an instant step and a slow one.")
    parser.add_argument("--tiny", action="store_true", help="Shrink the job, for a dry run.")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="Append the figures here.")
    given = parser.parse_args()
    found = measure(given.pairs, given.tiny)
    if given.keep:
        with given.keep.open("a") as file:
            print(json.dumps(found | {"card": local_card()}), file=file)
    holds = {
        "time": found["less_waiting"] <= SLACK * found["instant_seconds"],
        "cache": not found["preemptions"],
        "plan": found["peak_bytes"] <= found["planned_bytes"],
    }
    print(json.dumps(found | {"holds": holds}, indent=1))
    sys.exit(not (given.tiny or all(holds.values())))


if __name__ == "__main__":
    main()

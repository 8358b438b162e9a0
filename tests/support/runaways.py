"""Rewards that never return. Run this only as a child process, which limits itself first."""

import asyncio
import json
import logging
import multiprocessing
import re
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch

from snugfit.chat.examples import Example
from snugfit.distributed.ranks import Ranks
from snugfit.rewards.completions import Completion
from snugfit.rewards.functions import RewardFunction

PROCESSOR_SECONDS, SPARE_BYTES, TIMEOUT = 60, 1 << 30, 0.2


def loops():
    while True:
        try:
            sum(range(100))
        except Exception:
            continue


def retries():
    while True:
        try:
            time.sleep(1000)
        except:  # noqa: E722
            continue


def waits_for_a_worker():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as workers:
        workers.submit(time.sleep, 1000).result()


RUNAWAYS = {
    "retries": retries,
    "waits for a worker": waits_for_a_worker,
    "loops": loops,
    "sleeps": lambda: time.sleep(1000),
    "raises to a power": lambda: 9 ** int("9" * 9),
    "backtracks": lambda: re.fullmatch("(a+)+b", "a" * 100),
    "hoards": lambda: bytes(4 * SPARE_BYTES),
}


def plain(runaway):
    def reward(completions):
        return [runaway() if text == "bad" else 1 / len(text) for text in completions]

    return reward


async def awaits(completions):
    await asyncio.sleep(1000 * ("bad" in completions))
    return plain(None)(completions)


async def blocks_the_loop(completions):
    return plain(loops)(completions)


def attempt(reward, texts, timeout):
    """The rewards, the warnings, and the seconds that it took."""
    warnings, handler = [], logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("snugfit").handlers = [handler]
    groups = [
        [Completion(Example([3], (), row, {"prompt": "", "answer": "2"}), [4], text)]
        for row, text in enumerate(texts, start=1)
    ]
    start = time.monotonic()
    rewards = RewardFunction(reward, timeout, Ranks(torch.device("cpu"))).score(groups)
    return rewards, warnings, time.monotonic() - start


def main():
    room = psutil.Process().memory_info().vms + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    resource.setrlimit(resource.RLIMIT_CPU, (PROCESSOR_SECONDS, PROCESSOR_SECONDS))
    rewards = {name: plain(runaway) for name, runaway in RUNAWAYS.items()}
    rewards |= {"awaits": awaits, "blocks the loop": blocks_the_loop}
    results = {name: attempt(r, ["a", "bad", "bb", ""], TIMEOUT) for name, r in rewards.items()}
    try:
        from math_verify import parse
    except ImportError:
        pass
    else:
        parse("$1$")  # the first call builds its parser
        results["tower"] = attempt("math", ["$2$", r"$9^{9^{9^{9}}}$", "$3$"], 1.0)
    print(json.dumps(results))


if __name__ == "__main__":
    main()

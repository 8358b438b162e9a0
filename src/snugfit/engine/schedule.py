"""The learning rate over a run."""

import math

from snugfit.config import OptimizerOptions


def scheduled_rate(options: OptimizerOptions, step: int, steps: int) -> float:
    """Steps count from 1, and none of the run's has the rate zero."""
    if step <= options.warmup_steps:
        return options.lr * step / options.warmup_steps
    done = (step - 1 - options.warmup_steps) / (steps - options.warmup_steps)
    decay = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return options.lr * decay[options.lr_schedule]

"""The learning rate over a run."""

import math

from snugfit.config import OptimizerOptions


def scheduled_rate(options: OptimizerOptions, step: int, steps: int) -> float:
    """Steps count from 1, and none of the run's has the rate zero."""
    warmup = options.warmup_steps or math.ceil(options.warmup_fraction * steps)
    if step <= warmup:
        return options.lr * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    decay = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return options.lr * decay[options.lr_schedule]

"""The config of `snugfit eval`, which takes a training job's options and trains nothing."""

import logging
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from snugfit.config.load import build_config, flag
from snugfit.config.schema import Config, MethodOptions, OptimizerOptions, RunOptions
from snugfit.config.values import convert
from snugfit.errors import InputError

log = logging.getLogger(__name__)

_ONLY_FOR_TRAINING = {
    *(field.name for section in (OptimizerOptions, RunOptions) for field in fields(section)),
    *("lora_rank", "lora_alpha", "lora_targets", "pretrain_data", "pretrain_weight", "ema_decay"),
    "train_vision",
} - {"batch_size", "seed", "output"}
_HELD_OUT = {"eval_data": (), "eval_fraction": None, "stage_shares": ()}


def evaluation_config(
    method: str, algorithm: type[MethodOptions], given: Mapping[str, Any]
) -> Config:
    """`given` may also name a `reference`. Data given outright replaces a file's held-out rows."""
    values = dict(given)
    reference = convert(values.pop("reference", None), str | None, "--reference")
    if "data" in values:
        values = _HELD_OUT | values
    values.setdefault("output", None)
    config = build_config(method, algorithm, values, leaving_out=_ONLY_FOR_TRAINING, trains=False)
    if unused := [flag(name) for name in values if name in _ONLY_FOR_TRAINING]:
        log.warning("An evaluation trains nothing, so it has no use for %s.", ", ".join(unused))

    compares = config.algorithm.uses_reference and config.sampling is None
    if reference and not compares:
        raise InputError(f"This evaluation of {method} has no use for a --reference.")
    if compares and not reference:
        log.warning("The model is its own reference. Give the one that it began as: --reference.")
    data = config.data
    if data.eval_data:
        data = replace(data, data=data.eval_data, eval_data=(), stage_shares=())
    return replace(config, data=data, reference=reference)

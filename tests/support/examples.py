"""The example configs, as the planner's jobs."""

from functools import cache
from pathlib import Path

import yaml

from snugfit.config.load import build_config
from snugfit.config.methods import METHOD_OPTIONS
from snugfit.job.spec import resolve_job

ROOT = Path(__file__).parents[2]
_EIGHT_BIT = {"optimizer": "adamw8bit"}
EXAMPLES = {
    "70b-rloo": [
        *((f"{count}xH100-80GB", {}) for count in (8, 4, 2)),
        ("1xH100-80GB", {"quantize": "nf4"}),
    ],
    "7b-ppo": [("4xH100-94GB", {}), ("1xH100-80GB", _EIGHT_BIT), ("1x48GB", _EIGHT_BIT)],
    "gemma-8k": [("4xA100-40GB", {}), ("1x8GB", {}), ("1x4GB", {})],
    "7b-ppo-small-critic": [("8xA100-40GB", {}), ("2xA100-40GB", {}), ("1x24GB", {})],
    "7b-dpo-no-bf16": [
        ("2xRTX8000-45GB", {}),
        ("1xRTX8000-45GB", {}),
        ("1x16GB", {"precision": "fp16"}),
    ],
    "8b-long-context": [("1xRTX4090-24GB", {})],
}


@cache
def example_job(name):
    options = yaml.safe_load((ROOT / "examples/configs" / f"{name}.yaml").read_text())
    options |= {key: ROOT / options[key] for key in ("model", "reward_model") if key in options}
    method = options.pop("method")
    return resolve_job(build_config(method, METHOD_OPTIONS[method], options)).job

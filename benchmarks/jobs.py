"""The jobs whose plans are held to a measurement, as arguments of `snugfit plan` or `rehearse`.

Paths are relative to the root of the checkout.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import workloads
import yaml


class Job(NamedTuple):
    method: str
    options: dict[str, Any]


def with_same_experts(job: Job, folder: Path) -> Job:
    """Its random weights are so small that a router's scores all tie, for every token alike."""
    options = job.options
    model = options.get("model") or yaml.safe_load(Path(options["config"]).read_text())["model"]
    config = json.loads(Path(model, "config.json").read_text())
    config.get("text_config", config)["initializer_range"] = 1e-30
    (folder / "config.json").write_text(json.dumps(config))
    return job._replace(options=options | {"model": folder})


def _example(method: str, config: str, hardware: str, **more: Any) -> tuple[str, Job]:
    options = {"config": f"examples/configs/{config}.yaml", "hardware": hardware, **more}
    return " ".join([config, hardware, *more.values()]), Job(method, options)


def _sized(
    method: str, model: str, hardware: str, rows: int, prompt: int, response: int, **more: Any
) -> Job:
    sizes = {"batch_size": rows, "max_prompt_tokens": prompt, "max_response_tokens": response}
    return Job(
        method, {"model": f"benchmarks/models/{model}", "hardware": hardware, **sizes, **more}
    )


def _workload(load: workloads.Workload) -> Job:
    options = load.options(f"benchmarks/models/{load.model}")
    options |= {"host_memory": f"{load.memory_gib[1]}GiB"} if load.memory_gib else {}
    return Job(load.method, options | {"hardware": "1xH100-80GB"})


EXAMPLES = dict(
    [
        _example("rloo", "70b-rloo", "8xH100-80GB"),
        _example("rloo", "70b-rloo", "4xH100-80GB"),
        _example("rloo", "70b-rloo", "2xH100-80GB"),
        _example("rloo", "70b-rloo", "1xH100-80GB", quantize="nf4"),
        _example("ppo", "7b-ppo", "4xH100-94GB"),
        _example("ppo", "7b-ppo", "1xH100-80GB", optimizer="adamw8bit"),
        _example("ppo", "7b-ppo", "1x48GB", optimizer="adamw8bit"),
        _example("sft", "gemma-8k", "4xA100-40GB"),
        _example("sft", "gemma-8k", "1x8GB"),
        _example("sft", "gemma-8k", "1x4GB"),
        _example("ppo", "7b-ppo-small-critic", "8xA100-40GB"),
        _example("ppo", "7b-ppo-small-critic", "2xA100-40GB"),
        _example("ppo", "7b-ppo-small-critic", "1x24GB"),
        _example("dpo", "7b-dpo-no-bf16", "2xRTX8000-45GB"),
        _example("dpo", "7b-dpo-no-bf16", "1xRTX8000-45GB"),
        _example("dpo", "7b-dpo-no-bf16", "1x16GB", precision="fp16"),
        _example("sft", "8b-long-context", "1xRTX4090-24GB"),
        _example("grpo", "qwen3.5/4b-grpo", "1x12GB"),
        _example("grpo", "qwen3.5/4b-grpo-images", "1x16GB"),
        _example("grpo", "qwen3.5/27b-grpo", "1xRTX4090-24GB"),
        _example("grpo", "qwen3.5/35b-grpo", "1xH100-80GB"),
        _example("grpo", "moe/gpt-oss-20b-grpo", "1xRTX4090-24GB"),
        _example("grpo", "moe/gpt-oss-120b-grpo", "1xH100-80GB"),
        _example("grpo", "moe/glm-flash-grpo", "2xA100-40GB"),
        _example("dpo", "moe/gemma-4-dpo", "1xH100-80GB"),
    ]
)
WORKLOADS = {name: _workload(load) for name, load in workloads.WORKLOADS.items()}
# No constant of the memory model was chosen with these in view.
HELD_OUT = {
    "qwen3-4b-kto 1xL40S": _sized("kto", "qwen3-4b", "1xL40S", 16, 512, 1024, lora_rank=32),
    "llama-1b-reward 2xA10": _sized("reward", "llama-3.2-1b", "2xA10", 32, 384, 640),
    "qwen-0.5b-online-dpo 1xL4": _sized("online-dpo", "qwen2.5-0.5b", "1xL4", 32, 256, 384),
}
_MOE, _QLORA = "qwen3-30b-a3b", {"lora_rank": 16, "quantize": "nf4"}
EXPERTS = {
    "moe-grpo-nf4 1xRTX4090": _sized(
        "grpo", _MOE, "1xRTX4090", 8, 512, 512, **_QLORA, host_memory="32GiB"
    ),
    "moe-sft-nf4 1x8GB": _sized("sft", _MOE, "1x8GB", 32, 512, 1024, **_QLORA, host_memory="48GiB"),
    "moe-grpo-full 8xH100-80GB": _sized(
        "grpo", _MOE, "8xH100-80GB", 64, 512, 16384, host_memory="1TiB"
    ),
}
JOBS = EXAMPLES | WORKLOADS | HELD_OUT | EXPERTS

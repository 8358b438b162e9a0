"""Which of PEFT's settings are implemented. An adapter that sets any other is refused."""

import json
from collections.abc import Mapping
from typing import Any

from snugfit.errors import InputError

_IMPLEMENTED = {
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    *("peft_type", "task_type", "base_model_name_or_path", "revision"),
}
_IDLE = {
    # Notes, and dropout, which is always off.
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout"),
    # PEFT reads these only along with a setting that is checked.
    *("megatron_core", "qalora_group_size", "loftq_config", "eva_config", "corda_config"),
    *("astra_config", "lora_ga_config"),
}
_CHOICES: dict[str, tuple[object, ...]] = {
    # The others take something out of the base's weights, or freeze half of the adapter.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "nora"),
    # Any bias that was trained is among the tensors, and is refused there.
    "bias": ("none", "all", "lora_only"),
}


def check_settings(settings: Mapping[str, Any], adapter: str) -> None:
    if settings.get("peft_type") != "LORA":
        raise InputError(f"{adapter} is a {settings.get('peft_type')} adapter, not LoRA.")
    for name, value in settings.items():
        is_off = value is None or value is False or value == []
        if not (is_off or name in _IMPLEMENTED | _IDLE or value in _CHOICES.get(name, ())):
            raise InputError(
                f"The adapter {adapter} sets {name} to {json.dumps(value)}, which is not "
                "implemented. Merge it into its base with PEFT's merge_and_unload() first."
            )

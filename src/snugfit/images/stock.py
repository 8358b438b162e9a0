"""A model's stock processor, built with its PIL image processor and none for video or sound."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

Settings = Mapping[str, Any]
"""As in a `processor_config.json`, with those of the `image_processor` nested."""

_TOKEN_NAMES = ("image_token", "boi_token", "eoi_token", "boa_token", "eoa_token")
_QWEN_TOKENS = {"shortest_edge": 64, "longest_edge": 16_384}
"""The fewest and the most for an image, in Qwen3-VL's and Qwen3.5's own files."""


def stock_processor(config: Any, settings: Settings, tokenizer: Any) -> Any:
    """`config` is the whole model's."""
    import transformers  # here, since its processors are slow to import
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    own = dict(settings["image_processor"])
    name = (
        own.get("image_processor_type") or IMAGE_PROCESSOR_MAPPING_NAMES[config.model_type]["pil"]
    )
    image_kind = getattr(transformers, name.removesuffix("Fast").removesuffix("Pil") + "Pil")
    name = settings.get("processor_class") or own.get("processor_class")
    kind = getattr(transformers, name) if name else transformers.PROCESSOR_MAPPING[type(config)]

    class ImagesOnly(kind):  # type: ignore[misc, valid-type]
        def check_argument_for_proper_class(self, name: str, part: Any) -> None:
            """It would refuse to be without a video processor, which needs torchvision."""

    accepted = inspect.signature(kind.__init__).parameters
    arguments = {key: value for key, value in settings.items() if key in accepted}
    arguments |= dict.fromkeys(kind.get_attributes())
    arguments["image_processor"] = image_kind.from_dict(own)
    arguments["tokenizer"] = _with_token_names(copy.deepcopy(tokenizer), config)
    return ImagesOnly(**arguments)


def settings_from_config(config: Any) -> Settings | None:
    """Enough for the right shapes, where a model's folder has only its config."""
    tower = config.vision_config
    if config.model_type == "gemma3":
        size = {"height": tower.image_size, "width": tower.image_size}
        return {"image_seq_length": config.mm_tokens_per_image, "image_processor": {"size": size}}
    if config.model_type == "gemma4":
        own = {"patch_size": tower.patch_size, "pooling_kernel_size": tower.pooling_kernel_size}
        return {"image_processor": own}
    if not config.model_type.startswith("qwen"):
        return None
    pixels = (tower.patch_size * tower.spatial_merge_size) ** 2
    own = {"patch_size": tower.patch_size, "merge_size": tower.spatial_merge_size}
    own["image_processor_type"] = "Qwen2VLImageProcessor"  # transformers lists none for some
    own["temporal_patch_size"] = tower.temporal_patch_size
    own["size"] = {edge: tokens * pixels for edge, tokens in _QWEN_TOKENS.items()}
    return {"image_processor": own}


def _with_token_names(tokenizer: Any, config: Any) -> Any:
    """Processors ask the tokenizer for these. One given by --tokenizer may only have the ids."""
    ids = {name: getattr(config, f"{name}_id", None) for name in _TOKEN_NAMES}
    tokens = {name: tokenizer.convert_ids_to_tokens(i) for name, i in ids.items() if i is not None}
    missing = {k: token for k, token in tokens.items() if token and not hasattr(tokenizer, k)}
    tokenizer._set_model_specific_special_tokens(missing)
    return tokenizer

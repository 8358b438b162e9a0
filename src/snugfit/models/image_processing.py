"""Finding a model's image processor among its files."""

from typing import Any

from snugfit.images.processor import ImageProcessor
from snugfit.images.stock import Settings, settings_from_config
from snugfit.models.source import PROCESSOR_TEMPLATE, Location, ModelSource


def image_processor(
    model: ModelSource, tokenizer: Any, max_tokens: int | None, *, shapes_suffice: bool = False
) -> ImageProcessor | None:
    """None for a model of text alone. If `shapes_suffice`, its config may stand in for files."""
    config = model.multimodal and model.multimodal.config
    if getattr(config, "vision_config", None) is None:
        return None
    places = filter(None, (model.adapter, model.base))
    settings = next(filter(None, map(_settings, places)), None)
    if settings is None and shapes_suffice:
        settings = settings_from_config(config)
    return ImageProcessor(model.name, config, settings, tokenizer, max_tokens)


def _settings(location: Location) -> Settings | None:
    settings = location.read_json("processor_config.json") or {}
    if own := settings.get("image_processor") or location.read_json("preprocessor_config.json"):
        # Some models' tokenizers have a template for text alone, and their processors another.
        is_settled = location.file("chat_template.jinja")
        template = None if is_settled else location.read_json(PROCESSOR_TEMPLATE)
        return settings | (template or {}) | {"image_processor": own}
    return None

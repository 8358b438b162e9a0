"""Finding a model's image processor among its files."""

from typing import Any

from snugfit.config import Config
from snugfit.images.processor import ImageProcessor
from snugfit.images.stock import Settings, settings_from_config
from snugfit.models.source import PROCESSOR_TEMPLATE, Location, ModelSource


def sees(model: ModelSource) -> bool:
    return getattr(model.multimodal and model.multimodal.config, "vision_config", None) is not None


def image_processor(
    model: ModelSource, tokenizer: Any, config: Config, *, is_plan: bool = False
) -> ImageProcessor | None:
    """None for a model of text alone. Where only shapes matter, it needs no processor files."""
    if not (model.multimodal and sees(model)):
        return None
    whole, places = model.multimodal.config, filter(None, (model.adapter, model.base))
    settings = next(filter(None, map(_settings, places)), None)
    if settings is None and (is_plan or config.model.random_weights):
        settings = settings_from_config(whole)
    return ImageProcessor(model.name, whole, settings, tokenizer, config.data.max_image_tokens)


def _settings(location: Location) -> Settings | None:
    settings = location.read_json("processor_config.json") or {}
    if own := settings.get("image_processor") or location.read_json("preprocessor_config.json"):
        # Some models' tokenizers have a template for text alone, and their processors another.
        is_settled = location.file("chat_template.jinja")
        template = None if is_settled else location.read_json(PROCESSOR_TEMPLATE)
        return settings | (template or {}) | {"image_processor": own}
    return None

"""Tiny tokenizers and processor files for models that see, and what the stock processor gives."""

import json
from pathlib import Path

import numpy as np
import PIL.Image
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

from support.tiny import VOCABULARY

FIRST_CONTROL = 42
"""The words are w3 to w41. Line breaks are tokens, and run together as real ones do."""
_QWEN = {
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
    "video_token": "<|video_pad|>",
    "image_token": "<|image_pad|>",
}
_GEMMA_3 = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
_GEMMA_4 = {"boi_token": "<|image>", "eoi_token": "<image|>"}
_GEMMA_4 |= {"video_token": "<|video|>", "image_token": "<|image|>"}
_FAMILIES = {
    "qwen": (_QWEN, "<|vision_start|><|image_pad|><|vision_end|>"),
    "gemma3": (_GEMMA_3, "<start_of_image>"),
    "gemma4": (_GEMMA_4, "<|image|>"),
    "llava": ({"image_token": "<image>"}, "<image>"),
}
"""By the start of a family's name: its tokens, and what its template writes for an image."""
_TEMPLATE = (
    "{% for m in messages %}<turn>{{ {'system': 'w3', 'user': 'w4'}.get(m.role, 'w5') + '\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text | trim }}{% endif %}"
    "{% endfor %}{% endif %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<turn>{{ 'w5\n' }}{% endif %}"
)


def _family(name):
    return next(value for start, value in _FAMILIES.items() if name.startswith(start))


def image_ids(family):
    """For the whole model's config. The placeholder is the vocabulary's last id."""
    names = list(_family(family)[0])
    suffix = "index" if family in ("gemma3", "llava") else "id"
    return {f"{name}_{suffix}": i for i, name in enumerate(names, VOCABULARY - len(names))}


def image_tokenizer(family):
    named, image = _family(family)
    words = ["<pad>", "<eos>", "<unk>", *(f"w{i}" for i in range(3, FIRST_CONTROL))]
    words += ["\n", "\n\n", "\n\n\n", "<turn>"]
    words += [*(f"w{i}" for i in range(len(words), VOCABULARY - len(named))), *named.values()]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n{1,3}|\S+"), "removed", invert=True)
    core.add_special_tokens(["<turn>"])
    sound = dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<pad>")
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        **{"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"},
        extra_special_tokens=named | (sound if family == "gemma4" else {}),
        chat_template=_TEMPLATE.replace("IMAGE", image),
    )


def write_processor(folder, family, tokenizer=None):
    """Beside a model's config, as the hub has them: Gemma-4's settings nested, the others not."""
    config = AutoConfig.from_pretrained(folder)
    tower, whole = config.vision_config, {}
    if family.startswith("qwen"):
        pixels = (tower.patch_size * tower.spatial_merge_size) ** 2
        own = {
            "image_processor_type": "Qwen2VLImageProcessorFast",
            "processor_class": "Qwen3VLProcessor",
            "size": {"shortest_edge": pixels, "longest_edge": 256 * pixels},
            "patch_size": tower.patch_size,
            "merge_size": tower.spatial_merge_size,
            "temporal_patch_size": tower.temporal_patch_size,
        }
    elif family == "gemma4":
        own = {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70}
        own |= {"patch_size": tower.patch_size, "pooling_kernel_size": tower.pooling_kernel_size}
        whole = {"processor_class": "Gemma4Processor", "image_processor": own}
    elif family == "gemma3":
        size = {"height": tower.image_size, "width": tower.image_size}
        own = {"image_processor_type": "Gemma3ImageProcessor", "size": size}
        whole = {"processor_class": "Gemma3Processor"}
        whole["image_seq_length"] = config.mm_tokens_per_image
    else:
        own = {"image_processor_type": "CLIPImageProcessor", "crop_size": tower.image_size}
        own["size"] = {"shortest_edge": tower.image_size}
        whole = {"processor_class": "LlavaProcessor", "patch_size": tower.patch_size}
        whole |= {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    (tokenizer or image_tokenizer(family)).save_pretrained(folder)
    Path(folder, "preprocessor_config.json").unlink(missing_ok=True)
    if "image_processor" not in whole:
        Path(folder, "preprocessor_config.json").write_text(json.dumps(own))
    if whole:
        Path(folder, "processor_config.json").write_text(json.dumps(whole))
    return str(folder)


def picture(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return PIL.Image.fromarray(pixels)


def stock_processor(folder):
    """The stock class, less its parts for video and sound, which need torchvision."""
    config = AutoConfig.from_pretrained(folder)
    kind = transformers.PROCESSOR_MAPPING[type(config)]
    image_kind = getattr(transformers, IMAGE_PROCESSOR_MAPPING_NAMES[config.model_type]["pil"])
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    parts = dict.fromkeys(kind.get_attributes()) | {"tokenizer": tokenizer}
    parts["image_processor"] = image_kind.from_pretrained(folder)
    settings = kind.get_processor_dict(folder)[0] | {"chat_template": tokenizer.chat_template}
    settings.pop("processor_class", None)
    unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked(**settings | parts)


def stock_inputs(folder, messages, images, processor=None, **options):
    """For one conversation. `options` are the chat template's."""
    processor = processor or stock_processor(folder)
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, **options)
    images = [list(images)] if images else None
    return processor(images=images, text=[text], add_special_tokens=False, return_tensors="pt")

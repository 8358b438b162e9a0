"""Tiny models with vision towers in the hub's form, and what the stock ones make of images."""

import torch
from transformers import AutoModelForImageTextToText

from snugfit.config.methods import METHOD_OPTIONS

from support.images import image_ids, picture, stock_inputs, stock_processor, write_processor
from support.jobs import job_options
from support.mixers import MIXERS
from support.multimodal import WHOLE_MODELS, add_tensors, stored_tensors, write_whole_model
from support.qwen3_5 import TEXT_MODELS
from support.tiny import stock_model, tiny_config, words, write_rows

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 2}
_VIT = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 12}
_QWEN = _SIZES | {"depth": 2, "num_heads": 2, "out_hidden_size": 48, "num_position_embeddings": 16}
_GEMMA_4 = _SIZES | {"num_hidden_layers": 2, "head_dim": 16, "pooling_kernel_size": 2}
_GEMMA_4 |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 160}
_MROPE = WHOLE_MODELS["qwen3_vl"][1]
_MODELS = {
    "qwen3_vl": (
        {"family": "qwen3_vl_text", **_MROPE},
        {"vision_config": _QWEN | {"deepstack_visual_indexes": [0, 1]}},
    ),
    "qwen3_5": (TEXT_MODELS["dense"], {"vision_config": _QWEN}),
    "gemma3": (
        {"family": "gemma3_text"},
        {"vision_config": _VIT | {"vision_use_head": False}, "mm_tokens_per_image": 9},
    ),
    "gemma4": (
        MIXERS["gemma-4 with borrowed keys"] | {"use_bidirectional_attention": "vision"},
        {"vision_config": _GEMMA_4 | {"standardize": True}},
    ),
    "llava": ({"family": "llama"}, {"vision_config": _VIT | {"model_type": "clip_vision_model"}}),
    "qwen2_5_vl": (
        {"family": "qwen2_5_vl_text", "num_attention_heads": 3, "num_key_value_heads": 1, **_MROPE},
        {"vision_config": _QWEN | {"window_size": 8, "fullatt_block_indexes": [1]}},
    ),
}
PACKED = ("qwen3_vl", "qwen3_5", "gemma3", "gemma4")
GENERAL = ("llava", "qwen2_5_vl")


def write_seeing_model(folder, family):
    """Gemma's windows are shorter than its images, so that each kind of mask shows."""
    text, whole = _MODELS[family]
    write_whole_model(folder, family, tiny_config(**text), **whole, **image_ids(family))
    tensors = stored_tensors(folder)
    slow = {name: torch.linspace(-5, -1, len(t)) for name, t in tensors.items() if "A_log" in name}
    scales = {name: torch.full_like(t, 0.3) for name, t in tensors.items() if ".std_" in name}
    add_tensors(folder, slow | scales)
    return write_processor(folder, family)


def user(*parts):
    """A turn of texts and, for each None, an image."""
    content = [{"type": "text", "text": part} if part else {"type": "image"} for part in parts]
    return {"role": "user", "content": content}


def assistant(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


PROMPTS = [
    ([user("w7 w8 w9")], []),
    ([user("w9", None, "w11 w12")], [picture(20, 12, 1)]),
    ([user(None, "w13", None, "w14")], [picture(8, 24, 2), picture(16, 16, 3)]),
    ([user("w9", None, "w11 w12")], [picture(20, 12, 4)]),
]
"""With no image, one and two. The last has the second's tokens, and other pixels."""


RESPONSES = [([20, 21, 22], [23]), ([24], [25, 26]), ([27, 28], [29, 30, 31]), ([32, 33], [34])]
"""A chosen and a rejected one for each."""


def write_image_rows(folder, kind):
    """`PROMPTS`, as "prompts", "responses", "pairs" or "labelled" ones."""
    rows = []
    for index, ((messages, images), pair) in enumerate(zip(PROMPTS, RESPONSES, strict=True)):
        names = [f"{index}-{number}.png" for number in range(len(images))]
        for name, image in zip(names, images, strict=True):
            image.save(folder / name)
        chosen, rejected = ([assistant(words(ids))] for ids in pair)
        more = {
            "prompts": {},
            "responses": {"completion": chosen},
            "pairs": {"chosen": chosen, "rejected": rejected},
            "labelled": {"completion": chosen, "label": index % 2 == 0},
        }
        rows.append({"prompt": messages, "images": names, **more[kind]})
    return write_rows(folder / f"{kind}.jsonl", rows)


def image_options(method, model, folder, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    data = write_image_rows(folder, METHOD_OPTIONS[method].rows)
    return job_options(method, model, folder, **{"data": data, "max_prompt_tokens": 200} | changes)


class Stock:
    """The whole stock model with its stock processor."""

    def __init__(self, folder, model=None):
        self._folder, self._processor = folder, stock_processor(folder)
        self.model = model or stock_model(folder, AutoModelForImageTextToText)

    def inputs(self, messages, images, **options):
        return stock_inputs(self._folder, messages, images, self._processor, **options)

    def logprobs(self, messages, images, response):
        """Of each of the ids of a `response` to the messages."""
        inputs = dict(self.inputs(messages, images, add_generation_prompt=True))
        ids, size = torch.tensor([response]), inputs["input_ids"].shape[1]
        del inputs["attention_mask"]
        for name in {"input_ids", "token_type_ids", "mm_token_type_ids"} & inputs.keys():
            inputs[name] = torch.cat((inputs[name], ids if name == "input_ids" else 0 * ids), 1)
        logits = self.model(**inputs, use_cache=False).logits[0, size - 1 : -1]
        return logits.log_softmax(-1).gather(1, ids.T)[:, 0]

"""A multimodal checkpoint, as a text model with the names that its parts have in the whole."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    PreTrainedModel,
)
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

TOWER = "vision"
"""The module of a text model that holds its vision tower, if that is loaded."""


class DecoderWithHead(PreTrainedModel):
    """The causal language model that transformers lacks for some text decoders, as Qwen3-VL's."""

    base_model_prefix = "model"
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012
    _supports_attention_backend = _supports_sdpa = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = AutoModel.from_config(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, *args: Any, **kwargs: Any) -> CausalLMOutput:
        return CausalLMOutput(logits=self.lm_head(self.model(*args, **kwargs).last_hidden_state))


def causal_lm(config: Any, **options: Any) -> Any:
    """The stock language model for a config of text."""
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False, **options)
    # Mllama's and Emu3's are listed under the whole model's type.
    name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type.removesuffix("_text_model"))
    return (getattr(transformers, name) if name else DecoderWithHead)._from_config(
        config, **options
    )


@dataclass(frozen=True)
class Nesting:
    """Where the text model's modules lie in the whole model. By default it is the whole model."""

    places: tuple[tuple[str, str], ...] = ()
    """The names of the decoder, the head and a tower's parts, in the text model and the whole."""

    def under(self, prefix: str) -> "Nesting":
        return Nesting(tuple((prefix + inner, prefix + outer) for inner, outer in self.places))

    def outer(self, name: str) -> str:
        return _moved(name, self.places)

    def inner(self, name: str) -> str:
        return _moved(name, tuple((outer, inner) for inner, outer in self.places))


class Multimodal:
    """The whole stock model, on the meta device. It gives the names that files and PEFT use."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self.skeleton = _skeleton(config)
        with torch.device("meta"):
            text = causal_lm(copy.deepcopy(config.get_text_config()))
        places = tuple(zip(_places(text), _places(self.skeleton), strict=True))
        self.tower_modules, weights = _vision_parts(self.skeleton, places[0][1])
        """Those that encode images. Empty if it takes no images, or not as embeddings."""
        parts = (*self.tower_modules, *weights)
        self.nesting = Nesting((*places, *((f"{TOWER}.{p.partition('.')[2]}", p) for p in parts)))
        self.tower_weights: int = self.skeleton.num_parameters() - text.num_parameters()

    def around(self, text: Any) -> Any:
        """The whole model with this text model's decoder and head, and towers without weights."""
        config = copy.deepcopy(self.config)
        for key, value in vars(config).items():
            if value is config.get_text_config():
                setattr(config, key, text.config)
            elif key.endswith(("_token_id", "_token_index")) and isinstance(value, int):
                setattr(config, key, text.config.vocab_size)  # so that no token stands for an image
        whole = _skeleton(config)
        for inner, outer in self.nesting.places[:2]:
            whole.set_submodule(outer, text.get_submodule(inner))
        return whole.eval()


def in_tower(name: str) -> bool:
    """Of a module or a tensor of the text model."""
    return name.startswith(f"{TOWER}.")


def is_multimodal(config: Any) -> bool:
    is_nested = getattr(config, "text_config", None) is not None
    is_decoder = not getattr(config, "is_encoder_decoder", False)
    return is_nested and is_decoder and _whole_class(config) is not None


def _whole_class(config: Any) -> Any:
    mappings = (MODEL_FOR_MULTIMODAL_LM_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING)
    return next((each[type(config)] for each in mappings if type(config) in each), None)


def whole_model(config: Any, **options: Any) -> Any:
    return _whole_class(config)._from_config(config, **options)


def _skeleton(config: Any) -> Any:
    with torch.device("meta"):
        return whole_model(copy.deepcopy(config), attn_implementation="eager")


def _vision_parts(whole: Any, decoder: str) -> tuple[list[str], list[str]]:
    """The names of the modules beside the decoder, less those for sound, and of lone weights."""
    base, prefix = whole.base_model, whole.base_model_prefix
    has_all = hasattr(base, "get_image_features") and decoder.rpartition(".")[0] == prefix
    config = whole.config
    if not has_all or None in (
        getattr(config, k, None) for k in ("vision_config", "image_token_id")
    ):
        return [], []
    modules = (f"{prefix}.{name}" for name, _ in base.named_children() if "audio" not in name)
    weights = [f"{prefix}.{name}" for name, _ in base.named_parameters(recurse=False)]
    return [name for name in modules if name != decoder], weights


def _places(model: Any) -> tuple[str, str]:
    """The names of the innermost stock model that holds the token embedding, and of the head."""
    names = {module: name for name, module in model.named_modules()}
    embedding = names[model.get_input_embeddings()]
    nested = (name for module, name in names.items() if isinstance(module, PreTrainedModel))
    decoder = max((name for name in nested if embedding.startswith(f"{name}.")), key=len)
    return decoder, names[model.get_output_embeddings()]


def _moved(name: str, moves: tuple[tuple[str, str], ...]) -> str:
    for old, new in moves:
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name

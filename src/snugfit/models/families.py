"""Which path a model takes: packed rows if its family is known to allow them, or the general."""

from typing import Any, NamedTuple

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from snugfit.errors import InputError, first_line
from snugfit.kernels.logits import LogitTransform
from snugfit.models.backbone import Backbone
from snugfit.models.comparison import Comparison
from snugfit.models.general import is_encoder, on_general_path
from snugfit.models.multimodal import Multimodal
from snugfit.models.stock_kernels import in_plain_torch
from snugfit.planner.shapes import Caching

# Tokens meet only in mixers that we describe, and no layer reads a token's place in the row. The
# comparison cannot show that alone: a sparse indexer, for one, begins at thousands of tokens.
_PACKED = """
    afmoe apertus apertus1p5_text arcee aria_text axk1 beam biogpt bitnet cohere cohere2 cohere2_moe
    ctrl cwm dbrx deepseek_v2 deepseek_v3 dots1 ergo ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe
    flex_olmo flint gemma gemma2 gemma3_text gemma4_text gemma4_unified_text glm glm4 glm4_moe
    glm4_moe_lite gpt-sw3 gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granite_swa granitemoe
    granitemoe_swa granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax
    internlm3 iquestcoder jais2 kolibri1 laguna llama mellum minicpm5_moe minimax_m2 ministral
    ministral3 mistral mistral4 mixtral nanochat olmo olmo2 olmo3 olmoe opt param2moe
    persimmon phi phi3 phi4_multimodal phimoe qwen2 qwen2_moe qwen3 qwen3_5_moe_text qwen3_5_text
    qwen3_moe qwen3_vl_moe_text qwen3_vl_text sarvam_mla sarvam_moe seed_oss smollm3 solar_open
    starcoder2 vaultgemma youtu
"""
PACKED_FAMILIES = frozenset(_PACKED.split())


class ModelPath(NamedTuple):
    """How one model runs."""

    config: Any
    """Marked with the path."""
    transform: LogitTransform
    general: str = ""
    """Why it takes the general path, if it does."""
    caches: Caching = "together"
    compared: bool = True
    """False if no shrunken copy could be made, and so only its own weights can show it causal."""


def choose_path(
    config: Any, name: str, multimodal: Multimodal | None = None, general: str = ""
) -> ModelPath:
    """Raises an InputError if it can take neither. `general` is any other reason not to pack."""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), in_plain_torch():
            return _choose(config, multimodal, general)
    except Exception as error:
        family = (multimodal.config if multimodal else config).model_type
        raise InputError(
            f"{name} is a {family} model, which snugfit cannot run: {_reason(error)}."
        ) from error


def _choose(config: Any, multimodal: Multimodal | None, unpacked: str) -> ModelPath:
    if config.get_text_config() is not config or config.is_encoder_decoder:
        raise ValueError("it is not a plain decoder of text")
    if is_encoder(config):
        encoder = on_general_path(config, "")
        Backbone(encoder, torch.float32, language_head=False)
        return ModelPath(encoder, LogitTransform(), "it is an encoder")

    if not multimodal and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError("it is not a causal language model")

    comparison, reason = None, unpacked or "its layers are not known to allow packed rows"
    try:
        comparison = Comparison(config, multimodal)
    except Exception as error:  # the general path is stock's own code, and can do without
        reason = f"no shrunken copy of it could be compared ({_reason(error)})"
    if comparison and config.model_type in PACKED_FAMILIES and not unpacked:
        try:
            return ModelPath(config, comparison.packed())
        except Exception as error:
            reason = _reason(error)
    attention, caches = comparison.general() if comparison else ("eager", None)
    general = on_general_path(config, attention)
    survey = Backbone(general, torch.float32).survey
    assert survey is not None
    caches = caches if survey.caches else None
    return ModelPath(general, survey.transform, reason, caches, comparison is not None)


def _reason(error: Exception) -> str:
    reason = str(error) if type(error) in (ValueError, InputError) else first_line(error)
    return reason.strip().partition("\n")[0].rstrip(".")

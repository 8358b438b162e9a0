"""Building the model that transformers has for a config."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForSequenceClassification

from snugfit.models.general import is_encoder
from snugfit.models.multimodal import causal_lm

_MOST_ALLOCATED = 2**28


def stock_model(config: Any, dtype: torch.dtype, attention: str | None) -> Any:
    """A language model or, for an encoder, its classifier."""
    config = copy.deepcopy(config)
    if getattr(config, "rescale_every", 0):  # in evaluation mode, RWKV would rescale its weights
        config.rescale_every = 0
    build = AutoModelForSequenceClassification.from_config if is_encoder(config) else causal_lm
    return build(config, dtype=dtype, attn_implementation=attention)


def stock_skeleton(config: Any, dtype: torch.dtype, attention: str | None) -> Any:
    """With its matrices on the meta device.

    Vectors and buffers stay real, since the stock constructor alone knows their values.
    """
    with without_matrices():
        stock = stock_model(config, dtype, attention)
    # As transformers loads them. In 16 bits, a router's bias would send tokens to other experts.
    in_fp32 = tuple(stock._keep_in_fp32_modules_strict or ())
    for name, buffer in stock.named_buffers():
        if buffer.is_floating_point() and name.endswith(in_fp32):
            buffer.data = buffer.float()
    return stock


@contextmanager
def without_matrices() -> Iterator[None]:
    """Modules that are built within this have their matrices on the meta device."""
    with register_module_parameter_registration_hook(_matrix_to_meta), _NoStacks():  # type: ignore[arg-type]
        yield


def _matrix_to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    if parameter.ndim < 2 or parameter.is_meta:
        return parameter
    return nn.Parameter(parameter.to("meta"))


class _NoStacks(TorchFunctionMode):
    """A stack of experts may be more than the host can allocate, even for a moment."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.zeros):
            on_meta = func(*args, **(kwargs or {}) | {"device": "meta"})
            if on_meta.numel() > _MOST_ALLOCATED:
                return on_meta
        return func(*args, **kwargs or {})

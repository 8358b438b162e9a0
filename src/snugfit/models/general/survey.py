"""Finding out how a stock model is put together, by running it on a few tokens without weights."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from snugfit.kernels.logits import LogitTransform
from snugfit.models.general import is_encoder
from snugfit.models.general.passes import StockCache, head_inputs, scalar_inputs
from snugfit.models.linear import is_linear
from snugfit.models.stock_kernels import in_plain_torch
from snugfit.models.tracing import Tracer

_TOKENS = 8
# The first shows a scale and the second a cap. The others show that there is nothing more.
_RAW_LOGITS = torch.tensor([2.0**-14, 2.0**40, -30.0, -1.0, 0.0, 9.0])
# A fused kernel of theirs reads the output layer's weight, so PEFT loads no adapter that has it.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_SURVEYS: dict[str, "Survey"] = {}


@dataclass(frozen=True)
class Survey:
    """What the general path needs to know of a model."""

    blocks: tuple[str, ...]
    """The repeated modules, in the order in which they run."""
    repeats: int
    """How often a block runs in one pass, at most."""
    width: int
    """Of one token's state between blocks, which may be several streams."""
    untouchable: frozenset[str]
    """Linear layers whose weight the model reads itself, so that no other can stand in."""
    transform: LogitTransform
    vocabulary: int
    """How many of the head's rows give logits."""
    cache_per_row: int
    cache_per_token: int
    """In elements. A state of fixed size counts twice, since it is often kept in fp32."""

    @property
    def caches(self) -> bool:
        return bool(self.cache_per_row or self.cache_per_token)


def survey(skeleton: Any) -> Survey:
    """Of a stock model. Raises a ValueError with the reason if the general path cannot run it."""
    if (key := str(skeleton.config.to_dict() | {"dtype": None})) not in _SURVEYS:
        stock = hollowed(copy.deepcopy(skeleton).float().eval())
        for vector in (weight for weight in stock.parameters() if weight.ndim == 1):
            vector.data = torch.linspace(1, 2, len(vector))  # so that a learnt scale shows
        for module in (m for m in stock.modules() if getattr(m, "chunk_size", None)):
            module.chunk_size = min(module.chunk_size, _TOKENS)  # a scan pads its tokens to this
        with torch.no_grad(), in_plain_torch(), Tracer():  # which skips the matmuls
            _SURVEYS[key] = _survey(stock)
    return _SURVEYS[key]


def hollowed(model: Any) -> Any:
    """On the CPU, with zeros that take no memory for its weights on the meta device."""
    zeros = {
        weight: nn.Parameter(torch.zeros((), dtype=weight.dtype).expand(weight.shape), False)
        for weight in model.parameters()
        if weight.is_meta
    }
    for module in model.modules():
        module._parameters = {name: zeros.get(p, p) for name, p in module._parameters.items()}
    return model


def read_transform(stock: Any) -> tuple[LogitTransform, int]:
    """What a model does to its raw logits, and how many it keeps. Some are planted to see."""
    head = stock.get_output_embeddings()
    if not isinstance(head, nn.Linear) or head.state_dict().keys() - {"weight", "bias"}:
        raise ValueError("its head is not a plain linear layer")

    def plant(head: Any, inputs: Any, logits: Tensor) -> None:
        if logits.shape[:-1] != (1, 2):
            raise ValueError("its head does not read one state for each token")
        logits[..., : len(_RAW_LOGITS)] = _RAW_LOGITS

    with head.register_forward_hook(plant):
        logits = stock(input_ids=torch.tensor([[3, 4]]), use_cache=False).logits[0, -1]
    (low, high), (tiny, huge) = logits[:2].tolist(), _RAW_LOGITS[:2].tolist()
    scale = float(f"{low / tiny:.6g}")
    transform = LogitTransform(scale, high if high < scale * huge / 2 else None)
    if not torch.allclose(transform.apply(_RAW_LOGITS), logits[: len(_RAW_LOGITS)], rtol=1e-4):
        raise ValueError("it does more to its logits than scale and cap them")
    return transform, len(logits)


def _survey(stock: Any) -> Survey:
    encodes = is_encoder(stock.config)
    transform, vocabulary = (
        (LogitTransform(), stock.config.vocab_size) if encodes else read_transform(stock)
    )
    uses = Counter(weight for _, weight in stock.named_parameters(remove_duplicate=False))
    calls: Counter[str] = Counter()
    widths = []

    def enter(name: str, block: nn.Module, args: tuple[Any, ...], kwargs: Any) -> None:
        if any(isinstance(each, Cache) for each in (*args, *kwargs.values())):
            raise ValueError("its blocks fill a cache even in training, so none can run twice")
        if args and isinstance(args[0], Tensor):
            calls[name] += 1
            widths.append(args[0].numel() // _TOKENS)

    watched = {}
    hooks = []
    for name, block in _listed_modules(stock):
        # Blocks are sharded and streamed one by one, which a weight that they share would not be.
        if all(uses[weight] == 1 for weight in block.parameters()):
            hooks.append(block.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
            for path, layer in list(block.named_modules(prefix=name)):
                if is_linear(layer):
                    watched[path] = _Watched(layer)
                    stock.set_submodule(path, watched[path])

    tokens = torch.full((1, _TOKENS), 3)
    scalar_inputs(stock, tokens) if encodes else head_inputs(stock, tokens, use_cache=False)
    if not calls:
        raise ValueError("it has no list of blocks")
    for hook in hooks:
        hook.remove()

    per_row = per_token = 0
    with suppress(Exception):  # the comparison finds out whether it has a cache that works
        cache = StockCache(stock)
        cache.extend(tokens)
        before = _elements(cache.held, set())
        cache.extend(tokens[:, :1])
        per_token = max(0, _elements(cache.held, set()) - before)
        per_row = 2 * max(0, before - _TOKENS * per_token)
    fused = ("out_proj",) if stock.config.model_type in _MAMBAS else ()
    read = frozenset(n for n, layer in watched.items() if layer.is_read or n.endswith(fused))
    sizes = max(calls.values()), max(widths)
    return Survey(tuple(calls), *sizes, read, transform, vocabulary, per_row, per_token)


def _listed_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of its outermost lists that have a matrix in some module of theirs."""
    for name, child in module.named_children():
        is_member = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        if not is_member:
            yield from _listed_modules(child, f"{prefix}{name}.")
        elif any(weight.ndim > 1 for part in child.children() for weight in part.parameters()):
            yield prefix + name, child


def _elements(value: Any, seen: set[int]) -> int:
    """In all the tensors that an object holds."""
    if isinstance(value, Tensor):
        return value.numel()
    if id(value) in seen:
        return 0
    seen.add(id(value))
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
    return sum(_elements(each, seen) for each in value)


class _Watched(nn.Module):
    """A linear layer that notes whether anything else asks for its weight."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        vars(self).update(layer=layer, is_read=False)

    def __getattr__(self, name: str) -> Any:
        self.is_read: bool = self.is_read or name == "weight"
        return getattr(self.layer, name)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layer(inputs)

"""Holding our forward pass to the stock one, on a shrunken copy of a model's config.

Some families ignore a registered attention function, or mix tokens outside it, and return wrong
numbers without an error. So a family runs only if it passes here.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.initialization import no_init_weights

from snugfit.errors import InputError, first_line
from snugfit.kernels.logits import LogitTransform
from snugfit.models.attention import AttentionParams, TorchAttention
from snugfit.models.backbone import Backbone, stock_model
from snugfit.models.layers.attention import attention_sizes
from snugfit.models.multimodal import Multimodal
from snugfit.models.rows import PackedSequence, Tree
from snugfit.models.weights import named_generator

_TOLERANCE = 1e-4
_VOCABULARY = 32
_WINDOW = 3
_TREES = (Tree([3, 9, 4, 17], [[5, 11, 6], [21, 7, 8, 30]]), Tree([12, 13], [[14, 25, 16]]))
_FEED_FORWARD_KEYS = ("intermediate_size", "ffn_dim", "n_inner", "moe_intermediate_size")


def compare_with_stock(config: Any, name: str, whole: Multimodal | None = None) -> LogitTransform:
    """What the family does to its raw logits.

    Raises an InputError with the reason unless packed rows give the stock model's logits.
    The text model of a multimodal one is held to the `whole`, which may change its logits or mask.
    """
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return _compare(config, whole)
    except Exception as error:
        reason = str(error) if type(error) is ValueError else first_line(error)
        family = (whole.config if whole else config).model_type
        raise InputError(
            f"{name} is a {family} model, which snugfit cannot run: "
            f"{reason.splitlines()[0].rstrip('.')}."
        ) from error


def _compare(config: Any, whole: Multimodal | None) -> LogitTransform:
    if config.get_text_config() is not config or getattr(config, "is_encoder_decoder", False):
        raise ValueError("it is not a plain decoder of text")
    if getattr(config, "quantization_config", None):
        raise ValueError("its weights are stored quantised; use the original ones")
    is_causal = whole is not None or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    if not (is_causal and hasattr(config, "num_attention_heads")):
        raise ValueError("it is not a causal language model with attention")
    small, backbone = _with_every_kind(config)
    stock = stock_model(small, torch.float32, "eager").eval()
    for name, weight in stock.named_parameters():
        # Larger than a fresh model's, so that attention and biases leave a mark on the logits.
        weight.normal_(std=weight.shape[-1] ** -0.5, generator=named_generator(0, name))
        weight += weight.ndim == 1 and name.endswith("weight")

    state = stock.state_dict()
    for name in backbone.stored_transposed:
        state[name] = state[name].T
    backbone.stock.load_state_dict(state, assign=True)

    row = PackedSequence.of(_TREES)
    attn_metadata = _CheckedAttention(row, backbone)
    tokens, positions = torch.from_numpy(row.tokens), torch.from_numpy(row.position_ids)
    logits = backbone(tokens, positions, attn_metadata, backbone.language_head)
    if attn_metadata.calls != [layer.mixer.attention_calls for layer in backbone.layers]:
        raise ValueError("not all of its blocks use the registered attention function once")

    stock = whole.around(stock) if whole else stock
    transform = _read_transform(stock)
    sequences = [(tree.prefix, branch) for tree in _TREES for branch in tree.branches]
    for start, (prefix, branch) in zip(row.branch_starts, sequences, strict=True):
        ids = torch.tensor([[*prefix, *branch]])
        expected = stock(ids, use_cache=False).logits[0, len(prefix) :]
        ours = transform.apply(logits[start : start + len(branch)])
        error = float((ours - expected).norm() / expected.norm())
        if not error < _TOLERANCE:
            raise ValueError(f"its packed logits differ from the stock ones by {error:.2%}")
    return transform


def _with_every_kind(config: Any) -> tuple[Any, Backbone]:
    """A shrunken config with as few layers as show every kind, and its skeleton."""
    deep = _shrink(config, config.num_hidden_layers)
    with no_init_weights():  # which would take most of the time
        layers = Backbone(deep, torch.float32).layers
    shallow = _shrink(config, min(len(layers), max(2, 1 + max(map(layers.index, layers)))))
    backbone = Backbone(shallow, torch.float32)
    if len(set(backbone.layers)) == len(set(layers)):
        return shallow, backbone
    return deep, Backbone(deep, torch.float32)  # some kind depends on the model's depth


def _shrink(config: Any, layers: int) -> Any:
    """The first `layers` layers with the same head width, and everything else small."""
    small = copy.deepcopy(config.per_layer_config[0])
    heads, kv_heads, head_dim = attention_sizes(small)
    left_out = config.num_hidden_layers - layers
    few_heads = min(heads, 2)
    changes: dict[str, Any] = {
        "num_hidden_layers": layers,
        "num_attention_heads": few_heads,
        "num_key_value_heads": few_heads if kv_heads == heads else 1,
        "hidden_size": few_heads * head_dim,
        "word_embed_proj_dim": head_dim,
        "vocab_size": _VOCABULARY,
        "vocab_size_per_layer_input": _VOCABULARY,
        "num_kv_shared_layers": max(
            0, (getattr(config, "num_kv_shared_layers", 0) or 0) - left_out
        ),
        "sliding_window": _WINDOW,
        "attention_chunk_size": _WINDOW,
        **dict.fromkeys(_FEED_FORWARD_KEYS, 2 * head_dim),
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    }
    for key, value in vars(config).items():
        if isinstance(value, list) and len(value) == config.num_hidden_layers:
            changes.setdefault(key, value[:layers])
    for key, value in changes.items():
        if getattr(small, key, None) is not None:
            setattr(small, key, value)
    if varying := (config.per_layer_attributes or set()) - changes.keys():
        own = enumerate(config.per_layer_config[:layers])
        small.per_layer_config = {i: {key: getattr(c, key) for key in varying} for i, c in own}
    return small


def _read_transform(stock: Any) -> LogitTransform:
    """Feed the stock model a tiny and a huge raw logit: one shows the scale, the other the cap."""
    tiny, huge = 2.0**-14, 2.0**40

    def plant(head: Any, inputs: Any, logits: Tensor) -> None:
        logits[..., 0], logits[..., 1] = tiny, huge

    with stock.get_output_embeddings().register_forward_hook(plant):
        low, high = stock(torch.tensor([[1]]), use_cache=False).logits[0, 0, :2].tolist()
    scale = float(f"{low / tiny:.6g}")
    return LogitTransform(scale, high if high < scale * huge / 2 else None)


class _CheckedAttention(TorchAttention):
    def __init__(self, row: PackedSequence, backbone: Backbone) -> None:
        super().__init__(row, torch.device("cpu"))
        self._layers, self._block, self.calls = backbone.layers, 0, [0] * len(backbone.layers)

    def at_block(self, index: int) -> "_CheckedAttention":
        self._block = index
        return self

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        self.calls[self._block] += 1
        self._layers[self._block].mixer.check(query, key, value, params)
        if params.window not in (None, _WINDOW):
            raise ValueError("its attention does not have the window that its config gives")
        return super().attend(query, key, value, params)

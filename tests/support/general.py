"""Tiny configs of families that take the general path, and of encoders."""

_ENCODER = {"head_dim": None, "num_key_value_heads": None}
GENERAL = {
    # ALiBi, and attention that ignores a registered function
    "bloom": {},
    # a recurrence and a convolution, and a linear layer whose weight the model reads itself
    "mamba": {"state_size": 4},
    # a convolution beside attention, so two kinds of cache
    "lfm2": {"head_dim": 12, "full_attn_idxs": (1,), "block_multiple_of": 16},
    # a dense layer and a norm before the head
    "bert": _ENCODER | {"is_decoder": True},
}
ENCODERS = {
    "bert": _ENCODER,
    "roberta": _ENCODER,
    "deberta-v2": {
        "head_dim": 12,
        "relative_attention": True,
        "pos_att_type": ("p2c", "c2p"),
        "position_buckets": 8,
        "pooler_hidden_size": 48,
    },
    "modernbert": {"head_dim": 12, "local_attention": 4, "cls_token_id": 2, "sep_token_id": 1},
}


def settings(table, family):
    """As `write_model` takes them."""
    return {k: list(v) if isinstance(v, tuple) else v for k, v in table[family].items()}

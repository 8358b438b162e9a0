"""Tiny models whose tokenizers can spell any text, and cut it in different places."""

import string
from itertools import pairwise

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from support.tiny import stock_model, write_model

_SPECIAL = ["<pad>", "<eos>", "<unk>", "<s>"]


def byte_tokenizer(words=(), template=None):
    """As OPT's: bytes, with a start token. Each of `words` is one token."""
    core = _merging(sorted(pre_tokenizers.ByteLevel.alphabet()), words, "Ġ")
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return _with_start_token(core, template)


def piece_tokenizer(words=(), template=None):
    """As Llama 2's: letters, a marker for spaces, and bytes for the rest."""
    alphabet = ["▁", *string.ascii_letters, *(f"<0x{byte:02X}>" for byte in range(256))]
    core = _merging(alphabet, words, "▁", byte_fallback=True)
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return _with_start_token(core, template)


def write_with(folder, tokenizer, family="llama", **changes):
    return write_model(folder, family, tokenizer=tokenizer, vocab_size=len(tokenizer), **changes)


def write_reciter(folder, tokenizer, script):
    """After each id of `script`, which must all differ, the next one is the likeliest."""
    model = stock_model(write_with(folder, tokenizer, gain=0.1))
    with torch.no_grad():
        for place, (token, following) in enumerate(pairwise(script)):
            model.model.embed_tokens.weight[token, place] = 5
            model.lm_head.weight[following, place] = 0.5
    model.save_pretrained(folder)
    return str(folder)


def _merging(alphabet, words, space, **options):
    words = [word.replace(" ", space) for word in words]
    merges = list(dict.fromkeys((w[:i], w[i]) for w in words for i in range(1, len(w))))
    tokens = dict.fromkeys([*_SPECIAL, *alphabet, *(left + right for left, right in merges)])
    return Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges, **options))


def _with_start_token(core, template):
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])
    names = ("pad_token", "eos_token", "unk_token", "bos_token")
    special = dict(zip(names, _SPECIAL, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)

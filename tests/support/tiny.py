"""Tiny stock models with a word-level tokenizer: the word `w7` is the id 7."""

import json
import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

PAD, EOS, UNK = 0, 1, 2
VOCABULARY = 50

_LLAMA_LIKE = {
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_GEMMA = _LLAMA_LIKE | {"sliding_window": 5, "query_pre_attn_scalar": 24}
FAMILIES = {
    "llama": _LLAMA_LIKE,
    "mistral": _LLAMA_LIKE | {"sliding_window": 5, "num_key_value_heads": 1},
    "qwen2": _LLAMA_LIKE | {"tie_word_embeddings": True},
    "qwen3": _LLAMA_LIKE,
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 1.5},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 2},
    "opt": {
        "hidden_size": 64,
        "ffn_dim": 96,
        "num_attention_heads": 4,
        "word_embed_proj_dim": 24,
        "do_layer_norm_before": False,
    },
    "gpt2": {"n_embd": 64, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
}
"""The named families, each with what sets it apart turned on."""


def tiny_config(family="llama", **changes):
    shared = {
        "vocab_size": VOCABULARY,
        "num_hidden_layers": 2,
        "max_position_embeddings": 512,
        "pad_token_id": PAD,
        "eos_token_id": EOS,
        "bos_token_id": None,
    }
    return AutoConfig.for_model(family, **shared | FAMILIES.get(family, _LLAMA_LIKE) | changes)


def word_tokenizer(size=VOCABULARY, order=None):
    """`order` permutes the ordinary words, for a second vocabulary of the same size."""
    words = ["<pad>", "<eos>", "<unk>", *(f"w{i}" for i in order or range(3, size))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    )


def write_model(
    folder, family="llama", *, seed=0, gain=1.0, tokenizer=None, scalar=False, **changes
):
    """Weights are large enough for every part of the model to matter, and `gain` scales them."""
    config = tiny_config(family, **changes, **({"num_labels": 1} if scalar else {}))
    kind = AutoModelForSequenceClassification if scalar else AutoModelForCausalLM
    model = kind.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.ndim > 1:
                weight.copy_(noise * gain / weight.shape[-1] ** 0.5)
            else:
                weight.add_(noise * 0.1 * gain)
    model.save_pretrained(folder)
    (tokenizer or word_tokenizer(config.vocab_size)).save_pretrained(folder)
    return str(folder)


def stock_model(folder, kind=AutoModelForCausalLM):
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def stock_logprobs(model, prompt, response, temperature=1.0):
    """Each response token's log-probability, from a plain forward pass over that one sequence."""
    ids = torch.tensor([[*prompt, *response]], device=model.device)
    logits = model(ids).logits[0, len(prompt) - 1 : -1].float() / temperature
    return logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]


def stock_greedy(model, prompt, limit, stop_ids=()):
    ids = list(prompt)
    with torch.no_grad():
        while len(ids) < len(prompt) + limit and (
            len(ids) == len(prompt) or ids[-1] not in stop_ids
        ):
            ids.append(int(model(torch.tensor([ids], device=model.device)).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def words(ids):
    return " ".join(f"w{i}" for i in ids)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def random_rows(count=12, seed=0, prompt=(1, 8), response=(1, 8), vocabulary=VOCABULARY):
    """By the kind of row that a method reads."""
    rng = random.Random(seed)

    def text(span):
        return words(rng.choices(range(3, vocabulary), k=rng.randint(*span)))

    def rows(more):
        return [{"prompt": text(prompt), **more(index)} for index in range(count)]

    return {
        "prompts": rows(lambda _: {}),
        "responses": rows(lambda _: {"completion": " " + text(response)}),
        "pairs": rows(
            lambda _: {"chosen": f" w3 {text(response)}", "rejected": f" w4 {text(response)}"}
        ),
        "labelled": rows(
            lambda index: {"completion": " " + text(response), "label": index % 2 == 0}
        ),
    }


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))

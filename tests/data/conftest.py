"""Small tokenizers of each common kind, and chat templates in three common styles."""

import importlib.util
import re
import string
from itertools import groupby
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from snugfit.config.values import RowsInMemory
from snugfit.data.render import Renderer

from support.loading import load_sources

CONTROL_TOKENS = [
    "<|im_start|>",
    "<|im_end|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
    "<start_of_turn>",
    "<end_of_turn>",
]
CONTROL_SHAPES = (
    r"<[|｜][^<>\s']*>|<[a-z_]+\|>|</?(?:think|tool_call|tool_response)>|\[/?[A-Z_]{4,}\]"
)
TEMPLATES = {
    "chatml": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "llama3": (
        "{{ bos_token }}{% for m in messages %}"
        "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>"
        "{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
    ),
    # Gemma has no system turn: that text opens the first user turn.
    "gemma": (
        "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
        "<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
        "{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content }}\n\n"
        "{% endif %}{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
    ),
    # As in Qwen3, reasoning is shown in the last turn only.
    "reasoning": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
}


def numbered(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def bpe(alphabet, words, **options):
    """A BPE model that merges each of `words` from left to right, the first word first."""
    merges = list(dict.fromkeys((w[:i], w[i]) for w in words for i in range(1, len(w))))
    vocabulary = numbered(["<unk>", "<s>", "</s>", *alphabet, *(a + b for a, b in merges)])
    return Tokenizer(models.BPE(vocabulary, merges, **options))


def byte_level():
    backend = bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), ["Ġsunflower", "sunflower", "Ġ4"])
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    backend.decoder = decoders.ByteLevel()
    return backend


def metaspace():
    alphabet = ["▁", *string.ascii_letters, *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = bpe(alphabet, ["▁sunflower", "▁flower"], byte_fallback=True)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return backend


def word_level():
    words = ["<unk>", "<s>", "</s>", "the", "sun", "flower", "sunflower", "sets"]
    backend = Tokenizer(models.WordLevel(numbered(words), unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return backend


@pytest.fixture(scope="session")
def make_tokenizer():
    """Takes a kind, a template or its name, and a post-processor's pattern such as `<s> $A`."""

    def make(kind, template=None, pattern=None):
        backend = {"bytes": byte_level, "metaspace": metaspace, "words": word_level}[kind]()
        if pattern := pattern or ("<s> $A" if kind == "metaspace" else None):
            backend.post_processor = processors.TemplateProcessing(
                single=pattern, special_tokens=[("<s>", 1), ("</s>", 2)]
            )
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend,
            bos_token="<s>",
            eos_token="</s>",
            pad_token="</s>",
            unk_token="<unk>",
            chat_template=TEMPLATES.get(template, template),
        )
        tokenizer.add_tokens(CONTROL_TOKENS, special_tokens=True)
        return tokenizer

    return make


@pytest.fixture(scope="session")
def gpt2():
    return AutoTokenizer.from_pretrained("openai-community/gpt2")


@pytest.fixture(scope="session")
def smollm2():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session", params=["bytes", "metaspace", "gpt2", "smollm2"])
def lossless_tokenizer(request, make_tokenizer):
    """Each tokenizer that can spell any text."""
    if request.param in ("gpt2", "smollm2"):
        return request.getfixturevalue(request.param)
    return make_tokenizer(request.param)


@pytest.fixture(scope="session")
def stock_template(make_tokenizer):
    """Gives a byte tokenizer with a published template, as the trl package ships it."""
    package = importlib.util.find_spec("trl")
    if package is None:
        pytest.skip("needs trl, for its copies of published templates")

    def make(name):
        template = Path(package.origin).with_name("chat_templates") / f"{name}.jinja"
        tokenizer = make_tokenizer("bytes", template.read_text("utf-8"))
        controls = re.findall(CONTROL_SHAPES, tokenizer.chat_template)
        tokenizer.add_tokens(sorted(set(controls)), special_tokens=True)
        return tokenizer

    return make


@pytest.fixture(scope="session")
def turns_of():
    """For each stretch of trained tokens: all the ids that are read before it, and its own."""

    def turns(prompt, response):
        found = []
        for context, sequence in response.unforked(prompt):
            pairs = zip(sequence.ids, sequence.trained, strict=True)
            for is_trained, run in groupby(pairs, key=lambda pair: pair[1]):
                ids = [token for token, _ in run]
                found += [(context, ids)] * is_trained
                context = context + ids
        return found

    return turns


@pytest.fixture(scope="session")
def chat(make_tokenizer):
    """One token for each byte, in ChatML."""
    return make_tokenizer("bytes", "chatml")


@pytest.fixture(scope="session")
def examples_of(chat):
    """Loads a source, or a list of rows."""

    def load(source, kind="responses", tokenizer=None, limit=2000, **options):
        entry = RowsInMemory(source) if isinstance(source, list) else str(source)
        renderer = Renderer(chat if tokenizer is None else tokenizer)
        limits = {"max_prompt_tokens": limit, "max_response_tokens": limit}
        return load_sources([entry], kind, renderer, **limits | options)

    return load


@pytest.fixture(scope="session")
def shown(chat):
    """An example's prompt, then each response with its trained text in square brackets."""

    def show(example, tokenizer=chat):
        texts = [tokenizer.decode(list(example.prompt))]
        for response in example.responses:
            flags = response.trained or [True] * len(response.ids)
            runs = groupby(zip(response.ids, flags, strict=True), key=lambda pair: pair[1])
            pieces = ((flag, tokenizer.decode([token for token, _ in run])) for flag, run in runs)
            texts.append("".join(f"[{text}]" if flag else text for flag, text in pieces))
        return texts

    return show

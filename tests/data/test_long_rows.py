"""Long texts and conversations get the right ids, for work that grows only with their length."""

import random

import pytest

from snugfit.chat.encoding import Encoder
from snugfit.chat.template import ChatTemplate
from snugfit.data.render import Renderer
from snugfit.errors import InputError

WORDS = ["sun", "flower", " ", " ", "\n", "\n\n", "é", "字", "😀", ", ", "4", "1234567", "  "]
KIND = {"type": "function"}
# Each turn is shown with the number of all those before it.
NUMBERING = "{% for m in messages %}{{ loop.index }}{{ m.content }}</s>{% endfor %}"


def conversation(count, rng):
    messages = [{"role": "system", "content": "Rules"}]
    while len(messages) < count:
        messages.append({"role": "user", "content": f"q{len(messages)} " + rng.choice(WORDS)})
        while rng.random() < 0.3:
            call = {"id": "call00000", "function": {"name": "f", "arguments": {"n": len(messages)}}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call | KIND]})
            messages.append({"role": "tool", "content": "4", "tool_call_id": "call00000"})
        reasoning = {"reasoning_content": "hm"} if rng.random() < 0.3 else {}
        messages.append({"role": "assistant", "content": f"a{len(messages)}", **reasoning})
    return messages


def exchanges(count):
    return [{"role": role, "content": "Hi there"} for role in ("user", "assistant")] * (count // 2)


def spy(monkeypatch, owner, name):
    """The length of the first argument of each call."""
    sizes, stock = [], getattr(owner, name)

    def counted(self, first, *others, **options):
        sizes.append(len(first))
        return stock(self, first, *others, **options)

    monkeypatch.setattr(owner, name, counted)
    return sizes


def test_a_text_of_many_windows_has_the_tokenizers_own_ids(lossless_tokenizer, monkeypatch):
    monkeypatch.setattr("snugfit.chat.encoding._WINDOW", 1024)
    text = "".join(random.Random(0).choices(WORDS, k=5000))
    assert Renderer(lossless_tokenizer).prompt(text) == lossless_tokenizer.encode(text)


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "gptoss", "deepseekv3", "glm4moe", None])
def test_late_turns_too_follow_their_sampling_prompts(
    stock_template, make_tokenizer, turns_of, name
):
    tokenizer = stock_template(name) if name else make_tokenizer("metaspace", NUMBERING)
    renderer, messages = Renderer(tokenizer), conversation(80, random.Random(name or ""))
    prompt, (response,) = renderer.training(messages[:2], [messages[2:]])
    places = [place for place, turn in enumerate(messages) if turn["role"] == "assistant"]
    for place, (context, own) in zip(places, turns_of(prompt, response), strict=True):
        alone = renderer.training(messages[:place], [[messages[place]]])
        assert (context, own) == (alone[0], alone[1][0].ids)


@pytest.mark.parametrize("template", ["chatml", "reasoning"])
def test_the_work_for_a_conversation_grows_with_its_length(
    make_tokenizer, examples_of, monkeypatch, template
):
    tokenizer = make_tokenizer("bytes", template)
    rendered, encoded = (
        spy(monkeypatch, ChatTemplate, "_apply"),
        spy(monkeypatch, Encoder, "_encode"),
    )
    work = []
    for count in (100, 400):
        examples_of([{"messages": exchanges(count)}], tokenizer=tokenizer, limit=None)
        work.append((sum(rendered), sum(encoded)))
        del rendered[:], encoded[:]
    assert all(long < 5 * short for short, long in zip(*work, strict=True))


@pytest.mark.parametrize(
    "row",
    [
        lambda text: {"text": text},
        lambda text: {"prompt": "Q", "completion": text},
        lambda text: {"messages": [{"role": "user", "content": text}, *exchanges(2)[1:]]},
    ],
)
def test_a_row_that_is_far_too_long_is_dropped_after_its_start(examples_of, monkeypatch, row):
    encoded = spy(monkeypatch, Encoder, "_encode")
    assert len(examples_of([row("many words " * 400_000), row("Few")])) == 1
    assert sum(encoded) < 100_000


def test_what_is_past_a_stated_limit_is_refused(examples_of, make_tokenizer, monkeypatch):
    with pytest.raises(InputError, match=r"10,002 messages\. The most is 10,000"):
        examples_of([{"messages": exchanges(10_002)}])
    numbering = make_tokenizer("bytes", NUMBERING)
    with pytest.raises(InputError, match=r"502 messages.* the most is 500"):
        examples_of([{"messages": exchanges(502)}], tokenizer=numbering, limit=None)
    monkeypatch.setattr("snugfit.data.render.MAX_TREE_TOKENS", 1000)
    rows = [
        {
            "messages": [
                turn | {"thinking": "So"} if n % 2 else turn for n, turn in enumerate(exchanges(40))
            ]
        }
    ]
    with pytest.raises(InputError, match="more than 1,000 tokens"):
        examples_of(rows)

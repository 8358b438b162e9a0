"""Under every chat template that TRL ships, a turn is trained whole, after its sampling prompt."""

import importlib.util
import json
import random
import re
from datetime import datetime
from itertools import count
from pathlib import Path

import pytest

from snugfit.data.render import Renderer
from snugfit.errors import InputError

TRL = importlib.util.find_spec("trl")
NAMES = (
    sorted(p.stem for p in Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
)
CONVERSATIONS = 4
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Which"}}}
TOOLS = tuple(
    {"type": "function", "function": {"name": name, "description": "A", "parameters": PARAMETERS}}
    for name in ("lookup", "compute")
)


def conversation(rng, with_tools, with_system):
    """Every text has a word of its own, such as said7q."""
    numbers = count()

    def words(kind):
        return f"{kind}{next(numbers)}q" + rng.choice(["", ".", " é, 4", "\nand on"])

    def turn(calls):
        message = {
            "role": "assistant",
            "content": "" if calls and rng.random() < 0.6 else words("said"),
        }
        style = rng.choice([None, "inline", "reasoning_content", "thinking"])
        if style == "inline":
            message["content"] = f"<think>\n{words('thought')}\n</think>\n\n{message['content']}"
        elif style:
            message[style] = words("thought")
        return message | ({"tool_calls": calls} if calls else {})

    def call(name):
        function = {"name": name, "arguments": {"key": f"argument{next(numbers)}q"}}
        return {"id": f"call{next(numbers):05}", "type": "function", "function": function}

    messages = [{"role": "system", "content": words("rule")}] * with_system
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": words("asked")})
        for _ in range(rng.randint(0, 2) * with_tools):
            calls = [call(name) for name in ("lookup", "compute")[: rng.choice([1, 1, 1, 2])]]
            messages.append(turn(calls))
            for one in calls:
                origin = {"tool_call_id": one["id"], "name": one["function"]["name"]}
                messages.append({"role": "tool", "content": words("result"), **origin})
        messages.append(turn([]))
    return messages


def own_words(value):
    return sorted(re.findall(r"(?:said|thought|argument|asked|rule|result)\d+q", str(value)))


def stock(tokenizer, messages, tools, **options):
    try:
        return tokenizer.apply_chat_template(
            messages, tools=tools or None, tokenize=False, **options
        )
    except Exception as error:
        return error


@pytest.mark.parametrize("name", NAMES)
def test_each_turn_is_trained_whole_after_its_sampling_prompt(stock_template, turns_of, name):
    tokenizer, rng = stock_template(name), random.Random(name)
    plain = Renderer(tokenizer, now=datetime.now())
    support = plain.template.tool_support
    shows_tools = support.schemas and support.calls and not support.wants_text_arguments
    reads_strings = "asked0q" in str(stock(tokenizer, [{"role": "user", "content": "asked0q"}], ()))
    trained = 0
    for number in range(CONVERSATIONS):
        tools = TOOLS * (number % 2 == 0)
        messages, renderer = conversation(rng, bool(tools), number < 2), plain.for_row(tools, {})
        places = [place for place, turn in enumerate(messages) if turn["role"] == "assistant"]
        is_as_stock = reads_strings and (shows_tools or not tools)
        whole = stock(tokenizer, messages, list(tools))
        try:
            prompt, (response,) = renderer.training(messages[: places[0]], [messages[places[0] :]])
        except InputError as error:
            assert isinstance(whole, Exception)
            assert not is_as_stock or str(whole).strip()[:40] in str(error)
            continue
        assert not (is_as_stock and isinstance(whole, Exception))
        trained += 1

        for place, (context, own) in zip(places, turns_of(prompt, response), strict=True):
            assert context == renderer.prompt(messages[:place])
            assert own_words(tokenizer.decode(own)) == own_words(messages[place])
            assert own[-1] in renderer.stop_ids
            before = [turn for turn in messages[:place] if turn["role"] != "assistant"]
            assert set(own_words(before)) <= set(own_words(tokenizer.decode(context)))
            if is_as_stock and not renderer.template.moves_system(messages):
                text = stock(tokenizer, messages[:place], list(tools), add_generation_prompt=True)
                assert context == tokenizer.encode(text, add_special_tokens=False)
            written = tokenizer.decode(context[-3:] + own)
            for call in messages[place].get("tool_calls", ()):
                if "tool" not in tokenizer.chat_template:
                    assert f"<tool_call>\n{json.dumps(call['function'])}\n</tool_call>" in written
            for thought in re.findall(r"thought\d+q", written):
                if not re.search("think|reasoning", tokenizer.chat_template):
                    assert re.search(rf"<think>\n{thought}[^<]*\n</think>", written)
    assert trained

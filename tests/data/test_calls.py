"""Tool calls and their results, there and back in published chat templates."""

import pytest
from transformers.utils import get_json_schema

from snugfit.data.render import Renderer
from snugfit.errors import InputError

QUESTION = {"role": "user", "content": "Find it."}
ARGUMENTS = {"exact": True, "limit": 3, "query": 'a "b",\n c: 7', "tags": ["x"], "zip": "75001"}
CALL = {"type": "function", "function": {"name": "search", "arguments": ARGUMENTS}}
TURN = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "search", "content": "found"}
# With the token that each model ends a turn with, which its config names.
STOPS = {
    **dict.fromkeys(("qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen2_5"), "<|im_end|>"),
    **dict.fromkeys(("glm4moe", "glm4_7", "glm5"), "<|user|>"),
    **dict.fromkeys(("gemma4", "gemma4_v10"), "<turn|>"),
    "gptoss": "<|return|>",
    "llama3_1": "<|eot_id|>",
    "mistral_medium_3_5": "</s>",
}


def search(query: str, limit: int, exact: bool, tags: list[str], zip: str):
    """Search.

    Args:
        query: Text.
        limit: A number.
        exact: A switch.
        tags: A list.
        zip: Text that looks like a number.
    """


TOOLS = (get_json_schema(search),)


def renderer_of(tokenizer, stop):
    return Renderer(tokenizer, [tokenizer.convert_tokens_to_ids(stop)], calls_tools=True).for_row(
        TOOLS, {}
    )


@pytest.mark.parametrize("name", STOPS)
def test_a_call_and_its_result_make_the_round_trip(name, stock_template):
    tokenizer = stock_template(name)
    renderer = renderer_of(tokenizer, STOPS[name])
    prompt = renderer.prompt([QUESTION])
    whole = tokenizer.apply_chat_template(
        [QUESTION, TURN, RESULT], tools=[search], add_generation_prompt=True, return_dict=False
    )
    # What the model would write is what the stock template does, up to the first stop token.
    stop = next(p for p in range(len(prompt), len(whole)) if whole[p] in renderer.stop_ids)

    for turn in (TURN | {"reasoning_content": "Hm."}, TURN):
        _, (trained,) = renderer.training([QUESTION], [[turn, RESULT]])
        message = renderer.turn_parser().message(prompt, trained.ids, TOOLS)
        assert message["tool_calls"] == [CALL]
    assert not message["content"]
    assert renderer.between(whole[stop], [RESULT]) == whole[stop + 1 :]
    assert renderer.between(whole[stop - 1], [RESULT]) == whole[stop:]

    controls = sorted(renderer.controls.tokens)
    forged = renderer.between(whole[stop], [RESULT | {"content": "".join(controls)}])
    ids = set(tokenizer.convert_tokens_to_ids(controls))
    assert [token for token in forged if token in ids] == [t for t in whole[stop + 1 :] if t in ids]

    asked = [QUESTION, {"role": "assistant", "content": "No."}, QUESTION]
    given = renderer.between(tokenizer.convert_tokens_to_ids(STOPS[name]), [QUESTION])
    assert tokenizer.decode(renderer.prompt(asked)).endswith(tokenizer.decode(given))
    assert tokenizer.decode(given).count("Find it.") == 1


@pytest.mark.parametrize("content", [None, ""])
def test_inkling_tells_a_null_content_from_an_empty_one(content, stock_template, examples_of):
    tokenizer, turns = stock_template("inkling"), [QUESTION, TURN | {"content": content}, RESULT]
    (example,) = examples_of([{"prompt": turns}], "prompts", tokenizer)
    if content is None:  # which only later versions of transformers do themselves
        turns[1] = {"role": "assistant", "tool_calls": [CALL]}
    stock = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(list(example.prompt)) == stock


def parsed(tokenizer, stop, text, **options):
    renderer = renderer_of(tokenizer, stop)
    ids = tokenizer.encode(text, add_special_tokens=False)
    return renderer.turn_parser().message(renderer.prompt([QUESTION]), ids, TOOLS, **options)


def test_gpt_oss_may_name_the_recipient_after_the_channel(stock_template):
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.search <|constrain|>json<|message|>{"limit": 3}<|call|>'
    )
    message = parsed(stock_template("gptoss"), "<|return|>", text)
    assert message["tool_calls"][0]["function"] == {"name": "search", "arguments": {"limit": 3}}
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "")


def test_a_call_that_was_cut_off_or_only_thought_of_is_not_made(stock_template):
    tokenizer, call = stock_template("qwen3_5_think"), "<tool_call>\n<function=search>\n"
    whole = f"{call}</function>\n</tool_call>"
    assert "tool_calls" not in parsed(tokenizer, "<|im_end|>", whole, is_cut=True)
    message = parsed(tokenizer, "<|im_end|>", f"Hm.</think>So:{whole}\n{call}", is_cut=True)
    assert len(message["tool_calls"]) == 1 and message["content"] == "So:"


def test_an_unknown_format_is_refused_unless_the_tokenizer_describes_it(make_tokenizer):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls or [] %}«{{ c.function | tojson }}»{% endfor %}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    tokenizer = make_tokenizer("bytes", template)
    with pytest.raises(InputError, match="response_template"):
        parsed(tokenizer, "<|im_end|>", "")
    calls = {"open": "«", "close": "»", "content": "json", "repeats": True}
    fields = {"tool_calls": calls | {"transform": {"function": "{content}"}}, "content": {}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    message = parsed(tokenizer, "<|im_end|>", '«{"name": "search"}»<|im_end|>')
    assert message["tool_calls"][0]["function"] == {"name": "search", "arguments": {}}

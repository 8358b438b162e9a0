"""Turns under templates that cut reasoning, move system text or check the order of turns."""

import json

import pytest

from snugfit.data.render import Renderer
from snugfit.errors import InputError

SYSTEM = {"role": "system", "content": "Reply in French."}
CALL = {"id": "call00001", "function": {"name": "stock", "arguments": {"item": "pen"}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL | {"type": "function"}]}
RESULT = {"role": "tool", "content": "4", "tool_call_id": "call00001"}
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string", "description": "Any"}}}
FUNCTION = {"name": "stock", "description": "Items", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
# As Mistral v0.3 does: the tools and the system text stand with the last question only.
MOVING = """\
{%- set turns = messages | rejectattr('role', 'eq', 'system') | list %}
{%- for m in turns if m.role != 'tool' and not m.tool_calls %}
{%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('no turns') }}{% endif %}
{%- endfor %}
{%- for m in turns %}
{%- if m.role == 'user' %}
{%- if tools and not turns[loop.index:] | selectattr('role', 'eq', 'user') | list %}
{{- '(' ~ tools | tojson ~ ')' }}{% endif %}
{{- '[' ~ (messages[0].content if loop.last and turns != messages else '') ~ m.content ~ ']' }}
{%- elif m.role == 'tool' %}{{ '=' ~ m.content }}
{%- elif m.tool_calls %}{{ m.tool_calls[0].function | tojson ~ eos_token }}
{%- else %}{{ m.content ~ eos_token }}{% endif %}
{%- endfor %}"""


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


@pytest.fixture
def trained(examples_of, turns_of):
    """The text of each trained turn, once its context has proved to be the stock prompt."""

    def texts(tokenizer, messages, variables=None, tools=None):
        row = {"messages": messages, "tools": tools, "chat_template_kwargs": variables}
        (example,) = examples_of([row], tokenizer=tokenizer, limit=5000)
        turns = turns_of(example.prompt, example.responses[0])
        options = {"add_generation_prompt": True, "return_dict": False, **(variables or {})}
        assert [context for context, _ in turns] == [
            tokenizer.apply_chat_template(messages[:place], tools, **options)
            for place, message in enumerate(messages)
            if message["role"] == "assistant"
        ]
        return [tokenizer.decode(own) for _, own in turns]

    return texts


@pytest.mark.parametrize(
    "reply",
    [
        assistant("<think>\nSo.\n</think>\n\nNine."),
        assistant("Nine.", reasoning_content="So."),
        assistant("Nine.", thinking="So."),
    ],
    ids=["inline", "reasoning_content", "thinking"],
)
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("deepseek_r1_distill", "So.\n</think>\n\nNine.<\uff5cend▁of▁sentence\uff5c>"),
        ("qwen3", "<think>\nSo.\n</think>\n\nNine.<|im_end|>"),
        ("smollm2", "<think>\nSo.\n</think>\n\nNine.<|im_end|>"),
        ("mistral_medium_3_5", "[THINK]So.[/THINK]Nine.</s>"),
    ],
    ids=["r1", "qwen3", "no place", "mistral"],
)
def test_every_turn_keeps_its_reasoning(stock_template, trained, name, expected, reply):
    assert trained(stock_template(name), [user("Legs?"), reply] * 3) == [expected] * 3


def test_reasoning_gets_both_tags_after_a_prompt_that_has_closed_it(stock_template, trained):
    (text,) = trained(stock_template("laguna"), [user("Q"), assistant("A", thinking="So.")])
    assert text.split()[:4] == ["<think>", "So.", "</think>", "A</s>"]


def test_system_text_stands_with_the_question_that_each_turn_answers(
    make_tokenizer, trained, examples_of, shown
):
    tokenizer = make_tokenizer("bytes", MOVING)
    turns = [SYSTEM, user("Snow?"), assistant("Blanche."), user("Coal?"), assistant("Noir.")]
    assert trained(tokenizer, turns) == ["Blanche.</s>", "Noir.</s>"]
    pair = {"prompt": turns[:4], "chosen": "Noir.", "rejected": "Black."}
    assert shown(examples_of([pair], "pairs", tokenizer)[0], tokenizer) == [
        "[Snow?]Blanche.</s>[Reply in French.Coal?]",
        "[Noir.</s>]",
        "[Black.</s>]",
    ]


def test_a_tool_conversation_is_read_if_the_stock_template_renders_it(
    make_tokenizer, stock_template, trained
):
    turns = [user("Pens?"), CALLING, RESULT, assistant("Four."), user("Ta."), assistant("Bye.")]
    assert trained(make_tokenizer("bytes", MOVING), turns, tools=TOOLS) == [
        json.dumps(CALL["function"]) + "</s>",
        "Four.</s>",
        "Bye.</s>",
    ]
    turns[1] = CALLING | {"thinking": "Look it up."}
    call, *answers = trained(stock_template("gptoss"), turns, tools=TOOLS)
    assert call.startswith("<|channel|>analysis<|message|>Look it up.<|end|>")
    assert call.endswith('{"item": "pen"}<|call|></s>')  # no config here names <|call|> a stop
    assert answers == [f"<|channel|>final<|message|>{said}<|return|>" for said in ("Four.", "Bye.")]


def test_a_completion_may_open_with_the_result_of_the_prompts_call(
    make_tokenizer, examples_of, turns_of
):
    tokenizer = make_tokenizer("bytes", MOVING)
    row = {"prompt": [user("Pens?"), CALLING], "completion": [RESULT, assistant("Four.")]}
    (example,) = examples_of([row], tokenizer=tokenizer)
    ((context, own),) = turns_of(example.prompt, example.responses[0])
    assert tokenizer.decode(context) == f"[Pens?]{json.dumps(CALL['function'])}</s>=4"
    assert tokenizer.decode(own) == "Four.</s>"


def test_a_refusal_of_the_last_message_alone_is_passed_on(make_tokenizer, examples_of):
    row = {"messages": [user("Q"), assistant("A"), user("Q"), user("Q")]}
    with pytest.raises(InputError, match=r"row 1: the chat template refuses .*no turns"):
        examples_of([row], tokenizer=make_tokenizer("bytes", MOVING))


@pytest.mark.parametrize("name", ["olmo3_instruct", "olmo3_think"])
def test_open_instructs_calls_are_trained_where_the_template_reads_them(
    stock_template, trained, name
):
    turns = [user("Pens?"), assistant("", function_calls="stock(item='pen')")]
    (text,) = trained(stock_template(name), turns)
    assert text.endswith("<function_calls>stock(item='pen')</function_calls></s>")


def test_a_rows_variables_reach_the_template(stock_template, trained):
    tokenizer, turns = stock_template("qwen3"), [user("Q"), assistant("A")] * 2
    assert trained(tokenizer, turns, {"enable_thinking": False}) == ["A<|im_end|>"] * 2
    assert trained(tokenizer, turns) == ["<think>\n\n</think>\n\nA<|im_end|>"] * 2


def test_a_rows_variables_override_the_runs(stock_template):
    renderer = Renderer(stock_template("qwen3"), template_kwargs={"enable_thinking": False})
    endings = [
        renderer.tokenizer.decode(renderer.for_row((), own).prompt([user("Q")])).split("assistant")
        for own in ({}, {"enable_thinking": True})
    ]
    assert [ending for _, ending in endings] == ["\n<think>\n\n</think>\n\n", "\n"]


def test_a_turn_after_an_untrained_one_may_share_no_token_with_its_prompt(
    make_tokenizer, examples_of, turns_of
):
    tokenizer = make_tokenizer("bytes", MOVING)
    turns = [user("A"), assistant("B", weight=0), user("C"), assistant("D")]
    (example,) = examples_of([{"messages": turns, "tools": TOOLS}], tokenizer=tokenizer)
    ((context, own),) = turns_of(example.prompt, example.responses[0])
    assert tokenizer.decode(context) == f"[A]B</s>({json.dumps(TOOLS)})[C]"
    assert tokenizer.decode(own) == "D</s>"


@pytest.mark.parametrize("arguments", ["ls -l", '{"item": "pen', ["pen", "ink"]])
def test_arguments_that_are_no_object_are_read_where_the_template_shows_them(
    trained, stock_template, chat, arguments
):
    call = {"type": "function", "function": {"name": "stock", "arguments": arguments}}
    messages = [user("Pens?"), assistant("", tool_calls=[call]), RESULT, assistant("Four.")]
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    assert written in trained(stock_template("qwen3"), messages, tools=TOOLS)[0]
    for tokenizer in (stock_template("qwen3_coder"), chat):
        with pytest.raises(InputError, match="row 1: the arguments of a tool call must be"):
            trained(tokenizer, messages, tools=TOOLS)


def test_a_templates_own_role_is_read_only_where_it_is_shown(trained, stock_template):
    messages = [user("Day?"), {"role": "latest_reminder", "content": "Monday"}, assistant("Mon.")]
    assert "Mon." in trained(stock_template("deepseekv4_1_flash"), messages)[0]
    with pytest.raises(InputError, match="no place for the role 'latest_reminder'"):
        trained(stock_template("qwen3"), messages)


def test_a_greeting_that_could_not_be_sampled_is_context(examples_of, turns_of, stock_template):
    tokenizer = stock_template("qwen3_5_think")
    messages = [SYSTEM, assistant("Bonjour"), user("Snow?"), assistant("Blanche")]
    (example,) = examples_of([{"messages": messages}], tokenizer=tokenizer)
    ((context, own),) = turns_of(example.prompt, example.responses[0])
    options = {"add_generation_prompt": True, "return_dict": False}
    assert context == tokenizer.apply_chat_template(messages[:3], **options)
    assert "Blanche" in tokenizer.decode(own)


def test_a_second_system_message_does_not_replace_the_first(stock_template):
    tokenizer = stock_template("deepseek_r1_distill")
    messages = [SYSTEM, user("A"), assistant("B"), SYSTEM | {"content": "Be brief."}, user("C")]
    prompt = tokenizer.decode(Renderer(tokenizer).prompt(messages))
    assert SYSTEM["content"] in prompt and "Be brief.\n\nC" in prompt

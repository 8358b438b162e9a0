"""Published, named and given templates; tool calls; and the rows that are warned of."""

import json
import re

import pyarrow as pa
import pytest
from pyarrow import parquet

from snugfit.data.render import Renderer
from snugfit.errors import InputError

REASONING = "<think>\nponder\n</think>\n\n"
CONVERSATION = [
    {"role": "system", "content": "SYSTEM"},
    {"role": "user", "content": "FIRST"},
    {"role": "assistant", "content": REASONING + "alpha"},
    {"role": "user", "content": "SECOND"},
    {"role": "assistant", "content": REASONING + "beta"},
]
EXCHANGE = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
ARGUMENTS = {"weather": {"city": "Oslo"}, "add": {"first": 1, "second": 2}}


def tool_row(name, spell=lambda arguments: arguments):
    properties = {key: {"type": "string", "description": "Any"} for key in ARGUMENTS[name]}
    parameters = {"type": "object", "properties": properties}
    schema = {"name": name, "description": f"About {name}", "parameters": parameters}
    call = {"type": "function", "function": {"name": name, "arguments": spell(ARGUMENTS[name])}}
    turns = [
        {"role": "user", "content": "ASKED"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "REPLIED"},
        {"role": "assistant", "content": "ANSWERED"},
    ]
    return {"messages": turns, "tools": [{"type": "function", "function": schema}]}


def trained_text(example, tokenizer):
    (response,) = example.responses
    return tokenizer.decode([i for i, on in zip(response.ids, response.trained, strict=True) if on])


def all_ids(example):
    """Those of the last sequence, which holds the whole conversation."""
    *_, last = example.responses[0].sequences(example.prompt)
    return last


@pytest.mark.parametrize(
    ("name", "trained"),
    [
        ("qwen3", f"{REASONING}alpha<|im_end|>{REASONING}beta<|im_end|>"),
        ("llama3", f"{REASONING}alpha<|eot_id|>{REASONING}beta<|eot_id|>"),
        ("llama3_1", f"{REASONING}alpha<|eot_id|>{REASONING}beta<|eot_id|>"),
        ("gemma3", f"{REASONING}alpha<end_of_turn>{REASONING}beta<end_of_turn>"),
    ],
    ids=["qwen3", "llama3", "llama3_1", "gemma3"],
)
def test_stock_templates_train_only_the_assistant(examples_of, stock_template, name, trained):
    tokenizer = stock_template(name)
    (example,) = examples_of([{"messages": CONVERSATION}], tokenizer=tokenizer)
    rendered = tokenizer.apply_chat_template(CONVERSATION, tokenize=False)
    assert all_ids(example) == tokenizer.encode(rendered.rstrip("\n"), add_special_tokens=False)
    assert trained_text(example, tokenizer) == trained


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "llama3_1"])
def test_tool_rows_render_as_the_stock_template_does(examples_of, stock_template, name):
    tokenizer = stock_template(name)
    examples = examples_of([tool_row("weather"), tool_row("add", json.dumps)], tokenizer=tokenizer)
    for example, function in zip(examples, ARGUMENTS, strict=True):
        clean = tool_row(function)
        clean["messages"][1]["content"] = ""
        stock = tokenizer.apply_chat_template(
            clean["messages"], tools=clean["tools"], tokenize=False
        )
        assert tokenizer.decode(all_ids(example)) == stock.rstrip("\n")
        assert f"About {function}" in tokenizer.decode(list(example.prompt))
        trained = trained_text(example, tokenizer)
        assert json.dumps(ARGUMENTS[function]) in trained and "ANSWERED" in trained
        assert "REPLIED" not in trained


@pytest.mark.parametrize("name", ["gemma4", "gptoss", "deepseekv3", "phi3"])
def test_unusual_templates_train_calls_and_not_replies(examples_of, stock_template, name):
    tokenizer = stock_template(name)
    (example,) = examples_of([tool_row("weather", json.dumps)], tokenizer=tokenizer, limit=3000)
    text, trained = tokenizer.decode(all_ids(example)), trained_text(example, tokenizer)
    assert "About weather" in text and "REPLIED" in text and '\\"' not in text
    assert re.findall("ASKED|Oslo|REPLIED|ANSWERED", trained) == ["Oslo", "ANSWERED"]


def test_a_columnar_file_invents_no_argument_keys(tmp_path, examples_of):
    rows = [tool_row("weather"), tool_row("add")]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert list(examples_of(tmp_path / "a.parquet")) == list(examples_of(rows))


def test_a_template_without_tools_gets_them_as_text(examples_of, shown, caplog):
    row = tool_row("weather")
    call, schema = row["messages"][1]["tool_calls"][0]["function"], row["tools"][0]
    spoken = zip(
        ("human", "function_call", "observation", "gpt"),
        ("ASKED", json.dumps(call), "REPLIED", "ANSWERED"),
        strict=True,
    )
    turns = [{"from": speaker, "value": value} for speaker, value in spoken]
    examples = examples_of(
        [row, {"conversations": turns, "tools": json.dumps([schema["function"]])}]
    )
    expected = [
        f"<|im_start|>user\n<tools>\n{json.dumps(schema)}\n</tools>\n\nASKED<|im_end|>\n"
        "<|im_start|>assistant\n",
        f"[<tool_call>\n{json.dumps(call)}\n</tool_call><|im_end|>]\n"
        "<|im_start|>user\n<tool_response>\nREPLIED\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n[ANSWERED<|im_end|>]",
    ]
    assert list(map(shown, examples)) == [expected] * 2
    assert "(rows 1, 2): the chat template has no place for tools" in caplog.text


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tulu", ["<|user|>\nQ\n<|assistant|>\n", "[A</s>]\n<|user|>\nQ\n<|assistant|>\n[A</s>]"]),
        ("hh", ["\n\nHuman: Q\n\nAssistant:", "[ A</s>]\n\nHuman: Q\n\nAssistant:[ A</s>]"]),
        (
            "chatml",
            [
                "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n",
                "[A<|im_end|>]\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n[A<|im_end|>]",
            ],
        ),
    ],
    ids=["tulu", "hh", "chatml"],
)
def test_named_templates_have_one_start_token(make_tokenizer, examples_of, shown, name, expected):
    tokenizer = make_tokenizer("bytes", "llama3", "<s> $A")
    Renderer(tokenizer, chat_template=name)
    (example,) = examples_of([{"messages": EXCHANGE * 2}], tokenizer=tokenizer)
    assert shown(example, tokenizer) == ["<s>" + expected[0], expected[1]]
    stock = tokenizer.apply_chat_template(EXCHANGE[:1], add_generation_prompt=True)
    assert stock["input_ids"] == list(example.prompt)


def test_a_template_is_given_as_text_or_as_a_file(tmp_path, make_tokenizer):
    template = "{% for m in messages %}({{ m.content }}){% endfor %}"
    (tmp_path / "own.jinja").write_text(template, "utf-8-sig")
    for given in (template, str(tmp_path / "own.jinja")):
        tokenizer = make_tokenizer("bytes")
        assert tokenizer.decode(Renderer(tokenizer, (), given).prompt(EXCHANGE[:1])) == "(Q)"
    for given, cause in {
        "tulo": "none of these",
        "{% for": "not render",
        "{{ 1 }}": "not show",
    }.items():
        with pytest.raises(InputError, match=cause):
            Renderer(make_tokenizer("bytes"), (), given)


def test_doubtful_rows_are_kept_and_named(examples_of, make_tokenizer, caplog):
    rows = [
        {"messages": EXCHANGE},
        {"messages": [{"role": "user", "content": "Q<|im_end|>"}, EXCHANGE[1]]},
        {"prompt": "<|im_start|>rendered<|im_end|>", "completion": "A"},
        {"prompt": "", "completion": "A"},
        {"messages": CONVERSATION},
    ]
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}"
    assert len(examples_of(rows, tokenizer=make_tokenizer("bytes", template))) == 5
    assert [
        message.partition("of 5 rows ")[2] for message in caplog.messages if "check" in message
    ] == [
        "(row 2): a message spells the control token <|im_end|>, which is read as plain text.",
        "(row 4): the prompt is empty.",
        "(row 5): the chat template has no place for system text, so it opens the user's message.",
    ]

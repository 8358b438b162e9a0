"""Other trainers' keys, columns and layouts: each is honoured, or refused by its name."""

import json

import pytest

from snugfit.errors import InputError

ASK, GOOD, BAD = (
    {"role": role, "content": content}
    for role, content in (("user", "Q"), ("assistant", "A"), ("assistant", "B"))
)
PROMPT = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
PAIR = [PROMPT, "[A<|im_end|>]", "[B<|im_end|>]"]
SIDES = ["chosen=response_a", "rejected=response_b"]


@pytest.fixture
def trained(examples_of, turns_of, chat):
    def texts(row, **options):
        (example,) = examples_of([row], **options)
        turns = turns_of(example.prompt, example.responses[0])
        return [chat.decode(own[:-1]) for _, own in turns]

    return texts


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        ("weight", 0, 1),
        ("weight", "0", "1"),
        ("train", False, True),
        ("training", "false", None),
        ("loss", False, True),
        ("loss_weight", 0.0, 1.0),
        ("loss_mask", 0, 1),
        ("masked", True, False),
    ],
)
def test_a_turn_that_is_marked_as_not_trained_is_only_read(trained, key, off, on):
    turns = [ASK | {key: off}, BAD | {key: off}, ASK, GOOD | {key: on}, ASK, BAD | {key: off}]
    assert trained({"messages": turns}) == ["A"]
    spoken = [{"from": t.pop("role"), "value": t.pop("content"), **t} for t in map(dict, turns)]
    assert trained({"conversations": spoken}) == ["A"]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "answer": "A"},
        {"instruction": "Q", "output": "A"},
        {"messages": [ASK, GOOD]},
    ],
)
def test_reasoning_in_a_column_is_trained_or_refused(trained, row):
    expected = trained({"messages": [ASK, GOOD | {"reasoning_content": "Why"}]})
    assert "Why" in expected[0] and trained(row | {"reasoning_content": "Why"}) == expected
    with pytest.raises(InputError, match="add --columns reasoning_content=Reasoning"):
        trained(row | {"Reasoning": "Why"})
    assert trained(row | {"Reasoning": "Why"}, columns=["reasoning_content=Reasoning"]) == expected
    assert trained(row | {"Reasoning": "Why"}, columns=["ignore=Reasoning"]) == ["A"]
    assert trained(row | {"reasoning_content": "", "thinking": True}) == ["A"]


def test_a_column_of_reasoning_is_for_one_turn_that_lacks_it(trained):
    reasoned = [ASK, GOOD | {"reasoning_content": "Why"}]
    assert trained({"messages": reasoned, "reasoning": "Why"}) == trained({"messages": reasoned})
    for turns in (reasoned, [ASK, GOOD, ASK, BAD]):
        with pytest.raises(InputError, match="needs one turn of the assistant"):
            trained({"messages": turns, "reasoning_content": "Other"})


def test_a_system_message_column_opens_the_conversation(examples_of):
    row = {"instruction": "Q", "output": "A"}
    ours, expected = (examples_of([row | {key: "S"}])[0] for key in ("system_message", "system"))
    assert ours.prompt == expected.prompt != examples_of([row])[0].prompt


@pytest.mark.parametrize(
    ("turns", "key"),
    [
        ([ASK, GOOD | {"weight": 0.5}], "weight"),
        ([ASK, GOOD | {"loss_scale": 2}], "loss_scale"),
        ([ASK | {"train": True}, GOOD], "train"),
        ([ASK, GOOD | {"train_detail": [{"begin_offset": 0, "train": False}]}], "train_detail"),
        ([ASK, GOOD | {"refusal": "I cannot."}], "refusal"),
        ([ASK, GOOD | {"unheard_of": False}], "unheard_of"),
    ],
)
def test_any_other_key_of_a_message_is_refused_by_name_until_ignored(trained, turns, key):
    with pytest.raises(InputError, match=rf"row 1: .*'{key}'.*--columns ignore={key}"):
        trained({"messages": turns})
    assert trained({"messages": turns}, columns=[f"ignore={key}"]) == ["A"]


def test_keys_that_only_describe_a_message_change_nothing(trained):
    reply = GOOD | {"refusal": None, "annotations": [], "id": "7", "timestamp": 5}
    assert trained({"messages": [ASK | {"name": "asker"}, reply]}) == ["A"]


def test_an_ignored_key_reaches_no_template(examples_of, make_tokenizer, shown):
    tokenizer = make_tokenizer(
        "bytes", "{% for m in messages %}{{ m.name ~ m.content }}{% endfor %}"
    )
    rows = [{"prompt": [ASK | {"name": "N"}]}]
    for columns, expected in (([], "NQ"), (["ignore=name"], "Q")):
        (example,) = examples_of(rows, "prompts", tokenizer, columns=columns)
        assert shown(example, tokenizer) == [expected]


@pytest.mark.parametrize(
    "column",
    [
        {"weight": 0.3},
        {"loss_mask": [0, 1]},
        {"completion_mask": [0, 1]},
        {"history": [["Q", "A"]]},
        {"roles_to_train": ["user"]},
        {"label": 0},
        {"Context": "A passage"},
    ],
    ids=lambda column: next(iter(column)),
)
def test_a_column_that_cannot_be_honoured_is_refused_by_name_until_ignored(trained, column):
    (key,), row = column, {"messages": [ASK, GOOD]} | column
    with pytest.raises(InputError, match=rf"row 1: the column '{key}'.*ignore={key}"):
        trained(row)
    assert trained(row, columns=[f"ignore={key}"]) == ["A"]


@pytest.mark.parametrize(("key", "off"), [("weight", 0), ("kto_tag", False), ("label", False)])
def test_a_row_that_is_marked_as_not_trained_is_dropped_and_counted(examples_of, caplog, key, off):
    rows = [{"messages": [ASK, BAD], key: off}, {"messages": [ASK, GOOD], key: not off}]
    assert [example.row for example in examples_of(rows)] == [2]
    assert "dropped 1 of 2 rows (row 1)" in caplog.text


@pytest.mark.parametrize("kind", ["responses", "pairs", "labelled", "prompts"])
@pytest.mark.parametrize(
    "column",
    [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template_kwargs": '{"enable_thinking": false}'},
        {"enable_thinking": False},
    ],
    ids=["object", "text", "verl"],
)
def test_template_variables_are_read_for_every_method(examples_of, stock_template, kind, column):
    tokenizer = stock_template("qwen3")
    row = {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]} | column
    for example in examples_of([row], kind, tokenizer):
        assert tokenizer.decode(list(example.prompt)) == PROMPT + "<think>\n\n</think>\n\n"


@pytest.mark.parametrize("variables", [{"persona": "pirate"}, {"tokenize": True}, [1]])
def test_variables_that_the_template_cannot_take_are_refused(trained, variables):
    with pytest.raises(InputError, match=r"row 1: .*'chat_template_kwargs'"):
        trained({"messages": [ASK, GOOD], "chat_template_kwargs": variables})


@pytest.mark.parametrize(
    ("verdicts", "columns"),
    [
        ({"label": ("A", "b")}, []),
        ({"winner": ("model_a", "model_b")}, []),
        ({"label": ("response_a", "response_b")}, []),
        ({"label": (1, 0)}, ["chosen_wins=label"]),
        ({"label": (0, 1)}, ["rejected_wins=label"]),
    ],
)
def test_a_column_that_says_which_side_won_is_obeyed(examples_of, shown, verdicts, columns):
    ((key, (first, second)),) = verdicts.items()
    rows = [
        {"prompt": [ASK], "response_a": "A", "response_b": "B", key: first},
        {"prompt": [ASK], "response_a": "B", "response_b": "A", key: second},
    ]
    assert [*map(shown, examples_of(rows, "pairs", columns=SIDES + columns))] == [PAIR] * 2


@pytest.mark.parametrize("label", [0, 1, 2, True, "left"])
def test_a_label_that_might_mean_either_side_is_refused(examples_of, label):
    row = {"prompt": [ASK], "response_a": "A", "response_b": "B", "label": label}
    with pytest.raises(InputError, match=r"row 1: the column 'label'.*chosen_wins=label"):
        examples_of([row], "pairs", columns=SIDES)


def test_a_tie_is_dropped_and_counted(examples_of, caplog):
    row = {"prompt": [ASK], "response_a": "A", "response_b": "B"}
    rows = [row | {"winner": "tie (bothbad)"}, row | {"winner": "model_a"}]
    assert [example.row for example in examples_of(rows, "pairs", columns=SIDES)] == [2]
    assert "(row 1): its winner is a tie" in caplog.text


@pytest.mark.parametrize(
    "row",
    [
        {
            "input": {"messages": [ASK], "tools": [], "parallel_tool_calls": True},
            "preferred_output": [GOOD],
            "non_preferred_output": [BAD],
        },
        {
            "input": json.dumps({"messages": [ASK]}),
            "preferred_output": [GOOD],
            "non_preferred_output": [BAD],
        },
        {"messages": [ASK, GOOD], "rejected_response": "B"},
        {"messages": [ASK, GOOD], "rejected_response": [BAD]},
        {"messages": [ASK, GOOD], "rejected_messages": [ASK, BAD]},
        {"query": "Q", "response": "A", "rejected_response": "B"},
        {"messages": [ASK], "chosen": GOOD, "rejected": BAD},
        {"messages": [ASK, GOOD], "chosen": "A", "rejected": "B"},
    ],
)
def test_pairs_are_read_in_other_trainers_layouts(examples_of, shown, row):
    assert shown(examples_of([row], "pairs")[0]) == PAIR
    assert shown(examples_of([row])[0]) == PAIR[:2]
    labelled = examples_of([row], "labelled")
    assert [(shown(e)[1], e.columns["label"]) for e in labelled] == [
        (PAIR[1], True),
        (PAIR[2], False),
    ]


def test_a_rejected_response_replaces_only_the_last_reply(examples_of, shown):
    row = {"system": "S", "messages": [ASK, BAD, ASK, GOOD], "rejected_response": "B"}
    prompt = f"<|im_start|>system\nS<|im_end|>\n{PROMPT}B<|im_end|>\n{PROMPT}"
    assert shown(examples_of([row], "pairs")[0]) == [prompt, *PAIR[1:]]


def test_sft_trains_a_whole_conversation_that_stands_beside_its_pair(trained):
    whole = [ASK, GOOD, ASK, GOOD]
    row = {"messages": whole, "chosen": whole, "rejected": [*whole[:3], BAD]}
    assert trained(row) == ["A", "A"]


def test_calls_in_messages_of_their_own_are_one_turn(examples_of, stock_template):
    functions = [{"name": "stock", "arguments": {"item": item}} for item in ("pen", "ink")]
    calls = [{"role": "tool_call", "content": json.dumps(function)} for function in functions]
    swift = [ASK, BAD, *calls, *[{"role": "tool_response", "content": "4"}] * 2, GOOD]
    together = BAD | {"tool_calls": [{"function": function} for function in functions]}
    usual = [ASK, together, *[{"role": "tool", "content": "4"}] * 2, GOOD]
    rows = [{"messages": swift}, {"messages": usual}]
    ours, theirs = examples_of(rows, tokenizer=stock_template("qwen2_5"))
    assert (ours.prompt, ours.responses) == (theirs.prompt, theirs.responses)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [ASK], "rejected_response": "B"}, "lacks its last reply"),
        ({"input": {"messages": [ASK], "seed": 1}, "chosen": "A", "rejected": "B"}, "'seed'"),
        (
            {"messages": [ASK, GOOD], "rejected_response": "B", "rejected_tools": [{"name": "f"}]},
            "'rejected_tools'",
        ),
        (
            {"messages": [ASK, {"role": "tool_call", "content": "f()"}], "rejected_response": "B"},
            "a tool call in message 2",
        ),
    ],
)
def test_a_faulty_pair_is_refused_with_its_true_cause(examples_of, row, cause):
    with pytest.raises(InputError, match=rf"row 1: .*{cause}"):
        examples_of([row], "pairs")


def test_a_system_column_and_a_passage_are_part_of_the_prompt(examples_of, shown):
    rows = [
        {"system": "S", "prompt": "Q", "completion": " A"},
        {"question": "Q", "context": "C", "answer": "A"},
    ]
    prompts = [shown(example)[0] for example in examples_of(rows)]
    assert prompts == ["S\n\nQ", PROMPT.replace("Q", "Q\n\nC")]


@pytest.mark.parametrize("topic", ["drawing", "tier 1", "equality", "bothersome"])
def test_a_label_that_only_begins_like_a_tie_is_none(examples_of, shown, topic):
    row = {"prompt": [ASK], "chosen": "A", "rejected": "B", "label": topic}
    assert [*map(shown, examples_of([row], "pairs"))] == [PAIR]


def test_chatbot_arenas_ties_are_no_wins_of_the_other_side(examples_of):
    row = {"prompt": [ASK], "response_a": "A", "response_b": "B", "winner_model_a": 0}
    rows = [row | {"winner_tie": 1}, row | {"winner_tie": 0}]
    kept = examples_of(rows, "pairs", columns=[*SIDES, "chosen_wins=winner_model_a"])
    assert [example.row for example in kept] == [2]


@pytest.mark.parametrize(
    "column",
    [
        {"context": ["First passage", "Second"]},
        {"context": {"title": ["Snow"], "sentences": [["It is white."]]}},
        {"context": [{"role": "user", "content": "Earlier"}]},
        {"history": "[1492] An earlier exchange"},
    ],
)
def test_a_part_of_the_prompt_is_never_lost_whatever_its_form(trained, column):
    with pytest.raises(InputError, match=f"row 1: the column '{next(iter(column))}'"):
        trained({"question": "Q", "answer": "A"} | column)


@pytest.mark.parametrize("copy", ["Q  and more", [{"role": "user", "content": "Q\nand more"}]])
def test_a_copy_of_the_prompt_is_no_cause_to_refuse(trained, copy):
    messages = [ASK | {"content": "Q\nand more"}, GOOD | {"markdown": {"answer": "A"}}]
    assert trained({"messages": messages, "context": copy}) == ["A"]

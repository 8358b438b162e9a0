import json
import logging

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.errors import InputError

SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=20)
words = st.text('ab é字😀"\\{\n', min_size=1, max_size=8).filter(str.strip)
exchanges = st.lists(st.tuples(words, words), min_size=1, max_size=3)


def turn(role, content):
    return {"role": role, "content": content}


def turns_of(pairs):
    return [turn(*one) for pair in pairs for one in zip(("user", "assistant"), pair, strict=True)]


def sharegpt(turns):
    return [{"from": SPEAKERS[one["role"]], "value": one["content"]} for one in turns]


def transcript(turns):
    names = {"user": "Human", "assistant": "Assistant"}
    return "".join(f"\n\n{names[one['role']]}: {one['content']}" for one in turns)


def chatml(turns):
    return "".join(f"<|im_start|>{one['role']}\n{one['content']}<|im_end|>\n" for one in turns)


OPENING = "<|im_start|>assistant\n"


@seeded
@given(pairs=exchanges, system=words)
def test_a_conversation_has_the_stock_ids_and_one_mask_in_every_layout(
    examples_of, shown, chat, pairs, system
):
    turns = [turn("system", system), *turns_of(pairs)]
    *history, (instruction, output) = pairs
    rows = [
        {"messages": turns},
        {"conversations": sharegpt(turns)},
        {"conversations": sharegpt(turns[1:]), "system": system},
        {"prompt": turns[:2], "completion": turns[2:]},
        {"instruction": instruction, "output": output, "history": history, "system": system},
    ]
    *whole, alpaca = examples = examples_of(rows)
    stock = chat.apply_chat_template(turns, return_dict=False)[:-1]
    assert [[*e.prompt, *e.responses[0].ids] for e in examples] == [stock] * len(rows)
    later = (f"\n{chatml([turn('user', q)])}{OPENING}[{a}<|im_end|>]" for q, a in pairs[1:])
    expected = [chatml(turns[:2]) + OPENING, f"[{pairs[0][1]}<|im_end|>]" + "".join(later)]
    assert [shown(example) for example in whole] == [expected] * len(whole)
    assert shown(alpaca)[1] == f"[{output}<|im_end|>]"


@seeded
@given(pairs=exchanges, worse=words)
def test_a_pair_comes_back_the_same_from_every_layout(examples_of, shown, pairs, worse):
    *prompt, good = turns_of(pairs)
    bad = turn("assistant", "c" + worse)
    whole = {"chosen": [*prompt, good], "rejected": [*prompt, bad]}
    strings = {"chosen": good["content"], "rejected": bad["content"]}
    rows = [
        {"prompt": prompt, "chosen": [good], "rejected": [bad]},
        whole,
        whole | {"prompt": pairs[0][0], "messages": whole["chosen"]},
        whole | {"messages": whole["chosen"]},
        {side: sharegpt(turns) for side, turns in whole.items()},
        {side: transcript(turns) for side, turns in whole.items()},
        {side: sharegpt(turns)[-1] for side, turns in whole.items()}
        | {"conversations": sharegpt(prompt)},
        strings | {"instruction": pairs[-1][0], "history": pairs[:-1]},
    ]
    sides = [f"[{one['content']}<|im_end|>]" for one in (good, bad)]
    expected = [chatml(prompt) + OPENING, *sides]
    assert list(map(shown, examples_of(rows, "pairs"))) == [expected] * len(rows)
    assert list(map(shown, examples_of(rows, "prompts"))) == [expected[:1]] * len(rows)


@seeded
@given(prompt=words, completion=words)
def test_plain_strings_stay_plain(examples_of, shown, prompt, completion):
    (example,) = examples_of([{"prompt": prompt, "completion": completion}])
    assert shown(example) == [prompt, f"[{completion}</s>]"]


def test_alpaca_input_follows_the_instruction_and_the_layout_is_announced(
    examples_of, shown, caplog
):
    caplog.set_level(logging.INFO, "snugfit")
    row = {"instruction": "Add", "input": "1 2", "output": "3", "text": "Below is..."}
    first, second = map(shown, examples_of([row, row | {"input": ""}]))
    assert first == [chatml([turn("user", "Add\n\n1 2")]) + OPENING, "[3<|im_end|>]"]
    assert second[0] == chatml([turn("user", "Add")]) + OPENING
    assert "read as Alpaca (instruction + output); kept 2 of 2 rows" in caplog.text


SYSTEM, ASK = turn("system", "S"), turn("user", "Q")
GOOD, BAD = turn("assistant", "A"), turn("assistant", "B")


@pytest.mark.parametrize(
    "row",
    [
        {"system": "S", "prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"system": "S", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": [SYSTEM, ASK], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"system": "S", "prompt": "Q", "completion": [GOOD]},
        {"prompt": [SYSTEM, ASK], "completion": [SYSTEM, ASK, GOOD]},
        {"system": "S", "instruction": "Q", "input": float("nan"), "output": "A"},
        {"messages": np.array([SYSTEM, ASK, GOOD])},
    ],
)
def test_the_system_message_and_the_prompt_are_each_there_once(examples_of, shown, row):
    assert shown(examples_of([row])[0])[:2] == [chatml([SYSTEM, ASK]) + OPENING, "[A<|im_end|>]"]


def test_what_may_be_misread_is_kept_and_named(examples_of, caplog):
    pair = {"prompt": "Why?", "chosen": "A", "rejected": "B"}
    rows = [
        pair | {"system": "Be brief."},
        pair | {"context": "Why", "input": ""},
        pair | {"chosen": json.dumps([GOOD])},
        pair | {"rejected": ""},
        pair | {"rejected": "A</s>"},
    ]
    assert len(examples_of(rows, "pairs")) == 5
    assert [m.partition("of 5 rows ")[2] for m in caplog.messages if "check" in m] == [
        "(row 3): a string spells out messages, and is used as the plain text that it is.",
        "(row 4): a response is empty.",
        "(row 5): chosen and rejected have the same tokens.",
    ]


def test_a_stages_share_does_not_depend_on_the_template(examples_of, make_tokenizer):
    asks = [turn("user", f"q{number}") for number in range(30)]
    rows = [{"chosen": transcript([a, GOOD]), "rejected": transcript([a, BAD])} for a in asks]
    with_template, without = (
        [example.row for example in examples_of(rows, "pairs", one, stage_shares=[2, 4, 4])]
        for one in (None, make_tokenizer("bytes"))
    )
    assert with_template == without


def test_shp_prefers_the_side_that_its_label_names(examples_of, shown):
    row = {"history": "Q", "human_ref_A": "a", "human_ref_B": "b", "score_A": 9, "score_B": 2}
    examples = examples_of([row | {"labels": 1}, row | {"labels": 0}], "pairs")
    a, b = "[a<|im_end|>]", "[b<|im_end|>]"
    assert [shown(example)[1:] for example in examples] == [[a, b], [b, a]]


def test_rm_static_serves_every_method_as_plain_strings(examples_of, shown):
    prompt = "\n\nHuman: Q\n\nAssistant:"
    rows = [{"prompt": prompt, "response": " a", "chosen": " a", "rejected": " b"}]
    assert shown(examples_of(rows, "pairs")[0]) == [prompt, "[ a</s>]", "[ b</s>]"]
    assert shown(examples_of(rows, "responses")[0]) == [prompt, "[ a</s>]"]
    assert shown(examples_of(rows, "prompts")[0]) == [prompt]
    labelled = [(shown(e)[1], e.columns["label"]) for e in examples_of(rows, "labelled")]
    assert labelled == [("[ a</s>]", True), ("[ b</s>]", False)]


def test_hh_without_a_template_is_split_after_its_last_speaker(examples_of, shown, gpt2):
    prompt = "\n\nHuman: Q\n\nAssistant: A\n\nHuman: More\n\nAssistant:"
    rows = [{"chosen": prompt + " It is so", "rejected": prompt + " It is not"}]
    expected = [prompt, "[ It is so<|endoftext|>]", "[ It is not<|endoftext|>]"]
    assert shown(examples_of(rows, "pairs", gpt2)[0], gpt2) == expected


def test_sft_leaves_out_what_is_marked_as_unwanted(examples_of, shown, caplog):
    turns = turns_of([("Q", "bad"), ("R", "good")])
    turns[1]["weight"] = 0
    (example,) = examples_of(
        [{"messages": turns}, {"prompt": "a", "completion": "b", "label": False}]
    )
    assert shown(example)[1] == f"bad<|im_end|>\n{chatml(turns[2:3])}{OPENING}[good<|im_end|>]"
    assert "(row 2): its label is false" in caplog.text


def test_irregular_sharegpt_rows_are_converted_intact_or_reported(
    tmp_path, examples_of, shown, chat, caplog
):
    system, ask, again = turn("system", "S"), turn("user", "Q"), turn("user", "R")
    opener, reply = turn("assistant", "Hello"), turn("assistant", "A")
    prompts = {1: [ask], 2: [system, ask], 3: [ask, again], 4: [opener, ask], 6: [again]}
    rows = [{"conversations": sharegpt([*prompts[number], reply])} for number in (1, 2, 3, 4)]
    rows += [{"conversations": sharegpt([ask])}, sharegpt([again, reply])]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    expected = {n: [chatml(prompt) + OPENING, "[A<|im_end|>]"] for n, prompt in prompts.items()}
    for name in ("a.json", "a.jsonl"):
        assert {example.row: shown(example) for example in examples_of(tmp_path / name)} == expected
        assert f"{name}: dropped 1 of 6 rows (row 5): no assistant reply" in caplog.text
    (tmp_path / "b.jsonl").write_text(f"{json.dumps(rows[-1])}\n" * 2)
    assert list(map(shown, examples_of(tmp_path / "b.jsonl"))) == [expected[6]] * 2


def test_a_template_that_wants_alternating_roles_names_the_row(examples_of, stock_template):
    ask, reply = turn("user", "Q"), turn("assistant", "A")
    rows = [{"conversations": sharegpt(turns)} for turns in ([ask, reply], [ask, ask, reply])]
    with pytest.raises(InputError, match=r"row 2: .*roles must alternate"):
        examples_of(rows, tokenizer=stock_template("gemma3"))


def test_mapped_columns_win_over_those_with_the_usual_names(examples_of, shown):
    rows = [{"Query": "Q", "best": "A", "prompt": "no", "completion": "no", "text": "T"}]
    assert shown(examples_of(rows, columns=["prompt=query", "completion=best"])[0]) == [
        "Q",
        "[A</s>]",
    ]
    assert shown(examples_of(rows, columns=["text=text"])[0]) == ["T", "[</s>]"]


@pytest.mark.parametrize(
    ("mapping", "cause"),
    [
        ("completion=bets", "no column 'bets'. Did you mean best"),
        ("completoin=best", r"read as prompt \+ completion, which has no 'completoin'"),
        ("best", "takes NAME=COLUMN"),
    ],
)
def test_a_mapping_that_would_do_nothing_is_refused(examples_of, mapping, cause):
    with pytest.raises(InputError, match=cause):
        examples_of([{"prompt": "Q", "completion": "B", "best": "A"}], columns=[mapping])

import json
import logging

import pytest

from snugfit.data.render import Renderer
from snugfit.errors import InputError

from support.loading import load_sources

QUESTION = {"role": "user", "content": "Sky?"}
GOOD = {"role": "assistant", "content": "It is blue"}
BAD = {"role": "assistant", "content": "It is red"}
SYSTEM = {"role": "system", "content": "Be brief"}


@pytest.fixture
def load(tmp_path):
    def load_rows(rows, kind, tokenizer, limit=200, **options):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        limits = {"max_prompt_tokens": limit, "max_response_tokens": limit}
        return load_sources([str(path)], kind, Renderer(tokenizer), **limits, **options)

    return load_rows


def texts(tokenizer, example):
    parts = [example.prompt, *(response.ids for response in example.responses)]
    return [tokenizer.decode(list(ids)) for ids in parts]


def wholes(example):
    return [[*example.prompt, *response.ids] for response in example.responses]


def words(count):
    return " sun" * count


def test_every_layout_of_one_exchange_gives_the_stock_ids(load, smollm2):
    rows = [
        {"messages": [QUESTION, GOOD]},
        {"prompt": [QUESTION], "completion": [GOOD]},
        {"prompt": [QUESTION], "completion": "It is blue"},
        {"prompt": "Sky?", "completion": [GOOD]},
        {"question": "Sky?", "answer": "It is blue"},
    ]
    stock = smollm2.apply_chat_template([QUESTION, GOOD], return_dict=False)
    examples = load(rows, "responses", smollm2)
    assert [example.row for example in examples] == [1, 2, 3, 4, 5]
    for example in examples:
        assert wholes(example) == [stock[:-1]]
        assert texts(smollm2, example)[1] == "It is blue<|im_end|>"


def test_a_question_without_a_template_ends_its_line(load, gpt2):
    (example,) = load([{"question": "Sky?", "answer": "Blue"}], "responses", gpt2)
    assert texts(gpt2, example) == ["Sky?\n", "Blue<|endoftext|>"]


def test_a_text_row_has_the_tokenizers_ids_and_a_stop(load, lossless_tokenizer):
    tokenizer = lossless_tokenizer
    (example,) = load([{"text": "The sky is blue"}], "responses", tokenizer)
    assert len(example.prompt) == 1
    assert wholes(example) == [[*tokenizer("The sky is blue")["input_ids"], tokenizer.eos_token_id]]


@pytest.mark.parametrize("opening", [[QUESTION], [SYSTEM, QUESTION, BAD, QUESTION]])
def test_a_repeated_conversation_prompt_counts_once(load, smollm2, opening):
    whole = {"chosen": [*opening, GOOD], "rejected": [*opening, BAD]}
    rows = [
        {"prompt": opening, "chosen": [GOOD], "rejected": [BAD]},
        whole,
        whole | {"prompt": "Sky? "},
        whole | {"prompt": opening},
        whole | {"prompt": opening, "rejected": [BAD]},
    ]
    prompt = smollm2.apply_chat_template(opening, tokenize=False, add_generation_prompt=True)
    examples = load(rows, "pairs", smollm2)
    expected = [prompt, "It is blue<|im_end|>", "It is red<|im_end|>"]
    assert [texts(smollm2, example) for example in examples] == [expected] * len(rows)
    assert all(example.responses == examples[0].responses for example in examples)


def test_a_repeated_string_prompt_counts_once(load, gpt2):
    whole = {"chosen": "The sky is blue", "rejected": "The sky is black"}
    split = {"prompt": "The sky is", "chosen": " blue", "rejected": " black"}
    examples = load([split, whole, whole | {"prompt": "The sky is"}], "pairs", gpt2)
    expected = ["The sky is", " blue<|endoftext|>", " black<|endoftext|>"]
    assert [texts(gpt2, example) for example in examples] == [expected] * 3


def test_answers_that_merely_begin_like_the_prompt_are_kept_whole(load, gpt2):
    row = {"prompt": "1", "chosen": "10", "rejected": "12"}
    (example,) = load([row], "pairs", gpt2)
    assert texts(gpt2, example) == ["1", "10<|endoftext|>", "12<|endoftext|>"]


def test_margins_and_labels_are_kept(load, gpt2):
    pair = {"prompt": "a", "chosen": " b", "rejected": " c"}
    pairs = load([pair | {"margin": 2}, pair], "pairs", gpt2)
    assert [example.columns for example in pairs] == [{"margin": 2.0}, {}]
    rows = [{"prompt": "a", "completion": " b", "label": label} for label in (True, False, 1, 0)]
    labels = [example.columns["label"] for example in load(rows, "labelled", gpt2)]
    assert json.dumps(labels) == "[true, false, true, false]"


def test_prompts_carry_every_column_that_any_row_has(load, smollm2):
    rows = [{"prompt": "Sky?", "answer": 4}, {"question": "Sky?"}, {"messages": [QUESTION, GOOD]}]
    examples = load(rows, "prompts", smollm2)
    blank = {"answer": None, "question": None, "messages": None}
    assert [example.columns for example in examples] == [
        blank | rows[0],
        blank | rows[1] | {"prompt": [QUESTION]},
        blank | rows[2] | {"prompt": [QUESTION]},
    ]
    chat = smollm2.apply_chat_template([QUESTION], tokenize=False, add_generation_prompt=True)
    assert [texts(smollm2, example) for example in examples] == [["Sky?"], [chat], [chat]]


def test_scored_conversations_are_whole_stock_renderings(load, smollm2):
    row = {"prompt": [QUESTION], "chosen": [GOOD], "rejected": [BAD]}
    (example,) = load([row], "pairs", smollm2, for_scoring=True)
    stock = [smollm2.apply_chat_template([QUESTION, end], return_dict=False) for end in (GOOD, BAD)]
    assert wholes(example) == stock
    assert texts(smollm2, example)[1] == "It is blue<|im_end|>\n"


def test_scored_strings_are_joined_and_end_with_one_eos(load, gpt2):
    row = {"prompt": "It is ", "chosen": "blue<|endoftext|>", "rejected": ""}
    (example,) = load([row], "pairs", gpt2, for_scoring=True)
    stock = [gpt2(text + "<|endoftext|>")["input_ids"] for text in ("It is blue", "It is ")]
    assert wholes(example) == stock


def test_a_scored_pair_with_no_common_token_is_reported(load, gpt2):
    with pytest.raises(InputError, match="share no first token"):
        load([{"chosen": "Yes", "rejected": "No"}], "pairs", gpt2, for_scoring=True)


def test_overlong_rows_are_dropped_and_counted(load, make_tokenizer, caplog):
    caplog.set_level(logging.INFO, "snugfit")
    sizes = [(40, 5), (31, 31), (32, 5), (5, 32)]
    rows = [{"prompt": words(p), "completion": words(c)} for p, c in sizes]
    examples = load(rows, "responses", make_tokenizer("words", pattern="<s> $A"), limit=32)
    assert [example.row for example in examples] == [2]
    summary, prompts, responses = caplog.messages
    assert "read as prompt + completion; kept 1 of 4 rows" in summary
    assert "2 of 4 rows (rows 1, 3)" in prompts and "--max-prompt-tokens" in prompts
    assert "1 of 4 rows (row 4)" in responses and "--max-response-tokens" in responses


@pytest.mark.parametrize("for_scoring", [False, True])
def test_a_pair_that_differs_only_past_the_limit_is_refused(load, gpt2, for_scoring):
    row = {"prompt": "a", "chosen": words(32) + " yes", "rejected": words(32) + " no"}
    with pytest.raises(InputError, match=r"No rows are left.*--max-response-tokens"):
        load([row], "pairs", gpt2, limit=32, for_scoring=for_scoring)


def test_rows_without_a_prompt_of_their_own_have_both_limits(load, smollm2):
    rows = [
        {"text": words(99)},
        {"text": words(100)},
        {"messages": [{"role": "user", "content": words(40)}, GOOD]},
        {"messages": [{"role": "user", "content": words(90)}, GOOD]},
    ]
    assert [example.row for example in load(rows, "responses", smollm2, limit=50)] == [1, 3]


def test_rows_with_nothing_to_train_are_dropped(load, smollm2, caplog):
    rows = [
        {"text": " "},
        {"prompt": "a", "completion": ""},
        {"prompt": [SYSTEM], "completion": [QUESTION]},
        {"messages": [QUESTION]},
        {"text": "a"},
    ]
    assert [example.row for example in load(rows, "responses", smollm2)] == [5]
    assert "(rows 1, 2, 3): no response text" in caplog.text
    assert "(row 4): no assistant reply" in caplog.text
    with pytest.raises(InputError, match="chosen and rejected are the same"):
        load([{"chosen": "a", "rejected": "a"}], "pairs", smollm2)


def test_an_empty_file_is_refused(load, gpt2):
    with pytest.raises(InputError, match=r"no rows in .*rows\.jsonl"):
        load([], "responses", gpt2)


def test_files_are_joined_and_keep_their_own_row_numbers(tmp_path, gpt2):
    paths = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    paths[0].write_text('{"prompt": "a", "level": 1}')
    paths[1].write_text('{"prompt": "b"}')
    limits = {"max_prompt_tokens": 8, "max_response_tokens": 8}
    examples = load_sources([str(path) for path in paths], "prompts", Renderer(gpt2), **limits)
    assert [(example.row, example.columns["level"]) for example in examples] == [(1, 1), (1, None)]


@pytest.mark.parametrize(
    ("kind", "row", "cause"),
    [
        (
            "responses",
            {"input": "a", "output": "b"},
            r"Found 'input', 'output'; expected prompt \+",
        ),
        ("responses", {"prompt": "a", "completion": 4}, "'completion' must be a string .* is 4"),
        ("responses", {"text": "a", "image": "a.png"}, "the row has an image, but"),
        ("responses", {"messages": [GOOD | {"content": [{"type": "video"}]}]}, "type video"),
        ("responses", {"Text": "a", "TEXT": "b"}, "'Text' and 'TEXT' could both be"),
        ("responses", {"messages": [SYSTEM, QUESTION, GOOD], "system": "No"}, "system .* differ"),
        ("responses", {"text": None}, "'text' must be a string, but is null"),
        ("responses", {"text": "\ud83d"}, "half of a character"),
        ("responses", {"messages": "a"}, "'messages' must be a list"),
        ("responses", {"messages": [{"from": "gpt", "text": "a"}]}, "'role' and 'content'"),
        ("responses", {"messages": [QUESTION, GOOD | {"role": "bob"}]}, 'message 2 .* is "bob"'),
        ("responses", {"messages": [GOOD | {"content": ["a"]}]}, "content of message 1"),
        ("responses", {"messages": [GOOD | {"tool_calls": [{}]}]}, "tool call .* 'name'"),
        ("responses", {"messages": [QUESTION, GOOD]}, "no chat template"),
        ("pairs", {"chosen": [GOOD], "rejected": [BAD]}, "the pair has no prompt"),
        ("pairs", {"chosen": [QUESTION, GOOD], "rejected": [SYSTEM, BAD]}, "the same prompt"),
        ("pairs", {"chosen": "a", "rejected": "b", "margin": "1,234"}, "finite number"),
        ("pairs", {"chosen": "a", "rejected": "b", "margin": float("nan")}, "finite number"),
        ("labelled", {"prompt": "a", "completion": "b", "label": "maybe"}, "true, false, 1 or 0"),
        ("labelled", {"prompt": "a", "completion": "b", "label": -1}, "true, false, 1 or 0"),
    ],
)
def test_a_bad_row_is_refused_with_file_row_and_cause(load, gpt2, kind, row, cause):
    with pytest.raises(InputError, match=rf"rows\.jsonl, row 1: .*{cause}"):
        load([row], kind, gpt2)


def test_a_templates_own_refusal_is_passed_on(load, make_tokenizer):
    tokenizer = make_tokenizer("bytes", "{{ raise_exception('No system role') }}")
    with pytest.raises(InputError, match=r"row 1: .*No system role"):
        load([{"messages": [SYSTEM, QUESTION, GOOD]}], "responses", tokenizer)

"""The built-in answer checkers, and the GSM8K example."""

from fractions import Fraction
from pathlib import Path

import pytest

from snugfit.config.plugins import load_function
from snugfit.errors import InputError
from snugfit.rewards import answers

from support.jobs import build_trainer, train
from support.scoring import rewarded_numbers, wrapped
from support.subwords import byte_tokenizer, write_reciter
from support.tiny import write_rows

GSM8K = Path(__file__).parents[2] / "examples" / "gsm8k.py"


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("48/2 = <<48/2=24>>24 clips.\n#### 72", 72),
        ("#### 72\nQuestion 2: ...", 72),
        ("#### Step 1\nAdd them to get 5.", 5),
        ("So \\boxed{1,250} apples in 3 days", 1250),
        ("She pays $1,234.50.", Fraction("1234.5")),
        ("It falls to -7 degrees", -7),
        ("It costs -$7", -7),
        ("pages 3-7", 7),
        ("1, 2,3", 3),
        ("about .5", Fraction(1, 2)),
        ("3/4 of it", Fraction(3, 4)),
        ("答案是-5。", -5),
        ("答えは.5です", Fraction(1, 2)),
        ("Final answer: 3\nConfidence: 95%", 3),
        ("**Answer:** $18 (9 eggs x $2)", 18),
        ("The final answer is 18 eggs.\nI checked it in 2 ways.", 18),
        ("Answer: 5\nNo, the answer is 7", 7),
        ("Answer:\n1. Add\n2. We get 18", 18),
        ("Answer: She has 3 ducks.\nSo she earns 18.", 18),
        ("\\boxed{5\\ \\Omega}", 5),
        ("\\boxed{5\\,\\mu\\text{m}}", 5),
        ("no number", None),
        ("9" * 5000, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_final_number_earns_the_reward_and_no_other_does(text, number):
    assert rewarded_numbers(text, number) == ([] if number is None else [number])


def test_answer_compares_numbers_and_abstains_without_one():
    completions = ["It is 72.0", [{"role": "assistant", "content": "72"}], "71", "none", "72"]
    solutions = ["48 + 24\n#### 72", 72, "72", "72", None]
    assert answers.answer(completions, solutions) == [1, 1, 0, 0, None]


def test_math_compares_expressions():
    pytest.importorskip("math_verify")
    completions = ["So \\boxed{0.5}", "It is $(x+1)^2$.", "It is 72.", "It is 71.", "1"]
    solutions = ["\\frac{1}{2}", "x^2+2x+1", "48 + 24\n#### 72", 72, None]
    assert answers.math(completions, solutions) == [1, 1, 1, 0, None]


@pytest.mark.parametrize(
    ("solution", "right", "wrong"),
    [
        ("2 1/2", "2.5", "1.5"),
        ("1 200", "1200", "201"),
        ("\\[ x^2+1 \\]", "1+x^2", "x^2"),
        ("√2", "\\sqrt2", "2"),
        ("2sqrt(3)", "√12", "6"),
        ("½", "½", "2"),
        ("x²", "x^2", "x"),
        ("2*pi", "2\\pi", "2"),
        ("Paris", "Paris", "Pairs"),
        ("abc", "cab", "ab"),
    ],
)
def test_math_reads_an_answer_as_it_is_typed(solution, right, wrong):
    pytest.importorskip("math_verify")
    completions = [f"\\boxed{{{each}}}" for each in (right, wrong)]
    assert answers.math(completions, [solution] * 2) == [1, 0]


def test_math_reads_floats_and_prices_and_ignores_unfinished_reasoning():
    pytest.importorskip("math_verify")
    completions = ["$0.00001$", "$5$", "$5$", r"<think>\boxed{5}"]
    assert answers.math(completions, [1e-05, "$5", "$5$", 5]) == [1, 1, 1, 0]


@pytest.mark.parametrize("held_out", [False, True])
@pytest.mark.parametrize(
    ("solution", "message"),
    [
        (r"\sqrt{2}", r"row 3 as one number: .*sqrt.*--reward math"),
        (" ", "bad.jsonl, row 3 has no answer"),
    ],
)
def test_an_answer_that_cannot_be_read_stops_the_run_before_weights_load(
    tiny, tmp_path, monkeypatch, held_out, solution, message
):
    monkeypatch.delattr("snugfit.training.trainer.load_models")
    rows = [{"prompt": f"w{n + 3}", "answer": a} for n, a in enumerate(["1", "2", solution])]
    good, bad = (
        write_rows(tmp_path / "good.jsonl", rows[:2]),
        write_rows(tmp_path / "bad.jsonl", rows),
    )
    data = {"data": good, "eval_data": bad} if held_out else {"data": bad}
    with pytest.raises(InputError, match=message):
        train("grpo", tiny(), tmp_path, reward="answer", **data)


def test_a_row_without_an_answer_is_left_to_the_other_rewards(tiny, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "w3", "answer": None}])
    trainer = build_trainer("ppo", tiny(), tmp_path, data=data, reward=["answer", lambda **_: [4]])
    assert trainer.step(1)[0]["reward"] == 4


@pytest.mark.parametrize("special", [False, True], ids=["plain markers", "special markers"])
@pytest.mark.parametrize(
    ("opening", "said", "reward"),
    [
        ("", ["<think>", "7"], 0),
        ("<think>", ["7"], 0),
        ("<think>", ["7", "</think>", "x"], 0),
        ("<think>", ["6", "</think>", "7", "<|extra_1|>"], 1),
        ("<think></think>", ["7"], 1),
    ],
)
def test_reasoning_is_seen_whoever_opens_it(tmp_path, special, opening, said, reward):
    tokenizer = byte_tokenizer(template="{{ messages[-1].content }}" + opening + "\n\n")
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
    tokenizer.add_tokens(["<|extra_1|>"], special_tokens=True)
    script = tokenizer.convert_tokens_to_ids(["Ċ", *said, "<eos>"])
    model = write_reciter(tmp_path / "model", tokenizer, script)
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "Think.", "answer": 7}])
    trainer = build_trainer("ppo", model, tmp_path, data=data, reward="answer", temperature=0.01)
    (sample,) = trainer.step(1)[1]
    assert (sample["completion_ids"], sample["reward"]) == (script[1:], reward)


def test_math_says_what_to_install(monkeypatch):
    monkeypatch.setattr("snugfit.rewards.functions.find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install"):
        wrapped("math")


def test_the_gsm8k_example_scores_strings_and_messages():
    correct, concludes = (load_function(f"{GSM8K}:{name}") for name in ("correct", "concludes"))
    completions = [
        "600 * 2\nIt is $1,200.00.",
        [{"role": "assistant", "content": "2 + 1200"}],
        "no",
    ]
    assert correct(completions, ["2 * 600\n#### 1200"] * 3) == [1, 1, 0]
    assert concludes(completions) == [1, 0, 0]
    assert correct(["<think>7", "<think>7</think>No.", "<think>6</think>7"], ["7"] * 3) == [0, 0, 1]


@pytest.mark.parametrize("reward", ["answer", f"{GSM8K}:correct"], ids=["built in", "example"])
def test_rows_of_gsm8k_reach_the_checker(tiny, tmp_path, reward):
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "w3 w4", "answer": "3 + 4\n#### 7"}])
    options = {"samples_per_prompt": 200, "max_response_tokens": 1, "log_samples": -1}
    _, samples = build_trainer("grpo", tiny(), tmp_path, data=data, reward=reward, **options).step(
        1
    )
    expected = [sample["completion_ids"] == [7] for sample in samples]
    assert any(expected) and [sample["reward"] for sample in samples] == expected

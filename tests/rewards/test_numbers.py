"""`--reward answer` reads a completion and an answer as the values that they spell."""

import random
from decimal import Decimal
from fractions import Fraction

import pytest

from snugfit.rewards import answers

from support.scoring import rewarded_numbers

SPELLINGS = {
    "1/2": [
        *("0.5", ".5", "0,5", "0.500", "1/2", "1 / 2", "2/4", "½", "1⁄2", "50%", r"50\%", "5e-1"),
        *(r"\frac{1}{2}", r"\dfrac{1}{2}", r"\tfrac12", r"\frac 1{2}", r"{1 \over 2}", "2^{-1}"),
        *(r"$\frac{1}{2}$", r"\(\frac{1}{2}\)", r"\frac{-1}{-2}", "one half", "a half", "half"),
        *("zero point five", "fifty percent", "０．５", "٠٫٥"),
    ],
    "-3/4": [
        *("-0.75", "−0.75", "–3/4", r"-\frac{3}{4}", r"\frac{-3}{4}", r"\frac{3}{-4}", "-¾"),
        *("-$0.75", "$-0.75", r"-\$0.75", "minus 0.75", "negative three quarters", "-75%"),
        r"$- \frac34$",
    ],
    "5/2": [
        *("2.5", "2,5", "2 1/2", "2½", r"2\frac{1}{2}", r"2\,\tfrac12", "2 and a half", "2{,}5"),
        *("two and a half", "two point five", "2.5 cm", r"2.5\text{ cm}^2", "2.5 m²", "2.5kg"),
        *("2.5 km/h", "2.5 m/s", r"2.5^\circ", "2.5°C", "€2,50", "2,50 €", "**2.5**", "+2.5"),
    ],
    "1/3": ["1/3", "⅓", r"0.\overline{3}", r"0.3\overline{3}", "0.3333333333333333", "one-third"],
    "1200": [
        *("1200", "1,200", "1 200", "1\u202f200", "1'200", "1_200", "1{,}200", r"1,\!200", "1.2k"),
        *(r"1\,200", "$1,200.00", "1.200,00", "1.2e3", "1.2E+03", r"1.2 \times 10^{3}", "1.2×10³"),
        *("1.2 x 10^3", r"1.2\cdot10^3", "twelve hundred", "one thousand two hundred", "१२००"),
        *("1.2 thousand", r"\textbf{1200}", "1200 dollars", r"\$1{,}200", "1200."),
        *("1.2K", "1200 K", r"1200\text{K}", "$1200/h", "1200 x-rays"),
    ],
    "1500000": [
        *("1,500,000", "1.500.000", "15,00,000", "1.5 million", "$1.5M", "15 lakh", "150万"),
        *("one and a half million", "one million five hundred thousand", "1500000.0", "1.5M"),
    ],
    "1024": ["1024", "2^{10}", "2^10", "2**10", "2¹⁰", "one thousand and twenty-four"],
    "0": ["0", "0.0", "-0", "zero"],
    "2": ["2", "02", "Two", "2nd"],
}
CASES = [(value, text) for value, texts in SPELLINGS.items() for text in texts]
FRAMES = [
    "{}",
    "After 3 steps, the answer is {}.",
    "So \\boxed{{{}}} in 9 days",
    "<answer>{}</answer> 9",
]


def reward(completion, solution):
    return answers.answer([completion], [solution])[0]


@pytest.mark.parametrize("value", SPELLINGS)
def test_every_spelling_matches_its_own_value_and_no_other_on_either_side(value):
    wrong = [
        (frame.format(text), value)
        for spelt, text in CASES
        for frame in FRAMES
        if reward(frame.format(text), value) != (spelt == value)
    ]
    wrong += [(value, text) for spelt, text in CASES if reward(value, text) != (spelt == value)]
    assert not wrong


def test_random_numbers_in_pythons_own_formats_are_read_back():
    draw = random.Random(0)
    for _ in range(200):
        number = Decimal(draw.randint(-(10**9), 10**9)).scaleb(-draw.choice([0, 1, 2, 4]))
        fraction = Fraction(number)
        grouped = f"{number:,.4f}"
        texts = [f"{number:f}", grouped, f"{number:e}", str(fraction), grouped.replace(",", " ")]
        texts += [grouped.translate(str.maketrans(",.", ".,"))]
        for text in texts:
            assert reward(f"It is {text}, I think.", str(fraction)) == 1, text
            assert answers.expected_number(text).value == fraction, text


@pytest.mark.parametrize(
    ("solution", "right"),
    [
        (1e-05, "0.00001"),
        (1e21, "10^{21}"),
        (0.1 + 0.2, "0.3"),
        (Decimal("7.50"), "7.5"),
        (["72"], "72"),
        ("x = -4", "-4"),
        ("48 + 24 = 72", "72"),
        ("She has 48 and buys 24. She has 72 clips.", "72"),
        ("With 48 and 24, the answer is 72", "72"),
        ("#### 1. Add 48\nIt is 72.", "72"),
        ("48/2 = <<48/2=24>>24\n#### 1,024", "1024"),
        (r"Halve $2$ twice: $\boxed{\frac{1}{2}}$ of 1.", "0.5"),
        ("25", "25%"),
        ("25%", "25"),
    ],
)
def test_answers_as_data_sets_store_them(solution, right):
    assert (reward(right, solution), reward("48", solution)) == (1, 0)


@pytest.mark.parametrize(
    "text",
    [
        *(r"\sqrt{2}", r"2\sqrt{2}", "√2", "sqrt(2)", r"2\pi", "2π", "2 pi", r"\frac{\pi}{2}"),
        *("2x", "x^2", "x²", "x + 2", "2i", "2/x", r"\frac{2}{x}", r"\log_2", r"\pm 2", "2/0"),
        *("2:2", "2^x", "not 2", "more than 2", "9^{9^{2}}", "2e999", "Paris", "1/1/2", "2a"),
    ],
)
def test_what_is_not_one_number_is_neither_an_answer_nor_a_match(text):
    assert answers.expected_number(text) is None
    assert [reward(frame.format(text), 2) for frame in FRAMES] == [0] * len(FRAMES)


@pytest.mark.parametrize(
    "text",
    [
        "1, 2",
        "(1,2)",
        "[1,2)",
        "1 or 2",
        "x = 1 or x = 2",
        "x + y = 2",
        "x < 2",
        "x >= 2",
        "B2",
        "2!",
    ],
)
def test_several_numbers_or_a_relation_are_no_answer(text):
    assert answers.expected_number(text) is None
    assert reward(f"\\boxed{{{text}}}", 2) == 0


def test_close_numbers_differ():
    pairs = [("0.33", "1/3"), (10**20 + 1, 10**20), ("0.0000000000001", 0), ("0.5%", "50%")]
    assert [reward(str(given), expected) for given, expected in pairs] == [0] * len(pairs)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("<think>Perhaps 7", None),
        (r"<think>Perhaps \boxed{7}", None),
        ("<think>It is 7.</think>I cannot say.", None),
        (r"<think>\boxed{7}</think> 8", 8),
        ("It is 7.</think>It is 8.", 8),
        ("<think>6</think>7<think>or 8", 7),
        ("[THINK]7", None),
        ("\\boxed{{7}}", 7),
        ("<reasoning>7", None),
        (r"\boxed{7", None),
        (r"It is 7, and goes in \boxed{}", 7),
        ("It is 7, the one that we want.", 7),
    ],
)
def test_only_what_a_completion_concludes_counts(text, number):
    assert rewarded_numbers(text, number) == ([] if number is None else [number])


@pytest.mark.parametrize(
    "piece", ["1,", "12,", "1 ", "9", "####", r"\boxed{", r"\text{", "one ", " "]
)
def test_a_completion_that_repeats_itself_is_read_to_its_end(piece):
    assert reward(piece * 20_000 + "\n\\boxed{7}", 7) == 1
    assert reward("7" + piece * 20_000 + " or 8", 7777) == 0

"""Built-in rewards for data with a known answer, such as GSM8K."""

import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from math import isnan
from typing import Any

from snugfit.chat.examples import Text
from snugfit.rewards.numerals import CURRENCY, Numeral, in_digits, in_words, latex_characters, plain
from snugfit.rewards.reasoning import without_reasoning

_MARKER = re.compile(
    r"(?P<box>\\(?:boxed|fbox)\b(?!\s*\{\s*\}))|(?P<tag><answer>(?!\s*</answer>))"
    # A Markdown heading such as "#### Step 2" or "#### 2. Add them" marks no answer.
    r"|####(?!#)(?!\s*\d+[.)] +[^\W\d].*\n\s*\S)(?=[\W_]{0,9}(?:\d|[dt]?frac|text))"
)
_CUE = re.compile(r"\banswer(?: is\b|\s?:)[\s:]*", re.IGNORECASE)
_LABEL = re.compile(
    r"(?:\bfinal answer(?: is)?|(?:^|\n)[#> ]{0,9}answer ?:)[\s:]*\Z", re.IGNORECASE
)
_PROSE = re.compile(rf"(?:[^\W\d_]|[\s.,:;!?'\"“”()°。，：{CURRENCY}]|(?<=\w)-(?=\w)|/(?=\w\w))*")

# What makes a number part of something else. A lone letter is a variable unless it is a unit.
_FUNCTIONS = r"sqrt|root of|sin|cos|tan|log|ln|exp"
_VARIABLE = "[bcefijnpqruvwxyz]"
_JOINED_BEFORE = re.compile(
    rf"(?:[\^_/√∛±]|[\^_}}]\{{|\d:|\\[a-z]+ ?\{{|\b(?:{_FUNCTIONS}) ?\(?|[\w)}}] ?[+×÷] ?|\d ?\* ?"
    r"|\d - |\b(?:not|than|at least|at most) \$?)$"
)
_JOINED_AFTER = re.compile(
    r" ?(?:[\^π√∛±×÷+]|\\(?:pi|sqrt|[dt]?frac)|[-*/:] ?\d|/ ?(?:\\|(?![hs])[a-z]\b)"
    rf"|(?:{_FUNCTIONS}|pi|squared|cubed|halves|thirds?)\b|{_VARIABLE}\b(?![./' ]\w|-\w\w))"
    rf"|{_VARIABLE} |a\b(?!\.m)"
)
_TO_LATEX = (
    (r"^(-?[\d.]+)[eE]\+?(-?)0*(\d+)$", r"\1 \\times 10^{\2\3}"),
    (r"(?s)^\\\[\s*(.*)\\\]$", r"\1"),
    (r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),
    (r"(?<=\d) (?=\d{3}(?: \d{3})*(?:\.\d+)?$)", ""),
    (r"(?<![\\A-Za-z])sqrt\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"(?<![\\A-Za-z])pi\b", r"\\pi"),
)
"""Answers as they are typed into a table, which math-verify would misread."""
_SHORTEST_WORD = 4
_CONTEXT = 20
_FLOAT_DIGITS = 12


def answer(completions: Sequence[Text], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if the final number has the value of the `answer` column, else 0. None without one."""
    rewards: list[float | None] = []
    for completion, solution in zip(completions, answer, strict=True):
        expected, given = expected_number(solution), _final(_concluded(completion))
        rewards.append(expected and float(given is not None and _same(expected, given)))
    return rewards


def math(completions: Sequence[Text], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """As `answer`, for any expression that math-verify can show to be equal."""
    from math_verify import parse, verify

    rewards: list[float | None] = []
    for completion, solution in zip(completions, answer, strict=True):
        expected = None if is_blank(solution) else parse(_as_latex(solution))
        text = _concluded(completion)
        is_right = expected and verify(expected, parse(_in_latex(text))) and _spells(text, solution)
        rewards.append(float(bool(is_right)) if expected else None)
    return rewards


BUILT_IN: dict[str, Callable[..., Any]] = {"answer": answer, "math": math}


def is_blank(solution: Any) -> bool:
    if isinstance(solution, float):
        return isnan(solution)
    return solution is None or not _solution_text(solution).rpartition("####")[2].strip()


def expected_number(solution: Any) -> Numeral | None:
    """The one number that an answer, or the end of a worked solution, states beyond doubt."""
    text = without_reasoning(_solution_text(solution)).strip()
    if (marked := _marked(text)) is not None:
        return _only(marked[1])
    sentence = re.split(r"\n|(?<=[^\W\d][.!?]) (?=[A-Z])|(?<=\d\.) (?=[A-Z][a-z])", text)[-1]
    return _only(_CUE.split(plain(sentence.rpartition("####")[2]))[-1])


def _final(text: str) -> Numeral | None:
    kind, part = _marked(text) or ("", plain(text))
    if kind == "box":
        return _only(part)
    if not kind and (stated := _stated(part)):
        return stated
    # Prose is full of "one" and "two", so words count only where no digits could be meant.
    found = list(in_digits(part)) or list(in_words(part))
    if not found:
        return None
    chosen = found[0 if kind == "####" else -1]
    cues = {cue.end() for cue in _CUE.finditer(part, chosen.end)}
    chosen = next((n for n in in_words(part) if n.start in cues), chosen) if cues else chosen
    return chosen if _stands_alone(chosen, part) else None


def _stated(text: str) -> Numeral | None:
    """The number of a line such as "Answer: 18", unless another answer is given after it."""
    cue = max(_CUE.finditer(text), key=re.Match.start, default=None)
    if cue is None or not _LABEL.search(text, 0, cue.end()):
        return None
    line = re.sub(r" \(.*", "", text[cue.end() :].partition("\n")[0]).strip()
    is_short = re.fullmatch(r"\S*[^\s.)](?: \w+)?\.?", line)  # or it may open the working
    return _only(line) if is_short else None


def _marked(text: str) -> tuple[str, str] | None:
    """The kind of the last marker, and the plain text that it marks."""
    marker = max(_MARKER.finditer(text), key=re.Match.start, default=None)
    if marker is None:
        return None
    rest = text[marker.end() :].lstrip()
    if marker["tag"]:
        return "tag", plain(rest.partition("</answer>")[0])
    if marker["box"] and rest.startswith("{"):
        return "box", plain(_braced(rest))
    return "####", plain(rest.partition("\n")[0])


def _braced(text: str) -> str:
    """Nothing, if the text ends before the brace that it starts with is closed."""
    depth = 0
    for brace in re.finditer(r"[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            inside = text[1 : brace.start()]
            return re.sub(r"^\{(.*)\}$", r"\1", inside) if text.startswith("{{") else inside
    return ""


def _only(text: str) -> Numeral | None:
    """The number in a plain text that has nothing else but words, or a sum that leads to it."""
    left, equals, text = text.rpartition("=")
    if equals and not _is_name_or_working(left):
        return None
    text = re.sub(r"^- (?=[\d./]+$)", "-", text.strip().strip("*"))
    found = list(in_digits(text)) or list(in_words(text))
    if len(found) != 1 or re.search(r"\(-?\d+,\d+\)", text):  # that is a point or an interval
        return None
    (numeral,) = found
    before, after = text[: numeral.start], text[numeral.end :]
    is_prose = _PROSE.fullmatch(before) and _PROSE.fullmatch(re.sub(r"^[-/]|/[hs]\b", "", after))
    is_code = re.search(r"[A-Za-z]$", before) and text[numeral.start].isdigit()
    is_factorial = text.endswith("!") and not before and after == "!"
    is_number = is_prose and not is_code and not is_factorial
    return numeral if is_number and _stands_alone(numeral, text) else None


def _is_name_or_working(left: str) -> bool:
    """True of `x =` and `48 + 24 =`, but not of `x + y =` or `x = 2 or x =`."""
    first, *steps = left.split("=")
    if first.endswith(("<", ">", "!")) or any(re.search(r"[A-Za-z;]|, ", s) for s in steps):
        return False
    is_name = re.fullmatch(r"[^\d+\-*/^×]*", first)
    return bool(is_name) or not re.search(r"(?<![A-Za-z'])[b-z](?![A-Za-z])", first)


def _stands_alone(numeral: Numeral, text: str) -> bool:
    before = text[max(0, numeral.start - _CONTEXT) : numeral.start]
    joined = _JOINED_BEFORE.search(before) or _JOINED_AFTER.match(text, numeral.end)
    return numeral.value is not None and not joined


def _same(one: Numeral, other: Numeral) -> bool:
    """A question may ask for a share or for a percentage, so 50% is both 0.5 and 50."""
    assert one.value is not None and other.value is not None
    hundredths = (one.value / 100**one.percent, other.value / 100**other.percent)
    return _equal(one.value, other.value) or _equal(*hundredths)


def _equal(one: Fraction, other: Fraction) -> bool:
    """Exactly, unless one has as many digits as only a float is printed with."""
    rounded = any(n.denominator > 10**9 and abs(n.numerator) > 10**9 for n in (one, other))
    return abs(one - other) <= rounded * abs(one) / 10**_FLOAT_DIGITS


def _as_latex(solution: Any) -> str:
    final = _in_latex(_result(solution))
    for pattern, replacement in _TO_LATEX:
        final = re.sub(pattern, replacement, final)
    return final if "$" in final.lstrip("\\$") or "\\boxed" in final else f"${final.lstrip('$')}$"


def _in_latex(text: str) -> str:
    return re.sub(r"√ ?(?:\(([^()√]*)\)|(\d+|\w))", r"\\sqrt{\1\2}", latex_characters(text))


def _spells(text: str, solution: Any) -> bool:
    """As a product of letters, a word would equal its anagrams."""
    word = re.fullmatch(r"[A-Z]?[a-z]*[aeiou][a-z]*", result := _result(solution))
    return not word or len(result) < _SHORTEST_WORD or result.lower() in text.lower()


def _result(solution: Any) -> str:
    return without_reasoning(_solution_text(solution)).rpartition("####")[2].strip()


def _solution_text(solution: Any) -> str:
    alone = isinstance(solution, list | tuple) and len(solution) == 1
    return str(solution[0] if alone else solution)


def _concluded(completion: Text) -> str:
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    return without_reasoning(text)

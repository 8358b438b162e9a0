"""Built-in rewards for data with a known answer, such as GSM8K."""

import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from importlib.util import find_spec
from typing import Any

from snugfit.data.examples import Text
from snugfit.errors import InputError

_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/[1-9]\d*)?"
)
# A Markdown heading such as "#### Step 2" marks no answer.
_MARKER = re.compile(r"####(?=[\s*$\\]*-?\$?\.?\d)|\\boxed")
_LONGEST_NUMBER = 100


def final_number(text: str) -> Fraction | None:
    """The first number after the last `####` or `\\boxed`, or else the last number of all."""
    marked = max((marker.start() for marker in _MARKER.finditer(text)), default=-1)
    after_marker = _NUMBER.findall(text[marked:]) if marked >= 0 else []
    found = after_marker[:1] or _NUMBER.findall(text)[-1:]
    if not found or len(found[0]) > _LONGEST_NUMBER:
        return None
    top, _, bottom = re.sub("[$,]", "", found[0]).partition("/")
    return Fraction(top) / int(bottom or 1)


def answer(completions: Sequence[Text], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if the final number is that of the `answer` column, else 0. None if that has no number."""
    rewards: list[float | None] = []
    for completion, solution in zip(completions, answer, strict=True):
        expected = final_number(str(solution))
        rewards.append(
            None if expected is None else float(final_number(_text(completion)) == expected)
        )
    return rewards


def math(completions: Sequence[Text], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """As `answer`, for any expression that math-verify can show to be equal."""
    from math_verify import parse, verify

    rewards: list[float | None] = []
    for completion, solution in zip(completions, answer, strict=True):
        final = "" if solution is None else str(solution).rpartition("####")[2].strip()
        expected = parse(final if "$" in final or "\\boxed" in final else f"${final}$")
        rewards.append(float(verify(expected, parse(_text(completion)))) if expected else None)
    return rewards


def built_in(name: str) -> Callable[..., Any]:
    if name == "math" and find_spec("math_verify") is None:
        raise InputError('--reward math needs an extra: pip install "math-verify>=0.8"')
    if name not in ("answer", "math"):
        raise InputError(f"--reward takes FILE.py:FUNCTION, answer or math, not {name!r}.")
    return answer if name == "answer" else math


def _text(completion: Text) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]

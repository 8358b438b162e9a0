"""Numbers as people write them: in digits, in LaTeX or in English words."""

import re
import unicodedata
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

CURRENCY = "$€£¥₹₩₽¢"
_LONGEST = 100


class Numeral(NamedTuple):
    start: int
    end: int
    value: Fraction | None
    """None for one that has no value, such as 1/0, or is too long to work out."""
    percent: bool
    """If so, `value` is the number of hundredths."""


def plain(text: str) -> str:
    """The text with its numbers out of their typesetting: `1{,}000\\frac12` is `1,000 1/2`."""
    text = re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text).translate(_CHARACTERS)
    text = latex_characters(text)
    for pattern, replacement in _TYPESETTING:
        text = re.sub(pattern, replacement, text)
    return text


def latex_characters(text: str) -> str:
    """With superscripts and fractions such as ½ in LaTeX."""
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", lambda run: f"^{{{_decomposed(run[0])}}}", text)
    return re.sub("[¼-¾⅐-⅞]", lambda part: rf"\frac{{{_decomposed(part[0], '}{')}}}", text)


def in_digits(text: str) -> Iterator[Numeral]:
    """Those of a text that is `plain` already."""
    for match in _IN_DIGITS.finditer(text):
        value = _digits_value(match) if len(match[0]) <= _LONGEST else None
        yield _numeral(match, value)


def in_words(text: str) -> Iterator[Numeral]:
    for match in _IN_WORDS.finditer(text):
        yield _numeral(match, _words_value(match))


def _numeral(match: re.Match[str], value: Fraction | None) -> Numeral:
    if value is not None and match["sign"] and match["sign"].strip(CURRENCY + " ") not in "+":
        value = -value
    return Numeral(match.start(), match.end(), value, bool(match["percent"]))


def _decomposed(characters: str, slash: str = "/") -> str:
    return unicodedata.normalize("NFKC", characters).replace("⁄", slash).replace("−", "-")


_CHARACTERS = str.maketrans(
    dict.fromkeys("−–－﹣‐‑", "-")
    | dict.fromkeys("\u00a0\u2009\u202f~", " ")
    | dict.fromkeys("⁄∕／", "/")
    | {"．": ".", "٫": ".", "٬": ",", "％": "%", "＄": "$", "’": "'", "≈": "=", "`": ""}
)
_ARGUMENT = r"(?:\{ ?(-?)([\d.,]{1,50}) ?\}|(\d))"
_TYPESETTING = (
    (r"\\!|\\(?:left|right|displaystyle)\b", ""),
    (r"\{([,.])\}|\\([$%_])", r"\1\2"),
    (r"\\[,;: ()[\]]|\\q?quad\b", " "),
    (r"\^\{\\circ\}|\^\\circ|\\degree", "°"),
    (r"\\(?:times|cdot)(?![a-z])|·", "×"),
    (r"\\approx", "="),
    (r"\\Omega\b", "Ω"),
    (r"\\mu ?(?=\\text|\\mathrm|[A-Za-z])", "μ"),
    # Chinese and Japanese put no space before a number, so a sign there is no hyphen.
    (r"(?<=[\u3040-\u30ff\u3400-\u9fff])(?<![万亿])(?=[-.]\.?\d)", " "),
    (r"\\pm ?", "±"),
    (r"(?<=\d)(?=\\(?:text|mathrm)\{[KMB]\})", " "),  # a unit such as kelvin, and no scale
    *[(r"\\(?:text[a-z]{0,6}|math[a-z]{2}|mbox|boldsymbol|bm) ?\{([^{}]*)\}", r"\1")] * 2,
    (r"(?<=\d)\*\*(?=\d)", "^"),
    (r"\*\*|__", ""),
    (r"[ \t]+", " "),
    (r"\{?([\d.]{1,50}) ?\\over ?([\d.]{1,50})\}?", r"\\frac{\1}{\2}"),
    (r"(?<=\d)(?=\\[dtc]?frac)", " "),
    (rf"\\[dtc]?frac ?{_ARGUMENT} ?{_ARGUMENT}", r"\1\4\2\3/\5\6"),
    (r"(?<![\w-])--(?=\d)", ""),
    (r"(?<=[=$(])( ?)- (?=\d)", r"\1-"),
    (r"\b([mcdk]?m|in|ft|yd|mi|s|units?|met(?:er|re)s?)\^(?:[23]|\{-?[123]\})", r"\1"),
)

_UNITS = "zero one two three four five six seven eight nine"
_TEENS = "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_COUNTS = {word: n for n, word in enumerate(f"{_UNITS} {_TEENS}".split())}
_COUNTS |= {word: 10 * n for n, word in enumerate(_TENS.split(), start=2)} | {"a": 1}
_SCALES = {"thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
_SCALES |= {"billion": 10**9, "trillion": 10**12}
_SHORT_SCALES = {"hundred": 100, "k": 10**3, "m": 10**6, "b": 10**9, "bn": 10**9}
_SHORT_SCALES |= {"万": 10**4, "亿": 10**8}
_PARTS = {"half": 2, "halve": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6}
_PARTS |= {"seventh": 7, "eighth": 8, "ninth": 9, "tenth": 10, "hundredth": 100}

_UNIT, _TEEN, _TEN = (rf"(?:{words.replace(' ', '|')})\b" for words in (_UNITS, _TEENS, _TENS))
_SCALE = rf"(?:{'|'.join(_SCALES)})\b"
_PART = rf"(?:{'|'.join(_PARTS)})s?\b"
_PERCENT = r"(?P<percent> ?%| per ?cent\b)?"
_SIGN_WORD = r"\b(?:minus|negative) "

# Each way to group digits, with its decimal mark. Where two could apply, 1,234 and 1.234 are read
# as in English.
_GROUPINGS = (
    (r"[1-9]\d{0,2}(?:,\d\d){0,9}(?:,\d{3}){1,30}(?!\d)(?:\.\d+)?", "."),
    (r"[1-9]\d{0,2}(?:(?:\.\d{3}){1,30},\d+|(?:\.\d{3}){2,30}(?!\d))", ","),
    (r"[1-9]\d{0,2}(?:[ '_]\d{3}){1,30}(?!\d)(?:[.,]\d+)?", ".,"),
    (r"(?<!\d,)(?<!\d,\ )\d++,\d++(?![,.]\d)", ","),  # but not within a list
    (r"\d+(?:\.\d+)?|(?<![\w.])\.\d+", "."),
)
_DECIMAL = "|".join(pattern for pattern, _ in _GROUPINGS)
_IN_DIGITS = re.compile(
    rf"""
    (?P<sign>(?<![\w)}}])[-+](?:[{CURRENCY}]\ ?)?|[{CURRENCY}]\ ?-?|(?-x:{_SIGN_WORD}))?
    (?:(?P<whole>\d{{1,9}})(?:\ and)?\ (?=\d{{1,2}}/\d))?
    (?P<top>{_DECIMAL})
    (?:(?P<point>\.)?\\(?:overline|bar)\{{(?P<period>\d+)\}})?
    (?:\ ?/\ ?(?P<bottom>{_DECIMAL}))?
    (?:(?:e|\ ?[×x*]\ ?10\^[{{(]?)(?P<exponent>[-+]?\d+)[}})]?
      |\^(?P<power>-?\d+|\{{-?\d+\}}))?
    (?P<half>\ and\ a\ half\b)?
    (?P<scale>\ (?:{_SCALE}|hundred\b)|(?:k|bn|m|b)\b|[万亿])?
    (?-x:{_PERCENT})
    """,
    re.VERBOSE | re.IGNORECASE,
)

_SMALL = rf"(?:{_TEN}(?:[- ]{_UNIT})?|{_TEEN}|{_UNIT})"
_HUNDREDS = rf"(?:(?:{_SMALL}|a) hundred\b(?: (?:and )?{_SMALL})?|{_SMALL})"
_IN_WORDS = re.compile(
    rf"(?P<sign>{_SIGN_WORD})?\b"
    rf"(?P<count>(?:{_HUNDREDS}|a(?= {_SCALE}| {_PART}))"
    rf"(?: {_SCALE}(?:,? (?:and )?{_HUNDREDS})?){{0,4}}|(?=half\b))"
    rf"(?: point(?P<decimals>(?: {_UNIT}){{1,30}})"
    rf"|(?: and (?P<parts>a|{_SMALL}))?[- ]?(?P<part>{_PART}))?"
    rf"(?: (?:a )?(?P<scale>{_SCALE}))?{_PERCENT}",
    re.IGNORECASE,
)


def _digits_value(match: re.Match[str]) -> Fraction | None:
    value, exponent = _decimal(match["top"]), int(match["exponent"] or 0)
    power = int((match["power"] or "1").strip("{}"))
    bottom = _decimal(match["bottom"] or "1")
    if not bottom or max(abs(exponent), abs(power)) > 4 * _LONGEST or (power < 0 and not value):
        return None
    if period := match["period"]:
        places = len(match["top"].partition(".")[2])
        value += Fraction(int(period), (10 ** len(period) - 1) * 10**places)
    value = value / bottom**power if match["bottom"] else value**power
    value += int(match["whole"] or 0) + Fraction(bool(match["half"]), 2)
    return value * Fraction(10) ** exponent * _scale(match)


def _decimal(digits: str) -> Fraction:
    marks = next(marks for pattern, marks in _GROUPINGS if re.fullmatch(pattern, digits))
    return Fraction("".join("." if c in marks else c for c in digits if c.isdigit() or c in marks))


def _scale(match: re.Match[str]) -> int:
    name = (match["scale"] or "").strip()
    # Except after a currency sign, 5m is a length.
    if name in ("m", "b") and not set(match["sign"] or "") & set(CURRENCY):
        return 1
    return (_SCALES | _SHORT_SCALES).get(name.casefold(), 1)


def _words_value(match: re.Match[str]) -> Fraction:
    value = Fraction(_count(match["count"] or "one"))
    if match["decimals"]:
        digits = "".join(str(_count(word)) for word in match["decimals"].split())
        value += Fraction(f"0.{digits}")
    if match["part"]:
        size = _PARTS.get(match["part"].casefold().removesuffix("s"), 1)
        value = value + Fraction(_count(match["parts"]), size) if match["parts"] else value / size
    return value * _scale(match)


def _count(words: str) -> int:
    total = group = 0
    for word in re.findall(r"\w+", words.casefold()):
        if word in _SCALES:
            total, group = total + group * _SCALES[word], 0
        else:
            group = group * 100 if word == "hundred" else group + _COUNTS.get(word, 0)
    return total + group

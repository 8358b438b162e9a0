"""Rows of cells under a header, from delimited text or from a sheet. Every cell is text."""

import ast
import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from snugfit.data.formats.json_rows import parse_json
from snugfit.data.formats.text import TextFile
from snugfit.data.names import folded
from snugfit.data.rows import MAX_ROW_BYTES, NumberedRows, Row, check_bounds, looks_like_messages
from snugfit.errors import InputError

Cells = Sequence[str]
Lines = Iterable[tuple[int, Cells]]
"""Cells with the number of the line that they start on."""

HEADER_WITHIN = 30
"""How many lines may be searched for the header."""

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
# `Dataset.to_csv` writes NumPy's spelling of a list, which has no commas between its items.
_QUOTED_OR_GAP = re.compile(r"""('(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+")|(?<=\})\s+(?=\{)""")
_NAME = re.compile(r"[^\W\d]\w*")


class Dialect(NamedTuple):
    delimiter: str
    is_padded: bool
    """Whether the header has a space after each delimiter. The rows then have one too."""
    is_convincing: bool
    """Whether a file that might as well be prose is a table."""


def sniff(head: str, known: Set[str], preferred: str) -> Dialect:
    """The delimiter under which some line has the most known names, or else the most cells."""

    def judge(delimiter: str) -> tuple[tuple[int, int], Dialect]:
        lines = _sample(head, delimiter)
        if not lines:
            return (0, 0), Dialect(delimiter, False, False)
        place = find_header(lines, known)
        header, body = lines[place], lines[place + 1 : -1] or lines[place + 1 :]
        names = count_known(header, known)
        is_regular = len(header) > 1 and bool(body) and all(len(c) == len(header) for c in body)
        has_names = (delimiter == "\t" and _filled(header) > 1) or all(map(_NAME.fullmatch, header))
        is_padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:] if cell)
        is_convincing = names > 1 or (is_regular and (has_names or names > 0))
        # One column shows no delimiter, and a program that uses semicolons leaves commas bare.
        used = delimiter if len(header) > 1 else _NO_DELIMITER
        return (names, len(header)), Dialect(used, is_padded, is_convincing)

    return max(map(judge, preferred + _DELIMITERS), key=lambda judged: judged[0])[1]


def read_delimited(file: TextFile, dialect: Dialect, known: Set[str]) -> NumberedRows:
    return read_table(file.name, _split_lines(file, dialect), known, file.warn)


def count_known(cells: Cells, known: Set[str]) -> int:
    return len({folded(cell).strip('"') for cell in cells if len(cell) < 200} & known)


def find_header(lines: Sequence[Cells], known: Set[str]) -> int:
    """The first line with the most known names; with none, the first that is filled furthest."""
    scores = [count_known(cells, known) for cells in lines]
    if not any(scores):
        scores = [_filled(cells) for cells in lines]
    return scores.index(max(scores))


def read_table(
    name: str, lines: Lines, known: Set[str], warn: Callable[[str], None]
) -> NumberedRows:
    """Rows count from the first below the header, and empty ones do not count."""
    filled = (line for line in lines if _filled(line[1]))
    first = list(islice(filled, HEADER_WITHIN))
    if not first:
        return
    place = find_header([cells for _, cells in first], known)
    header_line, written = first[place]
    header = [cell.strip() for cell in written]
    if repeated := [column for column in header if column and header.count(column) > 1]:
        raise InputError(f"{name}, line {header_line}: two columns are named {repeated[0]!r}.")
    if any(_filled(cells) >= _filled(header) for _, cells in first[:place]):
        warn(f"line {header_line} is taken for the header, and the lines above it are left out")
    # Files that were joined end to end repeat their header.
    body = (line for line in chain(first[place + 1 :], filled) if line[1] != written)
    for number, (line, cells) in enumerate(body, start=1):
        try:
            yield number, _row(header, cells)
        except InputError as error:
            raise InputError(f"{name}, row {number} (line {line}): {error}") from error


def _filled(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _row(header: Cells, cells: Cells) -> Row:
    width = max(place for place, column in enumerate(header, start=1) if column)
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        raise InputError(
            f"the header has {width} columns, but this row has {len(cells)}. "
            "A cell that holds the delimiter or a line break needs double quotes around it."
        )
    row = {column: _value(cell) for column, cell in zip(header, cells, strict=False) if column}
    check_bounds(row)
    return row


def _value(cell: str) -> Any:
    """A cell can hold a conversation only as JSON, or as the Python literal that pandas writes."""
    if not looks_like_messages(cell):
        return cell
    if cell.lstrip("[{ \t\n").startswith('"'):
        return parse_json(cell)
    try:
        return ast.literal_eval(_QUOTED_OR_GAP.sub(lambda found: found[1] or ",", cell.strip()))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise InputError("a cell begins like a list of messages, but is not one.") from error


def _sample(head: str, delimiter: str) -> list[Cells]:
    lines: list[Cells] = []
    with suppress(csv.Error):
        reader = csv.reader(io.StringIO(head), delimiter=delimiter)
        lines.extend(islice((cells for cells in reader if "".join(cells).strip()), HEADER_WITHIN))
    return lines


def _split_lines(file: TextFile, dialect: Dialect) -> Iterator[tuple[int, Cells]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    reader = csv.reader(
        file.lines("line"),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.is_padded,
        strict=True,
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        cause = "a cell's double quotes do not close at its end. Write a quote inside it twice."
        if "field limit" in str(error):
            cause = f"a cell is larger than {MAX_ROW_BYTES >> 20} MiB, or a quote is never closed."
        raise InputError(f"{file.name}, line {line}: {cause}") from error

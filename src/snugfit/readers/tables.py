"""Rows of cells under a header, from delimited text or from a sheet. Every cell is text."""

import ast
import re
from collections.abc import Iterable, Sequence, Set
from itertools import chain, islice
from typing import Any

from snugfit.errors import InputError
from snugfit.readers.json_rows import parse_json
from snugfit.readers.rows import NumberedRows, Row, check_bounds, folded, looks_like_messages
from snugfit.readers.text import InputFile, Warn

Cells = Sequence[str]
Lines = Iterable[tuple[int, Cells]]
"""Cells with the number of the line that they start on."""

HEADER_WITHIN = 30
"""How many lines may be searched for the header."""
_REMARKS_OF_A_KIND = 5

# `Dataset.to_csv` writes NumPy's spelling of a list, which has no commas between its items.
_QUOTED_OR_GAP = re.compile(r"""('(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+")|(?<=\})\s+(?=\{)""")
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
_AMOUNT = re.compile(r"[-+$€£]?[\d\s.,']*[%€]?")
_UNIT = re.compile(r"-*|\[[^\d\s]{1,12}\]|\([^\d\s]{1,12}\)")


def count_known(cells: Cells, known: Set[str]) -> int:
    return len({folded(cell).strip('"') for cell in cells if len(cell) < 200} & known)


def count_filled(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def first_few(warn: Warn) -> Warn:
    """Passes on only the first remarks of a kind."""
    endings = iter([""] * (_REMARKS_OF_A_KIND - 1) + [". Any later ones are not named"])
    return lambda remark: None if (end := next(endings, None)) is None else warn(remark + end)


def find_header(lines: Sequence[Cells], known: Set[str]) -> int:
    """The first line with the most known names; with none, the first that is filled furthest."""
    scores = [count_known(cells, known) for cells in lines]
    if not any(scores):
        scores = [count_filled(cells) for cells in lines]
    return scores.index(max(scores))


def read_table(file: InputFile, lines: Lines) -> NumberedRows:
    """Rows count from the first below the header, and empty ones do not count."""
    name, known, warn = file.name, file.known, file.warn
    filled = (line for line in lines if count_filled(line[1]))
    first = list(islice(filled, HEADER_WITHIN))
    if not first:
        return
    place = _top_of_table(first, find_header([cells for _, cells in first], known), known)
    header_line, written = first[place]
    header = [cell.strip() for cell in written]
    if repeated := [column for column in header if column and header.count(column) > 1]:
        raise InputError(f"{name}, line {header_line}: two columns are named {repeated[0]!r}.")
    if any(count_filled(cells) >= count_filled(header) for _, cells in first[:place]):
        warn(f"line {header_line} is taken for the header, and the lines above it are left out")
    body = _data_lines(chain(first[place + 1 :], filled), header, warn)
    for number, (line, cells) in enumerate(body, start=1):
        try:
            yield number, _row(header, cells)
        except InputError as error:
            raise InputError(f"{name}, row {number} (line {line}): {error}") from error


def _top_of_table(lines: Sequence[tuple[int, Cells]], place: int, known: Set[str]) -> int:
    """A row may spell more known names than its header does, as "question, answer" in a glossary.

    It is a row if full rows lead up from it, with no gap, to a line with a known name.
    """
    top, width = place, count_filled(lines[place][1])
    for line, cells in reversed(lines[:place]):
        if line + 1 != lines[top][0] or count_filled(cells) != width:
            break
        top -= 1
    return top if place - top > 1 and count_known(lines[top][1], known) else place


def _data_lines(lines: Lines, header: Cells, warn: Warn) -> Lines:
    """All but the units under the header, the totals at the end, and the header's repeats."""
    names = [column.casefold() for column in header]
    is_wide = count_filled(header) > 1
    warn_of_repeat, totals = first_few(warn), None
    for place, (line, cells) in enumerate(lines):
        if totals is not None:  # it was not the last line, so it is a row
            yield totals
            totals = None
        texts = [cell.strip() for cell in cells]
        if texts == header or (is_wide and [text.casefold() for text in texts] == names):
            warn_of_repeat(f"line {line} repeats the header, and is left out")
        elif is_wide and place == 0 and all(map(_UNIT.fullmatch, texts)):
            warn(f"line {line} holds only units or dashes, and is left out")
        elif is_wide and place > 1 and _holds_totals(texts):
            totals = line, cells
        else:
            yield line, cells
    if totals is not None:
        warn(f"line {totals[0]} holds the table's totals, and is left out")


def _holds_totals(texts: Cells) -> bool:
    label, *amounts = filter(None, texts)
    return bool(_TOTAL.fullmatch(label)) and all(map(_AMOUNT.fullmatch, amounts))


def _row(header: Cells, cells: Cells) -> Row:
    width = max(place for place, column in enumerate(header, start=1) if column)
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        raise InputError(
            f"the header has {width} columns, but this row has {len(cells)}. "
            "A cell that holds the delimiter or a line break needs double quotes around it, and a "
            "stray quote joins lines."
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

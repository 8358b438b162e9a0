"""Excel workbooks. Cells become the text that a person sees in them."""

import re
import warnings
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from datetime import datetime, time
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from snugfit.errors import InputError, first_line
from snugfit.readers.rows import NumberedRows
from snugfit.readers.tables import HEADER_WITHIN, Lines, count_known, read_table
from snugfit.readers.text import InputFile, open_bytes

_PLAIN_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")
_DIGITS_SHOWN = 15


def read_workbook(file: InputFile, sheet: str | None) -> NumberedRows:
    try:
        with _opened(file.path, data_only=True) as book:
            chosen = _choose(book.worksheets, file, sheet)
            formulas = cache(partial(_formula_cells, file.path, chosen.title))
            yield from read_table(file, _lines(chosen, file.name, formulas))
    except InputError:
        raise
    except Exception as error:  # zip and XML errors of many kinds
        raise InputError(f"Cannot read {file.name} as a workbook. {first_line(error)}") from error


@contextmanager
def _opened(path: Path, *, data_only: bool) -> Iterator[Any]:
    import openpyxl

    with open_bytes(path) as file:
        with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
            book = openpyxl.load_workbook(file, read_only=True, data_only=data_only)
        yield book


def _formula_cells(path: Path, title: str) -> Set[str]:
    """openpyxl gives a sheet's values or its formulas, so this is a second pass."""
    with _opened(path, data_only=False) as book:
        book[title].reset_dimensions()
        return {c.coordinate for cells in book[title].rows for c in cells if c.data_type == "f"}


def _choose(sheets: list[Any], file: InputFile, title: str | None) -> Any:
    name, known = file.name, file.known
    if title is not None:
        candidates = [sheet for sheet in sheets if sheet.title == title]
    else:
        visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        candidates = [sheet for sheet in visible if _has_header(sheet, name, known)] or visible[:1]
    if len(candidates) != 1:
        titles = ", ".join(repr(sheet.title) for sheet in sheets)
        raise InputError(f"{name} has the sheets {titles}. Choose one with {name}:sheet=NAME.")
    return candidates[0]


def _has_header(sheet: Any, name: str, known: Set[str]) -> bool:
    return any(count_known(cells, known) for _, cells in islice(_lines(sheet, name), HEADER_WITHIN))


def _lines(sheet: Any, name: str, formulas: Callable[[], Set[str]] = frozenset) -> Lines:
    sheet.reset_dimensions()  # some programs state a wrong size, which would hide rows
    width = 0
    for line, cells in enumerate(sheet.iter_rows(), start=1):
        for cell in cells:
            if cell.data_type == "e":
                raise InputError(f"{name}, cell {cell.coordinate}: it holds the error {cell.value}")
            is_valueless = cell.value is None and cell.data_type == "n"
            if is_valueless and hasattr(cell, "coordinate") and cell.coordinate in formulas():
                raise InputError(
                    f"{name}, cell {cell.coordinate}: its formula has never been calculated. "
                    "Open the workbook in a spreadsheet program, and save it."
                )
        width = max(width, len(cells))
        yield line, [*map(_text, cells), *[""] * (width - len(cells))]


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    if shape := _PLAIN_FORMAT.fullmatch(cell.number_format):
        whole, decimals, percent = shape.groups("")
        width = len(whole) + (len(decimals) + 1 if decimals else 0)
        return f"{value * (100 if percent else 1):0{width}.{len(decimals)}f}{percent}"
    return str(value) if isinstance(value, int) else f"{value:.{_DIGITS_SHOWN}g}"

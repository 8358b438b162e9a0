"""CSV and its relatives: finding the delimiter, and splitting lines into cells."""

import csv
import io
import re
from collections.abc import Set
from contextlib import suppress
from functools import cache, partial
from itertools import dropwhile, islice
from typing import NamedTuple

from snugfit.errors import InputError
from snugfit.readers import tables
from snugfit.readers.rows import MAX_ROW_BYTES, NumberedRows
from snugfit.readers.tables import HEADER_WITHIN, Cells, Lines, count_filled
from snugfit.readers.text import InputFile

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_NAME = re.compile(r"[^\W\d]\w*")


class StrayQuotesError(InputError):
    """Some lines are either one row with a quoted cell, or several with a stray quote or two."""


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
        place = tables.find_header(lines, known)
        header, body = lines[place], lines[place + 1 : -1] or lines[place + 1 :]
        names = tables.count_known(header, known)
        is_regular = len(header) > 1 and bool(body) and all(len(c) == len(header) for c in body)
        has_tabs = delimiter == "\t" and count_filled(header) > 1
        has_names = has_tabs or all(map(_NAME.fullmatch, header))
        is_padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:] if cell)
        is_convincing = names > 1 or (is_regular and (has_names or names > 0))
        # One column shows no delimiter, and a program that uses semicolons leaves commas bare.
        used = delimiter if len(header) > 1 else _NO_DELIMITER
        return (names, len(header)), Dialect(used, is_padded, is_convincing)

    return max(map(judge, preferred + _DELIMITERS), key=lambda judged: judged[0])[1]


def read_delimited(file: InputFile, dialect: Dialect, quoting: bool | None) -> NumberedRows:
    """`quoting` says whether double quotes enclose cells or are text, if the user has told."""
    lines = _split_lines(file, dialect, quoting is not False)
    if quoting is None:
        lines = _checked_for_stray_quotes(lines, file, dialect)
    return tables.read_table(file, lines)


def _sample(head: str, delimiter: str) -> list[Cells]:
    lines: list[Cells] = []
    with suppress(csv.Error):
        reader = csv.reader(io.StringIO(head), delimiter=delimiter)
        lines.extend(islice((cells for cells in reader if "".join(cells).strip()), HEADER_WITHIN))
    return lines


def _split_lines(file: InputFile, dialect: Dialect, quoting: bool) -> Lines:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    reader = csv.reader(
        file.lines("line"),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.is_padded,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        strict=True,
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        cause = (
            "a cell's double quotes do not close at its end. Write a quote inside it twice, or if "
            f"all quotes are part of the text, give {file.name}:quoting=false."
        )
        if "field limit" in str(error):
            cause = f"a cell is larger than {MAX_ROW_BYTES >> 20} MiB, or a quote is never closed."
        raise InputError(f"{file.name}, line {line}: {cause}") from error


def _checked_for_stray_quotes(lines: Lines, file: InputFile, dialect: Dialect) -> Lines:
    """Two stray quotes make one cell of all that lies between them, and the file stays valid:

    Quote him  │ "To be
    Add 2, 3   │ 5
    How wide?  │ 12"
    """
    warn = tables.first_few(file.warn)
    is_unquoted_table = cache(partial(_is_a_table_unquoted, file, dialect))
    for line, cells in lines:
        joins = [c for at, c in enumerate(cells) if "\n" in c and _holds_rows(cells, at, dialect)]
        if joins:
            span = f"lines {line} to {line + sum(cell.count(chr(10)) for cell in cells)}"
            may_be_meant = len(cells) == 1 or all(_is_prose(cell, dialect) for cell in joins)
            if not may_be_meant and is_unquoted_table(len(cells)):
                raise StrayQuotesError(
                    f"{file.name}, {span}: two double quotes join these lines into one row, though "
                    f"each is a whole row. If quotes are part of the text, give {file.name}"
                    ":quoting=false. If they enclose a cell, give :quoting=true."
                )
            warn(
                f"double quotes join {span} into one row. If they are stray, remove them; "
                "if they enclose a cell, :quoting=true says so"
            )
        yield line, cells


def _holds_rows(cells: Cells, place: int, dialect: Dialect) -> bool:
    """Whether each line that this cell spans would be a whole row, but for the quotes around it."""
    if '"' in cells[place]:  # it was written twice, by something that knows the rules
        return False
    cell, delimiter = cells[place], dialect.delimiter
    first, *middle, last = (text.split(delimiter) for text in cell.split("\n"))
    rows = [[*cells[:place], *first], *filter(count_filled, middle), [*last, *cells[place + 1 :]]]
    if delimiter == "\t":
        # Text has no tabs but its indents, so rows may even lack their last cells.
        is_indented = cells[0] and not any(row[0] for row in rows[1:])
        return not is_indented and "\t" in cell and all(1 < len(row) <= len(cells) for row in rows)
    return all(len(row) == len(cells) for row in rows)


def _is_prose(cell: str, dialect: Dialect) -> bool:
    """Whether each delimiter in it is punctuation, with a space that the header's do not have."""
    mark = dialect.delimiter
    return mark != "\t" and not dialect.is_padded and cell.count(mark) == cell.count(f"{mark} ")


def _is_a_table_unquoted(file: InputFile, dialect: Dialect, width: int) -> bool:
    """Whether no row needs its quotes. Narrower lines may stand above the table."""
    widths = (len(cells) for _, cells in _split_lines(file, dialect, False) if count_filled(cells))
    return all(each == width for each in dropwhile(lambda each: each < width, widths))

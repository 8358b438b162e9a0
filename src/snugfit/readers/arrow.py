"""Parquet and Arrow files, a batch at a time."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa

from snugfit.errors import InputError, first_line
from snugfit.readers.rows import NumberedRows, Row, check_bounds, row_error

_BATCH_ROWS = 256


def read_arrow(file: IO[bytes], name: str) -> NumberedRows:
    try:
        tables = (pa.Table.from_batches([batch]) for batch in _batches(file))
        pieces = (piece for table in tables for piece in table.to_batches(_BATCH_ROWS))
        yield from from_columnar((row for piece in pieces for row in piece.to_pylist()), name)
    except pa.ArrowException as error:
        raise InputError(f"Cannot read {name} as Parquet or Arrow. {first_line(error)}") from error


def from_columnar(rows: Iterable[Row], name: str) -> NumberedRows:
    """Arrow gives each tool call the arguments of all the others, as nulls. Those are removed."""
    for number, row in enumerate(rows, start=1):
        try:
            check_bounds(row)
        except InputError as error:
            raise row_error(name, number, error) from error
        for column, value in row.items():
            if isinstance(value, list) and (column == "tools" or any(map(_calls_tools, value))):
                row[column] = _without_nulls(value)
        yield number, row


def _batches(file: IO[bytes]) -> Iterator[pa.RecordBatch]:
    magic = file.read(6)
    file.seek(0)
    if magic.startswith(b"PAR1"):
        from pyarrow.parquet import ParquetFile

        yield from ParquetFile(file).iter_batches(_BATCH_ROWS, use_threads=False)
    elif magic == b"ARROW1":
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(file)


def _calls_tools(message: Any) -> bool:
    return isinstance(message, dict) and bool(message.get("tool_calls"))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value

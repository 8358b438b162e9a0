"""Tokenised examples in an Arrow file, which ranks share by mapping it into memory.

Arrays are built from buffers and read as buffers, since `pyarrow.array` imports pandas.
"""

import hashlib
import json
import pickle
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from snugfit.data.examples import Example, Response
from snugfit.data.report import Report

_NUMBERS = ("row", "rank", "digest", "prompt_tokens", "response_tokens")
_SCHEMA = pa.schema(
    [
        *((name, pa.int64()) for name in _NUMBERS),
        ("ids", pa.large_list(pa.int32())),  # the prompt's, then each response's
        ("lengths", pa.large_list(pa.int32())),  # of the responses
        ("trained", pa.large_binary()),  # a byte for each response token; none if all are trained
        ("forks", pa.large_list(pa.int32())),  # for each: which response, `start` and `kept`
        ("columns", pa.large_binary()),  # pickled, since Arrow would force one type on a column
    ]
)
_BATCH_ROWS = 4096
_BATCH_BYTES = 8 << 20


def write_store(path: Path, examples: Iterable[tuple[Example, int]], report: Report) -> None:
    """`report` is read last, so making the examples may fill it."""
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, _SCHEMA) as writer:
        pending: list[tuple[Any, ...]] = []
        size = 0
        for example, rank in examples:
            pending.append(fields := _fields(example, rank))
            size += sum(map(len, fields[len(_NUMBERS) :]))
            if len(pending) == _BATCH_ROWS or size > _BATCH_BYTES:
                writer.write_batch(_batch(pending))
                pending, size = [], 0
        writer.write_batch(_batch(pending), custom_metadata={"report": json.dumps(asdict(report))})


class Store:
    def __init__(self, path: Path) -> None:
        with pa.memory_map(str(path)) as file:  # the mapping outlives the descriptor
            reader = pa.ipc.open_file(file)
            count = reader.num_record_batches
            self._batches = [reader.get_batch(index) for index in range(count)]
            metadata = reader.get_batch_with_custom_metadata(count - 1).custom_metadata
        self.report = Report(**json.loads(metadata[b"report"]))
        self._starts = [0, *accumulate(map(len, self._batches))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        place = bisect_right(self._starts, index) - 1
        batch, index = self._batches[place], index - self._starts[place]
        ids, lengths, forks = (
            _integers(batch[name][index].values) for name in ("ids", "lengths", "forks")
        )
        flags, columns = (batch[name][index].as_py() for name in ("trained", "columns"))
        prompt_tokens = len(ids) - sum(lengths)
        responses = tuple(_responses(ids[prompt_tokens:], lengths, flags, forks))
        row = batch["row"][index].as_py()
        return Example(
            ids[:prompt_tokens], responses, row, pickle.loads(columns) if columns else {}
        )

    def holds(self, tokens: Sequence[int]) -> set[int]:
        """Those of `tokens` that some row has."""
        found: set[int] = set()
        for batch in self._batches:
            ids = np.frombuffer(_integers(batch["ids"].values), np.int32)
            found.update(np.unique(ids[np.isin(ids, tokens)]).tolist())
        return found

    def numbers(self, name: str) -> Iterator[NDArray[np.int64]]:
        """A numeric column, batch by batch and without a copy."""
        for batch in filter(len, self._batches):
            yield np.frombuffer(batch[name].buffers()[1], np.int64, len(batch))


def _fields(example: Example, rank: int) -> tuple[Any, ...]:
    responses = example.responses
    ids = array("i", example.prompt)
    for response in responses:
        ids.extend(response.ids)
    lengths = array("i", [len(response.ids) for response in responses])
    flags = b""
    if any(response.trained is not None for response in responses):
        flags = b"".join(bytes(r.trained or [True] * len(r.ids)) for r in responses)
    forks = array("i")
    for place, response in enumerate(responses):
        forks.extend(number for fork in response.forks for number in (place, *fork))
    # Pickles of equal values can differ, and a resumed run must know its data again.
    described = repr((len(ids), lengths, flags, sorted(example.columns.items())))
    digest = hashlib.blake2b(described.encode() + (ids + forks).tobytes(), digest_size=8).digest()
    columns = pickle.dumps(example.columns) if example.columns else b""
    sizes = len(example.prompt), max((response.length for response in responses), default=0)
    numbers = example.row, rank, int.from_bytes(digest, signed=True), *sizes
    return *numbers, ids.tobytes(), lengths.tobytes(), flags, forks.tobytes(), columns


def _batch(rows: list[tuple[Any, ...]]) -> pa.RecordBatch:
    arrays = [_array(field.type, [row[i] for row in rows]) for i, field in enumerate(_SCHEMA)]
    return pa.RecordBatch.from_arrays(arrays, schema=_SCHEMA)


def _array(kind: pa.DataType, values: list[Any]) -> pa.Array:
    if kind == pa.int64():
        return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(array("q", values))])
    width = 1 if kind == pa.large_binary() else kind.value_type.byte_width
    ends = array("q", accumulate((len(value) // width for value in values), initial=0))
    offsets, data = pa.py_buffer(ends), pa.py_buffer(b"".join(values))
    if kind == pa.large_binary():
        return pa.Array.from_buffers(kind, len(values), [None, offsets, data])
    items = pa.Array.from_buffers(kind.value_type, ends[-1], [None, data])
    return pa.Array.from_buffers(kind, len(values), [None, offsets], children=[items])


def _integers(values: pa.Array) -> "array[int]":
    integers = array("i")
    if len(values):
        size = integers.itemsize
        integers.frombytes(values.buffers()[1].slice(values.offset * size, len(values) * size))
    return integers


def _responses(
    ids: "array[int]", lengths: Iterable[int], flags: bytes, forks: "array[int]"
) -> Iterator[Response]:
    start = 0
    for place, length in enumerate(lengths):
        marks = flags[start : start + length]
        trained = None if all(marks) else [*map(bool, marks)]
        own = ((forks[i + 1], forks[i + 2]) for i in range(0, len(forks), 3) if forks[i] == place)
        yield Response(ids[start : start + length], trained, tuple(own))
        start += length

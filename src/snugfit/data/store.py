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
from itertools import accumulate, starmap
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from snugfit.data.examples import Example, Response
from snugfit.data.report import Report

_NUMBERS = ("row", "rank", "digest", "prompt_tokens", "response_tokens")
_BYTES = (
    "ids",  # int32: the prompt's, then each response's
    "lengths",  # int32: of the responses
    "trained",  # a byte for each response token; none if all are trained
    "forks",  # int32, for each: which response, `start` and `kept`
    "columns",  # pickled, since Arrow would force one type on a column
)
_SCHEMA = pa.schema(dict.fromkeys(_NUMBERS, pa.int64()) | dict.fromkeys(_BYTES, pa.large_binary()))


def record_batch(examples: Iterable[tuple[Example, int]]) -> pa.RecordBatch:
    rows = list(starmap(_fields, examples))
    arrays = [_array(field.type, [row[i] for row in rows]) for i, field in enumerate(_SCHEMA)]
    return pa.RecordBatch.from_arrays(arrays, schema=_SCHEMA)


def write_store(path: Path, batches: Iterable[pa.RecordBatch], report: Report) -> None:
    """`report` is read last, so making the batches may fill it."""
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, _SCHEMA) as writer:
        for batch in batches:
            writer.write_batch(batch)
        writer.write_batch(record_batch([]), custom_metadata={"report": json.dumps(asdict(report))})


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
        fields = {name: batch[name][index].as_py() for name in ("row", *_BYTES)}
        ids, lengths, forks = (array("i", fields[name]) for name in ("ids", "lengths", "forks"))
        prompt_tokens = len(ids) - sum(lengths)
        responses = tuple(_responses(ids[prompt_tokens:], lengths, fields["trained"], forks))
        columns = pickle.loads(fields["columns"]) if fields["columns"] else {}
        return Example(ids[:prompt_tokens], responses, fields["row"], columns)

    def holds(self, tokens: Sequence[int]) -> set[int]:
        """Those of `tokens` that some row has."""
        found: set[int] = set()
        for batch in filter(len, self._batches):
            ids = np.frombuffer(
                batch["ids"].buffers()[2], np.int32, batch["ids"].total_values_length // 4
            )
            found.update(np.unique(ids[np.isin(ids, tokens)]).tolist())
        return found

    def numbers(self, name: str) -> Iterator[NDArray[np.int64]]:
        """A numeric column, batch by batch and without a copy."""
        for batch in filter(len, self._batches):
            yield np.frombuffer(batch[name].buffers()[1], np.int64, len(batch))


def _fields(example: Example, rank: int) -> tuple[Any, ...]:
    responses, longest = example.responses, 0
    ids, lengths, forks, flags = array("i", example.prompt), array("i"), array("i"), b""
    for place, response in enumerate(responses):
        ids.extend(response.ids)
        lengths.append(len(response.ids))
        longest = max(longest, response.length)
        for fork in response.forks:
            forks.extend((place, *fork))
        if response.trained is not None:
            flags = b"".join(bytes(r.trained or [True] * len(r.ids)) for r in responses)
    # Pickles of equal values can differ, and a resumed run must know its data again.
    described = repr((len(ids), lengths, flags, sorted(example.columns.items())))
    digest = hashlib.blake2b(described.encode() + (ids + forks).tobytes(), digest_size=8).digest()
    columns = pickle.dumps(example.columns) if example.columns else b""
    numbers = example.row, rank, int.from_bytes(digest, signed=True), len(example.prompt), longest
    return *numbers, ids.tobytes(), lengths.tobytes(), flags, forks.tobytes(), columns


def _array(kind: pa.DataType, values: list[Any]) -> pa.Array:
    if kind == pa.int64():
        buffers: list[Any] = [array("q", values)]
    else:
        buffers = [array("q", accumulate(map(len, values), initial=0)), b"".join(values)]
    return pa.Array.from_buffers(kind, len(values), [None, *map(pa.py_buffer, buffers)])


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

"""Tokenised examples in Arrow files, which ranks share by mapping them into memory."""

import hashlib
import json
import pickle
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate, starmap
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from snugfit.chat.examples import Example, Response
from snugfit.data.splits import held_out_mask

MOST_ROWS_NAMED = 200

_Tally = dict[str, dict[str, Any]]
"""By reason: the `count` of rows, and the numbers of the `first`."""

# "rank" is the split key: a hash of the prompt, by which rows are held out.
_NUMBERS = ("row", "rank", "digest", "prompt_tokens", "response_tokens")
_BYTES = (
    "ids",  # int32: the prompt's, then each response's
    "lengths",  # int32: of the responses
    "trained",  # a byte for each response token; none if all are trained
    "forks",  # int32, for each: which response, `start` and `kept`
    "columns",  # pickled, since Arrow would force one type on a column
)
_SCHEMA = pa.schema(dict.fromkeys(_NUMBERS, pa.int64()) | dict.fromkeys(_BYTES, pa.large_binary()))


@dataclass
class Report:
    """The account of one file's rows. It is stored with the tokens, so a cache hit repeats it."""

    read: int = 0
    kept: int = 0
    other_stages: int = 0
    """Rows that `--stage-shares` gives to another stage."""
    conversations: int = 0
    layouts: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    """As the file spells them."""
    used: list[str] = field(default_factory=list)
    """Our names for those that were read."""
    passed_on: list[str] = field(default_factory=list)
    """Those that reward functions are given."""
    rows: dict[str, _Tally] = field(default_factory=dict)
    """By outcome: dropped, cut, or kept for the user to check."""
    remarks: list[str] = field(default_factory=list)

    def count(self, outcome: str, reason: str, row: int) -> None:
        tally = self._tally(outcome, reason)
        tally["count"] += 1
        if len(tally["first"]) < MOST_ROWS_NAMED:
            tally["first"].append(row)

    def merge(self, later: "Report") -> None:
        """Adds the account of the rows that follow."""
        for name, value in vars(later).items():
            if isinstance(value, int):
                setattr(self, name, getattr(self, name) + value)
            elif isinstance(value, list):
                extend_unique(getattr(self, name), value)
        for outcome, reasons in later.rows.items():
            for reason, more in reasons.items():
                tally = self._tally(outcome, reason)
                tally["count"] += more["count"]
                tally["first"] = (tally["first"] + more["first"])[:MOST_ROWS_NAMED]

    def _tally(self, outcome: str, reason: str) -> dict[str, Any]:
        return self.rows.setdefault(outcome, {}).setdefault(reason, {"count": 0, "first": []})

    def account(self, name: str) -> str:
        """What became of the rows, without their numbers."""
        outcomes = [
            f" {outcome.capitalize()} {tally['count']}: {reason.partition('; raise')[0]}."
            for outcome in ("dropped", "cut")
            for reason, tally in self.rows.get(outcome, {}).items()
        ]
        return f"{name}: kept {self.kept} of {self.read} rows." + "".join(outcomes)

    def summary(self, name: str) -> str:
        layouts = " and as ".join(self.layouts) or "empty"
        others = f"; {self.other_stages} are for other stages" if self.other_stages else ""
        return f"{name}: read as {layouts}; kept {self.kept} of {self.read} rows{others}."

    def warnings(self, name: str, rows_named: int = 10) -> Iterator[str]:
        yield from (f"{name}: {remark}." for remark in self.remarks)
        for outcome, reasons in self.rows.items():
            for reason, tally in reasons.items():
                count, first = tally["count"], tally["first"][:rows_named]
                named = ", ".join(map(str, first)) + (", …" if count > len(first) else "")
                noun = "row" if count == 1 else "rows"
                yield f"{name}: {outcome} {count} of {self.read} rows ({noun} {named}): {reason}."


def extend_unique(names: list[str], more: list[str]) -> None:
    names += [name for name in dict.fromkeys(more) if name not in names]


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


class Store(NamedTuple):
    """One file's examples, mapped into memory."""

    table: pa.Table
    report: Report


def read_store(path: Path) -> Store:
    with pa.memory_map(str(path)) as file:  # the mapping outlives the descriptor
        reader = pa.ipc.open_file(file)
        last = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)
        return Store(reader.read_all(), Report(**json.loads(last.custom_metadata[b"report"])))


def _fields(example: Example, split_key: int) -> tuple[Any, ...]:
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
    hashes = split_key, int.from_bytes(digest, signed=True)
    numbers = example.row, *hashes, len(example.prompt), longest
    return *numbers, ids.tobytes(), lengths.tobytes(), flags, forks.tobytes(), columns


def _array(kind: pa.DataType, values: list[Any]) -> pa.Array:
    """From buffers, since `pyarrow.array` imports pandas."""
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


class Examples(Sequence[Example]):
    """The examples of several files as one sequence. They stay on disk until they are asked for."""

    def __init__(
        self, stores: Sequence[tuple[str, Store]], chosen: NDArray[np.intp] | None = None
    ) -> None:
        self._stores, self._chosen = stores, chosen
        tables = [store.table for _, store in stores]
        self._table = pa.concat_tables(tables) if tables else pa.Table.from_batches([], _SCHEMA)
        self._ends = list(accumulate(map(len, tables)))
        # Reward functions take columns by keyword, so every batch must have the same ones.
        self._blank = dict.fromkeys(name for _, store in stores for name in store.report.passed_on)

    def __len__(self) -> int:
        return len(self._table) if self._chosen is None else len(self._chosen)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        row = self._row(index)
        fields = {name: self._table[name][row].as_py() for name in ("row", *_BYTES)}
        ids, lengths, forks = (array("i", fields[name]) for name in ("ids", "lengths", "forks"))
        prompt_tokens = len(ids) - sum(lengths)
        responses = tuple(_responses(ids[prompt_tokens:], lengths, fields["trained"], forks))
        columns = pickle.loads(fields["columns"]) if fields["columns"] else {}
        return Example(ids[:prompt_tokens], responses, fields["row"], {**self._blank, **columns})

    @property
    def reports(self) -> list[tuple[str, Report]]:
        return [(name, store.report) for name, store in self._stores]

    def source(self, index: int) -> str:
        return self._stores[bisect_right(self._ends, self._row(index))][0]

    def place(self, index: int) -> str:
        """Where an example stands, for a message."""
        return f"{self.source(index)}, row {self[index].row}"

    def lengths(self) -> NDArray[np.int64]:
        """For each example, the tokens of its prompt and its longest response."""
        return self.numbers("prompt_tokens") + self.numbers("response_tokens")

    def numbers(self, name: str) -> NDArray[np.int64]:
        """For each example, its `prompt_tokens`, its longest `response_tokens`, or a hash."""
        pieces = [np.frombuffer(c.buffers()[1], np.int64, len(c)) for c in self._chunks(name)]
        whole = np.concatenate(pieces) if pieces else np.zeros(0, np.int64)
        return whole if self._chosen is None else whole[self._chosen]

    def holds(self, tokens: Sequence[int]) -> set[int]:
        """Those of `tokens` that some row of the files has."""
        found: set[int] = set()
        for chunk in self._chunks("ids"):
            ids = np.frombuffer(chunk.buffers()[2], np.int32, chunk.total_values_length // 4)
            found.update(np.unique(ids[np.isin(ids, tokens)]).tolist())
        return found

    def fingerprint(self) -> str:
        """Changes with the tokens, masks, columns and order, and not with the files' names."""
        return hashlib.blake2b(self.numbers("digest").data, digest_size=16).hexdigest()

    def split(self, fraction: float) -> tuple["Examples", "Examples"]:
        """Those to train on, and about `fraction` of them with other prompts."""
        held_out = held_out_mask(self.numbers("rank"), fraction)
        indices = np.arange(len(self)) if self._chosen is None else self._chosen
        return Examples(self._stores, indices[~held_out]), Examples(self._stores, indices[held_out])

    def _row(self, index: int) -> int:
        index = range(len(self))[index]
        return index if self._chosen is None else int(self._chosen[index])

    def _chunks(self, name: str) -> Iterator[pa.Array]:
        return filter(len, self._table[name].chunks)

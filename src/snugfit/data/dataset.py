"""Tokenised examples in Arrow files, which ranks share by mapping them into memory."""

import hashlib
import json
import pickle
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import accumulate, starmap
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from snugfit.chat.examples import Example, Response
from snugfit.data.splits import held_out_mask
from snugfit.images.files import file_state
from snugfit.images.processor import ImageProcessor, Measured

MOST_ROWS_NAMED = 200

_Tally = dict[str, dict[str, Any]]
"""By reason: the `count` of rows, and the numbers of the `first`."""

# "rank" is the split key: a hash of the prompt, by which rows are held out.
_NUMBERS = ("row", "rank", "digest", "prompt_tokens", "response_tokens")
_OF_IMAGES = ("image_tokens", "largest_image")
# "ids" are int32: the prompt's, then each response's. "rest" has each response's length, mask and
# forks, and the columns. It is pickled, since Arrow would force one type on a column.
_BYTES = ("ids", "rest", "images")
_SCHEMA = pa.schema(
    dict.fromkeys(_NUMBERS + _OF_IMAGES, pa.int64()) | dict.fromkeys(_BYTES, pa.large_binary())
)


class Entry(NamedTuple):
    """An example as it is stored."""

    example: Example
    split_key: int
    """Its prompt's hash, by which rows are held out."""
    images: tuple[Measured, ...] = ()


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

    def count(self, outcome: str, reason: str, first: list[int], count: int = 1) -> None:
        """Adds `count` rows, of which `first` has the first numbers."""
        tally = self.rows.setdefault(outcome, {}).setdefault(reason, {"count": 0, "first": []})
        tally["count"] += count
        tally["first"] += first[: MOST_ROWS_NAMED - len(tally["first"])]

    def merge(self, later: "Report") -> None:
        """Adds the account of the rows that follow."""
        for name, value in vars(later).items():
            if isinstance(value, int):
                setattr(self, name, getattr(self, name) + value)
            elif isinstance(value, list):
                extend_unique(getattr(self, name), value)
        for outcome, reasons in later.rows.items():
            for reason, tally in reasons.items():
                self.count(outcome, reason, **tally)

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


def record_batch(examples: Iterable[Entry]) -> pa.RecordBatch:
    rows = list(starmap(_fields, examples))
    arrays = [_array(field.type, [row[i] for row in rows]) for i, field in enumerate(_SCHEMA)]
    return pa.RecordBatch.from_arrays(arrays, schema=_SCHEMA)


def write_store(
    path: Path, batches: Iterable[tuple[pa.RecordBatch, Iterable[Path]]], report: Report
) -> None:
    """Each batch comes with the images that were read for it.

    `report` is read last, so making the batches may fill it.
    """
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, _SCHEMA) as writer:
        for batch, images in batches:
            states = {str(image): file_state(image) for image in images}
            writer.write_batch(batch, custom_metadata={"images": json.dumps(states)})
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


def has_same_images(path: Path) -> bool:
    """Whether each image file that the store was made from is as it was."""
    with pa.memory_map(str(path)) as file:
        reader = pa.ipc.open_file(file)
        for index in range(reader.num_record_batches - 1):
            states = json.loads(reader.get_batch_with_custom_metadata(index)[1][b"images"])
            if any(file_state(Path(image)) != state for image, state in states.items()):
                return False
    return True


def _fields(example: Example, split_key: int, images: tuple[Measured, ...] = ()) -> tuple[Any, ...]:
    responses, longest, shapes = example.responses, 0, []
    ids, lengths, forks, flags = array("i", example.prompt), array("i"), array("i"), b""
    for place, response in enumerate(responses):
        ids.extend(response.ids)
        lengths.append(len(response.ids))
        shapes.append((len(response.ids), bytes(response.trained or ()), response.forks))
        longest = max(longest, response.length)
        for fork in response.forks:
            forks.extend((place, *fork))
        if response.trained is not None:
            flags = b"".join(bytes(r.trained or [True] * len(r.ids)) for r in responses)
    # Pickles of equal values can differ, and a resumed run must know its data again.
    described = repr((len(ids), lengths, flags, sorted(example.columns.items())))
    described += "".join(image.file.digest.hex() for image in images)
    digest = hashlib.blake2b(described.encode() + (ids + forks).tobytes(), digest_size=8).digest()
    numbers = example.row, split_key, int.from_bytes(digest, signed=True), len(example.prompt)
    sizes = [image.tokens for image in images]
    stored = pickle.dumps((shapes, example.columns)), pickle.dumps(images) if images else b""
    return *numbers, longest, sum(sizes), max(sizes, default=0), ids.tobytes(), *stored


def _array(kind: pa.DataType, values: list[Any]) -> pa.Array:
    """From buffers, since `pyarrow.array` imports pandas."""
    if kind == pa.int64():
        buffers: list[Any] = [array("q", values)]
    else:
        buffers = [array("q", accumulate(map(len, values), initial=0)), b"".join(values)]
    return pa.Array.from_buffers(kind, len(values), [None, *map(pa.py_buffer, buffers)])


class Examples(Sequence[Example]):
    """The examples of several files as one sequence. They stay on disk until they are asked for."""

    def __init__(
        self,
        stores: Sequence[tuple[str, Store]],
        chosen: NDArray[np.intp] | None = None,
        processor: ImageProcessor | None = None,
    ) -> None:
        self._processor = processor
        self._stores, tables = stores, [store.table for _, store in stores]
        self.reports = [(name, store.report) for name, store in stores]
        self._table = pa.concat_tables(tables) if tables else pa.Table.from_batches([], _SCHEMA)
        self._chosen = np.arange(len(self._table)) if chosen is None else chosen
        self._ends = list(accumulate(map(len, tables)))
        # Reward functions take columns by keyword, so every batch must have the same ones.
        self._blank = dict.fromkeys(name for _, report in self.reports for name in report.passed_on)

    def __len__(self) -> int:
        return len(self._chosen)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        row, prompt_tokens, ids, rest = (
            self._table[name][int(self._chosen[index])].as_py()
            for name in ("row", "prompt_tokens", "ids", "rest")
        )
        ids, (shapes, columns) = array("i", ids), pickle.loads(rest)
        responses, start = [], prompt_tokens
        for length, flags, forks in shapes:
            trained = None if all(flags) else [*map(bool, flags)]
            responses.append(Response(ids[start : start + length], trained, forks))
            start += length
        images = tuple(map(self._processor.image, self._images(index))) if self._processor else ()
        columns = {**self._blank, **columns}
        return Example(ids[:prompt_tokens], tuple(responses), row, columns, images)

    def decode_ahead(self, indices: Iterable[int]) -> None:
        """Starts on the images of the examples that will be read next, in place of any others."""
        if self._processor and (images := [one for i in indices for one in self._images(i)]):
            self._processor.expect(images)

    def source(self, index: int) -> str:
        return self._stores[bisect_right(self._ends, self._chosen[index])][0]

    def place(self, index: int) -> str:
        """Where an example stands, for a message."""
        return f"{self.source(index)}, row {self[index].row}"

    def lengths(self) -> NDArray[np.int64]:
        """For each example, the tokens of its prompt and its longest response."""
        return self.numbers("prompt_tokens") + self.numbers("response_tokens")

    def numbers(self, name: str) -> NDArray[np.int64]:
        """For each example, its `prompt_tokens`, its longest `response_tokens`, or a hash.

        Also the `image_tokens` of all its images, and those of its `largest_image`.
        """
        pieces = [np.frombuffer(c.buffers()[1], np.int64, len(c)) for c in self._chunks(name)]
        return np.concatenate([np.zeros(0, np.int64), *pieces])[self._chosen]

    def holds(self, tokens: Sequence[int]) -> set[int]:
        """Those of `tokens` that some row of the files has."""
        found: set[int] = set()
        for chunk in self._chunks("ids"):
            ids = np.frombuffer(chunk.buffers()[2], np.int32, chunk.total_values_length // 4)
            found.update(np.unique(ids[np.isin(ids, tokens)]).tolist())
        return found

    def fingerprint(self) -> str:
        """Changes with the tokens, masks, pixels, columns and order, but no data file's name."""
        digest = hashlib.blake2b(self.numbers("digest").data, digest_size=16)
        if self._processor and self.numbers("image_tokens").any():
            digest.update(self._processor.identity.encode())
        return digest.hexdigest()

    def split(
        self, fraction: float, has_environment: bool = False
    ) -> tuple["Examples", "Examples"]:
        """Those to train on, and about `fraction` of them with other prompts."""
        keys = self.numbers("rank")
        if has_environment and (keys == keys[0]).all():  # it makes the task from the other columns
            keys = self.numbers("digest")
        held_out = held_out_mask(keys, fraction)
        part = partial(Examples, self._stores, processor=self._processor)
        return part(self._chosen[~held_out]), part(self._chosen[held_out])

    def _images(self, index: int) -> tuple[Measured, ...]:
        stored = self._table["images"][int(self._chosen[index])].as_py()
        return pickle.loads(stored) if stored else ()

    def _chunks(self, name: str) -> Iterator[pa.Array]:
        return filter(len, self._table[name].chunks)

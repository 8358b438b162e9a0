"""From a row to what a method reads: finding its layout, and taking the parts that are needed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from snugfit.config import RowKind
from snugfit.data import columns, messages
from snugfit.data.chat import as_messages, is_blank
from snugfit.data.layouts import LAYOUTS, Layout
from snugfit.data.names import Renames, column_keys, folded, named_values
from snugfit.data.records import Record, UnusableRowError
from snugfit.data.rows import Row
from snugfit.errors import InputError

_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_CONTEXT = ("system", "instruction", "input", "context")
_USUAL_LAYOUTS = {
    "responses": "prompt + completion, messages, conversations, instruction + output, "
    "question + answer, or text",
    "pairs": "chosen + rejected, with or without a prompt",
    "labelled": "prompt + completion + label, or chosen + rejected",
    "prompts": "prompt, question, messages, conversations, instruction, or text",
}


@dataclass(frozen=True)
class Reading:
    """A row, its values under our names, and the layout that they are in."""

    row: Row
    values: Row
    layout: Layout
    kind: RowKind

    @classmethod
    def of(cls, row: Row, kind: RowKind, renames: Renames) -> "Reading":
        keys = tuple(row)
        values = named_values(row, column_keys(keys, renames))
        candidates, media = _candidates(keys, kind, renames)
        for column in media:
            if columns.is_given(row, column):
                raise InputError(f"{column!r} holds an image or other media. Only text is read.")
        fitting = [layout for layout in candidates if layout.applies(values)]
        if not fitting:
            raise InputError(
                f"unknown columns. Found {', '.join(map(repr, row)) or 'none'}; expected "
                f"{_USUAL_LAYOUTS[kind]}. Name yours with --columns NAME=COLUMN."
            )
        # In a table of mixed layouts, each row has the others' columns as nulls.
        filled = (one for one in fitting if all(values[c] is not None for c in one.columns))
        return cls(row, values, next(filled, fitting[0]), kind)

    def content(self, has_template: bool) -> Record:
        record = self.layout.read(self.values, has_template)
        if not any(record.messages()):
            return record
        prompt = record.prompt
        if prompt is not None and columns.is_given(self.values, "system"):
            prompt = messages.with_system(self.values, as_messages(prompt, "user"))
        return replace(record, prompt=prompt, tools=messages.tools(self.values))

    def request(self, record: Record, has_template: bool) -> str:
        """The same for any tokenizer, since each stage of RLHF may have another."""
        if not has_template and not any(record.messages()):
            record = self.content(has_template=True)
        return record.request() or repr(record.completions[:1])

    def unread(self, record: Record) -> Iterator[str]:
        """Columns that seem to belong to the prompt, and whose text is nowhere in the record."""
        for column in _CONTEXT:
            value = self.values.get(column)
            if not isinstance(value, str) or column in (*self.layout.columns, *self.layout.extras):
                continue
            words = value.strip()
            if words and not any(words in text for text in record.texts()):
                yield column

    def for_method(self, record: Record) -> list[Record]:
        """One record, except that a pair makes two labelled responses."""
        is_pair = len(record.completions) == 2
        if self.kind == "prompts":
            given = {key.strip(): value for key, value in self.row.items()}
            passed_on = given | self.values | {"prompt": record.prompt}
            return [Record(record.prompt, (), passed_on, record.tools)]
        if self.kind == "responses":
            if _is_labelled_false(self.values.get("label")):
                raise UnusableRowError("its label is false")
            if is_blank(record.completions[0]):
                raise UnusableRowError("no response text to train on")
            return [Record(record.prompt, record.completions[:1], {}, record.tools)]
        if is_pair and record.completions[0] == record.completions[1]:
            raise UnusableRowError("chosen and rejected are the same")
        if self.kind == "pairs":
            return [record]
        labels = (True, False) if is_pair else (columns.boolean(self.values, "label"),)
        return [
            Record(record.prompt, (completion,), {"label": label}, record.tools)
            for completion, label in zip(record.completions, labels, strict=True)
        ]


def _is_labelled_false(label: object) -> bool:
    """A 0 may be a class of some other task, but only an unwanted response is labelled false."""
    return str(label).strip().lower() == "false"


@lru_cache(maxsize=256)
def _candidates(
    keys: tuple[str, ...], kind: RowKind, renames: Renames
) -> tuple[list[Layout], list[str]]:
    """The layouts that a row with these keys may be in, and its columns that may hold media."""
    names = column_keys(keys, renames)
    mapped = {ours for ours, theirs in renames if folded(names.get(ours, "")) == folded(theirs)}
    layouts = [layout for layout in LAYOUTS[kind] if names.keys() >= set(layout.columns)]
    # Naming a column says which layout is meant.
    if mapped:
        layouts.sort(key=lambda layout: -len(mapped & {*layout.columns, *layout.extras}))
    return layouts, [key for key in keys if folded(key) in _MEDIA]

"""From a row to what a method reads: finding its layout, and taking the parts that are needed."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from functools import lru_cache

from snugfit.chat.conversation import as_messages, is_blank
from snugfit.chat.examples import Text
from snugfit.chat.images import IMAGES, image_files
from snugfit.chat.turns import holds
from snugfit.config import RowKind
from snugfit.errors import InputError
from snugfit.layouts import keys, messages
from snugfit.layouts.catalogue import LAYOUTS, Layout
from snugfit.layouts.images import TAG, RowImages, listed
from snugfit.layouts.records import Record, UnusableRowError, boolean, is_given, truth
from snugfit.readers.rows import Renames, Row, column_keys, folded, ignored_names

IMAGE_COLUMNS = ("images", "image")
_MEDIA = ("video", "videos", "audio", "audios", "rejected_images")
_CONTEXT = ("system", "instruction", "input", "context")
_LABELLED_BY_OTHERS = ("completion", "messages", "conversations")
_USUAL_LAYOUTS = {
    "responses": "prompt + completion, messages, conversations, instruction + output, "
    "question + answer, or text",
    "pairs": "chosen + rejected, with or without a prompt",
    "labelled": "prompt + completion + label, or chosen + rejected",
    "prompts": "prompt, question, messages, conversations, instruction, or text",
}


@dataclass(slots=True)
class ParsedRow:
    """A row, its values under our names, and the layout that they are in."""

    row: Row
    values: Row
    spellings: dict[str, str]
    """By our name, the row's own."""
    layout: Layout
    kind: RowKind
    renames: Renames

    @classmethod
    def of(cls, row: Row, kind: RowKind, renames: Renames) -> "ParsedRow":
        spellings, candidates, media = _candidates(tuple(row), kind, renames)
        values = keys.with_request_opened({name: row[key] for name, key in spellings.items()})
        for column in media:
            if is_given(row, column):
                raise InputError(
                    f"{column!r} holds media that are not read: only a prompt's images are."
                )
        fitting = [layout for layout in candidates if layout.applies(values)]
        if not fitting:
            raise InputError(
                f"unknown columns. Found {', '.join(map(repr, row)) or 'none'}; expected "
                f"{_USUAL_LAYOUTS[kind]}. Name yours with --columns NAME=COLUMN."
            )
        # In a table of mixed layouts, each row has the others' columns as nulls.
        if len(fitting) > 1:
            fitting.sort(key=lambda one: any(values[column] is None for column in one.columns))
        return cls(row, values, spellings, fitting[0], kind, renames)

    def content(self, has_template: bool) -> Record:
        """What the layout's own columns hold."""
        return self.layout.read(self.values, self.layout.columns, has_template)

    def with_images(self, record: Record, images: RowImages) -> Record:
        """The content, with the images of the row's column and of its messages' parts."""
        columns, others = _image_columns(tuple(self.row), self.renames)
        given = {key: found for key in columns if (found := listed(self.row[key], repr(key)))}
        if len(given) > 1:
            raise InputError(
                f"{' and '.join(map(repr, given))} both hold images. Keep one of them."
            )
        if IMAGES in ignored_names(self.renames):
            record = keys.without_keys(record, {IMAGES})
        record = images.placed(record, *next(iter(given.items()), (IMAGES, [])))
        for key in () if images.files else others:
            if images.is_overlooked(key, self.row[key]):
                raise keys.refusal(key, f"holds images. To read them, add --columns images={key}")
        return record

    def completed(self, record: Record, template_reads: Set[str]) -> Record:
        """The content, with all that the row's other columns and its messages' keys ask for."""
        values, prompt = self.values, record.prompt
        others = _others(tuple(self.row), self.renames, self.layout.reads)
        if len(values) == len(self.layout.columns) and not (others or record.is_chat):
            return record  # It has no other columns, and no messages.
        if self.layout.columns[0] == "question":
            prompt = self._with_context(prompt)
        if record.is_chat:
            assert prompt is not None
            if is_given(values, "system"):
                prompt = messages.with_system(values, as_messages(prompt, "user"))
            variables = keys.template_variables(values)
            record = replace(record, tools=messages.tools(values), variables=variables)
        elif isinstance(prompt, str) and isinstance(system := values.get("system"), str):
            prompt = prompt if system.strip() in prompt else f"{system}\n\n{prompt}"
        record = keys.without_keys(replace(record, prompt=prompt), ignored_names(self.renames))
        if self.kind == "prompts":
            keys.check_no_image_is_missed(record.prompt)
            return record  # Nothing of the row is trained, and its keys may be for the rewards.
        if prompt is not None and (key := next(self.unread(record), None)):
            cause = f"seems to be part of the prompt, but {self.layout.name} has no place for it"
            raise keys.refusal(key, cause)
        record = keys.with_flags_read(record, template_reads)
        if "reasoning_content" in self.layout.reads:
            # Beside a label, another column of reasoning is the judge's.
            doubtful = others if self.kind == "responses" else {}
            record = keys.with_reasoning(record, self.row, self.spellings, doubtful)
        if "chosen_wins" in self.layout.reads:
            record = keys.with_winner_first(record, self.row, self.spellings, others)
        return keys.with_others_read(record, self.row, others)

    def _with_context(self, question: Text | None) -> Text | None:
        """A passage follows its question, as Alpaca's `input` does its instruction."""
        asked = self.values["question"]
        if question is None or not isinstance(asked, str):
            return question
        passages = {
            column: words
            for column in ("input", "context")
            if isinstance(words := self.values.get(column), str) and words.strip() not in asked
        }
        request = messages.with_context(passages, asked)
        if isinstance(question, str):
            before, found, after = question.rpartition(asked or "\0")
            return before + request + after if found else question
        *earlier, last = question
        if last.get(IMAGES):  # whose tags have left its text
            asked, request = asked.replace(TAG, ""), request.replace(TAG, "", asked.count(TAG))
        return [*earlier, last | {"content": request}] if last["content"] == asked else question

    def request(self, record: Record, has_template: bool) -> str:
        """The same for any tokenizer, since each stage of RLHF may have another."""
        # A `prompt` column is read in the same way with a template as without.
        if not (has_template or record.is_chat or self.layout.columns[0] == "prompt"):
            record = self.content(has_template=True)
        pixels = "".join(file.digest.hex() for file in image_files(record.prompt))
        return record.request() + pixels or repr(record.completions[:1])

    def unread(self, record: Record) -> Iterator[str]:
        """Columns that seem to belong to the prompt, and whose text is nowhere in the record."""
        for column in _CONTEXT:
            if column in self.values and column not in self.layout.reads:
                texts = [*(turn["content"] for turn in record.messages()), *record.strings()]
                if not holds("\n".join(texts), [*_passages(self.values[column])]):
                    yield self.spellings[column]

    def for_method(self, record: Record) -> list[Record]:
        """One record, except that a pair makes two labelled responses."""
        is_pair = len(record.completions) == 2
        if self.kind == "prompts":
            given = {key.strip(): value for key, value in self.row.items()}
            passed_on = given | self.values | {"prompt": record.prompt}
            return [replace(record, completions=(), columns=passed_on)]
        if self.kind == "responses":
            if not is_pair and self._is_unwanted():
                raise UnusableRowError("its label is false")
            if is_blank(record.completions[0]):
                raise UnusableRowError("no response text to train on")
            first = record.completions[:1]
            return [Record(record.prompt, first, {}, record.tools, record.variables)]
        if is_pair and record.completions[0] == record.completions[1]:
            raise UnusableRowError("chosen and rejected are the same")
        if self.kind == "pairs":
            return [record]
        if image_files(*record.completions):
            raise InputError("images after the prompt of a labelled response are not implemented.")
        labels = (True, False) if is_pair else (boolean(self.values, "label"),)
        return [
            replace(record, completions=(completion,), columns={"label": label})
            for completion, label in zip(record.completions, labels, strict=True)
        ]

    def _is_unwanted(self) -> bool:
        """A 0 may be a class of another task, but only an unwanted response is labelled false."""
        if "label" not in self.values:  # which a kto_tag is too
            return False
        if is_given(self.values, "kto_tag"):
            return not boolean(self.values, "kto_tag")
        label = self.values.get("label")
        if str(label).strip().lower() == "false":
            return True
        if truth(label) is False and self.layout.columns[-1] in _LABELLED_BY_OTHERS:
            key = self.spellings["label"]
            cause = f"is {label!r}, which may mark a response as unwanted"
            raise keys.refusal(key, f"{cause}. To leave such rows out, add --columns kto_tag={key}")
        return False


def _passages(value: object) -> Iterator[str]:
    """The texts in a value, which may be a list of documents or of messages."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _passages([item for key, item in value.items() if key not in ("role", "from")])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _passages(item)


@lru_cache(maxsize=256)
def _others(columns: tuple[str, ...], renames: Renames, read: tuple[str, ...]) -> dict[str, str]:
    """By its folded name, each column that is neither `read` by the layout nor mapped."""
    taken = {*read, *(folded(theirs) for _, theirs in renames)}
    return {folded(column): column for column in columns if folded(column) not in taken}


@lru_cache(maxsize=256)
def _image_columns(columns: tuple[str, ...], renames: Renames) -> tuple[list[str], list[str]]:
    """Those that are read for images, and those that are neither read nor mapped."""
    names, others = column_keys(columns, renames), _others(columns, renames, ())
    mapped = [names[name] for name in IMAGE_COLUMNS if name in names]
    usual = [others[name] for name in IMAGE_COLUMNS if name in others]
    return mapped or usual, [key for key in others.values() if key not in names.values()]


@lru_cache(maxsize=256)
def _candidates(
    columns: tuple[str, ...], kind: RowKind, renames: Renames
) -> tuple[dict[str, str], list[Layout], list[str]]:
    """For a row with these columns: their meanings, its possible layouts, and any for media."""
    names = column_keys(columns, renames)
    mapped = {ours for ours, theirs in renames if folded(names.get(ours, "")) == folded(theirs)}
    layouts = [layout for layout in LAYOUTS[kind] if names.keys() >= set(layout.columns)]
    # Naming a column says which layout is meant.
    layouts.sort(key=lambda layout: -len(mapped & set(layout.reads)))
    media = set(_MEDIA) - ignored_names(renames)
    return names, layouts, [column for column in columns if folded(column) in media]

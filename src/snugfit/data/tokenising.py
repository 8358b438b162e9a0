"""From one file's rows to examples that fit the limits, with an account of every row."""

import sys
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from snugfit.chat.conversation import is_blank, shared_length
from snugfit.chat.examples import Example, Response, Text, Tools
from snugfit.chat.images import image_files
from snugfit.chat.tools import odd_arguments, uses_tools
from snugfit.config import RowKind
from snugfit.data.dataset import Entry, Report, extend_unique
from snugfit.data.overlong import Limits, TokenisedRow
from snugfit.data.placeholders import image_places, images_kept
from snugfit.data.render import Renderer
from snugfit.data.splits import prompt_hashes
from snugfit.errors import InputError
from snugfit.layouts.images import RowImages
from snugfit.layouts.interpreting import IMAGE_COLUMNS, ParsedRow
from snugfit.layouts.keys import refusal
from snugfit.layouts.messages import TEMPLATES_OWN_ROLES
from snugfit.layouts.records import Record, UnusableRowError, is_empty, wrong
from snugfit.readers import rows
from snugfit.readers.rows import IGNORE, KNOWN_COLUMNS, Renames, Row, folded

NO_PROMPT: Row = {"prompt": [{"role": "user", "content": ""}]}
"""An environment adds the text."""
_EMPTY_PROMPT = "the prompt is empty"
_BESIDE_ANY = ("system", "tools", "kto_tag", "chat_template_kwargs", "enable_thinking", "documents")


@dataclass(frozen=True)
class Recipe:
    """Everything besides the file and the renderer that decides what a row becomes."""

    kind: RowKind
    limits: Limits
    for_scoring: bool = False
    """Whether pairs are tokenised as a reward model will see them once it is trained."""
    renames: Renames = ()
    stage: tuple[float, float] = (0.0, 1.0)
    tools: Tools = ()
    """Offered in place of a row's own."""
    has_environment: bool = False
    """If so, a row needs no prompt."""

    @property
    def known_columns(self) -> Set[str]:
        return KNOWN_COLUMNS | {folded(theirs) for _, theirs in self.renames}


class _Parsed(NamedTuple):
    reading: ParsedRow
    content: Record
    records: list[Record]
    split_key: int


class RowTokeniser:
    """Turns rows into examples, and accounts for each in `report`.

    Images' paths are relative to `folder`, and `image_paths` gains those that are read.
    """

    def __init__(self, recipe: Recipe, renderer: Renderer, folder: Path) -> None:
        self.report, self._folder = Report(), folder
        self.image_paths: set[Path] = set()
        self._recipe, self._renderer = recipe, renderer.within(_ceiling(recipe.limits))
        self._ignored = rows.ignored_names(recipe.renames)
        self._seen: set[tuple[int, tuple[str, ...]]] = set()

    def examples(self, chunk: Sequence[tuple[int, Row]], name: str) -> list[Entry]:
        examples: list[Entry] = []
        self.report.read += len(chunk)
        for number, row in chunk:
            try:
                if parsed := self._parse(row):
                    examples += self._examples_of(number, parsed)
            except UnusableRowError as reason:
                self.report.count("dropped", str(reason), [number])
            except InputError as error:
                raise rows.row_error(name, number, error) from error
        return examples

    def _parse(self, row: Row) -> _Parsed | None:
        """None if the row is for another stage."""
        recipe, report = self._recipe, self.report
        try:
            reading = ParsedRow.of(row, recipe.kind, recipe.renames)
        except InputError:
            if not recipe.has_environment:
                raise
            reading = ParsedRow.of(NO_PROMPT | row, recipe.kind, recipe.renames)
        self._note_layout(reading)
        has_template = self._renderer.has_template
        content = reading.content(has_template)
        if self._ignored:
            keys = (key for message in content.messages() for key in message)
            extend_unique(report.columns, [key for key in keys if folded(key) in self._ignored])
        obstacle = "the model reads only text" if has_template else "there is no chat template"
        images = RowImages(self._folder, None if self._renderer.images else obstacle)
        content = reading.with_images(content, images)
        self.image_paths.update(file.path for file in images.files)
        place, split_key = prompt_hashes(reading.request(content, has_template))
        if not recipe.stage[0] <= place < recipe.stage[1]:
            report.other_stages += 1
            return None
        content = reading.completed(content, self._renderer.names_read)
        if content.is_chat:
            self._check_template_shows(content)
            content = replace(content, tools=recipe.tools or content.tools)
        records = reading.for_method(content)
        if images.files:
            records = [replace(one, columns=images.lightened(one.columns)) for one in records]
        return _Parsed(reading, content, records, split_key)

    def _examples_of(self, number: int, parsed: _Parsed) -> list[Entry]:
        reading, content, records, split_key = parsed
        report = self.report
        fitted = [self._fit(record, reading.layout.has_own_prompt) for record in records]
        cuts = [cut for row in fitted for cut in row.cuts]
        cautions = [caution for record in records for caution in _cautions(record, self._renderer)]
        if self._recipe.has_environment:
            cautions = [caution for caution in cautions if caution != _EMPTY_PROMPT]
        report.kept += 1
        report.conversations += content.is_chat
        if len(responses := fitted[0].responses) == 2 and responses[0] == responses[1]:
            cautions.append("chosen and rejected have the same tokens")
        for column in reading.unread(content):
            cautions.append(f"the column {column!r} is not part of the prompt")
        if cuts or cautions:
            for outcome, reasons in (("cut", cuts), ("check", cautions)):
                for reason in dict.fromkeys(reasons):
                    report.count(outcome, reason, [number])
        entries = []
        for row, record in zip(fitted, records, strict=True):
            example = Example(row.prompt, row.responses, number, record.columns)
            texts, ceiling = (record.prompt, *record.completions), _ceiling(self._recipe.limits)
            images = images_kept(self._renderer, texts, row, ceiling)
            entries.append(Entry(example, split_key, images))
        return entries

    def _note_layout(self, reading: ParsedRow) -> None:
        layout, report = reading.layout, self.report
        if (seen := (id(layout), tuple(reading.row))) in self._seen:
            return
        self._seen.add(seen)
        used = [n for n in (*layout.reads, *_BESIDE_ANY, *IMAGE_COLUMNS) if n in reading.values]
        if reading.kind == "prompts":
            used = list(reading.values)
            extend_unique(report.passed_on, [*map(str.strip, reading.row), *used, "prompt"])
        extend_unique(report.layouts, [layout.name])
        extend_unique(report.columns, list(reading.row))
        extend_unique(report.used, [*used, IGNORE])

    def _check_template_shows(self, record: Record) -> None:
        """For what only some templates have a place for."""
        for name, value in record.variables.items():
            # A switch that the template lacks loses nothing, but any other value would be lost.
            is_idle = isinstance(value, bool) or is_empty(value) or name == "documents"
            if not is_idle and name not in self._renderer.names_read:
                cause = f"sets {name!r}, which the chat template does not read"
                raise refusal("chat_template_kwargs", cause)
        template = self._renderer.template
        for message in record.messages():
            if (role := message["role"]) in TEMPLATES_OWN_ROLES and not template.shows_role(role):
                raise InputError(f"the chat template has no place for the role {role!r}.")
            for arguments in odd_arguments(message):
                if not template.shows_arguments(arguments):
                    expected = "an object or its JSON text, for this chat template"
                    raise wrong("the arguments of a tool call", expected, arguments)

    def _fit(self, record: Record, has_own_prompt: bool) -> TokenisedRow:
        limits, renderer = self._recipe.limits, self._renderer
        row = self._tokenise(record)
        if not all(response.ids for response in row.responses):
            raise UnusableRowError("no response text to train on")
        if (excess := limits.excess(row, has_own_prompt)) is None:
            return row
        if limits.overlong == "drop":
            has_images = image_files(record.prompt, *record.completions) and "prompt" in excess
            raise UnusableRowError(excess + (", or lower --max-image-tokens" if has_images else ""))
        if record.prompt is None:
            return limits.cut_document(row, renderer.start_id)
        ending = renderer.prompt_ending if record.is_chat else []
        of_images = image_places(renderer, record.prompt, row.prompt)
        return limits.cut(row, renderer.start_id, ending, has_own_prompt, of_images)

    def _tokenise(self, record: Record) -> TokenisedRow:
        renderer = self._renderer.for_row(record.tools, record.variables)
        if record.prompt is None:
            return TokenisedRow(*renderer.document(str(record.completions[0])))
        if not record.completions:
            return TokenisedRow(renderer.prompt(record.prompt), ())
        if self._recipe.for_scoring:
            return _as_scored(record.prompt, record.completions, renderer)
        return TokenisedRow(*renderer.training(record.prompt, record.completions))


def _ceiling(limits: Limits) -> int:
    """Past this many tokens a row is of no use, however it goes on, unless it is to be cut."""
    if limits.overlong != "drop":
        return sys.maxsize
    return limits.total if limits.prompt and limits.response else limits.positions or sys.maxsize


def _as_scored(prompt: Text, completions: Sequence[Text], renderer: Renderer) -> TokenisedRow:
    # Cutting no later than the prompt's end keeps each limit to the part that it is named for.
    prompt_tokens = len(renderer.prompt(prompt))
    texts = [renderer.scoring(prompt, completion, is_rendered=True) for completion in completions]
    eos = renderer.tokenizer.eos_token_id
    if isinstance(prompt, str) and eos is not None:
        texts = [ids if ids[-1] == eos else [*ids, eos] for ids in texts]
    cut = min(prompt_tokens, shared_length(*(ids[:-1] for ids in texts)))
    if not cut:
        raise UnusableRowError("chosen and rejected share no first token; give them a prompt")
    return TokenisedRow(texts[0][:cut], tuple(Response(ids[cut:]) for ids in texts))


def _cautions(record: Record, renderer: Renderer) -> Iterator[str]:
    """Warnings about what is trained as given, but may not be what the user meant."""
    if record.prompt is not None and not (record.request() or image_files(record.prompt)):
        yield _EMPTY_PROMPT
    if any(map(rows.looks_like_messages, record.strings())):
        yield "a string spells out messages, and is used as the plain text that it is"
    if any(map(is_blank, record.completions)):
        yield "a response is empty"
    if not record.is_chat:
        return  # A plain string may be a conversation that is rendered already.
    turns = list(record.messages())
    for token in filter(None, map(renderer.controls.spelt_in, turns)):
        yield f"a message spells the control token {token}, which is read as plain text"
    if renderer.template.moves_system(turns):
        yield "the chat template has no place for system text, so it opens the user's message"
    if any(map(odd_arguments, turns)):
        yield "a tool call's arguments are no JSON object, and are written as they are"
    for name in record.variables.keys() - renderer.names_read:
        yield f"the chat template does not read {name!r}"
    support = renderer.template.tool_support
    if (record.tools and not support.schemas) or (uses_tools(turns, ()) and not support.calls):
        yield "the chat template has no place for tools, so they are written into the messages"

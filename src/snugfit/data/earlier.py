"""Which rows may have had other tokens in a run whose checkpoints hold no date.

Such a run took a layout's own columns, and rendered a conversation with the stock template.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from snugfit.config import Config, RowKind
from snugfit.config.values import RowsInMemory
from snugfit.data.chat import as_messages, is_assistant
from snugfit.data.examples import Message
from snugfit.data.interpreting import Reading
from snugfit.data.names import KNOWN_COLUMNS, Renames, folded, parse_renames
from snugfit.data.records import Record, UnusableRowError
from snugfit.data.render import Renderer
from snugfit.data.rows import Row
from snugfit.data.sources import find_source
from snugfit.errors import InputError

_COLUMNS_THEN = {
    *("prompt", "completion", "response", "text", "messages", "conversations", "question"),
    *("answer", "instruction", "input", "context", "output", "history", "chosen", "rejected"),
    *("margin", "label", "system", "tools", "human_ref_a", "human_ref_b", "labels"),
}


def rows_read_anew(config: Config, renderer: Renderer) -> Iterator[tuple[int, Row]]:
    """With its number, each row of the training files that is not known to be as it was."""
    renames = parse_renames(config.data.columns)
    yield from _read_anew(config.data.data, config.algorithm.rows, renames, renderer)
    yield from _read_anew(config.algorithm.pretrain_data, "responses", (), renderer)


def _read_anew(
    entries: Sequence[str | RowsInMemory], kind: RowKind, renames: Renames, renderer: Renderer
) -> Iterator[tuple[int, Row]]:
    known = KNOWN_COLUMNS | {folded(theirs) for _, theirs in renames}
    for source in map(find_source, entries):
        rows = (row for part in source.parts for row in part.rows(known, lambda _: None))
        for number, row in islice(rows, source.rows):
            if not _is_as_it_was(row, kind, renames, renderer):
                yield number, row


def _is_as_it_was(row: Row, kind: RowKind, renames: Renames, renderer: Renderer) -> bool:
    try:
        reading = Reading.of(row, kind, renames)
        record = reading.content(renderer.has_template)
        reading.for_method(record)
        names = reading.values.keys()
        return (
            names <= _COLUMNS_THEN
            and not ("chosen" in names and names & {"messages", "conversations"})
            and reading.completed(record, renderer.names_read) == record
            and (not any(record.messages()) or _renders_as_stock(record, kind, renderer))
        )
    except (InputError, UnusableRowError):
        return False


def _renders_as_stock(record: Record, kind: RowKind, renderer: Renderer) -> bool:
    if "strftime_now" in renderer.names_read or not all(map(_is_plain, record.messages())):
        return False
    prompt = as_messages(record.prompt or "", "user")
    asked = _stock(prompt, renderer, add_generation_prompt=True)
    if renderer.prompt(prompt) != asked or any(renderer.controls.spelt_in(m) for m in prompt):
        return False
    for completion in record.completions if kind != "prompts" else ():
        turns = as_messages(completion, "assistant")
        ids, (response,) = renderer.training(prompt, [turns])
        whole, trained = _stock([*prompt, *turns], renderer), [*ids, *response.ids]
        if response.forks or response.trained or ids != asked or whole[: len(trained)] != trained:
            return False
        # A turn ended at the first control token after its words, though the template had more.
        if renderer.tokenizer.convert_ids_to_tokens(trained[-2]) in renderer.controls.tokens:
            return False
    return True


def _is_plain(message: Message) -> bool:
    has_reasoning = is_assistant(message) and "think>" in message["content"]
    return len(message) == 2 and message["role"] != "tool" and not has_reasoning


def _stock(messages: list[Message], renderer: Renderer, **options: bool) -> list[int]:
    try:
        ids: Any = renderer.tokenizer.apply_chat_template(messages, return_dict=False, **options)
    except Exception:  # A template is a program, and may raise anything.
        return []
    start = renderer.start_id
    return ids if start is None or ids[:1] == [start] else [start, *ids]

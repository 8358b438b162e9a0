"""Whether the rows of a migrated run are unchanged, though some may now render otherwise."""

import hashlib
import json
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import pyarrow as pa

from snugfit.cache import cache_folder
from snugfit.chat.conversation import as_messages, is_assistant
from snugfit.chat.examples import Message
from snugfit.config import Config, RowKind
from snugfit.data.render import Renderer
from snugfit.data.splits import held_out_mask
from snugfit.errors import InputError
from snugfit.job.prepare import Datasets
from snugfit.job.spec import JobSpec
from snugfit.layouts.interpreting import ParsedRow
from snugfit.layouts.records import Record, UnusableRowError
from snugfit.readers.rows import KNOWN_COLUMNS, Renames, Row, folded, parse_renames
from snugfit.readers.sources import find_source

_COLUMNS_THEN = {
    *("prompt", "completion", "response", "text", "messages", "conversations", "question"),
    *("answer", "instruction", "input", "context", "output", "history", "chosen", "rejected"),
    *("margin", "label", "system", "tools", "human_ref_a", "human_ref_b", "labels"),
}


def could_be_unchanged(spec: JobSpec, data: Datasets, then: Mapping[str, Any], kept: int) -> bool:
    """Whether the run's tokens may differ only because its rows are now read otherwise.

    It stored a digest of all its tokens and the number of its rows. The cache may hold more.
    `kept` is how many examples its old limits leave now.
    """
    config, examples = spec.config, data.training.examples
    if any(report.remarks for rows in data.trained for _, report in rows.reports):
        return True  # a remark may be about lines that were not taken for rows before
    if not (anew := [*_rows_read_anew(config, spec.renderers["policy"])]):
        return False
    fraction = config.data.eval_fraction
    is_one_file = len(examples.reports) == 1 and not data.pretraining
    if is_one_file and (cached := _cached(then["data"], fraction)):
        return not _is_edited(*cached, spec, data, dict(anew))
    each = 2 if config.algorithm.rows == "labelled" else 1  # a pair gives KTO two examples
    most = each * sum(report.read - report.other_stages for _, report in examples.reports)
    # With other rows dropped, other rows are held out.
    is_near = bool(fraction) or abs(kept - then["rows"]) <= each * len(anew)
    return is_near and then["rows"] <= most


def _cached(fingerprint: str, held_out: float | None) -> tuple[pa.Table, int] | None:
    """The tokens that the run was trained on, and how many rows their file had."""
    for path in (cache_folder() / "data").glob("*.arrow"):
        with suppress(OSError, LookupError, TypeError, pa.ArrowException, InputError):
            reader = pa.ipc.open_file(pa.memory_map(str(path)))
            table = reader.read_all()
            digests = table["digest"].to_numpy()
            if held_out:
                digests = digests[~held_out_mask(table["rank"].to_numpy(), held_out)]
            if fingerprint == hashlib.blake2b(digests.data, digest_size=16).hexdigest():
                last = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)
                return table, json.loads(last.custom_metadata[b"report"])["read"]
    return None


def _is_edited(
    cached: pa.Table, read: int, spec: JobSpec, data: Datasets, anew: Mapping[int, Row]
) -> bool:
    """However a row renders, it keeps its prompt's hash, and its words come from somewhere."""
    examples, tokenizer = data.training.examples, spec.renderers["policy"].tokenizer
    if examples.reports[0][1].read != read:
        return True
    ranks, digests, places = examples.numbers("rank"), examples.numbers("digest"), defaultdict(list)
    for index, number in enumerate(examples.numbers("row").tolist()):
        places[number].append(index)
    columns = cached.select(["row", "rank", "digest", "prompt_tokens", "ids"])
    for then in (row for batch in columns.to_batches() for row in batch.to_pylist()):
        if not (now := places.get(then["row"])) or then["digest"] in digests[now]:
            continue
        if then["row"] not in anew or then["rank"] != ranks[now[0]]:
            return True
        ids = [[*examples[i].prompt, *r.ids] for i in now for r in examples[i].responses]
        sources = [*map(tokenizer.decode, ids), anew[then["row"]], tokenizer.chat_template]
        old = array("i", then["ids"]).tolist()  # a cache holds them as a list or as bytes
        text, words = " ".join(map(str, sources)), tokenizer.decode(old[then["prompt_tokens"] :])
        if not all(word in text for word in re.findall(r"[^\W_]+", words)):
            return True
    return False


def _rows_read_anew(config: Config, renderer: Renderer) -> Iterator[tuple[int, Row]]:
    """With its number, each row of the training files that is not known to be as it was."""
    renames = parse_renames(config.data.columns)
    uses = [(entry, config.algorithm.rows, renames) for entry in config.data.data]
    uses += [(entry, "responses", ()) for entry in config.algorithm.pretrain_data]
    for entry, kind, renames in uses:
        source, known = find_source(entry), KNOWN_COLUMNS | {folded(name) for _, name in renames}
        rows = (row for part in source.parts for row in part.rows(known, lambda _: None))
        for number, row in islice(rows, source.rows):
            if not _is_as_it_was(row, kind, renames, renderer):
                yield number, row


def _is_as_it_was(row: Row, kind: RowKind, renames: Renames, renderer: Renderer) -> bool:
    try:
        reading = ParsedRow.of(row, kind, renames)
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

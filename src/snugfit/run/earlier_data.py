"""For the migration: whether a run's tokens differ only because its rows are now read otherwise.

The run stored a digest of all its tokens and the number of its rows. The cache may hold more.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from snugfit.cache import cache_folder
from snugfit.data.collection import Examples
from snugfit.data.earlier import rows_read_anew
from snugfit.data.rows import Row
from snugfit.data.splits import held_out_mask
from snugfit.errors import InputError
from snugfit.run.prepare import Datasets
from snugfit.run.spec import JobSpec


def could_be_unchanged(
    spec: JobSpec, data: Datasets, earlier: Mapping[str, Any], kept: int
) -> bool:
    """`kept` is how many examples the run's old limits leave now."""
    config, examples = spec.config, data.training.examples
    if any(report.remarks for rows in data.trained for _, report in rows.reports):
        return True  # a remark may be about lines that were not taken for rows before
    anew = [*rows_read_anew(config, spec.renderers["policy"])]
    if not anew:
        return False
    fraction = config.data.eval_fraction
    if len(examples.reports) == 1 and not data.pretraining:
        cached = _cached(earlier["data"], fraction)
        if cached is not None:
            return not _is_edited(*cached, spec, data, dict(anew))
    each = 2 if config.algorithm.rows == "labelled" else 1  # a pair gives KTO two examples
    most = each * sum(report.read - report.other_stages for _, report in examples.reports)
    # With other rows dropped, other rows are held out.
    is_near = bool(fraction) or abs(kept - earlier["rows"]) <= each * len(anew)
    return is_near and earlier["rows"] <= most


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
    places, ranks, digests = _places(examples), examples.numbers("rank"), examples.numbers("digest")
    columns = cached.select(["row", "rank", "digest", "prompt_tokens", "ids"])
    for then in (row for batch in columns.to_batches() for row in batch.to_pylist()):
        if not (now := places.get(then["row"])) or then["digest"] in digests[now]:
            continue
        if then["row"] not in anew or then["rank"] != ranks[now[0]]:
            return True
        ids = [[*examples[i].prompt, *r.ids] for i in now for r in examples[i].responses]
        sources = [*map(tokenizer.decode, ids), anew[then["row"]], tokenizer.chat_template]
        if not _are_in(tokenizer.decode(then["ids"][then["prompt_tokens"] :]), sources):
            return True
    return False


def _places(examples: Examples) -> dict[int, list[int]]:
    places = defaultdict(list)
    for index, row in enumerate(examples.numbers("row").tolist()):
        places[row].append(index)
    return places


def _are_in(words: str, sources: Sequence[object]) -> bool:
    text = " ".join(map(str, sources))
    return all(word in text for word in re.findall(r"[^\W_]+", words))

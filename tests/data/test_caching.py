import json
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from snugfit.cache import cache_folder
from snugfit.data import caching
from snugfit.data.render import Renderer
from snugfit.errors import InputError

ROWS = [{"question": f"Q{number}", "answer": "A" * number} for number in range(7)]


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, ROWS)))
    return path


def cached_files():
    return sorted(path.suffix for path in (cache_folder() / "data").iterdir())


def test_a_hit_tokenises_nothing_and_repeats_the_report(file, examples_of, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "snugfit")
    monkeypatch.setattr(caching, "CHUNK_ROWS", 2)
    first, report = list(examples_of(file)), caplog.messages[-2:]
    assert [example.row for example in first] == [2, 3, 4, 5, 6, 7]
    assert "dropped 1 of 7 rows (row 1)" in report[1]
    caplog.clear()
    monkeypatch.delattr(Renderer, "training")
    assert list(examples_of(file)) == first
    assert caplog.messages == report


def test_content_tokenizer_template_and_options_each_miss(file, examples_of, make_tokenizer):
    variants = [
        {},
        {"tokenizer": make_tokenizer("metaspace", "chatml")},
        {"tokenizer": make_tokenizer("bytes", "llama3")},
        {"max_response_tokens": 4},
        {"max_response_tokens": 4, "overlong": "keep_start"},
        {"columns": ["question=answer", "answer=question"]},
        {"stage_shares": [1, 1, 0]},
        {"kind": "prompts"},
    ]
    prints = [examples_of(file, **options).fingerprint() for options in variants]
    file.write_text(file.read_text().replace("Q3", "Q9"))
    prints.append(examples_of(file).fingerprint())
    assert len(set(prints)) == len(cached_files()) == len(variants) + 1


def test_the_fingerprint_follows_the_rows_and_not_their_source(file, examples_of):
    assert examples_of(file, "prompts").fingerprint() == examples_of(ROWS, "prompts").fingerprint()
    other_answer = [*ROWS[:-1], ROWS[-1] | {"answer": "B"}]
    assert (
        examples_of(other_answer, "prompts").fingerprint()
        != examples_of(ROWS, "prompts").fingerprint()
    )


@pytest.mark.parametrize("can_lock", [True, False])
def test_loaders_that_start_together_leave_one_whole_file(
    file, examples_of, make_tokenizer, monkeypatch, can_lock
):
    monkeypatch.setattr(caching, "write_store", writes := Mock(wraps=caching.write_store))
    if not can_lock:
        monkeypatch.setattr(caching.fcntl, "flock", Mock(side_effect=OSError))
    tokenizers = [make_tokenizer("bytes", "chatml") for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(lambda one: list(examples_of(file, tokenizer=one)), tokenizers))
    assert len(loaded[0]) == 6 and loaded == [loaded[0]] * 4
    assert writes.call_count == 1 or not can_lock
    assert cached_files() == [".arrow"]


def test_a_failed_load_leaves_nothing_and_a_damaged_file_is_rebuilt(file, examples_of):
    with pytest.raises(InputError, match="row 8"):
        examples_of([*ROWS, {"question": 1, "answer": 2}])
    assert cached_files() == []
    expected = list(examples_of(file))
    (stored,) = (cache_folder() / "data").iterdir()
    stored.write_bytes(stored.read_bytes()[:-20])
    assert list(examples_of(file)) == expected


def test_an_unwritable_cache_only_costs_time(file, examples_of, monkeypatch, caplog):
    expected = list(examples_of(file))
    monkeypatch.setenv("SNUGFIT_CACHE", str(file / "below-a-file"))
    assert list(examples_of(file)) == expected
    assert "Tokens are not kept in" in caplog.text


def test_slow_tokenising_shows_progress(file, examples_of, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "snugfit")
    monkeypatch.setattr(caching, "SECONDS_BEFORE_PROGRESS", 0)
    monkeypatch.setattr(caching, "CHUNK_ROWS", 1)
    examples_of(file)
    assert "rows.jsonl: tokenised 1 rows so far" in caplog.text


def test_reading_and_storing_import_no_slow_library(file, tmp_path):
    program = """
import sys, pathlib, snugfit.data.load
from snugfit.data import dataset
from snugfit.chat import examples
from snugfit.readers import reading
path = pathlib.Path(sys.argv[2])
rows = [(examples.Example([1], (), n, row), 0) for n, row in reading.read_rows(sys.argv[1])]
dataset.write_store(path, [(dataset.record_batch(rows), [])], dataset.Report())
stored = dataset.Examples([("", dataset.read_store(path))])
assert len(list(stored)) == 7 and stored.fingerprint()
print({"torch", "datasets", "pandas", "openpyxl", "transformers"} & set(sys.modules))
"""
    command = [sys.executable, "-c", program, file, tmp_path / "a.arrow"]
    assert subprocess.check_output(command, text=True, timeout=60) == "set()\n"

"""Folders, globs, data sets and rows in memory; mixing them; and dividing them."""

import json
from datetime import date
from pathlib import Path

import pytest
import yaml

from snugfit.config.load import build_config, flatten
from snugfit.config.methods import METHOD_OPTIONS
from snugfit.data.load import load_data
from snugfit.data.render import Renderer
from snugfit.errors import InputError

CARD = """---
configs:
- config_name: easy
  data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]
- config_name: hard
  data_files: [{split: train_prefs, path: c.jsonl}]
---
"""


def rows_named(*prompts):
    return [{"prompt": prompt} for prompt in prompts]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def prompts(examples):
    return [example.columns["prompt"] for example in examples]


def config_of(method="rloo", **options):
    limits = {"max_prompt_tokens": 99, "max_response_tokens": 99}
    return build_config(method, METHOD_OPTIONS[method], {"model": "m"} | limits | options)


@pytest.fixture
def load(chat):
    return lambda *method, **options: load_data(config_of(*method, **options), Renderer(chat))


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(library.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return library


def test_a_folder_or_a_glob_gives_its_data_files_in_order(tmp_path, load):
    folder = tmp_path / "set"
    for name in ("b", "a", "deeper/c", ".hidden/d"):
        write(folder / f"{name}.jsonl", rows_named(name))
    (folder / "README.txt").write_text("About these rows")
    assert prompts(load(data=folder)[0]) == ["a", "b", "deeper/c"]
    assert prompts(load(data=folder / "*.jsonl")[0]) == ["a", "b"]


def test_files_that_a_folder_leaves_out_are_announced(tmp_path, load, caplog):
    for name in ("a.jsonl", "b.pdf", "c.png", "README.md"):
        write(tmp_path / "set" / name, rows_named(name))
    assert prompts(load(data=str(tmp_path / "set"))[0]) == ["a.jsonl"]
    assert "1 of its 3 files are in no known format and are left out, such as b." in caplog.text


def test_a_shard_that_cannot_be_unpacked_is_not_left_out(tmp_path, load):
    for name in ("a.jsonl", "b.jsonl.zst"):
        write(tmp_path / "set" / name, rows_named(name))
    with pytest.raises(InputError, match=r"b\.jsonl\.zst holds rows"):
        load(data=tmp_path / "set")
    write(tmp_path / "set/b.jsonl", rows_named("unpacked"))
    assert prompts(load(data=tmp_path / "set")[0]) == ["a.jsonl", "unpacked"]


def test_a_folders_test_files_are_not_trained_on(tmp_path, load):
    for name in ("x_train-0", "x_train-1", "x_test", "latest"):
        write(tmp_path / "set" / f"{name}.jsonl", rows_named(name))
    training, held_out = load(data=tmp_path / "set", eval_data=tmp_path / "set")
    assert (prompts(training), prompts(held_out)) == (["x_train-0", "x_train-1"], ["x_test"])
    assert prompts(load(data=f"{tmp_path}/set:split=latest")[0]) == ["latest"]


def test_sets_are_mixed_by_fraction_and_by_count(tmp_path, load):
    first = write(tmp_path / "a.jsonl", rows_named(*"abcdefgh"))
    for name in ("pq", "rs", "tu"):
        write(tmp_path / "set" / f"{name}.jsonl", rows_named(*name))
    mixed, _ = load(data=[f"{first}:fraction=0.25", f"{tmp_path}/set:rows=3", rows_named("z")])
    assert prompts(mixed) == [*"abpqrz"]


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (":rows=3", "has 2 rows, not rows=3"),
        (":rows=1:fraction=0.5", "not both"),
        (":fraction=2", "at most 1"),
        (":rows=few", "takes a whole number"),
        (":split=train", "split= has no meaning"),
        (":sheet=May", "sheet= has no meaning"),
        (":fracton=1", "Did you mean fraction"),
        ("x", "Cannot read .*No such file"),
        ("?", "No file matches"),
    ],
)
def test_a_bad_source_is_refused(tmp_path, load, ending, cause):
    with pytest.raises(InputError, match=cause):
        load(data=write(tmp_path / "a.jsonl", rows_named("a", "b")) + ending)


def test_a_copy_of_a_hub_repository_has_configs_and_splits(tmp_path, load, datasets):
    folder = tmp_path / "repository"
    for name in "abc":
        write(folder / f"{name}.jsonl", rows_named(name))
    (folder / "README.md").write_text(CARD)
    easy = f"{folder}:config=easy"
    assert list(map(prompts, load(data=easy, eval_data=easy))) == [["a"], ["b"]]
    assert prompts(load(data=f"{folder}:config=hard:split=train_prefs[:1]")[0]) == ["c"]
    with pytest.raises(InputError, match=r"has the splits train_prefs\. Choose one"):
        load(data=f"{folder}:config=hard")


def test_a_name_that_is_no_file_goes_to_the_hub(load, datasets, monkeypatch):
    def hub(name, config, split):
        if name != "someone/set":
            raise FileNotFoundError("No such repository")
        return datasets.Dataset.from_list(rows_named(f"{config} {split}"))

    monkeypatch.setattr(datasets, "load_dataset", hub)
    assert prompts(load(data="someone/set:config=main:split=dev")[0]) == ["main dev"]
    with pytest.raises(InputError, match=r"typo is not a file, and the hub .* No such repository"):
        load(data="typo")


def test_saved_data_sets_and_those_in_memory(tmp_path, load, datasets):
    one, other = (datasets.Dataset.from_list(rows_named(name)) for name in "ab")
    datasets.DatasetDict(train=one, validation=other).save_to_disk(tmp_path / "saved")
    both = load(data=tmp_path / "saved", eval_data=tmp_path / "saved")
    assert list(map(prompts, both)) == [["a"], ["b"]]
    both = load(data=[other.with_format("numpy"), one], eval_data=one)
    assert list(map(prompts, both)) == [["b", "a"], ["a"]]
    papers = datasets.Features(prompt=datasets.Value("string"), paper=datasets.Pdf())
    with pytest.raises(InputError, match="'paper' holds media"):
        load(data=datasets.Dataset.from_dict({"prompt": [], "paper": []}, papers))


def test_rewards_get_columns_as_they_were_given(load):
    values = [42, "042", 4.0, None, (1, 2), {"a": [None]}, {3: b"x"}, date(2024, 2, 1), 2**70]
    rows = [{"prompt": "a", "Wanted": value} for value in values]
    assert repr([example.columns for example in load(data=rows)[0]]) == repr(rows)


def test_rows_in_memory_leave_a_plain_config_that_asks_for_them_again(load):
    stored = yaml.safe_load(yaml.safe_dump(flatten(config_of(data=rows_named("a", "b")))))
    assert stored["data"] == ["<2 rows in memory>"]
    with pytest.raises(InputError, match="must be given again"):
        load(data=stored["data"])


def test_a_held_out_split_keeps_a_prompt_on_one_side(load):
    rows = [{"prompt": f"q{n % 50}", "id": n} for n in range(200)]
    training, held_out = load(data=rows, eval_fraction=0.2)
    assert (len(training), len(held_out)) == (160, 40)
    assert not set(prompts(training)) & set(prompts(held_out))
    assert sorted(e.columns["id"] for e in (*training, *held_out)) == list(range(200))
    assert set(prompts(load(data=rows[::-1], eval_fraction=0.2, seed=5)[1])) == set(
        prompts(held_out)
    )
    with pytest.raises(InputError, match="at least two different prompts"):
        load(data=rows_named("a", "a"), eval_fraction=0.5)


def test_the_three_stages_get_disjoint_shares(load):
    def row(number):
        ask = {"role": "user", "content": f"q{number % 250}"}
        chosen, rejected = ([ask, {"role": "assistant", "content": f"{c}{number}"}] for c in "ab")
        return {
            "prompt": ask["content"],
            "chosen": chosen,
            "rejected": rejected,
            "messages": chosen,
        }

    rows = list(map(row, range(500)))
    stages = [
        load(method, data=rows, stage_shares=[2, 4, 4])[0] for method in ("sft", "reward", "ppo")
    ]
    assert sorted(example.row for stage in stages for example in stage) == list(range(1, 501))
    assert sum(len({example.row % 250 for example in stage}) for stage in stages) == 250
    assert [len(stage) / 500 for stage in stages] == pytest.approx([0.2, 0.4, 0.4], abs=0.07)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stage_shares": [1, 2]}, "three shares"),
        ({"eval_data": Path("a.jsonl"), "eval_fraction": 0.1}, "not both"),
        ({"data": {"prompt": ["a"]}}, "a list of rows or a datasets.Dataset"),
    ],
)
def test_contradictory_options_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        config_of(**options)

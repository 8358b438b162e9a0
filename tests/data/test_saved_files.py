"""Files as people and their programs save them give the rows of the clean file."""

import csv
import gzip
import io
import json
import time
from datetime import datetime

import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from snugfit.data.reading import read_rows
from snugfit.errors import InputError
from snugfit.method_options import SftOptions
from snugfit.options import build_config

ROWS = [
    {"prompt": "Café, “très” cher?", "completion": "042"},
    {"prompt": 'Say "no";\nplease', "completion": "NA"},
    {"prompt": "1.50", "completion": " null"},
]
CSV = 'prompt,completion\n"Café, “très” cher?",042\n"Say ""no"";\nplease",NA\n1.50," null"\n'
YAML = "model: café\nrevision: 042\ntokenizer: no\noutput: 1.10\nbatch_size: 010\nlr: 1e-4\n"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
MIB = 1 << 20


def delimited(delimiter):
    lines = [ROWS[0], *(row.values() for row in ROWS)]
    quoted = ([f'"{cell.replace(chr(34), chr(34) * 2)}"' for cell in line] for line in lines)
    return "".join(delimiter.join(line) + "\n" for line in quoted)


def as_json(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


TEXTS = {
    "clean.csv": CSV,
    "semicolons.csv": delimited(";"),
    "excel-hint.csv": "sep=;\n" + delimited(";"),
    "tabs.tsv": delimited("\t"),
    "tabs.txt": delimited("\t"),
    "bars.TXT": delimited("|"),
    "title.csv": "Questions, answers, notes; May\n\n" + CSV,
    "empty-rows.csv": "\n,\n" + CSV.replace("042\n", "042\n,\n\n") + " , \n",
    "header.csv": CSV.replace("prompt,completion", " Prompt ,COMPLETION "),
    "padded.csv": delimited(", "),
    "trailing-delimiter.csv": delimited(",").replace('"\n', '",\n'),
    "joined.csv": CSV.replace("NA\n", "NA\nprompt,completion\n"),
    "clean.jsonl": "\n".join(map(as_json, ROWS)),
    "keys.jsonl": "\n\n".join(map(as_json, ROWS)).replace('"prompt"', '" Prompt"'),
    "lines.json": "\n".join(map(as_json, ROWS)),
    "indented.jsonl": "\n".join(as_json(row, indent=1) for row in ROWS),
    "list.json": as_json(ROWS, indent=2),
    "list.jsonl": as_json(ROWS),
    "wrapped.json": as_json({"data": ROWS}, indent=2),
}


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return save


def rows_of(path, **options):
    return [row for _, row in read_rows(str(path), **options)]


def tidy(rows):
    return [{key.strip().lower(): value for key, value in row.items()} for row in rows]


@pytest.mark.parametrize("name", TEXTS)
def test_every_spelling_encoding_and_line_end_gives_the_clean_rows(saved, name):
    for encoding in ENCODINGS:
        for newline in ("\n", "\r\n"):
            content = TEXTS[name].replace("\n", newline).encode(encoding)
            assert tidy(rows_of(saved(name, content))) == ROWS, (encoding, newline)
    assert tidy(rows_of(saved(name + ".gz", gzip.compress(content)))) == ROWS


@pytest.mark.parametrize("name", ["header.csv", "keys.jsonl", "title.csv"])
def test_untidy_names_give_the_clean_tokens(saved, examples_of, shown, name):
    examples = examples_of(saved(name, TEXTS[name].encode("cp1252")))
    expected = [[row["prompt"], f"[{row['completion']}</s>]"] for row in ROWS]
    assert list(map(shown, examples)) == expected


def test_a_guessed_encoding_is_announced_and_a_foreign_one_refused(saved, examples_of, caplog):
    examples_of(saved("west.csv", CSV.encode("cp1252")))
    assert "read as Windows-1252" in caplog.text
    with pytest.raises(InputError, match=r"east\.csv, line 2: .*Save the file as UTF-8"):
        rows_of(saved("east.csv", "text\nПривет, мир\n".encode("cp1251")))


def test_prose_is_not_taken_for_a_table(saved):
    lines = ["Well, it rains today", "Yes, it does", "[1] A question; an answer", " 042"]
    assert rows_of(saved("prose.txt", "\r\n\r\n".join(lines))) == [{"text": t} for t in lines]
    assert rows_of(saved("short.txt", "Hi, you \nYes, me\n")) == [
        {"text": "Hi, you"},
        {"text": "Yes, me"},
    ]
    assert rows_of(saved("column.txt", "prompt\nWell, why?\n")) == [{"prompt": "Well, why?"}]


def test_indented_prose_is_not_a_table_with_an_empty_column(saved):
    lines = ["\tOnce upon", "\ta time", "\tit rained"]
    assert rows_of(saved("a.txt", "\n".join(lines))) == [{"text": line} for line in lines]


def test_a_single_column_keeps_its_bare_commas(saved):
    rows = rows_of(saved("a.csv", 'prompt\nWell, why?\nDear Sir,\n"a;\nb"\n'))
    assert [row["prompt"] for row in rows] == ["Well, why?", "Dear Sir,", "a;\nb"]


def test_lines_above_the_header_are_announced_if_they_could_be_rows(saved):
    remarks = []
    rows_of(saved("title.csv", "May's export\n" + CSV), warn=remarks.append)
    rows_of(saved("a.csv", "text,kind\na,b\nquestion,answer\nc,d\n"), warn=remarks.append)
    assert remarks == ["line 3 is taken for the header, and the lines above it are left out"]


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ('{"from": "gpt", "value": "A"}', {"from": "gpt", "value": "A"}),
        (
            "[{'role': 'user', 'content': \"it's } {\"} {'role': 'assistant', 'content': 'A'}]",
            [{"role": "user", "content": "it's } {"}, {"role": "assistant", "content": "A"}],
        ),
        ('[{"value": 3}]', '[{"value": 3}]'),
    ],
    ids=["one message", "as Dataset.to_csv writes it", "other JSON"],
)
def test_a_cell_is_parsed_only_if_it_spells_messages(saved, cell, value):
    csv.writer(table := io.StringIO()).writerows([["prompt", "chosen"], ["Q", cell]])
    assert rows_of(saved("a.csv", table.getvalue())) == [{"prompt": "Q", "chosen": value}]


def test_cells_hold_labels_margins_and_conversations(saved, examples_of, shown):
    labelled = saved("a.csv", "prompt;completion;label\na;b;TRUE\na;c;0\n")
    assert [e.columns["label"] for e in examples_of(labelled, "labelled")] == [True, False]
    pairs = saved("b.csv", "prompt;chosen;rejected;margin\na;b;c;1,5\na;b;c;\n")
    assert [e.columns for e in examples_of(pairs, "pairs")] == [{"margin": 1.5}, {}]
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    chats = saved("c.tsv", f"messages\tid\n{turns}\t1\n{json.dumps(turns)}\t2\n")
    assert [shown(e)[1] for e in examples_of(chats)] == ["[A<|im_end|>]"] * 2


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "prompt,completion\na,b\n\nc,d,e\n", r"row 2 \(line 4\): .* 2 columns, .* has 3"),
        ("a.csv", "prompt,completion\na\n", r"row 1 \(line 2\): .* has 1"),
        ("a.csv", 'prompt,completion\n"a,b\nc,d\n', "line 2: .*quotes do not close"),
        ("a.csv", "text,text\na,b\n", "line 1: two columns are named 'text'"),
        ("a.json", '[{"text": "a"},\n{"text": b}]', "row 2: broken JSON on line 2"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "row 2: ',' or ']' must follow"),
        ("a.json", '[{"text": "a"}] [{"text": "b"}]', "line 1: more follows"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "row 1: the key 'text' stands twice"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99, mtime=0)[:-12], "ended before"),
        ("a.parquet", "text\na\n", "as Parquet or Arrow"),
        ("a.pdf", "%PDF-1.7 and so on", "in no known format"),
    ],
)
def test_a_broken_or_ambiguous_file_is_refused_with_its_place(saved, name, content, cause):
    with pytest.raises(InputError, match=rf"{name}.*{cause}"):
        rows_of(saved(name, content))


@pytest.mark.parametrize(
    ("name", "frame"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "%s"}\n'),
        ("a.json", '[{"text": "a"}, {"text": "%s"}]'),
        ("a.txt", "a\n%s\n"),
        ("a.csv", "text\n%s\n"),
    ],
)
def test_a_row_over_16_mib_is_refused_quickly(saved, name, frame):
    path, start = saved(name, frame % ("x" * (16 * MIB + 1))), time.process_time()
    with pytest.raises(InputError, match=r"(row|line) 2: the row is larger than 16 MiB"):
        rows_of(path)
    assert time.process_time() - start < 2


def test_a_list_may_be_larger_than_any_row(saved):
    rows = [{"text": f"{number}é" * (MIB // 3)} for number in range(18)]
    assert rows_of(saved("a.json", as_json(rows))) == rows


def test_nesting_is_allowed_to_64_levels(saved, examples_of):
    def row(levels):
        return '{"text": "[[[", "x": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"

    assert len(rows_of(saved("a.jsonl", row(64)))) == 1
    deep = saved("b.jsonl", f"{row(2)}\n{row(65)}"), saved("b.json", f"[{row(2)},{row(65)}]")
    for source in (*deep, [json.loads(row(2)), json.loads(row(65))]):
        with pytest.raises(InputError, match="row 2: the row is nested deeper than 64 levels"):
            examples_of(source)


def test_parquet_and_both_arrow_formats(tmp_path):
    table = pa.Table.from_pylist(ROWS)
    parquet.write_table(table, tmp_path / "a.parquet")
    feather.write_feather(table, tmp_path / "file.arrow")
    with pa.ipc.new_stream(tmp_path / "stream.arrow", table.schema) as writer:
        writer.write_table(table)
    for name in ("a.parquet", "file.arrow", "stream.arrow"):
        assert rows_of(tmp_path / name) == ROWS
    parquet.write_table(pa.table({"text": ["a", "x" * (16 * MIB + 1)]}), tmp_path / "b.parquet")
    with pytest.raises(InputError, match="row 2: the row is larger"):
        rows_of(tmp_path / "b.parquet")


def test_a_workbook_gives_the_text_that_its_cells_show(tmp_path):
    book, path = pytest.importorskip("openpyxl").Workbook(), tmp_path / "a.xlsx"
    book.active.append(["Read me first"])
    sheet = book.create_sheet("May")
    cells = [["Export"], [], ["Prompt ", "completion"], ["NA", 42], [], [0.1 + 0.2, 0.5]]
    for line in [*cells, [datetime(2024, 2, 1)]]:
        sheet.append(line)
    sheet["B4"].number_format, sheet["B6"].number_format = "000", "0%"
    book.save(path)
    expected = [["NA", "042"], ["0.3", "50%"], ["2024-02-01", ""]]
    assert [[row["Prompt"], row["completion"]] for row in rows_of(path)] == expected

    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(InputError, match=r"'May', 'May Copy'\. Choose one with .*:sheet="):
        rows_of(path)
    assert len(rows_of(path, sheet="May Copy")) == 3


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_config_keeps_its_text_however_it_is_saved(saved, encoding):
    untidy = "# A title\n\n" + YAML.replace("batch_size:", "Batch-Size : ").replace(
        "\n", " \r\n\r\n"
    )
    for text in (YAML, untidy):
        config = build_config("sft", SftOptions, {"config": saved("a.yaml", text.encode(encoding))})
        model = config.model
        assert (model.model, model.revision, model.tokenizer) == ("café", "042", "no")
        assert (config.run.output, config.run.batch_size, config.optimizer.lr) == ("1.10", 10, 1e-4)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model: a\nbatch-size: 1\nbatch_size: 2", "line 3 .* batch_size is given twice"),
        ("model: a\ndata:\n\t- b", "line 3 .* a tab"),
        ("model: a\nlr: 0,1", "--lr takes a number"),
    ],
)
def test_an_ambiguous_config_is_refused(saved, text, cause):
    with pytest.raises(InputError, match=cause):
        build_config("sft", SftOptions, {"config": saved("a.yaml", text)})

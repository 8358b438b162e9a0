"""Files as people and their programs save them give the rows of the clean file."""

import csv
import gzip
import io
import json
import os
import random
import subprocess
import sys
import time
from datetime import datetime

import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from snugfit.config.load import build_config
from snugfit.config.methods import SftOptions
from snugfit.errors import InputError
from snugfit.readers.reading import FileSettings, read_rows
from snugfit.readers.rows import KNOWN_COLUMNS
from snugfit.readers.sources import find_source
from snugfit.resume.earlier_files import as_first_read

ROWS = [
    {"prompt": "Café, “très” cher?", "completion": "042"},
    {"prompt": 'Say "no";\nplease', "completion": "NA"},
    {"prompt": "1.50", "completion": " null"},
]
CSV = 'prompt,completion\n"Café, “très” cher?",042\n"Say ""no"";\nplease",NA\n1.50," null"\n'
YAML = "model: café\nrevision: 042\ntokenizer: no\noutput: 1.10\nbatch_size: 010\nlr: 1e-4\n"
SELF_EVIDENT = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
TO_BE_NAMED = ["utf-16-le", "utf-16-be", "cp1252", "mac-roman", "gb18030"]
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
    "joined-case.csv": CSV.replace("NA\n", "NA\nPrompt, Completion\n"),
    "totals.csv": CSV + 'Total,"1,043.5"\n',
    "units.csv": CSV.replace("completion\n", "completion\n-,[text]\n"),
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


def rows_of(path, warn=lambda _: None, **settings):
    return [row for _, row in read_rows(str(path), KNOWN_COLUMNS, FileSettings(**settings), warn)]


def rows_in(*entries):
    parts = [part for entry in entries for part in find_source(entry).parts]
    return [row for part in parts for _, row in part.rows(KNOWN_COLUMNS, lambda _: None)]


def tidy(rows):
    return [{key.strip().lower(): value for key, value in row.items()} for row in rows]


@pytest.mark.parametrize("name", TEXTS)
def test_every_spelling_encoding_and_line_end_gives_the_clean_rows(saved, name):
    for encoding in SELF_EVIDENT + TO_BE_NAMED:
        setting = f":encoding={encoding}" * (encoding in TO_BE_NAMED)
        for newline in ("\n", "\r\n", "\r"):
            content = TEXTS[name].replace("\n", newline).encode(encoding)
            assert tidy(rows_in(saved(name, content) + setting)) == ROWS, (encoding, newline)
    assert tidy(rows_in(saved(name + ".gz", gzip.compress(content)) + setting)) == ROWS


@pytest.mark.parametrize("name", ["header.csv", "keys.jsonl", "title.csv"])
def test_untidy_names_give_the_clean_tokens(saved, examples_of, shown, name):
    examples = examples_of(saved(name, TEXTS[name].encode("cp1252")) + ":encoding=cp1252")
    expected = [[row["prompt"], f"[{row['completion']}</s>]"] for row in ROWS]
    assert list(map(shown, examples)) == expected


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Łódź i Poznań", "cp1250"),
        ("Kůň a čaj", "iso-8859-2"),
        ("café", "cp1252"),
        ("Привет", "cp1251"),
        ("İstanbul", "cp1254"),
        ("表を見る", "cp932"),
        ("你好", "gbk"),
    ],
)
def test_another_encoding_is_refused_with_its_line_until_it_is_named(saved, text, encoding):
    frames = {
        "a.csv": "text\n" + "plain\n" * 9000 + "%s\n",
        "a.jsonl": '{"text": "plain"}\n' * 9001 + '{"text": "%s"}',
        "a.json": "[\n" + '{"text": "plain"},\n' * 9000 + '{"text": "%s"}]',
    }
    for name, frame in frames.items():
        path = saved(name, (frame % text).encode(encoding))
        with pytest.raises(InputError, match=rf"(line|row) 9002: .* not UTF-8.*{name}:encoding="):
            rows_in(path)
        assert rows_in(f"{path}:encoding={encoding}")[-1] == {"text": text}


@pytest.mark.parametrize(
    ("content", "setting", "cause"),
    [
        (CSV.encode("utf-16-le"), "", "line 1: .*a.csv:encoding=utf-16-le"),
        (CSV.encode("utf-16-le"), ":encoding=utf-16", ":encoding=utf-16-le"),
        (CSV.encode("utf-16")[:-1], "", "line 5: .* not UTF-16"),
        (b"text\na\x81", ":encoding=cp1252", "line 2: character 2 is not CP1252"),
        (CSV, ":encoding=ansi-ish", "there is no encoding 'ansi-ish'"),
        (CSV, ":encoding=hex", "there is no encoding 'hex'"),
    ],
    ids=["no mark", "no order", "cut short", "unassigned byte", "unknown", "not for text"],
)
def test_a_wrong_encoding_is_refused(saved, content, setting, cause):
    with pytest.raises(InputError, match=cause):
        rows_in(saved("a.csv", content) + setting)


def test_a_folders_encoding_is_for_its_text_files_without_a_mark(saved, tmp_path):
    saved("a.csv", "text\nžluť".encode("cp1250"))
    saved("b.csv", "text\nžluť".encode("utf-8-sig"))
    parquet.write_table(pa.table({"text": ["žluť"]}), tmp_path / "c.parquet")
    assert rows_in(f"{tmp_path}:encoding=cp1250") == [{"text": "žluť"}] * 3
    with pytest.raises(InputError, match="encoding= has no meaning"):
        rows_in(f"{tmp_path}/c.parquet:encoding=cp1250")


def test_another_encoding_does_not_get_the_cached_tokens(saved, examples_of, shown):
    path = saved("a.csv", b"prompt,completion\n\xe8,a\n")
    read = [shown(examples_of(f"{path}:encoding={name}")[0])[0] for name in ("cp1250", "cp1252")]
    assert read == ["č", "è"]


def test_a_run_that_began_on_a_guess_is_given_the_settings_that_repeat_it(saved, tmp_path):
    west, wide = saved("a.csv", CSV.encode("cp1252")), saved("b.csv", CSV.encode("utf-16-be"))
    plain, marked = saved("c.csv", CSV), saved("d.csv", CSV.encode("utf-16"))
    named = f"{west}:encoding=cp1250"
    assert as_first_read([plain, marked, named]) == (plain, marked, named)
    assert as_first_read([f"{west}:rows=2", wide]) == (
        f"{west}:rows=2:encoding=cp1252",
        f"{wide}:encoding=utf-16-be",
    )
    assert rows_in(*as_first_read([str(tmp_path)])) == ROWS * 4
    stray = saved("e.tsv", 'prompt\tcompletion\né\t"b\nc\td"\n'.encode("cp1252"))
    assert rows_in(*as_first_read([stray])) == [{"prompt": "é", "completion": "b\nc\td"}]


@pytest.mark.parametrize("delimiter", ["\t", ",", ";", "|", ", "])
def test_two_stray_quotes_never_swallow_rows(saved, delimiter):
    chance = random.Random(0)
    for _ in range(40):
        header = ["prompt", "completion", "note"][: chance.randint(2, 3)]
        table = [[f"{name} {number}" for name in header] for number in range(6)]
        first, last = sorted(chance.sample(range(6), 2))
        opens, closes = (chance.randrange(len(header)) for _ in "ab")
        table[first][opens] = '"' + table[first][opens]
        table[last][closes] += '"'
        path = saved("a.csv", "A title\n" + "\n".join(map(delimiter.join, [header, *table])))
        with pytest.raises(InputError, match=rf"lines? {first + 3}\b.*quote"):
            rows_in(path)
        assert [list(row.values()) for row in rows_in(f"{path}:quoting=false")] == table


def test_cells_that_were_quoted_on_purpose_keep_their_lines(saved):
    cells = ["Roses, red\nViolets, blue", "def f():\n\treturn 1", 'a\n"b",c\td', "one\n\ntwo"]
    for delimiter in ",\t":
        for cell in cells:
            table, remarks = io.StringIO(), []
            csv.writer(table, delimiter=delimiter).writerows([["prompt", "text"], ["Q", cell]])
            assert rows_of(saved("a.csv", table.getvalue()), remarks.append)[0]["text"] == cell
            assert remarks == []


@pytest.mark.parametrize(
    ("content", "rows", "remark"),
    [
        ('prompt,text\n"a, b",c\nd,"e\nf,g"\n', 2, "double quotes join lines 3 to 4"),
        ('prompt,text\na,"b\nc, d\ne, f"\ng, h\n', 2, "double quotes join lines 2 to 4"),
        ('prompt;text\n"a; b\nc; d\ne"; f\n', 1, "double quotes join lines 2 to 4"),
        ('text\n"a\nb\nc"\nd\n', 2, "double quotes join lines 2 to 4"),
        ('prompt\ttext\tnote\na\t"b\nc\td\ne\tf"\tg\n', 1, "double quotes join lines 2 to 4"),
        ('prompt,text\n"a, b",c\nd,"e\nf, g\nh,i"\n', 2, "double quotes join lines 3 to 5"),
        ("prompt,text\na,b\nprompt,text\nc,d\n", 2, "line 3 repeats the header"),
        ("text\na\ntext\nText\n", 2, "line 3 repeats the header"),
        (
            "question,answer\na,1\nb,2\nTotal,7\nc,3\nTotal,13\n",
            4,
            "line 6 holds the table's totals",
        ),
        ("question,answer\n-,(kg)\na,1\n-,-\n", 2, "line 2 holds only units"),
        ("Made by,me\n\nquestion,answer\na,b\n", 1, "line 3 is taken for the header"),
    ],
)
def test_a_line_that_is_no_row_of_its_own_is_named(saved, content, rows, remark):
    remarks = []
    assert len(rows_of(saved("a.csv", content), remarks.append)) == rows
    assert [said[: len(remark)] for said in remarks] == [remark]


@pytest.mark.parametrize(
    ("name", "frame"), [("a.csv", "text\n%s\n%s\n%s"), ("a.jsonl", '{"text": "%s"}\n' * 3)]
)
def test_no_break_spaces_are_kept_and_named_once_if_they_stand_between_words(saved, name, frame):
    texts, remarks = ("Quoi\xa0? 10\xa0km", "café\xa0noir", "a\xa0b"), []
    assert rows_of(saved(name, frame % texts), remarks.append) == [{"text": t} for t in texts]
    assert [said.partition(" is ")[0] for said in remarks] == ["row 2"]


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


def test_a_row_that_spells_column_names_is_not_taken_for_the_header(saved):
    remarks = []
    assert rows_of(saved("title.csv", "May's export\n" + CSV), remarks.append) == ROWS
    rows = rows_of(saved("a.csv", "text,kind\na,b\nquestion,answer\nc,d\n"), remarks.append)
    assert ([row["text"] for row in rows], remarks) == (["a", "question", "c"], [])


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
        ("a.csv", "```csv\ntext\na\n```\n", "Markdown code fence"),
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


def test_a_formula_without_a_value_is_not_an_empty_cell(tmp_path):
    book, path = pytest.importorskip("openpyxl").Workbook(), tmp_path / "a.xlsx"
    for line in (["question", "answer"], ["None?", None], ["Sum?", "=1+2"]):
        book.active.append(line)
    book.active["B2"].number_format = "0%"
    book.save(path)
    with pytest.raises(InputError, match="cell B3: its formula has never been calculated"):
        rows_of(path)


@pytest.mark.parametrize("encoding", SELF_EVIDENT)
def test_a_config_keeps_its_text_however_it_is_saved(saved, encoding):
    untidy = "# A title\n\n" + YAML.replace("batch_size:", "Batch-Size : ").replace(
        "\n", " \r\n\r\n"
    )
    for text in (YAML, untidy):
        config = build_config("sft", SftOptions, {"config": saved("a.yaml", text.encode(encoding))})
        model = config.model
        assert (model.model, model.revision, model.tokenizer) == ("café", "042", "no")
        assert (config.run.output, config.run.batch_size, config.optimizer.lr) == ("1.10", 10, 1e-4)


def test_a_file_is_found_and_read_under_an_ascii_locale(saved):
    program = (
        "from snugfit.readers.reading import read_rows\n"
        f"print(ascii([row for _, row in read_rows({saved('café.csv', CSV)!a})]))"
    )
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    shown = subprocess.check_output([sys.executable, "-c", program], env=os.environ | locale)
    assert shown.decode().strip() == ascii(ROWS)


def test_a_choice_is_read_in_any_letter_case(saved):
    text = "model: a\nlr_schedule: COSINE\noptimizer: AdamW8bit\nquantize: NF4\nlora_rank: 4"
    config = build_config("sft", SftOptions, {"config": saved("a.yaml", text)})
    chosen = config.optimizer.lr_schedule, config.optimizer.optimizer, config.model.quantize
    assert chosen == ("cosine", "adamw8bit", "nf4")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model: a\nbatch-size: 1\nbatch_size: 2", "line 3 .* batch_size is given twice"),
        ("model: a\ndata:\n\t- b", "line 3 .* a tab"),
        ("model: a\noutput: café".encode("cp1252"), "line 2: this is not UTF-8"),
        ("model: a".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("model: a\nlr:\xa01\nseed: 1", "no-break space"),
        ("```yaml\nmodel: a\n```", "Markdown code fence"),
        ("model: " + "[" * 200_000, "line 1: it is nested past 100 levels"),
        ("model: *a", "line 1 .* undefined alias"),
        ("model: a\nlr: 0,1", "--lr takes a number"),
    ],
    ids=lambda value: value[:30],
)
def test_an_ambiguous_config_is_refused(saved, text, cause):
    with pytest.raises(InputError, match=cause):
        build_config("sft", SftOptions, {"config": saved("a.yaml", text)})


def nested(level, first, levels=30):
    lines = (f"k{n + 1}: &a{n + 1} " + level.replace("*", f"*a{n}") for n in range(levels))
    return "\n".join([f"k0: &a0 {first}", *lines]) + "\n"


ENDLESS = {
    "lists": nested("[*, *, *]", "[]"),
    "mappings": nested("{x: *, y: *}", "z"),
    "merges": nested("{<<: [*, *, *]}", "{x: 1}"),
    "keys": nested("{? [*, *] : 1}", "z"),
    "long text": nested("[*, *]", "x" * 50_000, levels=5),
    "itself": "data: &a [*a]\n",
}


@pytest.mark.parametrize("name", ENDLESS)
def test_aliases_past_the_limit_are_refused(saved, name):
    with pytest.raises(InputError, match=r"a\.yaml, line \d+: .* more than 1,000,000 characters"):
        build_config("sft", SftOptions, {"config": saved("a.yaml", ENDLESS[name])})


def test_a_data_sets_card_is_held_to_the_limit_on_aliases(saved, tmp_path):
    pytest.importorskip("datasets")
    saved("README.md", f"---\nconfigs: []\n{ENDLESS['lists']}---\n")
    with pytest.raises(InputError, match="more than 1,000,000 characters"):
        find_source(str(tmp_path))


def test_ordinary_aliases_and_merges_are_followed(saved):
    text = "<<: {lr: 0.5}\nmodel: &m a\ntokenizer: *m\ndata: &d [b, c]\neval_data: *d"
    config = build_config("sft", SftOptions, {"config": saved("a.yaml", text)})
    assert (config.model.tokenizer, config.data.eval_data) == ("a", ("b", "c"))
    assert config.optimizer.lr == 0.5

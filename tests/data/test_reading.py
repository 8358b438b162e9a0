import pytest

from snugfit.errors import InputError
from snugfit.readers.reading import read_rows

LINES = '{"text": "café\u2028"}\n{"text": "042"}\n'
ROWS = [{"text": "café\u2028"}, {"text": "042"}]


def read(tmp_path, content):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(content)
    return list(read_rows(str(path)))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_encodings_and_line_ends_give_the_same_rows(tmp_path, encoding, newline):
    content = LINES.replace("\n", newline).encode(encoding)
    assert read(tmp_path, content) == list(enumerate(ROWS, start=1))


def test_rows_are_numbered_by_line_in_files_joined_end_to_end(tmp_path):
    content = LINES.encode("utf-8-sig") + b"  \n" + LINES.encode("utf-8-sig").rstrip()
    assert read(tmp_path, content) == list(zip([1, 2, 4, 5], ROWS * 2, strict=True))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "broken JSON at character 10"),
        (b'[{"text": "a"}]', "neither an object .* nor a list of messages"),
        ('{"text": "café"}'.encode("cp1252"), "character 14 is not UTF-8"),
        (b"[" * 100_000, "nested deeper than 64 levels"),
    ],
    ids=["cut short", "array", "two encodings", "deeply nested"],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(InputError, match=rf"rows\.jsonl, row 3: .*{cause}"):
        read(tmp_path, LINES.encode() + line)


def test_utf16_that_is_cut_short_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"rows\.jsonl"):
        read(tmp_path, LINES.encode("utf-16")[:-3])


@pytest.mark.parametrize("name", ["absent.jsonl", ""], ids=["missing", "folder"])
def test_an_unreadable_path_is_named(tmp_path, name):
    with pytest.raises(InputError, match=f"Cannot read .*{tmp_path.name}"):
        list(read_rows(str(tmp_path / name)))

"""The manual's commands and Python run as they are written, each page from its top down."""

import logging
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from snugfit.cli import main as cli
from snugfit.terminal.console import results

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- needs .* -->\n)?```(sh|console|python)\n((?s:.*?))^```$", re.MULTILINE)


class ParsedError(Exception):
    pass


def parse_only(words, monkeypatch):
    def stop(*arguments, build=cli.build_config):
        raise ParsedError(build(*arguments))

    with monkeypatch.context() as patch:
        patch.setattr(cli, "build_config", stop)
        with pytest.raises(ParsedError):
            cli.main(words)


def run_commands(script, cannot_run, capsys, monkeypatch):
    for line in script.replace("\\\n", " ").splitlines():
        program, *words = shlex.split(line, comments=True) or [""]
        if program != "snugfit":
            continue
        if cannot_run:
            parse_only(words, monkeypatch)
            continue
        target = Path(words[-1]) if ">" in words else None
        capsys.readouterr()
        status = cli.main(words[:-2] if target else words)
        printed, errors = capsys.readouterr()
        assert status == 0, f"{line}\n{errors}"
        if target:
            target.write_text(printed)


@pytest.mark.manual
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_a_page_runs(page, tmp_path, capsys, caplog, monkeypatch):
    caplog.set_level(logging.WARNING, "snugfit")  # progress depends on what is cached
    for folder in ("examples", "benchmarks"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(results, "_width", 100)
    names = {}
    for cannot_run, language, text in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(text, names)
        elif language == "sh":
            run_commands(text, cannot_run, capsys, monkeypatch)
        else:
            command, _, shown = text.removeprefix("$ ").partition("\n")
            status = cli.main(shlex.split(command)[1:])
            printed, errors = capsys.readouterr()
            assert (errors if status else printed).split() == shown.split()
    shutil.rmtree(tmp_path / "runs", ignore_errors=True)  # pytest would keep these gigabytes


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if heading else []
            anchors = {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}
            if not target.exists() or (heading and heading not in anchors):
                broken.append(f"{page.name}: {file}#{heading}")
    assert broken == []


def test_the_generated_files_follow_the_options():
    for path, generate in runpy.run_path(ROOT / "scripts/generate_options.py")["FILES"].items():
        assert path.read_text(encoding="utf-8") == generate(), "run `make options`"


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    litter = shutil.ignore_patterns("__pycache__", "*.egg-info")
    source = shutil.copytree(ROOT / "src", tmp_path / "src", ignore=litter)
    files = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == files

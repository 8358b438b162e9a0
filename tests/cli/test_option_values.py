"""What people write for an option, and the value or the message that it gives."""

import subprocess
import sys
from pathlib import Path

import pytest

from snugfit.config.load import build_config, flatten
from snugfit.config.methods import GrpoOptions
from snugfit.errors import InputError


def read(name, given):
    return flatten(build_config("grpo", GrpoOptions, {"model": "m", name: given}))[name]


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("steps", "1e3", 1000),
        ("steps", 20.0, 20),
        ("steps", None, None),
        ("lr", ".5", 0.5),
        ("lr", 1, 1.0),
        ("random_weights", "Yes", True),
        ("revision", 42, "42"),
        ("output", Path("a/b"), "a/b"),
        ("output", "caf\udce9", "caf\udce9"),
        ("track", "WandB", ["wandb"]),
        ("stop_token", None, []),
        ("reward", [len, "math"], ["<len>", "math"]),
        ("data", [{"prompt": "a"}], ["<1 rows in memory>"]),
    ],
    ids=ascii,
)
def test_a_value_takes_its_options_type(name, given, expected):
    assert repr(read(name, given)) == repr(expected)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("steps", "1.5", "--steps takes a whole number, not '1.5'."),
        ("steps", True, "--steps takes a whole number, not True."),
        ("steps", "0", "--steps must be at least 1, not 0."),
        ("lr", "nan", "--lr takes a number, not 'nan'."),
        ("temperature", 0, "--temperature must be above 0, not 0."),
        ("top_p", 1.5, "--top-p must be at most 1, not 1.5."),
        ("eval_fraction", "1", "--eval-fraction must be below 1, not 1."),
        ("quantize", "int4", "--quantize takes one of int8, nf4, not 'int4'."),
        ("revision", 1.1, "--revision takes text, not 1.1."),
        ("data", {"rows": 5}, "--data takes a name, a list of rows or a datasets.Dataset, not"),
    ],
)
def test_a_wrong_value_is_named_with_its_flag(name, given, message):
    with pytest.raises(InputError) as refusal:
        read(name, given)
    assert str(refusal.value).startswith(message)


def test_help_imports_no_slow_library():
    command = [sys.executable, "-X", "importtime", "-m", "snugfit", "train", "grpo", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "snugfit.config" in imported and not imported & {"pydantic", "torch", "transformers"}

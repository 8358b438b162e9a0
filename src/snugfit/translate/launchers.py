"""Taking a command apart: what launches it, on how many processes, and what is launched."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path, PurePath

from snugfit.errors import InputError
from snugfit.options import read_config_file
from snugfit.translate.flags import Flags
from snugfit.values import user_path

_ASSIGNMENT = re.compile(r"([A-Z_][A-Z0-9_]*)=(.*)", re.DOTALL)
_SHELL_OPERATOR = re.compile(r"\|.*|&.*|;|\d?>.*")
# shlex would start a comment inside a word too, as in `run#2`.
_QUOTED_OR_COMMENT = re.compile(r"""('[^']*'|"(?:\\.|[^"\\])*"|\\.)|(?<!\S)#.*""")
_NOT_PROGRAMS = ("mason.py",)  # a cluster's launcher, which is a script itself
_SPREADING = ("accelerate", "deepspeed", "torchrun", "torch.distributed.run", "trl")
_TRL_PRESETS = dict.fromkeys(("fsdp1", "fsdp2", "multi_gpu", "zero1", "zero2", "zero3"), 8)


@dataclass(frozen=True)
class Command:
    program: str
    """A script's path, or `trl sft` and the like."""
    arguments: list[str]
    launcher: Flags
    environment: dict[str, str]
    spreads: bool
    """Whether it starts a process for each GPU unless it is told a number."""
    unread: list[str]
    """The words from a shell operator on."""


def split_command(words: Sequence[str]) -> Command:
    if len(words) == 1:
        try:
            words = shlex.split(_QUOTED_OR_COMMENT.sub(r"\1", words[0]).replace("\\\n", " "))
        except ValueError as error:
            raise InputError(f"The old command cannot be split into words: {error}.") from error
    words = [word for word in words if word.strip() != "\\" and (word.strip() or not word)]
    for place, word in enumerate(words):
        name, rest = PurePath(word).name, words[place + 1 :]
        if name == "trl" and rest and rest[0].isalpha():
            program, rest = f"trl {rest[0]}", rest[1:]
        elif name.endswith(".py") and name not in _NOT_PROGRAMS and not word.startswith("-"):
            program = word
        elif word.startswith(("trl.scripts.", "open_instruct.")):
            program = word.replace(".", "/") + ".py"
        else:
            continue
        before = words[:place]
        assigned = filter(None, map(_ASSIGNMENT.fullmatch, before))
        spreads = any(PurePath(word).name in _SPREADING for word in (*before, word))
        own = list(takewhile(lambda word: not _SHELL_OPERATOR.fullmatch(word), rest))
        environment = {match[1]: match[2] for match in assigned}
        return Command(program, own, _launcher(before), environment, spreads, rest[len(own) :])
    raise InputError("The old command names no script and no trl command.")


def count_ranks(command: Command, flags: Flags) -> tuple[int | None, str]:
    """How many processes trained, and how that is known. `trl` takes launcher flags as its own."""
    given = Flags(command.launcher.values | flags.values)
    if "num_processes" in given:
        return given.count("num_processes", 1), "--num_processes"
    machines = given.first_given("nnodes", "num_nodes")
    if "hostfile" in given and machines not in given and "include" not in given:
        return None, ""
    for name in ("nproc_per_node", "num_gpus"):
        if given.get(name, "").isdecimal():
            source = f"--{name}" + (f" x --{machines}" if machines in given else "")
            return given.count(name, 1) * given.count(machines, 1), source
    hosts = command.launcher.get("include", "").split("@")
    if all(":" in host for host in hosts):
        return sum(host.count(",") + 1 for host in hosts), "--include"
    for name in ("config_file", "accelerate_config"):
        if (file := given.get(name)) and (count := _processes_in(file)):
            return count, f"--{name}"
    if not command.spreads:
        return 1, "a command with no launcher"
    if visible := command.environment.get("CUDA_VISIBLE_DEVICES"):
        return (visible.count(",") + 1) * given.count(machines, 1), "CUDA_VISIBLE_DEVICES"
    return None, ""


def _launcher(words: Sequence[str]) -> Flags:
    """Which launcher flags take a value is not known here, and none that matters takes two."""
    values = {}
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        if word.startswith("--") and word != "--":
            name, equals, value = word[2:].partition("=")
            is_bare = not equals and following.startswith("-")
            values[name.replace("-", "_")] = [] if is_bare else [value if equals else following]
    return Flags(values)


def _processes_in(name: str) -> int | None:
    if not user_path(name).is_file():
        return 1 if name == "single_gpu" else _TRL_PRESETS.get(name)
    count = read_config_file(Path(name)).get("num_processes")
    return count if isinstance(count, int) else None

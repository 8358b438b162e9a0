"""Taking a command apart: what launches it, on how many processes, and what is launched."""

import os
import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path, PurePath, PureWindowsPath

from snugfit.config.values import user_path
from snugfit.config.yaml_files import read_config_file
from snugfit.errors import InputError
from snugfit.translate.flags import Flags
from snugfit.translate.pasted import joined
from snugfit.translate.shell import SCRIPT_SUFFIXES, Invocation, Shell

_ASSIGNMENT = re.compile(r"([A-Z_][A-Z0-9_]*)=(.*)", re.DOTALL)
_MODULE = re.compile(r"[A-Za-z_]\w*(\.\w+)*")
_NOT_PROGRAMS = ("mason.py",)  # a cluster's launcher, which is a script itself
_SPREADING = (
    *("accelerate", "deepspeed", "torchrun", "trl", "srun", "mpirun", "mpiexec"),
    *("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch"),
    *("deepspeed.launcher.launch", "deepspeed.launcher.runner"),
)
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
    invocation: Invocation
    unset: Set[str]
    """The variables that have no value, as they are written."""
    doubts: list[str]
    """What its text leaves open, as sentences."""

    def path(self, name: str) -> Path:
        """A file that the command names, from where it ran if it is there."""
        moved = user_path(self.invocation.folder) / user_path(name)
        return moved if moved.is_file() else user_path(name)


def find_commands(words: Sequence[str]) -> list[Command]:
    """Those that run a Python script or `trl`. One word is the text of a command or a script."""
    # A shell that split the words has also put in the variables that it knew.
    shell = Shell(os.environ if len(words) == 1 else {})
    try:
        invocations = list(shell.read(words[0] if len(words) == 1 else joined(words)))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if commands := list(_commands(invocations, shell.unset)):
        return commands
    for word in (word for each in invocations for word in each.words):
        if word.endswith(SCRIPT_SUFFIXES):
            raise InputError(f"There is no file {word}. Give the command that it holds.")
    raise InputError("The old command names no script and no trl command.")


def _commands(invocations: Sequence[Invocation], unset: Set[str]) -> Iterator[Command]:
    previous: list[str] = []
    for index, invocation in enumerate(invocations):
        words = invocation.words
        if words and words[0].endswith(".py") and _spreads(previous):
            words = previous + words  # the launcher's line has lost its backslash
        if (found := _program(words)) is None:
            previous = words
            continue
        previous, (program, start, end) = [], found
        before, after = words[:start], words[end:]
        if program.endswith(".py"):
            program = str(invocation.folder / program)
        assigned = {found[1]: found[2] for found in map(_ASSIGNMENT.fullmatch, before) if found}
        unread = _where_flags_could_stand(after, unset)
        later = takewhile(lambda each: not _program(each.words), invocations[index + 1 :])
        doubts = [
            f"The value of {name} is not known, so any flags in it are missing."
            for name in unread.values()
        ]
        # Flags that follow it but are no part of it, as after a stray `|` or `...`.
        flags = (re.match(r"--[A-Za-z][\w-]*", word) for each in later for word in each.words)
        if stranded := ", ".join(flag[0] for flag in flags if flag):
            doubts.append(f"These follow the command's end, and are not read: {stranded}.")
        yield Command(
            program,
            [word for place, word in enumerate(after) if place not in unread],
            _launcher(before),
            invocation.environment | assigned,
            _spreads(words[: start + 1]) or bool(_where_flags_could_stand(before, unset)),
            invocation,
            unset,
            doubts + sorted(invocation.assumptions),
        )


def _program(words: Sequence[str]) -> tuple[str, int, int] | None:
    """Its name, and where its words start and end."""
    for place, word in enumerate(words):
        name, following = PureWindowsPath(word).name, "".join(words[place + 1 : place + 2])
        is_package = place and words[place - 1] in ("--with", "--from")  # as uv names one
        if name == "trl" and following.isalpha() and not is_package:
            return f"trl {following}", place, place + 2
        if name.endswith(".py") and name not in _NOT_PROGRAMS and not word.startswith("-"):
            return word.replace("\\", "/"), place, place + 1
        is_module = place and words[place - 1] in ("-m", "--module") and _MODULE.fullmatch(word)
        if (is_module and word not in _SPREADING) or word.startswith("trl.scripts."):
            return word.replace(".", "/") + ".py", place, place + 1
    return None


def _spreads(words: Sequence[str]) -> bool:
    return any(PurePath(word).name in _SPREADING for word in words)


def _where_flags_could_stand(words: Sequence[str], unset: Set[str]) -> dict[int, str]:
    """Variables such as `$EXTRA_ARGS`, which are no flag's first value, by their places."""
    return {
        place: word
        for place, word in enumerate(words)
        if word in unset and not (place and re.fullmatch(r"-[\w-]+", words[place - 1]))
    }


def count_ranks(command: Command, flags: Flags) -> tuple[int | None, str]:
    """How many processes trained, and how that is known. `trl` takes launcher flags as its own."""
    given = Flags(command.launcher.values | flags.values)
    machines = given.first_given("nnodes", "num_nodes")
    counts = ["num_processes"] if "num_processes" in given else [machines, "num_gpus", "include"]
    deciding = [word for name in (*counts, "nproc_per_node") for word in given.words(name)]
    visible = command.environment.get("CUDA_VISIBLE_DEVICES", "")
    if any(name in word for word in deciding for name in command.unset):
        return None, ""
    if "num_processes" in given:
        return given.count("num_processes", 1), "--num_processes"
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
        if (file := given.get(name)) and (count := _processes_in(file, command.path(file))):
            return count, f"--{name}"
    if not command.spreads and "local_rank" not in given:  # which a launcher would have added
        return 1, "a command with no launcher"
    if command.spreads and re.fullmatch(r"[\w, -]+", visible):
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


def _processes_in(name: str, path: Path) -> int | None:
    if not path.is_file():
        return 1 if name == "single_gpu" else _TRL_PRESETS.get(name)
    count = read_config_file(path).get("num_processes")
    return count if isinstance(count, int) else None

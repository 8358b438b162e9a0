"""A config in the making. A flag that nothing here accounts for is reported as not carried."""

import math
import textwrap
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from snugfit.config.load import built_in_options
from snugfit.errors import InputError
from snugfit.translate.flags import Flags

_WIDTH = 100
_SCHEDULES = {name: name for name in ("linear", "cosine", "constant")}
_SCHEDULES["constant_with_warmup"] = "constant"


class Draft:
    def __init__(self, tool: str, method: str, flags: Flags, ranks: int) -> None:
        self.tool, self.method, self.flags, self.ranks = tool, method, flags, ranks
        self.options: dict[str, Any] = {}
        self._origins: dict[str, str] = {}
        self.doubts: list[str] = []  # what the command's text leaves open
        self._differences: list[str] = []
        self._lost: list[str] = []
        self.not_needed: list[str] = []
        self._bookkeeping: list[str] = []
        self._accounted: set[str] = set()

    def put(self, option: str, value: Any, *origins: str, working: str = "") -> None:
        """`origins` are the flags that decide the value, whether or not they were given."""
        given = self._account(origins)
        if value is None:
            self.not_needed += given
            return
        self.options[option] = value
        origin = "; ".join(filter(None, (working, ", ".join(given))))
        self._origins[option] = origin or f"{self.tool}'s default"

    def explain(self, option: str, remark: str) -> None:
        self._origins[option] += f"; {remark}"

    def carry(self, option: str, flag: str, default: Any = None, kind: type | None = None) -> None:
        self.put(option, self.flags.get(flag, default, kind), flag)

    def rename(self, ours: str, theirs: str, *origins: str, working: str = "") -> None:
        """Adds to `columns`."""
        columns, origin = self.options.get("columns", []), self._origins.get("columns")
        if f"{ours}={theirs}" not in columns:
            self.put("columns", [*columns, f"{ours}={theirs}"], *origins, working=working)
            if origin:
                self.explain("columns", origin)

    def require(self, option: str, flag: str) -> None:
        if self.flags.get(flag) is None:
            raise InputError(f"The old command has no {self.flags.spelt(flag)}.")
        self.carry(option, flag)

    def revision(self, option: str, flag: str, model_option: str) -> None:
        """transformers ignores a folder's revision, whereas we refuse it."""
        is_folder = Path(self.options[model_option]).is_dir()
        self.put(option, None if is_folder else self.flags.get(flag), flag)

    def choose(self, option: str, flag: str, default: str, ours: dict[str, Any]) -> None:
        """For a flag with a fixed set of values, only some of which may have a counterpart."""
        value = self.flags.get(flag, default)
        if value in ours:
            self.put(option, ours[value], flag)
        else:
            self.stand_in(option, ours[default], flag, value)

    def stand_in(self, option: str, value: Any, flag: str, missing: str) -> None:
        self.put(option, value, working=f"stands in for {missing}")
        self.lose(flag, f"there is no {missing}; {value} stands in")

    def differs(self, difference: str, *flags: str) -> None:
        """Something that the old run did and this one does not."""
        given = ", ".join(self._account(flags))
        self._differences.append(f"{difference} ({given})" if given else difference)

    def lose(self, flag: str, reason: str) -> None:
        self._lost += [f"{spelt}: {reason}." for spelt in self._account([flag])]

    def unneeded(self, *patterns: str) -> None:
        """Flags for memory, speed and placement, which the planner decides, or with no effect."""
        self.not_needed += self._account(self.left(*patterns))

    def bookkeeping(self, *patterns: str) -> None:
        self._bookkeeping += self._account(self.left(*patterns))

    def offline_batch(self, per_device: int) -> None:
        origins = "per_device_train_batch_size", "gradient_accumulation_steps"
        each, accumulated = map(self.flags.count, origins, (per_device, 1))
        working = f"{each} x {accumulated} x {self.ranks}"
        self.put("batch_size", each * accumulated * self.ranks, *origins, working=working)

    def schedule(self, default: str, warmup_flag: str, warmup: float, updates: int = 1) -> None:
        """`warmup` counts updates, of which a step has `updates`. Below 1, it is a share."""
        name = self.flags.get("lr_scheduler_type", default)
        nearest = "cosine" if "cosine" in name else "linear" if name == "polynomial" else default
        self.choose("lr_schedule", "lr_scheduler_type", nearest, _SCHEDULES)
        if name == "constant":
            warmup = 0  # transformers' constant schedule ignores it
        if 0 < warmup < 1:
            self.put("warmup_fraction", warmup, warmup_flag)
            return
        working = f"{warmup:g} updates, at {updates} a step" if warmup and updates > 1 else ""
        self.put("warmup_steps", math.ceil(warmup / updates), warmup_flag, working=working)

    def split_length(self, flag: str, total: int, overlong: str) -> None:
        """For a tool that has one limit on prompt and response together.

        Dividing it cuts rows that were whole, so a default that nobody chose is left out.
        """
        if flag not in self.flags:
            fate = "dropped rows over" if overlong == "drop" else "cut rows to"
            old = f"{self.tool} {fate} {total} tokens by default."
            self.differs(f"Limits come from the data. {old}")
            return
        self.put("max_prompt_tokens", total // 2, flag, working=f"half of {total}")
        self.put("max_response_tokens", total - total // 2, flag, working=f"half of {total}")
        self.put("overlong", overlong)
        self.differs(
            f"The limit of {total} tokens is divided evenly between prompt and response; a whole "
            "text or conversation has all of it. `snugfit data` shows the lengths. Move the "
            "division if either side needs more, or remove both limits to keep every row whole."
        )

    def as_yaml(self) -> str:
        lines = [f"# Translated from {self.tool}.", f"method: {self.method}"]
        for option, value in self.options.items():
            first, *rest = yaml.safe_dump({option: value}, width=math.inf).rstrip("\n").split("\n")
            if rest and not isinstance(value, list):
                lines += [*_comment(self._origins[option]), first, *rest]
            else:
                lines += [f"{first}  # {_one_line(self._origins[option])}", *rest]
        for name in self.left("*"):
            hint = f"it is not known here. If it means what snugfit's {name} does, add that"
            self.lose(name, hint if name in built_in_options() else "no counterpart is known")
        sections = {
            "Check first:": self.doubts,
            "NOT carried over:": self._lost,
            "What differs:": self._differences,
            "No longer needed (memory, speed, launching, or no effect):": _listed(self.not_needed),
            "Left out, with no effect on learning:": _listed(self._bookkeeping),
        }
        for title, entries in sections.items():
            if entries:
                lines += ["", f"# {title}", *(line for e in entries for line in _comment(e, "- "))]
        return "\n".join(lines) + "\n"

    def left(self, *patterns: str) -> list[str]:
        """The flags that nothing has accounted for yet."""
        names = (name for name in self.flags.values if name not in self._accounted)
        return [name for name in names if any(fnmatchcase(name, one) for one in patterns)]

    def _account(self, names: Iterable[str]) -> list[str]:
        given = [name for name in names if name in self.flags]
        self._accounted.update(given)
        return [self.flags.spelt(name) for name in given]


def _listed(names: list[str]) -> list[str]:
    return [", ".join(dict.fromkeys(names))] if names else []


def _one_line(text: str) -> str:
    """In ASCII, so that the config survives any terminal and redirection."""
    return "".join(c if " " <= c <= "~" else "?" for c in text)


def _comment(text: str, bullet: str = "") -> list[str]:
    width = _WIDTH - len(f"# {bullet}")
    lines = textwrap.wrap(_one_line(text), width, break_long_words=False, break_on_hyphens=False)
    return [f"# {' ' * len(bullet) if at else bullet}{line}" for at, line in enumerate(lines)]

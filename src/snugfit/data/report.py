"""The account of one file's rows. It is stored with the tokens, so a cache hit repeats it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

MOST_ROWS_NAMED = 200

_Tally = dict[str, dict[str, Any]]
"""By reason: the `count` of rows, and the numbers of the `first`."""


@dataclass
class Report:
    read: int = 0
    kept: int = 0
    other_stages: int = 0
    """Rows that `--stage-shares` gives to another stage."""
    conversations: int = 0
    layouts: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    """As the file spells them."""
    used: list[str] = field(default_factory=list)
    """Our names for those that were read."""
    passed_on: list[str] = field(default_factory=list)
    """Those that reward functions are given."""
    rows: dict[str, _Tally] = field(default_factory=dict)
    """By outcome: dropped, cut, or kept for the user to check."""
    remarks: list[str] = field(default_factory=list)

    def count(self, outcome: str, reason: str, row: int) -> None:
        tally = self._tally(outcome, reason)
        tally["count"] += 1
        if len(tally["first"]) < MOST_ROWS_NAMED:
            tally["first"].append(row)

    def merge(self, later: "Report") -> None:
        """Adds the account of the rows that follow."""
        for name, value in vars(later).items():
            if isinstance(value, int):
                setattr(self, name, getattr(self, name) + value)
            elif isinstance(value, list):
                extend_unique(getattr(self, name), value)
        for outcome, reasons in later.rows.items():
            for reason, more in reasons.items():
                tally = self._tally(outcome, reason)
                tally["count"] += more["count"]
                tally["first"] = (tally["first"] + more["first"])[:MOST_ROWS_NAMED]

    def _tally(self, outcome: str, reason: str) -> dict[str, Any]:
        return self.rows.setdefault(outcome, {}).setdefault(reason, {"count": 0, "first": []})

    def account(self, name: str) -> str:
        """What became of the rows, without their numbers."""
        outcomes = [
            f" {outcome.capitalize()} {tally['count']}: {reason.partition('; raise')[0]}."
            for outcome in ("dropped", "cut")
            for reason, tally in self.rows.get(outcome, {}).items()
        ]
        return f"{name}: kept {self.kept} of {self.read} rows." + "".join(outcomes)

    def summary(self, name: str) -> str:
        layouts = " and as ".join(self.layouts) or "empty"
        others = f"; {self.other_stages} are for other stages" if self.other_stages else ""
        return f"{name}: read as {layouts}; kept {self.kept} of {self.read} rows{others}."

    def warnings(self, name: str, rows_named: int = 10) -> Iterator[str]:
        yield from (f"{name}: {remark}." for remark in self.remarks)
        for outcome, reasons in self.rows.items():
            for reason, tally in reasons.items():
                count, first = tally["count"], tally["first"][:rows_named]
                named = ", ".join(map(str, first)) + (", …" if count > len(first) else "")
                noun = "row" if count == 1 else "rows"
                yield f"{name}: {outcome} {count} of {self.read} rows ({noun} {named}): {reason}."


def extend_unique(names: list[str], more: list[str]) -> None:
    names += [name for name in dict.fromkeys(more) if name not in names]

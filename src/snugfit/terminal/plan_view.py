"""A plan as a table with bars."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from snugfit.planner.plan import Parts, Plan
from snugfit.planner.units import GIB, format_seconds, format_size

if TYPE_CHECKING:
    from snugfit.training.dry_run import DryRun

_BAR_WIDTH = 16
_PARTS_NAMED = 3


def plan_view(plan: Plan) -> Group:
    hardware = plan.hardware
    verdict = ("fits", "bold green") if plan.fits else ("does not fit", "bold red")
    used, offered, where = plan.peak_bytes, hardware.capacity, "on each rank"
    if not plan.fits and used <= offered:
        used, offered, where = plan.host_bytes, hardware.host_capacity, "of host memory"
    sizes = f", {format_size(used)} of {format_size(offered)} {where}"
    heading = Text.assemble(f"Plan for {hardware}: ", verdict, sizes)
    # A refusal shows the leanest choices, whose pace says nothing about a plan that would fit.
    seconds = plan.phase_seconds if plan.fits else {}
    table = _table("phase", "memory", "", "seconds" if plan.fits else "", "largest parts, GiB")
    for phase, parts in plan.phases.items():
        table.add_row(*_memory_cells(phase, parts, hardware.capacity, seconds.get(phase)))
    if hardware.is_gpu:
        table.add_row(*_memory_cells("host", plan.host_parts, hardware.host_capacity, None))
    choices = " ".join(f"{k}={_spelt(v)}" for k, v in plan.as_json()["choices"].items() if v)
    if not plan.fits:
        return Group(heading, table, Text(f"Leanest choices: {choices}"))
    if "update" not in plan.phases:  # an evaluation alone
        return Group(heading, table, Text(f"Choices: {choices}"))
    totals = (
        f"About {format_seconds(plan.step_seconds)} a step at the {plan.seconds_at} lengths, "
        f"and {format_size(plan.disk_bytes)} of disk."
    )
    return Group(heading, table, Text(f"Choices: {choices}"), Text(totals), *map(Text, plan.notes))


def rehearsal_view(rehearsal: "DryRun") -> Table:
    plan = rehearsal.plan
    planned = {**plan.phases, "host": plan.host_parts}
    table = _table("phase", "planned", "measured")
    for phase, measured in {**rehearsal.phases, "host": rehearsal.host_bytes}.items():
        size = format_size(sum(planned[phase].values()))
        found = "overflowed" if phase == rehearsal.overflowed else format_size(measured)
        table.add_row(phase, size, found)
    return table


def _table(*columns: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for name in columns:
        justify: Any = "right" if name in ("memory", "seconds", "planned", "measured") else "left"
        table.add_column(name, justify=justify, no_wrap=not name.startswith("largest"))
    return table


def _memory_cells(
    name: str, parts: Parts, capacity: int, seconds: float | None
) -> list[RenderableType]:
    total = sum(parts.values())
    filled = min(_BAR_WIDTH, round(_BAR_WIDTH * total / capacity))
    bar = Text.assemble(
        ("█" * filled, "red" if total > capacity else "cyan"), ("·" * (_BAR_WIDTH - filled), "dim")
    )
    time = "" if seconds is None else f"{seconds:.2f}"
    return [name, format_size(total), bar, time, _LargestParts(parts)]


@dataclass(frozen=True)
class _LargestParts:
    """As many as there is room for on one line."""

    parts: Parts

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        largest = sorted(self.parts.items(), key=lambda part: -part[1])[:_PARTS_NAMED]
        named = [f"{part} {size / GIB:.1f}" for part, size in largest]
        while len(named) > 1 and len(", ".join(named)) > options.max_width:
            named.pop()
        yield ", ".join(named)


def _spelt(value: Any) -> str:
    return ",".join(value) if isinstance(value, list) else str(value).lower()

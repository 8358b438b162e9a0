"""Where the lines and ticks of a chart go. The template draws them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

Points = Sequence[tuple[int, float]]
"""(step, value), in order of step."""

_MOST_POINTS = 200
_TICKS = 4


class Point(NamedTuple):
    """Places are percentages of the plot, from its top left. A point may stand for many steps."""

    x: float
    y: float
    y_of_least: float
    y_of_most: float
    label: str


class Tick(NamedTuple):
    place: float
    label: str


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, list[Point]]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def chart(title: str, series: Mapping[str, Points]) -> Chart:
    steps, values = zip(*(point for points in series.values() for point in points), strict=True)
    across, up = _Axis.over(0, max(steps), whole=True), _Axis.over(min(values), max(values))

    def down(value: float) -> float:
        return round(100 - up.place(value), 2)

    def point(points: Points) -> Point:
        steps, values = zip(*points, strict=True)
        mean = fmean(values)
        when = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
        y, least, most = map(down, (mean, min(values), max(values)))
        return Point(across.place(fmean(steps)), y, least, most, f"{when}: {mean:.4g}")

    lines = {}
    for name, points in series.items():
        size = math.ceil(len(points) / _MOST_POINTS)
        lines[name] = [point(points[i : i + size]) for i in range(0, len(points), size)]
    return Chart(
        title,
        lines,
        [Tick(across.place(value), f"{value:,.0f}") for value in across.ticks],
        [Tick(down(value), f"{value:.6g}") for value in up.ticks],
    )


@dataclass(frozen=True)
class _Axis:
    ticks: list[float]

    @classmethod
    def over(cls, low: float, high: float, *, whole: bool = False) -> "_Axis":
        """Ticks at multiples of 1, 2 or 5 times a power of ten, around the two values."""
        if math.isclose(low, high, rel_tol=1e-4):
            margin = abs(high) / 10 or 1
            low, high = low - margin, high + margin
        least_gap = max((high - low) / (_TICKS + 1), whole)
        power = 10.0 ** math.floor(math.log10(least_gap))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least_gap)
        return cls([gap * i for i in range(math.floor(low / gap), math.ceil(high / gap) + 1)])

    def place(self, value: float) -> float:
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)

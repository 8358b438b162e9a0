"""A run as one HTML page with SVG charts. The run may be live, and is not disturbed."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cache
from importlib.resources import files
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined, Template, TemplateError

from snugfit.errors import InputError, SnugfitError, first_line
from snugfit.images.thumbnails import MOST_THUMBNAILS
from snugfit.planner.units import format_size
from snugfit.run_dir.files import write_whole
from snugfit.run_dir.folder import RunFolder
from snugfit.text import printable

Line = Mapping[str, Any]
Points = Sequence[tuple[int, float]]
"""(step, value), in order of step."""

_CURVES = {
    "loss": "Loss",
    "entropy": "Entropy, per token",
    "reward_std": "Spread of rewards",
    "equal_groups": "Share of tied groups",
    "kl": "KL from the reference, per token",
    "accuracy": "Accuracy",
    "margin": "Margin",
    "critic_loss": "Critic's loss",
    "response_tokens": "Tokens in a completion",
    "finished": "Share that stopped in time",
    "turns": "Turns in an episode",
    "grad_norm": "Gradient norm",
    "critic_grad_norm": "Critic's gradient norm",
    "logprob_gap": "Sampler against trainer, per token",
    "clipped": "Share of ratios clipped",
}
_NOT_DRAWN = ("step", "step_seconds", "tokens", "lr", "peak_bytes", "planned_bytes")
_HEADLINES = ("reward", "loss", "kl", "accuracy", "eval_reward", "eval_loss", "eval_accuracy")
_SAMPLED_STEPS = 8
_SAMPLES_A_STEP = 16
_PROMPTS_COMPARED = 8
_MOST_POINTS = 200
_TICKS = 4
_THUMBNAIL = re.compile(r"/9j/[A-Za-z0-9+/=]{,65536}")


class Point(NamedTuple):
    """Places are percentages of the plot, from its top left. A point may stand for many steps."""

    x: float
    y: float
    y_of_least: float
    y_of_most: float
    label: str


class Chart(NamedTuple):
    title: str
    lines: dict[str, list[Point]]
    x_ticks: dict[str, float]
    """The place of each label."""
    y_ticks: dict[str, float]


def write_report(folder: RunFolder) -> Path:
    options = folder.public_options()
    try:
        page = _render(folder, options)
    except (OSError, ValueError, LookupError, TypeError, ArithmeticError, TemplateError) as error:
        raise InputError(f"A file in {folder.path} is damaged. {first_line(error)}") from error
    try:
        write_whole(folder.report, page)
    except OSError as error:
        raise SnugfitError(f"{folder.report} could not be written: {error.strerror}.") from error
    return folder.report


@cache
def _template() -> Template:
    environment = Environment(
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,  # not Markup
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"size": format_size, "said": _said, "asked": _asked}
    environment.filters["thumbnails"] = _thumbnails
    return environment.from_string((files(__package__) / "report.html").read_text("utf-8"))


def _render(folder: RunFolder, options: Line) -> str:
    metrics, plan = folder.read_metrics(), json.loads(folder.plan.read_bytes())
    planned = plan["peak_bytes"]
    return _template().render(
        name=folder.name,
        options=options,
        finished=folder.exported() is not None,
        written=datetime.now().astimezone(),
        steps=metrics[-1]["step"] if metrics else 0,
        elapsed=timedelta(seconds=round(sum(line["step_seconds"] for line in metrics))),
        headlines={k: v[-1] for k in _HEADLINES if (v := _series(metrics, k))},
        comparison=_comparison(metrics, best := folder.best()),
        best=best,
        answers=_before_and_after(folder.read_eval_samples(), metrics),
        charts=list(_charts(metrics)),
        account=[line.replace("`", "") for line in folder.read_account()],
        plan=plan,
        measured=folder.read_peaks(),
        peak=max((m["peak_bytes"] for m in metrics if m["planned_bytes"] == planned), default=0),
        lacks_reference=bool(metrics) and "kl" in metrics[-1] and not _series(metrics, "kl"),
        seconds=_phase_seconds(metrics),
        samples=_some_samples(folder.read_samples(), [line["step"] for line in metrics]),
    )


def _series(metrics: Sequence[Line], name: str) -> list[tuple[int, float]]:
    """The evaluation before any update is that of step 0."""
    points = [(0, line.get(f"initial_{name}")) for line in metrics[:1]]
    points += [(line["step"], line.get(name)) for line in metrics]
    return [(step, value) for step, value in points if value is not None]


def _comparison(metrics: Sequence[Line], best: Line | None) -> dict[str, dict[int, Any]]:
    """By figure, its values at the steps of the first evaluation, the best and the last."""
    names = dict.fromkeys(name for line in metrics for name in line if name.startswith("eval_"))
    series = {name.removeprefix("eval_"): dict(_series(metrics, name)) for name in names}
    evaluated = [step for values in series.values() for step in values]
    if 0 not in evaluated:
        return {}
    steps = sorted({0, max(evaluated), best["step"] if best else 0} & {*evaluated})
    leading = [name for name in series if f"eval_{name}" in _HEADLINES or "pass@" in name]
    others = [name for name, values in series.items() if any(values.values())]
    return {name: {s: series[name].get(s) for s in steps} for name in (*leading, *others)}


def _before_and_after(samples: Iterable[Line], metrics: Sequence[Line]) -> list[tuple[Line, ...]]:
    """The first completions of some held-out prompts, in the first evaluation and the last."""
    last = max((line["step"] for line in metrics if "eval_finished" in line), default=None)
    firsts: dict[int | None, dict[str, Line]] = {0: {}, last: {}}
    for sample in samples:
        if len(kept := firsts.get(sample["step"], {})) < _PROMPTS_COMPARED:
            kept.setdefault(str((sample["prompt_ids"], sample["prompt"])), sample)
    return [(one, firsts[last][key]) for key, one in firsts[0].items() if key in firsts[last]]


def _charts(metrics: Sequence[Line]) -> Iterable[Chart]:
    """The metrics that every user knows come first, and then whatever else the method logs."""
    names = (name.removeprefix("initial_eval_") for line in metrics for name in line)
    logged = dict.fromkeys(name.removeprefix("eval_") for name in names)
    parts = {k: f"Reward: {k.partition('/')[2]}" for k in logged if k.startswith("reward/")}
    titles = {"reward": "Reward"} | (parts if len(parts) > 1 else {}) | _CURVES
    known = (*titles, *parts, *_NOT_DRAWN)
    titles |= {k: k for k in logged if k not in known and not k.startswith("seconds/")}
    for name, title in titles.items():
        both = {"training": _series(metrics, name), "held out": _series(metrics, f"eval_{name}")}
        if series := {label: points for label, points in both.items() if points}:
            yield chart(title, series)


def _phase_seconds(metrics: Sequence[Line]) -> dict[str, float]:
    """The mean of the steps after the first, which also warms caches up."""
    timed = [line for line in metrics if "seconds/other" in line]
    timed = timed[1:] or timed
    names = dict.fromkeys(k for line in timed for k in line if k.startswith("seconds/"))
    return {k.removeprefix("seconds/"): fmean(line.get(k, 0) for line in timed) for k in names}


def _some_samples(samples: Iterable[Line], steps: Sequence[int]) -> dict[int, list[Line]]:
    """From steps spread over the run, the first and the last among them. The latest come first."""
    places = (i * (len(steps) - 1) // (_SAMPLED_STEPS - 1) for i in range(_SAMPLED_STEPS))
    wanted = {steps[place] for place in places} if steps else set()
    kept: defaultdict[int, list[Line]] = defaultdict(list)
    for sample in samples:
        if sample["step"] in wanted and len(kept[sample["step"]]) < _SAMPLES_A_STEP:
            kept[sample["step"]].append(sample)
    return dict(reversed(kept.items()))


def _said(message: Line) -> str:
    """All of a message as text: its reasoning, its content and its calls."""
    calls = (call.get("function", call) for call in message.get("tool_calls") or ())
    parts = [message.get(key) for key in ("reasoning_content", "thinking", "content")]
    parts += [f"→ {c['name']}({json.dumps(c['arguments'], ensure_ascii=False)})" for c in calls]
    return "\n".join(str(part) for part in parts if part)


def _asked(message: Line) -> object:
    """A prompt's message as text, with a word in the place of each image."""
    if isinstance(content := message.get("content"), list):
        return "".join(part.get("text", "[image]") for part in content)
    return content or message


def _thumbnails(sample: Line) -> list[str]:
    """Only what is a small JPEG in base64, whatever the file holds."""
    return [*filter(_THUMBNAIL.fullmatch, sample.get("thumbnails", [])[:MOST_THUMBNAILS])]


def chart(title: str, series: Mapping[str, Points]) -> Chart:
    """Where the lines and ticks go. The template draws them."""
    steps, values = zip(*(point for points in series.values() for point in points), strict=True)
    across, up = _ticks(0, max(steps), whole=True), _ticks(min(values), max(values))

    def down(value: float) -> float:
        return round(100 - _place(value, up), 2)

    def point(points: Points) -> Point:
        steps, values = zip(*points, strict=True)
        mean = fmean(values)
        when = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
        y, least, most = map(down, (mean, min(values), max(values)))
        return Point(_place(fmean(steps), across), y, least, most, f"{when}: {mean:.4g}")

    lines = {}
    for name, points in series.items():
        size = math.ceil(len(points) / _MOST_POINTS)
        lines[name] = [point(points[i : i + size]) for i in range(0, len(points), size)]
    x_ticks = {f"{value:,.0f}": _place(value, across) for value in across}
    return Chart(title, lines, x_ticks, {f"{value:.6g}": down(value) for value in up})


def _ticks(low: float, high: float, *, whole: bool = False) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten, around the two values."""
    if math.isclose(low, high, rel_tol=1e-4):
        margin = abs(high) / 10 or 1
        low, high = low - margin, high + margin
    least_gap = max((high - low) / (_TICKS + 1), whole)
    power = 10.0 ** math.floor(math.log10(least_gap))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least_gap)
    return [gap * i for i in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _place(value: float, ticks: Sequence[float]) -> float:
    return round(100 * (value - ticks[0]) / (ticks[-1] - ticks[0]), 2)

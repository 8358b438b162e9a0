"""A run's progress: a live bar in a terminal, and plain lines elsewhere."""

import sys
import time
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn

from snugfit.planner.plan import Plan
from snugfit.reporting.observer import Observer
from snugfit.terminal.console import messages, results, show_log
from snugfit.terminal.plan_view import plan_view

_SHOWN = ("loss", "reward", "kl", "accuracy", "eval_loss", "eval_reward", "eval_accuracy")
_SECONDS_BETWEEN_LINES = 15


class TerminalObserver(Observer):
    def __init__(self) -> None:
        show_log()
        self._steps = 0
        self._left = timedelta()
        self._last_line = time.monotonic()
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.fields[metrics]}", markup=False),
            TextColumn("{task.description}", style="dim", markup=False),
            console=messages,
            transient=True,
            redirect_stdout=results.is_terminal,
            # Notebooks and CI ask for colour, which rich takes to mean a terminal.
            disable=not (messages.is_terminal and sys.stderr.isatty()),
        )
        self._task = self._bar.add_task("", total=None, metrics="")
        self._bar.start()

    def planned(self, plan: Plan) -> None:
        (messages if results.is_terminal else results).print(plan_view(plan), soft_wrap=False)

    def doing(self, activity: str, share: float | None = None) -> None:
        text = activity if share is None else f"{activity}: {share:.0%}"
        self._bar.update(self._task, description=text)
        overdue = time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        if self._bar.disable and (overdue or (not self._steps and share is None)):
            self._line(text)

    def started(self, done: int, steps: int) -> None:
        self._steps = steps
        self._bar.update(self._task, total=steps, completed=done, description="Learning")

    def time_left(self, seconds: float) -> None:
        self._left = timedelta(seconds=round(seconds))

    def stepped(self, metrics: dict[str, Any]) -> None:
        step, seconds, shown = metrics["step"], metrics["step_seconds"], _shown(metrics)
        initial = {k.removeprefix("initial_"): v for k, v in metrics.items() if "initial_" in k}
        if before := _shown(initial):
            self._line("  ".join(["before training", *before]))
        pace = f"{metrics['tokens'] / seconds:,.0f} tokens/s  {self._left} left"
        text = "  ".join([f"step {step}/{self._steps}", *shown, pace])
        self._bar.update(self._task, completed=step, metrics=text, description="Learning")
        evaluated = any(name.startswith("eval_") for name in metrics)
        if self._bar.disable or evaluated or step == self._steps:
            self._line(text)

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def _line(self, text: str) -> None:
        self._last_line = time.monotonic()
        messages.print(text)


class EvaluationObserver(TerminalObserver):
    """Leaves standard output to the figures."""

    def planned(self, plan: Plan) -> None:
        messages.print(plan_view(plan), soft_wrap=False)


def _shown(metrics: dict[str, Any]) -> list[str]:
    names = [*_SHOWN, *(name for name in metrics if name.startswith("eval_pass@"))]
    return [f"{name} {metrics[name]:.3g}" for name in names if metrics.get(name) is not None]

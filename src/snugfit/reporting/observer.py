"""What a run tells whoever watches it. This one shows nothing; `terminal/` has one that does."""

from typing import Any

from snugfit.planner.plan import Plan


class Observer:
    def planned(self, plan: Plan) -> None:
        """Called before any weight is loaded, also for a plan that does not fit."""

    def doing(self, activity: str, share: float | None = None) -> None:
        """What the run is busy with, and how far that has come."""

    def started(self, done: int, steps: int) -> None:
        """Training starts, or carries on after `done` steps."""

    def time_left(self, seconds: float) -> None:
        """Called before `stepped`."""

    def stepped(self, metrics: dict[str, Any]) -> None:
        """A step's line of metrics."""

    def close(self) -> None:
        """The run has ended, one way or another."""

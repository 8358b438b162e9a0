"""A run's best evaluation: keeping its weights, and knowing when to stop waiting for a better."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any

from snugfit.config.values import closest
from snugfit.errors import InputError
from snugfit.export.results import export_policy
from snugfit.run_dir.folder import BEST_RECORD
from snugfit.training.trainer import Line, Trainer


class BestEvaluation:
    """Its `state` goes into checkpoints. `model-best/` has a record of its own, since a run that
    was killed may have written it after its last checkpoint."""

    def __init__(self, trainer: Trainer, metadata: Mapping[str, Any]) -> None:
        self._trainer, self._options = trainer, trainer.config.run
        sampling = trainer.config.sampling
        default = "reward" if sampling and trainer.config.algorithm.needs_rewards else "loss"
        self._metric = "eval_" + (self._options.keep_best or default).removeprefix("eval_")
        is_distance = self._metric == "eval_kl" and not trainer.config.algorithm.needs_rewards
        self._is_loss = self._metric.endswith("loss") or is_distance
        # Values can be compared only while all this stays the same.
        basis = [metadata["data"], metadata["models"], trainer.data.held_out.fingerprint()]
        basis += [self._metric, bool(self._options.keep_best)]
        if sampling is not None:
            basis += [sampling.eval_samples, sampling.eval_temperature, sampling.pass_reward]
        self._basis = hashlib.sha256(json.dumps(basis, sort_keys=True).encode()).hexdigest()[:16]
        self.state: dict[str, Any] = {"basis": self._basis, "value": None, "waited": 0}

    def restore(self, state: dict[str, Any] | None) -> None:
        if state is not None and state["basis"] == self._basis:
            self.state = state

    def has_run_out(self, state: dict[str, Any] | None) -> bool:
        """Of patience, in this `state`."""
        if state is None or state["basis"] != self._basis:
            return False
        return state["waited"] >= (self._options.patience or math.inf)

    def judge(self, step: int, figures: Line) -> None:
        """Call with the evaluation of the policy as it is now."""
        if not (self._options.keep_best or self._options.patience):
            return
        value, best = figures.get(self._metric), self.state["value"]
        # A reward may be missing for now. Any other figure that is missing is misspelt.
        may_come = self._metric == "eval_reward" and "eval_reward_failures" in figures
        if best is None and self._metric not in figures and not may_come:
            hint = closest(self._metric, figures) or f" It gives {', '.join(figures)}."
            raise InputError(f"An evaluation gives no {self._metric} to judge by.{hint}")
        if value is None or not self._is_better(value, best):
            is_frozen = 0 < step <= self._trainer.config.algorithm.critic_warmup_steps
            self.state = self.state | {"waited": self.state["waited"] + (not is_frozen)}
            return
        if self._options.keep_best:
            self._keep(step, value)
        self.state = self.state | {"value": value, "waited": 0}

    def _is_better(self, value: float, best: float | None) -> bool:
        return best is None or (value < best if self._is_loss else value > best)

    def _keep(self, step: int, value: float) -> None:
        trainer, folder = self._trainer, self._trainer.folder
        kept = trainer.ranks.on_leader(folder.best)
        # A run that begins again may have another adapter, which step 0 must then replace.
        is_comparable = kept and (step or kept["step"]) and kept["basis"] == self._basis
        if kept and is_comparable and not self._is_better(value, kept["value"]):
            return
        record = {"step": step, "metric": self._metric, "value": value, "basis": self._basis}
        files, policy = {BEST_RECORD: json.dumps(record, indent=2)}, trainer.optimizers["policy"]
        trainer.observer.doing("Writing the best model")
        with trainer.profiler.span("save"):
            where = folder, folder.best_model
            export_policy(trainer.spec, trainer.plan, policy, trainer.ranks, *where, files=files)

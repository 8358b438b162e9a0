"""One rank's run from start to end: check, plan, load or resume, train, save, export."""

import logging
import time
from contextlib import ExitStack
from typing import Any

import torch

from snugfit.config import Config
from snugfit.engine.loss_scale import MOST_SKIPS
from snugfit.engine.ranks import Ranks
from snugfit.errors import (
    DoesNotFitError,
    InputError,
    OutOfMemoryError,
    RewardError,
    SnugfitError,
    StoppedError,
)
from snugfit.planner.plan import Plan
from snugfit.run.casting import cast_models
from snugfit.run.checkpoints import Checkpoints, SavedStep
from snugfit.run.export import Export, check_target
from snugfit.run.folder import RunFolder
from snugfit.run.inputs import read_inputs
from snugfit.run.observer import Observer
from snugfit.run.planning import hold_allocator_to, plan_run
from snugfit.run.signals import StopRequest, handling_stop_signals
from snugfit.run.tensor_store import load_tensors
from snugfit.run.trainer import Trainer

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 30 * 60
MOST_SHORTAGES = 4


class Run:
    """Making one checks all that can be checked without loading weights."""

    def __init__(self, config: Config, ranks: Ranks, observer: Observer) -> None:
        if config.run.output is None:
            raise InputError("--output is required.")
        self._ranks, self._observer = ranks, observer
        self.folder = RunFolder(config.run.output)
        self._checkpoints = Checkpoints(self.folder.checkpoints, ranks)
        observer.doing("Reading the models and the data")
        casting = cast_models(config)
        self._inputs = read_inputs(casting, ranks)
        self._casting = casting.with_retokenising_critic(self._inputs.critic_retokenises)
        self._fingerprint = self._inputs.fingerprint()
        self._done = self._saved = 0
        check_target(self.folder.model, casting)

    def execute(self) -> None:
        with ExitStack() as stack:
            if self._ranks.leads:
                stack.enter_context(self.folder.locked())
                self.folder.check_same_run(self._casting.config)
            saved = self._resume_point()
            if self._ranks.from_leader(self._is_finished(saved)):
                log.info("%s has finished its %d steps already.", self.folder.path, self._done)
                return
            shortages, failed_peak = self._ranks.from_leader(self.folder.shortage())
            plan = self._plan(failed_peak)
            trainer = None
            try:
                trainer = self._start(plan, saved)
                self._train(trainer)
                return
            except torch.OutOfMemoryError:
                pass  # handled below, once the traceback has let go of the step's tensors
            self._after_shortage(trainer, plan, shortages + 1)

    def _resume_point(self) -> SavedStep | None:
        saved = self._checkpoints.newest()
        if saved is None:
            return None
        if saved.state["data"] != self._fingerprint:
            raise InputError(
                f"The data is not what {self.folder.path} was trained on: its rows or their tokens "
                f"have changed ({saved.state['rows']} rows then, "
                f"{len(self._inputs.training.examples)} now). Restore it, or use another --output."
            )
        self._done = self._saved = saved.step
        return saved

    def _is_finished(self, saved: SavedStep | None) -> bool:
        exported = self.folder.exported_step()
        if exported is not None and exported >= self._inputs.steps:
            self._done = exported
            return True
        if saved is None and exported is not None:
            raise InputError(
                f"{self.folder.path} has finished, and kept no checkpoint to go on from."
            )
        if self._done > self._inputs.steps:
            raise InputError(
                f"{self.folder.path} is at step {self._done}, past the steps asked for."
            )
        return False

    def _plan(self, failed_peak: int | None) -> Plan:
        plan = plan_run(self._casting, self._ranks, failed_peak)
        self._observer.planned(plan)
        if not plan.fits:
            raise DoesNotFitError(plan.refusal)
        if self._ranks.leads:
            self.folder.check_disk(plan)
            self.folder.begin(self._casting.config, plan, self._done)
        hold_allocator_to(plan.hardware, self._ranks.device)
        return plan

    def _start(self, plan: Plan, saved: SavedStep | None) -> Trainer:
        trainer = Trainer(self._casting, self._inputs, plan, self._ranks, self._observer)
        if saved is not None:
            log.info("Resuming from the checkpoint of step %d.", saved.step)
            load_tensors(trainer.tensors(), saved.folder, self._ranks)
            trainer.restore(saved.state)
        return trainer

    def _train(self, trainer: Trainer) -> None:
        options, steps, stop = self._casting.config.run, self._inputs.steps, StopRequest()
        self._observer.started(self._done, steps)
        last_save = time.monotonic()
        with handling_stop_signals(stop):
            for step in range(self._done + 1, steps + 1):
                figures = self._step(trainer, step)
                overdue = (
                    time.monotonic() + figures["step_seconds"] - last_save > SECONDS_BETWEEN_SAVES
                )
                stopping, overdue = map(
                    any, zip(*self._ranks.gather((stop.made, overdue)), strict=True)
                )
                if stopping and step < steps:
                    self._save(trainer)
                    raise StoppedError(f"Stopped after step {step}. The same command carries on.")
                self._check_finite(trainer)
                every = options.save_every
                if every != 0 and (step == steps or overdue or (every and step % every == 0)):
                    self._save(trainer)
                    last_save = time.monotonic()
                    if self._ranks.leads:
                        self.folder.clear_shortage()
            self._export(trainer)

    def _step(self, trainer: Trainer, step: int) -> dict[str, Any]:
        every = self._casting.config.run.eval_every
        try:
            figures, samples = trainer.step(step)
            if self._inputs.held_out and (
                step == self._inputs.steps or (every and step % every == 0)
            ):
                figures |= trainer.evaluate()
        except RewardError as error:
            if trainer.abandon_step():
                self._save(trainer)
            raise RewardError(f"{error} Mend it, and the same command carries on.") from None
        if self._ranks.leads:
            self.folder.append(figures, samples)
        self._done = step
        trainer.settle()
        self._observer.stepped(figures)
        return figures

    def _check_finite(self, trainer: Trainer) -> None:
        for role, optimizer in trainer.assembly.optimizers.items():
            if optimizer.loss_scale.skips >= MOST_SKIPS:
                optimizer.loss_scale.skips = 0
                self._save(trainer)
                raise SnugfitError(
                    f"The {role}'s loss or gradient was not finite {MOST_SKIPS} times in a row. "
                    f"Those updates were skipped, so the checkpoint of step {self._done} is sound. "
                    "Try a lower --lr, or --precision bf16 or fp32, and look for extreme rewards."
                )

    def _save(self, trainer: Trainer) -> None:
        if self._saved == self._done:
            return
        self._observer.doing("Saving")
        if self._ranks.leads:
            self.folder.flush_logs()
        facts = {
            "data": self._fingerprint,
            "rows": len(self._inputs.training.examples),
            "precision": trainer.plan.choices.precision,
        }
        self._checkpoints.save(self._done, trainer.tensors(), trainer.numbers() | facts)
        self._saved = self._done

    def _export(self, trainer: Trainer) -> None:
        self._observer.doing("Writing the model")
        export = Export(self._casting, trainer.plan.choices.precision)
        optimizer = trainer.assembly.optimizers["policy"]
        targets = {
            self.folder.averaged_model: optimizer.averages,
            self.folder.model: optimizer.masters,
        }
        for target, values in targets.items():
            if not values:
                continue

            def read(name: str, values: dict[str, torch.Tensor] = values) -> torch.Tensor:
                return optimizer.whole_weight(name, values[name])

            if self._ranks.leads:
                export.write(target, read, self._inputs.renderers["policy"])
            elif self._ranks.rank < trainer.ranks.shards:  # the leader's team gathers with it
                for name in export.templates():
                    if name in values:
                        read(name)
        if self._ranks.leads:
            self.folder.note_export(self._done)
        self._ranks.wait_for_all()

    def _after_shortage(self, trainer: Trainer | None, plan: Plan, times: int) -> None:
        """One rank can still save. Of several, the others are waiting inside a collective."""
        if trainer is not None and self._ranks.size == 1 and trainer.abandon_step():
            self._save(trainer)
        if times > MOST_SHORTAGES:
            self.folder.clear_shortage()
            raise DoesNotFitError(
                f"The run ran out of memory {times} times, with ever tighter plans. Is another "
                f"process taking memory? The same command carries on after step {self._saved}."
            )
        self.folder.note_shortage(times, plan.peak_bytes)
        raise OutOfMemoryError(
            f"Out of memory ({times} of at most {MOST_SHORTAGES} times). "
            f"Carrying on after step {self._saved} with a tighter plan."
        )

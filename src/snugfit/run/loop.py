"""One rank's run from start to end: check, plan, load or resume, train, save, export."""

import logging
import time
from contextlib import ExitStack

from snugfit.config import Config
from snugfit.engine.loss_scale import MOST_SKIPS
from snugfit.engine.ranks import Ranks
from snugfit.errors import DoesNotFitError, InputError, RewardError, SnugfitError, StoppedError
from snugfit.planner.plan import Plan
from snugfit.run.checkpoints import Checkpoints, SavedStep
from snugfit.run.export import check_target
from snugfit.run.folder import RunFolder
from snugfit.run.limits import explained
from snugfit.run.observer import Observer
from snugfit.run.planning import hold_allocator_to, plan_run
from snugfit.run.report.page import write_report
from snugfit.run.results import write_results
from snugfit.run.resuming import Start, check_resumable, finished_steps
from snugfit.run.shortage import is_out_of_memory
from snugfit.run.signals import StopRequest
from snugfit.run.tensor_store import load_tensors
from snugfit.run.tracking import Trackers, check_installed
from snugfit.run.trainer import Figures, Trainer

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 30 * 60


class Run:
    """Making one checks all that can be checked without loading weights."""

    def __init__(self, config: Config, ranks: Ranks, observer: Observer, stop: StopRequest) -> None:
        if config.run.output is None:
            raise InputError("--output is required.")
        check_installed(config.run.track)
        self._ranks, self._observer, self._stop = ranks, observer, stop
        self._trackers = Trackers()
        self._folder = RunFolder(config.run.output)
        self._checkpoints = Checkpoints(self._folder.checkpoints, ranks)
        observer.doing("Reading the models and the data")
        self._start = Start(config, self._folder, ranks)
        self._inputs, self._casting = self._start.inputs, self._start.inputs.casting
        self._done = self._saved = 0
        self._unlogged: tuple[Figures, list[Figures]] | None = None
        """The figures and samples of the last step, while its evaluation is still to come."""
        check_target(self._folder.model, self._casting)

    def execute(self) -> None:
        folder, ranks, steps = self._folder, self._ranks, self._inputs.steps
        with folder.minding_space(), ExitStack() as stack:
            ranks.on_leader(lambda: stack.enter_context(folder.locked()))
            ranks.on_leader(self._start.check_same_run)
            folder.check_shared(ranks)
            if finished := ranks.on_leader(lambda: finished_steps(folder, steps)):
                log.info("%s has finished its %d steps already.", folder.path, finished)
                ranks.on_leader(folder.drop_previous_results)
                ranks.on_leader(lambda: None if folder.report.exists() else self._write_report())
                return
            saved = self._checkpoints.newest()
            ranks.on_leader(lambda: check_resumable(folder, saved, steps))
            if saved is not None:
                self._done = self._saved = saved.step
                self._unlogged = saved.state["unlogged"]
            stack.callback(self._trackers.close)
            self._attempt(saved)

    def _attempt(self, saved: SavedStep | None) -> None:
        shortages, failed_peak = self._ranks.on_leader(self._folder.shortages.read)
        plan, trainer = self._plan(failed_peak), None
        try:
            trainer = self._load(plan, saved)
            self._train(trainer)
            self._finish(trainer)
            return
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # Only now has the traceback let go of the step's tensors. One rank can still save; of
        # several, the others are waiting inside a collective.
        if trainer is not None and self._ranks.size == 1 and trainer.abandon_step():
            self._save(trainer)
        shortage = self._folder.shortages.note(shortages + 1, plan.peak_bytes, self._saved)
        raise self._stopped() if self._stop.made else shortage

    def _plan(self, failed_peak: int | None) -> Plan:
        plan = plan_run(self._casting, self._ranks, failed_peak)
        plan = explained(plan, self._casting, self._inputs.all_rows)
        self._observer.planned(plan)
        if not plan.fits:
            raise DoesNotFitError(plan.refusal)
        config, logged = self._casting.config, self._done - (self._unlogged is not None)
        self._ranks.on_leader(lambda: self._folder.check_disk(plan))
        if self._start.migration is not None:
            self._checkpoints.amend(self._start.facts)
        account = self._inputs.account()
        self._ranks.on_leader(lambda: self._folder.begin(config, plan, account, logged))
        options = self._ranks.on_leader(self._folder.public_options)
        self._ranks.on_leader(lambda: self._trackers.open(self._folder, options, logged))
        hold_allocator_to(plan.hardware, self._ranks.device)
        return plan

    def _load(self, plan: Plan, saved: SavedStep | None) -> Trainer:
        trainer = Trainer(self._casting, self._inputs, plan, self._ranks, self._observer)
        if saved is not None:
            log.info("Resuming from the checkpoint of step %d.", saved.step)
            load_tensors(trainer.tensors(), saved.folder, self._ranks)
            trainer.restore(saved.state)
            trainer.advance(saved.step, self._ranks.on_leader(self._folder.read_metrics))
        return trainer

    def _train(self, trainer: Trainer) -> None:
        every, steps = self._casting.config.run.save_every, self._inputs.steps
        self._stop.can_wait = True
        self._ranks.on_leader(self._folder.set_results_aside)
        self._observer.started(self._done, steps)
        last_save = time.monotonic()
        if self._done == steps:
            self._check_finite(trainer, keeping=True)
        while self._done < steps or self._unlogged:
            step_seconds = self._step(trainer)["step_seconds"]
            late = time.monotonic() + step_seconds - last_save > SECONDS_BETWEEN_SAVES
            votes = self._ranks.gather((self._stop.made, late))
            stopping, late = map(any, zip(*votes, strict=True))
            last = self._done == steps
            stopping &= not last
            due = every != 0 and (last or late or (every and self._done % every == 0))
            self._check_finite(trainer, keeping=bool(last or stopping or due))
            # Even unasked: an older checkpoint would pass for the result in an export.
            if stopping or due or (last and self._saved):
                self._save(trainer)
                self._ranks.on_leader(self._folder.shortages.clear)
                last_save = time.monotonic()
            if stopping:
                self._ranks.on_leader(self._write_report)
                raise self._stopped()

    def _step(self, trainer: Trainer) -> Figures:
        """Learning and evaluation fail apart, so a failed evaluation does not cost the update."""
        every = self._casting.config.run.eval_every
        try:
            if self._unlogged is None:
                self._unlogged = trainer.step(self._done + 1)
                self._done += 1
                trainer.advance(self._done)
                trainer.settle()
            figures, samples = self._unlogged
            due = self._done == self._inputs.steps or (every and self._done % every == 0)
            if due and self._inputs.held_out:
                figures = figures | trainer.evaluate()
                trainer.settle()
        except RewardError as error:
            if trainer.abandon_step():
                self._save(trainer)
            raise RewardError(f"{error} Mend it, and the same command carries on.") from None
        self._ranks.on_leader(lambda: self._folder.append(figures, samples))
        self._unlogged = None
        trainer.advance(self._done, [figures])
        self._record_peaks(trainer)
        self._trackers.record(figures)
        self._observer.stepped(figures)
        return figures

    def _check_finite(self, trainer: Trainer, *, keeping: bool) -> None:
        """The next step would show divergence, but too late if we are `keeping` these weights."""
        for role, optimizer in trainer.assembly.optimizers.items():
            skipped = optimizer.skipped_last_step
            if (skipped or keeping) and trainer.has_diverged(role):
                sound = self._checkpoints.set_aside_from(self._done - skipped)
                start = f"`snugfit export` the checkpoint of step {sound}" if sound else "Go back"
                raise SnugfitError(
                    f"The {role} has diverged: by step {self._done} its outputs are not finite, so "
                    f"its weights are not saved. {start} and train with a lower --lr."
                )
            if optimizer.loss_scale.skips >= MOST_SKIPS:
                optimizer.loss_scale.skips = 0
                self._save(trainer)
                raise SnugfitError(
                    f"The {role}'s loss or gradient was not finite {MOST_SKIPS} times in a row. "
                    f"Those updates were skipped, so the checkpoint of step {self._done} has none "
                    "of them. Look for extreme rewards, or `snugfit export` it and train on from "
                    "there with a lower --lr, or with --precision bf16 or fp32."
                )

    def _save(self, trainer: Trainer) -> None:
        if self._saved == self._done:
            return
        self._observer.doing("Saving")
        self._ranks.on_leader(self._folder.flush_logs)
        facts = {"precision": trainer.plan.choices.precision, "unlogged": self._unlogged}
        state = trainer.numbers() | self._start.facts | facts
        with trainer.assembly.meter.stretch("save"):
            self._checkpoints.save(self._done, trainer.tensors(), state)
        self._saved = self._done
        self._record_peaks(trainer)

    def _finish(self, trainer: Trainer) -> None:
        folder, ranks = self._folder, self._ranks
        self._observer.doing("Writing the model")
        ranks.on_leader(lambda: folder.announce_export({"step": self._done} | self._start.facts))
        with trainer.assembly.meter.stretch("save"):
            write_results(trainer, folder)
        ranks.on_leader(folder.drop_previous_results)
        ranks.on_leader(folder.shortages.clear)
        self._record_peaks(trainer)
        ranks.on_leader(self._write_report)

    def _record_peaks(self, trainer: Trainer) -> None:
        peaks = trainer.phase_peaks()
        self._ranks.on_leader(lambda: self._folder.write_peaks(peaks))

    def _write_report(self) -> None:
        try:
            write_report(self._folder)
        except SnugfitError as error:  # the run's work is safe, and must not look like a failure
            log.warning("There is no report. %s", error)

    def _stopped(self) -> StoppedError:
        return StoppedError(f"Stopped after step {self._saved}. The same command carries on.")

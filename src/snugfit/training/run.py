"""One rank's run: planning, the loop of steps with its logs and checkpoints, and the export."""

import logging
import time
from contextlib import ExitStack
from dataclasses import replace

from snugfit.config import KEPT_CHECKPOINTS, Config
from snugfit.distributed.ranks import Ranks
from snugfit.engine.optim.loss_scale import MOST_SKIPS
from snugfit.errors import DoesNotFitError, RewardError, SnugfitError, StoppedError
from snugfit.export.export import check_target
from snugfit.export.results import export_live
from snugfit.job.limits import explained
from snugfit.planner.plan import Plan
from snugfit.reporting.observer import Observer
from snugfit.reporting.report import write_report
from snugfit.reporting.tracking import Trackers, check_installed
from snugfit.resume.resuming import check_resumable, finished_steps, newest_checkpoint
from snugfit.run_dir.checkpoints import CheckpointManager, SavedStep, amend_checkpoints
from snugfit.run_dir.folder import RunFolder
from snugfit.run_dir.oom import is_out_of_memory
from snugfit.run_dir.signals import StopRequest
from snugfit.run_dir.tensor_store import load_tensors
from snugfit.training.best import BestEvaluation
from snugfit.training.models import has_diverged
from snugfit.training.pace import Pace
from snugfit.training.planning import hold_allocator_to, plan_run
from snugfit.training.trainer import Line, Trainer

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 30 * 60


class Run:
    """Drives a `Trainer`, and keeps its folder such that the same command can always carry on."""

    def __init__(self, config: Config, ranks: Ranks, observer: Observer) -> None:
        check_installed(config.run.track)
        self.trainer = trainer = Trainer(_with_kept_count(config, ranks), ranks, observer)
        self.ranks, self.observer, self.folder = ranks, observer, trainer.folder
        self.spec, self.data, self.steps = trainer.spec, trainer.data, trainer.steps
        check_target(self.folder.model, self.spec)
        self._metadata = trainer.resume.metadata(self.spec, self.data)
        kept = self.spec.config.run.keep_checkpoints or KEPT_CHECKPOINTS
        self._checkpoints = CheckpointManager(self.folder.checkpoints, ranks, kept)
        self._best = BestEvaluation(trainer, self._metadata)
        self._trackers = Trackers()
        self._done = self._saved = 0
        self._unlogged: tuple[Line, list[Line]] | None = None
        """The metrics and samples of the last step, while its evaluation is still to come."""

    def train(self, stop: StopRequest) -> None:
        """Train to the end, from the folder's newest checkpoint if it has one."""
        folder, ranks = self.folder, self.ranks
        with folder.minding_space(), ExitStack() as stack:
            ranks.on_leader(lambda: stack.enter_context(folder.locked()))
            ranks.on_leader(lambda: self.trainer.resume.check(self.spec, self.data, self._metadata))
            folder.check_shared(ranks)
            if finished := ranks.on_leader(self._finished_steps):
                log.info("%s has finished its %d steps already.", folder.path, finished)
                ranks.on_leader(folder.drop_previous_results)
                ranks.on_leader(lambda: None if folder.report.exists() else self._write_report())
                return
            saved = newest_checkpoint(self._checkpoints)
            ranks.on_leader(lambda: check_resumable(folder, saved, self.steps))
            if saved is not None:
                self._done = self._saved = saved.step
                self._unlogged = saved.state["unlogged"]
                self._best.restore(saved.state.get("best"))
            stack.callback(self._trackers.close)
            self._attempt(saved, stop)

    def _finished_steps(self) -> int | None:
        exported = self.folder.exported()
        if exported and self._best.has_run_out(exported.get("best")):
            return exported["step"]
        return finished_steps(self.folder, self.steps)

    def _attempt(self, saved: SavedStep | None, stop: StopRequest) -> None:
        """Out of memory, it raises the error that has the launcher try a tighter plan."""
        retries, failed_peak = self.ranks.on_leader(self.folder.oom_retries.read)
        trainer, plan, is_loaded = self.trainer, self._make_plan(failed_peak), False
        try:
            trainer.load(plan)
            if saved is not None:
                log.info("Resuming from the checkpoint of step %d.", saved.step)
                load_tensors(trainer.state_tensors(), saved.folder, self.ranks)
                trainer.load_state_dict(saved.state)
                trainer.advance(saved.step, self.ranks.on_leader(self.folder.read_metrics))
            is_loaded = True
            self._loop(stop)
            self._export()
            return
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # Only now has the traceback let go of the step's tensors. One rank can still save; of
        # several, the others are waiting inside a collective.
        if is_loaded and self.ranks.size == 1 and trainer.roll_back():
            self._save()
        failure = self.folder.oom_retries.note(retries + 1, plan.peak_bytes, self._saved)
        raise self._stopped() if stop.made else failure

    def _make_plan(self, failed_peak: int | None) -> Plan:
        """A plan that fits, recorded in the run folder."""
        folder, ranks = self.folder, self.ranks
        plan = explained(plan_run(self.spec, ranks, failed_peak), self.spec, self.data.all_rows)
        self.observer.planned(plan)
        if not plan.fits:
            raise DoesNotFitError(plan.refusal)
        ranks.on_leader(lambda: folder.check_disk(plan))
        if self.trainer.resume.migration is not None:
            ranks.on_leader(lambda: amend_checkpoints(folder.checkpoints, self._metadata))
        logged, account = self._done - (self._unlogged is not None), self.data.account()
        ranks.on_leader(lambda: folder.begin(self.spec.config, plan, account, logged))
        ranks.on_leader(lambda: self._trackers.open(folder, folder.public_options(), logged))
        hold_allocator_to(plan.hardware, ranks.device)
        return plan

    def _loop(self, stop: StopRequest) -> None:
        every = self.spec.config.run.save_every
        stop.can_wait = True
        self.ranks.on_leader(self.folder.set_results_aside)
        self.observer.started(self._done, self.steps)
        last_save = time.monotonic()
        self._pace = Pace(self.steps, self.spec.config.run.eval_every)
        if self._is_over:
            self._check_finite(keeping=True)
        while not self._is_over or self._unlogged:
            step_seconds = self._step_and_log()["step_seconds"]
            late = time.monotonic() + step_seconds - last_save > SECONDS_BETWEEN_SAVES
            stopping, late = map(any, zip(*self.ranks.gather((stop.made, late)), strict=True))
            last = self._is_over
            stopping &= not last
            due = every != 0 and (last or late or (every and self._done % every == 0))
            self._check_finite(keeping=bool(last or stopping or due))
            # Even unasked: an older checkpoint would pass for the result in an export.
            if stopping or due or (last and self._saved):
                self._save()
                self.ranks.on_leader(self.folder.oom_retries.clear)
                last_save = time.monotonic()
            if stopping:
                self.ranks.on_leader(self._write_report)
                raise self._stopped()
        if self._done < self.steps:
            log.info("Stopping after step %d, as --patience has run out.", self._done)

    @property
    def _is_over(self) -> bool:
        return self._done == self.steps or self._best.has_run_out(self._best.state)

    def _step_and_log(self) -> Line:
        """Learning and evaluation fail apart, so a failed evaluation does not cost the update."""
        trainer, every = self.trainer, self.spec.config.run.eval_every
        try:
            if self._unlogged is None:
                initial = self._evaluate_first() if not self._done and self.data.held_out else {}
                line, samples = trainer.step(self._done + 1)
                self._unlogged = line | initial, samples
                self._done += 1
                trainer.advance(self._done)
                trainer.commit()
            line, samples = self._unlogged
            due = self._done == self.steps or (every and self._done % every == 0)
            if due and self.data.held_out:
                line = line | self._evaluate()
                trainer.commit()
        except RewardError as error:
            if trainer.roll_back():
                self._save()
            raise RewardError(f"{error} Mend it, and the same command carries on.") from None
        self.ranks.on_leader(lambda: self.folder.append(line, samples))
        self._unlogged = None
        trainer.advance(self._done, [line])
        self._record_peaks()
        self._trackers.record(line)
        self.observer.time_left(self._pace.seconds_left(self._done) * (not self._is_over))
        self.observer.stepped(line)
        return line

    def _evaluate_first(self) -> Line:
        """Before any update. It leaves the method as it found it."""
        self.ranks.on_leader(lambda: self.folder.eval_samples.unlink(missing_ok=True))
        figures = self._evaluate()
        self.trainer.roll_back()
        self.trainer.commit()
        return {f"initial_{name}": value for name, value in figures.items()}

    def _evaluate(self) -> Line:
        with self._pace.evaluating():
            figures = self.trainer.evaluate(self._done, self.folder.append_eval_samples)
            try:
                self._best.judge(self._done, figures)
            except SnugfitError:  # such as a full disk, which should cost no training
                self._save()
                raise
        return figures

    def _export(self) -> None:
        folder, ranks, policy = self.folder, self.ranks, self.trainer.optimizers["policy"]
        self.observer.doing("Writing the model")
        record = {"step": self._done, "best": self._best.state} | self._metadata
        ranks.on_leader(lambda: folder.announce_export(record))
        with self.trainer.profiler.span("save"):
            export_live(self.spec, self.trainer.plan, policy, folder, ranks)
        ranks.on_leader(folder.drop_previous_results)
        ranks.on_leader(folder.oom_retries.clear)
        self._record_peaks()
        ranks.on_leader(self._write_report)

    def _record_peaks(self) -> None:
        """The most bytes that each of the plan's phases has taken so far, on any rank."""
        found = self.ranks.gather(dict(self.trainer.profiler.phase_bytes))
        peaks = {name: max(own.get(name, 0) for own in found) for name in self.trainer.plan.phases}
        self.ranks.on_leader(lambda: self.folder.write_peaks({k: v for k, v in peaks.items() if v}))

    def _write_report(self) -> None:
        try:
            write_report(self.folder)
        except SnugfitError as error:  # the run's work is safe, and must not look like a failure
            log.warning("There is no report. %s", error)

    def _stopped(self) -> StoppedError:
        return StoppedError(f"Stopped after step {self._saved}. The same command carries on.")

    def _check_finite(self, *, keeping: bool) -> None:
        """The next step would show divergence, but too late if we are `keeping` these weights."""
        for role, optimizer in self.trainer.optimizers.items():
            skipped = optimizer.skipped_last_step
            if (skipped or keeping) and has_diverged(self.trainer.models[role]):
                sound = self._checkpoints.set_aside_from(self._done - skipped)
                start = f"`snugfit export` the checkpoint of step {sound}" if sound else "Go back"
                raise SnugfitError(
                    f"The {role} has diverged: by step {self._done} its outputs are not finite, so "
                    f"its weights are not saved. {start} and train with a lower --lr."
                )
            if optimizer.loss_scale.skips >= MOST_SKIPS:
                optimizer.loss_scale.skips = 0
                self._save()
                raise SnugfitError(
                    f"The {role}'s loss or gradient was not finite {MOST_SKIPS} times in a row. "
                    f"Those updates were skipped, so the checkpoint of step {self._done} has none "
                    "of them. Look for extreme rewards, or `snugfit export` it and train on from "
                    "there with a lower --lr, or with --precision bf16 or fp32."
                )

    def _save(self) -> None:
        if self._saved == self._done:
            return
        self.observer.doing("Saving")
        self.ranks.on_leader(self.folder.flush_logs)
        trainer = self.trainer
        own = {"precision": trainer.plan.choices.precision, "unlogged": self._unlogged}
        state = trainer.state_dict() | self._metadata | own | {"best": self._best.state}
        with trainer.profiler.span("save"):
            self._checkpoints.save(self._done, trainer.state_tensors(), state)
        self._saved = self._done
        self._record_peaks()


def _with_kept_count(config: Config, ranks: Ranks) -> Config:
    """Leaving out --keep-checkpoints later must not delete those that a run has kept."""
    if config.run.keep_checkpoints or config.run.output is None:
        return config
    stored = ranks.on_leader(RunFolder(config.run.output).stored_options) or {}
    return replace(config, run=replace(config.run, keep_checkpoints=stored.get("keep_checkpoints")))

"""The trainer: one rank's run, from checking its options to exporting its model."""

import json
import logging
import math
import random
import time
from collections.abc import Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import asdict
from typing import Any, cast

import numpy as np
import torch

from snugfit.config import Config
from snugfit.distributed.ranks import Ranks
from snugfit.engine.batch import Batch
from snugfit.engine.metrics import STEP, Metrics, PhaseProfiler
from snugfit.engine.model import LanguageModel, ScalarModel
from snugfit.engine.optim.loss_scale import MOST_SKIPS, LossScale
from snugfit.engine.optim.optimizer import Entry, Optimizer
from snugfit.engine.optim.schedule import scheduled_rate
from snugfit.errors import DoesNotFitError, InputError, RewardError, SnugfitError, StoppedError
from snugfit.export.export import check_target
from snugfit.export.results import export_live
from snugfit.job.limits import explained
from snugfit.job.prepare import prepare_job
from snugfit.methods.context import MethodContext
from snugfit.planner.plan import Plan
from snugfit.reporting.observer import Observer
from snugfit.reporting.report import write_report
from snugfit.reporting.tracking import Trackers, check_installed
from snugfit.resume.resuming import ResumeState, check_resumable, finished_steps, newest_checkpoint
from snugfit.rewards.aggregator import Progress, RewardAggregator
from snugfit.run_dir.checkpoints import CheckpointManager, SavedStep
from snugfit.run_dir.folder import RunFolder
from snugfit.run_dir.oom import is_out_of_memory
from snugfit.run_dir.signals import StopRequest
from snugfit.run_dir.tensor_store import load_tensors
from snugfit.training.dry_run import WorstCase
from snugfit.training.models import (
    allocate_optimizers,
    cache_reference,
    has_diverged,
    load_models,
    make_critic,
    make_reward_models,
    make_sampler,
    optimizers_of,
)
from snugfit.training.planning import hold_allocator_to, plan_run

log = logging.getLogger(__name__)

Line = dict[str, Any]
"""Of `metrics.jsonl` or `samples.jsonl`."""

SECONDS_BETWEEN_SAVES = 30 * 60
_TRAINING, _EVALUATION = 0, 1


class Trainer:
    """Trains a method's models on one rank. `run` does it all: plan, `load`, each `step`, export.

    Making one checks all that can be checked without loading weights.
    """

    def __init__(self, config: Config, ranks: Ranks, observer: Observer) -> None:
        if config.run.output is None:
            raise InputError("--output is required.")
        check_installed(config.run.track)
        self.ranks, self.observer = ranks, observer
        self.folder = RunFolder(config.run.output)
        observer.doing("Reading the models and the data")
        self._resume = resume = ResumeState(config, self.folder, ranks)
        self.spec, self.data, self._functions = prepare_job(
            resume.config, ranks, resume.day, resume.trained_tokens, is_legacy=bool(resume.legacy)
        )
        self.config, self.job = self.spec.config, self.spec.job
        self.steps = resume.total_steps(self.data)
        self.spec.method.check_run(self.config.algorithm, self.steps)
        check_target(self.folder.model, self.spec)

        self.metrics, self.profiler = Metrics(), PhaseProfiler(ranks.device)
        self._checkpoints = CheckpointManager(self.folder.checkpoints, ranks)
        self._trackers = Trackers()
        self._done = self._saved = 0
        self._unlogged: tuple[Line, list[Line]] | None = None
        """The metrics and samples of the last step, while its evaluation is still to come."""

    # The run

    def run(self, stop: StopRequest) -> None:
        """Train to the end, from the folder's newest checkpoint if it has one."""
        folder, ranks = self.folder, self.ranks
        self._metadata = self._resume.metadata(self.spec, self.data)
        with folder.minding_space(), ExitStack() as stack:
            ranks.on_leader(lambda: stack.enter_context(folder.locked()))
            ranks.on_leader(lambda: self._resume.check(self.spec, self.data, self._metadata))
            folder.check_shared(ranks)
            if finished := ranks.on_leader(lambda: finished_steps(folder, self.steps)):
                log.info("%s has finished its %d steps already.", folder.path, finished)
                ranks.on_leader(folder.drop_previous_results)
                ranks.on_leader(lambda: None if folder.report.exists() else self._write_report())
                return
            saved = newest_checkpoint(self._checkpoints)
            ranks.on_leader(lambda: check_resumable(folder, saved, self.steps))
            if saved is not None:
                self._done = self._saved = saved.step
                self._unlogged = saved.state["unlogged"]
            stack.callback(self._trackers.close)
            self._attempt(saved, stop)

    def _attempt(self, saved: SavedStep | None, stop: StopRequest) -> None:
        """Out of memory, it raises the error that has the launcher try a tighter plan."""
        retries, failed_peak = self.ranks.on_leader(self.folder.oom_retries.read)
        plan, is_loaded = self._make_plan(failed_peak), False
        try:
            self.load(plan)
            if saved is not None:
                log.info("Resuming from the checkpoint of step %d.", saved.step)
                load_tensors(self.state_tensors(), saved.folder, self.ranks)
                self.load_state_dict(saved.state)
                self._advance(saved.step, self.ranks.on_leader(self.folder.read_metrics))
            is_loaded = True
            self._loop(stop)
            self._export()
            return
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # Only now has the traceback let go of the step's tensors. One rank can still save; of
        # several, the others are waiting inside a collective.
        if is_loaded and self.ranks.size == 1 and self._roll_back():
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
        if self._resume.migration is not None:
            self._checkpoints.amend(self._metadata)
        logged, account = self._done - (self._unlogged is not None), self.data.account()
        ranks.on_leader(lambda: folder.begin(self.config, plan, account, logged))
        options = ranks.on_leader(folder.public_options)
        ranks.on_leader(lambda: self._trackers.open(folder, options, logged))
        hold_allocator_to(plan.hardware, ranks.device)
        return plan

    def _loop(self, stop: StopRequest) -> None:
        every = self.config.run.save_every
        stop.can_wait = True
        self.ranks.on_leader(self.folder.set_results_aside)
        self.observer.started(self._done, self.steps)
        last_save = time.monotonic()
        if self._done == self.steps:
            self._check_finite(keeping=True)
        while self._done < self.steps or self._unlogged:
            step_seconds = self._step_and_log()["step_seconds"]
            late = time.monotonic() + step_seconds - last_save > SECONDS_BETWEEN_SAVES
            stopping, late = map(any, zip(*self.ranks.gather((stop.made, late)), strict=True))
            last = self._done == self.steps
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

    def _step_and_log(self) -> Line:
        """Learning and evaluation fail apart, so a failed evaluation does not cost the update."""
        every = self.config.run.eval_every
        try:
            if self._unlogged is None:
                self._unlogged = self.step(self._done + 1)
                self._done += 1
                self._advance(self._done)
                self.commit()
            line, samples = self._unlogged
            due = self._done == self.steps or (every and self._done % every == 0)
            if due and self.data.held_out:
                line = line | self.evaluate()
                self.commit()
        except RewardError as error:
            if self._roll_back():
                self._save()
            raise RewardError(f"{error} Mend it, and the same command carries on.") from None
        self.ranks.on_leader(lambda: self.folder.append(line, samples))
        self._unlogged = None
        self._advance(self._done, [line])
        self._record_peaks()
        self._trackers.record(line)
        self.observer.stepped(line)
        return line

    def _export(self) -> None:
        folder, ranks, policy = self.folder, self.ranks, self.optimizers["policy"]
        self.observer.doing("Writing the model")
        ranks.on_leader(lambda: folder.announce_export({"step": self._done} | self._metadata))
        with self.profiler.span("save"):
            export_live(self.spec, self.plan, policy, folder, ranks)
        ranks.on_leader(folder.drop_previous_results)
        ranks.on_leader(folder.oom_retries.clear)
        self._record_peaks()
        ranks.on_leader(self._write_report)

    def _record_peaks(self) -> None:
        """The most bytes that each of the plan's phases has taken so far, on any rank."""
        found = self.ranks.gather(dict(self.profiler.phase_bytes))
        peaks = {phase: max(own.get(phase, 0) for own in found) for phase in self.plan.phases}
        self.ranks.on_leader(lambda: self.folder.write_peaks({k: v for k, v in peaks.items() if v}))

    def _write_report(self) -> None:
        try:
            write_report(self.folder)
        except SnugfitError as error:  # the run's work is safe, and must not look like a failure
            log.warning("There is no report. %s", error)

    def _stopped(self) -> StoppedError:
        return StoppedError(f"Stopped after step {self._saved}. The same command carries on.")

    # Loading

    def load(self, plan: Plan) -> None:
        """Load the models as the plan says, and make the method."""
        self.plan = plan
        self.observer.doing("Loading the weights")
        self.models = load_models(self.spec, plan, self.ranks, self.metrics, self.profiler)
        self.sampler = make_sampler(self.spec, self.models, self.metrics)
        self.ranks.wait_for_all()  # on the host, where a slow disk trips no collective's timeout
        context = self._make_context()
        self.method = self.spec.method(self.config.algorithm, context)
        self.context, self.rewards = context, context.rewards
        self.commit()
        if plan.hardware.is_gpu:
            self.warm_up()
        else:  # a host that runs out kills the process, so a warm-up proves nothing there
            allocate_optimizers(self.spec, plan, self.models)

    def warm_up(self) -> None:
        """Prove the plan on the worst case of each phase. This also builds the optimizers."""
        for phase, run in WorstCase(self.spec, self.plan, self.models, self.sampler).phases():
            self.observer.doing(f"Proving the plan: {phase}")
            run()

    def _make_context(self) -> MethodContext:
        spec, job, data, renderer = self.spec, self.job, self.data, self.spec.renderers["policy"]
        language = {k: v for k, v in self.models.items() if isinstance(v, LanguageModel)}
        scalar = {k: v for k, v in self.models.items() if isinstance(v, ScalarModel)}
        rewards = None
        if (options := self.config.rewards) is not None:
            models = make_reward_models(spec, scalar)
            per_epoch = data.training.steps_per_epoch
            progress = Progress(self.steps, per_epoch, job.batch_size, self.ranks)
            rewards = RewardAggregator(
                self._functions, models, options, renderer, self.metrics, progress
            )
        if self.plan.choices.reference == "cached":
            with self.profiler.span("reference"):
                cached = cache_reference(spec, language["policy"], data, self.steps, self.observer)
            stand_in = cast(LanguageModel, cached)
            language |= {role.name: stand_in for role in job.roles if role.is_reference}
        return MethodContext(
            language_models=language,
            scalar_models=scalar,
            critics={r.name: make_critic(spec, r, scalar[r.name]) for r in spec.critic_roles},
            sampler=self.sampler,
            sampling=self.config.sampling,
            stop_ids=renderer.stop_ids,
            rewards=rewards,
            training=data.training,
            pretraining=data.pretraining,
            steps=self.steps,
            response_limit=job.response_tokens,
            row_limit=job.longest(job.policy),
            metrics=self.metrics,
            profiler=self.profiler,
            show_progress=self.observer.doing,
        )

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return optimizers_of(self.models)

    # One step

    def step(self, number: int) -> tuple[Line, list[Line]]:
        """Train on one step's rows. Returns its line of metrics, and its samples."""
        profiler, sampling = self.profiler, self.config.sampling
        with profiler.span(STEP):
            for optimizer in self.optimizers.values():
                optimizer.rate = scheduled_rate(optimizer.options, number, self.steps)
            examples = self.data.training.of_step(number)
            self._seed(_TRAINING, number)
            self.method.step_number = number
            self._advance(number - 1)
            if self.rewards is None:
                self.metrics.count("tokens", Batch(examples).token_count)
            self.method.step(examples)
            samples = (
                self.rewards.end_step(sampling.log_samples) if self.rewards and sampling else []
            )

        line: Line = {"step": number, "loss": None, "grad_norm": None}
        if self.rewards is not None:
            line |= dict.fromkeys(("reward", "kl", "logprob_gap"))
        line |= _finite(self.metrics.take())
        line |= {
            "lr": self.optimizers["policy"].rate,
            "step_seconds": sum(profiler.seconds.values()),
            "peak_bytes": max(self.ranks.gather(profiler.peak_bytes)),
            "planned_bytes": self.plan.peak_bytes,
        }
        other = profiler.seconds.pop(STEP)
        line |= {f"seconds/{k}": v for k, v in (profiler.seconds | {"other": other}).items()}
        return line, [{"step": number} | sample for sample in samples]

    def evaluate(self) -> Line:
        """The held-out rows' metrics, a batch at a time. Each evaluation draws alike."""
        totals, done = Metrics(), 0
        self._seed(_EVALUATION, 0)
        with self.profiler.span("evaluate"):
            for examples in self.data.held_out_batches():
                self.observer.doing("Evaluating", done / len(self.data.held_out))
                weight = self.method.evaluate(examples)
                for name, value in self.metrics.take().items():
                    if name != "tokens":
                        totals.mean(f"eval_{name}", value, weight)
                if self.rewards is not None:
                    self.rewards.forget()
                done += len(examples)
        return _finite(totals.take())

    def _advance(self, done: int, logged: Sequence[Line] = ()) -> None:
        """Tell the reward functions how far the run has come, and its new lines of metrics."""
        if self.rewards is not None:
            self.rewards.progress.advance(done, logged)

    def _seed(self, purpose: int, step: int) -> None:
        """The method's generator, and the global ones, which a user's reward may draw from."""
        key = [self.config.run.seed, purpose, step]
        self.method.rng = np.random.default_rng(key)
        own = int(np.random.default_rng([*key, self.ranks.rank + 1]).integers(1 << 32))
        for seed_with in (random.seed, np.random.seed, torch.manual_seed):
            seed_with(own)

    # A step that fails

    def commit(self) -> None:
        """Mark the point that a failed step rolls back to."""
        try:  # now, and not at the first save, half an hour in
            json.dumps(self.method.state)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The state of {self.config.method} cannot be saved: {error}. "
                "Keep only numbers, strings, lists and dictionaries in it."
            ) from error
        self._committed = (self._count_updates(), deepcopy(self.method.state))

    def _roll_back(self) -> bool:
        """Undo a step that failed. Returns False if it had already changed a weight."""
        updates, self.method.state = self._committed
        for model in self.models.values():
            model.abandon_update()
        return updates == self._count_updates()

    def _count_updates(self) -> int:
        return sum(model.updates for model in self.models.values())

    def _check_finite(self, *, keeping: bool) -> None:
        """The next step would show divergence, but too late if we are `keeping` these weights."""
        for role, optimizer in self.optimizers.items():
            skipped = optimizer.skipped_last_step
            if (skipped or keeping) and has_diverged(self.models[role]):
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

    # Checkpoints

    def state_tensors(self) -> dict[str, Entry]:
        """A checkpoint's tensors, as "role/kind/name". Loading writes into these."""
        optimizers = self.optimizers.items()
        return {f"{role}/{k}": v for role, each in optimizers for k, v in each.entries().items()}

    def state_dict(self) -> dict[str, Any]:
        """The rest of a checkpoint. Data order, rates and random draws follow from the step."""
        return {
            "method": self.method.state,
            "loss_scales": {role: asdict(o.loss_scale) for role, o in self.optimizers.items()},
            "sound_rewards": [function.last_step_was_sound for function in self._functions],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call once `state_tensors` have been loaded."""
        self.method.state = state["method"]
        for function, sound in zip(self._functions, state["sound_rewards"], strict=False):
            function.last_step_was_sound = sound
        for role, optimizer in self.optimizers.items():
            stored = LossScale(**state["loss_scales"][role])
            if stored.dynamic == optimizer.loss_scale.dynamic:
                optimizer.loss_scale = stored
        self.commit()

    def _save(self) -> None:
        if self._saved == self._done:
            return
        self.observer.doing("Saving")
        self.ranks.on_leader(self.folder.flush_logs)
        own = {"precision": self.plan.choices.precision, "unlogged": self._unlogged}
        state = self.state_dict() | self._metadata | own
        with self.profiler.span("save"):
            self._checkpoints.save(self._done, self.state_tensors(), state)
        self._saved = self._done
        self._record_peaks()


def _finite(line: Line) -> Line:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in line.items()}

"""Preparing a job: its tokenizers, data and rewards, all checked before any weight is loaded."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time

import torch

from snugfit.chat.examples import Example
from snugfit.config import Config, SamplingOptions
from snugfit.data.dataset import Examples
from snugfit.data.load import DataLoader, load_data, load_examples
from snugfit.data.overlong import Limits
from snugfit.data.render import Renderer
from snugfit.data.tokenising import Recipe
from snugfit.distributed.ranks import Ranks
from snugfit.errors import InputError
from snugfit.job.adapting import check_adapters, settle_adapter, unlearnt_tokens, with_tokens
from snugfit.job.limits import check_each, check_ids, with_data_limits, with_room_to_score
from snugfit.job.spec import JobSpec, resolve_job
from snugfit.job.vision import with_images_of, with_own_image_tokens, with_unseen_images
from snugfit.models.backbone import Backbone
from snugfit.models.image_processing import image_processor, sees
from snugfit.models.source import ModelSource
from snugfit.models.weights import Checkpoint, weight_paths
from snugfit.rewards.checks import check_rows
from snugfit.rewards.functions import RewardFunction
from snugfit.run_dir.recorded import short_name

log = logging.getLogger(__name__)

_LENGTHS = ("prompt_tokens", "response_tokens")


@dataclass(frozen=True)
class Datasets:
    """A run's tokenised rows."""

    training: DataLoader
    held_out: Examples
    pretraining: DataLoader | None
    batch_size: int
    has_eval_files: bool

    @property
    def trained(self) -> list[Examples]:
        return [loader.examples for loader in (self.training, self.pretraining) if loader]

    @property
    def all_rows(self) -> list[Examples]:
        return [self.training.examples, self.held_out, *self.trained[1:]]

    def account(self) -> list[str]:
        """For each file, how many rows were kept, dropped and cut. It is published."""
        uses = zip(("Training", "Evaluation", "Pretraining"), self.all_rows, strict=False)
        return [
            report.account(f"{use} data `{short_name(name)}`")
            for use, examples in uses
            if use != "Evaluation" or self.has_eval_files
            for name, report in examples.reports
        ]

    def held_out_batches(self) -> Iterator[list[Example]]:
        for start in range(0, len(self.held_out), self.batch_size):
            yield self.held_out[start : start + self.batch_size]

    def fingerprint(self) -> str:
        """Changes with anything in the data that a step could learn from."""
        return "".join(examples.fingerprint() for examples in self.trained)


def prepare_job(
    config: Config,
    ranks: Ranks,
    day: date | None = None,
    trained_tokens: Sequence[int] | None = None,
    *,
    is_legacy: bool = False,
) -> tuple[JobSpec, Datasets, list[RewardFunction]]:
    """Resolve a job, load its tokenizers, rows and rewards, and check each against the others.

    A run that goes on gives the `day` that its templates write, and its `trained_tokens`.
    """
    spec, run = resolve_job(config, is_legacy=is_legacy), config.run
    if not config.data.data and not spec.job.own_prompts:
        raise InputError("--data is required.")
    _check_judging(config)
    trained_tokens = trained_tokens if config.trains else ()
    check_adapters(spec, ranks)
    functions = _reward_functions(spec, ranks)
    spec = spec.with_renderers(_renderers(spec, day))
    renderer = spec.renderers["policy"]

    spec, training, held_out, texts = _read_rows(spec, renderer, ranks)
    if toolkit := spec.toolkit:
        check_each(lambda example: toolkit.check(example.columns), [training, held_out], ranks)
        renderer.turn_parser()
    has_begun = config.trains and trained_tokens is not None
    spec = with_room_to_score(spec, [training, held_out], ranks, has_begun=has_begun)
    spec = with_own_image_tokens(spec, [training, held_out], ranks)
    if config.rewards is not None:
        try:
            for examples in filter(None, (training, held_out)):
                check_rows(examples, functions, config.rewards, spec.job.own_prompts)
        except InputError as error:
            if not is_legacy:
                raise
            # It began before these checks, and may change neither its rows nor its rewards.
            log.warning("This run goes on as it began, though a new one would stop: %s", error)
    if not config.model.random_weights:
        _check_weights(spec)
        if not is_legacy:  # which goes on tied, as it began
            _check_tied_heads(spec)
    loader = DataLoader(training, run.batch_size, run.seed)
    pretraining = DataLoader(texts, run.batch_size, run.seed) if texts else None
    data = Datasets(loader, held_out, pretraining, run.batch_size, bool(config.data.eval_data))
    return settle_adapter(spec, renderer, training, ranks, trained_tokens), data, functions


def resolve_for_plan(config: Config) -> tuple[JobSpec, list[Examples]]:
    """A job that is only planned, and its rows. They are read if its sizes depend on them."""
    spec, data = resolve_job(config), config.data
    if spec.foreign and _has_tokenizers(spec):
        spec = spec.with_renderers(_renderers(spec, None, is_plan=True))
    if not data.data:
        return with_unseen_images(spec), []
    policy = spec.sources["policy"].model
    if not (data.max_prompt_tokens and data.max_response_tokens):
        return _measured_for_plan(spec)
    if sees(policy) and (config.model.tokenizer or policy.has_tokenizer):
        try:
            measured, rows = _measured_for_plan(spec)
        except InputError as error:  # With both limits, the data need not be at hand.
            log.warning("The plan does not go by any images in --data. %s", error)
        else:
            if any(examples.numbers("image_tokens").any() for examples in rows):
                return measured, rows
    return with_unseen_images(spec), []


def _measured_for_plan(spec: JobSpec) -> tuple[JobSpec, list[Examples]]:
    policy = spec.sources["policy"].model
    if not (spec.config.model.tokenizer or policy.has_tokenizer):
        raise InputError(
            f"{policy.name} has no tokenizer files to measure --data with. "
            "Give a --tokenizer, or --max-prompt-tokens and --max-response-tokens."
        )
    alone = Ranks(torch.device("cpu"))
    renderer = policy_renderer(spec, is_plan=True)
    spec, *rows = _read_rows(spec, renderer, alone)
    if any(role.retokenises for role in spec.job.roles) and _has_tokenizers(spec):
        renderers = _renderers(spec, None, is_plan=True)
        spec = with_room_to_score(replace(spec, renderers=renderers), rows[:2], alone)
        spec = with_own_image_tokens(spec, rows[:2], alone)
    spec = with_tokens(spec, unlearnt_tokens(spec, renderer, rows[0]))
    return spec, [examples for examples in rows if examples]


def _has_tokenizers(spec: JobSpec) -> bool:
    """A plan can be made from configs alone."""
    given = {"policy"} if spec.config.model.tokenizer else set()
    return all(spec.sources[role].model.has_tokenizer for role in spec.sources.keys() - given)


def _read_rows(
    spec: JobSpec, renderer: Renderer, ranks: Ranks
) -> tuple[JobSpec, Examples, Examples, Examples]:
    """The job with its limits settled, and its training, held-out and pretraining rows."""
    given, positions = spec.given, spec.positions
    config = replace(spec.config, data=given)
    training, held_out = load_data(config, renderer, positions=positions, tools=spec.tools)
    texts = Examples([])
    if text_files := config.algorithm.pretrain_data:
        # On its own, the second limit is about sampling.
        most = given.max_prompt_tokens, given.max_prompt_tokens and given.max_response_tokens
        recipe = Recipe("responses", Limits(*most, given.overlong, positions))
        texts = load_examples(text_files, recipe, renderer)
    spec = with_data_limits(spec, [training, held_out], texts)
    prompt, response = (math.ceil(training.numbers(name).mean()) for name in _LENGTHS)
    per_epoch = math.ceil(len(training) / config.run.batch_size)
    repeats = spec.job.repeats_rows or (config.run.steps or 1) > per_epoch
    spec = spec.with_job(mean_tokens=(prompt, response), repeats_rows=repeats)
    spec = with_images_of(spec, [training, held_out, texts])
    check_ids(spec, renderer, [training, held_out, texts], ranks)
    return spec, training, held_out, texts


def _check_judging(config: Config) -> None:
    """Refuse the options for judging a run that would have nothing to act on."""
    run, sampling = config.run, config.sampling
    given: dict[str, object] = {"eval-every": run.eval_every, "keep-best": run.keep_best}
    if sampling is not None:
        given |= {"eval-samples": sampling.eval_samples}
        given |= {"eval-temperature": sampling.eval_temperature}
        if sampling.pass_reward != SamplingOptions.pass_reward and not sampling.eval_samples:
            raise InputError("--pass-reward needs --eval-samples.")
    for name, value in given.items():
        if value is not None and config.trains and not config.data.holds_out:
            raise InputError(f"--{name} needs --eval-data or --eval-fraction.")
    if run.patience and not run.eval_every:
        raise InputError("--patience counts evaluations, so it needs --eval-every.")


def _reward_functions(spec: JobSpec, ranks: Ranks) -> list[RewardFunction]:
    method, rewards, sampling = spec.config.method, spec.config.rewards, spec.config.sampling
    if rewards is None or sampling is None:
        return []
    shaping = rewards.score_clip, rewards.missing_stop_penalty, rewards.overlong_buffer
    if any(shaping) and not spec.config.algorithm.needs_rewards:
        raise InputError(f"{method} learns from no reward, so there is none to clip or penalise.")
    own = spec.toolkit.rewards(rewards.reward_timeout) if spec.toolkit else ()
    functions = [*rewards.reward, *own]
    if not (rewards.is_given or functions) and spec.config.algorithm.needs_rewards:
        raise InputError(f"{method} needs a --reward FILE.py:FUNCTION or a --reward-model.")
    if not (rewards.is_given or functions) and sampling.pass_reward != SamplingOptions.pass_reward:
        raise InputError("--pass-reward needs a --reward or a --reward-model.")
    if spec.job.truncates_sampling and spec.config.trains:
        log.warning(
            "With --top-k or --top-p, samples no longer follow the policy that is trained. "
            "The gradient and the reported KL are biased."
        )
    return [RewardFunction(given, rewards.reward_timeout, ranks) for given in functions]


def policy_renderer(spec: JobSpec, day: date | None = None, *, is_plan: bool = False) -> Renderer:
    config, policy = spec.config, spec.sources["policy"].model
    tokenizer = policy.load_tokenizer(config.model.tokenizer)
    stop_ids = policy.stop_ids()
    for token in config.sampling.stop_token if config.sampling else ():
        ids = tokenizer.encode(token, add_special_tokens=False)
        known = tokenizer.get_vocab().get(token)
        if known is None and (len(ids) != 1 or ids[0] == tokenizer.unk_token_id):
            raise InputError(f"--stop-token {token!r} is not one token of the tokenizer.")
        stop_ids.append(ids[0] if known is None else known)
    template, variables = config.data.chat_template, config.data.template_variables
    return Renderer(
        tokenizer,
        stop_ids,
        template,
        template_kwargs=variables,
        now=_start_of(day),
        calls_tools=bool(spec.tools),
        images=image_processor(policy, tokenizer, config, is_plan=is_plan),
    )


def _start_of(day: date | None) -> datetime:
    return datetime.combine(day or date.today(), time())


def _renderers(spec: JobSpec, day: date | None, *, is_plan: bool = False) -> dict[str, Renderer]:
    policy, is_random = spec.sources["policy"].model, spec.config.model.random_weights
    renderers = dict.fromkeys(spec.sources, policy_renderer(spec, day, is_plan=is_plan))
    for role, source in spec.sources.items():
        model = source.model
        if model.location != policy.location and (not is_random or model.has_tokenizer):
            tokenizer, now = model.load_tokenizer(), _start_of(day)
            images = image_processor(model, tokenizer, spec.config, is_plan=is_plan)
            renderers[role] = Renderer(tokenizer, model.stop_ids(), now=now, images=images)
        _check_vocabulary(model, renderers[role])
    return renderers


def _check_vocabulary(model: ModelSource, renderer: Renderer) -> None:
    size, tokens = model.config.vocab_size, len(renderer.tokenizer)
    # Some releases add a special token or two that the model never got a row for.
    if tokens > size and max([renderer.tokenizer.vocab_size - 1, *renderer.stop_ids]) >= size:
        raise InputError(f"The tokenizer has {tokens} tokens, but {model.name} knows only {size}.")


def _check_tied_heads(spec: JobSpec) -> None:
    for trunk in spec.job.trunks("live"):
        if trunk.language_head and trunk.shape.tied:
            model = spec.sources[trunk.name].model
            Checkpoint(model, Backbone(model.config, torch.float32)).check_tied()


def _check_weights(spec: JobSpec) -> None:
    """Each model has weight files, and a frozen one that scores has a head among them."""
    for role in spec.job.roles:
        model = spec.sources[role.name].model
        weight_paths(model.base)
        if role.head != "scalar":
            continue
        name, head = model.name, spec.stored_head(role)
        if head is None and not role.trained:
            raise InputError(f"{name} has no reward head. Train one with `snugfit train reward`.")
        if head is not None and head.shape != (1, role.shape.head_width):
            raise InputError(f"The head of {name} is {list(head.shape)}, not one score.")

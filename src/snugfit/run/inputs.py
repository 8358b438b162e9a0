"""Tokenizers, data and rewards: everything that can be wrong before any weight is loaded."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time

import torch
from torch import Tensor

from snugfit.config import Config
from snugfit.data.collection import Examples
from snugfit.data.examples import Example
from snugfit.data.load import load_data, load_examples
from snugfit.data.order import BatchOrder
from snugfit.data.render import Renderer
from snugfit.engine.ranks import Ranks
from snugfit.errors import InputError
from snugfit.models.source import ModelSource
from snugfit.models.weights import stored_score_head, weight_paths
from snugfit.rewards.checks import check_rows
from snugfit.rewards.functions import RewardFunction
from snugfit.run.adapting import check_adapters, settle_adapter, unlearnt_tokens, with_tokens
from snugfit.run.casting import Casting, cast_models
from snugfit.run.limits import with_data_limits, with_room_to_score
from snugfit.run.published import short_name
from snugfit.run.row_checks import check_ids

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rows:
    """Examples, and the order in which steps take them."""

    examples: Examples
    order: BatchOrder

    def of_step(self, step: int) -> list[Example]:
        return [self.examples[index] for index in self.order.rows(step)]


@dataclass(frozen=True)
class Inputs:
    casting: Casting
    """With what the tokenizers and the rows have settled, such as the limits."""
    renderers: dict[str, Renderer]
    """By role."""
    heads: dict[str, Tensor]
    """The stored heads of reward models and critics, by role."""
    training: Rows
    held_out: Examples
    texts: Rows | None
    functions: Sequence[RewardFunction]
    steps: int
    batch_size: int

    @property
    def critic_retokenises(self) -> bool:
        return _critic_retokenises(self.renderers)

    @property
    def all_rows(self) -> list[Examples]:
        texts = [self.texts.examples] if self.texts else []
        return [self.training.examples, self.held_out, *texts]

    def account(self) -> list[str]:
        """For each file, how many rows were kept, dropped and cut. It is published."""
        uses = {
            "Training": self.training.examples,
            "Evaluation": self.held_out if self.casting.given.eval_data else None,
            "Pretraining": self.texts.examples if self.texts else None,
        }
        return [
            report.account(f"{use} data `{short_name(name)}`")
            for use, examples in uses.items()
            if examples is not None
            for name, report in examples.reports
        ]

    def held_out_batches(self) -> Iterator[list[Example]]:
        rows = range(len(self.held_out))
        for start in rows[:: self.batch_size]:
            yield [self.held_out[row] for row in rows[start : start + self.batch_size]]

    def fingerprint(self) -> str:
        """Changes with anything in the data that a step could learn from."""
        both = filter(None, (self.training, self.texts))
        return "".join(rows.examples.fingerprint() for rows in both)


def read_inputs(
    casting: Casting,
    ranks: Ranks,
    day: date | None = None,
    trained_tokens: Sequence[int] | None = None,
    *,
    is_legacy: bool = False,
) -> Inputs:
    """A run that goes on gives the `day` that its templates write, and its `trained_tokens`."""
    config = casting.config
    algorithm, run = config.algorithm, config.run
    if not config.data.data:
        raise InputError("--data is required.")
    if run.eval_every and not config.data.holds_out:
        raise InputError("--eval-every needs --eval-data or --eval-fraction.")
    check_adapters(casting, ranks)
    functions = _reward_functions(casting, ranks)
    renderers = _renderers(casting, day)
    casting = casting.with_retokenising_critic(_critic_retokenises(renderers))

    def ordered(examples: Examples) -> Rows:
        return Rows(examples, BatchOrder(len(examples), run.batch_size, run.seed))

    casting, kept, held_out, text_rows = _read_rows(casting, renderers["policy"], ranks)
    has_begun = trained_tokens is not None
    casting = with_room_to_score(casting, renderers, [kept, held_out], ranks, has_begun=has_begun)
    training, texts = ordered(kept), ordered(text_rows) if text_rows else None
    if config.rewards is not None:
        try:
            for examples in filter(None, (kept, held_out)):
                check_rows(examples, functions, config.rewards)
        except InputError as error:
            if not is_legacy:
                raise
            # It began before these checks, and may change neither its rows nor its rewards.
            log.warning("This run goes on as it began, though a new one would stop: %s", error)

    steps = run.steps or math.ceil((run.epochs or 1) * training.order.steps_per_epoch)
    if getattr(algorithm, "critic_warmup_steps", 0) >= steps:
        log.warning(
            "--critic-warmup-steps covers all %d steps, so the policy learns nothing.", steps
        )
    heads = {} if config.model.random_weights else _stored_heads(casting)
    casting = settle_adapter(casting, renderers["policy"], kept, ranks, trained_tokens)
    return Inputs(
        casting, renderers, heads, training, held_out, texts, functions, steps, run.batch_size
    )


def cast_for_plan(config: Config) -> tuple[Casting, list[Examples]]:
    """A job that is only planned, and its rows. They are read if a limit depends on them."""
    casting, data = cast_models(config), config.data
    if not data.data or (data.max_prompt_tokens and data.max_response_tokens):
        return casting, []
    policy = casting.sources["policy"].model
    if not (config.model.tokenizer or policy.has_tokenizer):
        raise InputError(
            f"{policy.name} has no tokenizer files to measure --data with. "
            "Give a --tokenizer, or --max-prompt-tokens and --max-response-tokens."
        )
    alone = Ranks(torch.device("cpu"))
    renderer = policy_renderer(casting)
    casting, *rows = _read_rows(casting, renderer, alone)
    sources = casting.sources.values()
    if casting.reward_roles and all(source.model.has_tokenizer for source in sources):
        casting = with_room_to_score(casting, _renderers(casting, None), rows[:2], alone)
    casting = with_tokens(casting, unlearnt_tokens(casting, renderer, rows[0]))
    return casting, [examples for examples in rows if examples]


def _read_rows(
    casting: Casting, renderer: Renderer, ranks: Ranks
) -> tuple[Casting, Examples, Examples, Examples]:
    """The job with its limits settled, and its training, held-out and pretraining rows."""
    given, positions = casting.given, casting.positions
    config = replace(casting.config, data=given)
    training, held_out = load_data(config, renderer, positions=positions)
    texts = Examples([])
    if text_files := getattr(config.algorithm, "pretrain_data", ()):
        texts = load_examples(
            text_files,
            "responses",
            renderer,
            max_prompt_tokens=given.max_prompt_tokens,
            # On its own, this one is about sampling.
            max_response_tokens=given.max_prompt_tokens and given.max_response_tokens,
            positions=positions,
            overlong=given.overlong,
        )
    casting = with_data_limits(casting, [training, held_out], texts)
    job = replace(casting.job, mean_tokens=_mean_tokens(training))
    if (config.run.steps or 1) > math.ceil(len(training) / config.run.batch_size):
        job = replace(job, repeats_rows=True)
    casting = replace(casting, job=job)
    check_ids(casting, renderer, [training, held_out, texts], ranks)
    return casting, training, held_out, texts


def _mean_tokens(examples: Examples) -> tuple[int, int]:
    prompt, response = (examples.numbers(name) for name in ("prompt_tokens", "response_tokens"))
    return math.ceil(prompt.mean()), math.ceil(response.mean())


def _critic_retokenises(renderers: dict[str, Renderer]) -> bool:
    policy, critic = renderers["policy"], renderers.get("critic")
    return critic is not None and critic.tokenizer.get_vocab() != policy.tokenizer.get_vocab()


def _reward_functions(casting: Casting, ranks: Ranks) -> list[RewardFunction]:
    config = casting.config
    if config.rewards is None:
        return []
    if not config.rewards.reward and not config.rewards.reward_model:
        raise InputError(f"{config.method} needs a --reward FILE.py:FUNCTION or a --reward-model.")
    if casting.job.truncates_sampling:
        log.warning(
            "With --top-k or --top-p, samples no longer follow the policy that is trained. "
            "The gradient and the reported KL are biased."
        )
    return [
        RewardFunction(given, config.rewards.reward_timeout, ranks)
        for given in config.rewards.reward
    ]


def policy_renderer(casting: Casting, day: date | None = None) -> Renderer:
    config, policy = casting.config, casting.sources["policy"].model
    tokenizer = policy.load_tokenizer(config.model.tokenizer)
    stop_ids = policy.stop_ids()
    for token in config.sampling.stop_token if config.sampling else ():
        ids = tokenizer.encode(token, add_special_tokens=False)
        known = tokenizer.get_vocab().get(token)
        if known is None and (len(ids) != 1 or ids[0] == tokenizer.unk_token_id):
            raise InputError(f"--stop-token {token!r} is not one token of the tokenizer.")
        stop_ids.append(ids[0] if known is None else known)
    template, variables = config.data.chat_template, config.data.template_variables
    return Renderer(tokenizer, stop_ids, template, template_kwargs=variables, now=_start_of(day))


def _start_of(day: date | None) -> datetime:
    return datetime.combine(day or date.today(), time())


def _renderers(casting: Casting, day: date | None) -> dict[str, Renderer]:
    config, policy = casting.config, casting.sources["policy"].model
    shared = policy_renderer(casting, day)
    renderers = {}
    for role, source in casting.sources.items():
        model = source.model
        borrows = model.location == policy.location or (
            config.model.random_weights and not model.has_tokenizer
        )
        renderers[role] = (
            shared
            if borrows
            else Renderer(model.load_tokenizer(), model.stop_ids(), now=_start_of(day))
        )
        _check_vocabulary(model, renderers[role])
    return renderers


def _check_vocabulary(model: ModelSource, renderer: Renderer) -> None:
    size, tokens = model.config.vocab_size, len(renderer.tokenizer)
    # Some releases add a special token or two that the model never got a row for.
    if tokens > size and (
        renderer.tokenizer.vocab_size > size or max(renderer.stop_ids, default=0) >= size
    ):
        raise InputError(f"The tokenizer has {tokens} tokens, but {model.name} knows only {size}.")


def _stored_heads(casting: Casting) -> dict[str, Tensor]:
    heads = {}
    for role in casting.job.roles:
        model, adapter = casting.sources[role.name].model, casting.adapters.get(role.name)
        weight_paths(model.base)
        if role.head != "scalar":
            continue
        head = adapter.score_head() if adapter else None
        head = stored_score_head(model.base) if head is None else head
        if head is None and not role.trained:
            raise InputError(
                f"{model.name} has no reward head. Train one with `snugfit train reward`."
            )
        if head is not None:
            if head.shape != (1, role.shape.head_width):
                raise InputError(f"The head of {model.name} is {list(head.shape)}, not one score.")
            heads[role.name] = head
    return heads

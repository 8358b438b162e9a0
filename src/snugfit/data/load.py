"""From the data options to each step's examples, with an account of the rows left out or cut."""

import logging
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from snugfit.chat.examples import Example, Tools
from snugfit.config import DEFAULT_TOKEN_LIMIT, Config
from snugfit.config.values import RowsInMemory, closest
from snugfit.data.caching import tokenised
from snugfit.data.dataset import Examples, Report
from snugfit.data.overlong import Limits
from snugfit.data.render import Renderer
from snugfit.data.splits import stage_range
from snugfit.data.tokenising import NO_PROMPT, Recipe
from snugfit.errors import InputError
from snugfit.readers.rows import IGNORE, Renames, folded, parse_renames
from snugfit.readers.sources import Entry, Source, find_source

logger = logging.getLogger(__name__)


class DataLoader:
    """The examples of each step, shuffled anew each epoch. A resume needs no state of it."""

    def __init__(self, examples: Examples, batch_size: int, seed: int) -> None:
        self.examples, self._batch_size, self._seed = examples, batch_size, seed
        self.steps_per_epoch = math.ceil(len(examples) / batch_size)

    def rows(self, step: int) -> list[int]:
        """Indices of the rows of `step`, which counts from 1. An epoch's last may be short."""
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        first = batch * self._batch_size
        return _shuffled(len(self.examples), self._seed, epoch)[first : first + self._batch_size]

    def of_step(self, step: int) -> list[Example]:
        """Their images are decoded from now on, and then those of the next step."""
        self.examples.decode_ahead(row for each in (step, step + 1) for row in self.rows(each))
        return [self.examples[index] for index in self.rows(step)]

    def neighbours(self, step: int) -> list[Example | None]:
        """For each row of a step, the one before it in its batch of the first epoch, if any."""
        pairs = ((row, int(self._before[row])) for row in self.rows(step))
        return [None if other == row else self.examples[other] for row, other in pairs]

    @cached_property
    def _before(self) -> np.ndarray:
        indices = np.empty(len(self.examples), np.int64)
        for rows in map(self.rows, range(1, self.steps_per_epoch + 1)):
            indices[rows] = np.roll(rows, 1)
        return indices


@lru_cache(maxsize=4)
def _shuffled(row_count: int, seed: int, epoch: int) -> list[int]:
    # Seeding with the sum would give one run's second epoch to the next seed as its first.
    return random.Random(f"{seed}/{epoch}").sample(range(row_count), row_count)


def load_data(
    config: Config, renderer: Renderer, *, positions: int | None = None, tools: Tools = ()
) -> tuple[Examples, Examples]:
    """A job's training and held-out examples. `positions` is the most that its models can take."""
    options, algorithm = config.data, config.algorithm
    has_environment = bool(config.episodes and config.episodes.environment)
    if has_environment and config.run.steps and not options.data:
        options = replace(options, data=(RowsInMemory([NO_PROMPT] * config.run.batch_size),))
    if not options.data:
        alternative = " or --steps" if has_environment and config.trains else ""
        raise InputError(f"--data{alternative} is required.")
    if positions and algorithm.rows == "prompts":  # a prompt is cut to leave its completion room
        positions -= options.with_limits(positions).max_response_tokens or 0
    most = options.max_prompt_tokens, options.max_response_tokens
    limits = Limits(*most, options.overlong, positions)
    recipe = Recipe(
        algorithm.rows,
        limits,
        algorithm.head == "scalar",
        parse_renames(options.columns),
        tools=tools,
        has_environment=has_environment,
    )
    staged = replace(recipe, stage=stage_range(options.stage_shares, recipe.kind))
    is_all_held_out = not (config.trains or options.holds_out)
    training = load_examples(options.data, staged, renderer, held_out=is_all_held_out)
    held_out = training if is_all_held_out else Examples([])
    if options.eval_data:
        held_out = load_examples(options.eval_data, recipe, renderer, held_out=True)
    elif options.eval_fraction:
        training, held_out = training.split(options.eval_fraction, has_environment)
        logger.info("Held out %d rows; %d are left to train on.", len(held_out), len(training))

    ignored = tuple(pair for pair in recipe.renames if pair[0] == IGNORE)
    _check_renames(ignored, training.reports + held_out.reports)
    has_images = any(some.numbers("image_tokens").any() for some in (training, held_out))
    if options.max_image_tokens and not has_images:
        logger.warning("The rows have no images for --max-image-tokens to scale.")
    has_conversations = any(report.conversations for _, report in training.reports)
    if (options.chat_template or options.chat_template_kwargs) and not has_conversations:
        flag = "--chat-template" if options.chat_template else "--chat-template-kwargs"
        logger.warning("The rows are plain strings, which %s is not applied to.", flag)
    elif options.chat_template == "chatml" and "<|im_end|>" not in renderer.tokenizer.get_vocab():
        logger.warning(
            "The tokenizer has no <|im_end|>, so ChatML's control tokens are spelt out as text, "
            "before the model's own stop token. --chat-template tulu needs no such token."
        )
    return training, held_out


def load_examples(
    sources: Sequence[Entry], recipe: Recipe, renderer: Renderer, held_out: bool = False
) -> Examples:
    """`held_out` takes the test split of a source that has several, and not the training split."""
    found = [find_source(entry, held_out=held_out) for entry in sources]
    examples = _examples(found, recipe, renderer)
    if recipe.kind == "responses" and (summed := _with_both(recipe.limits, examples)):
        examples = _examples(found, replace(recipe, limits=summed), renderer)
    reports = examples.reports
    for name, report in reports:
        logger.info("%s", report.summary(name))
    warnings = [warning for name, report in reports for warning in report.warnings(name)]
    if not examples:
        if any(report.other_stages for _, report in reports):
            warnings.append("--stage-shares leaves none for this method.")
        names = ", ".join(source.name for source in found) or "the data"
        causes = warnings or [f"There are no rows in {names}."]
        raise InputError(" ".join(["No rows are left to use.", *causes]))
    if not held_out:
        _check_renames(tuple(pair for pair in recipe.renames if pair[0] != IGNORE), reports)
    for warning in warnings:
        logger.warning("%s", warning)
    return examples


def _with_both(limits: Limits, examples: Examples) -> Limits | None:
    """A whole text is held to the sum of the limits, so one that is given needs the other.

    None if no row is over that sum.
    """
    given = limits.prompt or limits.response
    if not given or not examples or (limits.prompt and limits.response):
        return None
    longest = int(examples.numbers("response_tokens" if limits.prompt else "prompt_tokens").max())
    room = limits.positions - given if limits.positions else DEFAULT_TOKEN_LIMIT
    other = max(longest, min(DEFAULT_TOKEN_LIMIT, room))
    both = replace(limits, prompt=limits.prompt or other, response=limits.response or other)
    return both if examples.lengths().max() > both.total else None


def _examples(found: Sequence[Source], recipe: Recipe, renderer: Renderer) -> Examples:
    """Each source's first rows, as many as it asks for."""
    stores = []
    for name, parts, wanted, fraction in found:
        left = wanted
        if fraction is not None and fraction < 1:
            rows = (part.rows(recipe.known_columns, lambda _: None) for part in parts)
            left = max(1, round(fraction * sum(1 for some in rows for _ in some)))
        for part in parts:
            if left != 0:
                stores.append((part.name, store := tokenised(part, left, recipe, renderer)))
                left = left and left - store.report.read
        if wanted and left:
            raise InputError(f"{name} has {wanted - left} rows, not rows={wanted}.")
    return Examples(stores, processor=renderer.images)


def _check_renames(renames: Renames, named: Sequence[tuple[str, Report]]) -> None:
    """A mapping that does nothing would leave some other column to be trained on."""
    reports = [report for _, report in named]
    present = {folded(column): column for report in reports for column in report.columns}
    for ours, theirs in renames:
        option = f"--columns {ours}={theirs}"
        if folded(theirs) not in present:
            hint = closest(theirs, present.values()) or f" It has {', '.join(present.values())}."
            raise InputError(f"{option}: the data has no column {theirs!r}.{hint}")
        if not any(ours in report.used for report in reports):
            layouts = " and ".join(dict.fromkeys(n for report in reports for n in report.layouts))
            raise InputError(f"{option}: the rows are read as {layouts}, which has no {ours!r}.")

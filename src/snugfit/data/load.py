"""From the data options to each step's examples, with an account of the rows left out or cut."""

import logging
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial

import numpy as np

from snugfit.chat.examples import Example
from snugfit.config import DEFAULT_TOKEN_LIMIT, Config, Overlong, RowKind
from snugfit.config.values import RowsInMemory, closest
from snugfit.data.caching import tokenised
from snugfit.data.dataset import Examples, Report, Store
from snugfit.data.overlong import Limits
from snugfit.data.render import Renderer
from snugfit.data.splits import stage_range
from snugfit.data.tokenising import Recipe
from snugfit.errors import InputError
from snugfit.readers.rows import IGNORE, Renames, folded, parse_renames
from snugfit.readers.sources import Source, find_source

logger = logging.getLogger(__name__)


class BatchOrder:
    """A fresh shuffle each epoch. It follows from the arguments, so a resume needs no state."""

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        self.steps_per_epoch = math.ceil(rows / batch_size)
        self._row_count = rows
        self._batch_size = batch_size
        self._seed = seed

    def rows(self, step: int) -> list[int]:
        """Indices of the rows of `step`, which counts from 1. An epoch's last may be short."""
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        first = batch * self._batch_size
        return _shuffled(self._row_count, self._seed, epoch)[first : first + self._batch_size]


class DataLoader(BatchOrder):
    """The examples of each step."""

    def __init__(self, examples: Examples, batch_size: int, seed: int) -> None:
        super().__init__(len(examples), batch_size, seed)
        self.examples = examples

    def of_step(self, step: int) -> list[Example]:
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
    config: Config, renderer: Renderer, *, positions: int | None = None
) -> tuple[Examples, Examples]:
    """A job's training and held-out examples. `positions` is the most that its models can take."""
    options, algorithm = config.data, config.algorithm
    if not options.data:
        raise InputError("--data is required.")
    if positions and algorithm.rows == "prompts":  # a prompt is cut to leave its completion room
        positions -= options.with_limits(positions).max_response_tokens or 0
    load = partial(
        load_examples,
        kind=algorithm.rows,
        renderer=renderer,
        max_prompt_tokens=options.max_prompt_tokens,
        max_response_tokens=options.max_response_tokens,
        positions=positions,
        for_scoring=algorithm.head == "scalar",
        overlong=options.overlong,
        columns=options.columns,
    )
    training, held_out = load(options.data, stage_shares=options.stage_shares), Examples([])
    if options.eval_data:
        held_out = load(options.eval_data, held_out=True)
    elif options.eval_fraction:
        training, held_out = training.split(options.eval_fraction)
        logger.info("Held out %d rows; %d are left to train on.", len(held_out), len(training))

    ignored = tuple(pair for pair in parse_renames(options.columns) if pair[0] == IGNORE)
    _check_renames(ignored, training.reports + held_out.reports)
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
    sources: Sequence[str | RowsInMemory],
    kind: RowKind,
    renderer: Renderer,
    *,
    max_prompt_tokens: int | None = None,
    max_response_tokens: int | None = None,
    positions: int | None = None,
    for_scoring: bool = False,
    overlong: Overlong = "drop",
    columns: Sequence[str] = (),
    stage_shares: Sequence[float] = (),
    held_out: bool = False,
) -> Examples:
    """`for_scoring` tokenises pairs as a reward model will see them once it is trained.

    `held_out` takes the test split of a source that has several, and not the training split.
    """
    limits = Limits(max_prompt_tokens, max_response_tokens, overlong, positions)
    recipe = Recipe(
        kind, limits, for_scoring, parse_renames(columns), stage_range(stage_shares, kind)
    )
    found = [find_source(entry, held_out=held_out) for entry in sources]
    examples = _examples(found, recipe, renderer)
    if kind == "responses" and (summed := _with_both(limits, examples)):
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


def _examples(found: Sequence[Source], recipe: Recipe, renderer: Renderer) -> Examples:
    return Examples([store for source in found for store in _stores(source, recipe, renderer)])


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


def _stores(source: Source, recipe: Recipe, renderer: Renderer) -> Iterator[tuple[str, Store]]:
    """The source's first rows, as many as it asks for."""
    wanted = source.rows
    if source.fraction is not None and source.fraction < 1:
        rows = (part.rows(recipe.known_columns, lambda _: None) for part in source.parts)
        wanted = max(1, round(source.fraction * sum(1 for some in rows for _ in some)))
    left = wanted
    for part in source.parts:
        if left == 0:
            return
        store = tokenised(part, left, recipe, renderer)
        left = None if left is None else left - store.report.read
        yield part.name, store
    if source.rows and left:
        raise InputError(f"{source.name} has {source.rows - left} rows, not rows={source.rows}.")


def _check_renames(renames: Renames, named: Sequence[tuple[str, Report]]) -> None:
    """A mapping that does nothing would leave some other column to be trained on."""
    reports = [report for _, report in named]
    present = {folded(column): column for report in reports for column in report.columns}
    for ours, theirs in renames:
        if folded(theirs) not in present:
            hint = closest(theirs, present.values()) or f" It has {', '.join(present.values())}."
            raise InputError(f"--columns {ours}={theirs}: the data has no column {theirs!r}.{hint}")
        if not any(ours in report.used for report in reports):
            layouts = " and ".join(dict.fromkeys(n for report in reports for n in report.layouts))
            raise InputError(
                f"--columns {ours}={theirs}: the rows are read as {layouts}, which has no {ours!r}."
            )

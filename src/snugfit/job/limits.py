"""Fitting the rows to the models, before their weights are loaded.

Token limits that were not given come from the rows, so that none is lost. Each row is then checked
against every model that will read it.
"""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from snugfit.chat.examples import Example
from snugfit.config import DEFAULT_TOKEN_LIMIT
from snugfit.config.load import flag
from snugfit.data.dataset import Examples
from snugfit.data.render import Renderer
from snugfit.distributed.ranks import Ranks
from snugfit.errors import InputError
from snugfit.job.spec import JobSpec
from snugfit.models.source import ModelSource
from snugfit.planner.plan import Plan, Suggestion

log = logging.getLogger(__name__)

_FEWEST_SAMPLED = 128
"""Long prompts may shorten the default for completions to this, or to an eighth of the model."""


def with_data_limits(spec: JobSpec, rows: Sequence[Examples], texts: Examples) -> JobSpec:
    """`rows` are the training and held-out rows, and `texts` PPO's pretraining rows."""
    given, positions = spec.given, spec.positions
    prompt, response = given.max_prompt_tokens, given.max_response_tokens
    if prompt and response:
        return spec
    whole = [texts] if spec.job.online else rows
    if spec.job.online:
        prompt, response = _for_sampling(spec, rows)
        if spec.job.own_prompts and not given.max_prompt_tokens:  # room for what `reset` adds
            prompt = min(prompt + DEFAULT_TOKEN_LIMIT, (positions or sys.maxsize) - response)
    else:
        prompt = prompt or _longest(rows, "prompt_tokens")
        response = response or max(_longest(rows, "response_tokens"), _longest(rows) - prompt)
    _check_positions(spec, whole, 0)
    prompt = max(prompt, _longest(whole) - response)

    # Every row fits, though the longest prompt and the longest response may not fit together.
    planned_prompt = min(prompt, positions - response) if positions else prompt
    spec = spec.with_job(prompt_tokens=planned_prompt, response_tokens=response)
    # The options get the limits only if giving them would make the same run.
    if planned_prompt == prompt and not texts:
        given = replace(given, max_prompt_tokens=prompt, max_response_tokens=response)
    return replace(spec, config=replace(spec.config, data=given))


def with_room_to_score(
    spec: JobSpec, rows: Sequence[Examples], ranks: Ranks, *, has_begun: bool = False
) -> JobSpec:
    """A reward model must see all of a text, so it too bounds the default for completions."""
    given, job, data = spec.given.max_response_tokens, spec.job, spec.config.data
    judges = (role.shape.positions for role in spec.reward_roles)
    needed = given or min(job.response_tokens, _fewest_sampled(*filter(None, judges)))
    room = min(_rooms(spec, rows, ranks, 0 if has_begun else needed), default=job.response_tokens)
    if given or room >= job.response_tokens:
        return spec
    log.info("The longest prompt leaves completions %d tokens in the reward model.", room)
    data = replace(data, max_response_tokens=data.max_response_tokens and room)
    return replace(spec.with_job(response_tokens=room), config=replace(spec.config, data=data))


def explained(plan: Plan, spec: JobSpec, rows: Sequence[Examples]) -> Plan:
    """A refusal says which row set the lengths, and a shorter limit says what it would lose."""
    given, job = spec.given, spec.job
    if plan.fits or not rows or (given.max_prompt_tokens and given.max_response_tokens):
        return plan
    examples = max(rows, key=lambda some: _longest([some]))
    longest = examples.place(int(examples.lengths().argmax()))
    note = f" The limits come from the data, whose longest row has {_longest(rows)} tokens"
    planned = {"max_prompt_tokens": job.prompt_tokens, "max_response_tokens": job.response_tokens}

    def with_both_limits(suggestion: Suggestion) -> Suggestion:
        """The plan was checked with the other limit as it is, so that one is named too."""
        others = {name: size for name, size in planned.items() if name not in suggestion.options}
        if len(others) == len(planned):
            return suggestion
        flags = "".join(f" with {flag(name)} {size}" for name, size in others.items())
        loses = not job.online or "max_prompt_tokens" in suggestion.options
        loss = ", which drops longer rows unless --overlong cuts them" if loses else ""
        return Suggestion(suggestion.text + flags + loss, {**suggestion.options, **others})

    notes = (f"{''.join(plan.notes)}{note} ({longest}).",)
    return replace(plan, notes=notes, suggestions=tuple(map(with_both_limits, plan.suggestions)))


def _for_sampling(spec: JobSpec, rows: Sequence[Examples]) -> tuple[int, int]:
    given, positions = spec.given, spec.positions
    if given.max_prompt_tokens:
        return spec.job.prompt_tokens, spec.job.response_tokens
    prompt, response = _longest(rows), given.max_response_tokens
    if response or not positions:
        _check_positions(spec, rows, response or 0)
        return prompt, response or DEFAULT_TOKEN_LIMIT
    _check_positions(spec, rows, _fewest_sampled(positions))
    if positions - prompt < DEFAULT_TOKEN_LIMIT:
        log.info("The longest prompt leaves completions %d tokens.", positions - prompt)
    return prompt, min(DEFAULT_TOKEN_LIMIT, positions - prompt)


def _fewest_sampled(*positions: int) -> int:
    return max(1, min([_FEWEST_SAMPLED, *(each // 8 for each in positions)]))


def _check_positions(spec: JobSpec, rows: Sequence[Examples], sampled: int) -> None:
    """`sampled` tokens must fit after each row."""
    positions = spec.positions or np.inf
    over = [(some, np.flatnonzero(some.lengths() + sampled > positions)) for some in rows]
    if not (count := sum(len(indices) for _, indices in over)):
        return
    first = next(some.place(int(indices[0])) for some, indices in over if len(indices))
    fault = f"leaves no room for {sampled} sampled tokens in" if sampled else "is longer than"
    more = f", and so {'do' if sampled else 'are'} {count - 1} more" if count > 1 else ""
    choices = [
        f"Give --max-prompt-tokens and --max-response-tokens that add up to at most {positions}, "
        "which drops longer rows",
        "Give --overlong keep_start or keep_end, which cuts them",
        *(["Give a lower --max-response-tokens"] if sampled else []),
        "Shorten those rows, or use a model with more positions",
    ]
    raise InputError(
        f"{first} {fault} the {positions} positions of {spec.shortest_model.name}{more}. "
        "Choose one:" + "".join(f"\n  - {choice}" for choice in choices)
    )


def _longest(rows: Sequence[Examples], part: str | None = None) -> int:
    lengths = (some.numbers(part) if part else some.lengths() for some in rows)
    return max((int(each.max(initial=0)) for each in lengths), default=0)


def check_ids(spec: JobSpec, renderer: Renderer, rows: Sequence[Examples], ranks: Ranks) -> None:
    """Refuse an id that the policy lacks. No model that reads its ids knows fewer."""
    policy = spec.sources["policy"].model
    if max(*renderer.tokenizer.get_vocab().values(), *renderer.stop_ids) < policy.config.vocab_size:
        return

    def check(example: Example) -> None:
        for ids in (example.prompt, *(response.ids for response in example.responses)):
            _check_known(ids, policy, renderer)

    check_each(check, rows, ranks)


def _rooms(spec: JobSpec, prompts: Sequence[Examples], ranks: Ranks, sampled: int) -> Iterator[int]:
    """How many tokens fit after the longest prompt in each reward model; at least `sampled`.

    Refuses a prompt that a reward model or critic, which renders it anew, cannot read.
    """
    seen = set()
    for role in spec.job.roles:
        model, renderer = spec.sources[role.name].model, spec.renderers[role.name]
        if role.retokenises and model.location not in seen:
            seen.add(model.location)
            # A critic that misses a prompt's start gives a worse baseline, and no wrong reward.
            positions = None if role in spec.critic_roles else model.positions
            check = partial(_checked_prompt, model, renderer, positions, sampled)
            longest = check_each(check, prompts, ranks)
            yield from [positions - longest] if positions else []


def _checked_prompt(
    model: ModelSource, renderer: Renderer, positions: int | None, sampled: int, example: Example
) -> int:
    """Its length with an empty completion."""
    prompt = example.columns["prompt"]
    reply = "" if isinstance(prompt, str) else [{"role": "assistant", "content": ""}]
    try:
        ids = renderer.for_example(example).scoring(prompt, reply)
    except InputError as error:
        raise InputError(f"{model.name} cannot read it: {error}") from error
    _check_known(ids, model, renderer)
    if positions and sampled and len(ids) + sampled > positions:
        raise InputError(
            f"its prompt takes {len(ids)} tokens, and {model.name} has {positions} positions for "
            f"it and {sampled} sampled tokens. Give a lower --max-response-tokens, or a "
            "--max-prompt-tokens that drops it, or use a reward model with more positions."
        )
    return len(ids)


def _check_known(ids: Sequence[int], model: ModelSource, renderer: Renderer) -> None:
    if (largest := max(ids, default=0)) >= model.config.vocab_size:
        raise InputError(
            f"it has the token {renderer.tokenizer.convert_ids_to_tokens(largest)!r} (id "
            f"{largest}), and {model.name} has embeddings for only {model.config.vocab_size} ids. "
            "Take the token out, or resize the model's embeddings."
        )


def check_each(check: Callable[[Example], Any], rows: Sequence[Examples], ranks: Ranks) -> int:
    """The largest number that `check` gives. The ranks share the rows, and raise the same error."""
    largest = 0
    for examples in rows:
        fault = None
        try:
            for index in ranks.share(range(len(examples))):
                largest = max(largest, check(examples[index]) or 0)
        except InputError as error:
            fault = index, f"{examples.place(index)}: {error}"
        if faults := [*filter(None, ranks.gather(fault))]:
            raise InputError(min(faults)[1])
    return max(ranks.gather(largest))

"""Checking every row against the models that will see it, before their weights are loaded."""

from collections.abc import Callable, Sequence
from functools import partial

from snugfit.data.dataset import Examples
from snugfit.data.examples import Example
from snugfit.data.render import Renderer
from snugfit.engine.ranks import Ranks
from snugfit.errors import InputError
from snugfit.models.source import Location, ModelSource
from snugfit.planner.job import Role
from snugfit.run.spec import JobSpec


def check_ids(spec: JobSpec, renderer: Renderer, rows: Sequence[Examples], ranks: Ranks) -> None:
    """Refuse an id that the policy lacks. No model that reads its ids knows fewer."""
    policy = spec.sources["policy"].model
    if max(*renderer.tokenizer.get_vocab().values(), *renderer.stop_ids) < policy.config.vocab_size:
        return

    def check(example: Example) -> None:
        for ids in (example.prompt, *(response.ids for response in example.responses)):
            _check_known(ids, policy, renderer)

    _check_each(check, rows, ranks)


def check_scorers(
    spec: JobSpec, prompts: Sequence[Examples], ranks: Ranks, sampled: int
) -> int | None:
    """Refuse a prompt that a reward model or critic, which renders it anew, cannot read.

    `sampled` tokens must fit after each. Returns how many do, if a reward model sets a bound.
    """
    scorers: dict[Location, Role] = {}
    for role in spec.job.roles:
        if role.retokenises:
            scorers.setdefault(spec.sources[role.name].model.location, role)
    rooms = []
    for role in scorers.values():
        model, renderer = spec.sources[role.name].model, spec.renderers[role.name]
        # A critic that misses a prompt's start gives a worse baseline, and no wrong reward.
        positions = None if role in spec.critic_roles else model.positions
        check = partial(_checked_prompt, model, renderer, positions, sampled)
        longest = _check_each(check, prompts, ranks)
        rooms += [positions - longest] if positions else []
    return min(rooms, default=None)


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


def _check_each(
    check: Callable[[Example], int | None], rows: Sequence[Examples], ranks: Ranks
) -> int:
    """The largest number that `check` gives.

    The ranks share the rows, and all raise the error of the first that fails.
    """

    def own_share(examples: Examples) -> tuple[int, tuple[int, str] | None]:
        largest = 0
        for index in ranks.share(range(len(examples))):
            try:
                largest = max(largest, check(examples[index]) or 0)
            except InputError as error:
                return largest, (index, str(error))
        return largest, None

    largest = 0
    for examples in rows:
        numbers, faults = zip(*ranks.gather(own_share(examples)), strict=True)
        if any(faults):
            index, cause = min(filter(None, faults))
            raise InputError(f"{examples.place(index)}: {cause}")
        largest = max(largest, *numbers)
    return largest

"""Checking every row against the models that will see it, before their weights are loaded."""

from collections.abc import Callable, Sequence
from functools import partial

from snugfit.data.collection import Examples
from snugfit.data.examples import Example
from snugfit.data.render import Renderer
from snugfit.engine.prompts import renderer_for
from snugfit.engine.ranks import Ranks
from snugfit.errors import InputError
from snugfit.models.source import Location, ModelSource
from snugfit.planner.job import Role
from snugfit.run.spec import JobSpec


def check_ids(spec: JobSpec, renderer: Renderer, rows: Sequence[Examples], ranks: Ranks) -> None:
    """For the models that read the policy's ids. None of them knows fewer than it does."""
    policy = spec.sources["policy"].model
    if max(*renderer.tokenizer.get_vocab().values(), *renderer.stop_ids) < policy.config.vocab_size:
        return

    def check(example: Example) -> None:
        for ids in (example.prompt, *(response.ids for response in example.responses)):
            _check_known(ids, policy, renderer)

    _check_each(check, rows, ranks)


def check_scorers(
    spec: JobSpec, renderers: dict[str, Renderer], prompts: Sequence[Examples], ranks: Ranks
) -> None:
    """For reward models and critics, which render each prompt anew."""
    scorers: dict[Location, Role] = {}
    for role in spec.job.roles:
        if role.retokenises:
            scorers.setdefault(spec.sources[role.name].model.location, role)
    for role in scorers.values():
        model, renderer = spec.sources[role.name].model, renderers[role.name]
        # A critic that misses a prompt's start gives a worse baseline, and no wrong reward.
        positions = None if role.name == "critic" else model.positions
        _check_each(partial(_check_prompt, model, renderer, positions), prompts, ranks)


def _check_prompt(
    model: ModelSource, renderer: Renderer, positions: int | None, example: Example
) -> None:
    prompt = example.columns["prompt"]
    reply = "" if isinstance(prompt, str) else [{"role": "assistant", "content": ""}]
    try:
        ids = renderer_for(example, renderer).scoring(prompt, reply)
    except InputError as error:
        raise InputError(f"{model.name} cannot read it: {error}") from error
    _check_known(ids, model, renderer)
    if positions and len(ids) >= positions:
        raise InputError(
            f"its prompt takes {len(ids)} tokens, and {model.name} has {positions} positions "
            "for it and a completion. Give a --max-prompt-tokens that drops it, shorten it, or use "
            "a model with more positions."
        )


def _check_known(ids: Sequence[int], model: ModelSource, renderer: Renderer) -> None:
    if (largest := max(ids, default=0)) >= model.config.vocab_size:
        raise InputError(
            f"it has the token {renderer.tokenizer.convert_ids_to_tokens(largest)!r} (id "
            f"{largest}), and {model.name} has embeddings for only {model.config.vocab_size} ids. "
            "Take the token out, or resize the model's embeddings."
        )


def _check_each(check: Callable[[Example], None], rows: Sequence[Examples], ranks: Ranks) -> None:
    """The ranks share the rows, and all raise the error of the first that fails."""

    def first_fault(examples: Examples) -> tuple[int, str] | None:
        for index in ranks.share(range(len(examples))):
            try:
                check(examples[index])
            except InputError as error:
                return index, str(error)
        return None

    for examples in rows:
        if faults := [fault for fault in ranks.gather(first_fault(examples)) if fault]:
            index, cause = min(faults)
            raise InputError(f"{examples.place(index)}: {cause}")

"""Tokenizers, data and rewards: everything that can be wrong before any weight is loaded."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from snugfit.data.collection import Examples
from snugfit.data.examples import Example
from snugfit.data.load import load_data, load_examples
from snugfit.data.order import BatchOrder
from snugfit.data.render import Renderer
from snugfit.engine.ranks import Ranks
from snugfit.errors import InputError
from snugfit.models.source import ModelSource
from snugfit.models.weights import stored_score_head, weight_paths
from snugfit.rewards.functions import RewardFunction
from snugfit.run.casting import Casting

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
    renderers: dict[str, Renderer]
    """By role."""
    heads: dict[str, Tensor]
    """The stored heads of reward models and critics, by role."""
    training: Rows
    held_out: Sequence[Example]
    texts: Rows | None
    functions: Sequence[RewardFunction]
    steps: int
    batch_size: int

    @property
    def critic_retokenises(self) -> bool:
        policy, critic = self.renderers["policy"], self.renderers.get("critic")
        return critic is not None and critic.tokenizer.get_vocab() != policy.tokenizer.get_vocab()

    def held_out_batches(self) -> Iterator[list[Example]]:
        rows = range(len(self.held_out))
        for start in rows[:: self.batch_size]:
            yield [self.held_out[row] for row in rows[start : start + self.batch_size]]

    def fingerprint(self) -> str:
        """Changes with anything in the data that a step could learn from."""
        both = filter(None, (self.training, self.texts))
        return "".join(rows.examples.fingerprint() for rows in both)


def read_inputs(casting: Casting, ranks: Ranks) -> Inputs:
    config, job = casting.config, casting.job
    algorithm, run = config.algorithm, config.run
    if not config.data.data:
        raise InputError("--data is required.")
    if run.eval_every and not config.data.holds_out:
        raise InputError("--eval-every needs --eval-data or --eval-fraction.")
    functions = _reward_functions(casting, ranks)
    renderers = _renderers(casting)

    def ordered(examples: Examples) -> Rows:
        return Rows(examples, BatchOrder(len(examples), run.batch_size, run.seed))

    renderer = renderers["policy"]
    kept, held_out = load_data(config, renderer, casting.sources["policy"].model.stop_ids())
    training = ordered(kept)
    for examples in filter(None, (training.examples, held_out)):
        for function in functions:
            function.check_columns(examples[0].columns)
    texts = None
    if text_files := getattr(algorithm, "pretrain_data", ()):
        texts = ordered(
            load_examples(
                text_files,
                "responses",
                renderer,
                max_prompt_tokens=job.prompt_tokens,
                max_response_tokens=job.response_tokens,
                overlong=config.data.overlong,
            )
        )

    steps = run.steps or math.ceil((run.epochs or 1) * training.order.steps_per_epoch)
    if getattr(algorithm, "critic_warmup_steps", 0) >= steps:
        log.warning(
            "--critic-warmup-steps covers all %d steps, so the policy learns nothing.", steps
        )
    heads = {} if config.model.random_weights else _stored_heads(casting)
    return Inputs(renderers, heads, training, held_out, texts, functions, steps, run.batch_size)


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


def policy_renderer(casting: Casting) -> Renderer:
    config, policy = casting.config, casting.sources["policy"].model
    tokenizer = policy.load_tokenizer(config.model.tokenizer)
    stop_ids = policy.stop_ids()
    for token in config.sampling.stop_token if config.sampling else ():
        ids = tokenizer.encode(token, add_special_tokens=False)
        known = tokenizer.get_vocab().get(token)
        if known is None and (len(ids) != 1 or ids[0] == tokenizer.unk_token_id):
            raise InputError(f"--stop-token {token!r} is not one token of the tokenizer.")
        stop_ids.append(ids[0] if known is None else known)
    return Renderer(tokenizer, stop_ids, config.data.chat_template)


def _renderers(casting: Casting) -> dict[str, Renderer]:
    config, policy = casting.config, casting.sources["policy"].model
    shared = policy_renderer(casting)
    renderers = {}
    for role, source in casting.sources.items():
        model = source.model
        borrows = model.location == policy.location or (
            config.model.random_weights and not model.has_tokenizer
        )
        renderers[role] = shared if borrows else Renderer(model.load_tokenizer(), model.stop_ids())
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

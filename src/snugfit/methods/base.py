"""The base class of every method, and how one declares its models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, NoReturn, TypeVar, cast

import numpy as np
from torch import Tensor

from snugfit.chat.examples import Example
from snugfit.config import MethodOptions
from snugfit.engine.batch import Batch
from snugfit.engine.critic import Critic
from snugfit.engine.model import LanguageModel
from snugfit.errors import InputError
from snugfit.methods.context import MethodContext
from snugfit.methods.losses import kl_estimate

OptionsT = TypeVar("OptionsT", bound=MethodOptions)


@dataclass(frozen=True)
class DeclaredModel:
    """A model that a method needs besides its policy. It is planned and placed like any other."""

    source: str | None = None
    """A hub name or folder. Default: the policy's, and for a critic the first reward model's."""
    head: Literal["tokens", "scalar", "values"] = "tokens"
    """What it puts out: log-probabilities, a score, or a critic's value for each token."""
    trained: bool = False
    lr: float | None = None
    """Default: the policy's, as for `weight_decay`."""
    weight_decay: float | None = None

    def __post_init__(self) -> None:
        if self.head not in ("tokens", "scalar", "values"):
            raise InputError(f"A model's head is tokens, scalar or values, not {self.head!r}.")


@dataclass(frozen=True)
class _NotLoaded:
    """Takes the place of a model that was not declared, and says how to ask for it."""

    advice: str

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else InputError(self.advice)


_NO_REFERENCE = _NotLoaded("To use self.reference, a method's Options need a beta above 0.")
_NO_CRITIC = _NotLoaded("To use self.critic, a method's Options need a critic option.")


class Method(ABC, Generic[OptionsT]):
    """An algorithm. A subclass names its `Options` and writes `step` with these verbs:

        self.sample(prompts)                        a batch of completions
        self.score(batch)                           their rewards
        self.policy.logprobs(batch)                 also on self.reference
        self.critic.values(batch)
        self.policy.backward(batch, loss, **rows)   also on self.critic
        self.policy.step()                          also on self.critic

    Each takes and gives the whole step's data, however it is split up to run.
    """

    Options: ClassVar[type[MethodOptions]] = MethodOptions
    reference_batches: Callable[[Sequence[Example]], Sequence[Batch]] | None = None
    """If they are known before training, a static method from a step's examples to the batches
    that it gives to `reference.sequence_logprobs`. Those scores can then be computed ahead, within
    `context.row_limit`. Later epochs must ask for no response that the first did not."""

    @classmethod
    def declare_models(cls, options: OptionsT) -> dict[str, DeclaredModel]:
        """By role, the models to load besides the policy and the reward models.

        By default a `beta` above 0 brings the reference, and an option named `critic` a critic.
        """
        models = {"reference": DeclaredModel(head=options.head)} if options.uses_reference else {}
        if hasattr(options, "critic"):
            models["critic"] = DeclaredModel(options.critic, "values", trained=True)
        return models

    @classmethod
    def check_run(cls, options: OptionsT, steps: int) -> None:
        """Warn of, or refuse, options that do not suit the run's length, before weights load."""

    def __init__(self, options: OptionsT, context: MethodContext) -> None:
        self.options, self.context = options, context
        models = {**context.language_models, **context.scalar_models}
        self.policy = cast(LanguageModel, models["policy"])
        self.reference = cast(LanguageModel, models.get("reference", _NO_REFERENCE))
        self.critic = cast(Critic, context.critics.get("critic", _NO_CRITIC))
        self.state: dict[str, Any] = {}
        """Numbers that must outlast a step. They are saved in checkpoints."""
        self.step_number = 0
        self.rng = np.random.default_rng()
        """Seeded anew for each step. Draw from it, and a resumed run draws the same."""

    @abstractmethod
    def step(self, examples: Sequence[Example]) -> None:
        """Learn from one step's rows."""

    def evaluate(self, examples: Sequence[Example]) -> float:
        """Report metrics for held-out rows. Returns their weight in the average over all rows."""
        if self.options.rows == "prompts":
            self.score(self.sample(examples))
        else:
            with self.policy.measuring():
                self.step(examples)
        return len(examples)

    def sample(self, prompts: Sequence[Example]) -> Batch:
        return self.context.sample(prompts, self.rng)

    def score(self, batch: Batch) -> Tensor:
        """[responses], with NaN for a completion that has no reward."""
        return self.context.score(batch)

    def log(self, **metrics: float | Tensor) -> None:
        """Add metrics to this step's line."""
        for name, value in metrics.items():
            self.context.metrics.from_method(name, float(value))

    def log_ratios(self, batch: Batch, logprobs: Tensor) -> Tensor:
        """[responses, width]: log π - log π_ref. Reports their KL as well."""
        ratios = logprobs - self.reference.logprobs(batch)
        self.log(kl=kl_estimate(ratios, "k3").sum() / batch.lengths.sum())
        return ratios

    def counted(self, batch: Batch) -> Tensor:
        """[responses]: those that count toward the loss, which is all unless `mask_truncated`."""
        assert batch.sampled is not None
        return batch.sampled.finished | (not self.options.mask_truncated)

    def updates(
        self, batch: Batch, **rows: Tensor | None
    ) -> Iterator[tuple[Batch, dict[str, Any]]]:
        """The mini-batches that the options ask for, each with its part of the tensors."""
        count, epochs = self.options.mini_batches, self.options.update_epochs
        for part, index in batch.mini_batches(count, epochs, self.rng):
            yield part, {k: None if value is None else value[index] for k, value in rows.items()}

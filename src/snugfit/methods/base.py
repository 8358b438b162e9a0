"""What a method is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from torch import Tensor

from snugfit.config import MethodOptions
from snugfit.data.examples import Example
from snugfit.engine.batch import Batch
from snugfit.engine.critic import Critic
from snugfit.engine.metrics import Metrics
from snugfit.engine.model import LanguageModel
from snugfit.errors import InputError
from snugfit.methods.losses import kl_estimate

OptionsT = TypeVar("OptionsT", bound=MethodOptions)


@dataclass(frozen=True)
class Tools:
    """Those that the method's options do not ask for are None."""

    policy: Any
    reference: Any
    critic: Any
    sample: Any
    score: Any
    texts: Callable[[int], Batch] | None
    """The pretraining text of a step."""
    response_limit: int
    metrics: Metrics
    row_limit: int
    """The most tokens that a prompt and its response may have together."""
    neighbours: Callable[[int], list[Example | None]]
    """For each row of a step, the one before it in its batch of the first epoch, if any."""


@dataclass(frozen=True)
class _NotLoaded:
    """Takes the place of a model that the options did not ask for, and says how to ask."""

    advice: str

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else InputError(self.advice)


_NO_REFERENCE: Any = _NotLoaded("To use self.reference, a method's Options need a beta above 0.")
_NO_CRITIC: Any = _NotLoaded("To use self.critic, a method's Options need a critic option.")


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
    reference_batches: ClassVar[Any] = None
    """If they are known before training, a static method from a step's examples to the batches
    that it gives to `reference.sequence_logprobs`. Those scores can then be computed ahead, within
    `Tools.row_limit`. Later epochs must ask for no response that the first did not."""

    def __init__(self, options: OptionsT, tools: Tools) -> None:
        self.options, self.tools = options, tools
        self.policy: LanguageModel = tools.policy
        self.reference: LanguageModel = tools.reference or _NO_REFERENCE
        self.critic: Critic = tools.critic or _NO_CRITIC
        self.state: dict[str, Any] = {}
        """Numbers that must outlast a step. They are saved in checkpoints."""
        self.step_number = 0
        self.rng = np.random.default_rng()
        """Seeded anew for each step. Draw from it, and a resumed run draws the same."""

    @abstractmethod
    def step(self, examples: Sequence[Example]) -> None:
        """Learn from one step's rows."""

    def evaluate(self, examples: Sequence[Example]) -> float:
        """Report figures for held-out rows. Returns their weight in the average over all rows."""
        if self.options.rows == "prompts":
            self.score(self.sample(examples))
        else:
            with self.policy.measuring():
                self.step(examples)
        return len(examples)

    def sample(self, prompts: Sequence[Example]) -> Batch:
        return self.tools.sample(prompts, self.rng)

    def score(self, batch: Batch) -> Tensor:
        """[responses], with NaN for a completion that has no reward."""
        return self.tools.score(batch)

    def log(self, **figures: float | Tensor) -> None:
        """Add figures to this step's line of metrics."""
        for name, value in figures.items():
            self.tools.metrics.mean(name, float(value))

    def log_ratios(self, batch: Batch, logprobs: Tensor) -> Tensor:
        """[responses, width]: log π - log π_ref. Reports their KL as well."""
        ratios = logprobs - self.reference.logprobs(batch)
        self.log(kl=kl_estimate(ratios, "k3").sum() / batch.lengths.sum())
        return ratios

    def updates(
        self, batch: Batch, **rows: Tensor | None
    ) -> Iterator[tuple[Batch, dict[str, Any]]]:
        """The mini-batches that the options ask for, each with its part of the tensors."""
        count = getattr(self.options, "mini_batches", 1)
        epochs = getattr(self.options, "update_epochs", 1)
        for part, index in batch.mini_batches(count, epochs, self.rng):
            yield part, {k: None if value is None else value[index] for k, value in rows.items()}

"""Supervised fine-tuning: the mean negative log-likelihood of the step's trained tokens."""

from collections.abc import Sequence

from snugfit.chat.examples import Example
from snugfit.config.methods import SftOptions
from snugfit.engine.batch import Batch
from snugfit.methods.base import Method
from snugfit.methods.losses import likelihood_loss, token_weights


class Sft(Method[SftOptions]):
    Options = SftOptions

    def step(self, examples: Sequence[Example]) -> None:
        batch = Batch(examples)
        self.policy.backward(batch, likelihood_loss, weights=token_weights(batch.mask))
        self.policy.step()

    def evaluate(self, examples: Sequence[Example]) -> float:
        super().evaluate(examples)
        return int(Batch(examples).lengths.sum())

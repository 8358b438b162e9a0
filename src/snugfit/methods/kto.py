"""KTO (Ethayarajh et al. 2024): learning from responses labelled good or bad, without pairs."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from snugfit.chat.examples import Example
from snugfit.config.methods import KtoOptions
from snugfit.engine.batch import Batch
from snugfit.methods.base import Method


class Kto(Method[KtoOptions]):
    Options = KtoOptions

    @staticmethod
    def reference_batches(examples: Sequence[Example]) -> list[Batch]:
        return [Batch(examples), mismatched(examples, rotated(examples))]

    def step(self, examples: Sequence[Example]) -> None:
        # A row keeps its neighbour of the first epoch, so the reference scores that pair once.
        self._learn(examples, self.context.training.neighbours(self.step_number))

    def evaluate(self, examples: Sequence[Example]) -> float:
        with self.policy.measuring():
            self._learn(examples, rotated(examples))
        return len(examples)

    def _learn(self, examples: Sequence[Example], neighbours: Sequence[Example | None]) -> None:
        options, batch = self.options, Batch(examples)
        unrelated = mismatched(examples, neighbours).within(self.context.row_limit)
        reference_point = torch.zeros(())
        if len(unrelated):
            logprobs = self.policy.sequence_logprobs(unrelated)
            ratios = logprobs - self.reference.sequence_logprobs(unrelated)
            reference_point = ratios.mean().clamp(min=0)
        self.log(kl=reference_point)

        desirable = batch.column("label").bool()
        weights = torch.where(desirable, options.desirable_weight, options.undesirable_weight)
        self.policy.backward(
            batch,
            kto_loss,
            reference=self.reference.sequence_logprobs(batch),
            reference_point=reference_point,
            desirable=desirable,
            weights=weights / len(batch),
            beta=options.beta,
        )
        self.policy.step()


def rotated(examples: Sequence[Example]) -> list[Example | None]:
    """The row before each. A lone one has none: its own response would cancel what is trained."""
    return [examples[-1], *examples[:-1]] if len(examples) > 1 else [None]


def mismatched(examples: Sequence[Example], neighbours: Sequence[Example | None]) -> Batch:
    """Each prompt with its neighbour's response, to estimate the policy's KL."""
    pairs = zip(examples, neighbours, strict=True)
    return Batch([replace(own, responses=other.responses) for own, other in pairs if other])


def kto_loss(
    logprobs: Tensor,
    reference: Tensor,
    reference_point: Tensor,
    desirable: Tensor,
    weights: Tensor,
    beta: float,
) -> dict[str, Tensor]:
    """1 - σ(β(r - z)) for a desirable response, and 1 - σ(β(z - r)) for an undesirable one."""
    gains = logprobs.sum(1) - reference - reference_point
    return {"loss": (weights * torch.sigmoid(-beta * torch.where(desirable, gains, -gains))).sum()}

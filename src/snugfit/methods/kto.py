"""KTO (Ethayarajh et al. 2024): learning from responses labelled good or bad, without pairs."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from snugfit.data.examples import Example
from snugfit.engine.batch import Batch
from snugfit.method_options import KtoOptions
from snugfit.methods.base import Method


class Kto(Method[KtoOptions]):
    Options = KtoOptions

    @staticmethod
    def reference_batches(examples: Sequence[Example]) -> list[Batch]:
        return [Batch(examples), mismatched(examples)]

    def step(self, examples: Sequence[Example]) -> None:
        options = self.options
        batch, unrelated = self.reference_batches(examples)
        reference_point = self._estimate_kl(unrelated)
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

    def _estimate_kl(self, unrelated: Batch) -> Tensor:
        if len(unrelated) == 1:  # its own response would cancel the very gain that is trained
            return torch.zeros(())
        logprobs = self.policy.sequence_logprobs(unrelated)
        return (logprobs - self.reference.sequence_logprobs(unrelated)).mean().clamp(min=0)


def mismatched(examples: Sequence[Example]) -> Batch:
    """Each prompt with the response of the row before it, to estimate the policy's KL."""
    return Batch(
        [
            replace(example, responses=examples[index - 1].responses)
            for index, example in enumerate(examples)
        ]
    )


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

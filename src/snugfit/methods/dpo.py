"""Direct preference optimisation (Rafailov et al. 2023) and the other losses on pairs."""

from collections.abc import Sequence

import torch

from snugfit.chat.examples import Example
from snugfit.config.methods import DpoOptions, PreferenceOptions
from snugfit.engine.batch import Batch
from snugfit.methods.base import Method
from snugfit.methods.preferences import pair_arguments, preference_loss


class Dpo(Method[PreferenceOptions]):
    Options = DpoOptions

    @staticmethod
    def reference_batches(examples: Sequence[Example]) -> list[Batch]:
        return [Batch(examples)]

    def step(self, examples: Sequence[Example]) -> None:
        pairs = Batch(examples)
        reference = torch.zeros(len(pairs))
        if self.options.uses_reference:
            reference = self.reference.sequence_logprobs(pairs)
        arguments = pair_arguments(pairs, self.options)
        self.policy.backward(pairs, preference_loss, reference=reference, **arguments)
        self.policy.step()

"""An algorithm of your own: REINFORCE, with a running mean of the reward as its baseline.

    snugfit train examples/reinforce.py:Reinforce --model M --data D --reward R --output runs/own

It is planned, sharded, evaluated and resumed like the built-in methods.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

import snugfit


@dataclass(frozen=True)
class ReinforceOptions(snugfit.MethodOptions):
    """REINFORCE with a running baseline"""

    # Each field is a flag. A beta above 0 also loads the reference.
    beta: float = snugfit.option(0.05, "Weight of the KL penalty.", at_least=0)
    baseline_decay: float = snugfit.option(0.9, "Share of the baseline kept.", at_least=0, below=1)


class Reinforce(snugfit.Method[ReinforceOptions]):
    Options = ReinforceOptions

    def step(self, examples: Sequence[snugfit.Example]) -> None:
        batch = self.sample(examples)
        rewards = self.score(batch)  # NaN where a completion has no reward
        if self.options.beta:
            log_ratios = self.log_ratios(batch, self.policy.logprobs(batch))
            rewards = rewards - self.options.beta * log_ratios.sum(1)
        if rewards.isnan().all():
            return

        mean, decay = float(rewards.nanmean()), self.options.baseline_decay
        baseline = self.state.get("baseline", mean)  # checkpoints keep self.state
        self.state["baseline"] = decay * baseline + (1 - decay) * mean
        self.log(baseline=baseline)

        advantages = (rewards - baseline).nan_to_num()
        self.policy.backward(batch, reinforce_loss, advantages=advantages, count=len(batch))
        self.policy.step()


def reinforce_loss(logprobs: Tensor, advantages: Tensor, count: int) -> dict[str, Tensor]:
    """It is called on a few responses at a time, so it divides by the whole step's count."""
    return {"loss": -(advantages * logprobs.sum(1)).sum() / count}

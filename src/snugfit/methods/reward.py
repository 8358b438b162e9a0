"""A Bradley-Terry reward model: -log σ(chosen - rejected - margin), averaged over pairs."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import logsigmoid

from snugfit.chat.examples import Example
from snugfit.config.methods import RewardModelOptions
from snugfit.engine.batch import Batch
from snugfit.methods.base import Method


class Reward(Method[RewardModelOptions]):
    Options = RewardModelOptions

    def step(self, examples: Sequence[Example]) -> None:
        batch = Batch(examples)
        model = self.context.scalar_models["policy"]
        model.backward(
            batch,
            pairwise_loss,
            places=model.score_places(batch),
            margins=batch.column("margin") + self.options.margin,
            centring=self.options.center_rewards,
            pair_count=len(examples),
        )
        model.step()


def pairwise_loss(
    outputs: Tensor, places: Tensor, margins: Tensor, centring: float, pair_count: int
) -> dict[str, Tensor]:
    """Rows alternate between chosen and rejected. Centring follows Eisenstein et al. 2023."""
    chosen, rejected = outputs.gather(1, places).view(-1, 2).T
    losses = -logsigmoid(chosen - rejected - margins[::2]) + centring * (chosen + rejected).square()
    return {
        "loss": losses.sum() / pair_count,
        "accuracy": (chosen > rejected).sum() / pair_count,
        "margin": (chosen - rejected).sum() / pair_count,
    }

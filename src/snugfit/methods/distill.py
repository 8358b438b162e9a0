"""On-policy distillation (Agarwal et al. 2024): a teacher grades each token that the policy drew.

A token's advantage is log π_teacher - log π, so the step descends on KL(π ‖ π_teacher).
"""

from collections.abc import Sequence

from torch import Tensor

from snugfit.chat.examples import Example
from snugfit.config.methods import DistillOptions
from snugfit.engine.batch import SAMPLER_LOGPROBS, Batch
from snugfit.methods.base import DeclaredModel, Method
from snugfit.methods.losses import kl_estimate, policy_loss, token_weights


class Distill(Method[DistillOptions]):
    Options = DistillOptions

    @classmethod
    def declare_models(cls, options: DistillOptions) -> dict[str, DeclaredModel]:
        return {"teacher": DeclaredModel(options.teacher)}

    def step(self, examples: Sequence[Example]) -> None:
        options, rollout = self.options, self.sample(examples)
        self.score(rollout)  # for the metrics and samples alone
        batch = rollout.select(self.counted(rollout).nonzero()[:, 0])
        if not len(batch):
            return
        old = self.policy.logprobs(batch) if options.scores_policy else None
        for part, rows in self.updates(batch, old=old, teacher=self._teacher_logprobs(batch)):
            rows |= {"sampler": SAMPLER_LOGPROBS, "weights": token_weights(part.mask)}
            self.policy.backward(part, distillation_loss, **rows, options=options)
            self.policy.step()

    def evaluate(self, examples: Sequence[Example]) -> float:
        batch = self.sample(examples)
        self.score(batch)
        log_ratios = (self.policy.logprobs(batch) - self._teacher_logprobs(batch))[batch.mask]
        for name, values in {"loss": log_ratios, "kl": kl_estimate(log_ratios, "k3")}.items():
            self.context.metrics.mean(name, float(values.mean()), len(values))
        return len(examples)

    def _teacher_logprobs(self, batch: Batch) -> Tensor:
        return self.context.language_models["teacher"].logprobs(batch)


def distillation_loss(
    logprobs: Tensor,
    old: Tensor | None,
    teacher: Tensor,
    sampler: Tensor,
    weights: Tensor,
    options: DistillOptions,
) -> dict[str, Tensor]:
    advantages = teacher - (logprobs.detach() if old is None else old)
    figures = policy_loss(logprobs, old, sampler, advantages, weights, options)
    return figures | {"kl": (kl_estimate(-advantages, "k3") * weights).sum()}

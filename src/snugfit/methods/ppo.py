"""PPO for language models (Schulman et al. 2017; Ziegler et al. 2019; Ouyang et al. 2022)."""

import logging
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from snugfit.chat.examples import Example
from snugfit.config.methods import PpoOptions
from snugfit.engine.batch import SAMPLER_LOGPROBS, Batch
from snugfit.methods.advantages import generalised_advantages, whiten
from snugfit.methods.base import DeclaredModel, Method
from snugfit.methods.losses import kl_estimate, policy_loss, token_weights, value_loss

log = logging.getLogger(__name__)

_LARGEST_KL_ERROR = 0.2


class Ppo(Method[PpoOptions]):
    Options = PpoOptions

    @classmethod
    def declare_models(cls, options: PpoOptions) -> dict[str, DeclaredModel]:
        rate, decay = options.critic_lr, options.critic_weight_decay
        critic = DeclaredModel(options.critic, "values", trained=True, lr=rate, weight_decay=decay)
        return super().declare_models(options) | {"critic": critic}

    @classmethod
    def check_run(cls, options: PpoOptions, steps: int) -> None:
        if options.critic_warmup_steps >= steps:
            log.warning(
                "--critic-warmup-steps covers all %d steps, so the policy learns nothing.", steps
            )

    def step(self, examples: Sequence[Example]) -> None:
        options = self.options
        rollout = self.sample(examples)
        scores = self.score(rollout)
        scored = (scores.isfinite() & self.counted(rollout)).nonzero()[:, 0]
        batch, scores = rollout.select(scored), scores[scored]
        if not len(batch):
            return

        old = self.policy.logprobs(batch) if options.scores_policy else None
        rewards = self._token_rewards(batch, scores, old)
        values = self.critic.values(batch)
        advantages = generalised_advantages(
            rewards, values, batch.mask, options.gamma, options.gae_lambda
        )
        returns = advantages + values
        if options.whiten_advantages:
            advantages = whiten(advantages, batch.mask)

        old = old if options.updates_per_rollout > 1 else None
        tensors = {"old": old, "advantages": advantages, "values": values, "returns": returns}
        loss = partial(policy_loss, options=options)
        for part, rows in self.updates(batch, **tensors):
            rows["weights"] = token_weights(part.mask)
            targets = {"old": rows.pop("values"), "returns": rows.pop("returns")}
            with self.policy.measuring(self.step_number <= options.critic_warmup_steps):
                self.policy.backward(part, loss, **rows, sampler=SAMPLER_LOGPROBS)
                self._learn_pretraining_text()
                self.policy.step()
            self.critic.backward(
                part, value_loss, **targets, weights=rows["weights"], clip=options.value_clip
            )
            self.critic.step()

    def _token_rewards(self, batch: Batch, scores: Tensor, logprobs: Tensor | None) -> Tensor:
        """The KL penalty on every trained token, and the score on the last of them."""
        options = self.options
        rewards = torch.zeros(batch.mask.shape)
        if logprobs is not None and options.beta:
            beta = self.state.get("beta", options.beta)
            kl = kl_estimate(self.log_ratios(batch, logprobs), options.kl_estimator)
            rewards -= beta * kl
            self.log(beta=beta)
            if options.kl_target is not None:
                self.state["beta"] = adapted_beta(
                    beta, kl.sum(1), options.kl_target, options.kl_horizon
                )
        last = batch.mask.cumsum(1, dtype=torch.int32).argmax(1)
        rewards[torch.arange(len(batch)), last] += scores
        return whiten(rewards, batch.mask, keep_mean=True) if options.whiten_rewards else rewards

    def _learn_pretraining_text(self) -> None:
        if self.context.pretraining is not None:
            texts = Batch(self.context.pretraining.of_step(self.step_number))
            weights, factor = token_weights(texts.mask), self.options.pretrain_weight
            self.policy.backward(texts, pretraining_loss, weights=weights, factor=factor)


def pretraining_loss(logprobs: Tensor, weights: Tensor, factor: float) -> dict[str, Tensor]:
    loss = -(logprobs * weights).sum()
    return {"loss": factor * loss, "pretrain_loss": loss}


def adapted_beta(beta: float, response_kls: Tensor, target: float, horizon: int) -> float:
    """Ziegler et al.'s proportional controller."""
    error = (response_kls.mean() / target - 1).clamp(-_LARGEST_KL_ERROR, _LARGEST_KL_ERROR)
    return beta * (1 + float(error) * min(1.0, len(response_kls) / horizon))

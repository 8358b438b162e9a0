"""The built-in methods' own options. They stand apart from `methods/` so that `--help` is quick."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

from snugfit.config.plugins import is_plugin, load_function
from snugfit.config.schema import MethodOptions, option
from snugfit.errors import InputError

KlEstimator = Literal["k1", "k2", "k3"]
Normalisation = Literal["dapo", "grpo", "dr_grpo"]
PREFERENCE_LOSSES = ("sigmoid", "sigmoid_norm", "simpo", "ipo", "ipo_sum", "hinge", "orpo")


@dataclass(frozen=True)
class SftOptions(MethodOptions):
    """Supervised fine-tuning on responses or conversations"""

    rows = "responses"
    defaults: ClassVar = {"lr": 2e-5}


@dataclass(frozen=True)
class RewardModelOptions(MethodOptions):
    """A reward model, from preference pairs"""

    rows, head, whole_groups = "pairs", "scalar", True
    defaults: ClassVar = {"lr": 1e-5}

    margin: float = option(0.0, "Gap wanted between scores. A margin column adds to it.")
    center_rewards: float = option(0.0, "Weight of the (chosen + rejected)² term.", at_least=0)


@dataclass(frozen=True)
class GroupOptions(MethodOptions):
    fewest_samples = 2

    dynamic_sampling: bool = option(False, "Replace the groups whose rewards are all equal.")
    dynamic_sampling_rounds: int = option(10, "The most rollouts in such a step.", at_least=1)

    def __post_init__(self) -> None:
        changed = self.dynamic_sampling_rounds != GroupOptions.dynamic_sampling_rounds
        if changed and not self.dynamic_sampling:
            raise InputError("--dynamic-sampling-rounds needs --dynamic-sampling.")


@dataclass(frozen=True)
class PreferenceOptions(MethodOptions):
    whole_groups = True

    beta: float = option(0.1, "How closely the policy is tied to the reference.", above=0)
    loss_type: str = option("sigmoid", f"{', '.join(PREFERENCE_LOSSES)}, or FILE.py:FUNCTION.")
    label_smoothing: float = option(0.0, "Share of flipped labels.", at_least=0, below=0.5)
    reference_free: bool = option(False, "Take the reference's log-probabilities as zero.")
    margin: float = option(0.0, "Reward gap wanted between the two responses: SimPO's γ.")
    sft_weight: float = option(0.0, "Weight of an SFT loss on the chosen response.", at_least=0)

    def __post_init__(self) -> None:
        if is_plugin(self.loss_type):
            _ = self.own_loss  # so that a mistake shows before any weight is loaded
        elif self.loss_type not in PREFERENCE_LOSSES:
            raise InputError(
                f"--loss-type takes one of {', '.join(PREFERENCE_LOSSES)}, or FILE.py:FUNCTION, "
                f"not {self.loss_type!r}."
            )
        if self.label_smoothing and self.loss_type in ("ipo", "ipo_sum", "hinge", "orpo"):
            raise InputError(f"--label-smoothing has no meaning for the {self.loss_type} loss.")
        if self.margin and self.loss_type in ("ipo", "ipo_sum", "orpo"):
            raise InputError(f"--margin has no meaning for the {self.loss_type} loss.")

    @cached_property
    def own_loss(self) -> Callable[..., Any]:
        return load_function(self.loss_type)

    @property
    def plugin_names(self) -> tuple[str, ...]:
        return (self.loss_type,)

    @property
    def uses_reference(self) -> bool:
        return not self.reference_free and self.loss_type not in ("simpo", "orpo")


@dataclass(frozen=True)
class DpoOptions(PreferenceOptions):
    """Direct preference optimisation and its relatives, on pairs"""

    rows = "pairs"


@dataclass(frozen=True)
class OnlineDpoOptions(GroupOptions, PreferenceOptions):
    """DPO on the best and the worst of the policy's own completions"""

    defaults: ClassVar = {"lr": 5e-7, "samples_per_prompt": 2}

    def __post_init__(self) -> None:
        GroupOptions.__post_init__(self)
        PreferenceOptions.__post_init__(self)


@dataclass(frozen=True)
class KtoOptions(MethodOptions):
    """KTO, on responses labelled good or bad"""

    rows, scores_policy = "labelled", True

    beta: float = option(0.1, "How closely the policy is tied to the reference.", above=0)
    desirable_weight: float = option(1.0, "Weight of responses labelled true.", at_least=0)
    undesirable_weight: float = option(1.0, "Weight of responses labelled false.", at_least=0)


@dataclass(frozen=True)
class ClippedOptions(MethodOptions):
    clip_low: float = option(0.2, "Clip the probability ratio at 1 - this.", above=0, at_most=1)
    clip_high: float | None = option(None, "And at 1 + this. Default: clip_low.", above=0)
    update_epochs: int = option(1, "Passes over each rollout.", at_least=1)
    mini_batches: int = option(1, "Updates in each of those passes.", at_least=1)
    importance_cap: float = option(
        2.0, "Weigh each token by min(π_trainer / π_sampler, this); 0 is off.", at_least=0
    )
    mask_truncated: bool = option(False, "Leave completions that were cut off out of the loss.")

    @property
    def ratio_bounds(self) -> tuple[float, float]:
        return 1 - self.clip_low, 1 + (self.clip_high or self.clip_low)

    @property
    def updates_per_rollout(self) -> int:
        return self.update_epochs * self.mini_batches

    @property
    def scores_policy(self) -> bool:
        return self.updates_per_rollout > 1


@dataclass(frozen=True)
class RlooOptions(GroupOptions, ClippedOptions):
    """REINFORCE with a leave-one-out baseline"""

    defaults: ClassVar = {"samples_per_prompt": 4}

    beta: float = option(0.05, "Weight of the KL penalty in the reward.", at_least=0)

    @property
    def whole_groups(self) -> bool:
        return self.uses_reference and self.updates_per_rollout == 1


@dataclass(frozen=True)
class GrpoOptions(GroupOptions, ClippedOptions):
    """Group relative policy optimisation"""

    defaults: ClassVar = {"samples_per_prompt": 8}

    beta: float = option(0.0, "Weight of the KL term in the loss.", at_least=0)
    loss_type: Literal["dapo", "grpo", "dr_grpo", "gspo", "cispo"] = option(
        "dapo",
        "The first three differ in what the sum of token losses is divided by. gspo clips a whole "
        "completion's ratio, by default at 3e-4 and 4e-4. cispo caps ρ, by default at 5.",
    )
    scale_rewards: Literal["group", "batch", "none"] = option(
        "group", "Whose standard deviation divides the advantages."
    )

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """The clip range of GSPO's paper, whose ratios are on another scale than PPO's."""
        if str(given.get("loss_type")).lower() == "gspo" and "clip_low" not in given:
            return {**cls.defaults, "clip_low": 3e-4, "clip_high": 4e-4}
        return cls.defaults

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss_type == "cispo" and self.clip_low != ClippedOptions.clip_low:
            raise InputError("--clip-low has no meaning for the cispo loss.")

    @property
    def ratio_bounds(self) -> tuple[float, float]:
        low, high = super().ratio_bounds
        return low, 5.0 if self.loss_type == "cispo" and self.clip_high is None else high

    @property
    def normalisation(self) -> Normalisation:
        loss = self.loss_type
        return "grpo" if loss == "gspo" else "dapo" if loss == "cispo" else loss


@dataclass(frozen=True)
class PpoOptions(ClippedOptions):
    """Proximal policy optimisation, with a critic"""

    defaults: ClassVar = {"lr": 3e-6}

    beta: float = option(0.05, "Weight of the per-token KL penalty.", at_least=0)
    kl_estimator: KlEstimator = option("k1", "Of d = log π/π_ref: d, d²/2 or e^-d - 1 + d.")
    kl_target: float | None = option(None, "Adapt beta towards this KL per response.", above=0)
    kl_horizon: int = option(10_000, "Responses over which beta adapts.", at_least=1)
    gamma: float = option(1.0, "Discount per token.", at_least=0, at_most=1)
    gae_lambda: float = option(0.95, "GAE's λ.", at_least=0, at_most=1)
    value_clip: float = option(0.2, "Clip a value's change at ± this; 0 is off.", at_least=0)
    whiten_advantages: bool = option(True, "Give advantages mean 0 and variance 1.")
    whiten_rewards: bool = option(False, "Give token rewards variance 1, keeping their mean.")
    critic: str | None = option(
        None, "The model that the critic starts from. Default: the reward model, else the policy."
    )
    critic_lr: float | None = option(None, "Default: the policy's.", at_least=0)
    critic_weight_decay: float | None = option(None, "Default: the policy's.", at_least=0)
    critic_warmup_steps: int = option(0, "First steps, which train only the critic.", at_least=0)
    ema_decay: float | None = option(None, "Also export averaged weights.", above=0, below=1)
    pretrain_data: tuple[str, ...] = option((), "Text for a language-model loss beside PPO's.")
    pretrain_weight: float = option(1.0, "Weight of that loss.", above=0)

    def __post_init__(self) -> None:
        if self.kl_target is not None and not self.beta:
            raise InputError("--kl-target adapts --beta by factors, so that must be above 0.")
        if self.kl_estimator != PpoOptions.kl_estimator and not self.beta:
            raise InputError("--kl-estimator shapes the KL penalty, so --beta must be above 0.")
        if self.kl_horizon != PpoOptions.kl_horizon and self.kl_target is None:
            raise InputError("--kl-horizon needs a --kl-target.")
        if self.pretrain_weight != PpoOptions.pretrain_weight and not self.pretrain_data:
            raise InputError("--pretrain-weight needs --pretrain-data.")

    @property
    def scores_policy(self) -> bool:
        return self.updates_per_rollout > 1 or self.uses_reference


@dataclass(frozen=True)
class DistillOptions(ClippedOptions):
    """On-policy distillation: a frozen teacher grades each token that the policy draws"""

    needs_rewards, model_options = False, ("teacher",)

    teacher: str = option("", "Hub name or folder of a model with the policy's vocabulary.")

    def __post_init__(self) -> None:
        if not self.teacher:
            raise InputError("distill needs a --teacher.")


METHOD_OPTIONS: Mapping[str, type[MethodOptions]] = {
    "sft": SftOptions,
    "reward": RewardModelOptions,
    "dpo": DpoOptions,
    "kto": KtoOptions,
    "ppo": PpoOptions,
    "rloo": RlooOptions,
    "grpo": GrpoOptions,
    "online-dpo": OnlineDpoOptions,
    "distill": DistillOptions,
}

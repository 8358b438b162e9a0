"""The options that all methods share, each with its type, default and meaning.

Names are flat: `lora_rank` is a Python argument, a YAML key and the flag `--lora-rank`. Sections
group them by the component that reads them. Nothing slow is imported here, so `--help` is quick.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, cast

from snugfit.config.values import RowsInMemory, as_assignments, read_assignments
from snugfit.errors import InputError

RowKind = Literal["responses", "pairs", "labelled", "prompts"]
Overlong = Literal["drop", "keep_start", "keep_end"]
Precision = Literal["auto", "bf16", "fp16", "fp32", "fp8"]

DEFAULT_TOKEN_LIMIT = 512
"""For sampled responses, and for a plan without data."""
TOKEN_LIMITS = ("max_prompt_tokens", "max_response_tokens")
LORA_RATE_FACTOR = 10
KEPT_CHECKPOINTS = 2
LORA_TARGETS = ("attention", "mlp", "experts")


def option(
    default: Any,
    meaning: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> Any:
    """Declare a field of an options class, with its help text and its bounds."""
    bounds = {"ge": at_least, "gt": above, "le": at_most, "lt": below}
    given = {key: bound for key, bound in bounds.items() if bound is not None}
    return field(default=default, metadata={"help": meaning, "bounds": given})


@dataclass(frozen=True)
class ModelOptions:
    """Model"""

    model: str = option("", "Hub name or folder. A PEFT adapter folder continues that adapter.")
    revision: str | None = option(None, "Branch, tag or commit of the model on the hub.")
    tokenizer: str | None = option(None, "Hub name or folder, if not the model's own.")
    random_weights: bool = option(False, "Build every model from its config, for benchmarks.")
    lora_rank: int = option(0, "LoRA on the blocks' linear layers; 0 trains all.", at_least=0)
    lora_alpha: float | None = option(None, "LoRA's alpha. Default: twice the rank.", above=0)
    lora_targets: tuple[Literal["attention", "mlp", "experts"], ...] = option(
        LORA_TARGETS, "Where adapters go. A shared expert counts as an MLP."
    )
    train_vision: bool = option(
        False, "Train the policy's vision tower and projector too: with LoRA, if the rest is."
    )
    precision: Precision = option(
        "auto",
        "Compute type. auto: bf16 where it is native. fp8: auto, with the blocks' matmuls in FP8.",
    )
    quantize: Literal["int8", "nf4"] | None = option(None, "Store frozen weights in fewer bits.")


@dataclass(frozen=True)
class DataOptions:
    """Data"""

    data: tuple[str | RowsInMemory, ...] = option(
        (),
        "Files, folders, globs or hub data sets to train on. "
        "Each may end in :config=X, :split=X, :sheet=X, :encoding=X, :quoting=false, "
        ":rows=N or :fraction=F.",
    )
    eval_data: tuple[str | RowsInMemory, ...] = option((), "The same, to evaluate on.")
    eval_fraction: float | None = option(
        None, "Or hold out this much of the data, by prompt.", above=0, below=1
    )
    stage_shares: tuple[float, ...] = option(
        (), "Divide the data among SFT, preference and online methods, such as 2 4 4."
    )
    columns: tuple[str, ...] = option(
        (),
        "Read a column under another name, as NAME=COLUMN. ignore=KEY leaves a column, or a key of "
        "a message, unread. chosen_wins, rejected_wins and kto_tag name a column of verdicts.",
    )
    chat_template: str | None = option(
        None, "tulu, chatml, hh, or Jinja as a file or as text. Default: the tokenizer's."
    )
    chat_template_kwargs: tuple[str, ...] = option(
        (), "Variables for the template, as NAME=VALUE, such as enable_thinking=false."
    )
    overlong: Overlong = option("drop", "Drop a row over a limit, or cut it and keep this side.")
    max_prompt_tokens: int | None = option(
        None, "Longest prompt. Default: the longest in the data.", at_least=1
    )
    max_response_tokens: int | None = option(
        None,
        "Longest response, with its stop token. Default: the longest in the data, "
        f"or {DEFAULT_TOKEN_LIMIT} if responses are sampled.",
        at_least=1,
    )
    max_image_tokens: int | None = option(
        None,
        "Scale each image down to at most this many tokens. Default: the processor's limit.",
        at_least=1,
    )

    def __post_init__(self) -> None:
        if self.eval_data and self.eval_fraction:
            raise InputError("Give --eval-data or --eval-fraction, not both.")
        shares = self.stage_shares
        if shares and (len(shares) != 3 or min(shares) < 0 or not sum(shares)):
            raise InputError("--stage-shares takes three shares, such as 2 4 4.")
        spelt = as_assignments(self.template_variables, "--chat-template-kwargs")
        object.__setattr__(self, "chat_template_kwargs", spelt)

    @property
    def template_variables(self) -> dict[str, Any]:
        return read_assignments(self.chat_template_kwargs, "--chat-template-kwargs")

    @property
    def holds_out(self) -> bool:
        return bool(self.eval_data or self.eval_fraction)

    def with_limits(self, positions: int | None) -> "DataOptions":
        """With defaults for the limits that were not given, for when there are no rows to go by."""
        prompt, response = self.max_prompt_tokens, self.max_response_tokens
        room = positions or 1 << 30
        prompt = prompt or max(1, min(DEFAULT_TOKEN_LIMIT, room - (response or room // 2)))
        response = response or max(1, min(DEFAULT_TOKEN_LIMIT, room - prompt))
        return replace(self, max_prompt_tokens=prompt, max_response_tokens=response)


@dataclass(frozen=True)
class RunOptions:
    """Run"""

    output: str | None = option(None, "The run folder.")
    steps: int | None = option(None, "Steps to train for.", at_least=1)
    epochs: float | None = option(None, "Passes over the data. Default: 1.", above=0)
    batch_size: int = option(8, "Rows per step; for online methods, prompts.", at_least=1)
    eval_every: int | None = option(None, "Steps between evaluations.", at_least=1)
    save_every: int | None = option(
        None, "Steps between checkpoints; 0 saves none. Default: every 30 minutes.", at_least=0
    )
    keep_checkpoints: int | None = option(
        None, f"How many of the newest stay. Default: {KEPT_CHECKPOINTS}.", at_least=1
    )
    keep_best: str | None = option(
        None, "Keep the weights of the best evaluation by this metric, such as eval_reward."
    )
    patience: int | None = option(
        None, "Stop after this many evaluations without a new best.", at_least=1
    )
    track: tuple[Literal["tensorboard", "wandb"], ...] = option(
        (), "Also send the metrics to tensorboard, wandb or both."
    )
    seed: int = option(0, "Seeds the data order, new weights and sampling.", at_least=0)

    def __post_init__(self) -> None:
        if self.steps is not None and self.epochs is not None:
            raise InputError("Give --steps or --epochs, not both.")


@dataclass(frozen=True)
class OptimizerOptions:
    """Optimizer"""

    optimizer: Literal["adamw", "adamw8bit", "rmsprop", "sgd"] = option(
        "adamw", "adamw8bit keeps its moments in 8 bits; sgd has no momentum."
    )
    lr: float = option(
        1e-6, f"Peak learning rate. LoRA multiplies the default by {LORA_RATE_FACTOR}.", at_least=0
    )
    lr_schedule: Literal["constant", "linear", "cosine"] = option("constant", "After the warm-up.")
    warmup_steps: int = option(0, "Steps over which the rate rises to its peak.", at_least=0)
    warmup_fraction: float = option(0.0, "Or this share of the run's steps.", at_least=0, below=1)
    weight_decay: float = option(0.0, "Decay of matrices; norms and biases have none.", at_least=0)
    max_grad_norm: float = option(1.0, "Clip the gradient's norm; 0 turns it off.", at_least=0)
    adam_beta1: float = option(0.9, "AdamW's first-moment decay.", at_least=0, below=1)
    adam_beta2: float = option(0.999, "AdamW's second-moment decay.", at_least=0, below=1)
    adam_epsilon: float = option(1e-8, "AdamW's epsilon.", above=0)

    def __post_init__(self) -> None:
        if self.warmup_steps and self.warmup_fraction:
            raise InputError("Give --warmup-steps or --warmup-fraction, not both.")
        for name in ("adam_beta1", "adam_beta2", "adam_epsilon"):
            changed = getattr(self, name) != getattr(OptimizerOptions, name)
            if changed and not self.optimizer.startswith("adamw"):
                raise InputError(f"--{name.replace('_', '-')} has no meaning for {self.optimizer}.")


@dataclass(frozen=True)
class ResourceOptions:
    """Resources"""

    ranks: int | None = option(None, "Processes here. Default: one per GPU.", at_least=1)
    memory_limit: str | None = option(None, "Per rank, such as 24GiB. Default: what is free.")
    pin: tuple[str, ...] = option((), "Override a choice of the plan, as LEVER=VALUE.")


@dataclass(frozen=True)
class SamplingOptions:
    """Sampling"""

    samples_per_prompt: int = option(1, "Completions for each prompt.", at_least=1)
    temperature: float = option(1.0, "Divides logits, in sampling and in training.", above=0)
    top_k: int = option(0, "Sample from this many likeliest tokens; 0 is off.", at_least=0)
    top_p: float = option(1.0, "Sample from this much probability; 1 is off.", above=0, at_most=1)
    stop_token: tuple[str, ...] = option((), "Tokens that end a completion, besides the model's.")
    stop: tuple[str, ...] = option((), "Strings that end a completion, or an episode's turn.")
    rollout_precision: Literal["fp8"] | None = option(
        None, "Generate with weights and a cache in FP8. Default: as the model trains."
    )
    log_samples: int = option(4, "Completions kept per step; -1 keeps all.", at_least=-1)
    expected_response_tokens: int | None = option(
        None, "A completion's usual length, for the plan's seconds and choices.", at_least=1
    )
    eval_samples: int | None = option(
        None, "Completions for each held-out prompt. Adds eval_pass@K.", at_least=1
    )
    eval_temperature: float | None = option(
        None, "For evaluation; 0 is greedy. Default: as in training.", at_least=0
    )
    pass_reward: float = option(1.0, "The reward from which a completion counts for eval_pass@K.")

    def for_evaluation(self) -> "SamplingOptions":
        if self.eval_temperature == 0:
            return replace(self, samples_per_prompt=self.eval_samples or 1, temperature=1, top_k=1)
        samples = self.eval_samples or self.samples_per_prompt
        temperature = self.eval_temperature or self.temperature
        return replace(self, samples_per_prompt=samples, temperature=temperature)


_Plugin = str | Callable[..., Any]


@dataclass(frozen=True)
class EpisodeOptions:
    """Episodes"""

    tools: tuple[_Plugin, ...] = option(
        (), "Functions that the model may call, as FILE.py:FUNCTION."
    )
    environment: tuple[_Plugin | Mapping[str, _Plugin], ...] = option(
        (),
        "A class with reset() whose public methods are tools, as FILE.py:CLASS. Or several, as "
        "NAME=FILE.py:CLASS, for rows to choose from in their environment column.",
    )
    reply: _Plugin | None = option(
        None, "A function that answers a turn with no tool call, as FILE.py:FUNCTION."
    )
    max_turns: int | None = option(None, "The most turns that an episode samples.", at_least=1)
    max_turn_tokens: int | None = option(None, "The most tokens that one turn samples.", at_least=1)
    max_result_chars: int = option(16_384, "A tool's result is cut to this length.", at_least=1)
    tool_timeout: float = option(
        60.0, "Seconds that a tool, a reply or a reset may take.", above=0, at_most=10**9
    )

    def __post_init__(self) -> None:
        if None in self.factories and len(self.environment) > 1:
            raise InputError("Several environments each need a name: NAME=FILE.py:CLASS.")
        if len(self.factories) < len(self.environment):
            raise InputError("--environment gives a name twice, or is an empty dictionary.")
        for name in ("max_turns", "max_turn_tokens", "max_result_chars", "tool_timeout"):
            if not self.are_played and getattr(self, name) != getattr(EpisodeOptions, name):
                spelt = name.replace("_", "-")
                raise InputError(f"--{spelt} needs --tools, --environment or --reply.")
        has_results = self.tools or self.environment
        if not has_results and self.max_result_chars != EpisodeOptions.max_result_chars:
            raise InputError("--max-result-chars is for tools' results. A reply is never cut.")

    @property
    def are_played(self) -> bool:
        return bool(self.tools or self.environment or self.reply)

    @property
    def factories(self) -> dict[str | None, _Plugin]:
        """Of the environments, by name. A single one has none."""
        factories: dict[str | None, _Plugin] = {}
        for given in self.environment:
            if isinstance(given, Mapping):
                factories.update(given.items())
            elif isinstance(given, str) and (named := re.fullmatch(r"([^=/]+)=(.+)", given)):
                factories[named[1]] = named[2]
            else:
                factories[None] = given
        return factories

    @property
    def plugins(self) -> list[_Plugin]:
        return [*self.tools, *self.factories.values(), *filter(None, [self.reply])]


@dataclass(frozen=True)
class RewardOptions:
    """Rewards"""

    reward: tuple[str | Callable[..., Any], ...] = option(
        (),
        "Reward functions, as FILE.py:FUNCTION or package.module.function, "
        "or the built-in answer or math.",
    )
    reward_model: tuple[str, ...] = option((), "Reward models, by hub name or folder.")
    reward_model_revision: tuple[str, ...] = option((), "A hub revision for each reward model.")
    reward_weights: tuple[float, ...] = option((), "One per function, then one per reward model.")
    reward_timeout: float = option(
        120.0, "Seconds that a reward function may take for each completion.", above=0
    )
    score_clip: float | None = option(None, "Clip the summed reward to ± this.", above=0)
    missing_stop_penalty: float | None = option(
        None, "Penalty for a completion that is cut off at the limit.", at_least=0
    )
    missing_stop_mode: Literal["subtract", "replace"] = option(
        "subtract", "Subtract the penalty, or replace the reward with its negative."
    )
    overlong_buffer: int = option(
        0, "Penalise length, from 0 to 1 across this many tokens before the limit.", at_least=0
    )

    def __post_init__(self) -> None:
        count = len(self.reward) + len(self.reward_model)
        if self.reward_weights and len(self.reward_weights) != count:
            raise InputError(f"--reward-weights needs one weight for each of the {count} rewards.")
        if self.reward_model_revision and len(self.reward_model_revision) != len(self.reward_model):
            raise InputError("--reward-model-revision needs one revision for each --reward-model.")
        if self.missing_stop_mode == "replace" and self.missing_stop_penalty is None:
            raise InputError("--missing-stop-mode replace needs a --missing-stop-penalty.")

    @property
    def is_given(self) -> bool:
        return bool(self.reward or self.reward_model)


@dataclass(frozen=True)
class MethodOptions:
    """A method's own options, and what the planner must know about the method."""

    rows: ClassVar[RowKind] = "prompts"
    """What the method reads. One that reads prompts is online: it samples and scores."""
    head: ClassVar[Literal["tokens", "scalar"]] = "tokens"
    """What the trained model puts out."""
    needs_rewards: ClassVar[bool] = True
    """Whether an online method learns from rewards. Otherwise any are only reported."""
    fewest_samples: ClassVar[int] = 1
    """The least `samples_per_prompt` that the method can learn from."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Defaults of the shared options that differ for this method."""
    model_options: ClassVar[tuple[str, ...]] = ("critic",)
    """Its options that name a model. A resumed run compares those by content, so they may move."""

    # The trainer reads these. A method makes one a flag by declaring a field of that name.
    update_epochs = 1
    mini_batches = 1
    critic_warmup_steps = 0
    pretrain_data = tuple[str, ...]()
    ema_decay = cast(float | None, None)
    mask_truncated = False

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """`defaults`, with any that depend on the `given` options."""
        return cls.defaults

    @property
    def whole_groups(self) -> bool:
        """Whether the loss must see all of a prompt's responses at once."""
        return False

    @property
    def uses_reference(self) -> bool:
        return getattr(self, "beta", 0) > 0

    @property
    def plugin_names(self) -> tuple[str, ...]:
        """Its options' values that may be FILE.py:NAME, which every rank must then import."""
        return ()

    @property
    def scores_policy(self) -> bool:
        """Whether a step takes the policy's log-probabilities in a pass before its update."""
        return False


@dataclass(frozen=True)
class Config:
    """All of a job's options. An offline method has no `sampling`, `episodes` or `rewards`."""

    method: str
    algorithm: MethodOptions
    model: ModelOptions
    data: DataOptions
    run: RunOptions
    optimizer: OptimizerOptions
    resources: ResourceOptions
    sampling: SamplingOptions | None = None
    episodes: EpisodeOptions | None = None
    rewards: RewardOptions | None = None
    rate_is_default: bool = False
    trains: bool = True
    """False in an evaluation alone, which may name another `reference` than its model."""
    reference: str | None = None

    def with_adapter_rate(self) -> "Config":
        """The default learning rate of an adapter, unless a rate has been given or settled."""
        if not self.rate_is_default:
            return self
        optimizer = replace(self.optimizer, lr=self.optimizer.lr * LORA_RATE_FACTOR)
        return replace(self, optimizer=optimizer, rate_is_default=False)

    def __post_init__(self) -> None:
        if not self.model.model:
            raise InputError("--model is required.")
        if self.sampling is not None and "" in self.sampling.stop:
            raise InputError("--stop cannot be an empty string.")
        fewest = self.algorithm.fewest_samples
        if self.trains and self.sampling and self.sampling.samples_per_prompt < fewest:
            raise InputError(
                f"{self.method} compares a prompt's completions, "
                f"so --samples-per-prompt must be at least {fewest}."
            )
        limit = self.data.max_response_tokens
        if self.rewards and limit and self.rewards.overlong_buffer > limit:
            raise InputError(f"--overlong-buffer is more than a completion's {limit} tokens.")
        if self.sampling and limit and (self.sampling.expected_response_tokens or 0) > limit:
            raise InputError(f"--expected-response-tokens is more than the limit of {limit}.")
        completions = self.sampling and self.run.batch_size * self.sampling.samples_per_prompt
        if self.trains and completions and self.algorithm.mini_batches > completions:
            raise InputError(
                f"--mini-batches is more than the {completions} completions of a step."
            )

"""What TRL's `rloo` and `grpo` have beyond its other commands."""

from snugfit.config.values import convert
from snugfit.errors import InputError
from snugfit.translate.draft import Draft

_NORMALISATIONS = {"dapo": "dapo", "grpo": "grpo", "dr_grpo": "dr_grpo"}
_SCALINGS = {"group": "group", "batch": "batch", "none": "none"}
_SCALINGS |= {"true": "group", "True": "group", "false": "none", "False": "none"}
_ACCURACY = ("accuracy_reward", "reasoning_accuracy_reward", "accuracy")  # the last is Open R1's
_GENERATION = {name: name for name in ("temperature", "top_p", "top_k")}
_GENERATION |= dict.fromkeys(("max_new_tokens", "max_tokens"), "max_response_tokens")


def translate(draft: Draft) -> int:
    """Returns the number of updates for each rollout."""
    flags, is_grpo = draft.flags, draft.method == "grpo"
    updates = _batch(draft, flags.count("num_generations", 8 if is_grpo else 2))
    draft.carry("max_prompt_tokens", "max_prompt_length", kind=int)
    if "max_prompt_tokens" in draft.options:
        draft.put("overlong", "keep_end", "max_prompt_length")
    _sampling(draft)
    draft.carry("beta", "beta", 0.0 if is_grpo else 0.05)
    draft.carry("clip_low", "epsilon", 0.2)
    draft.carry("clip_high", "epsilon_high", kind=float)
    if is_grpo:
        draft.choose("loss_type", "loss_type", "dapo", _NORMALISATIONS)
        draft.choose("scale_rewards", "scale_rewards", "group", _SCALINGS)
    elif len(bounds := flags.words("reward_clip_range")) == 2 and bounds[0] == f"-{bounds[1]}":
        clip = convert(bounds[1], float, "--reward_clip_range")
        draft.put("score_clip", clip, "reward_clip_range")
    for flag in ("vllm_structured_outputs_regex", "vllm_guided_decoding_regex"):
        draft.lose(flag, "completions cannot be held to a pattern")
    _rewards(draft)
    return updates


def _sampling(draft: Draft) -> None:
    flags = draft.flags
    draft.carry("max_response_tokens", "max_completion_length", 512)
    draft.carry("temperature", "temperature", 1.0)
    draft.carry("top_p", "top_p", kind=float)
    draft.carry("top_k", "top_k", kind=int)
    for name, value in flags.structure("generation_kwargs").items():
        if name in _GENERATION:
            draft.put(_GENERATION[name], value, "generation_kwargs")
        else:
            draft.lose("generation_kwargs", f"no counterpart of its {name} is known")
    if draft.options.get("top_k") == -1:  # vLLM's word for off
        draft.options["top_k"] = 0
    if token := flags.get("eos_token"):
        draft.put("stop_token", [token], "eos_token")
    draft.unneeded("generation_kwargs", "eos_token")


def _batch(draft: Draft, samples: int) -> int:
    flags = draft.flags
    origins = (
        *("per_device_train_batch_size", "gradient_accumulation_steps"),
        *("steps_per_generation", "generation_batch_size"),
    )
    at_once = flags.count(origins[0], 8) * draft.ranks
    accumulated = flags.count(origins[1], 1)
    update = at_once * accumulated
    rollout = flags.count(origins[3], at_once * flags.count(origins[2], accumulated))
    # Rollouts that feed one update all come from the same policy, so they are one rollout.
    rollout = max(rollout, update)
    if rollout % samples:
        raise InputError(
            f"{rollout} completions on {draft.ranks} ranks do not divide into groups of {samples}. "
            "Say how many GPUs the run had: snugfit translate --ranks N -- ..."
        )
    if rollout % update:
        draft.differs(f"Updates of {update} completions do not divide a rollout of {rollout}.")
    working = f"{rollout} completions / {samples}"
    draft.put("batch_size", rollout // samples, *origins, working=working)
    draft.put("samples_per_prompt", samples, "num_generations")
    draft.put("mini_batches", rollout // update, working=f"{update} completions an update")
    draft.put("update_epochs", flags.count("num_iterations", 1), "num_iterations")
    return rollout // update * draft.options["update_epochs"]


def _rewards(draft: Draft) -> None:
    """TRL's weights start with the reward model's, and ours end with it."""
    flags = draft.flags
    models = [model] if (model := flags.get("reward_model_name_or_path")) else []
    names = flags.words("reward_funcs")
    weights = flags.weights("reward_weights", len(models) + len(names), "reward")
    functions, kept_weights = [], []
    for name, weight in zip(names, weights[len(models) :], strict=True):
        if function := _function(draft, name):
            functions.append(function)
            kept_weights.append(weight)
    if functions:
        draft.put("reward", functions, "reward_funcs")
    draft.put("reward_model", models or None, "reward_model_name_or_path")
    if "reward_weights" in flags:
        draft.put("reward_weights", kept_weights + weights[: len(models)], "reward_weights")


def _function(draft: Draft, name: str) -> str | None:
    if "." in name:
        return name
    if name in _ACCURACY:
        draft.rename("answer", "solution", working=f"where {name} looks")
        exact = name if name.endswith("_reward") else "accuracy_reward"
        reasoning = " It also gives 1 with no </think>." * name.startswith("reasoning")
        draft.differs(
            f"{name} becomes math, which is laxer: it also takes an answer in plain text, where "
            f"TRL wanted \\boxed or other LaTeX. It ignores answers inside reasoning.{reasoning} "
            f"For the same scores, install TRL and put trl.rewards.{exact} in its place."
        )
        return "math"
    if name == "think_format_reward":
        draft.differs(f"{name} is TRL's own function, so TRL must be installed.")
        return f"trl.rewards.{name}"
    draft.lose("reward_funcs", f"{name} is not built in; give it as FILE.py:FUNCTION")
    return None

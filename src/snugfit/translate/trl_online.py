"""What TRL's `rloo`, `grpo` and `distillation` have beyond its other commands."""

from snugfit.config.values import convert
from snugfit.errors import InputError
from snugfit.translate.draft import Draft

_LOSSES = {name: name for name in ("dapo", "grpo", "dr_grpo", "cispo")}
_SCALINGS = {"group": "group", "batch": "batch", "none": "none"}
_SCALINGS |= {"true": "group", "True": "group", "false": "none", "False": "none"}
_ACCURACY = ("accuracy_reward", "reasoning_accuracy_reward", "accuracy")  # the last is Open R1's
_GENERATION = {name: name for name in ("temperature", "top_p", "top_k")}
_GENERATION |= dict.fromkeys(("max_new_tokens", "max_tokens"), "max_response_tokens")
_GENERATION |= dict.fromkeys(("stop", "stop_strings"), "stop")
_CORRECTION = "vllm_importance_sampling_"
_PUNISHED_LENGTHS = 1024, 1280
"""Where the get_soft_overlong_punishment of TRL's script begins, and where it reaches -1."""


def translate(draft: Draft) -> int:
    """Returns the number of updates for each rollout."""
    flags, samples = draft.flags, {"grpo": 8, "rloo": 2, "distill": 1}[draft.method]
    updates = _batch(draft, flags.count("num_generations", samples))
    draft.carry("max_prompt_tokens", "max_prompt_length", kind=int)
    if "max_prompt_tokens" in draft.options:
        draft.put("overlong", "keep_end", "max_prompt_length")
    _sampling(draft)
    _episodes(draft)
    {"grpo": _grpo, "rloo": _rloo, "distill": _distillation}[draft.method](draft)
    draft.carry("mask_truncated", "mask_truncated_completions", kind=bool)
    for flag in ("vllm_structured_outputs_regex", "vllm_guided_decoding_regex"):
        draft.lose(flag, "completions cannot be held to a pattern")
    _rewards(draft)
    return updates


def _rloo(draft: Draft) -> None:
    draft.carry("beta", "beta", 0.05)
    _clips(draft)
    if len(bounds := draft.flags.words("reward_clip_range")) == 2 and bounds[0] == f"-{bounds[1]}":
        clip = convert(bounds[1], float, "--reward_clip_range")
        draft.put("score_clip", clip, "reward_clip_range")


def _grpo(draft: Draft) -> None:
    flags, level = draft.flags, "importance_sampling_level"
    draft.carry("beta", "beta", 0.0)
    draft.choose("loss_type", "loss_type", "dapo", _LOSSES)
    loss = draft.options["loss_type"]
    if loss != "cispo":
        _clips(draft)
    elif (cap := flags.get("epsilon_high", kind=float) or flags.get("epsilon", 0.2)) > 1:
        draft.put(
            "clip_high", round(cap - 1, 12), "epsilon_high", "epsilon", working=f"{cap:g} - 1"
        )
    else:
        draft.differs(f"CISPO's weights are capped at 5, not {cap:g}.", "epsilon_high", "epsilon")
    if flags.get(level) == "sequence" and loss == "cispo":
        draft.lose(level, "CISPO's ratios are each token's own")
    elif flags.get(level) == "sequence":
        draft.put("loss_type", "gspo", level, "loss_type")
        if loss != "grpo":
            draft.differs(f"Completions count alike, as in GSPO's paper, and not as in {loss}.")
    draft.choose("scale_rewards", "scale_rewards", "group", _SCALINGS)
    if flags.get("use_vllm", False) or draft.left(f"{_CORRECTION}*"):
        _correction(draft)


def _clips(draft: Draft) -> None:
    draft.carry("clip_low", "epsilon", 0.2)
    draft.carry("clip_high", "epsilon_high", kind=float)


def _correction(draft: Draft) -> None:
    flags, switch, mode = draft.flags, f"{_CORRECTION}correction", f"{_CORRECTION}mode"
    if not flags.get(switch, True):
        draft.put("importance_cap", 0, switch)
        return
    caps = f"{_CORRECTION}cap", f"{_CORRECTION}clip_max"
    draft.put(
        "importance_cap", flags.get(flags.first_given(*caps), kind=float) or 3.0, *caps, switch
    )
    if (kind := flags.get(mode, "sequence_mask")) != "token_truncate":
        draft.differs(f"The sampler's correction is token_truncate, and not {kind}.", mode)
    if flags.get(f"{_CORRECTION}clip_min", kind=float):
        draft.lose(f"{_CORRECTION}clip_min", "importance weights have no lower bound")


def _distillation(draft: Draft) -> None:
    draft.require("teacher", "teacher_model_name_or_path")
    draft.lose("teacher_model_revision", "download that revision, and give its folder as teacher")
    if draft.flags.get("beta", 1.0) != 1:
        draft.lose("beta", "the loss is always the reverse KL divergence, as with 1")
    draft.unneeded("beta")
    draft.differs("The divergence is estimated at the sampled tokens, not over the vocabulary.")


def _episodes(draft: Draft) -> None:
    """TRL takes tools and environments in Python, so only a script's own flags can name them."""
    flags, rounds = draft.flags, "max_tool_calling_iterations"
    draft.put("tools", flags.words("tools") or None, "tools")
    draft.carry("environment", "environment_factory")
    count = flags.get(rounds, kind=int)
    if count is not None and {"tools", "environment"} & draft.options.keys():
        draft.put("max_turns", count + 1, rounds, working=f"{count} with calls, and the answer")
    elif count is not None:
        advice = "tools: [FILE.py:FUNCTION] or environment: FILE.py:CLASS"
        draft.lose(rounds, f"add the script's {advice}, and with it max_turns: {count + 1}")
    draft.unneeded(rounds)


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
        if name == "get_soft_overlong_punishment":
            _overlong(draft, weight)
        elif function := _function(draft, name):
            functions.append(function)
            kept_weights.append(weight)
    if functions:
        draft.put("reward", functions, "reward_funcs")
    draft.put("reward_model", models or None, "reward_model_name_or_path")
    if "reward_weights" in flags:
        draft.put("reward_weights", kept_weights + weights[: len(models)], "reward_weights")


def _overlong(draft: Draft, weight: float) -> None:
    (start, end), limit = _PUNISHED_LENGTHS, draft.options["max_response_tokens"]
    buffer = min(end - start, limit)
    draft.put("overlong_buffer", buffer, "reward_funcs", working="get_soft_overlong_punishment")
    if limit != end or weight != 1:
        draft.differs(
            f"The length penalty rises to 1 across the last {buffer} of {limit} tokens. "
            f"TRL's rose to {weight:g} from {start} to {end} tokens, whatever the limit."
        )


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

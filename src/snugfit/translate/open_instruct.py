"""open-instruct's PPO and online DPO, with the defaults of October 2024."""

from pathlib import PurePath

from snugfit.errors import InputError
from snugfit.readers.reading import SUFFIXES, format_suffix
from snugfit.translate.draft import Draft
from snugfit.translate.flags import Flags

_ESTIMATORS = {"kl1": "k1", "kl2": "k2", "kl3": "k3"}
_UNNEEDED = (
    *("gradient_checkpointing", "local_rollout_forward_batch_size", "per_device_eval_batch_size"),
    *("vllm_*", "attn_implementation", "torch_dtype", "use_cache", "num_proc", "async_mode"),
    *("num_train_epochs", "load_from_cache_file"),
)
_BOOKKEEPING = (
    *("exp_name", "run_name", "with_tracking", "wandb_*", "*push_to_hub", "hf_*"),
    *("*try_launch_beaker*", "num_evals"),
)


def translate(program: str, flags: Flags, ranks: int) -> Draft:
    is_ppo = PurePath(program).stem.startswith("ppo")
    draft = Draft("open-instruct", "ppo" if is_ppo else "online-dpo", flags, ranks)
    draft.require("model", "model_name_or_path")
    draft.revision("revision", "model_revision", "model")
    draft.carry("reward_model", "reward_model_path", "EleutherAI/pythia-160m")
    draft.revision("reward_model_revision", "reward_model_revision", "reward_model")
    draft.carry("output", "output_dir")
    draft.lose("checkpoint_output_dir", "checkpoints are kept in output; the same command resumes")
    _data(draft)
    _batch(draft)
    _sampling(draft)
    draft.carry("beta", "beta", 0.05)
    (_ppo if is_ppo else _online_dpo)(draft)

    draft.carry("lr", "learning_rate", 2e-5)
    draft.schedule("linear", "warm_up_steps", flags.get("warm_up_steps", 0))
    draft.carry("adam_epsilon", "eps", 1e-5)
    draft.put("weight_decay", 0.01)  # PyTorch's, which the scripts leave as it is
    draft.put("max_grad_norm", 0.0)
    draft.carry("seed", "seed", 1)
    if flags.get("async_mode", True) and "no_async_mode" not in flags:
        draft.differs(
            "Rollouts come from the current policy; they were one step old.", "async_mode"
        )
    if (stretch := flags.get("num_train_epochs", 1)) > 1:
        draft.differs(
            f"The rate's schedule ends with the run. It was laid out for {stretch} times as many "
            "steps, and so decayed less.",
            "num_train_epochs",
        )
    draft.unneeded(*_UNNEEDED, "no_async_mode")
    if flags.get("with_tracking", False):
        draft.put("track", ["wandb"], "with_tracking")
    draft.bookkeeping(*_BOOKKEEPING)
    return draft


def _data(draft: Draft) -> None:
    flags = draft.flags
    _mixer(draft, "data", "dataset_mixer", "dataset_train_splits")
    _mixer(draft, "eval_data", "dataset_eval_mixer", "dataset_eval_splits")
    draft.rename("messages", flags.get("sft_messages_key", "messages"), "sft_messages_key")
    if flags.get("chat_template") == "tulu":
        draft.carry("chat_template", "chat_template")
        draft.differs("A model that uses a start token gets one. open-instruct's tulu had none.")
    elif "chat_template" in flags:
        draft.lose("chat_template", "only tulu is built in; give this one as a Jinja file")
    else:
        draft.differs(
            "The tokenizer's chat template is used. open-instruct replaced it with a plain one of "
            "its own; to keep that, give it as a chat_template file."
        )
    draft.differs("The reward model reads through its own chat template, not the policy's.")
    limit = flags.first_given("max_prompt_token_lenth", "max_prompt_token_length")
    draft.carry("max_prompt_tokens", limit, kind=int)
    draft.put("overlong", "drop")
    draft.lose("max_token_length", "rows are dropped for their prompt, not for the unused answer")


def _mixer(draft: Draft, option: str, flag: str, splits_flag: str) -> None:
    if flag not in draft.flags:
        return
    try:
        amounts = {name: float(n) for name, n in draft.flags.structure(flag).items()}
    except (ValueError, TypeError) as error:
        raise InputError(f"""--{flag} must be JSON such as '{{"name": 1.0}}'.""") from error
    splits = draft.flags.words(splits_flag) or [""] * len(amounts)
    sources = []
    for (name, amount), split in zip(amounts.items(), splits, strict=False):
        share = f":rows={amount:.0f}" if amount > 1 else f":fraction={amount}" * (amount < 1)
        has_splits = bool(split) and format_suffix(name) not in SUFFIXES
        if amount:
            sources.append(name + f":split={split}" * has_splits + share)
    draft.put(option, sources, flag, splits_flag)
    if skipped := list(amounts)[len(splits) :]:
        draft.differs(
            f"{', '.join(skipped)} had no entry in --{splits_flag}, so open-instruct left it out "
            "without a word. It is left out here too."
        )


def _batch(draft: Draft) -> None:
    flags = draft.flags
    origins = "per_device_train_batch_size", "gradient_accumulation_steps", "num_mini_batches"
    each, accumulated, parts = map(flags.count, origins, (1, 8, 1))
    batch = each * accumulated * parts * draft.ranks
    working = f"{each} x {accumulated} x {parts} x {draft.ranks}"
    if draft.method == "ppo":
        draft.put("batch_size", batch, *origins, working=working)
        draft.carry("samples_per_prompt", "number_samples_per_prompt", kind=int)
    else:
        samples = flags.count("num_generation_per_prompt", 2)
        prompts = max(1, batch // samples)
        draft.put("batch_size", prompts, *origins, working=f"{working} / {samples}")
        draft.put("samples_per_prompt", samples, "num_generation_per_prompt")
    episodes = flags.count("total_episodes", 100_000)
    steps = max(1, episodes // batch)
    draft.put("steps", steps, "total_episodes", working=f"{episodes} / {batch}")
    if "eval_data" in draft.options:
        draft.put("eval_every", max(1, steps // flags.count("num_evals", 4)), "num_evals")
    if (every := flags.get("save_freq", -1)) > 0:
        draft.put("save_every", every, "save_freq")
    draft.bookkeeping("save_freq")


def _sampling(draft: Draft) -> None:
    flags = draft.flags
    draft.carry("max_response_tokens", "response_length", 53)
    draft.carry("temperature", "temperature", 0.7)
    if flags.get("stop_token") == "period":
        draft.put("stop_token", ["."], "stop_token")
    elif flags.get("stop_token") == "eos":
        draft.unneeded("stop_token")
    if not flags.get("non_stop_penalty", False):
        draft.unneeded("non_stop_penalty", "penalty_reward_value")
    elif (score := flags.get("penalty_reward_value", -1.0)) > 0:
        draft.lose("penalty_reward_value", "a cut-off completion cannot be given a positive score")
    else:
        draft.put("missing_stop_mode", "replace", "non_stop_penalty")
        draft.put("missing_stop_penalty", abs(score), "penalty_reward_value")
    if not flags.get("min_response_length", 0):
        draft.unneeded("min_response_length")


def _ppo(draft: Draft) -> None:
    draft.carry("update_epochs", "num_epochs", 4)
    draft.carry("mini_batches", "num_mini_batches", 1)
    draft.carry("clip_low", "cliprange", 0.2)
    draft.carry("value_clip", "cliprange_value", 0.2)
    draft.carry("gamma", "gamma", 1.0)
    draft.carry("gae_lambda", "lam", 0.95)
    draft.choose("kl_estimator", "kl_estimator", "kl1", _ESTIMATORS)
    draft.put("whiten_advantages", True)
    draft.carry("whiten_rewards", "whiten_rewards", False)
    draft.differs(
        "The critic has its own optimizer and no loss coefficient. Adam cancels a constant factor, "
        "except against its epsilon.",
        "vf_coef",
    )
    draft.differs("Whitening and loss means cover the whole batch, not one rank's micro-batch.")


def _online_dpo(draft: Draft) -> None:
    flags = draft.flags
    draft.choose("loss_type", "loss_type", "sigmoid", {"sigmoid": "sigmoid", "ipo": "ipo_sum"})
    epochs, parts = flags.count("num_epochs", 4), flags.count("num_mini_batches", 1)
    if epochs * parts > 1:
        draft.differs(
            f"Each rollout gives one update. open-instruct made {epochs} passes over it, "
            f"in {parts} mini-batches.",
            "num_epochs",
            "num_mini_batches",
        )
    draft.unneeded("num_epochs")

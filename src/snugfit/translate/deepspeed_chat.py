"""DeepSpeed-Chat's three steps, each of which is a `main.py`."""

from snugfit.translate.draft import Draft
from snugfit.translate.flags import Flags

_UNNEEDED = (
    *("*zero_stage", "*gradient_checkpointing", "offload*", "enable_hybrid_engine", "deepspeed*"),
    *("inference_tp_size", "tp_gather_partition_size", "unpin_actor_parameters", "local_rank"),
    *("release_inference_cache", "per_device_eval_batch_size", "num_padding_at_beginning"),
    *("data_output_path", "preprocessing_num_workers", "enable_mixed_precision_lora"),
    *("compute_fp32_loss", "align_overflow", "master_port", "disable_*dropout"),
)
_BOOKKEEPING = ("*tensorboard*", "print_*", "eval_interval", "eval_iters")
_READ_AS_THEY_ARE = ("Dahoas/rm-static", "Dahoas/full-hh-rlhf")
_EMA_DECAY = 0.992


def translate(program: str, flags: Flags, ranks: int) -> Draft:
    draft = Draft("DeepSpeed-Chat", _method(program, flags), flags, ranks)
    role = "actor_" if draft.method == "ppo" else ""
    draft.require("model", f"{role}model_name_or_path")
    draft.choose("precision", "dtype", "fp16", {"fp16": "fp16", "bf16": "bf16"})
    _data(draft)
    draft.carry("output", "output_dir")
    draft.carry("epochs", "num_train_epochs", 1.0)
    (_ppo if draft.method == "ppo" else _offline)(draft)
    if draft.method == "sft" and "step1" not in program:
        draft.differs(
            "This was taken for step 1. For step 2, give the script's path with its folder."
        )
    draft.put("adam_beta2", 0.95)
    draft.put("max_grad_norm", 1.0)
    draft.unneeded(*_UNNEEDED)
    if flags.get("enable_tensorboard", False):
        draft.put("track", ["tensorboard"], "enable_tensorboard")
    draft.bookkeeping(*_BOOKKEEPING)
    return draft


def _method(program: str, flags: Flags) -> str:
    if "actor_model_name_or_path" in flags or "step3" in program:
        return "ppo"
    if "step1" in program:
        return "sft"
    if "dpo" in program.lower() or "beta" in flags:
        return "dpo"
    return "reward" if "step2" in program or "num_padding_at_beginning" in flags else "sft"


def _data(draft: Draft) -> None:
    flags = draft.flags
    names = flags.words("data_path") or ["Dahoas/rm-static"]
    sources = ["data/train.json" if name == "local/jsonfile" else name for name in names]
    draft.put("data", sources, "data_path")
    shares = flags.get("data_split", "2,4,4").replace("/", ",").split(",")
    draft.put("stage_shares", [int(n) if n.isdecimal() else n for n in shares], "data_split")
    draft.differs("The stages' shares have the same sizes, but not the same rows as before.")
    if others := [name for name in names if name not in _READ_AS_THEY_ARE]:
        draft.differs(
            f"DeepSpeed-Chat may have added its own speaker names to {', '.join(others)}. "
            "See how the rows are read with `snugfit data`."
        )


def _ppo(draft: Draft) -> None:
    flags = draft.flags
    draft.require("reward_model", "critic_model_name_or_path")
    updates = _rollout(draft)
    draft.carry("max_prompt_tokens", "max_prompt_seq_len", 256)
    draft.carry("max_response_tokens", "max_answer_seq_len", 256)
    draft.put("overlong", "drop")
    draft.carry("lr", "actor_learning_rate", 9.65e-6)
    draft.carry("critic_lr", "critic_learning_rate", 5e-6)
    draft.carry("weight_decay", "actor_weight_decay", 0.0)
    draft.carry("critic_weight_decay", "critic_weight_decay", 0.0)
    draft.schedule("cosine", "num_warmup_steps", flags.get("num_warmup_steps", 100), updates)
    draft.carry("seed", "seed", kind=int)
    for option, value in {"beta": 0.1, "score_clip": 5.0, "whiten_advantages": False}.items():
        draft.put(option, value)
    _lora(draft, "actor_")
    critic_rank, rank = flags.get("critic_lora_dim", 0), draft.options.get("lora_rank", 0)
    if critic_rank != rank:
        draft.differs("The critic has the policy's LoRA rank, or none.", "critic_lora_dim")
    if critic_rank and rank:
        rate = "critic_lora_learning_rate"
        origins = rate, "critic_lora_dim", "critic_learning_rate"
        draft.put("critic_lr", flags.get(rate, 5e-4), *origins)
    draft.unneeded("critic_lora_*")
    if flags.get("enable_ema", False):
        # It averaged after every micro-batch, and we do so after every update.
        times = flags.count("gradient_accumulation_steps", 1)
        working = f"{_EMA_DECAY} for each of an update's {times} micro-batches" * (times > 1)
        draft.put("ema_decay", round(_EMA_DECAY**times, 6), "enable_ema", working=working)
    text = "unsupervised_dataset_name", "unsupervised_dataset_config_name"
    if all(name in flags for name in text):
        draft.put("pretrain_data", [":config=".join(map(flags.get, text))], *text)
        draft.carry("pretrain_weight", "unsup_coef", 27.8)
    draft.unneeded(*text, "unsup_coef")
    _dropout(draft, "actor_")
    _dropout(draft, "critic_")
    draft.differs(
        "Completions are sampled at temperature 1. DeepSpeed-Chat decoded Llama greedily, and "
        "other models by their generation config. It also dropped one-token answers."
    )
    draft.differs("The reward model and critic read their own tokenizer's ids, not the actor's.")
    draft.differs("Loss means cover the whole update, not one rank's micro-batch.")


def _rollout(draft: Draft) -> int:
    """Returns the number of updates for each rollout."""
    flags = draft.flags
    # The second names are those of early versions.
    origins = (
        flags.first_given("per_device_generation_batch_size", "per_device_train_batch_size"),
        flags.first_given("generation_batches", "generation_batch_numbers"),
        flags.first_given("per_device_training_batch_size", "per_device_mini_train_batch_size"),
        "gradient_accumulation_steps",
    )
    generated, buffered, each, accumulated = map(flags.count, origins, (16, 1, 16, 1))
    rollout = generated * buffered * draft.ranks
    update = min(each, generated) * accumulated * draft.ranks
    epochs = flags.count("ppo_epochs", 1)
    if max(rollout, update) % min(rollout, update) or (update > rollout and epochs > 1):
        draft.differs(f"Updates of {update} rows did not line up with rollouts of {rollout}.")
    # Rollouts that feed one update all come from the same policy, so they are one rollout.
    batch = max(rollout, update)
    working = f"rollouts of {rollout}, updates of {update}"
    draft.put("batch_size", batch, *origins, working=working)
    draft.put("mini_batches", batch // update, working=working)
    draft.put("update_epochs", epochs, "ppo_epochs")
    return epochs * (batch // update)


def _offline(draft: Draft) -> None:
    flags = draft.flags
    draft.offline_batch(16)
    draft.split_length("max_seq_len", flags.get("max_seq_len", 512), "keep_start")
    draft.carry("lr", "learning_rate", 5e-5 if draft.method == "reward" else 1e-3)
    draft.carry("weight_decay", "weight_decay", 0.0)
    draft.schedule("cosine", "num_warmup_steps", flags.get("num_warmup_steps", 0))
    draft.carry("seed", "seed", 1234)
    _lora(draft, "")
    _dropout(draft, "")
    if draft.method == "sft":
        draft.differs("Only responses are trained. DeepSpeed-Chat trained on the prompts too.")
    elif draft.method == "reward":
        draft.differs(
            "The loss compares the two final scores. DeepSpeed-Chat averaged it over every "
            "position from where the two answers part."
        )
    else:
        draft.carry("beta", "beta", 0.1)
        draft.carry("label_smoothing", "label_smoothing", kind=float)


def _lora(draft: Draft, role: str) -> None:
    flags = draft.flags
    if not flags.get(f"{role}lora_dim", 0):
        draft.unneeded(f"{role}lora_*", "only_optimize_lora")
        return
    draft.carry("lora_rank", f"{role}lora_dim", 0)
    draft.put("lora_alpha", 1.0)
    rate = f"{role}lora_learning_rate"
    draft.put("lr", flags.get(rate, 5e-4), rate, f"{role}learning_rate", working="LoRA's rate")
    if "only_optimize_lora" not in flags:
        draft.differs(
            "Only the adapters are trained. DeepSpeed-Chat also trained embeddings, norms and "
            "biases, at the main learning rate.",
            f"{role}learning_rate",
        )
    scope = f"{role}lora_module_name"
    if not flags.get(scope, "layers").rstrip(".").endswith(("layers", ".h")):
        draft.differs("LoRA adapts every linear layer of the blocks, and not a selection.", scope)
    draft.unneeded("only_optimize_lora", scope)


def _dropout(draft: Draft, role: str) -> None:
    flag = f"{role}dropout"
    if f"disable_{flag}" in draft.flags or draft.flags.get(flag, kind=float) == 0:
        draft.unneeded(flag)
    else:
        whose = role.replace("_", "") or "model"
        draft.differs(f"Dropout is off, even if the {whose}'s config has some.", flag)

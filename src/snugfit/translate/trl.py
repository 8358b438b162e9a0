"""TRL's `sft`, `dpo`, `reward`, `rloo`, `grpo` and `distillation`, with its 1.20 defaults."""

import json
import re
from math import ceil, sqrt
from pathlib import PurePath

from snugfit.config.yaml_files import read_config_file
from snugfit.errors import InputError
from snugfit.translate import trl_data, trl_judging, trl_online
from snugfit.translate.draft import Draft
from snugfit.translate.flags import Flags
from snugfit.translate.launchers import Command

METHODS = {"sft": 2e-5, "dpo": 1e-6, "reward": 1e-4, "rloo": 1e-6, "grpo": 1e-6, "distill": 1e-6}
"""With their learning rates."""

_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(("adamw_hf", "adamw_apex_fused"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit"), "adamw8bit"),
    "paged_adamw_8bit": "adamw8bit",
    "rmsprop": "rmsprop",
    "sgd": "sgd",
}
_PAIR_LOSSES = ("sigmoid", "sigmoid_norm", "ipo", "hinge")
_OFF = {
    **dict.fromkeys(("sync_ref_model", "use_weighting"), "false"),
    **dict.fromkeys(("normalize_advantages", "use_dora", "load_best_model_at_end"), "false"),
    **dict.fromkeys(("load_in_4bit", "load_in_8bit", "use_rslora", "trust_remote_code"), "false"),
    **dict.fromkeys(("repetition_penalty", "top_entropy_quantile"), "1"),
    **dict.fromkeys(("min_p", "entropy_coef", "label_smoothing_factor"), "0"),
    "importance_sampling_level": "token",
    "f_divergence_type": "reverse_kl",
    "shuffle_dataset": "true",
}
"""Flags with the value at which they ask for what snugfit does anyway."""
_LOST = {
    "resume_from_checkpoint": "start from that folder as model; a run of snugfit resumes by itself",
    "eos_token": "the chat template or the tokenizer says which token ends a response",
    "lr_scheduler_kwargs": "schedules have no settings, and those that decay end at 0",
    "trust_remote_code": "only the model families of transformers are loaded",
    "data_seed": "seed also orders the data",
}
_UNNEEDED = (
    *("gradient_checkpointing*", "no_gradient_checkpointing", "activation_*", "deepspeed*"),
    *("fsdp*", "ddp_*", "ds3_*", "use_liger*", "liger_*", "torch_*", "tf32", "attn_implementation"),
    *("use_vllm", "vllm_*", "use_transformers_*", "cache_implementation", "padding_free"),
    *("pad_to_multiple_of", "precompute_ref_*", "auto_find_batch_size", "per_device_eval_*"),
    *("eval_accumulation_steps", "dataloader_num_workers", "dataloader_p*", "dataset_num_proc"),
    *("dtype", "use_bnb_nested_quant", "bnb_4bit_quant_storage", "*remove_unused_columns"),
    *("num_processes", "num_machines", "machine_rank", "main_process_*", "config_file"),
    *("accelerate_config", "local_rank", "pad_token", "dataset_streaming", "lora_task_type"),
    *("nproc_per_node", "nnodes", "node_rank", "master_*", "rdzv_*", "standalone", "env"),
    *("use_flash_attention_2", "*_full_eval", "preprocessing_num_workers", "streaming"),
)
_BOOKKEEPING = (
    *("report_to", "run_name", "project", "logging_*", "log_*", "*push_to_hub", "hub_*"),
    *("save_only_model", "disable_tqdm", "do_train", "do_eval", "config"),
    *("num_completions_to_print", "eval_on_start", "overwrite_output_dir"),
    *("wandb_*", "trackio_*", "save_safetensors", "save_on_each_node"),
)


def method_of(program: str) -> str | None:
    """`trl sft` is one, and so are `sft.py`, `run_sft.py` and other scripts around its trainer."""
    words = set(re.split(r"[^a-z]", _stem(program).lower()))
    methods = words & METHODS.keys()
    is_other = "open_instruct" in program or words & {"online", "async", "tune", "fast"}
    return methods.pop() if len(methods) == 1 and not is_other else None


def _stem(program: str) -> str:
    return PurePath(program).stem.replace("distillation", "distill")


def read_flags(command: Command) -> Flags:
    """TRL's `--config` names a YAML file of flags, which those on the line override."""
    # The alignment handbook's scripts take their recipe with no flag.
    has_bare_recipe = any(re.fullmatch(r"[^-].*\.ya?ml", word) for word in command.arguments[:1])
    flags = Flags.parse(["--config"] * has_bare_recipe + command.arguments)
    if "config" not in flags:
        return flags
    path = command.path(flags.get("config", ""))
    stored, typed = {}, read_config_file(path)
    for name, value in read_config_file(path, as_text=True).items():
        if value is None and name not in ("max_length", "max_seq_length"):
            continue  # which leaves the default; for a length, it means no limit
        # Within a mapping, there is no declared type to tell false from "false".
        value = typed[name] if isinstance(value, dict) else value
        items = value if isinstance(value, list) else [value]
        try:
            stored[name] = [w if isinstance(w, str) else json.dumps(w, default=str) for w in items]
        except TypeError as error:
            cause = f"In the config's {name}, a key is neither text nor a number."
            raise InputError(cause) from error
    return Flags(stored | flags.values)


def translate(program: str, flags: Flags, ranks: int) -> Draft:
    method = method_of(program)
    assert method is not None
    draft = Draft("TRL", method, flags, ranks)
    if _stem(program).removeprefix("trl ") != method:
        draft.doubts.append(
            f"{PurePath(program).name} was taken for TRL's {method} script. What its own code "
            "sets, or does to the data, is missing."
        )
    _model(draft)
    draft.carry("output", "output_dir")
    trl_data.translate(draft)
    updates = 1
    if method in ("rloo", "grpo", "distill"):
        updates = trl_online.translate(draft)
    else:
        draft.offline_batch(8)
        {"sft": _sft, "dpo": _dpo, "reward": _reward}[draft.method](draft)
    _duration(draft, updates)
    trl_judging.translate(draft)
    _optimizer(draft)
    if trackers := [name for name in flags.words("report_to") if name in ("tensorboard", "wandb")]:
        draft.put("track", trackers, "report_to")
    draft.unneeded(*(name for name in flags.values if _is_off(flags, name)))
    for name in draft.left(*_LOST):
        draft.lose(name, _LOST[name])
    draft.unneeded(*_UNNEEDED)
    draft.bookkeeping(*_BOOKKEEPING)
    return draft


def _is_off(flags: Flags, name: str) -> bool:
    value = " ".join(flags.words(name) or ["true"]).lower().removesuffix(".0")
    return value == _OFF.get(name) or (name in _OFF | _LOST and value in ("none", "null"))


def _model(draft: Draft) -> None:
    flags = draft.flags
    draft.require("model", "model_name_or_path")
    draft.revision("revision", "model_revision", "model")
    draft.carry("tokenizer", flags.first_given("tokenizer_name_or_path", "tokenizer_name"))
    if flags.get("fp16", False):
        draft.put("precision", "fp16", "fp16", "bf16")
    elif "bf16" in flags:
        draft.put("precision", "bf16" if flags.get("bf16", True) else "fp32", "bf16", "fp16")
    draft.unneeded("fp16")
    if not flags.get("disable_dropout", draft.method in ("dpo", "reward")):
        draft.differs("Dropout is off, even if the model's config has some.", "disable_dropout")
    draft.unneeded("disable_dropout")
    if not flags.get("use_peft", False):
        draft.unneeded("use_peft", "lora_*")
        return
    draft.put("lora_rank", flags.get("lora_r", 16), "use_peft", "lora_r")
    draft.carry("lora_alpha", "lora_alpha", 32.0)
    if flags.get("use_rslora", False):  # it divides alpha by the rank's root, and not by the rank
        alpha, rank = draft.options["lora_alpha"], flags.count("lora_r", 16)
        working = f"{alpha:g} x the root of {rank}"
        draft.put("lora_alpha", alpha * sqrt(rank), "lora_alpha", "use_rslora", working=working)
    if dropout := flags.get("lora_dropout", 0.05):
        draft.differs(f"LoRA has no dropout; TRL's had {dropout}.", "lora_dropout")
    if flags.words("lora_target_modules") != ["all-linear"]:
        draft.differs(
            "LoRA adapts every linear layer of the blocks, and not a selection. "
            "TRL's default is usually the query and value layers.",
            "lora_target_modules",
        )
    draft.unneeded("lora_dropout", "lora_target_modules")
    if flags.get("load_in_4bit", False):
        draft.put("quantize", "nf4", "load_in_4bit", "bnb_4bit_quant_type")
        if (kind := flags.get("bnb_4bit_quant_type", "nf4")) != "nf4":
            draft.stand_in("quantize", "nf4", "bnb_4bit_quant_type", kind)
            draft.explain("quantize", flags.spelt("load_in_4bit"))
    elif flags.get("load_in_8bit", False):
        draft.put("quantize", "int8", "load_in_8bit")


def _sft(draft: Draft) -> None:
    flags = draft.flags
    trl_data.length(draft, "keep_start")
    if column := flags.get("dataset_text_field"):
        # Even as text=text, since rows that are also in Alpaca's layout would be read as that.
        draft.rename("text", column, "dataset_text_field")
    if not flags.get("assistant_only_loss", False):
        draft.differs(
            "In a conversation, only the assistant's turns are trained. TRL trained all of it.",
            "assistant_only_loss",
        )
    if flags.get("completion_only_loss", kind=bool) is False:
        draft.lose("completion_only_loss", "prompts are never trained; use one text column")
    if flags.get("packing", False):
        draft.lose(
            "packing",
            "batch_size counts rows, but TRL counted packs of them. Raise it by the rows in a pack",
        )
    if flags.get("loss_type", "nll") not in ("nll", "chunked_nll"):
        draft.lose("loss_type", "the loss is always the negative log-likelihood")
    draft.unneeded("dataset_text_field", "assistant_only_loss", "completion_only_loss")
    draft.unneeded("packing*", "eval_packing", "loss_type")


def _dpo(draft: Draft) -> None:
    flags = draft.flags
    trl_data.length(draft, "keep_start")
    draft.carry("beta", "beta", 0.1)
    draft.carry("reference_free", "reference_free", kind=bool)
    names = flags.words("loss_type") or ["sigmoid"]
    given = flags.weights("loss_weights", len(names), "--loss_type")
    weights = dict(zip(names, given, strict=True))
    kept = next((name for name in names if name in _PAIR_LOSSES and weights[name] > 0), None)
    others = [name for name in names if name not in (kept, "sft")]
    if kept is None:
        draft.stand_in("loss_type", "sigmoid", "loss_type", " + ".join(others or names))
    else:
        draft.put("loss_type", kept, "loss_type")
        if others:
            draft.lose("loss_type", f"{', '.join(others)} is left out of the sum")
    scale = weights[kept] if kept else 1.0
    if weight := weights.get("sft", 0.0) + (flags.get("rpo_alpha", kind=float) or 0.0):
        draft.put("sft_weight", weight / scale, "loss_type", "loss_weights", "rpo_alpha")
    if scale != 1:
        draft.differs(f"The loss is divided by {scale:g}, so that {kept} weighs 1.", "loss_weights")
    if others:
        draft.lose("label_smoothing", "it belongs to a loss that is left out")
    elif flags.get("label_smoothing", 0.0):
        draft.lose("label_smoothing", f"TRL's {kept} loss ignored it; ours would not")
    draft.unneeded("label_smoothing", "loss_weights", "rpo_alpha")


def _reward(draft: Draft) -> None:
    trl_data.length(draft, "drop")
    draft.carry("center_rewards", "center_rewards_coefficient", kind=float)


def _duration(draft: Draft, updates: int) -> None:
    """TRL counts optimizer updates. A step of ours is a rollout with all its `updates`."""
    flags = draft.flags
    total = flags.get("max_steps", -1)
    if total > 0:
        working = f"{total} updates, at {updates} a step" if updates > 1 else ""
        origins = "max_steps", "num_train_epochs"
        draft.put("steps", ceil(total / updates), *origins, working=working)
    else:
        draft.put("epochs", flags.get("num_train_epochs", 3.0), "num_train_epochs", "max_steps")

    def in_updates(flag: str, default: float) -> float:
        """A value below 1 is a share of the run."""
        value = flags.get(flag, default)
        if 0 < value < 1 and total <= 0:
            draft.lose(flag, "a share of the run needs its length; give the number of steps")
        return ceil(value * max(total, 0)) if value < 1 else value

    has_steps = flags.get("warmup_steps", 0.0) or "warmup_ratio" not in flags
    warmup_flag = "warmup_steps" if has_steps else "warmup_ratio"
    warmup = in_updates(warmup_flag, 0.0) if total > 0 else flags.get(warmup_flag, 0.0)
    draft.schedule("linear", warmup_flag, warmup, updates)
    draft.unneeded("warmup_steps", "warmup_ratio")
    has_held_out_rows = "eval_data" in draft.options or "eval_fraction" in draft.options
    if trl_data.eval_strategy(flags) == "steps" and has_held_out_rows:
        flag = flags.first_given("eval_steps", "logging_steps")
        draft.put("eval_every", ceil(in_updates(flag, 10.0) / updates) or None, flag)
    strategy = flags.get("save_strategy", "steps")
    if strategy == "no":
        draft.put("save_every", 0, "save_strategy", "save_steps")
    elif strategy == "steps" and "save_steps" in flags:
        every = ceil(in_updates("save_steps", 0.0) / updates) or None
        draft.put("save_every", every, "save_strategy", "save_steps")
    draft.bookkeeping("save_strategy", "save_steps", "eval_steps")
    draft.carry("seed", "seed", 42)


def _optimizer(draft: Draft) -> None:
    draft.choose("optimizer", "optim", "adamw_torch", _OPTIMIZERS)
    draft.carry("lr", "learning_rate", METHODS[draft.method])
    draft.carry("weight_decay", "weight_decay", 0.0)
    draft.carry("max_grad_norm", "max_grad_norm", 1.0)
    for name in ("adam_beta1", "adam_beta2", "adam_epsilon"):
        if draft.options["optimizer"].startswith("adamw"):
            draft.carry(name, name, kind=float)
        draft.unneeded(name)

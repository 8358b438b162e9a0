"""TRL's `sft`, `dpo`, `reward`, `rloo` and `grpo`, with the defaults of TRL 1.20."""

import json
import math
from pathlib import Path, PurePath

from snugfit.options import read_config_file
from snugfit.translate import trl_online
from snugfit.translate.draft import Draft
from snugfit.translate.flags import Flags

METHODS = {"sft": 2e-5, "dpo": 1e-6, "reward": 1e-4, "rloo": 1e-6, "grpo": 1e-6}
"""With their learning rates."""

_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit"), "adamw8bit"),
    "paged_adamw_8bit": "adamw8bit",
    "rmsprop": "rmsprop",
    "sgd": "sgd",
}
_PAIR_LOSSES = ("sigmoid", "sigmoid_norm", "ipo", "hinge")
_EVAL_STRATEGY = ("eval_strategy", "evaluation_strategy")
_UNNEEDED = (
    *("gradient_checkpointing*", "no_gradient_checkpointing", "activation_*", "deepspeed*"),
    *("fsdp*", "ddp_*", "ds3_*", "use_liger*", "liger_*", "torch_*", "tf32", "attn_implementation"),
    *("use_vllm", "vllm_*", "use_transformers_*", "cache_implementation", "padding_free"),
    *("pad_to_multiple_of", "precompute_ref_*", "auto_find_batch_size", "per_device_eval_*"),
    *("eval_accumulation_steps", "dataloader_num_workers", "dataloader_p*", "dataset_num_proc"),
    *("dtype", "use_bnb_nested_quant", "bnb_4bit_quant_storage", "*remove_unused_columns"),
    *("num_processes", "num_machines", "machine_rank", "main_process_*", "config_file"),
    *("accelerate_config", "local_rank", "pad_token", "dataset_streaming", "lora_task_type"),
)
_BOOKKEEPING = (
    *("report_to", "run_name", "project", "logging_*", "log_*", "*push_to_hub", "hub_*"),
    *("save_total_limit", "save_only_model", "disable_tqdm", "do_train", "do_eval", "config"),
    *("num_completions_to_print", "eval_on_start", "overwrite_output_dir"),
)


def with_config_file(flags: Flags) -> Flags:
    """TRL's `--config` names a YAML file of flags, which those on the line override."""
    if "config" not in flags:
        return flags
    stored = {}
    for name, value in read_config_file(Path(flags.get("config", "")), as_text=True).items():
        if value is None and name not in ("max_length", "max_seq_length"):
            continue  # which leaves the default; for a length, it means no limit
        items = value if isinstance(value, list) else [value]
        stored[name] = [item if isinstance(item, str) else json.dumps(item) for item in items]
    return Flags(stored | flags.values)


def translate(program: str, flags: Flags, ranks: int) -> Draft:
    draft = Draft("TRL", PurePath(program).stem.removeprefix("trl "), flags, ranks)
    _model(draft)
    _data(draft)
    updates = 1
    if draft.method in ("rloo", "grpo"):
        updates = trl_online.translate(draft)
    else:
        draft.offline_batch(8)
        {"sft": _sft, "dpo": _dpo, "reward": _reward}[draft.method](draft)
    _duration(draft, updates)
    _optimizer(draft)
    if trackers := [name for name in flags.words("report_to") if name in ("tensorboard", "wandb")]:
        draft.put("track", trackers, "report_to")
    draft.unneeded(*_UNNEEDED)
    draft.bookkeeping(*_BOOKKEEPING)
    return draft


def _model(draft: Draft) -> None:
    flags = draft.flags
    draft.require("model", "model_name_or_path")
    draft.revision("revision", "model_revision", "model")
    if flags.get("fp16", False):
        draft.put("precision", "fp16", "fp16", "bf16")
    elif "bf16" in flags:
        draft.put("precision", "bf16" if flags.get("bf16", True) else "fp32", "bf16", "fp16")
    draft.unneeded("fp16")
    if flags.get("disable_dropout", draft.method in ("dpo", "reward")):
        draft.unneeded("disable_dropout")
    else:
        draft.differs("Dropout is off, even if the model's config has some.", "disable_dropout")
    if not flags.get("use_peft", False):
        draft.unneeded("use_peft", "lora_*")
        return
    draft.put("lora_rank", flags.get("lora_r", 16), "use_peft", "lora_r")
    draft.carry("lora_alpha", "lora_alpha", 32.0)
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
        if flags.get("bnb_4bit_quant_type", "nf4") != "nf4":
            draft.lose("bnb_4bit_quant_type", "the only 4-bit type is nf4")
    elif flags.get("load_in_8bit", False):
        draft.put("quantize", "int8", "load_in_8bit")


def _data(draft: Draft) -> None:
    flags = draft.flags
    draft.carry("output", "output_dir")
    if (template := flags.get("chat_template_path", "")).endswith((".jinja", ".j2")):
        draft.put("chat_template", template, "chat_template_path")
    else:
        draft.lose("chat_template_path", "give that tokenizer's template as a chat_template file")
    if "datasets" in flags:
        draft.lose("datasets", "list the sets under data, each with :fraction= or :rows=")
        draft.unneeded("dataset_name", "dataset_config")  # TRL ignores them beside a mixture
        return
    if (name := flags.get("dataset_name")) is None:
        return
    if config := flags.get("dataset_config"):
        name += f":config={config}"

    def source(flag: str, usual: str) -> list[str]:
        split = flags.get(flag, usual)
        return [name if split == usual else f"{name}:split={split}"]

    origins = "dataset_name", "dataset_config", "dataset_train_split"
    draft.put("data", source("dataset_train_split", "train"), *origins)
    evaluation = (*_EVAL_STRATEGY, "dataset_test_split")
    if _eval_strategy(flags) == "no":
        draft.bookkeeping(*evaluation, "eval_steps")
    else:
        draft.put("eval_data", source("dataset_test_split", "test"), *evaluation)
        if _eval_strategy(flags) == "epoch":
            draft.differs("Evaluation is at the end. Give eval_every in steps to have more.")


def _eval_strategy(flags: Flags) -> str:
    return flags.get(flags.first_given(*_EVAL_STRATEGY), "no")


def _length(draft: Draft, overlong: str) -> None:
    flags = draft.flags
    name = flags.first_given("max_length", "max_seq_length")
    total = flags.get(name, kind=int) if name in flags else 1024
    if total is None:
        draft.lose(name, "there are always limits; set max_prompt_tokens and max_response_tokens")
    elif (prompt := flags.get("max_prompt_length", kind=int)) is not None:
        draft.put("max_prompt_tokens", prompt, "max_prompt_length")
        draft.put("max_response_tokens", total - prompt, name)
    else:
        draft.split_length(name, total, overlong)
    draft.carry("overlong", "truncation_mode", overlong)


def _sft(draft: Draft) -> None:
    flags = draft.flags
    _length(draft, "keep_start")
    if column := flags.get("dataset_text_field"):
        # Even as text=text, since rows that are also in Alpaca's layout would be read as that.
        draft.put("columns", [f"text={column}"], "dataset_text_field")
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
    _length(draft, "keep_start")
    draft.carry("beta", "beta", 0.1)
    names = flags.words("loss_type") or ["sigmoid"]
    kept = next((name for name in names if name in _PAIR_LOSSES), "sigmoid")
    draft.put("loss_type", kept, "loss_type")
    if others := [name for name in names if name != kept]:
        draft.lose("loss_type", f"{', '.join(others)} is left out, and the loss is {kept} alone")
        draft.lose("label_smoothing", "it belongs to a loss that is left out")
    elif flags.get("label_smoothing", 0.0):
        draft.lose("label_smoothing", f"TRL's {kept} loss ignored it; ours would not")
    draft.unneeded("label_smoothing")


def _reward(draft: Draft) -> None:
    _length(draft, "drop")
    draft.carry("center_rewards", "center_rewards_coefficient", kind=float)


def _duration(draft: Draft, updates: int) -> None:
    """TRL counts optimizer updates. A step of ours is a rollout with all its `updates`."""
    flags = draft.flags
    total = flags.get("max_steps", -1)
    if total > 0:
        working = f"{total} updates, at {updates} a step" if updates > 1 else ""
        origins = "max_steps", "num_train_epochs"
        draft.put("steps", math.ceil(total / updates), *origins, working=working)
    else:
        draft.put("epochs", flags.get("num_train_epochs", 3.0), "num_train_epochs", "max_steps")

    def in_updates(flag: str, default: float) -> float:
        """A value below 1 is a share of the run."""
        value = flags.get(flag, default)
        if 0 < value < 1 and total <= 0:
            draft.lose(flag, "a share of the run needs its length; give the number of steps")
        return math.ceil(value * max(total, 0)) if value < 1 else value

    warmup_flag = flags.first_given("warmup_steps", "warmup_ratio")
    warmup = in_updates(warmup_flag, 0.0) if total > 0 else flags.get(warmup_flag, 0.0)
    draft.schedule("linear", warmup_flag, warmup, updates)
    if "eval_data" in draft.options and _eval_strategy(flags) != "epoch":
        flag = flags.first_given("eval_steps", "logging_steps")
        draft.put("eval_every", math.ceil(in_updates(flag, 10.0) / updates) or None, flag)
    strategy = flags.get("save_strategy", "steps")
    if strategy == "no":
        draft.put("save_every", 0, "save_strategy", "save_steps")
    elif strategy == "steps" and "save_steps" in flags:
        every = math.ceil(in_updates("save_steps", 0.0) / updates) or None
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

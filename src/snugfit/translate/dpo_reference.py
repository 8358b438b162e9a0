"""The DPO paper's reference code, whose `train.py` takes Hydra's `key=value` words."""

import math

from snugfit.errors import InputError
from snugfit.translate.draft import Draft
from snugfit.translate.flags import Flags

_MODELS = {
    "gpt2-large": "openai-community/gpt2-large",
    "gpt2-xl": "openai-community/gpt2-xl",
    "gptj": "EleutherAI/gpt-j-6b",
    "llama7b": "huggyllama/llama-7b",
    "pythia28": "EleutherAI/pythia-2.8b",
    "pythia69": "EleutherAI/pythia-6.9b",
}
_DATA_SETS = {"hh": "Anthropic/hh-rlhf", "shp": "stanfordnlp/SHP"}
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16"}
_OPTIMIZERS = {"RMSprop": "rmsprop", "AdamW": "adamw", "Adam": "adamw", "SGD": "sgd"}
_UNNEEDED = (
    *("gradient_accumulation_steps", "trainer", "activation_checkpointing", "eval_batch_size"),
    *("fsdp_port", "model.block_name", "model.reference_dtype", "local_dirs"),
)
_BOOKKEEPING = (
    *("wandb*", "debug", "sample_during_eval", "n_eval_*", "do_first_eval", "eval_every"),
    *("minimum_log_interval_secs", "exp_name"),
)


def read_flags(words: list[str]) -> Flags:
    for word in words:
        if "=" not in word:
            raise InputError(f"{word!r} is not of the form key=value.")
    pairs = (word.lstrip("+").split("=", 1) for word in words)
    return Flags({name: [value] for name, value in pairs}, prefix="")


def translate(program: str, flags: Flags, ranks: int) -> Draft:
    loss_flag = flags.first_given("loss.name", "loss")
    loss = flags.get(loss_flag, "sft")
    if loss not in ("sft", "dpo", "ipo"):
        raise InputError(f"{loss_flag} must be sft, dpo or ipo, not {loss!r}.")
    draft = Draft("the DPO reference code", "sft" if loss == "sft" else "dpo", flags, ranks)
    _model(draft)
    _data(draft)
    _duration(draft)
    draft.choose("optimizer", "optimizer", "RMSprop", _OPTIMIZERS)
    if flags.get("optimizer") == "AdamW":
        draft.put("weight_decay", 0.01)
    draft.carry("lr", "lr", 5e-7)
    draft.put("lr_schedule", "constant")
    draft.carry("warmup_steps", "warmup_steps", 150)
    draft.carry("max_grad_norm", "max_grad_norm", 10.0)
    draft.carry("seed", "seed", 0)
    if loss == "sft":
        draft.differs(
            "The loss is a mean over tokens, not a sum for each row. Gradients are smaller by a "
            "response's length, so max_grad_norm clips less often.",
            loss_flag,
        )
    else:
        draft.put("loss_type", "ipo_sum" if loss == "ipo" else "sigmoid", "loss", "loss.name")
        if "loss.beta" not in flags:
            raise InputError("The old command has no loss.beta, which that code requires.")
        draft.carry("beta", "loss.beta", kind=float)
        draft.carry("reference_free", "loss.reference_free", kind=bool)
        if loss == "dpo":
            draft.carry("label_smoothing", "loss.label_smoothing", kind=float)
    draft.unneeded(*_UNNEEDED, "loss.*")
    draft.bookkeeping(*_BOOKKEEPING)
    return draft


def _model(draft: Draft) -> None:
    flags = draft.flags
    name = flags.get("model.name_or_path", _MODELS.get(flags.get("model")))
    if name is None:
        raise InputError(f"The old command needs model.name_or_path, or model={'|'.join(_MODELS)}.")
    draft.put("model", name, "model", "model.name_or_path")
    draft.carry("tokenizer", "model.tokenizer_name_or_path")
    draft.lose("model.archive", "set model to the SFT result, saved as a transformers folder")
    origins = "model.fsdp_policy_mp", "model.policy_dtype"
    if precision := _PRECISIONS.get(flags.get(origins[0]) or flags.get(origins[1])):
        draft.put("precision", precision, *origins)
    else:
        draft.differs(
            "The policy computes in 16 bits where the GPU can, with fp32 master weights. "
            "For fp32 throughout, add precision: fp32.",
            *origins,
        )


def _data(draft: Draft) -> None:
    flags = draft.flags
    names = [name.strip(" '\"") for name in flags.get("datasets", "hh").strip("[]").split(",")]
    sources = [_DATA_SETS[name] for name in names if name in _DATA_SETS]
    if sources:
        draft.put("data", sources, "datasets")
        rows = math.ceil(flags.count("n_eval_examples", 256) / len(sources))
        held_out = [f"{source}:split=test:rows={rows}" for source in sources]
        draft.put("eval_data", held_out, "n_eval_examples")
    if others := [name for name in names if name not in _DATA_SETS]:
        draft.lose("datasets", f"save {', '.join(others)} as a file of pairs, and add it to data")
    if "shp" in names:
        draft.differs(
            "All SHP pairs are used. That code kept those with a score ratio of 2 or more."
        )
    if draft.method == "sft":
        draft.differs("Every pair's chosen response is trained, not one for each prompt.")
    draft.put("chat_template", "hh")
    prompt, total = flags.get("max_prompt_length", 256), flags.get("max_length", 512)
    draft.put("max_prompt_tokens", prompt, "max_prompt_length")
    draft.put("max_response_tokens", total - prompt, "max_length", working=f"{total} - {prompt}")
    draft.put("overlong", "keep_end" if "hh" in names else "keep_start")
    draft.differs(
        f"Prompt and response are each cut to their own limit, even in a row under {total} tokens. "
        "A model that uses a start token gets one."
    )
    if "hh" in names and len(names) > 1:
        draft.differs("Every overlong prompt keeps its end. That code did so only for hh.")
    if "local_run_dir" in flags:
        draft.carry("output", "local_run_dir")
    elif name := flags.get("exp_name"):
        draft.put("output", f"runs/{name}", "exp_name")


def _duration(draft: Draft) -> None:
    flags = draft.flags
    batch = flags.count("batch_size", 4)
    draft.put("batch_size", batch, "batch_size")
    if examples := flags.get("n_examples", kind=int):
        steps = math.ceil(examples / batch)
        draft.put("steps", steps, "n_examples", working=f"{examples} / {batch}")
        if "n_epochs" not in flags or flags.get("n_epochs") is not None:
            draft.differs("That code also stopped after n_epochs, if that came first.", "n_epochs")
        draft.unneeded("n_epochs")
    else:
        draft.put("epochs", flags.get("n_epochs", 1.0), "n_epochs", "n_examples")
    if "eval_data" in draft.options:
        draft.put("eval_every", max(1, flags.count("eval_every", 20_000) // batch), "eval_every")

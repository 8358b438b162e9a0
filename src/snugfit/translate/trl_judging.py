"""What TRL keeps of a run, and how it finds the best model."""

from snugfit.translate.draft import Draft

_METRICS = {name: name for name in ("loss", "reward", "accuracy", "margin")}
_METRICS |= {"rewards/accuracies": "accuracy", "rewards/margins": "margin"}


def translate(draft: Draft) -> None:
    flags = draft.flags
    kept = flags.get("save_total_limit", kind=int)
    draft.put("keep_checkpoints", kept if kept and kept > 0 else None, "save_total_limit")
    if not {"eval_data", "eval_fraction"} & draft.options.keys():
        draft.unneeded("num_generations_eval", "metric_for_best_model", "greater_is_better")
        if flags.get("load_best_model_at_end", False):
            draft.lose("load_best_model_at_end", "there are no held-out rows to judge by")
        return
    if "samples_per_prompt" in draft.options:
        draft.carry("eval_samples", "num_generations_eval", kind=int)
    if flags.get("load_best_model_at_end", False) or "metric_for_best_model" in flags:
        _best_model(draft)
    if "eval_every" in draft.options:
        draft.carry("patience", "early_stopping_patience", kind=int)


def _best_model(draft: Draft) -> None:
    flags, origins = draft.flags, ("load_best_model_at_end", "metric_for_best_model")
    name = (flags.get("metric_for_best_model") or "loss").removeprefix("eval_")
    highest = flags.get("greater_is_better", kind=bool)
    usual = "reward" if draft.method in ("grpo", "rloo") else "loss"
    is_known = name in _METRICS and highest in (None, name != "loss")
    if is_known and (usual == "loss" or name == usual):
        draft.put("keep_best", f"eval_{_METRICS[name]}", *origins, "greater_is_better")
    else:
        draft.put("keep_best", f"eval_{usual}", *origins, "greater_is_better")
        draft.differs(f"The best model is judged by eval_{usual}, and not by eval_{name}.")
    draft.differs("The best weights are in model-best/, and the last in model/.")

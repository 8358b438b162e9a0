"""Which rows TRL's commands read, how they render them, and where they cut them."""

import json
from contextlib import suppress
from typing import Any

from snugfit.config.values import as_assignments
from snugfit.translate.draft import Draft
from snugfit.translate.flags import Flags

_EVAL_STRATEGY = ("eval_strategy", "evaluation_strategy")
_FILE_BUILDERS = ("json", "csv", "parquet", "arrow", "text")


def translate(draft: Draft) -> None:
    _template(draft)
    if "datasets" in draft.flags:
        _mixture(draft)
    elif draft.flags.get("dataset_name") is not None:
        _data_set(draft)
    if eval_strategy(draft.flags) == "no":
        draft.bookkeeping(*_EVAL_STRATEGY, "dataset_test_split", "test_split_size", "eval_steps")
    elif eval_strategy(draft.flags) == "epoch":
        draft.differs("Evaluation is at the end. Give eval_every in steps to have more.")


def eval_strategy(flags: Flags) -> str:
    return flags.get(flags.first_given(*_EVAL_STRATEGY), "no").lower()


def length(draft: Draft, overlong: str) -> None:
    """For the offline commands. The limits on one side are those of earlier versions."""
    flags = draft.flags
    name = flags.first_given("max_length", "max_seq_length")
    total = flags.get(name, kind=int)
    prompt = flags.get("max_prompt_length", kind=int)
    response = flags.get("max_completion_length", kind=int)
    if total and prompt and prompt < total:
        draft.put("max_prompt_tokens", prompt, "max_prompt_length")
        room, working = min(total - prompt, response or total), f"at most {total} - {prompt}"
        draft.put("max_response_tokens", room, name, "max_completion_length", working=working)
    elif total and response and response < total:
        draft.put("max_prompt_tokens", total - response, name, working=f"{total} - {response}")
        draft.put("max_response_tokens", response, "max_completion_length")
    elif total or not (prompt or response or name in flags):
        draft.split_length(name, total or 1024, overlong)
    else:
        draft.put("max_prompt_tokens", prompt, "max_prompt_length")
        draft.put("max_response_tokens", response, "max_completion_length")
    if total or prompt or response or "truncation_mode" in flags:
        draft.carry("overlong", "truncation_mode", overlong)
    draft.unneeded(name, "max_prompt_length", "max_completion_length")


def _template(draft: Draft) -> None:
    """`chat_template`, `dataset_prompt_column` and `system_prompt` are from Open R1's recipes."""
    flags = draft.flags
    draft.carry("chat_template", "chat_template")
    if (template := flags.get("chat_template_path", "")).endswith((".jinja", ".j2")):
        draft.put("chat_template", template, "chat_template_path")
    else:
        draft.lose("chat_template_path", "give that tokenizer's template as a chat_template file")
    variables = as_assignments(flags.structure("chat_template_kwargs"), "--chat_template_kwargs")
    draft.put("chat_template_kwargs", list(variables) or None, "chat_template_kwargs")
    if column := flags.get("dataset_prompt_column"):
        # As a question it is a user's turn, whereas a prompt would be continued as plain text.
        draft.rename("question", column, "dataset_prompt_column")
    draft.lose("system_prompt", "put it in a system column of the data")


def _data_set(draft: Draft) -> None:
    flags = draft.flags
    name = flags.get("dataset_name")
    config_flag = flags.first_given("dataset_config", "dataset_config_name")
    if config := flags.get(config_flag):
        name += f":config={config}"

    def source(flag: str, usual: str) -> list[str]:
        split = flags.get(flag, usual)
        return [name if split == usual else f"{name}:split={split}"]

    origins = "dataset_name", config_flag, "dataset_train_split"
    draft.put("data", source("dataset_train_split", "train"), *origins)
    if eval_strategy(flags) != "no":
        origins = *_EVAL_STRATEGY, "dataset_test_split"
        draft.put("eval_data", source("dataset_test_split", "test"), *origins)


def _mixture(draft: Draft) -> None:
    flags = draft.flags
    draft.unneeded("dataset_name", "dataset_config")  # TRL ignores them beside a mixture
    entries, sources = [], []
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        entries = [json.loads(word) for word in flags.words("datasets")]
        sources = [_sources(entry) for entry in entries]
    if not sources or not all(sources):
        draft.lose("datasets", "list the sets or their files under data")
        return
    draft.put("data", [source for some in sources for source in some], "datasets")
    if any(entry.get("fraction") for entry in entries):
        draft.lose(
            "datasets",
            "every set is used whole. Its fraction was a share of the mixture, which depends on "
            "the sets' sizes; give each :rows=N",
        )
    if any(entry.get("columns") for entry in entries):
        draft.differs("The sets keep all their columns. `snugfit data` shows which are read.")
    if eval_strategy(flags) != "no" and (share := flags.get("test_split_size", kind=float)):
        draft.put("eval_fraction", share, "test_split_size", *_EVAL_STRATEGY)
        draft.differs("The held-out share has the same size, but not the same rows as before.")


def _sources(entry: dict[str, Any]) -> list[str]:
    """Nothing for a choice of files within a hub repository."""
    path, split, files = entry["path"], entry.get("split") or "train", entry.get("data_files")
    if path in _FILE_BUILDERS and files and not entry.get("data_dir"):
        files = files[split] if isinstance(files, dict) else files
        return [files] if isinstance(files, str) else list(files)
    if files or entry.get("data_dir"):
        return []
    config = f":config={entry['name']}" if entry.get("name") else ""
    return [path + config + f":split={split}" * (split != "train")]

"""Telling whose command it is, and handing it to that tool's translator."""

from collections.abc import Callable, Sequence
from pathlib import PurePath

from snugfit.errors import InputError
from snugfit.method_options import METHOD_OPTIONS
from snugfit.options import build_config
from snugfit.translate import deepspeed_chat, dpo_reference, open_instruct, trl
from snugfit.translate.draft import Draft
from snugfit.translate.flags import Flags
from snugfit.translate.launchers import Command, count_ranks, split_command

_Translator = Callable[[str, Flags, int], Draft]

_KNOWN = (
    "trl sft, dpo, reward, rloo and grpo; open-instruct's PPO and online DPO; "
    "DeepSpeed-Chat's main.py; and the DPO reference code's train.py"
)
_LAUNCHER_PRECISIONS = {"bf16": "bf16", "fp16": "fp16"}


def translate(words: Sequence[str], ranks: int | None = None) -> str:
    """The config as YAML, with notes as comments. `ranks` is how many processes the run had."""
    if ranks is not None and ranks < 1:
        raise InputError(f"--ranks must be at least 1, not {ranks}.")
    command = split_command(words)
    translator, flags = _recognise(command)
    counted, source = (ranks, "--ranks") if ranks else count_ranks(command, flags)
    draft = translator(command.program, flags, counted or 1)
    if translator is not dpo_reference.translate:  # whose batch size is the global one
        if counted is None:
            draft.differs(
                "The command does not say how many GPUs it ran on, so batch_size is that of ONE. "
                "For N of them, use `snugfit translate --ranks N -- ...`."
            )
        elif counted > 1:
            draft.explain("batch_size", f"{counted} ranks from {source}")
    _account_for_launcher(command, draft)
    if unread := [word.partition("=")[0] for word in command.unread if word.startswith("--")]:
        draft.differs(f"Nothing after {command.unread[0]} is read: {', '.join(unread)}.")
    try:
        build_config(draft.method, METHOD_OPTIONS[draft.method], draft.options)
    except InputError as error:
        raise InputError(f"The old command has a setting that snugfit refuses. {error}") from error
    return draft.as_yaml()


def _recognise(command: Command) -> tuple[_Translator, Flags]:
    program, arguments = command.program, command.arguments
    script = PurePath(program).stem
    if script == "train" and arguments and not arguments[0].startswith("-"):
        return dpo_reference.translate, Flags.parse_assignments(arguments)
    flags = Flags.parse(arguments)
    if script.removeprefix("trl ") in trl.METHODS:
        return trl.translate, trl.with_config_file(flags)
    if script.startswith(("ppo_vllm", "online_dpo_vllm")) or (
        script.startswith(("ppo", "online_dpo")) and "dataset_mixer" in flags
    ):
        return open_instruct.translate, flags
    if script == "main" or "actor_model_name_or_path" in flags:
        return deepspeed_chat.translate, flags
    raise InputError(f"There is no translation for {program}. There is one for {_KNOWN}.")


def _account_for_launcher(command: Command, draft: Draft) -> None:
    names = dict(command.launcher.values)
    precision = _LAUNCHER_PRECISIONS.get(command.launcher.get("mixed_precision"))
    if precision and "precision" not in draft.options:
        draft.put("precision", precision, working="--mixed_precision")
        del names["mixed_precision"]
    for name in ("gradient_accumulation_steps", "gradient_clipping"):
        if names.pop(name, None) is not None:
            draft.differs(f"The launcher's own --{name} is not carried over.")
    draft.launched_with([*(f"--{name}" for name in names), *command.environment])

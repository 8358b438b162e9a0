"""Telling whose command it is, and handing it to that tool's translator."""

import re
from collections.abc import Callable, Sequence
from pathlib import PurePath

from snugfit.config.load import build_config
from snugfit.config.methods import METHOD_OPTIONS
from snugfit.errors import InputError
from snugfit.translate import deepspeed_chat, dpo_reference, open_instruct, trl
from snugfit.translate.draft import Draft
from snugfit.translate.flags import Flags
from snugfit.translate.launchers import Command, count_ranks, find_commands

_Translator = Callable[[str, Flags, int], Draft]

_KNOWN = (
    "trl sft, dpo, reward, rloo, grpo and distillation; open-instruct's PPO and online DPO; "
    "DeepSpeed-Chat's main.py; and the DPO reference code's train.py"
)
_NAMES_MODEL = re.compile(r"--(\w+_)?model[_-]name|--config|model[.=]|.*\.ya?ml$")


def translate(words: Sequence[str], ranks: int | None = None) -> str:
    """The config as YAML, with notes as comments. `ranks` is how many processes the run had."""
    if ranks is not None and ranks < 1:
        raise InputError(f"--ranks must be at least 1, not {ranks}.")
    commands = find_commands(words)
    # A script also prepares data and starts servers, and a report's prose mentions scripts.
    known = [each for each in commands if _translator(each)]
    training = [each for each in known if any(map(_NAMES_MODEL.match, each.arguments))]
    command = (training or known or commands)[0]
    if (translator := _translator(command)) is None:
        raise InputError(
            f"There is no translation for {command.program}. There is one for {_KNOWN}. For a "
            "script of your own around a TRL trainer, put `trl sft` or the like in its place."
        )
    if command.invocation.has_unclosed_quote:
        raise InputError("The old command cannot be split into words: a quote is never closed.")
    flags = _flags(command, translator)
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
    for option, value in draft.options.items():
        if unset := ", ".join(sorted(name for name in command.unset if name in str(value))):
            draft.doubts.append(f"Fill in {option}: the value of {unset} is not known.")
    draft.doubts += command.doubts
    if others := [each.program for each in training if each.arguments != command.arguments]:
        draft.differs(f"Only the first training command is translated, not {', '.join(others)}.")
    try:
        build_config(draft.method, METHOD_OPTIONS[draft.method], draft.options)
    except InputError as error:
        raise InputError(f"The old command has a setting that snugfit refuses. {error}") from error
    return draft.as_yaml()


def _translator(command: Command) -> _Translator | None:
    script, arguments = PurePath(command.program).stem, command.arguments
    names = {word.lstrip("-").partition("=")[0] for word in arguments}
    if script == "train" and arguments and re.match(r"[+\w.]+=", arguments[0]):
        return dpo_reference.translate
    if script.startswith(("ppo_vllm", "online_dpo_vllm")) or (
        script.startswith(("ppo", "online_dpo")) and "dataset_mixer" in names
    ):
        return open_instruct.translate
    if trl.method_of(command.program):
        return trl.translate
    if script == "main" or "actor_model_name_or_path" in names:
        return deepspeed_chat.translate
    return None


def _flags(command: Command, translator: _Translator) -> Flags:
    if translator is dpo_reference.translate:
        return dpo_reference.read_flags(command.arguments)
    if translator is trl.translate:
        return trl.read_flags(command)
    return Flags.parse(command.arguments)


def _account_for_launcher(command: Command, draft: Draft) -> None:
    names = dict(command.launcher.values)
    precision = command.launcher.get("mixed_precision")
    if precision in ("bf16", "fp16") and "precision" not in draft.options:
        draft.put("precision", precision, working="--mixed_precision")
        del names["mixed_precision"]
    for name in ("gradient_accumulation_steps", "gradient_clipping"):
        if names.pop(name, None) is not None:
            draft.differs(f"The launcher's own --{name} is not carried over.")
    draft.not_needed += [*(f"--{name}" for name in names), *command.environment]

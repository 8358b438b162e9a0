"""The `snugfit` command. Slow imports wait until a command needs them, so `--help` is quick."""

import io
import json
import os
import sys
from argparse import REMAINDER
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from typing import Any

import snugfit
from snugfit.cli.flags import Parser
from snugfit.config import Config
from snugfit.config.evaluation import evaluation_config
from snugfit.config.load import build_config
from snugfit.config.methods import METHOD_OPTIONS
from snugfit.config.values import closest
from snugfit.errors import DoesNotFitError, InputError, SnugfitError
from snugfit.startup import importing_torch
from snugfit.terminal.console import messages, results, show_log
from snugfit.text import as_text, printable


def train(arguments: Sequence[str]) -> None:
    """Plan, train and export. The same command again resumes."""
    config, _ = _job(arguments, "train", lambda _: None)
    with importing_torch():
        from snugfit.api import run_training

    result = run_training(config)
    if os.environ.get("RANK", "0") == "0":  # under torchrun, every rank gets here
        results.print(f"The model is in {result.model}, and the report in {result.report}")


def evaluate(arguments: Sequence[str]) -> None:
    """Run a method's evaluation alone, with nothing trained."""
    config, own = _job(arguments, "eval", _evaluation_flags)
    with importing_torch():
        from snugfit.api import run_evaluation

    with _printing_to_stderr():  # where what rewards and tools print cannot spoil the JSON
        figures = run_evaluation(config)
    if os.environ.get("RANK", "0") != "0":
        return
    if own["json"]:
        print(json.dumps(figures, indent=2))
    for name, value in () if own["json"] else figures.items():
        results.print(f"{printable(name):<28}{'null' if value is None else format(value, '.4g')}")


def plan(arguments: Sequence[str]) -> None:
    """Show how a job would fit, without loading any weights."""
    config, own = _job(arguments, "plan", _hardware_flags)
    with importing_torch():
        from snugfit.api import plan_job
        from snugfit.terminal.plan_view import plan_view

    _, made = plan_job(config, own["hardware"], own["host_memory"])
    if own["json"]:
        print(json.dumps(made.as_json(), indent=2))
    else:
        results.print(plan_view(made), soft_wrap=False)
    if not made.fits:
        raise DoesNotFitError(made.refusal)


def rehearse(arguments: Sequence[str]) -> None:
    """Run rank 0's share of a job's worst case on the local GPU."""
    config, own = _job(arguments, "rehearse", _hardware_flags)
    with importing_torch():
        from snugfit.api import plan_job
        from snugfit.terminal.plan_view import plan_view, rehearsal_view
        from snugfit.terminal.progress import TerminalObserver
        from snugfit.training import dry_run

    spec, made = plan_job(config, own["hardware"], own["host_memory"])
    (messages if own["json"] else results).print(plan_view(made), soft_wrap=False)
    if not made.fits:
        raise DoesNotFitError(made.refusal)
    with closing(TerminalObserver()) as observer:
        measured = dry_run.rehearse(spec, made, observer)
    if own["json"]:
        print(json.dumps(measured.as_json(), indent=2))
    else:
        results.print(rehearsal_view(measured))
    if measured.overflowed:
        raise DoesNotFitError(f"The {measured.overflowed} phase ran out of memory.")


def data(arguments: Sequence[str]) -> None:
    """Show how rows are read, rendered and masked, and which are dropped."""
    config, own = _job(arguments, "data", _data_flags)
    with importing_torch():
        from snugfit.cli.data_view import show_data

    show_data(config, as_json=own["json"], rows_shown=own["show"])


def export(arguments: Sequence[str]) -> None:
    """Write a model from one of a run's checkpoints."""
    parser = _parser("export")
    parser.add_argument("run", metavar="RUN", help="The run folder.")
    parser.add_argument("--to", metavar="DIR", required=True, help="Where to write the model.")
    parser.add_argument("--step", metavar="N", type=int, help="Default: the newest.")
    parser.add_argument("--merge", action="store_true", help="Fold the adapter in.")
    given = parser.parse_args(arguments)
    with importing_torch():
        from snugfit.export.results import export_run

    step = export_run(given.run, given.to, merge=given.merge, step=given.step)
    results.print(f"The model of step {step} is in {given.to}")


def report(arguments: Sequence[str]) -> None:
    """Write a run's curves, memory, time and completions to RUN/report.html."""
    parser = _parser("report")
    parser.add_argument("run", metavar="RUN", help="The run folder. The run may still be going.")
    given = parser.parse_args(arguments)
    with importing_torch():
        from snugfit.reporting.report import write_report
        from snugfit.run_dir.folder import RunFolder

    results.print(f"The report is in {write_report(RunFolder(given.run))}")


def translate(arguments: Sequence[str]) -> None:
    """Print the config that does what another trainer's command line did."""
    from snugfit.translate import command

    parser = _parser("translate")
    parser.usage = f"{parser.prog} [--ranks N] -- OLD COMMAND"
    meaning = "How many GPUs trained in the old run, if its command does not say."
    parser.add_argument("--ranks", metavar="N", type=int, help=meaning)
    meaning = "With its launcher; or a shell script, or - for one on standard input."
    parser.add_argument("command", nargs=REMAINDER, help=meaning)
    given = parser.parse_args(arguments)
    words = given.command[1:] if given.command[:1] == ["--"] else given.command
    if words == ["-"] or not (words or sys.stdin is None or sys.stdin.isatty()):
        words = [text] if (text := as_text(sys.stdin.buffer.read(), "The input")).strip() else []
    if not words:
        parser.error("the old command is missing")
    print(printable(command.translate(words, given.ranks)), end="")


def demo(arguments: Sequence[str]) -> None:
    """A small real RL run, in a few minutes on a CPU."""
    parser = _parser("demo")
    parser.add_argument("--output", metavar="DIR", help="Default: runs/demo-SEED.")
    parser.add_argument("--seed", metavar="N", type=int, default=0, help="Default: 0.")
    given = parser.parse_args(arguments)
    with importing_torch():
        from snugfit.cli.demo import run_demo

    run_demo(given.output or f"runs/demo-{given.seed}", given.seed)


COMMANDS = {"train": train, "eval": evaluate} | {
    command.__name__: command for command in (plan, rehearse, data, export, report, translate, demo)
}


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal may not show every character
    show_log()
    try:
        if name in ("-h", "--help"):
            _list("snugfit COMMAND ...", {key: value.__doc__ for key, value in COMMANDS.items()})
        elif name == "--version":
            results.print(f"snugfit {snugfit.__version__}")
        elif name in COMMANDS:
            COMMANDS[name](rest)
        else:
            raise InputError(f"There is no command {name!r}.{closest(name, COMMANDS)}")
    except SnugfitError as error:
        messages.print(f"error: {printable(str(error))}")
        return error.exit_status
    except KeyboardInterrupt:
        messages.print("Interrupted.")
        return 1
    return 0


def _parser(command: str, method: str = "") -> Parser:
    prog = f"snugfit {command} {method}".strip()
    return Parser(prog, COMMANDS[command].__doc__ or "", f"{prog} [options]" if method else None)


def _job(
    arguments: Sequence[str], command: str, add_own_flags: Callable[[Parser], None]
) -> tuple[Config, dict[str, Any]]:
    """A job's config, and the values of the flags that belong to the command itself."""
    method, *rest = arguments or [""]
    if method in ("-h", "--help"):
        methods = {name: options.__doc__ for name, options in METHOD_OPTIONS.items()}
        _list(f"snugfit {command} METHOD [options]", methods | {"FILE.py:NAME": "Your own"})
        raise SystemExit(0)
    if not method or method.startswith("-"):
        raise InputError(f"snugfit {command} takes a method first: {', '.join(METHOD_OPTIONS)}.")
    if (algorithm := METHOD_OPTIONS.get(method)) is None:
        with importing_torch():
            from snugfit.methods.registry import find_method

        algorithm = find_method(method).Options
    parser = _parser(command, method)
    add_own_flags(parser)
    own = vars(parser.parse_args([]))
    parser.add_options(algorithm)
    values = parser.values(rest)
    own = {name: values.pop(name) for name in own}
    if command == "eval":
        return evaluation_config(method, algorithm, values | {"reference": own["reference"]}), own
    return build_config(method, algorithm, values), own


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Other ranks and subprocesses too, which write to the file descriptor."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _hardware_flags(parser: Parser) -> None:
    here = "Default: what is free here"
    parser.add_argument("--hardware", metavar="X", help=f"Such as 8xH100-80GB. {here}.")
    meaning = f"Per machine. {here}, or 128GiB with --hardware."
    parser.add_argument("--host-memory", metavar="X", help=meaning)
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")


def _evaluation_flags(parser: Parser) -> None:
    meaning = "The model that dpo and kto compare with. Default: --model itself."
    parser.add_argument("--reference", metavar="X", help=meaning)
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")


def _data_flags(parser: Parser) -> None:
    parser.add_argument("--show", metavar="N", type=int, default=3, help="Rows shown. Default: 3.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object for each row.")


def _list(usage: str, entries: dict[str, Any]) -> None:
    results.print(f"usage: {usage}\n")
    for name, meaning in entries.items():
        results.print(f"  {name:<14}{meaning}")

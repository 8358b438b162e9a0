"""`snugfit translate`: its own flags end where the old command begins."""

import sys
from argparse import REMAINDER
from collections.abc import Sequence

from snugfit.cli.flags import Parser
from snugfit.text import as_text, printable
from snugfit.translate.command import translate


def print_translation(parser: Parser, arguments: Sequence[str]) -> None:
    parser.usage = f"{parser.prog} [--ranks N] -- OLD COMMAND"
    parser.add_argument(
        "--ranks",
        metavar="N",
        type=int,
        default=None,
        help="How many GPUs trained in the old run, if its command does not say.",
    )
    parser.add_argument(
        "command",
        nargs=REMAINDER,
        default=[],
        help="With its launcher; or a shell script, or - for one on standard input.",
    )
    given = parser.parse_args(arguments)
    words = given.command[1:] if given.command[:1] == ["--"] else given.command
    if words == ["-"] or not (words or sys.stdin is None or sys.stdin.isatty()):
        words = [text] if (text := as_text(sys.stdin.buffer.read(), "The input")).strip() else []
    if not words:
        parser.error("the old command is missing")
    print(printable(translate(words, given.ranks)), end="")

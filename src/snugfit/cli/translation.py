"""`snugfit translate`: its own flags end where the old command begins."""

from argparse import REMAINDER
from collections.abc import Sequence

from snugfit.cli.flags import Parser
from snugfit.text import printable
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
    parser.add_argument("command", nargs=REMAINDER, default=[], help="With its launcher.")
    given = parser.parse_args(arguments)
    words = given.command[1:] if given.command[:1] == ["--"] else given.command
    if not words:
        parser.error("the old command is missing")
    print(printable(translate(words, given.ranks)), end="")

"""The two streams: results on standard output, progress and warnings on standard error."""

import logging

from rich.console import Console
from rich.text import Text

from snugfit.text import printable

# Markup is off, since paths, rows and completions may hold brackets.
results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = ("warning: ", "yellow") if record.levelno >= logging.WARNING else ""
        messages.print(Text.assemble(label, printable(record.getMessage())))


def show_log() -> None:
    """Unless the program that uses snugfit has given its logger a handler of its own."""
    logger = logging.getLogger("snugfit")
    if not logger.handlers:
        logger.addHandler(_Handler())
        logger.setLevel(logger.level or logging.INFO)

"""The process behind `snugfit` and `python -m snugfit`."""

import atexit
import sys

from snugfit.cli.main import main
from snugfit.startup import exit_at_once


def run() -> int:
    status: int | None = None

    def skip_teardown() -> None:
        if status is not None:
            exit_at_once(status)

    # Taking torch's modules apart would be a fifth of a plan's time, and a plan leaves nothing to
    # close. Exit handlers run in reverse, so those that the command registers still run.
    if sys.argv[1:2] == ["plan"]:
        atexit.register(skip_teardown)
    status = main()
    return status


if __name__ == "__main__":
    sys.exit(run())

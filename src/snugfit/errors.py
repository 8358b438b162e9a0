"""Errors whose message is written for the user, each with the exit status it stands for."""


class SnugfitError(Exception):
    """A failure that needs no traceback to be understood."""

    exit_status = 1


class InputError(SnugfitError):
    """An option, file or model cannot be used as given."""

    exit_status = 2


class DoesNotFitError(SnugfitError):
    """No plan fits the job into the memory at hand."""

    exit_status = 3


class RewardError(SnugfitError):
    """A reward fails on most completions, so there is nothing to learn from."""


class OutOfMemoryError(DoesNotFitError):
    """A run ran out of memory in spite of its plan, and can start again with a tighter one."""


class StoppedError(SnugfitError):
    """A run saved and stopped before its last step. The same command carries on."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__

"""Telling the first cause of a job's failure from its echoes on the other ranks."""

import re
import traceback

from snugfit.errors import SnugfitError, StoppedError

_LOST_PEER = re.compile(
    r"gloo.*(Connection (closed|reset|refused)|Broken pipe|[Ss]ocket (unexpectedly )?closed)"
    r"|ncclRemoteError|remote process exited",
    re.DOTALL,
)


def is_echo(error: BaseException) -> bool:
    """Whether a collective failed only because another rank has gone."""
    return isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error)))


def as_reported(error: BaseException, rank: int) -> SnugfitError:
    if isinstance(error, SnugfitError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return StoppedError("Interrupted. The same command carries on.")
    trace = "".join(traceback.format_exception(error)).rstrip()
    return SnugfitError(f"Rank {rank} failed.\n{trace}")

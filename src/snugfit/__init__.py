"""Align language models without running out of memory.

The names here are the public interface. The modules behind them may change in any release.
"""

from typing import TYPE_CHECKING, Any

from snugfit.chat.examples import Example
from snugfit.config import MethodOptions, option
from snugfit.errors import DoesNotFitError, InputError, SnugfitError

if TYPE_CHECKING:
    from snugfit.api import Batch, DeclaredModel, Method, Plan, Result, evaluate, plan, train

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "DeclaredModel",
    "DoesNotFitError",
    "Example",
    "InputError",
    "Method",
    "MethodOptions",
    "Plan",
    "Result",
    "SnugfitError",
    "evaluate",
    "option",
    "plan",
    "train",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
    import snugfit.api  # only now, since torch takes seconds to import

    return getattr(snugfit.api, name)

"""Align language models without running out of memory.

The names here are the public interface. The modules behind them may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from snugfit.chat.examples import Example
from snugfit.config import MethodOptions, option
from snugfit.errors import DoesNotFitError, InputError, SnugfitError

if TYPE_CHECKING:
    from snugfit.api import Result, plan, train
    from snugfit.engine.batch import Batch
    from snugfit.methods.base import DeclaredModel, Method
    from snugfit.planner.plan import Plan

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
    "option",
    "plan",
    "train",
]

# These need torch, which takes seconds to import.
_HOMES = {
    "Batch": "snugfit.engine.batch",
    "DeclaredModel": "snugfit.methods.base",
    "Method": "snugfit.methods.base",
    "Plan": "snugfit.planner.plan",
    "Result": "snugfit.api",
    "plan": "snugfit.api",
    "train": "snugfit.api",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)

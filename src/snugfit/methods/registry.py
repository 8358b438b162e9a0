"""Finding a method by its name, or by `FILE.py:NAME`."""

from dataclasses import Field, fields
from typing import Any

from snugfit.config import MethodOptions
from snugfit.config.load import sections_of
from snugfit.config.methods import METHOD_OPTIONS
from snugfit.config.plugins import is_plugin, load_plugin
from snugfit.config.values import closest
from snugfit.errors import InputError
from snugfit.methods.base import Method
from snugfit.methods.distill import Distill
from snugfit.methods.dpo import Dpo
from snugfit.methods.grpo import Grpo
from snugfit.methods.kto import Kto
from snugfit.methods.online_dpo import OnlineDpo
from snugfit.methods.ppo import Ppo
from snugfit.methods.reward import Reward
from snugfit.methods.rloo import Rloo
from snugfit.methods.sft import Sft

_BUILT_IN: list[type[Method[Any]]] = [Sft, Reward, Dpo, Kto, Ppo, Rloo, Grpo, OnlineDpo, Distill]


def find_method(name: str) -> type[Method[Any]]:
    if name in METHOD_OPTIONS:
        return next(method for method in _BUILT_IN if method.Options is METHOD_OPTIONS[name])
    if not is_plugin(name):
        known = METHOD_OPTIONS
        hint = closest(name, known) or f" There are {', '.join(known)} and FILE.py:NAME."
        raise InputError(f"There is no method {name!r}.{hint}")
    method = load_plugin(name)
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise InputError(f"{name} is not a subclass of snugfit.Method.")
    if method.__abstractmethods__:
        raise InputError(f"{name} has no step method.")
    options = method.Options
    if not (isinstance(options, type) and issubclass(options, MethodOptions)):
        raise InputError(f"The Options of {name} are not a subclass of snugfit.MethodOptions.")
    if any(isinstance(value, Field) for value in vars(options).values()):
        raise InputError(f"The Options of {name} need @dataclass(frozen=True).")
    names = [field.name for section in sections_of(options).values() for field in fields(section)]
    if taken := [field.name for field in fields(options) if names.count(field.name) > 1]:
        raise InputError(f"The Options of {name} declare {taken[0]}, which snugfit has. Rename it.")
    return method

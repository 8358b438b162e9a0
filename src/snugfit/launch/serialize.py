"""A job as bytes, for the children that run it. Only our own parent's bytes are ever opened."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.machinery import PathFinder
from types import ModuleType

import cloudpickle

from snugfit.config import Config
from snugfit.config.plugins import load_plugin
from snugfit.errors import InputError, first_line
from snugfit.launch.rank import MakeObserver


def serialize_job(config: Config, make_observer: MakeObserver) -> bytes:
    # A user's own method and loss. The pickled options refer to what their files define.
    plugins = [name for name in (config.method, *config.algorithm.plugin_names) if ".py:" in name]
    with ExitStack() as stack:
        for module in set(_unimportable_modules(config)):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return pickle.dumps((plugins, cloudpickle.dumps((config, make_observer))))
        except (pickle.PicklingError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"A reward or a tool cannot be sent to the other ranks ({first_line(error)}). "
                "Give it as FILE.py:FUNCTION, and each rank imports it for itself."
            ) from error


def deserialize_job(payload: bytes) -> tuple[Config, MakeObserver]:
    plugins, job = pickle.loads(payload)
    for plugin in plugins:
        load_plugin(plugin)
    return pickle.loads(job)


def _unimportable_modules(config: Config) -> Iterator[ModuleType]:
    """Those that were loaded from a path, which a child could not find by name."""
    rewards = config.rewards.reward if config.rewards else ()
    for function in (*rewards, *(config.episodes.plugins if config.episodes else ())):
        name = getattr(getattr(function, "func", function), "__module__", None) or ""
        module = sys.modules.get(name)
        if getattr(module, "__file__", None) and not PathFinder.find_spec(name.partition(".")[0]):
            yield sys.modules[name]

"""Loading a user's function or class from `FILE.py:NAME`."""

import importlib.util
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from snugfit.errors import InputError, first_line
from snugfit.values import closest, user_path


def is_plugin(text: str) -> bool:
    return ":" in text


def load_plugin(text: str) -> Any:
    file, _, name = text.rpartition(":")
    path = user_path(file).resolve()
    if not path.is_file():
        raise InputError(f"{text}: there is no file {file}.")
    module = _import_file(path)
    if not hasattr(module, name):
        raise InputError(f"{file} defines no {name}.{closest(name, vars(module))}")
    return getattr(module, name)


def load_function(text: str) -> Callable[..., Any]:
    function = load_plugin(text)
    if not callable(function):
        raise InputError(f"{text} is not a function.")
    return function


def _import_file(path: Path) -> Any:
    """Once for each version of a file, so that its functions share their globals."""
    name = f"snugfit_plugin_{zlib.crc32(bytes(path) + path.read_bytes()):08x}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InputError(f"{path} is not a Python file.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # it may import its neighbours, as a script can
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        raise InputError(f"{path} fails to import. {first_line(error)}") from error
    return module

"""Loading a user's function or class from `FILE.py:NAME`, or by its dotted name."""

import importlib
import importlib.util
import pkgutil
import re
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from snugfit.config.values import closest, user_path
from snugfit.errors import InputError, first_line


def is_plugin(text: str) -> bool:
    return ":" in text


def load_plugin(text: str) -> Any:
    file, _, name = text.rpartition(":")
    if not file.endswith(".py") and re.fullmatch(r"[\w.]+(:[\w.]+)?", text):
        return _import_name(text)
    path = user_path(file).resolve()
    if not file or not path.is_file():
        raise InputError(f"{text}: there is no file {file or text}.")
    if path.suffix != ".py":
        raise InputError(f"{path} is not a Python file.")
    try:
        module = _import_file(path)
    except Exception as error:
        raise InputError(f"{path} fails to import. {first_line(error)}") from error
    if not hasattr(module, name):
        raise InputError(f"{file} defines no {name}.{closest(name, vars(module))}")
    return getattr(module, name)


def load_function(text: str) -> Callable[..., Any]:
    function = load_plugin(text)
    if not callable(function):
        raise InputError(f"{text} is not a function.")
    return function


def _import_name(text: str) -> Any:
    """From the environment or the working directory."""
    _make_importable(Path.cwd())
    owner, name = re.split(r"[.:](?=\w*$)", text) if re.search("[.:]", text) else ("", text)
    try:
        found = pkgutil.resolve_name(owner) if ":" in owner else importlib.import_module(owner)
        if hasattr(found, name):
            return getattr(found, name)
    except Exception as error:
        raise InputError(f"{text}: {owner} fails to import. {first_line(error)}") from error
    raise InputError(f"{owner} defines no {name}.{closest(name, dir(found))}")


def _import_file(path: Path) -> ModuleType:
    """Once for each version of a file, so that its functions share their globals.

    It gets its own name where that is free, since a pool's spawned workers import it by name.
    """
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    _make_importable(root)
    _make_importable(path.parent)  # it may import its neighbours, as a script can
    parts = path.relative_to(root).with_suffix("").parts
    top = root / parts[0] / "__init__.py" if len(parts) > 1 else path
    if not _is_found_by_name(parts[0], top):
        parts = (_execute(_private_name(top), top).__name__, *parts[1:])
    parts = tuple(part for part in parts if part != "__init__")

    own, private = ".".join(parts), ".".join((*parts[:-1], _private_name(path)))
    if private not in sys.modules and own not in sys.modules and own.count(".") < len(parts):
        sys.modules[private] = importlib.import_module(own)
    return _execute(private, path)


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _is_found_by_name(name: str, path: Path) -> bool:
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        origin = name.isidentifier() and getattr(importlib.util.find_spec(name), "origin", None)
    return isinstance(origin, str) and Path(origin).resolve() == path


def _private_name(path: Path) -> str:
    return f"snugfit_plugin_{zlib.crc32(bytes(path) + path.read_bytes()):08x}"


def _execute(name: str, path: Path) -> ModuleType:
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]

"""From flat option names to a checked `Config`, and back."""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import Field, fields
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from snugfit.config import schema as c
from snugfit.config.methods import METHOD_OPTIONS
from snugfit.config.values import RowsInMemory, as_assignments, closest, convert
from snugfit.config.yaml_files import FORMAT_VERSION, read_config_file
from snugfit.errors import InputError

_SECTIONS: dict[str, type] = {
    "model": c.ModelOptions,
    "data": c.DataOptions,
    "run": c.RunOptions,
    "optimizer": c.OptimizerOptions,
    "sampling": c.SamplingOptions,
    "episodes": c.EpisodeOptions,
    "rewards": c.RewardOptions,
    "resources": c.ResourceOptions,
}
_ONLINE_SECTIONS = ("sampling", "episodes", "rewards")
_VARIABLES = "chat_template_kwargs"
_DIGEST = re.compile(r"<digest [0-9a-f]{16}>")
_ROUNDS = 100_000  # so that guessing a password from its digest is slow


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def sections_of(algorithm: type[c.MethodOptions]) -> dict[str, type]:
    online = algorithm.rows == "prompts"
    shared = {k: v for k, v in _SECTIONS.items() if online or k not in _ONLINE_SECTIONS}
    return shared | {"algorithm": algorithm}


def declared_options(section: type) -> Iterator[tuple[Field[Any], Any]]:
    types = get_type_hints(section)
    return ((field, types[field.name]) for field in fields(section))


@cache
def built_in_options() -> dict[str, Any]:
    """The declared type of each option of the built-in methods."""
    sections = (*_SECTIONS.values(), *METHOD_OPTIONS.values())
    return {field.name: declared for kind in sections for field, declared in declared_options(kind)}


def takes_free_text(declared: Any) -> bool:
    return declared is str or (
        get_origin(declared) is not Literal and any(map(takes_free_text, get_args(declared)))
    )


def own_text_options(algorithm: type[c.MethodOptions]) -> set[str]:
    """Those that a user's method adds, and that take any text. It may be a credential."""
    built_in = (kind for kind in algorithm.__mro__ if kind.__module__.startswith("snugfit."))
    inherited = {field.name for field in fields(next(built_in))}
    options = declared_options(algorithm)
    return {field.name for field, declared in options if takes_free_text(declared)} - inherited


def build_config(
    method: str,
    algorithm: type[c.MethodOptions],
    given: Mapping[str, Any],
    leaving_out: Collection[str] = (),
    trains: bool = True,
) -> c.Config:
    """`given` may name a YAML file as `config`; its other entries then override that file's."""
    values = dict(given)
    if (path := values.pop("config", None)) is not None:
        stored = read_config_file(Path(path), as_text=True)
        if (named := stored.pop("method", method)) != method:
            raise InputError(f"{path} is a config for {named}, not for {method}.")
        if isinstance(stored.get(_VARIABLES), Mapping):  # they have no declared types to go by
            stored[_VARIABLES] = read_config_file(Path(path))[_VARIABLES]
        if "steps" in values or "epochs" in values:
            stored = {k: v for k, v in stored.items() if k not in ("steps", "epochs")}
        values = _without_digests(stored | values, algorithm, path)
    _refuse_unknown(values, method, algorithm)
    values = {name: value for name, value in values.items() if name not in leaving_out}

    rate_is_default = "lr" not in values
    values = {**algorithm.defaults_for(values), **values}
    built = {name: _build(kind, values) for name, kind in sections_of(algorithm).items()}
    config = c.Config(method, **built, rate_is_default=rate_is_default, trains=trains)
    return config.with_adapter_rate() if config.model.lora_rank else config


def flatten(config: c.Config) -> dict[str, Any]:
    """Every option as plain data, which `build_config` takes back."""
    values: dict[str, Any] = {"format_version": FORMAT_VERSION, "method": config.method}
    for name in sections_of(type(config.algorithm)):
        section = getattr(config, name)
        values |= {field.name: _plain(getattr(section, field.name)) for field in fields(section)}
    return values


def digested(value: Any, name: str) -> Any:
    """An option's value with each text hashed, which shows a change but not the text."""
    if isinstance(value, list | tuple):
        return [digested(item, name) for item in value]
    if value is None or isinstance(value, bool | int | float) or value == "" or has_digest(value):
        return value
    return _digest(str(value), name)


def has_digest(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(has_digest, value))
    return isinstance(value, str) and bool(_DIGEST.fullmatch(value))


@cache
def _digest(text: str, name: str) -> str:
    content = text.encode(errors="backslashreplace")
    return f"<digest {hashlib.pbkdf2_hmac('sha256', content, name.encode(), _ROUNDS, 8).hex()}>"


def _without_digests(
    values: Mapping[str, Any], algorithm: type[c.MethodOptions], path: str
) -> dict[str, Any]:
    """A run's config.yaml holds no free text of a user's method. A default need not be given."""
    defaults = {field.name: field.default for field in fields(algorithm)} | dict(algorithm.defaults)
    concealed = [name for name in own_text_options(algorithm) if has_digest(values.get(name))]
    for name in concealed:
        if values[name] != digested(defaults[name], name):
            raise InputError(f"{path} holds only a digest of {name}. Give {flag(name)} again.")
    return {name: value for name, value in values.items() if name not in concealed}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, RowsInMemory):
        return repr(value)
    return f"<{callable_name(value)}>" if callable(value) else value


def callable_name(function: Any) -> str:
    function = getattr(function, "func", function)  # through functools.partial
    return getattr(function, "__name__", type(function).__name__)


def _option_names(algorithm: type[c.MethodOptions]) -> list[str]:
    return [field.name for section in sections_of(algorithm).values() for field in fields(section)]


def _refuse_unknown(given: Iterable[str], method: str, algorithm: type[c.MethodOptions]) -> None:
    known = _option_names(algorithm)
    for name in (name for name in given if name not in known):
        others = [other for other, kind in METHOD_OPTIONS.items() if name in _option_names(kind)]
        hint = f" It belongs to {', '.join(others)}." if others else ""
        hint = hint or closest(name, known, lambda match: f"{match} ({flag(match)})")
        hint = hint or " See --help, or give another trainer's command to `snugfit translate`."
        raise InputError(f"{method} has no option {name} ({flag(name)}).{hint}")


def _build(section: type, values: Mapping[str, Any]) -> Any:
    converted = {}
    for field, declared in declared_options(section):
        if field.name not in values:
            continue
        value = values[field.name]
        if isinstance(value, Mapping) and field.name in ("pin", "columns"):
            value = [f"{k}={','.join(v) if isinstance(v, list) else v}" for k, v in value.items()]
        elif isinstance(value, Mapping) and field.name == _VARIABLES:
            value = as_assignments(value, flag(field.name))
        bounds = field.metadata.get("bounds", {})
        converted[field.name] = convert(value, declared, flag(field.name), **bounds)
    return section(**converted)

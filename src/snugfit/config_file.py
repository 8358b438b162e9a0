"""Reading a YAML file of options, as people save and type them."""

import json
from pathlib import Path
from typing import Any, ClassVar

import yaml

from snugfit.errors import InputError, first_line
from snugfit.values import user_path

_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if (name := _option_name(key.value)) in seen:
                problem = f"{name} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(name)
        return node


class _TextLoader(_Loader):
    """YAML's own guesses would make 34 of `042`, 1.1 of `1.10` and False of `no`."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [resolver for resolver in resolvers if resolver[0] in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_options(path: Path, *, as_text: bool) -> dict[str, Any]:
    """`as_text` leaves each value as it is written, for its option's type to decide."""
    try:
        text = _decode(user_path(path).read_bytes())
        values = yaml.load(text, _TextLoader if as_text else _Loader)
    except OSError as error:
        raise InputError(f"The config {path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"The config {path} is not text. Save it as UTF-8.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or first_line(error)
        if "'\\t'" in problem:
            problem = "it has a tab where only spaces may stand"
        raise InputError(f"{path}{where} is not valid YAML: {problem}.") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} must map option names to values.")
    return {_option_name(key): value for key, value in values.items()}


def _option_name(key: object) -> str:
    return str(key).strip().lower().removeprefix("--").replace("-", "_")


def _decode(content: bytes) -> str:
    encoding = json.detect_encoding(content)
    try:
        return content.decode(encoding)
    except UnicodeDecodeError:
        if encoding != "utf-8" or not content.decode(errors="ignore").isascii():
            raise
        return content.decode("cp1252")

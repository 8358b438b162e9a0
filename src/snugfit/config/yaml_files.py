"""Reading a YAML file of options, as people save and type them."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from snugfit.config.values import user_path
from snugfit.errors import InputError, first_line
from snugfit.text import read_text, refuse_code_fence

MAX_ALIASED = 1_000_000
"""Characters that aliases may add to a file. Nested ones multiply at each level."""

_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _AliasLimitError(yaml.MarkedYAMLError):
    pass


class _BoundedLoader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._sizes: dict[int, int] = {}
        self._aliased = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, aliased_before = self.peek_event(), self._aliased
        node: Any = super().compose_node(parent, index)
        if not isinstance(event, yaml.AliasEvent):
            written = node.end_mark.index - node.start_mark.index + 1
            self._sizes[id(node)] = written + self._aliased - aliased_before
            return node
        # A node that has no size yet holds this alias of itself, and so has no end.
        self._aliased += self._sizes.get(id(node), MAX_ALIASED + 1)
        if self._aliased > MAX_ALIASED:
            raise _AliasLimitError(problem_mark=event.start_mark)  # type: ignore[arg-type]
        return node


class _Loader(_BoundedLoader):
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
        text = read_text(user_path(path), str(path))
    except OSError as error:
        raise InputError(f"The config {path} cannot be read: {error.strerror}.") from error
    refuse_code_fence(text, str(path))
    values = parse_yaml(text, str(path), _TextLoader if as_text else _Loader)
    if not isinstance(values, dict):
        raise InputError(f"{path} must map option names to values.")
    return {_option_name(key): value for key, value in values.items()}


def parse_yaml(text: str, name: str, loader: type[_BoundedLoader] = _BoundedLoader) -> Any:
    try:
        return yaml.load(text, loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        if isinstance(error, _AliasLimitError):
            limit = (
                f"its aliases stand for more than {MAX_ALIASED:,} characters, which is the limit"
            )
            raise InputError(f"{name}{where}: {limit}.") from None
        problem = getattr(error, "problem", None) or first_line(error)
        if "'\\t'" in problem:
            problem = "it has a tab where only spaces may stand"
        elif re.search(r"^\s*[\w-]+:\xa0", text, re.MULTILINE):
            problem = "a no-break space follows a key, where a plain one must"
        raise InputError(f"{name}{where} is not valid YAML: {problem}.") from error


def _option_name(key: object) -> str:
    return str(key).strip().lower().removeprefix("--").replace("-", "_")

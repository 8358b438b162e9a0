"""Reading a YAML file of options, as people save and type them."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from snugfit.config.values import user_path
from snugfit.errors import InputError, first_line
from snugfit.text import read_text, refuse_code_fence

FORMAT_VERSION = 1
"""Of a run folder: its config, its logs and its checkpoints."""
MAX_ALIASED = 1_000_000
"""Characters that aliases may add to a file. Nested ones multiply at each level."""
MAX_DEPTH = 100

_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _Loader(yaml.SafeLoader):
    """Refuses a key that stands twice."""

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


def read_config_file(path: Path, *, as_text: bool = False) -> dict[str, Any]:
    """`as_text` leaves each value as it is written, for its option's type to decide."""
    try:
        text = read_text(user_path(path), str(path))
    except OSError as error:
        raise InputError(f"The config {path} cannot be read: {error.strerror}.") from error
    refuse_code_fence(text, str(path))
    values = parse_yaml(text, str(path), _TextLoader if as_text else _Loader)
    if not isinstance(values, dict):
        raise InputError(f"{path} must map option names to values.")
    values = {_option_name(key): value for key, value in values.items()}
    if str(version := values.pop("format_version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise InputError(f"{path} has format {version}; this snugfit reads {FORMAT_VERSION}.")
    return values


def parse_yaml(text: str, name: str, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> Any:
    try:
        _check_size(text, name)
        return yaml.load(text, loader)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or first_line(error)
        if "'\\t'" in problem:
            problem = "it has a tab where only spaces may stand"
        elif re.search(r"^\s*[\w-]+:\xa0", text, re.MULTILINE):
            problem = "a no-break space follows a key, where a plain one must"
        raise InputError(f"{name}{where} is not valid YAML: {problem}.") from error


def _check_size(text: str, name: str) -> None:
    sizes: dict[str | None, int] = {}  # by anchor, with the aliases inside expanded
    nested, aliased = [], 0
    events: Any = yaml.parse(text, yaml.SafeLoader)
    for event in events:
        start, end = event.start_mark.index, event.end_mark.index
        if isinstance(event, yaml.AliasEvent):
            aliased += sizes.get(event.anchor, 0)
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent):
            nested.append((event.anchor, start + aliased))
            sizes[event.anchor] = MAX_ALIASED + 1  # an alias within its own anchor has no end
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent):
            anchor, opened = nested.pop()
            sizes[anchor] = end + aliased - opened + 1
        if aliased > MAX_ALIASED or len(nested) > MAX_DEPTH:
            cause = f"its aliases stand for more than {MAX_ALIASED:,} characters"
            cause = cause if aliased > MAX_ALIASED else f"it is nested past {MAX_DEPTH} levels"
            line = event.start_mark.line + 1
            raise InputError(f"{name}, line {line}: {cause}, which is the limit.")


def _option_name(key: object) -> str:
    return str(key).strip().lower().removeprefix("--").replace("-", "_")

"""What a row becomes once it is tokenised."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
Text = str | list[Message]
"""A prompt or a completion: a plain string, or the messages of a conversation."""
Tools = tuple[dict[str, Any], ...]
"""The JSON schemas of the functions that the assistant may call."""


@dataclass(frozen=True, slots=True)
class Response:
    """The tokens after a prompt. `trained` marks those that carry loss; None stands for all."""

    ids: Sequence[int]
    trained: Sequence[bool] | None = None


@dataclass(frozen=True, slots=True)
class Example:
    """One prompt and its responses: none before sampling, one for SFT, two for a pair.

    A pair is (chosen, rejected). The prompt has at least one token, and so has each response.
    """

    prompt: Sequence[int]
    responses: tuple[Response, ...] = ()
    row: int = 0
    """Where it stands in its file, from 1."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """What methods and rewards read besides tokens, such as `prompt`, `label` or `answer`."""

"""One episode: reading the model's turns, and finding what it is given after each."""

import logging
import re
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from snugfit.chat.calls import TurnParser
from snugfit.chat.examples import Example, Message
from snugfit.data.render import Renderer
from snugfit.engine.transcripts import Transcript
from snugfit.episodes.toolkit import Environment, Toolkit, with_columns
from snugfit.episodes.workers import Worker, in_background
from snugfit.errors import InputError, RewardError, first_line
from snugfit.layouts.keys import template_variables
from snugfit.rollout.scheduler import Request
from snugfit.text import printable

log = logging.getLogger(__name__)

_BLOCKS = ("text", "image", "audio", "video")
_PIL_IMAGE = re.compile(r"<PIL\.\S+ image mode=")
"""Its repr, which shows it in any container."""


@dataclass(frozen=True)
class Setting:
    """What a run's episodes have in common."""

    toolkit: Toolkit
    renderer: Renderer
    parser: TurnParser
    prompt_limit: int
    limit: int
    reported: set[str] = field(default_factory=set)
    """The functions whose first failure has been logged."""


class Episode:
    """It lives on the one rank that scores it. Only its calls leave the main thread."""

    def __init__(self, setting: Setting, example: Example, environment: Environment | None) -> None:
        self._setting, self._example, self._environment = setting, example, environment
        self._options, toolkit = setting.toolkit.options, setting.toolkit
        name = toolkit.name_in(example.columns)
        self._schemas = toolkit.schemas[name] or toolkit.all_schemas
        self._tools = toolkit.tools | (environment.tools if environment else {})
        self._renderer = setting.renderer.for_example(example)
        if toolkit.all_schemas:  # they take the place of the row's own
            variables = template_variables(dict(example.columns))
            self._renderer = setting.renderer.for_row(toolkit.schemas[name], variables)
        self.prompt, self.prompt_ids = example.columns["prompt"], list(example.prompt)
        self.messages: list[Message] = []
        """Those after the prompt."""
        self.trained: list[bool] = []
        """For each token after the prompt, whether it was sampled."""
        self.experts = bytearray()
        """Those that its tokens chose, where they are recorded."""
        self.turns = self.failures = 0
        self.finished = False
        """Whether it ended at a stop, and not for want of room or of a reply."""
        self.replies: Future[list[Message]] | None = None
        """What the last turn waits for. None if nothing follows it."""
        if environment is not None:
            self._reset(environment, is_named=name is not None)

    def take_turn(self, request: Request) -> None:
        """Read the turn that has just ended, and begin to answer it."""
        self.tokens, self.logprobs, start = request.tokens, request.logprobs, request.turn_start
        self.trained += [False] * (start - len(self.trained)) + [True] * (len(self.tokens) - start)
        self.finished, self.replies, self._last_turn = request.finished, None, start
        before, own = self.tokens[:start] or self.prompt_ids, self.tokens[start:]
        turn = self._setting.parser.message(before, own, self._schemas, is_cut=not self.finished)
        self.messages.append(turn)
        self.turns += 1
        if self.turns == self._options.max_turns:
            return
        if "tool_calls" in turn:
            self.replies = in_background(partial(self._results, turn["tool_calls"]))
        elif self._setting.toolkit.reply is not None and len(self.tokens) < self._setting.limit:
            self.replies = in_background(self._reply)

    def given(self) -> list[int]:
        """The tokens that lead to its next turn, or none if it is over. Waits for the replies."""
        if self.replies is None or not (replies := self.replies.result()):
            return []
        room = self._setting.limit - len(self.tokens)
        try:
            ids = self._renderer.within(room).between(self.tokens[-1], replies)
        except InputError as error:  # as a name that the model made up may bring about
            self._note_failure("The chat template", error)
            ids = []
        if not 0 < len(ids) < room:
            self.finished = False
            return []
        self.messages += replies
        return ids

    @property
    def transcript(self) -> Transcript:
        instance = self._environment and self._environment.instance
        return Transcript(self.prompt, self.messages, self._last_turn, instance)

    def _reset(self, environment: Environment, is_named: bool) -> None:
        example, limit = self._example, self._setting.prompt_limit
        row = {k: v for k, v in example.columns.items() if k != "environment" or not is_named}
        place = f"{environment.name}.reset on row {example.row}"
        try:
            reset = with_columns(environment.instance.reset, row)
            observed = environment.worker.call(reset, self._options.tool_timeout)
            if not isinstance(observed, str | list | None):
                raise TypeError(f"it returned a {type(observed).__name__}, and not text or None")
            observation = _as_text(observed or "")
        except (Exception, SystemExit) as error:
            raise RewardError(f"{place} failed with {_summary(error)}.") from error
        if not (observation or is_named):
            return
        *earlier, last = self.prompt
        self.prompt = [*earlier, last | {"content": last["content"] + observation}]
        self.prompt_ids = self._renderer.within(limit).prompt(self.prompt)
        if len(self.prompt_ids) > limit:
            raise RewardError(
                f"With the text from {place}, the prompt is over --max-prompt-tokens {limit}. "
                "Shorten that text, or give a higher limit and another --output."
            )

    def _results(self, calls: Sequence[Message]) -> list[Message]:
        functions = [call["function"] for call in calls]
        worker = self._environment.worker if self._environment else Worker()
        work = [partial(self._use, **function) for function in functions]
        outcomes = worker.call_all(work, self._options.tool_timeout)
        results = []
        for name, outcome in zip((one["name"] for one in functions), outcomes, strict=True):
            try:
                text = _as_text(outcome.result())
            except BaseException as error:  # It was raised in another thread, by the tool.
                self._note_failure(f"The tool {name}" if name in self._tools else None, error)
                text = _as_text({"error": str(error) or type(error).__name__})
            if (excess := len(text) - self._options.max_result_chars) > 0:
                text = f"{text[:-excess]}\n[{excess} more characters were cut]"
            results.append({"role": "tool", "name": name, "content": text})
        return results

    def _use(self, name: str, arguments: dict[str, Any]) -> Any:
        if name not in self._tools:
            raise ValueError(f"Tool {name} not found.")
        return self._tools[name](**arguments)

    def _reply(self) -> list[Message]:
        assert self._setting.toolkit.reply is not None
        row = {**self._example.columns, "messages": self.prompt + self.messages}
        reply = with_columns(self._setting.toolkit.reply, row)
        try:
            text = Worker().call(reply, self._options.tool_timeout)
            if not isinstance(text, str | None):
                raise TypeError(f"it returned a {type(text).__name__}, and not text or None")
        except BaseException as error:  # It was raised in another thread, by the function.
            self._note_failure("--reply", error)
            self.finished = False
            return []
        return [] if text is None else [{"role": "user", "content": _as_text(text)}]

    def _note_failure(self, name: str | None, error: BaseException) -> None:
        self.failures += 1
        if name is not None and name not in self._setting.reported:
            self._setting.reported.add(name)
            log.warning(
                "%s failed on row %d with %.200s. Such failures are counted in tool_failures.",
                *(name, self._example.row, printable(_summary(error))),
            )


def _summary(error: BaseException) -> str:
    return first_line(error).removesuffix(".")


def _as_text(value: Any) -> str:
    """Of any value, or of a list of content blocks."""
    if not isinstance(value, str) and _PIL_IMAGE.search(repr(value)):
        raise TypeError("it returned image content, and only text is implemented")
    is_list = isinstance(value, list) and value
    if is_list and all(isinstance(one, dict) and one.get("type") in _BLOCKS for one in value):
        if others := {block["type"] for block in value} - {"text"}:
            raise TypeError(f"it returned {min(others)} content, and only text is implemented")
        value = "".join(block["text"] for block in value)
    return str(value).encode(errors="replace").decode()  # a tokenizer refuses half a character

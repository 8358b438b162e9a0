"""What is trained as given, but may not be what the user meant."""

from collections.abc import Iterator

from snugfit.data.chat import is_blank
from snugfit.data.records import Record
from snugfit.data.render import Renderer
from snugfit.data.rows import looks_like_messages
from snugfit.data.tools import odd_arguments, uses_tools


class Cautions:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._support = renderer.template.tool_support

    def about(self, record: Record) -> Iterator[str]:
        if record.prompt is not None and not record.request():
            yield "the prompt is empty"
        if any(map(looks_like_messages, record.strings())):
            yield "a string spells out messages, and is used as the plain text that it is"
        if any(map(is_blank, record.completions)):
            yield "a response is empty"
        if not record.is_chat:
            return  # A plain string may be a conversation that is rendered already.
        turns = list(record.messages())
        for token in filter(None, map(self._renderer.controls.spelt_in, turns)):
            yield f"a message spells the control token {token}, which is read as plain text"
        if self._renderer.template.moves_system(turns):
            yield "the chat template has no place for system text, so it opens the user's message"
        if any(map(odd_arguments, turns)):
            yield "a tool call's arguments are no JSON object, and are written as they are"
        for name in record.variables.keys() - self._renderer.names_read:
            yield f"the chat template does not read {name!r}"
        if (record.tools and not self._support.schemas) or (
            uses_tools(turns, ()) and not self._support.calls
        ):
            yield "the chat template has no place for tools, so they are written into the messages"

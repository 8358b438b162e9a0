"""What is trained as given, but may not be what the user meant."""

import logging
from collections.abc import Iterator, Sequence

from snugfit.data.chat import ANSWER, QUESTION, is_blank
from snugfit.data.records import Record
from snugfit.data.render import Renderer
from snugfit.data.rows import looks_like_messages
from snugfit.data.tools import uses_tools

logger = logging.getLogger(__name__)


class Cautions:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._support = renderer.template.tool_support

    def about(self, record: Record) -> Iterator[str]:
        turns = list(record.messages())
        if record.prompt is not None and not record.request():
            yield "the prompt is empty"
        if any(map(looks_like_messages, record.strings())):
            yield "a string spells out messages, and is used as the plain text that it is"
        if any(map(is_blank, record.completions)):
            yield "a response is empty"
        if not turns:
            return  # A plain string may be a conversation that is rendered already.
        for token in filter(None, map(self._renderer.controls.spelt_in, turns)):
            yield f"a message spells the control token {token}, which is read as plain text"
        if self._renderer.template.moves_system(turns):
            yield "the chat template has no place for system text, so it opens the user's message"
        for name in record.variables.keys() - self._renderer.names_read:
            yield f"the chat template does not read {name!r}"
        if (record.tools and not self._support.schemas) or (
            uses_tools(turns, ()) and not self._support.calls
        ):
            yield "the chat template has no place for tools, so they are written into the messages"


def warn_of_untrained_tokens(
    renderer: Renderer, declared_stop_ids: Sequence[int], *, template_is_foreign: bool
) -> None:
    """For LoRA, which trains neither embeddings nor head.

    Base models often ship a chat template whose tokens they never saw. Their config gives them
    away: it does not stop at the token that ends a turn.
    """
    tokenizer = renderer.tokenizer
    added = tokenizer.added_tokens_decoder
    written = tokenizer.encode(
        renderer.template.attempt([QUESTION, ANSWER]), add_special_tokens=False
    )
    familiar = {renderer.start_id, tokenizer.unk_token_id, *declared_stop_ids}
    controls = [token for token in written if token in added and added[token].content.strip()]
    new = [token for token in dict.fromkeys(controls) if token not in familiar]
    ends_turns = renderer.stop_ids.intersection(controls)
    is_chat_model = ends_turns and ends_turns <= set(declared_stop_ids)
    if new and not is_chat_model and (template_is_foreign or ends_turns):
        logger.warning(
            "The chat template needs %s, which this model may never have been trained on. LoRA "
            "leaves their embeddings as they are, so it may not learn to end its turn. Train all "
            "weights, start from a chat model, or use --chat-template tulu, which needs no "
            "such token.",
            ", ".join(added[token].content for token in new),
        )

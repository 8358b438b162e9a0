"""The text between two sampled turns: the end of one, the replies, and the next one's prompt."""

import re

from snugfit.chat.examples import Message
from snugfit.chat.template import MARK, QUESTION, ChatTemplate
from snugfit.errors import InputError


def text_between(template: ChatTemplate, stop: re.Pattern[str], replies: list[Message]) -> str:
    """From the token that closes a turn. `replies` are its calls' results, or the user's words.

    The real turn is never rendered, since its tokens stay as they were sampled. A short one stands
    in for it, and ends with a mark:

        <tool_call>{"name": "f", "arguments": {"x": "MARK"}}</tool_call><|im_end|>⏎<|im_start|>…
                                                                        └ from here on
    """
    turn: Message = {"role": "assistant", "content": MARK}
    if replies[0]["role"] == "tool":
        # Some templates find a result's call by its id, and Mistral's wants nine characters.
        replies = [reply | {"tool_call_id": f"call{n:05}"} for n, reply in enumerate(replies)]
        turn |= {"content": "", "tool_calls": [*map(_call_for, replies)]}
    turns = [QUESTION, *template.tool_support.singly(turn)]
    ending = template.attempt(turns).rpartition(MARK)[2]
    _, found, text = template.render([*turns, *replies], add_generation_prompt=True).rpartition(
        MARK
    )
    if not found:
        raise InputError("the chat template leaves out the turn that a reply follows.")
    closing = stop.search(text)
    if closing and closing.start() <= len(ending):
        return text[closing.start() :]
    # Some templates close a turn with a stop token only while it is the last.
    return text.removeprefix(stop.split(ending)[0])


def _call_for(result: Message) -> Message:
    function = {"name": result["name"], "arguments": {"x": MARK}}
    return {"id": result["tool_call_id"], "type": "function", "function": function}

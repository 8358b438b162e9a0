"""Telling what a model concludes from the reasoning that leads up to it."""

import re
from collections.abc import Sequence

from snugfit.chat.examples import Tokenizer

_MARKERS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": "<|channel|>final",
}
_OPENING, _CLOSING = ("|".join(map(re.escape, side)) for side in (_MARKERS, _MARKERS.values()))
_PROMPT_TOKENS = 16


def without_reasoning(text: str) -> str:
    """What follows the last finished reasoning, up to any that was never finished."""
    return re.split(_OPENING, re.split(_CLOSING, text)[-1])[0]


def conclusion(tokenizer: Tokenizer, prompt: Sequence[int], completion: Sequence[int]) -> str:
    """From ids, since a marker may be a special token, and the prompt may open the reasoning."""
    parts = [list(prompt[-_PROMPT_TOKENS:]), list(completion)]
    before, text = (tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in parts)
    opened = re.search(rf"(?:{_OPENING})\s*$", before)
    text = without_reasoning(opened[0] + text if opened else text)
    for token in set(completion):
        if not tokenizer.decode([token], skip_special_tokens=True):
            text = text.replace(tokenizer.decode([token]) or " ", " ")
    return text

"""From sampled ids back to text."""

from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING

from snugfit.data.prefix import shared_length

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 8


class Decoder:
    """Decodes a completion after the end of its prompt; alone, it could lose a leading space."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_ids = stop_ids
        flagged = (i for i, token in tokenizer.added_tokens_decoder.items() if token.special)
        self._special_ids = frozenset((*tokenizer.all_special_ids, *flagged))

    def text(self, prompt_ids: Sequence[int], completion_ids: Sequence[int]) -> str:
        """What the completion adds to the prompt, less special tokens and a final stop token."""
        ids = list(completion_ids)
        if ids and ids[-1] in self._stop_ids:
            ids.pop()
        visible = [token for token in ids if token not in self._special_ids]
        return self._added_text(self._context(prompt_ids), visible)

    def offsets(self, prompt_ids: Sequence[int], completion_ids: Sequence[int]) -> list[int]:
        """For each completion token, how many characters of `text` are complete before it."""
        text = self.text(prompt_ids, completion_ids)
        context = self._context(prompt_ids)
        pending: list[int] = []
        settled = complete = 0
        offsets = []
        for token in completion_ids:
            offsets.append(complete)
            if token in self._special_ids:
                continue
            pending.append(token)
            piece = self._added_text(context, pending)
            # A broken character at the end may be the first bytes of one that is still to come.
            whole = piece.rstrip(_BROKEN_CHARACTER)
            agreed = shared_length(whole, text[settled : settled + len(whole)])
            complete = max(complete, settled + agreed)
            if piece and agreed == len(piece):
                context, pending, settled = pending, [], complete
        return offsets

    def _context(self, prompt_ids: Sequence[int]) -> list[int]:
        """The prompt's last few visible tokens, from the first byte of a character."""
        visible = (token for token in reversed(prompt_ids) if token not in self._special_ids)
        tail = list(islice(visible, _CONTEXT_TOKENS))[::-1]
        # Byte-fallback decoders give up on a whole run of bytes if it starts inside a character.
        for first in range(len(tail)):
            if not self._decode(tail[first:]).startswith(_BROKEN_CHARACTER):
                return tail[first:]
        return tail

    def _added_text(self, context: list[int], ids: list[int]) -> str:
        return self._decode(context + ids)[len(self._decode(context)) :]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

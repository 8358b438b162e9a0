"""Strings that end a turn."""

from collections.abc import Sequence
from functools import partial

from snugfit.chat.examples import Tokenizer
from snugfit.rollout.scheduler import Request


class StopStrings:
    """Finds them in what a turn has sampled, however that is split into tokens."""

    def __init__(self, texts: Sequence[str], tokenizer: Tokenizer) -> None:
        self._texts = texts
        self._decode = partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)
        self._reach = max(len(text.encode()) for text in texts)  # a token has a byte at least

    def find(self, request: Request, drawn: list[int]) -> int | None:
        """How many of the newly `drawn` tokens it takes to complete one."""
        start = max(request.turn_start, len(request.tokens) - self._reach)
        # Decoded with no token before it, a text may lose its leading space.
        context = [request.tokens[start - 1] if start else request.last_prompt_token]
        skipped = len(self._decode(context).rstrip("\N{REPLACEMENT CHARACTER}"))
        earlier = [*context, *request.tokens[start:]]

        def has_stop(count: int) -> bool:
            text = self._decode(earlier + drawn[:count])[skipped:]
            return any(stop in text for stop in self._texts)

        return next(filter(has_stop, range(1, len(drawn) + 1))) if has_stop(len(drawn)) else None

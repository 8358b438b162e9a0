"""From text to token ids and back, with control over what happens at the start and at a join."""

import copy
import re
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence, Set
from functools import cached_property, lru_cache, partial
from itertools import accumulate, islice, takewhile
from typing import NamedTuple

import tokenizers

from snugfit.chat.controls import ESCAPE
from snugfit.chat.conversation import shared_length
from snugfit.chat.examples import Tokenizer
from snugfit.errors import InputError

Span = tuple[int, int]
"""The characters `text[start:end]`."""

# Nothing merges with a digit, a bar and a line break alike, so one of them leaves any text whole.
_NEUTRAL_CONTEXTS = ("0", "|", "\n")
# A tokenizer takes some 300 bytes for each character that it is given at once.
_WINDOW = 1 << 16
_REACH = 256
"""No token depends on text that is further away than this many characters."""
_WORD_END = re.compile(r"(?<=\S)\s")

_BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 8


class Tokens(NamedTuple):
    """The part of `tokenizers.Encoding` that is used here."""

    ids: list[int]
    offsets: list[Span]

    def token_to_chars(self, index: int) -> Span:
        return self.offsets[index]


class Encoder:
    """Tokenises without the tokenizer's post-processor, which doubles starts and appends ends.

    `controls` are the tokens that escaped text must not become.
    """

    def __init__(self, tokenizer: Tokenizer, controls: Set[str]) -> None:
        if not tokenizer.is_fast:
            raise InputError(
                f"{type(tokenizer).__name__} does not report where its tokens lie in the text. "
                "Give --tokenizer one that has a tokenizer.json."
            )
        # This call also turns off any truncation or padding that the backend was saved with.
        probe = tokenizer("a", return_special_tokens_mask=True)
        ids, is_added = probe["input_ids"], probe["special_tokens_mask"]
        self._before = ids[: len(list(takewhile(bool, is_added)))]
        self._after = ids[len(ids) - len(list(takewhile(bool, is_added[::-1]))) :]
        self.start_id: int | None = self._before[0] if self._before else None
        self.ceiling = sys.maxsize
        self._backend = tokenizer.backend_tokenizer
        self._controls = frozenset(map(self._backend.token_to_id, controls))
        self._unknown_id = tokenizer.unk_token_id
        # A prompt is encoded again for each of its completions, to find where they begin.
        self._plain = lru_cache(2)(partial(self._backend.encode, add_special_tokens=False))

    def within(self, ceiling: int) -> "Encoder":
        """An encoder that breaks off soon after a text has passed `ceiling` tokens."""
        encoder = copy.copy(self)
        encoder.ceiling = ceiling
        return encoder

    def tokens(self, text: str) -> list[int]:
        """The tokens of `text` and no others."""
        if len(text) <= _WINDOW:
            return self._encode(text).ids
        return [token for ids, _ in self.pieces(None, text) for token in ids]

    def opening(self, text: str) -> list[int]:
        """The tokens of a text that opens a sequence: one start token, if the model uses one."""
        return self.started(self.tokens(text))

    def started(self, ids: list[int]) -> list[int]:
        return ids if self.start_id is None else [self.start_id, *ids[self._leading_starts(ids) :]]

    def continuation(self, context: str, text: str) -> list[int]:
        """The tokens of `text` where it follows `context`."""
        if len(text) <= _WINDOW:
            return self._joined(context[-_REACH:], text)[0]
        return [token for ids, _ in self.pieces(context, text) for token in ids]

    def aligned(self, context: str, text: str) -> tuple[list[int], list[int]]:
        """As `continuation`, with the offset in the unescaped text at which each token ends."""
        ids, spans = self._following(context[-_REACH:], text)
        marks = [at + len(ESCAPE) * (n + 1) for n, at in enumerate(_escapes(text))]
        ends = (end - len(ESCAPE) * bisect_right(marks, end) for _, end in spans)
        return ids, list(accumulate(ends, max))

    def stock(self, text: str) -> list[int]:
        """What calling the tokenizer gives, end token included, with at most one start token."""
        ids = [*self._before, *self.tokens(text), *self._after]
        return ids[max(self._leading_starts(ids) - 1, 0) :]

    def pieces(
        self, context: str | None, text: str, *, resumable: bool = False
    ) -> Iterator[tuple[list[int], int]]:
        """The text's tokens, some at a time, each time with the characters that are then done.

        If `resumable`, the last piece is short, so that a longer text can keep the others.
        """
        done = count = 0
        while count <= self.ceiling:
            window = text[done : done + _WINDOW]
            if context is None:
                encoded = self._encode(window)
                ids, spans = encoded.ids, encoded.offsets
            else:
                ids, spans = self._following(context[-_REACH:], window)
            is_last = done + _WINDOW >= len(text)
            # Within a word, such as a long number, a token may depend on where the word began.
            kept = _settled(window, spans, between_words=True) if resumable or not is_last else 0
            if not (kept or is_last):
                kept = _settled(window, spans, between_words=False)
            if kept:
                context = window[: spans[kept - 1][1]]
                done, count = done + len(context), count + kept
                yield ids[:kept], done
            if is_last:
                yield ids[kept:], len(text)
                return
            if not kept:  # one endless word, to a tokenizer of words
                context, done, count = window, done + len(window), count + len(ids)
                yield ids, done

    def _following(self, context: str, text: str) -> Tokens:
        """The tokens of `text` after `context`, with spans counted within `text`."""
        ids, encoded, shift = self._joined(context, text)
        spans = encoded.offsets[len(encoded.ids) - len(ids) :]
        return Tokens(ids, [(max(start - shift, 0), max(end - shift, 0)) for start, end in spans])

    def _joined(self, context: str, text: str) -> tuple[list[int], Tokens, int]:
        """The ids of `text` after `context`, the encoding that they end, and where `text` starts.

        They are those of the joined text, unless a token lies across the join. Then `text` is
        tokenised after a neutral context; alone, it might gain a leading space marker.

            "the sun" + " sets"    ▁the ▁sun | ▁sets
            "the sun" + "flower"   ▁the ▁sun | flower     not ▁sunflower, and not ▁flower
        """
        for before in (context, *_NEUTRAL_CONTEXTS):
            head, encoded = self._encode(before).ids, self._encode(before + text)
            ids, cut, shift = encoded.ids, len(head), len(before)
            # An unknown-word token can swallow the join without changing its id.
            if ids[:cut] == head and (cut == 0 or encoded.token_to_chars(cut - 1)[1] <= shift):
                return ids[cut or self._leading_starts(ids) :], encoded, shift
        encoded = self._encode(text)
        return encoded.ids, encoded, 0

    def _encode(self, text: str) -> Tokens:
        """Calls the backend, since the wrapper costs more than a short text does."""
        plain = text.replace(ESCAPE, "")
        encoded = self._plain(plain)
        if len(plain) == len(text):
            return encoded  # which builds its offsets only if they are asked for
        escapes, size = _escapes(text), len(ESCAPE)
        ids, spans = self._spelt_out(plain, Tokens(encoded.ids, encoded.offsets), escapes)
        moved = [
            (start + size * bisect_right(escapes, start), end + size * bisect_right(escapes, end))
            for start, end in spans
        ]
        return Tokens(ids, moved)

    def _spelt_out(self, text: str, tokens: Tokens, escapes: list[int]) -> Tokens:
        """Between two true control tokens, text that has an escape is tokenised again as text."""
        result = Tokens([], [])
        first = done = 0
        closed = [*zip(*tokens, strict=True), (None, (len(text), len(text)))]
        for place, (token, (start, end)) in enumerate(closed):
            is_escaped = bisect_right(escapes, start) < bisect_right(escapes, end)
            if token is not None and (token not in self._controls or is_escaped):
                continue
            if bisect_right(escapes, done) < bisect_right(escapes, start):
                run = self._as_text(text, done, start)
            else:
                run = Tokens(tokens.ids[first:place], tokens.offsets[first:place])
            result.ids.extend([*run.ids, *tokens.ids[place : place + 1]])
            result.offsets.extend([*run.offsets, *tokens.offsets[place : place + 1]])
            first, done = place + 1, end
        return result

    def _as_text(self, text: str, start: int, stop: int) -> Tokens:
        # The mark stands in for the control token before: only a text's start gains a space.
        before = ESCAPE if start else ""
        encoded = self._textual.encode(before + text[start:stop])
        shift, result = start - len(before), Tokens([], [])
        for token, (a, b) in list(zip(encoded.ids, encoded.offsets, strict=True))[bool(start) :]:
            parts = Tokens([token], [(a + shift, b + shift)])
            if token in self._controls and token != self._unknown_id and b - a > 1:
                # The vocabulary itself holds the token, as in Unigram models.
                halves = (a + shift, a + shift + 1), (a + shift + 1, b + shift)
                ids = [one for i, j in halves for one in self._textual.encode(text[i:j]).ids]
                parts = Tokens(ids, parts.offsets * len(ids))
            result.ids.extend(parts.ids)
            result.offsets.extend(parts.offsets)
        return result

    @cached_property
    def _textual(self) -> tokenizers.Tokenizer:
        """The same tokenizer without its added tokens."""
        textual = tokenizers.Tokenizer(self._backend.model)
        for step in ("normalizer", "pre_tokenizer"):
            if (own := getattr(self._backend, step)) is not None:
                setattr(textual, step, own)
        textual.add_special_tokens([ESCAPE])
        return textual

    def _leading_starts(self, ids: list[int]) -> int:
        return next((i for i, token in enumerate(ids) if token != self.start_id), len(ids))


class GrowingText:
    """A sequence's text whose end is rewritten again and again. Only that end is tokenised anew."""

    def __init__(self, encoder: Encoder) -> None:
        self.text = ""
        self._encoder = encoder
        self._ids: list[int] = []
        self._stops = [(0, 0)]  # characters and tokens, wherever tokenising may go on from

    def copy(self) -> "GrowingText":
        other = copy.copy(self)
        other._ids, other._stops = self._ids[:], self._stops[:]
        return other

    def rewrite(self, kept: int, added: str) -> list[int]:
        """Keeps the first `kept` characters, adds to them, and gives the ids of the whole."""
        self.text = self.text[:kept] + added
        del self._stops[max(1, bisect_left(self._stops, (kept - _REACH // 2, 0))) :]
        done, count = self._stops[-1]
        del self._ids[count:]
        context = self.text[max(done - _REACH, 0) : done] or None
        for ids, end in self._encoder.pieces(context, self.text[done:], resumable=True):
            self._ids += ids
            self._stops.append((done + end, len(self._ids)))
        self._stops.pop()  # the text's end may lie within a token of a longer text
        return self._encoder.started(self._ids[:])


def _escapes(text: str) -> list[int]:
    """Where the marks stood, counted in the text without them."""
    return list(accumulate(map(len, text.split(ESCAPE)[:-1])))


def _settled(text: str, spans: list[Span], *, between_words: bool) -> int:
    """How many tokens lie well before the text's end, and stop at a known character."""
    last = bisect_right(spans, len(text) - _REACH, key=lambda span: span[1])
    for count in range(min(last, len(spans) - 1), 0, -1):
        end, start = spans[count - 1][1], spans[count][0]
        # Bytes of one character share its span, and some tokenizers trim spaces from spans.
        is_known = end and (end == start or (end < start and not text[end - 1].isspace()))
        if is_known and (not between_words or _WORD_END.match(text, end)):
            return count
    return 0


class Detokenizer:
    """Decodes a completion after the end of its prompt; alone, it could lose a leading space."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: frozenset[int]) -> None:
        self._decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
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

"""From text to token ids, with control over what happens at the start and at a join."""

from typing import TYPE_CHECKING, NamedTuple

from snugfit.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Span = tuple[int, int]
"""The characters `text[start:end]`."""

# Nothing merges with a digit, a bar and a line break alike, so one of them leaves any text whole.
_NEUTRAL_CONTEXTS = ("0", "|", "\n")


class Tokens(NamedTuple):
    ids: list[int]
    spans: list[Span]


class Encoder:
    """Tokenises without the tokenizer's post-processor, which doubles starts and appends ends."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        if not tokenizer.is_fast:
            raise InputError(
                f"{type(tokenizer).__name__} does not report where its tokens lie in the text. "
                "Give --tokenizer one that has a tokenizer.json."
            )
        self._tokenizer = tokenizer
        # This call also turns off any truncation or padding that the backend was saved with.
        probe = tokenizer("a", return_special_tokens_mask=True)
        self._backend = tokenizer.backend_tokenizer
        starts_with_added_token = probe["special_tokens_mask"][:1] == [1]
        self.start_id: int | None = probe["input_ids"][0] if starts_with_added_token else None

    def tokens(self, text: str) -> Tokens:
        """The tokens of `text` and no others. The wrapper costs more than a short text does."""
        encoded = self._backend.encode(text, add_special_tokens=False)
        return Tokens(encoded.ids, encoded.offsets)

    def opening(self, text: str) -> Tokens:
        """The tokens of a text that opens a sequence: one start token, if the model uses one."""
        ids, spans = self.tokens(text)
        if self.start_id is None:
            return Tokens(ids, spans)
        written = self._leading_starts(ids)
        return Tokens([self.start_id, *ids[written:]], [(0, 0), *spans[written:]])

    def continuation(self, context: str, text: str) -> Tokens:
        """The tokens of `text` where it follows `context`, with spans counted within `text`.

        They are those of the joined text, unless a token lies across the join. Then `text` is
        tokenised after a neutral context; alone, it might gain a leading space marker.

            "the sun" + " sets"    ▁the ▁sun | ▁sets
            "the sun" + "flower"   ▁the ▁sun | flower     not ▁sunflower, and not ▁flower
        """
        for before in (context, *_NEUTRAL_CONTEXTS):
            head = self.tokens(before).ids
            ids, spans = self.tokens(before + text)
            cut, shift = len(head), len(before)
            # An unknown-word token can swallow the join without changing its id.
            if ids[:cut] == head and (cut == 0 or spans[cut - 1][1] <= shift):
                if cut == 0:
                    cut = self._leading_starts(ids)
                moved = [(max(start - shift, 0), max(end - shift, 0)) for start, end in spans[cut:]]
                return Tokens(ids[cut:], moved)
        return self.tokens(text)

    def stock(self, text: str) -> list[int]:
        """What calling the tokenizer gives, end token included, with at most one start token."""
        ids = self._tokenizer(text, verbose=False)["input_ids"]
        return ids[max(self._leading_starts(ids) - 1, 0) :]

    def _leading_starts(self, ids: list[int]) -> int:
        return next((i for i, token in enumerate(ids) if token != self.start_id), len(ids))

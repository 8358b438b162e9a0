"""Prompts and completions as token ids: to sample from, to train on and to score."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from snugfit.data.chat import ChatTemplate, Transcript, as_messages, joined
from snugfit.data.decoding import Decoder
from snugfit.data.encoding import Encoder, Span
from snugfit.data.examples import Message, Response, Text, Tools
from snugfit.data.prefix import shared_length
from snugfit.data.templates import find_template
from snugfit.data.variables import check_variable_names, dated, template_sources, unread_variables
from snugfit.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BLANK_LINE = "\n\n"


class Renderer:
    """One model's view of text. `stop_ids` are those that its config files declare.

    A `chat_template` is set on the tokenizer, so that the exported model keeps it.
    `template_kwargs` are the template's variables, and `now` is the time that it is told.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        stop_ids: Sequence[int] = (),
        chat_template: str | None = None,
        *,
        template_kwargs: Mapping[str, Any] | None = None,
        now: datetime | None = None,
    ) -> None:
        if chat_template is not None:
            tokenizer.chat_template = find_template(chat_template, tokenizer)
        self._variables, self._now = dict(template_kwargs or {}), now or datetime.now()
        check_variable_names(self._variables, tokenizer, "--chat-template-kwargs")
        for name in unread_variables(self._variables, tokenizer):
            raise InputError(f"--chat-template-kwargs: the chat template has no variable {name!r}.")
        eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.tokenizer = tokenizer
        self.has_template = bool(tokenizer.chat_template)
        self._encoder = Encoder(tokenizer)
        self.template = ChatTemplate(tokenizer, [*eos, *stop_ids], self._variables, self._now)
        self.stop_ids: frozenset[int] = self.template.stop_ids
        self.start_id = self._encoder.start_id
        self._decoder = Decoder(tokenizer, self.stop_ids)
        self._plain_stop_id = next(iter([*eos, *stop_ids, *self.stop_ids]), None)
        self._stop_texts = tuple(filter(None, tokenizer.convert_ids_to_tokens([*self.stop_ids])))

    @cached_property
    def identity(self) -> str:
        """Changes with anything that could change a row's tokens."""
        tokenizer = self.tokenizer
        sources = [dated(one, self._now, self._variables) for one in template_sources(tokenizer)]
        template = sources, sorted(self._variables.items())
        settings = template, tokenizer.special_tokens_map, self._plain_stop_id
        described = repr((settings, sorted(self.stop_ids), tokenizer.split_special_tokens))
        backend = tokenizer.backend_tokenizer.to_str()
        return hashlib.sha256((described + backend).encode()).hexdigest()

    @cached_property
    def prompt_ending(self) -> list[int]:
        """The tokens after the user's last words that call on the assistant."""
        return self._encoder.continuation("0", self.template.frame()[1]).ids

    def with_tools(self, tools: Tools) -> "Renderer":
        """A renderer whose conversations offer these tools."""
        if not tools:
            return self
        renderer = copy.copy(self)
        renderer.template = self.template.with_tools(tools)
        return renderer

    def prompt(self, prompt: Text) -> list[int]:
        """The ids to sample from."""
        return self._prompt_ids(self._prompt_text(prompt))

    def training(
        self, prompt: Text, completions: Sequence[Text]
    ) -> tuple[list[int], tuple[Response, ...]]:
        """The ids of a prompt, and a response to it for each completion.

        The prompt keeps the tokens that it has when sampled from, whatever follows it. A
        conversation with no assistant turn gives a response with no ids.
        """
        plain = [completion for completion in completions if isinstance(completion, str)]
        if isinstance(prompt, str) and len(plain) == len(completions):
            responses = (self._encoder.continuation(prompt, self._trimmed(text)) for text in plain)
            return self.prompt(prompt), tuple(Response(self._stopped(ids)) for ids, _ in responses)
        return self._conversations(
            as_messages(prompt, "user"), [as_messages(text, "assistant") for text in completions]
        )

    def document(self, text: str) -> tuple[list[int], tuple[Response, ...]]:
        """As `training`, for a text with no prompt: its first token is the context of the rest."""
        ids = self._stopped(self._encoder.opening(self._trimmed(text)).ids)
        return ids[:1], (Response(ids[1:]),)

    def scoring(self, prompt: Text, completion: Text) -> list[int]:
        """The ids that a reward model sees when stock transformers scores the text."""
        if isinstance(prompt, str) and isinstance(completion, str):
            return self._encoder.stock(prompt + completion) or self.prompt("")
        messages = joined(prompt, completion)
        if self.has_template:
            return self._encoder.tokens(self.template.render(messages)).ids
        return self._encoder.stock(_without_template(messages))

    def aligned(self, prompt: Text, completion: str) -> tuple[list[int], list[int], list[int]]:
        """For a critic: prompt ids, completion ids, and the offset at which each of those ends."""
        if isinstance(prompt, str) or self.has_template:
            context = self._prompt_text(prompt)
        else:
            context = _without_template(joined(prompt, ""))
        ids, spans = self._encoder.continuation(context, completion)
        return self._prompt_ids(context), ids, list(accumulate((end for _, end in spans), max))

    def completion_text(self, prompt_ids: Sequence[int], completion_ids: Sequence[int]) -> str:
        """What the completion adds to the prompt, less special tokens and a final stop token."""
        return self._decoder.text(prompt_ids, completion_ids)

    def completion_offsets(
        self, prompt_ids: Sequence[int], completion_ids: Sequence[int]
    ) -> list[int]:
        """For each token, how many characters of `completion_text` are complete before it."""
        return self._decoder.offsets(prompt_ids, completion_ids)

    def _prompt_text(self, prompt: Text) -> str:
        return prompt if isinstance(prompt, str) else self.template.prompt(prompt)

    def _prompt_ids(self, text: str) -> list[int]:
        # With no start token and no text, the end of an earlier document is the context.
        return self._encoder.opening(text).ids or self._stopped([])

    def _conversations(
        self, prompt: list[Message], completions: list[list[Message]]
    ) -> tuple[list[int], tuple[Response, ...]]:
        context = self.template.prompt(prompt)
        prompt_ids = self._prompt_ids(context)
        transcripts = [self.template.transcript(prompt, messages) for messages in completions]
        rows = [self._masked(context, prompt_ids, transcript) for transcript in transcripts]
        # A template may show less of the generation prompt once the turn is there.
        cut = shared_length(prompt_ids, *(ids for ids, _ in rows if ids))
        cut = min([cut, *(trained.index(True) for ids, trained in rows if ids)])
        responses = tuple(
            Response(ids[cut:], None if all(trained[cut:]) else trained[cut:])
            for ids, trained in rows
        )
        return prompt_ids[:cut] or self.prompt(""), responses

    def _masked(
        self, context: str, prompt_ids: list[int], transcript: Transcript
    ) -> tuple[list[int], list[bool]]:
        """The ids of a whole conversation, and which of them are trained."""
        if not transcript.trained:
            return [], []
        if transcript.text.startswith(context):
            shift = len(context)
            ids, spans = self._encoder.continuation(context, transcript.text[shift:])
            ids = prompt_ids + ids
            spans = [(0, 0)] * len(prompt_ids) + [(a + shift, b + shift) for a, b in spans]
        else:
            ids, spans = self._encoder.opening(transcript.text)
        trained = [_overlaps(span, transcript.trained) for span in spans]
        if trained[-1] and ids[-1] in self.stop_ids:
            return ids, trained
        # The template has no terminator, and a model that is taught none never stops.
        return ids + self._stopped([]), [*trained, True]

    def _trimmed(self, text: str) -> str:
        """Already-rendered text often has a line break after its stop token."""
        stripped = text.rstrip()
        return stripped if stripped.endswith(self._stop_texts) else text

    def _stopped(self, ids: list[int]) -> list[int]:
        if ids and ids[-1] in self.stop_ids:
            return ids
        if self._plain_stop_id is None:
            raise InputError("neither the tokenizer nor the model declares a stop token.")
        return [*ids, self._plain_stop_id]


def _without_template(messages: list[Message]) -> str:
    return _BLANK_LINE.join(message["content"] for message in messages)


def _overlaps(token: Span, turns: list[Span]) -> bool:
    # Tokenizers that trim offsets give a space an empty span, placed at the space's end.
    first_character = min(token[0], token[1] - 1)
    return any(start < token[1] and first_character < end for start, end in turns)

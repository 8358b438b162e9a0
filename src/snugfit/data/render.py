"""Prompts and completions as token ids: to sample from, to train on and to score."""

import copy
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

from snugfit.chat import template
from snugfit.chat.calls import TurnParser, calling_stop_ids
from snugfit.chat.conversation import as_messages, is_assistant, joined, shared_length
from snugfit.chat.encoding import Detokenizer, Encoder, GrowingText
from snugfit.chat.examples import Example, Message, Response, Text, Tools
from snugfit.chat.images import image_files, marked, without_images
from snugfit.chat.replies import text_between
from snugfit.chat.tools import EXCHANGE
from snugfit.chat.turns import Turn, TurnWriter, holds, transcript
from snugfit.errors import InputError
from snugfit.images.processor import Image, ImageProcessor
from snugfit.layouts.keys import template_variables
from snugfit.layouts.messages import tools

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_TREE_TOKENS = 1 << 24


class TreeBuilder:
    """A turn whose prompt goes on from the last sequence extends it. Any other one forks."""

    def __init__(self) -> None:
        self.sequence: list[int] = []
        self._ids: list[int] = []
        self._trained: list[bool] = []
        self._forks: list[tuple[int, int]] = []
        self._finished = 0

    def add(self, prompt: list[int], turn: list[int]) -> None:
        kept = shared_length(self.sequence, prompt)
        if kept < len(self.sequence):
            self._forks.append((len(self._ids), kept))
            self._finished += len(self.sequence)
        if self._finished > MAX_TREE_TOKENS:
            raise InputError(
                "the chat template rewrites earlier turns, so each needs a sequence of its own, "
                f"and these hold more than {MAX_TREE_TOKENS:,} tokens. Split the conversation."
            )
        self._ids += prompt[kept:] + turn
        self._trained += [False] * (len(prompt) - kept) + [True] * len(turn)
        self.sequence = prompt + turn

    def shared_with(self, prompt: Sequence[int]) -> int:
        """How many of the prompt's tokens open every sequence, with none of them trained."""
        if not self._ids:
            return len(prompt)
        kept = (kept for _, kept in self._forks)
        return min(shared_length(prompt, self._ids), self._trained.index(True), *kept)

    def response(self, prompt: Sequence[int]) -> Response:
        """All that follows `prompt`, which is one token or opens every sequence."""
        cut = shared_length(prompt, self._ids)
        forks = [(start - cut, kept - len(prompt)) for start, kept in self._forks]
        if self._ids and not cut:
            forks.insert(0, (0, -1))
        trained = self._trained[cut:]
        return Response(self._ids[cut:], None if all(trained) else trained, tuple(forks))


class Renderer:
    """One model's view of text. `stop_ids` are those that its config files declare.

    A `chat_template` is set on the tokenizer, so that the exported model keeps it.
    `template_kwargs` are the template's variables, and `now` is the time that it is told.
    Without `images` or a template, it reads only the text of a conversation.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        stop_ids: Sequence[int] = (),
        chat_template: str | None = None,
        *,
        template_kwargs: Mapping[str, Any] | None = None,
        now: datetime | None = None,
        calls_tools: bool = False,
        images: ImageProcessor | None = None,
    ) -> None:
        self._variables, self._now = dict(template_kwargs or {}), now or datetime.now()
        template.check_variable_names(self._variables, tokenizer, "--chat-template-kwargs")
        if chat_template is not None:
            found = template.find_template(chat_template, tokenizer, self._variables)
            tokenizer.chat_template = found
            if images:
                images.chat_template = None
        self.names_read = template.names_read(tokenizer)
        for name in sorted(self._variables.keys() - self.names_read):
            raise InputError(f"--chat-template-kwargs: the chat template has no variable {name!r}.")
        eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        stop_ids = [*stop_ids, *(calling_stop_ids(tokenizer) if calls_tools else ())]
        self.tokenizer, self._calls_tools = tokenizer, calls_tools
        self.has_template = bool(tokenizer.chat_template)
        self.images = images if self.has_template else None
        self.template = template.ChatTemplate(tokenizer, self._variables, self._now, self.images)
        self._writer = TurnWriter(self.template, tokenizer, [*eos, *stop_ids])
        self.controls = self._writer.controls
        self._encoder = Encoder(tokenizer, self.controls.tokens)
        self.stop_ids: frozenset[int] = self._writer.stop_ids
        self.start_id = self._encoder.start_id
        detokenizer = Detokenizer(tokenizer, self.stop_ids)
        self.completion_text, self.completion_offsets = detokenizer.text, detokenizer.offsets
        self._plain_stop_id = next(iter([*eos, *stop_ids, *self.stop_ids]), None)
        self._stop_texts = tuple(filter(None, tokenizer.convert_ids_to_tokens([*self.stop_ids])))

    @cached_property
    def identity(self) -> str:
        """Changes with anything that could change a row's tokens."""
        tokenizer, variables = self.tokenizer, sorted(self._variables.items())
        sources = template.template_sources(tokenizer)
        texts = [template.dated(one, self._now, self._variables) for one in sources]
        settings = texts, variables, tokenizer.special_tokens_map, self._plain_stop_id
        described = repr((settings, sorted(self.stop_ids), tokenizer.split_special_tokens))
        if self.images:
            described += f"{self.images.identity} {self.images.chat_template}"
        backend = tokenizer.backend_tokenizer.to_str()
        return hashlib.sha256((described + backend).encode()).hexdigest()

    @cached_property
    def prompt_ending(self) -> list[int]:
        """The tokens after the user's last words that call on the assistant."""
        return self._encoder.continuation("0", self.template.prompt_ending())

    def for_row(self, tools: Tools, variables: Mapping[str, Any]) -> "Renderer":
        """A renderer whose conversations offer these tools, and set these template variables."""
        if not tools and not variables:
            return self
        template.check_variable_names(variables, self.tokenizer, "'chat_template_kwargs'")
        renderer = copy.copy(self)
        renderer.template = self.template.for_row(*self.controls.escaped((tools, dict(variables))))
        renderer._writer = self._writer.using(renderer.template)
        return renderer

    def for_example(self, example: Example) -> "Renderer":
        """For a sampled row. Beside a plain prompt, its tools and variables are only data."""
        if isinstance(example.columns["prompt"], str):
            return self
        return self.for_row(tools(dict(example.columns)), template_variables(example.columns))

    def within(self, ceiling: int) -> "Renderer":
        """A renderer that breaks off a sequence soon after it has passed `ceiling` tokens."""
        renderer = copy.copy(self)
        renderer._encoder = self._encoder.within(ceiling)
        return renderer

    def prompt(self, prompt: Text) -> list[int]:
        """The ids to sample from."""
        return self._or_stop(self._encoder.opening(self._prompt_text(prompt)))

    def images_in(self, example: Example) -> tuple[Image, ...]:
        """Those of a sampled row's prompt, as this model takes them."""
        if (images := self.images) is None:
            return ()
        files = image_files(example.columns["prompt"])
        return tuple(images.image(images.measure(file)) for file in files)

    def between(self, last_id: int, replies: list[Message]) -> list[int]:
        """The ids to give after a turn that ended with `last_id`, and closing it if need be."""
        text = text_between(self.template, self._writer.stop, self._escaped(replies))
        last = self.tokenizer.decode([last_id])
        if last_id in self.stop_ids:
            text = text.lstrip().removeprefix(last) if text.lstrip().startswith(last) else text
        return self._encoder.continuation(last, text)

    def turn_parser(self) -> TurnParser:
        """For the format in which the template writes tool calls."""
        parser = None
        with suppress(InputError):
            prompt, (turn,) = self.training(EXCHANGE[:1], [EXCHANGE[1:]])
            parser = TurnParser.fitting(self.tokenizer, self.stop_ids, prompt, turn.ids)
        if parser is None and self._calls_tools:
            raise InputError(
                "Reading tool calls in this chat template's format is not implemented. Describe "
                "it in the tokenizer's response_template, or give another --chat-template."
            )
        return parser or TurnParser(self.tokenizer, self.stop_ids)

    def training(
        self, prompt: Text, completions: Sequence[Text]
    ) -> tuple[list[int], tuple[Response, ...]]:
        """The ids of a prompt, and a response to it for each completion.

        Each trained turn follows the ids that sampling would be given for it. A conversation with
        no such turn gives a response with no ids.
        """
        plain = [completion for completion in completions if isinstance(completion, str)]
        if isinstance(prompt, str) and len(plain) == len(completions):
            ids, after = self.prompt(prompt), self._encoder.continuation
            responses = [Response(self._stopped(after(prompt, self._trimmed(t)))) for t in plain]
            return ids, tuple(responses)
        asked, replies = self._from_first_prompt(
            as_messages(prompt, "user"), [as_messages(text, "assistant") for text in completions]
        )
        context = GrowingText(self._encoder)
        if any(is_assistant(reply[0]) for reply in replies if reply) or not is_assistant(asked[-1]):
            text = self._prompt_text(asked)
        else:  # The prompt's last turn is over, as a tool call is when its result follows.
            text = self.template.render(self._escaped(asked))
        ids = self._or_stop(context.rewrite(0, text))
        trees = [self._tree(context, ids, asked, reply) for reply in replies]
        shared = ids[: max(1, min(tree.shared_with(ids) for tree in trees))]
        return shared, tuple(tree.response(shared) for tree in trees)

    def document(self, text: str) -> tuple[list[int], tuple[Response, ...]]:
        """As `training`, for a text with no prompt: its first token is the context of the rest."""
        ids = self._stopped(self._encoder.opening(self._trimmed(text)))
        return ids[:1], (Response(ids[1:]),)

    def scoring(self, prompt: Text, completion: Text, *, is_rendered: bool = False) -> list[int]:
        """The ids that a reward model sees: stock transformers', unless those would lose text.

        A plain completion that `is_rendered` may spell control tokens, as a plain prompt may.
        """
        if isinstance(prompt, str) and isinstance(completion, str):
            text = completion if is_rendered else self.controls.escaped_reply(completion)
            return self._encoder.stock(prompt + text) or self.prompt("")
        messages = self._escaped(joined(prompt, completion))
        if not self.has_template:
            return self._encoder.stock(_without_template(messages))
        text = self.template.render(messages)
        *history, last = messages
        if history and is_assistant(last):
            reply = self._writer.reply(last)
            systems = (message["content"] for message in history if message["role"] == "system")
            if not holds(text, [*systems, reply.reasoning, reply.answer]):
                text = self.template.render(history, add_generation_prompt=True)
                text += self._writer.text(history, text, last) + self._writer.trailer
        return self._encoder.tokens(text)

    def aligned(self, prompt: Text, completion: str) -> tuple[list[int], list[int], list[int]]:
        """For a critic: prompt ids, completion ids, and the offset at which each of those ends."""
        if isinstance(prompt, str) or self.has_template:
            context = self._prompt_text(prompt)
        else:
            context = _without_template(self._escaped(joined(prompt, "")))
        ids, ends = self._encoder.aligned(context, self.controls.escaped_reply(completion))
        return self._or_stop(self._encoder.opening(context)), ids, ends

    def _escaped(self, messages: list[Message]) -> list[Message]:
        shown = map(marked if self.images else without_images, messages)
        return [self.controls.escaped_message(message) for message in shown]

    def _prompt_text(self, prompt: Text) -> str:
        return prompt if isinstance(prompt, str) else self.template.prompt(self._escaped(prompt))

    def _or_stop(self, prompt_ids: list[int]) -> list[int]:
        # With no start token and no text, the end of an earlier document is the context.
        return prompt_ids or self._stopped([])

    def _from_first_prompt(
        self, asked: list[Message], replies: list[list[Message]]
    ) -> tuple[list[Message], list[list[Message]]]:
        """Some templates prompt only once the user has spoken, so a greeting is never sampled."""
        is_greeting = len(replies) == 1 and all(message["role"] == "system" for message in asked)
        if not is_greeting or self.template.attempt(asked, add_generation_prompt=True):
            return asked, replies
        (reply,) = replies
        cut = next((p + 1 for p, message in enumerate(reply) if message["role"] == "user"), 0)
        return asked + reply[:cut], [reply[cut:]]

    def _tree(
        self, context: GrowingText, ids: list[int], prompt: list[Message], completion: list[Message]
    ) -> TreeBuilder:
        """`context` and `ids` are the prompt's."""
        tree, context = TreeBuilder(), context.copy()
        turns = self._turns(context.text, prompt, completion)
        for turn, following in pairwise(chain(turns, [None])):
            assert turn is not None
            if turn.added or turn.kept < len(context.text):
                ids = self._or_stop(context.rewrite(turn.kept, turn.added))
            text = turn.text + self._stop_after(turn, following, len(context.text))
            # A template may have no terminator, and a model that is taught none never stops.
            tree.add(ids, self._stopped(self._encoder.continuation(context.text, text)))
            if len(tree.sequence) > self._encoder.ceiling:
                break
        return tree

    def _turns(
        self, prompt_text: str, prompt: list[Message], completion: list[Message]
    ) -> Iterator[Turn]:
        messages = self._escaped(joined(prompt, completion))
        first = len(messages) - len(completion)
        places = [
            place
            for place, message in enumerate(completion, first)
            if is_assistant(message) and message.get("weight") != 0
        ]
        if places[:1] == [first]:
            history, writer = messages[:first], self._writer
            if first == len(prompt):
                text = writer.text(history, prompt_text, messages[first])
            else:
                begun, turn = self._escaped([prompt[-1], completion[0]])
                text = writer.rest(history, begun, prompt_text, turn)
            yield Turn(len(prompt_text), "", text)
            del places[0]
        yield from transcript(self._writer, messages, places, prompt_text)
        self.template.render(messages)  # so that whatever the template refuses is refused

    def _stop_after(self, turn: Turn, following: Turn | None, prompt_length: int) -> str:
        """Under some templates, such as GLM's, a turn is ended by the token that opens the next."""
        if following is None or following.kept < prompt_length:
            return ""
        if turn.text.endswith(self._stop_texts) or not following.added.startswith(turn.text):
            return ""
        stop = self._writer.stop.match(following.added, len(turn.text))
        return stop[0] if stop else ""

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
    return "\n\n".join(message["content"] for message in messages)

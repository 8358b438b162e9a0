"""A rollout's completions as text, which is what rewards are given."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from snugfit.chat.conversation import as_messages
from snugfit.chat.examples import Example, Text
from snugfit.data.render import Renderer
from snugfit.engine.batch import Batch
from snugfit.rewards.reasoning import conclusion, without_reasoning


@dataclass(frozen=True)
class Completion:
    example: Example
    ids: Sequence[int]
    text: str
    renderer: Renderer | None = field(default=None, repr=False, compare=False)

    @property
    def prompt(self) -> Text:
        return self.example.columns["prompt"]

    @property
    def content(self) -> Text:
        """In the form of its prompt: a string, or a conversation's next message."""
        return self.text if isinstance(self.prompt, str) else as_messages(self.text, "assistant")

    @property
    def conclusion(self) -> str:
        """The text that is no part of any reasoning."""
        if self.renderer is None:
            return without_reasoning(self.text)
        return conclusion(self.renderer.tokenizer, self.example.prompt, self.ids)


Group = Sequence[Completion]
"""The completions of one prompt."""


def decode_groups(batch: Batch, renderer: Renderer) -> list[Group]:
    """This rank's share of the batch."""
    return [
        [
            Completion(example, ids, renderer.completion_text(example.prompt, ids), renderer)
            for ids in (response.ids for response in example.responses)
        ]
        for example in batch.own_examples()
    ]

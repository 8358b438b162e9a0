"""A rollout's completions as text, which is what rewards are given."""

from collections.abc import Sequence
from dataclasses import dataclass

from snugfit.data.examples import Example, Text
from snugfit.data.render import Renderer
from snugfit.engine.batch import Batch


@dataclass(frozen=True)
class Completion:
    example: Example
    ids: Sequence[int]
    text: str

    @property
    def prompt(self) -> Text:
        return self.example.columns["prompt"]

    @property
    def content(self) -> Text:
        """In the form of its prompt: a string, or a conversation's next message."""
        if isinstance(self.prompt, str):
            return self.text
        return [{"role": "assistant", "content": self.text}]


Group = Sequence[Completion]
"""The completions of one prompt."""


def decode_groups(batch: Batch, renderer: Renderer) -> list[Group]:
    return [
        [
            Completion(
                example, response.ids, renderer.completion_text(example.prompt, response.ids)
            )
            for response in example.responses
        ]
        for example in batch.examples
    ]

"""A rollout's completions as text, which is what rewards are given."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from snugfit.chat.conversation import as_messages
from snugfit.chat.examples import Example, Text
from snugfit.data.render import Renderer
from snugfit.engine.batch import Batch
from snugfit.engine.transcripts import Transcript
from snugfit.rewards.reasoning import conclusion, without_reasoning


@dataclass(frozen=True)
class Completion:
    example: Example
    ids: Sequence[int]
    text: str
    renderer: Renderer | None = field(default=None, repr=False, compare=False)
    transcript: Transcript | None = None
    """If it is an episode."""

    @property
    def prompt(self) -> Text:
        return self.example.columns["prompt"]

    @property
    def content(self) -> Text:
        """In the form of its prompt: a string, or a conversation's next messages."""
        if self.transcript is not None:
            return self.transcript.messages
        return self.text if isinstance(self.prompt, str) else as_messages(self.text, "assistant")

    @property
    def conclusion(self) -> str:
        """The text that is no part of any reasoning. Of an episode, only its last turn's."""
        if self.renderer is None:
            return without_reasoning(self.text)
        start = self.transcript.last_turn if self.transcript else 0
        before = [*self.example.prompt, *self.ids[:start]]
        return conclusion(self.renderer.tokenizer, before, self.ids[start:])


Group = Sequence[Completion]
"""The completions of one prompt."""


def decode_groups(batch: Batch, renderer: Renderer) -> list[Group]:
    """This rank's share of the batch."""
    own = batch.own_share()
    transcripts = own.sampled and own.sampled.transcripts
    groups: list[list[Completion]] = [[] for _ in own.prompts]
    for row, (owner, response) in enumerate(zip(own.owners, own.responses, strict=True)):
        example, ids, transcript = own.examples[owner], response.ids, None
        if transcripts and (transcript := transcripts.rows[row]):
            opening, ids = ids[: transcripts.openings[row]], ids[transcripts.openings[row] :]
            columns = {**example.columns, "prompt": transcript.prompt}
            example = replace(example, prompt=[*example.prompt, *opening], columns=columns)
        text = renderer.completion_text(example.prompt, ids)
        groups[owner].append(Completion(example, ids, text, renderer, transcript))
    return [*groups]

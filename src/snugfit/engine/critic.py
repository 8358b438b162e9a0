"""A critic's values for the policy's tokens, whichever tokenizer the critic has."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugfit.chat.examples import Example, Response
from snugfit.data.render import Renderer
from snugfit.engine.batch import Batch
from snugfit.engine.model import Loss, ScalarModel
from snugfit.images.processor import Image


@dataclass(frozen=True)
class TokenAligner:
    """Carries a rollout's text over into another tokenizer's ids.

    A token's value is that of the text before it, so it is read at the last critic token that
    ends no later than the policy's token starts. Place 0 has seen only the prompt.

        policy   |sun|flow|er|s|          critic   |su|nfl|ower|s|
        place     0   1    2  3                      1   2    3 4
    """

    policy: Renderer
    critic: Renderer
    prompt_limit: int
    limit: int

    def __call__(self, batch: Batch) -> tuple[Batch, Tensor]:
        """The critic's batch, and for each policy token the place at which its value is read."""
        examples, own = [], batch.own_examples()
        places = torch.zeros(sum(len(e.responses) for e in own), batch.width, dtype=torch.int64)
        rows = iter(places.numpy())
        for example in own:
            prompt: list[int] = []
            images: tuple[Image, ...] = ()
            responses = []
            critic = self.critic.for_example(example)
            for response in example.responses:
                text = self.policy.completion_text(example.prompt, response.ids)
                prompt, ids, ends = critic.aligned(example.columns["prompt"], text)
                prompt, images = self._cut(prompt, critic.images_in(example))
                ids = ids[: self.limit - len(prompt)]
                starts = self.policy.completion_offsets(example.prompt, response.ids)
                seen = [bisect_right(ends, start, hi=len(ids)) if start else 0 for start in starts]
                next(rows)[: len(seen)] = seen
                responses.append(Response(ids))
            examples.append(Example(prompt, tuple(responses), images=images))
        return batch.retokenised(examples, images_in=self.critic.images_in), batch.gathered(places)

    def _cut(
        self, ids: list[int], images: tuple[Image, ...]
    ) -> tuple[list[int], tuple[Image, ...]]:
        """The end of a prompt. An image that would lose a token goes whole."""
        start = len(ids) - self.prompt_limit
        placeholder = self.critic.images and self.critic.images.placeholder_id
        places = [place for place, token in enumerate(ids) if token == placeholder]
        while images and places[0] < start:
            start = max(start, places[images[0].tokens - 1] + 1)
            places, images = places[images[0].tokens :], images[1:]
        return ids[max(0, start) :], images


class Critic:
    """A value model, read at the policy's tokens."""

    def __init__(self, model: ScalarModel, aligner: TokenAligner | None) -> None:
        self.model, self._aligner = model, aligner

    def values(self, batch: Batch) -> Tensor:
        """[responses, width]: the value of the state from which each token was drawn."""
        own_batch, places = self._aligned(batch)
        return self.model.outputs(own_batch).gather(1, places) * batch.mask

    def backward(self, batch: Batch, loss: Loss, /, **arguments: Any) -> None:
        """As for any model; the loss is given what `values` gives."""

        def on_values(
            outputs: Tensor, _places: Tensor, _mask: Tensor, **others: Any
        ) -> Mapping[str, Tensor]:
            return loss(outputs.gather(1, _places) * _mask, **others)

        own_batch, places = self._aligned(batch)
        self.model.backward(own_batch, on_values, _places=places, _mask=batch.mask, **arguments)

    def step(self) -> None:
        self.model.step()

    def _aligned(self, batch: Batch) -> tuple[Batch, Tensor]:
        if self._aligner is None:
            return batch, torch.arange(batch.width).expand(len(batch), -1)
        return self._aligner(batch)

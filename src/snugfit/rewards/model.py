"""A reward model, which is given the text through its own tokenizer and template."""

import logging
import math
from collections.abc import Sequence

import torch

from snugfit.chat.conversation import shared_length
from snugfit.chat.examples import Example, Response
from snugfit.chat.tools import as_plain_turns
from snugfit.data.render import Renderer
from snugfit.engine.batch import Batch
from snugfit.engine.model import ScalarModel
from snugfit.errors import InputError
from snugfit.images.processor import Image
from snugfit.rewards.completions import Completion, Group

log = logging.getLogger(__name__)


class RewardModel:
    def __init__(
        self, name: str, model: ScalarModel, renderer: Renderer, positions: int | None
    ) -> None:
        self.name = name
        self._model, self._renderer, self._positions = model, renderer, positions or math.inf
        self._has_warned = False

    def score(self, batch: Batch, groups: Sequence[Group]) -> list[float | None]:
        """For each completion of the batch, of which `groups` are this rank's.

        NaN for a text past the model's positions, since a part of it has another score.
        """
        examples, own = [], []
        for group in groups:
            sequences = [self._ids(completion) for completion in group]
            own += [len(ids) <= self._positions for ids in sequences]
            fitting = [ids for ids in sequences if len(ids) <= self._positions]
            examples += _as_examples(fitting, self._renderer.images_in(group[0].example))
        fits = batch.gathered(torch.tensor(own, dtype=torch.bool))
        if not fits.all() and not self._has_warned:
            self._has_warned = True
            log.warning(
                "In its own tokens, a text is longer than the %d positions of the reward %s. Such "
                "values are left out, and counted in reward_failures. Lower --max-response-tokens.",
                *(self._positions, self.name),
            )
        scores = self._model.scores(batch.retokenised(examples, fits, self._renderer.images_in))
        return torch.full(fits.shape, math.nan).masked_scatter(fits, scores).tolist()

    def _ids(self, completion: Completion) -> list[int]:
        renderer = self._renderer.for_example(completion.example)
        try:
            ids = renderer.scoring(completion.prompt, completion.content)
        except InputError:
            if completion.transcript is None:
                raise
            # A template may refuse calls that the policy's allows, such as two in one turn.
            plain = as_plain_turns(completion.transcript.messages)
            ids = renderer.scoring(completion.prompt, plain)
        while len(ids) > 1 and ids[-1] == self._model.pad_id:
            ids.pop()
        return ids


def _as_examples(sequences: list[list[int]], images: tuple[Image, ...]) -> list[Example]:
    """What they all begin with is computed once."""
    if sequences and (shared := shared_length(*sequences)):
        responses = tuple(Response(ids[shared:]) for ids in sequences)
        return [Example(sequences[0][:shared], responses, images=images)]
    return [Example(ids[:1], (Response(ids[1:]),), images=images) for ids in sequences]

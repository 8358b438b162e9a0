"""A reward model, which is given the text through its own tokenizer and template."""

import logging
from collections.abc import Sequence

from snugfit.data.examples import Example, Response
from snugfit.data.prefix import shared_length
from snugfit.data.render import Renderer
from snugfit.engine.batch import Batch
from snugfit.engine.model import ScalarModel
from snugfit.engine.prompts import renderer_for
from snugfit.rewards.completions import Completion, Group

log = logging.getLogger(__name__)


class RewardModel:
    def __init__(self, name: str, model: ScalarModel, renderer: Renderer, limit: int) -> None:
        self.name = name
        self._model, self._renderer, self._limit = model, renderer, limit
        self._has_cut = False

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        examples = []
        for group in groups:
            sequences = [self._ids(completion) for completion in group]
            if shared := shared_length(*sequences):
                responses = tuple(Response(ids[shared:]) for ids in sequences)
                examples.append(Example(sequences[0][:shared], responses))
            else:
                examples += [Example(ids[:1], (Response(ids[1:]),)) for ids in sequences]
        return self._model.scores(Batch(examples)).tolist()

    def _ids(self, completion: Completion) -> list[int]:
        renderer = renderer_for(completion.example, self._renderer)
        ids = renderer.scoring(completion.prompt, completion.content)
        while len(ids) > 1 and ids[-1] == self._model.pad_id:
            ids.pop()
        if len(ids) > self._limit and not self._has_cut:
            self._has_cut = True
            log.warning(
                "The reward model %s sees only a text's last %d tokens.", self.name, self._limit
            )
        return ids[-self._limit :]

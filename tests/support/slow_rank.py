"""A rank that samples only when the others have run out of work."""

from contextlib import contextmanager
from copy import deepcopy
from unittest.mock import patch

from snugfit.methods.rloo import Rloo

SLOW_RANK = f"{__file__}:SlowRank"


def last_rank_held_back(sampler, ranks):
    engine = sampler.engine

    @contextmanager
    def in_turn(*args):
        with engine(*args) as opened:
            if ranks.rank == ranks.size - 1:
                ranks.wait_for_all()
            yield opened
            if ranks.rank < ranks.size - 1:
                ranks.wait_for_all()

    return patch.object(sampler, "engine", in_turn)


class SlowRank(Rloo):
    """Samples each step twice, the first time with each rank keeping to its own rows."""

    def sample(self, prompts):
        sampler = self.context.sampler
        with patch.object(sampler, "takes_work", False):
            fixed = self.context.sample(prompts, deepcopy(self.rng))
        with last_rank_held_back(sampler, self.policy.trunk.ranks):
            batch = super().sample(prompts)
        pairs = zip(batch.responses, fixed.responses, strict=True)
        self.log(changed=sum(list(ours.ids) != list(theirs.ids) for ours, theirs in pairs))
        self.log(left_to_the_slow_rank=(batch.trajectories.holders == 1).sum())
        return batch

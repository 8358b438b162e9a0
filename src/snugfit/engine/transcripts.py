"""What a rollout of episodes holds beside its tokens: messages, and environments."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from snugfit.chat.examples import Message
from snugfit.distributed.ranks import Ranks
from snugfit.engine.trajectories import Indices


@dataclass(frozen=True)
class Transcript:
    prompt: list[Message]
    """With the text that its environment added."""
    messages: list[Message]
    """Those after the prompt."""
    last_turn: int
    """How many tokens after the prompt come before its last sampled turn."""
    environment: Any = None


@dataclass(frozen=True)
class Transcripts:
    """A row for each episode. Each stays on the rank that ran it, and is None on the others.

    An environment may give each episode of a group another prompt. A batch's prompt is then what
    they all begin with, and the rest of each opens its response as given tokens.
    """

    rows: Sequence[Transcript | None]
    openings: Indices
    """How many of a response's tokens are the rest of its prompt."""

    @classmethod
    def joined(cls, parts: Sequence["Transcripts"]) -> "Transcripts":
        rows = [row for part in parts for row in part.rows]
        return cls(rows, np.concatenate([part.openings for part in parts]))

    def take(self, rows: Indices, ranks: Ranks | None = None) -> "Transcripts":
        """Given `ranks`, all call this together, and get their rows from whichever has them."""
        found = dict(enumerate(self.rows))
        if ranks is not None:
            missing = ranks.gather([row for row in rows.tolist() if found[row] is None])
            held = ((row, self.rows[row]) for some in missing for row in some)
            for sent in ranks.gather({k: replace(v, environment=None) for k, v in held if v}):
                found |= {row: one for row, one in sent.items() if found[row] is None}
        return Transcripts([found[row] for row in rows.tolist()], self.openings[rows])

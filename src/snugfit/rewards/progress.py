"""How far a run has come, as the `trainer_state` that TRL gives to reward functions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from snugfit.engine.ranks import Ranks


class Progress:
    def __init__(self, steps: int, steps_per_epoch: int, batch_size: int, ranks: Ranks) -> None:
        from transformers import TrainerState  # a slow import, which only online methods need

        self._steps_per_epoch = steps_per_epoch
        self.state = TrainerState(
            max_steps=steps,
            num_train_epochs=math.ceil(steps / steps_per_epoch),
            train_batch_size=batch_size,
            logging_steps=1,
            is_world_process_zero=ranks.leads,
            is_local_process_zero=ranks.rank % ranks.per_machine == 0,
        )

    def advance(self, done: int, logged: Sequence[Mapping[str, Any]] = ()) -> None:
        """`done` steps have been learnt from, and `logged` are new lines of metrics."""
        state = self.state
        state.global_step, state.epoch = done, done / self._steps_per_epoch
        # A resumed run's file may have lines of steps that will run again.
        for line in (line for line in logged if line["step"] <= done):
            state.log_history.append({k: v for k, v in line.items() if v is not None})
            state.num_input_tokens_seen += line.get("tokens") or 0

"""Skipping updates that are not finite, and scaling losses so that fp16 gradients keep digits."""

from dataclasses import dataclass

FIRST_FP16_SCALE = 2.0**14
_UPDATES_BEFORE_DOUBLING = 200
MOST_SKIPS = 3


@dataclass
class LossScale:
    dynamic: bool
    scale: float
    good_updates: int = 0
    skips: int = 0
    """In a row, not counting those that a smaller scale may cure."""

    def record(self, finite: bool) -> None:
        if finite:
            self.skips, self.good_updates = 0, self.good_updates + 1
            if self.dynamic and self.good_updates % _UPDATES_BEFORE_DOUBLING == 0:
                self.scale *= 2
        elif self.dynamic and self.scale > 1:
            self.scale, self.good_updates = self.scale / 2, 0
        else:
            self.skips += 1

"""The figures of one step, collected from whoever measures them."""

from collections import defaultdict


class Tally:
    def __init__(self) -> None:
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._weights: defaultdict[str, float] = defaultdict(float)
        self._counts: defaultdict[str, int] = defaultdict(int)

    def mean(self, name: str, value: float, weight: float = 1.0) -> None:
        """Report a figure whose reports are averaged."""
        if weight:
            self._sums[name] += value * weight
            self._weights[name] += weight

    def count(self, name: str, amount: int) -> None:
        """Report a figure whose reports are added up."""
        self._counts[name] += amount

    def take(self) -> dict[str, float]:
        """All figures since the last call."""
        figures = {name: total / self._weights[name] for name, total in self._sums.items()}
        figures |= self._counts
        for collected in (self._sums, self._weights, self._counts):
            collected.clear()
        return figures

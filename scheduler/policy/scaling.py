"""How many instances of a model one worker runs, given how many the fleet wants."""

from collections import deque
from collections.abc import Mapping


def share_of(wanted: int, me: str, bounds: Mapping[str, tuple[int, int]]) -> int:
    """This worker's share of `wanted`, given each worker's minimum and maximum. All work out the same split."""
    counts = {worker: least for worker, (least, _) in sorted(bounds.items())}
    for _ in range(min(wanted, sum(most for _, most in bounds.values())) - sum(counts.values())):
        counts[min((worker for worker in counts if counts[worker] < bounds[worker][1]), key=counts.__getitem__)] += 1
    return counts[me]


class Damper:
    """Follows a count up at once, and down only once it has stayed down, so that nothing flaps."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        # Falling counts, each with the last time at which it was wanted.
        self._peaks: deque[tuple[int, float]] = deque()

    def follow(self, wanted: int, now: float) -> int:
        while self._peaks and self._peaks[-1][0] <= wanted:
            self._peaks.pop()
        self._peaks.append((wanted, now))
        while now - self._peaks[0][1] > self._seconds:
            self._peaks.popleft()
        return self._peaks[0][0]

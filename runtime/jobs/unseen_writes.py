"""What a gateway's other processes have written to a stream since this one last looked, so that its limits hold."""

import contextlib
from collections.abc import Iterator

from ..tally import SharedTally


class UnseenWrites:
    """Amounts are counted by name. Without a tally there are no other processes."""

    def __init__(self, tally: SharedTally | None, stream: str) -> None:
        self.tally, self._stream = tally, stream
        # How much the others had finished writing when the last look began.
        self._seen = {"": 0}

    def follow(self, name: str) -> None:
        """Has looks take note of this name. Until one has, all that was ever written under it is unseen."""
        if self.tally:
            self._seen.setdefault(name, 0)

    def amount(self, name: str = "") -> int:
        """It may be too high by writes that a look has seen already, but never too low."""
        return max(0, self._elsewhere("begun", name) - self._seen[name]) if self.tally else 0

    @contextlib.contextmanager
    def writing(self, amount: int, name: str = "") -> Iterator[None]:
        self._add("begun", name, amount)
        try:
            yield
        finally:
            self._add("ended", name, amount)

    @contextlib.contextmanager
    def looking(self) -> Iterator[None]:
        seen = {name: self._elsewhere("ended", name) for name in self._seen}
        yield
        self._seen |= seen

    def _add(self, stage: str, name: str, amount: int) -> None:
        if self.tally:
            self.tally.own[self.tally.slot(stage, self._stream, name)] += amount

    def _elsewhere(self, stage: str, name: str) -> int:
        return self.tally.elsewhere(self.tally.slot(stage, self._stream, name)) if self.tally else 0

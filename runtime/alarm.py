"""One timer for many deadlines: a timer for each request would cost more than a small model does."""

import asyncio
import time
from collections.abc import Callable
from math import inf

from .process import report_failure


class Alarm:
    """Calls its callback at the earliest time that was set.

    It may fire early, so its owner checks and sets it again.
    """

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self.when = inf
        self._timer: asyncio.TimerHandle | None = None

    def set(self, when: float) -> None:
        """Fires no later than `when`, which is in `time.monotonic()`."""
        if when < self.when:
            self.clear()
            self.when = when
            self._timer = asyncio.get_running_loop().call_later(max(0.0, when - time.monotonic()), self._fire)

    def clear(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.when, self._timer = inf, None

    def _fire(self) -> None:
        self.when, self._timer = inf, None
        try:
            self._ring()
        except Exception as error:
            # uvloop runs an overdue timer as a plain callback, whose failure would only be logged.
            report_failure("an alarm failed", error)

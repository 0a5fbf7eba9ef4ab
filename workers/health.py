"""Judges one instance from outside, since its model may hold the interpreter for as long as it likes."""

import contextlib
from pathlib import Path

from ..runtime import stats
from ..runtime.logs import Throttle
from ..scheduler import breaker
from .ledger import BUSY_SINCE, Ledger


def _is_stopped(pid: int) -> bool:
    """By a signal. A debugger's stop has another letter."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"T")
    return False


class Health:
    def __init__(self, ledger: Ledger, hang_seconds: float) -> None:
        self.breaker = breaker.Breaker()
        self.throttle = Throttle(60)
        self._ledger, self._hang_seconds = ledger, hang_seconds
        self._was_stopped = False
        self._successes = self._raised = self._deaths = 0

    def reason_to_kill(self, pid: int, now: float) -> str:
        was_stopped, self._was_stopped = self._was_stopped, _is_stopped(pid)
        if was_stopped and self._was_stopped:
            return "a freeze"
        busy_since = self._ledger.vitals[BUSY_SINCE]
        return f"a hang of over {self._hang_seconds:g} s" if 0 < busy_since < now - self._hang_seconds else ""

    def note_death(self, was_loaded: bool) -> None:
        self._deaths += breaker.DIED if was_loaded else breaker.DID_NOT_LOAD

    def count(self, now: float) -> None:
        successes, raised = self._ledger.stats.row[stats.SUCCESSES], self._ledger.stats.row[stats.RAISED]
        self.breaker.observe(now, successes - self._successes, (raised - self._raised) * breaker.RAISED + self._deaths)
        self._successes, self._raised, self._deaths = successes, raised, 0

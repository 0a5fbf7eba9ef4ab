"""Says when an instance is restarted, and when it has failed for so long that its callers are better told at once.

Only failures that no request can explain count: a process that does not start, does not load, or ends before it has
run anything. Requests that raise or kill prove nothing, since the next one may be good.
"""

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 10.0
# A process that stayed loaded for this long could serve.
_STEADY_SECONDS = 10.0
_OPENS_AT_FAILURES, _OPENS_AFTER_SECONDS = 4, 5.0
# Slow failures, such as loads that hang, need not be as many.
_ALWAYS_OPENS_AFTER_SECONDS = 60.0


class Breaker:
    """An instance's circuit breaker. While it is open, callers are refused whenever no process is loaded."""

    def __init__(self) -> None:
        self.is_open = False
        # The seconds to wait before the next start.
        self.pause = _FIRST_PAUSE_SECONDS
        self._failures, self._failing_since = 0, 0.0

    def note_end(self, started_at: float, now: float, *, loaded_at: float | None, ran_requests: bool) -> None:
        """Takes note of one process that has ended, or could not be started."""
        if loaded_at is not None and (ran_requests or now - loaded_at > _STEADY_SECONDS):
            self.is_open, self.pause, self._failures = False, _FIRST_PAUSE_SECONDS, 0
            return
        if self._failures:
            self.pause = min(2 * self.pause, _LONGEST_PAUSE_SECONDS)
        else:
            self._failing_since = started_at if loaded_at is None else now
        self._failures += 1
        patience = _OPENS_AFTER_SECONDS if self._failures >= _OPENS_AT_FAILURES else _ALWAYS_OPENS_AFTER_SECONDS
        self.is_open = now - self._failing_since >= patience

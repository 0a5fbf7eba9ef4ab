"""Says when an instance has failed for so long that its callers are better told at once."""

from math import inf

# What each failure counts. A request that kills counts three, and a few of those must not trip it.
RAISED, DIED, DID_NOT_LOAD = 1, 1, 3
_TRIPS_AT = 10
_FOR_AT_LEAST_SECONDS = 5.0
_OPEN_SECONDS = 2.0
_FORGETS_AFTER_SECONDS = 60.0


class Breaker:
    """Closed until it trips; then open for a while and on trial after that, until one success closes it."""

    def __init__(self) -> None:
        self._close()

    def _close(self) -> None:
        self.has_tripped = False
        self._score = 0
        self._first_failure, self._last_failure, self._open_until = inf, -inf, -inf

    def observe(self, now: float, successes: int, failures: int) -> None:
        """Both count what has happened since the last call."""
        if successes or now - self._last_failure > _FORGETS_AFTER_SECONDS:
            self._close()
        if failures and not successes:
            self._score += failures
            self._first_failure, self._last_failure = min(self._first_failure, now), now
            if self._score >= _TRIPS_AT and now - self._first_failure >= _FOR_AT_LEAST_SECONDS:
                self.has_tripped, self._open_until = True, now + _OPEN_SECONDS

    @property
    def is_failing(self) -> bool:
        return self._score > 0

    def is_open(self, now: float) -> bool:
        return now < self._open_until

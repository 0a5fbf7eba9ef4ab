"""Says when an instance's process is replaced because it seems to fail requests that a fresh one would serve.

Only a fresh process can settle that, so the request that failed last runs again there. Unless it then succeeds, the
next replacement has to wait. That bounds what a caller who sends only bad requests can cost the others.
"""

from math import inf

_FAILURES, _FAILING_SECONDS = 10, 5.0
_EXHAUSTIONS = 3
_LEAST_WAIT_SECONDS, _WAIT_IN_LOADS = 30.0, 10


def wait_after_replacing(load_seconds: float) -> float:
    """The seconds from a replacement that did not help until the next one."""
    return max(_LEAST_WAIT_SECONDS, _WAIT_IN_LOADS * load_seconds)


class FailureStreak:
    """The requests that one process has failed since its last success."""

    def __init__(self) -> None:
        self._largest_served = -1
        self._failures = self._exhaustions = 0
        self._began_at = inf

    def note_success(self, input_bytes: int) -> None:
        self._largest_served = max(self._largest_served, input_bytes)
        self._failures = self._exhaustions = 0
        self._began_at = inf

    def note_failure(self, now: float, input_bytes: int, *, is_exhaustion: bool) -> None:
        """Counts a failure. `is_exhaustion` says that the model ran out of memory, descriptors or threads."""
        self._failures, self._began_at = self._failures + 1, min(self._began_at, now)
        # A request that is larger than any before it may simply be too large.
        self._exhaustions += is_exhaustion and input_bytes <= self._largest_served

    def reason_to_replace(self, now: float) -> str:
        """Why the process should be replaced now, or else an empty string."""
        if self._exhaustions >= _EXHAUSTIONS:
            return f"it ran out of resources for {self._exhaustions} requests of sizes that it used to serve"
        if self._failures >= _FAILURES and now - self._began_at >= _FAILING_SECONDS:
            return f"it failed {self._failures} requests in a row"
        return ""

"""One key's `max_concurrent` and `rate`, as one of several gateways sees them.

Each gateway keeps a copy of the key's whole token bucket, and takes from it what the others report. Gateways that
spend the same token at once leave every copy in debt, so the rate holds over time however the requests are spread.
"""

from typing import NamedTuple

from ...schemas.errors import QuotaExceeded

# A gateway's count is believed for this long, in case it has died.
LAPSE_SECONDS = 3.0
# Steps of sequences are never refused, and must not lock their key out for hours. In bursts.
_MOST_DEBT = 10
# When a request will end is not known.
_RETRY_SECONDS = 1.0


class QuotaReport(NamedTuple):
    """What one gateway tells the others about one key."""

    in_flight: int
    # Since its last report.
    started: int


class Quota:
    """A limit of 0 is no limit. Limits may be changed at any time."""

    def __init__(self, max_concurrent: int, rate: float, now: float) -> None:
        self.max_concurrent, self.rate = max_concurrent, rate
        self.in_flight = 0
        # The tokens that the bucket lacks, as of `refilled_at`.
        self.spent, self.refilled_at = 0.0, now
        self._started = self._reported = 0
        # By gateway: its requests in flight, and when that lapses.
        self._others: dict[str, tuple[int, float]] = {}

    @property
    def _burst(self) -> float:
        """The bucket's size: a second's requests, and at least one."""
        return max(1.0, self.rate)

    def refusal(self, now: float) -> QuotaExceeded | None:
        """Why a request may not start now, if it may not."""
        if self.max_concurrent and self.in_flight + self._elsewhere(now) >= self.max_concurrent:
            message = f"this API key is at its limit of requests in flight (max_concurrent={self.max_concurrent})"
            return QuotaExceeded(message, _RETRY_SECONDS)
        # The margin is for rounding, so that a caller who waits as long as it is told is admitted.
        if self.rate and (missing := self._refill(now) + 1 - self._burst) > 1e-6:
            message = f"this API key is over its limit of requests a second (rate={self.rate:g})"
            return QuotaExceeded(message, missing / self.rate)
        return None

    def start(self, now: float) -> None:
        self.in_flight += 1
        self._started += 1
        self._spend(1, now)

    def end(self, now: float) -> bool:
        """Returns whether the others must be told at once, because their count could refuse a request wrongly."""
        self.in_flight -= 1
        is_overstated = self._reported > self.in_flight
        return is_overstated and 0 < self.max_concurrent <= 2 * (self._reported + self._elsewhere(now))

    def report(self) -> QuotaReport:
        started, self._started, self._reported = self._started, 0, self.in_flight
        return QuotaReport(self.in_flight, started)

    def hear(self, gateway: str, report: QuotaReport, now: float) -> None:
        self._others[gateway] = report.in_flight, now + LAPSE_SECONDS
        self._spend(report.started, now)

    def is_idle(self, now: float) -> bool:
        """Whether a new one would do the same."""
        self._others = {gateway: heard for gateway, heard in self._others.items() if heard[0] and now < heard[1]}
        return not (self.in_flight or self._reported or self._started or self._others or self._refill(now))

    def _elsewhere(self, now: float) -> int:
        return sum([count for count, lapses_at in self._others.values() if now < lapses_at])

    def _refill(self, now: float) -> float:
        self.spent = max(0.0, self.spent - (now - self.refilled_at) * self.rate) if self.rate else 0.0
        self.refilled_at = now
        return self.spent

    def _spend(self, tokens: int, now: float) -> None:
        self.spent = min(self._refill(now) + tokens, (1 + _MOST_DEBT) * self._burst)

"""Limits the work that a peer can cause without getting an answer: resets, pings, settings and empty frames."""

# A caller may cancel all of its 4,096 calls at once, twice over.
_MOST, _EARNED_A_SECOND = 9192.0, 1000
# What ordinary callers do often, such as giving up on a call that waited, costs this much. Other waste costs 1.
ORDINARY_COST = 0.05


class Allowance:
    """A token bucket. Spending never raises, since resets are also sent outside a read; the reader checks `left`."""

    __slots__ = ("_refilled_at", "left")

    def __init__(self) -> None:
        self.left, self._refilled_at = _MOST, 0.0

    def refill(self, now: float) -> None:
        if self.left < _MOST:
            self.left = min(self.left + (now - self._refilled_at) * _EARNED_A_SECOND, _MOST)
        self._refilled_at = now

    def spend(self, cost: float) -> None:
        self.left -= cost

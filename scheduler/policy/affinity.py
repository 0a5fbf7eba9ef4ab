"""Which instance generates for a prompt: the one that holds its prefix, unless that one is much busier."""

from collections.abc import Iterable
from typing import NamedTuple

# Less is not worth a hand-over.
LEAST_GAIN_TOKENS = 16
_SLACK_REQUESTS = 4


class Bid(NamedTuple):
    # Where it takes requests.
    address: str
    cached_tokens: int
    requests: int
    has_room: bool


def choose(own: Bid, others: Iterable[Bid]) -> Bid:
    """Picks the instance for a prompt.

    A prefix draws requests to its holder until that is busy; then another computes it, and holds it too.
    """
    better = [
        bid
        for bid in others
        if bid.has_room
        and bid.cached_tokens >= own.cached_tokens + LEAST_GAIN_TOKENS
        and bid.requests <= 2 * own.requests + _SLACK_REQUESTS
    ]
    return max(better, key=lambda bid: (bid.cached_tokens, -bid.requests), default=own)

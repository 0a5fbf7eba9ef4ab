"""How much an instance asks its queue for, and when.

The aim is a full batch ready the moment the last one ends, with nothing held that another instance could be running.

- An instance that is alone, or whose batches are very quick, keeps a standing pull: it can hoard from nobody, or not
  for long.
- Any other waits for one request, then asks for the rest of a batch. While it runs it has no pull open, until just
  before it expects to finish. If it turns out to be wrong about that, it hands back what it holds.
- On a GPU a full batch starts just before the last one ends, so that it is copied meanwhile. All of the above then
  happens that much sooner.
- One whose pulls bring only requests that are too late asks for twice as many each time. With a round trip for each
  few, it might never get through to those that can still be served.
"""

from dataclasses import dataclass
from math import ceil, inf
from typing import NamedTuple

from .batching import BatchRule, Wait

# Shorter than the queue's acknowledgement wait, so a frozen instance cannot be sent the same request twice.
STANDING_SECONDS = 2.0
_NO_WAIT_SECONDS = 0.005
_QUICK_BATCH_SECONDS = 0.002
_MOST_REQUESTS_AHEAD = 256
# The time to pull and decode a batch.
_LEAD_SECONDS = 0.003
_HOLD_SECONDS = 0.02
# The event loop's timers may ring this early, and it would spin through a wait for the rest.
_TIMER_GRAIN_SECONDS = 0.001


class Pull(NamedTuple):
    requests: int
    seconds: float
    # Ends as soon as the queue is empty.
    no_wait: bool = False


def no_wait_pull(requests: int) -> Pull:
    return Pull(requests, _NO_WAIT_SECONDS, no_wait=True)


@dataclass(slots=True)
class Pace:
    """What an instance knows about its own work."""

    rule: BatchRule
    is_alone: bool = True
    batch_seconds: float | None = None
    rows_per_request: float = 1.0
    # When the last batch to start got the model, or is expected to.
    running_since: float | None = None
    under_way: int = 0
    # The time to gather a batch, where that can be done beside another.
    staging_seconds: float = 0.0
    # Since the last batch started: pulls from a backlog that were made with nothing to run.
    empty_handed_pulls: int = 0
    # It holds more than a batch on purpose, and shares that out itself.
    keeps_surplus: bool = False

    def start(self, now: float, rows: int, requests: int) -> None:
        self.empty_handed_pulls = 0
        self.running_since = max(now, self.expected_end) if self.under_way else now
        self.under_way += 1
        self.rows_per_request = rows / requests

    def finish(self, seconds: float, staging_seconds: float = 0.0, now: float = 0.0) -> None:
        self.under_way = max(0, self.under_way - 1)
        self.running_since = now if self.under_way else None
        self.staging_seconds = max(staging_seconds, self.staging_seconds * 0.9)
        # Falls at once and rises slowly: pulling early costs a hand-back, and pulling late an idle model.
        known = self.batch_seconds
        self.batch_seconds = seconds if known is None or seconds < known else known + (seconds - known) / 4

    @property
    def expected_end(self) -> float:
        return inf if self.running_since is None else self.running_since + (self.batch_seconds or 0.0)

    @property
    def _head_start(self) -> float:
        return 2 * self.staging_seconds + _LEAD_SECONDS if self.staging_seconds else 0.0

    @property
    def early_start(self) -> float:
        """When a second batch may start. Until then its requests can still be cancelled or overtaken."""
        return self.expected_end - self._head_start if self.under_way == 1 and self.batch_seconds else inf

    @property
    def pull_due(self) -> float:
        return self.expected_end - self._head_start - _LEAD_SECONDS

    @property
    def hold_seconds(self) -> float:
        return max(_HOLD_SECONDS, (self.batch_seconds or 0.0) / 10) + self._head_start

    @property
    def is_quick(self) -> bool:
        return self.batch_seconds is not None and self.batch_seconds < _QUICK_BATCH_SECONDS


def hand_back_at(pace: Pace, now: float) -> float:
    """When requests that wait behind the running batch must go back to the queue."""
    if pace.is_alone or pace.running_since is None:
        return inf
    if pace.keeps_surplus and pace.batch_seconds is not None:
        return pace.expected_end + 2 * pace.batch_seconds + 5 * pace.hold_seconds
    return now if now < pace.expected_end - pace.hold_seconds else pace.expected_end + pace.hold_seconds


def patience(pace: Pace) -> float:
    """How long a partial batch waits for requests that the broker said were behind it."""
    # Beside other standing pulls, they may have gone to someone else.
    return 0.001 if pace.is_quick and not pace.is_alone else 0.05


def next_pull(
    pace: Pace, now: float, *, held_rows: int, backlog: int, window_ends: float | None, has_pulled: bool
) -> Pull | Wait | None:
    """Decides what a lane with no open pull asks for next, or how long it waits.

    `backlog` is what the broker last said was queued, `window_ends` is set while a partial batch waits out its
    window, and `has_pulled` says whether the lane was already pulled during the running batch.
    """
    rule = pace.rule

    def requests(rows: float) -> int:
        return ceil(rows / pace.rows_per_request)

    room = requests(rule.max_rows - held_rows)
    if backlog and not held_rows and pace.empty_handed_pulls > 1:
        room = max(room, min(room << min(pace.empty_handed_pulls - 1, 8), backlog, _MOST_REQUESTS_AHEAD))
    if pace.is_alone or (pace.is_quick and now < hand_back_at(pace, now)):
        if pace.is_quick:
            batches = _QUICK_BATCH_SECONDS / max(pace.batch_seconds or 0.0, 1e-6)
            ahead = requests(rule.max_rows * (1 + batches))
            room = max(room, min(ahead, _MOST_REQUESTS_AHEAD) - requests(held_rows))
        return Pull(room, STANDING_SECONDS) if room > 0 else None
    if room <= 0:
        return None
    if pace.running_since is not None:
        if has_pulled or pace.batch_seconds is None or now >= pace.expected_end + pace.hold_seconds:
            return None
        return Wait(pace.pull_due) if now < pace.pull_due - _TIMER_GRAIN_SECONDS else no_wait_pull(room)
    if backlog:
        return no_wait_pull(room)
    if window_ends is not None:
        # Credit beyond the next preferred size would still be open once the batch has started.
        wanted = min(room, max(1, requests(rule.rows_to_preferred(held_rows))))
        return Pull(wanted, min(max(window_ends - now, 0.001), STANDING_SECONDS))
    return None if held_rows else Pull(1, STANDING_SECONDS)

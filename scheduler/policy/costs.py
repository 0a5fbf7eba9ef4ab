"""What an instance has learned about the time that its model takes for each batch size."""

from dataclasses import dataclass
from itertools import pairwise
from math import inf

# A size that has not run for this long, while others have, is no longer believed.
_MEMORY_SECONDS, _LONG_MEMORY_SECONDS = 30.0, 600.0
_REQUESTS_TO_TELL = 32


@dataclass(slots=True)
class _Point:
    rows: float
    seconds: float
    seen_at: float


class Costs:
    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._rows_per_request = 1.0
        # Two for each power of two, in order. With one, a size that is far too slow hides among those that fit.
        self._points: dict[int, _Point] = {}
        self._remembers_longer_until = -inf

    def __bool__(self) -> bool:
        return bool(self._points)

    def learn(self, rows: int, requests: int, seconds: float, now: float) -> bool:
        """Returns whether the batch has changed the picture: its size is new, or far quicker than before."""
        self._rows_per_request += (rows / requests - self._rows_per_request) / (4 if self._points else 1)
        bucket = (rows * rows - 1).bit_length()
        point = self._points.get(bucket)
        # One slow batch, such as a cold start, must not refuse later requests: costs fall at once and rise slowly.
        if is_new := point is None or seconds < point.seconds / 2:
            self._points = dict(sorted({**self._points, bucket: _Point(rows, seconds, now)}.items()))
        elif point:
            point.rows += (rows - point.rows) / 4
            point.seconds += (min(seconds, 2 * point.seconds) - point.seconds) / 4
            point.seen_at = now
        if len(self._points) > 1:
            memory = _LONG_MEMORY_SECONDS if now < self._remembers_longer_until else _MEMORY_SECONDS
            self._points = {b: p for b, p in self._points.items() if now - p.seen_at < memory}
        return is_new

    def remember_longer(self, now: float) -> None:
        """For while large batches are avoided on purpose. Once forgotten they would look cheap, and be tried again."""
        self._remembers_longer_until = now + _MEMORY_SECONDS

    def seconds(self, rows: float) -> float:
        """The expected time of a batch. Sizes beyond those seen are taken to cost no more, until they are tried."""
        points = list(self._points.values())
        if not points or rows <= points[0].rows:
            return points[0].seconds if points else 0.0
        for low, high in pairwise(points):
            if rows <= high.rows:
                return low.seconds + (high.seconds - low.seconds) * (rows - low.rows) / (high.rows - low.rows)
        return points[-1].seconds

    def rows_within(self, seconds: float) -> int:
        """The largest batch that takes no longer than `seconds`; at least 1."""
        low, high = 1, self._max_rows
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.seconds(middle) <= seconds else (low, middle - 1)
        return low

    def is_below_all_seen(self, rows: int) -> bool:
        """Whether every batch so far was clearly larger, so that nothing is known of this size."""
        return all(point.rows > 1.4 * rows for point in self._points.values())

    @property
    def rows_per_second(self) -> float:
        """The throughput at the best batch size; 0 while nothing is known."""
        sizes = [*(point.rows for point in self._points.values()), self._max_rows] if self._points else []
        return max((rows / max(self.seconds(rows), 1e-6) for rows in sizes), default=0.0)

    @property
    def requests_per_second(self) -> float:
        return self.rows_per_second / self._rows_per_request


class Saturation:
    """Measures the capacity of an instance whose requests overlap freely, from the time in which it is full."""

    def __init__(self) -> None:
        self._seconds = self._finished = 0.0
        self._saturated_since: float | None = None

    def note_end(self, is_finished: bool) -> None:
        self._finished += is_finished and self._saturated_since is not None

    def requests_per_second(self, now: float, is_saturated: bool) -> float:
        """The measured capacity; 0 until enough requests have finished to tell."""
        self._seconds += 0 if self._saturated_since is None else now - self._saturated_since
        self._saturated_since = now if is_saturated else None
        if self._finished >= 4 * _REQUESTS_TO_TELL:
            self._seconds, self._finished = self._seconds / 2, self._finished / 2
        return self._finished / self._seconds if self._finished >= _REQUESTS_TO_TELL and self._seconds else 0.0

"""The requests that a sweeper has read from a queue, and when it must end each. No I/O."""

import heapq
from dataclasses import dataclass
from itertools import takewhile
from math import inf

from ...runtime.queue.callers import Absence
from ...runtime.queue.envelope import Envelope
from ...schemas.errors import InferenceError
from ...schemas.wire.names import Lane


@dataclass(slots=True)
class Entry:
    envelope: Envelope
    lane: Lane
    # The broker's time, which tells this message from one with the same number in a recreated stream.
    stored_at: float
    deadline: float
    is_grouped: bool
    tenant: str = ""
    # In bytes.
    size: int = 0
    error: InferenceError | None = None
    # Its model or version has gone, but an instance that is draining may be running it.
    is_unservable: bool = False
    # Why its caller is taken to have gone.
    absence: Absence | None = None


class Timetable:
    """Requests' numbers, each with a time. One may be in it twice, or after it has ended."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int]] = []

    def __len__(self) -> int:
        return len(self._heap)

    def add(self, when: float, sequence: int) -> None:
        heapq.heappush(self._heap, (when, sequence))

    def has_due(self, now: float) -> bool:
        return bool(self._heap) and self._heap[0][0] <= now

    def take_due(self, now: float, most: float = inf) -> list[int]:
        due: list[int] = []
        while len(due) < most and self.has_due(now):
            due.append(heapq.heappop(self._heap)[1])
        return due

    def keep_only(self, entries: dict[int, Entry]) -> None:
        self._heap = sorted(item for item in self._heap if item[1] in entries)


class Backlog:
    def __init__(self) -> None:
        # By number, in the queue's order.
        self.entries: dict[int, Entry] = {}
        # When each request ends, and when it must have started.
        self.to_end, self.to_start = Timetable(), Timetable()
        self._by_reply: dict[str, int] = {}

    def add(self, sequence: int, entry: Entry, ends_at: float) -> None:
        self.entries[sequence] = entry
        self._by_reply[entry.envelope.reply] = sequence
        self.to_end.add(ends_at, sequence)

    def find(self, reply: str) -> int | None:
        sequence = self._by_reply.get(reply)
        return sequence if sequence in self.entries else None

    def condemn(self, sequence: int, error: InferenceError, when: float = 0.0, is_unservable: bool = False) -> None:
        """The first reason stands."""
        if (entry := self.entries[sequence]).error is None:
            entry.error, entry.is_unservable = error, is_unservable
            self.to_end.add(when, sequence)

    def forget_before(self, sequence: int) -> None:
        if self.entries and next(iter(self.entries)) < sequence:
            self.entries = {number: entry for number, entry in self.entries.items() if number >= sequence}
            if len(self.to_end) > 2 * len(self.entries):
                self._by_reply = {entry.envelope.reply: number for number, entry in self.entries.items()}
                self.to_end.keep_only(self.entries)

    def deadlines_up_to(self, last: int, lane: Lane) -> dict[int, float]:
        """What lies behind `last` is not visited."""
        oldest = takewhile(lambda item: item[0] <= last, self.entries.items())
        return {number: entry.deadline for number, entry in oldest if entry.lane == lane and not entry.error}

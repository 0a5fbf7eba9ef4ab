"""The requests that an instance holds, as a state machine. It does no I/O, and the time is passed in.

The rules:
  * A request is in exactly one state, and changes it only as `_TRANSITIONS` allows.
  * Only `finish` ends a request, and only once. Whatever a part keeps for a request, it frees in `on_finish`.
  * Anything may end a request at any time, so moving or finishing one that has ended does nothing.
"""

from bisect import insort
from collections.abc import Callable, Iterable
from enum import Enum
from itertools import groupby
from math import inf
from operator import attrgetter

from ...schemas.errors import InferenceError
from ..ledger import Holdings
from .record import ANSWERING, ENDED, PREPARING, RUNNING, STREAMING, WAITING, Record, State

# The states from which each can be reached.
_TRANSITIONS = {
    # To be queued again, behind the others.
    PREPARING: {WAITING},
    WAITING: {PREPARING},
    # An iterative sequence goes into one batch after another.
    RUNNING: {WAITING, STREAMING},
    # A text generator forms its own batches.
    STREAMING: {WAITING, RUNNING},
    ANSWERING: {PREPARING, WAITING, RUNNING, STREAMING},
}
_rank, _deadline, _start_by = attrgetter("priority", "stored_at"), attrgetter("deadline"), attrgetter("start_by")
_state, _progress, _ack_subject = attrgetter("state"), attrgetter("state", "has_streamed"), attrgetter("ack_subject")


class Ending(Enum):
    # Its caller has been sent a result, or an error.
    ANSWERED = "answered"
    FAILED = "failed"
    # It leaves the queue without a word from here: someone else has answered it, or nobody is listening.
    DROPPED = "dropped"
    # It goes back to the queue.
    HANDED_BACK = "handed_back"
    # It stays in the queue as it is, and is no longer this instance's to acknowledge.
    HANDED_OVER = "handed_over"


Listener = Callable[[list[Record], Ending, InferenceError | None], None]


class RequestTable:
    def __init__(self) -> None:
        self.on_finish: list[Listener] = []
        # In the order of service.
        self.waiting: list[Record] = []
        # By state.
        self.counts = [0] * len(State)
        # Nothing is late or overdue before this.
        self.next_due = inf
        # Since `holdings` was last called.
        self.has_changed = False
        self._open: dict[Record, None] = {}
        # Built when it is first needed, since most requests are never looked up.
        self._by_reply: dict[str, list[Record]] = {}

    def __len__(self) -> int:
        return len(self._open)

    def add(self, records: list[Record]) -> None:
        self._open.update(dict.fromkeys(records))
        self._by_reply.clear()
        self.counts[PREPARING] += len(records)
        self.next_due, self.has_changed = min(self.next_due, *map(_deadline, records)), True

    def move(self, records: Iterable[Record], state: State) -> list[Record]:
        """Returns those that had not ended."""
        moved = self._change(records, state, _TRANSITIONS[state])
        if moved and state is WAITING:
            if len(moved) == 1:
                insort(self.waiting, moved[0], key=_rank)
            else:
                self.waiting = sorted(self.waiting + moved, key=_rank)
            self.next_due = min(self.next_due, *map(_start_by, moved))
        return moved

    def finish(self, records: Iterable[Record], ending: Ending, error: InferenceError | None = None) -> None:
        """Ends requests. A model that is running one sees that it is cancelled, and its result is dropped."""
        if not (ended := self._change(records, ENDED, None)):
            return
        for record in ended:
            del self._open[record]
            if self._by_reply:
                self._by_reply[record.envelope.reply].remove(record)
        if ending is not Ending.ANSWERED:
            for record in ended:
                record.request.is_abandoned = True
        for listener in self.on_finish:
            listener(ended, ending, error)

    def _change(self, records: Iterable[Record], state: State, allowed: set[State] | None) -> list[Record]:
        changed, counts = list(dict.fromkeys(records)), self.counts
        if ENDED in (states := list(map(_state, changed))):
            changed = [record for record in changed if record.state is not ENDED]
        for before in set(states) - {ENDED}:
            assert allowed is None or before in allowed, f"a request cannot go from {before.name} to {state.name}"
            counts[before] -= states.count(before)
        for record in changed:
            record.state = state
        if counts[WAITING] < len(self.waiting):
            self.waiting = [record for record in self.waiting if record.state is WAITING] if counts[WAITING] else []
        counts[state] += len(changed)
        self.has_changed = True
        return changed

    def note_streamed(self, record: Record) -> None:
        record.has_streamed = self.has_changed = True

    def in_state(self, state: State) -> list[Record]:
        return [record for record in self._open if record.state is state] if self.counts[state] else []

    def unanswered(self) -> list[Record]:
        """Those that a cancel or a deadline can still end."""
        return [record for record in self._open if record.state is not ANSWERING]

    def with_reply(self, reply: str) -> list[Record]:
        for record in () if self._by_reply else self._open:
            self._by_reply.setdefault(record.envelope.reply, []).append(record)
        return self._by_reply.get(reply, []).copy()

    def in_pack(self, reply: str) -> list[Record]:
        return [record for record in self._open if record.pack and record.pack.reply == reply]

    def take_due(self, now: float) -> tuple[list[Record], list[Record]]:
        """Those past their deadline, and those that have waited too long. The caller must end or move them all."""
        late, overdue, self.next_due = [], [], inf
        for record in self.unanswered():
            start_by = record.start_by if record.state is WAITING else inf
            if record.deadline <= now:
                late.append(record)
                continue
            if start_by <= now:
                overdue.append(record)
            self.next_due = min(self.next_due, record.deadline, start_by if start_by > now else inf)
        return late, overdue

    def holdings(self, can_crash: bool) -> Holdings:
        """What the supervisor vouches for. Only a request that could be run again is blamed for a crash."""
        running, waiting, answered, self.has_changed = set[str](), set[str](), set[str](), False
        started = running if can_crash else answered
        by_state = (waiting, waiting, started, started, answered)
        for (state, has_streamed), alike in groupby(self._open, _progress):
            (answered if has_streamed else by_state[state]).update(map(_ack_subject, alike))
        # A detached step has left the queue.
        answered.discard("")
        # A pack is one message, whatever its members' states.
        return Holdings(list(running), list(waiting - running - answered), list(answered - running))

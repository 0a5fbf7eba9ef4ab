"""The steps that a router holds: one queue for each sequence, in the order of the model's queue. It does no I/O.

- Only the first step of a queue is ever with an instance, so steps apply in order and never share a batch.
- Redis decides what becomes of that step. Whatever happens to it, the queue is marked and Redis is asked again.
- A step leaves its queue only on Redis's word, or while Redis is away, with its sequence noted as broken.
- A step that is cancelled or late is answered at once, and keeps its place so that it ends its sequence in order.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice, takewhile
from math import ceil, inf
from typing import Any, NamedTuple

from ...schemas.config.sequences import LONGEST_SECONDS, Reason, SequenceRule, id_in
from ...schemas.errors import Code, InferenceError, cancelled, expired, quoted

# An order is repeated this often until its step is done, in case it or the report was lost.
REMINDER_SECONDS = 1.0
_MOST_TRIES = 3
# The step that has just finished, and the next.
_STEPS_PER_TRANSACTION = 2


class Slot(NamedTuple):
    owner: str
    number: int
    generation: str


@dataclass(slots=True, eq=False)
class Step:
    # Its place in the model's queue.
    number: int
    key: str
    is_start: bool
    reply: str
    stored_at: float
    deadline: float
    # Whatever the router needs to deliver, answer and acknowledge it.
    parcel: Any = None
    is_end: bool = False
    # Its caller named no version.
    is_unpinned: bool = False
    # Its producer and number. An original needs them too: left on an old connection, it may be queued after its copy.
    origin: tuple[str, int] = ("", 0)
    # Its producer had sent it before.
    is_copy: bool = False
    slot: Slot | None = None
    remind_at: float = inf
    # When it stops waiting for a slot.
    gives_up_at: float = inf
    tries: int = 0
    was_tried: bool = False
    # Another step waits behind it, which a decoupled model's instance has to know.
    is_followed: bool = False
    is_answered: bool = False
    # Why it ends its sequence, and what its caller is told unless it turns out to have been applied.
    abort_reason: Reason | None = None
    error: InferenceError | None = None
    # Its caller takes it for failed, so its sequence ends even if it was applied.
    is_disowned: bool = False


@dataclass
class Effects:
    """The answers, acknowledgements and orders that the dispatcher is to send."""

    failures: list[tuple[Step, InferenceError]] = field(default_factory=list)
    # Steps that were applied and perhaps not answered, with the answer that Redis kept, if any.
    repeats: list[tuple[Step, str]] = field(default_factory=list)
    finished: list[Step] = field(default_factory=list)
    # By owner, in order: a step to run, or the key, generation and reason of a sequence that it no longer holds.
    orders: dict[str, list[Step | tuple[str, str, str]]] = field(default_factory=dict)
    ended: list[tuple[str, str]] = field(default_factory=list)


class SequenceQueues:
    def __init__(self, rule: SequenceRule) -> None:
        self.effects = Effects()
        # Said of an unknown sequence for which Redis has no reason.
        self.likely_reason = ""
        self.is_decoupled = False
        self._rule = rule
        self._queues: dict[str, deque[Step]] = {}
        self._by_reply: dict[str, Step] = {}
        # In the order of marking, which is the order of the backlog.
        self._marked: dict[str, None] = {}
        # Queues whose only step is done. Their next step is usually near, and one transaction then deals with both.
        self._deferred: dict[str, None] = {}
        self._unnoted: list[Step] = []

    @property
    def has_questions(self) -> bool:
        return bool(self._marked or self._unnoted)

    def __len__(self) -> int:
        return len(self._by_reply)

    def steps(self) -> list[Step]:
        return [step for queue in self._queues.values() for step in queue]

    def queue(self, key: str) -> deque[Step]:
        return self._queues.get(key) or deque()

    def take_effects(self) -> Effects:
        effects, self.effects = self.effects, Effects()
        return effects

    def add(self, step: Step) -> None:
        self._by_reply.setdefault(step.reply, step)
        if queue := self._queues.get(step.key):
            queue[-1].is_followed = True
            if self.is_decoupled and (slot := queue[-1].slot) and not queue[-1].abort_reason:
                self.effects.orders.setdefault(slot.owner, []).append(queue[-1])
            queue.append(step)
            if step.key in self._deferred:
                self._marked[step.key] = self._deferred.pop(step.key)
        else:
            self._queues[step.key] = deque([step])
            self._marked[step.key] = None

    def hear_done(self, key: str, number: int, generation: str, is_answered: bool, problem: str) -> None:
        queue = self._queues.get(key)
        if not queue or (step := queue[0]).number != number:
            return
        step.is_answered |= is_answered
        if step.slot and step.slot.generation == generation:
            step.slot, step.remind_at, step.was_tried, step.tries = None, inf, True, step.tries + 1
            can_wait = is_answered and len(queue) == 1 and not step.is_end
            (self._deferred if can_wait else self._marked)[key] = None
            if problem and (step.tries >= _MOST_TRIES or not self._rule.saves_state):
                self.abort(step, Reason.LOST, InferenceError(Code.UNAVAILABLE, f"sequence lost: {problem}"))

    def stop_deferring(self) -> None:
        self._marked |= self._deferred
        self._deferred = {}

    def abort(self, step: Step, reason: Reason, error: InferenceError) -> None:
        if step.abort_reason:
            return
        step.abort_reason, step.error = reason, error
        if reason is Reason.CANCELLED:
            self._cancel_later_steps(step)
        # A copy that was sent again may be of a step that was answered. Its producer says if it has given up.
        is_late_copy = reason is Reason.TIMED_OUT and step.is_copy and not step.is_disowned
        if self._queues[step.key][0] is step:
            # It may be running, and only Redis knows whether its result came first.
            self._marked[step.key] = None
        elif not is_late_copy:
            step.is_disowned = True
            self._fail(step, error)
            self._unnoted.append(step)

    def _cancel_later_steps(self, step: Step) -> None:
        """As in Triton, the steps that already wait behind a cancelled one end as cancelled too, in their turn."""
        queue = self._queues[step.key]
        for later in takewhile(lambda s: not (s.is_start or s.error), islice(queue, queue.index(step) + 1, None)):
            later.error = InferenceError(Code.CANCELLED, "the sequence has ended: one of its steps was cancelled")

    def disown(self, reply: str, reason: Reason) -> bool:
        """Aborts a step whose caller has given up on it. Returns whether the step is here."""
        if step := self._by_reply.get(reply):
            step.is_disowned = True
            self.abort(step, reason, cancelled() if reason is Reason.CANCELLED else expired())
        return step is not None

    def tick(self, now: float) -> float:
        """Applies deadlines and repeats overdue orders. Returns when to call it again."""
        next_time = inf
        for step in self.steps():
            if step.abort_reason or (step.is_answered and not step.slot):
                continue
            if now >= (limit := min(step.deadline, step.gives_up_at)):
                self.abort(step, Reason.TIMED_OUT, self._too_late(step))
                continue
            if step.slot and now >= step.remind_at:
                self._order(step, step.slot, now)
            next_time = min(next_time, limit, step.remind_at)
        return next_time

    def ask_again(self) -> None:
        """Marks every queue for the next transaction, after one whose outcome is unknown."""
        self._marked, self._deferred = dict.fromkeys(self._queues), {}

    def questions(self, now: float) -> list[list[Any]]:
        """The `queues` of the next transaction. Its events must go to `apply` before this is called again."""
        marked, self._marked = self._marked, {}
        return [
            [key, *[self._question(step, now) for step in islice(queue, _STEPS_PER_TRANSACTION)]]
            for key in marked
            if (queue := self._queues.get(key))
        ]

    def aborts(self) -> list[tuple[str, str, str]]:
        """The `aborts` of the next transaction: steps that failed before they reached the head of their queue."""
        steps, self._unnoted = self._unnoted, []
        return [
            (step.key, step.reply, str(step.abort_reason)) for step in steps if self._by_reply.get(step.reply) is step
        ]

    def _question(self, step: Step, now: float) -> tuple[Any, ...]:
        if step.deadline <= now and not step.is_answered:
            self.abort(step, Reason.TIMED_OUT, self._too_late(step))
        left = ceil(1000 * min(max(step.deadline - now, 0), LONGEST_SECONDS))
        return (
            *(step.number, step.is_start, left, step.abort_reason.value if step.abort_reason else "", step.was_tried),
            *(step.reply, step.is_disowned, not step.is_answered, *step.origin, step.is_unpinned),
        )

    def apply(self, events: list[list[Any]], now: float) -> float:
        """Applies a transaction's events. Returns the earliest time at which `tick` has more to do than before."""
        unsettled: dict[str, None] = {}
        next_time = inf
        for kind, key, *details in events:
            unsettled[key] = None
            if kind == "ended":
                self._note_end(key, *details)
            elif kind in ("run", "wait"):
                del unsettled[key]
                step = self._queues[key][0]
                step.was_tried = False
                if kind == "wait":
                    step.slot, step.gives_up_at = None, step.stored_at + self._rule.backlog_seconds
                elif not step.abort_reason:
                    step.gives_up_at = inf
                    self._order(step, Slot(*details), now)
                if step.abort_reason:
                    # It was aborted while Redis was deciding.
                    unsettled[key] = None
                next_time = min(next_time, step.gives_up_at, step.remind_at)
            elif kind != "placed":
                self._settle(self._pop(key), kind, details)
        self._marked.update((key, None) for key in unsettled if key in self._queues)
        return next_time

    def _note_end(self, key: str, reason: str, owner: str, generation: str) -> None:
        self.effects.ended.append((key, reason))
        if owner:
            self.effects.orders.setdefault(owner, []).append((key, generation, reason))
        if queue := self._queues.get(key):
            queue[0].slot, queue[0].remind_at, queue[0].was_tried = None, inf, False

    def _settle(self, step: Step, kind: str, details: list[Any]) -> None:
        if kind == "applied":
            if not step.is_answered:
                self.effects.repeats.append((step, details[0]))
        elif kind == "full":
            message = f"every slot of model '{self._rule.model}' is taken, and {self._rule.backlog_size} sequences wait"
            self._fail(step, InferenceError(Code.RESOURCE_EXHAUSTED, message))
        elif kind == "dropped":
            self._fail(step, step.error or (cancelled() if details[0] == Reason.CANCELLED else expired()))
        else:
            self._fail(step, step.error or self._rule.not_started(step.key, details[0] or self.likely_reason))

    def fail_unsent(self, error: InferenceError) -> list[str]:
        """Fails the waiting steps while Redis is away. Returns their sequences, to be ended when it is back."""
        broken = []
        for key, queue in list(self._queues.items()):
            first = queue[0]
            # One that is running will be reported, and one that has been answered only needs Redis's word.
            if not first.abort_reason and (first.slot or (first.is_answered and len(queue) == 1)):
                continue
            broken.append(key)
            while key in self._queues:
                self._fail(self._pop(key), error)
        self._marked = {}
        return broken

    def _too_late(self, step: Step) -> InferenceError:
        if step.gives_up_at == inf:
            return expired()
        message = f"Request timeout expired while sequence {quoted(id_in(step.key))} waited for a free slot"
        return InferenceError(Code.DEADLINE_EXCEEDED, message)

    def _order(self, step: Step, slot: Slot, now: float) -> None:
        step.slot, step.remind_at = slot, now + REMINDER_SECONDS
        self.effects.orders.setdefault(slot.owner, []).append(step)

    def _fail(self, step: Step, error: InferenceError) -> None:
        if not step.is_answered:
            step.is_answered = True
            self.effects.failures.append((step, error))

    def _pop(self, key: str) -> Step:
        step = self._queues[key].popleft()
        if not self._queues[key]:
            del self._queues[key]
        if self._by_reply.get(step.reply) is step:
            del self._by_reply[step.reply]
        self.effects.finished.append(step)
        return step

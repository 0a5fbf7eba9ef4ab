"""The steps that a router holds: one queue for each sequence, in the order of the model's queue. It does no I/O.

- Only the first step of a queue is ever with an instance, so steps apply in order and never share a batch.
- A step that simply follows one that was applied goes straight to the same slot. If the sequence has ended or moved
  meanwhile, Redis refuses its commit.
- Redis decides what becomes of any other. Whatever happens to it, the queue is marked and Redis is asked again.
- A step is acknowledged only after a transaction, or while Redis is away, with its sequence noted as broken.
- A step that is cancelled or late is answered at once, and keeps its place so that it ends its sequence in order.
"""

from collections import deque
from collections.abc import Container
from itertools import islice, takewhile
from math import ceil, inf
from typing import Any

from ...schemas.config.sequences import LONGEST_SECONDS, Reason, SequenceRule, id_in
from ...schemas.errors import Code, InferenceError, cancelled, expired, quoted
from .steps import Effects, Slot, Step

# An order is repeated this often until its step is done, in case it or the report was lost.
REMINDER_SECONDS = 1.0
_MOST_TRIES = 3
# The step that has just finished, and the next.
_STEPS_PER_TRANSACTION = 2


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
        # Queues with a new first step, and those that the transaction under way asks about.
        self._fresh: list[str] = []
        self._asked: Container[str] = ()
        # For sequences whose latest step was applied: its slot, and by producer the number of the last one applied.
        self._going: dict[str, tuple[Slot, dict[str, int]]] = {}
        # Steps that were applied and answered, of which the transaction under way confirms the first so many.
        self.applied: list[Step] = []
        self._confirming = 0
        self._is_reaping = False
        self._unnoted: list[Step] = []
        # Direct steps that take long, so that their sequences' deadlines in Redis have to be put off.
        self._slow: list[Step] = []

    @property
    def has_questions(self) -> bool:
        return bool(self._marked or self._unnoted or self._slow)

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
        else:
            self._queues[step.key] = deque((step,))
            self._fresh.append(step.key)

    def advance(self, now: float) -> None:
        """Orders the new first steps that need no decision, and marks the others."""
        fresh, self._fresh = self._fresh, []
        for key in fresh:
            if not (queue := self._queues.get(key)):
                continue
            step, going = queue[0], self._going.get(key)
            is_usual = not (step.is_start or step.is_copy or step.abort_reason or self._is_reaping)
            if going and is_usual and now < step.deadline and going[1].get(step.origin[0], inf) < step.origin[1]:
                step.is_direct = True
                self._order(step, going[0], now)
            else:
                self._marked[key] = None

    def forget_slot(self, key: str) -> None:
        """Leaves the sequence's next step to Redis."""
        self._going.pop(key, None)

    def hear_done(self, key: str, number: int, generation: str, is_answered: bool, problem: str, goes_on: bool) -> None:
        """`goes_on` says that the step was committed, and has not ended its sequence."""
        queue = self._queues.get(key)
        if not queue or (step := queue[0]).number != number:
            return
        step.is_answered |= is_answered
        if not step.slot or step.slot.generation != generation:
            return
        if goes_on and not step.abort_reason and key not in self._asked:
            if not (going := self._going.get(key)) or going[0] is not step.slot:
                going = self._going[key] = (step.slot, going[1] if going else {})
            going[1][step.origin[0]] = step.origin[1]
            self.applied.append(self._pop(key))
            if queue:
                self._fresh.append(key)
            return
        self.forget_slot(key)
        step.slot, step.remind_at, step.was_tried, step.tries = None, inf, True, step.tries + 1
        self._marked[key] = None
        if problem and (step.tries >= _MOST_TRIES or not self._rule.saves_state):
            self.abort(step, Reason.LOST, InferenceError(Code.UNAVAILABLE, f"sequence lost: {problem}"))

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
                self._slow += [step] * step.is_direct
            next_time = min(next_time, limit, step.remind_at)
        return next_time

    def ask_again(self) -> None:
        """Marks every queue for the next transaction, after one whose outcome is unknown."""
        self._marked, self._going = dict.fromkeys(self._queues), {}

    def questions(self, now: float, *, reaps: bool) -> dict[str, list[Any]]:
        """Fields for the next transaction. Its events must go to `apply`, or else `ask_again` has to be called."""
        # A sequence that it is about to reap must not get a step meanwhile.
        self._is_reaping, self._confirming = reaps, len(self.applied)
        self.advance(now)
        self._asked = marked = self._marked
        self._marked = {}
        queues = [
            [key, *[self._question(step, now) for step in islice(queue, _STEPS_PER_TRANSACTION)]]
            for key in marked
            if (queue := self._queues.get(key))
        ]
        return {"progress": self._progress(now), "queues": queues, "aborts": self._aborts()}

    def _progress(self, now: float) -> list[tuple[str, int, int]]:
        """For each sequence that has gone on without Redis: its last applied step, and the time that its next has."""
        numbers, left = {step.key: step.number for step in self.applied}, dict[str, int]()
        for step in [queue[0] for queue in self._queues.values()] if self._is_reaping else self._slow:
            if step.is_direct and not step.is_answered:
                step.is_direct, left[step.key] = False, _milliseconds_left(step, now)
        self._slow = []
        return [(key, numbers.get(key, 0), left.get(key, 0)) for key in numbers | left]

    def _aborts(self) -> list[tuple[str, str, str]]:
        """The steps that failed before they reached the head of their queue."""
        steps, self._unnoted = self._unnoted, []
        return [
            (step.key, step.reply, str(step.abort_reason)) for step in steps if self._by_reply.get(step.reply) is step
        ]

    def _question(self, step: Step, now: float) -> tuple[Any, ...]:
        if step.deadline <= now and not step.is_answered:
            self.abort(step, Reason.TIMED_OUT, self._too_late(step))
        left = _milliseconds_left(step, now)
        return (
            *(step.number, step.is_start, left, step.abort_reason.value if step.abort_reason else "", step.was_tried),
            *(step.reply, step.is_disowned, not step.is_answered, *step.origin, step.is_unpinned),
        )

    def apply(self, events: list[list[Any]], now: float) -> float:
        """Applies a transaction's events. Returns the earliest time at which `tick` has more to do than before."""
        self.effects.finished += self.applied[: self._confirming]
        del self.applied[: self._confirming]
        self._asked, self._is_reaping, self._confirming = (), False, 0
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
        self.forget_slot(key)
        self.effects.ended.append((key, reason))
        if owner:
            self.effects.orders.setdefault(owner, []).append((key, generation, reason))
        if queue := self._queues.get(key):
            queue[0].slot, queue[0].remind_at, queue[0].was_tried = None, inf, False

    def _settle(self, step: Step, kind: str, details: list[Any]) -> None:
        self.forget_slot(step.key)
        self.effects.finished.append(step)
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
                self.effects.finished.append(step := self._pop(key))
                self._fail(step, error)
        self._marked, self._going, self._slow = {}, {}, []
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
        step = (queue := self._queues[key]).popleft()
        if not queue:
            del self._queues[key]
        if self._by_reply.get(step.reply) is step:
            del self._by_reply[step.reply]
        return step


def _milliseconds_left(step: Step, now: float) -> int:
    return ceil(1000 * min(max(step.deadline - now, 0), LONGEST_SECONDS))

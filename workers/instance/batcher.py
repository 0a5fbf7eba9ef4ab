"""An instance's loop: take requests in, form a batch, hand it to the model's thread, answer.

Every event only changes state and asks for a `_step`, which applies the policies to the state as a whole.
"""

import asyncio
import bisect
import time
from collections.abc import Callable
from math import inf
from operator import attrgetter
from typing import Any

from ...runtime.alarm import Alarm
from ...runtime.nats.bus import Bus, retry
from ...runtime.process import wait_for_event
from ...runtime.telemetry import stats
from ...scheduler.policy.admission import latest_start
from ...scheduler.policy.batching import BatchRule, Start, Wait, plan
from ...scheduler.policy.costs import Costs
from ...schemas.errors import Code, InferenceError, expired
from ...schemas.wire.messages import Request
from ..launch import Launch
from ..ledger import CAPACITY, Holdings, Ledger
from ..model.loaded import Model
from ..model.outcomes import Execution, Pending
from ..model.response_queue import ResponseQueue
from .intake import Intake
from .record import Record
from .responder import Responder
from .self_check import SelfCheck
from .slow_requests import SlowRequestSampler
from .streams import Streams

# For the model's thread: a batch, or anything else that the model must do between batches.
Work = list[Request] | Callable[[], None]

_TICKET_GRACE_SECONDS = 5.0
_CAPACITY_SECONDS = 0.1
# Of requests that have outlived their batch.
_MOST_OPEN, _MOST_OPEN_BYTES = 1024, 512 << 20
_rank = attrgetter("priority", "stored_at")


class Batcher:
    """A subclass brings the requests."""

    def __init__(
        self,
        bus: Bus,
        launch: Launch,
        model: Model,
        ledger: Ledger,
        execute: Callable[[Work], None],
        responder: Responder,
    ) -> None:
        """`execute` starts work on the model's thread, and `finish` is called with what came of a batch."""
        self._bus, self._launch, self._ledger, self._execute = bus, launch, ledger, execute
        self._loop = asyncio.get_running_loop()
        self._rule = BatchRule.of(model.config)
        self._costs = Costs(self._rule.max_rows)
        self._told_capacity_at, self._capacity_is_due = 0.0, False
        self._responder = responder
        self._intake = Intake(bus, launch.spec, model, responder, ledger.stats, self._enqueue, self._wake)
        self._model, self._self_check = model, SelfCheck(model, ledger, self._holdings)
        self._streams = Streams(bus, launch, model, responder, ledger.stats, self._wake, self._self_check.observe)
        model.host.serve_response_queues(self._hear_output)
        model.host.open_records = lambda: [*self._running, *self._streams.records]
        model.host.running_records = lambda: self._running
        self._sampler = responder.sampler = SlowRequestSampler(model.host, ledger.stats, model.host.open_records)
        self._batch_started = 0.0
        self._waiting: list[Record] = []
        # One batch, or on a GPU up to two.
        self._running: list[Record] = []
        self._next_step, self._next_expiry = Alarm(self._step), Alarm(self._expire)
        self._step_is_due = self._is_draining = False
        self._changed = asyncio.Event()

    async def start(self) -> dict[str, Any]:
        """Returns what the catalog has to say about this instance."""
        await self._responder.tickets.start()
        await self._streams.start()
        await retry(self._intake.clock.measure, "read the broker's clock")
        self._wake()
        return {}

    def hear_from_supervisor(self, is_alone: bool, quarantined: list[str], is_paused: bool, **_: Any) -> None:
        self._intake.quarantined = set(quarantined)

    async def drain(self) -> None:
        """Finish what has started, and hand back the rest."""
        self._is_draining = True
        for record in self._intake.fetching:
            self._responder.hand_back(record)
        self._step()
        while self._running or self._streams or self._responder.answered_by_ticket or self._streams.unfetched:
            if not await self._next_change(None if self._running or self._streams else _TICKET_GRACE_SECONDS):
                return

    async def _next_change(self, patience: float | None) -> bool:
        self._changed.clear()
        return await wait_for_event(self._changed, patience)

    def finish(self, executions: list[Execution]) -> None:
        outcomes = [outcome for execution in executions for outcome in execution.outcomes]
        count = len(outcomes)
        self._self_check.observe(self._running[:count], outcomes)
        records, self._running = self._running[:count], self._running[count:]
        batch = records
        for execution in executions:
            self._ledger.stats.row[stats.OUT_OF_MEMORY] += execution.ran_out
            answered, records = records[: len(execution.outcomes)], records[len(execution.outcomes) :]
            if self._model.host.has_response_queues and any(record.request.response_queue for record in answered):
                self._go_on_with(answered, execution)
                continue
            if len(executions) == 1 and not execution.has_raised:
                self._learn(answered, execution)
            self._responder.answer(answered, execution)
        # The rest is done while the answers travel.
        self._bus.send_now()
        self._sampler.batch_ends(batch, executions)
        if self._capacity_is_due:
            self._ledger.vitals[CAPACITY], self._capacity_is_due = self._costs.requests_per_second, False
        self._step()

    def _go_on_with(self, batch: list[Record], execution: Execution) -> None:
        """For a batch in which the model has used response queues."""
        rows = 0 if self._model.only_forwards else sum([record.rows for record in batch])
        if rows:
            self._streams.count_batch(rows, execution)
        for record, outcome in zip(batch, execution.outcomes, strict=True):
            if isinstance(outcome, Pending):
                self._streams.adopt(record, execution.started, rows, is_in_model=outcome is Pending.AGAIN)
                if outcome is Pending.AGAIN and not record.is_ended:
                    self._go_again(record)
            else:
                if record.request.response_queue:
                    record.request.response_queue.close()
                self._responder.answer([record], execution._replace(outcomes=[outcome], batch_rows=rows))
        # Work that outlives its batch has a cost that the batch does not show.
        if rows and not execution.has_raised and all(record.is_ended for record in batch):
            self._learn(batch, execution)

    def _go_again(self, record: Record) -> None:
        message = f"model '{self._launch.spec.name}' rescheduled a request, which needs iterative_sequence"
        self._responder.fail(record, InferenceError(Code.INVALID_ARGUMENT, message))

    def _hear_output(self, response_queue: ResponseQueue) -> None:
        if self._streams.has(response_queue):
            self._streams.advance(response_queue)
        elif record := next(
            (record for record in self._running if record.request.response_queue is response_queue), None
        ):
            self._streams.adopt(
                record, self._batch_started, sum([record.rows for record in self._running]), is_in_model=True
            )
        else:
            response_queue.close()

    def _learn(self, batch: list[Record], execution: Execution) -> None:
        if any(record.request.is_abandoned for record in batch):
            # A model may have cut its work short.
            return
        now = execution.scattered
        self._costs.learn(self._held_rows(batch), len(batch), now - execution.started, now)
        if now - self._told_capacity_at > _CAPACITY_SECONDS or not self._waiting:
            self._told_capacity_at, self._capacity_is_due = now, True

    def _is_full(self) -> bool:
        """Whether so many requests have outlived their batch that no more should be taken."""
        if len(self._streams) < 2:
            return False
        return len(self._streams) >= _MOST_OPEN or self._streams.input_bytes >= _MOST_OPEN_BYTES

    def _held_rows(self, records: list[Record]) -> int:
        return sum([record.rows for record in records]) if self._rule.joins else len(records)

    def _enqueue(self, records: list[Record]) -> None:
        """The records come from one message."""
        waiting, first = self._waiting, records[0]
        place = len(waiting)
        if waiting and _rank(waiting[-1]) > _rank(first):
            place = bisect.bisect(waiting, _rank(first), key=_rank)
        waiting[place:place] = records
        self._next_expiry.set(min(first.deadline, first.start_by))

    def _wake(self) -> None:
        if not self._step_is_due:
            self._step_is_due = True
            self._loop.call_soon(self._step)

    def _step(self) -> None:
        self._step_is_due = False
        if (now := time.monotonic()) >= self._next_expiry.when:
            self._expire()
        if self._streams:
            self._streams.forget_the_ended()
        if link := self._model.host.link:
            link.cancel_orphans()
        if self._is_draining:
            self._hand_back_waiting()
        else:
            self._advance(now)
        self._changed.set()
        self._ledger.write(self._holdings())

    def _holdings(self) -> Holdings:
        started, answered = self._running, list(self._responder.answered_by_ticket)
        if self._streams or self._model.only_forwards:
            started = [*started, *self._streams.records]
            # Only a request that can be run again is worth suspecting of a crash.
            answered += {
                record
                for record in started
                if not record.is_ended and (record.has_streamed or self._model.only_forwards)
            }
            started = [record for record in started if not (record.has_streamed or self._model.only_forwards)]
        return Holdings(
            list({record.ack_subject for record in started if not record.is_ended}),
            list({record.ack_subject for record in (*self._waiting, *self._intake.fetching)}),
            [record.ack_subject for record in answered],
        )

    def _advance(self, now: float) -> None:
        if self._waiting and not self._running:
            self._start_batch(now, self._rule)

    def _start_batch(self, now: float, rule: BatchRule) -> float | None:
        """Returns the end of the delay window, if the requests are to wait for it."""
        if self._streams and self._waits_for_suspect():
            return None
        closes_at = inf
        if rule.window:
            rows = self._held_rows(self._waiting)
            closes_at = latest_start(self._costs, rows, min(self._waiting, key=attrgetter("deadline")))
            # A queue policy must not refuse a request that only the window is keeping.
            closes_at = min(closes_at, *[record.start_by / 2 + record.stored_at / 2 for record in self._waiting])
        decision = self._plan(rule, now, closes_at)
        if isinstance(decision, Wait):
            self._sampler.window_opens(now)
            self._next_step.set(decision.until)
            return decision.until
        batch = decision.batch
        if batch[-1] is self._waiting[len(batch) - 1]:
            del self._waiting[: len(batch)]
        else:
            taken = set(batch)
            self._waiting = [record for record in self._waiting if record not in taken]
        self._run(batch)
        return None

    def _plan(self, rule: BatchRule, now: float, closes_at: float) -> Start[Record] | Wait:
        return plan(self._waiting, rule, now, closes_at)

    def _waits_for_suspect(self) -> bool:
        """A suspect runs alone until it has sent something."""
        unproven = [record for record in self._streams.records if not record.has_streamed]
        return bool(unproven) and any(record.is_quarantined for record in (self._waiting[0], *unproven))

    def _run(self, batch: list[Record]) -> None:
        requests = self._requests_for(batch)
        self._running, self._batch_started = self._running + batch, time.monotonic()
        self._sampler.batch_starts(batch, self._batch_started)
        self._run_on_model_thread(requests)

    def _requests_for(self, batch: list[Record]) -> list[Request]:
        """Called once for each batch, as it starts. It may reorder the batch."""
        return [record.request for record in batch]

    def _run_on_model_thread(self, work: Work) -> None:
        # By then the ledger says what is running.
        self._loop.call_soon(self._start_work, work)

    def _start_work(self, work: Work) -> None:
        # Before the model can take the interpreter.
        self._bus.send_now()
        self._execute(work)

    def _hand_back_waiting(self) -> None:
        for record in self._waiting:
            self._responder.hand_back(record)
        self._waiting = []

    def _expire(self) -> None:
        now = time.monotonic()
        self._end_where(lambda record: record.deadline <= now, expired)
        if overdue := [record for record in self._waiting if record.start_by <= now]:
            self._waiting = [record for record in self._waiting if record.start_by > now]
            for record in overdue:
                self._has_waited_too_long(record)
            self._wake()
        self._next_expiry.clear()
        self._next_expiry.set(
            min(
                [
                    inf,
                    *[record.deadline for record in self._open_records()],
                    *[record.start_by for record in self._waiting],
                ]
            )
        )

    def _has_waited_too_long(self, record: Record) -> None:
        self._responder.fail(record, expired())

    def _open_records(self) -> list[Record]:
        records = (*self._waiting, *self._running, *self._intake.fetching, *self._streams.records)
        return [record for record in (dict.fromkeys(records) if self._streams else records) if not record.is_ended]

    def _end_where(self, applies: Callable[[Record], bool], error: Callable[[], InferenceError] | None) -> None:
        """A running request is answered at once too; the model is told, and its result is dropped.

        With no `error`, the requests have been answered by someone else.
        """
        if ended := list(filter(applies, self._open_records())):
            for record in ended:
                self._responder.fail(record, error()) if error else self._responder.drop(record)
            self._waiting = [record for record in self._waiting if not record.is_ended]
            self._wake()

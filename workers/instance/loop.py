"""An instance's loop, which is the same for every kind of model. `assembly.py` gives it its parts.

    source -> stages -> request table -> batch policy -> model -> replies

Every event only changes the table and asks for a step, which applies the policy to the table as a whole.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from math import inf
from typing import Any, Protocol

from msgspec import Struct

from ...runtime.alarm import Alarm
from ...runtime.process import wait_for_event
from ...runtime.telemetry import stats
from ...schemas.errors import Code, InferenceError, expired
from ...schemas.wire.messages import Request
from ..ledger import Holdings, Ledger
from ..model.loaded import Model
from ..model.outcomes import Execution, Pending
from ..model.response_queue import ResponseQueue
from .monitoring.self_check import SelfCheck
from .permit import Permit
from .record import ANSWERING, PREPARING, RUNNING, STREAMING, Record
from .replies import Replies
from .streams import Streams
from .table import Ending, RequestTable

# For the model's thread: a batch, or anything else that the model must do between batches.
Work = list[Request] | Callable[[], None]
# Takes requests of one form, oldest first, and passes each on, at once or later, or else ends it.
Stage = Callable[[list[Record]], object]

_TICKET_GRACE_SECONDS = 5.0
# The event loop's timers may ring this early.
_TIMER_GRAIN_SECONDS = 0.001


class Briefing(Struct):
    """What a supervisor tells its instance about the fleet."""

    is_alone: bool = True
    # Deliveries that were running when an instance died.
    quarantined: frozenset[str] = frozenset()
    is_paused: bool = False
    # None while the version does not serve.
    is_newest: bool | None = None
    fate: str = ""
    ready_peers: int = 0


class Source(Protocol):
    """Brings requests."""

    async def start(self) -> dict[str, Any]:
        """Returns what the catalog has to say about this instance."""
        ...

    async def stop(self) -> None: ...

    def take_overdue(self, records: list[Record]) -> None:
        """Ends or moves requests that have waited for longer than they may."""


class BatchPolicy(Protocol):
    """Decides which requests run, and when the source asks for more."""

    def advance(self, now: float) -> None: ...

    def batch_ended(self, batch: list[Record], executions: list[Execution]) -> None:
        """Called before the batch is answered. It may drop outcomes that belong to no request."""


class Loop:
    source: Source
    policy: BatchPolicy

    def __init__(
        self, model: Model, ledger: Ledger, table: RequestTable, replies: Replies, execute: Callable[[Work], None]
    ) -> None:
        """`execute` starts work on the model's thread, and `end_batch` is called with what came of a batch."""
        self.model, self.ledger, self.table, self.replies, host = model, ledger, table, replies, model.host
        self.bus, self.launch, self.briefing = host.bus, host.launch, Briefing()
        # The batches that the model has: one, or on a GPU up to two. Their requests may have ended meanwhile.
        self.batches = deque[list[Record]]()
        # For the parts that only some models have.
        self.on_start: list[Callable[[], Awaitable[None]]] = []
        self.on_briefing: list[Callable[[], None]] = []
        self.on_step: list[Callable[[float], None]] = []
        self.on_reschedule: Callable[[Record], None] = self._refuse_to_reschedule
        self.permit: Permit | None = None
        self.next_step, self._next_due = Alarm(self._step), Alarm(self._step)
        self.is_draining = self._step_is_due = self._is_executing = False
        self.meter = replies.meter
        self._self_check = SelfCheck(model, ledger, self._holdings)
        self.streams = Streams(model, table, replies, self.wake, self._self_check.observe)
        self.execute, self._to_execute = execute, deque[Work]()
        self._call_soon, self._changed = asyncio.get_running_loop().call_soon, asyncio.Event()
        self._batch_started = 0.0
        table.on_finish.append(self._follow_endings)
        host.serve_response_queues(self._hear_output)
        host.running_records = lambda: [record for batch in self.batches for record in batch]
        host.open_records = lambda: host.running_records() + table.in_state(STREAMING)

    async def start(self) -> dict[str, Any]:
        await self.replies.tickets.start()
        await self.streams.start()
        for start in self.on_start:
            await start()
        report = await self.source.start()
        self.wake()
        return report

    def follow(self, briefing: Briefing) -> None:
        self.briefing = briefing
        for listener in self.on_briefing:
            listener()
        self._changed.set()

    async def drain(self) -> None:
        """Finishes what has started, and hands back the rest."""
        await self.source.stop()
        self.is_draining = True
        self._step()
        while self.batches or self.table or self.replies.tickets:
            is_working = self.batches or len(self.table) > self.table.counts[ANSWERING]
            if not await self.next_change(None if is_working else _TICKET_GRACE_SECONDS):
                break
        self.replies.send_last_acknowledgement()
        self.ledger.write(self._holdings())
        self.meter.close()
        self.replies.sampler.close()

    async def next_change(self, patience: float | None = None) -> bool:
        self._changed.clear()
        return await wait_for_event(self._changed, patience)

    def wake(self) -> None:
        """Asks for a step, once the events at hand have all been heard."""
        if not self._step_is_due:
            self._step_is_due = True
            self._call_soon(self._step)

    def _step(self) -> None:
        self._step_is_due, table, now = False, self.table, time.monotonic()
        if now >= table.next_due:
            late, overdue = table.take_due(now)
            self.replies.fail(late, expired())
            self.source.take_overdue(overdue)
        if self.is_draining:
            table.finish(table.in_state(PREPARING) + table.waiting, Ending.HANDED_BACK)
        self.policy.advance(now)
        for listener in self.on_step:
            listener(now)
        if self.replies.unacknowledged and now >= self.replies.acknowledge_at - _TIMER_GRAIN_SECONDS:
            self.replies.send_last_acknowledgement()
        self._next_due.set(min(table.next_due, self.replies.acknowledge_at if self.replies.unacknowledged else inf))
        self._changed.set()
        if table.has_changed:
            self.ledger.write(self._holdings())
        # Only now, when the ledger says what is running and the rest has been sent: the model may keep the interpreter.
        self.bus.send_now()
        # An ensemble's batch ends within `execute`, and the step that follows it must not start the next from there.
        if not self._is_executing:
            self._is_executing = True
            while self._to_execute:
                self.execute(self._to_execute.popleft())
            self._is_executing = False

    def _holdings(self) -> Holdings:
        holdings = self.table.holdings(can_crash=not self.model.only_forwards)
        if record := self.replies.unacknowledged:
            # Or the queue's depth would count it.
            holdings.answered.append(record.ack_subject)
        return holdings

    def _follow_endings(self, _records: list[Record], ending: Ending, _error: object) -> None:
        if ending is not Ending.ANSWERED and (link := self.model.host.link):
            link.cancel_orphans()
        self.wake()

    def start_batch(self, batch: list[Record], requests: list[Request] | None = None) -> None:
        """For a policy, during a step. `requests` are what the model gets, if not simply the batch's."""
        self.replies.send_last_acknowledgement()
        self.table.move(batch, RUNNING)
        self.batches.append(batch)
        self._batch_started = time.monotonic()
        self.replies.sampler.batch_starts(batch, self._batch_started)
        self._to_execute.append(requests or [record.request for record in batch])

    def run_between_batches(self, work: Callable[[], None]) -> None:
        self._to_execute.append(work)
        self.wake()

    def end_batch(self, executions: list[Execution]) -> None:
        """There are several executions if the batch raised, and was run again in parts."""
        self._step_is_due, batch = True, self.batches[0]
        self.policy.batch_ended(batch, executions)
        if not self.model.only_forwards:
            self.meter.count_batch(batch, executions, self._batch_started)
        self._self_check.observe(batch, [outcome for execution in executions for outcome in execution.outcomes])
        self.batches.popleft()
        rest = batch
        for execution in executions:
            self.ledger.stats.row[stats.OUT_OF_MEMORY] += execution.ran_out
            part, rest = rest[: len(execution.outcomes)], rest[len(execution.outcomes) :]
            if self.model.host.has_response_queues and any(record.request.response_queue for record in part):
                self._go_on_with(part, execution)
            elif part and execution.outcomes[0] is Pending.LATER:
                self.streams.keep_open(self.table.move(part, STREAMING))
            elif part:
                self.replies.answer(part, execution)
        # The rest is done while the answers travel.
        self.bus.send_now()
        self.replies.sampler.batch_ends(batch, executions)
        self._step()

    def _go_on_with(self, batch: list[Record], execution: Execution) -> None:
        """Ends a batch in which the model has used response queues."""
        rows = 0 if self.model.only_forwards else sum([record.rows for record in batch])
        if rows:
            self.streams.count_batch(rows, execution)
        for record, outcome in zip(batch, execution.outcomes, strict=True):
            if not isinstance(outcome, Pending):
                self.streams.close(record)
                self.replies.answer([record], execution._replace(outcomes=[outcome], batch_rows=rows))
            elif record.state is RUNNING:
                self.table.move([record], STREAMING)
                self.streams.follow(record, execution.started, rows, is_in_model=outcome is Pending.AGAIN)
                if outcome is Pending.AGAIN and record.state is STREAMING:
                    self.on_reschedule(record)
            else:
                self.streams.close(record)

    def _refuse_to_reschedule(self, record: Record) -> None:
        message = f"model '{self.launch.spec.name}' rescheduled a request, which needs iterative_sequence"
        self.replies.fail([record], InferenceError(Code.INVALID_ARGUMENT, message))

    def _hear_output(self, queue: ResponseQueue) -> None:
        if self.streams.advance(queue):
            return
        running = self.model.host.running_records()
        if record := next((r for r in running if r.request.response_queue is queue and r.state is RUNNING), None):
            self.streams.follow(record, self._batch_started, sum([r.rows for r in running]), is_in_model=True)
        else:
            queue.close()

    def waits_for_quarantined(self) -> bool:
        """Whether the first waiting request must wait on: one in quarantine runs alone until it has sent something."""
        unproven = [record for record in self.table.in_state(STREAMING) if not record.has_streamed]
        return bool(unproven) and any(record.is_quarantined for record in (self.table.waiting[0], *unproven))

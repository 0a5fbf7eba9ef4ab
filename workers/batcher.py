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

from ..runtime.alarm import Alarm
from ..runtime.bus import Bus, retry
from ..runtime.process import wait_for_event
from ..scheduler.admission import latest_start
from ..scheduler.batching import BatchRule, Wait, plan
from ..scheduler.costs import Costs
from ..schemas.errors import InferenceError, expired
from ..schemas.messages import Request
from .intake import Intake
from .job import Job
from .launch import Launch
from .ledger import CAPACITY, Holdings, Ledger
from .model import Execution, Model
from .responder import Responder

# For the model's thread: a batch, or anything else that the model must do between batches.
Work = list[Request] | Callable[[], None]

_TICKET_GRACE_SECONDS = 5.0
_CAPACITY_SECONDS = 0.1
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
        self._told_capacity_at = 0.0
        self._responder = responder
        self._intake = Intake(bus, launch.spec, model, responder, ledger.stats, self._enqueue, self._wake)
        self._waiting: list[Job] = []
        self._running: list[Job] = []
        self._next_step, self._next_expiry = Alarm(self._step), Alarm(self._expire)
        self._step_is_due = self._is_draining = False
        self._changed = asyncio.Event()

    async def start(self) -> dict[str, Any]:
        """Returns what the catalog has to say about this instance."""
        await self._responder.tickets.start()
        await retry(self._intake.clock.measure, "read the broker's clock")
        self._wake()
        return {}

    def hear_from_supervisor(self, is_alone: bool, suspects: list[str], is_paused: bool, **_: Any) -> None:
        self._intake.suspects = set(suspects)

    async def drain(self) -> None:
        """Finish what has started, and hand back the rest."""
        self._is_draining = True
        for job in self._intake.fetching:
            self._responder.hand_back(job)
        self._step()
        while self._running or self._responder.answered_by_ticket:
            if not await self._next_change(None if self._running else _TICKET_GRACE_SECONDS):
                return

    async def _next_change(self, patience: float | None) -> bool:
        self._changed.clear()
        return await wait_for_event(self._changed, patience)

    def finish(self, executions: list[Execution]) -> None:
        jobs, self._running = self._running, []
        if len(executions) == 1 and not executions[0].has_raised:
            self._learn(jobs, executions[0])
        for execution in executions:
            answered, jobs = jobs[: len(execution.outcomes)], jobs[len(execution.outcomes) :]
            self._responder.answer(answered, execution)
        self._step()

    def _learn(self, batch: list[Job], execution: Execution) -> None:
        if any(job.is_ended for job in batch):
            # A model may have cut its work short.
            return
        now = execution.scattered
        self._costs.learn(self._held_rows(batch), len(batch), now - execution.started, now)
        if now - self._told_capacity_at > _CAPACITY_SECONDS or not self._waiting:
            self._ledger.vitals[CAPACITY], self._told_capacity_at = self._costs.requests_per_second, now

    def _is_full(self) -> bool:
        """Whether so many requests have outlived their batch that no more should be taken."""
        return False

    def _held_rows(self, jobs: list[Job]) -> int:
        return sum([job.rows for job in jobs]) if self._rule.joins else len(jobs)

    def _enqueue(self, jobs: list[Job]) -> None:
        """The jobs come from one message."""
        waiting, first = self._waiting, jobs[0]
        place = len(waiting)
        if waiting and _rank(waiting[-1]) > _rank(first):
            place = bisect.bisect(waiting, _rank(first), key=_rank)
        waiting[place:place] = jobs
        self._next_expiry.set(min(first.deadline, first.start_by))

    def _wake(self) -> None:
        if not self._step_is_due:
            self._step_is_due = True
            self._loop.call_soon(self._step)

    def _step(self) -> None:
        self._step_is_due = False
        if (now := time.monotonic()) >= self._next_expiry.when:
            self._expire()
        if self._is_draining:
            self._hand_back_waiting()
        else:
            self._advance(now)
        self._changed.set()
        self._ledger.write(
            Holdings(
                list({job.ack_subject for job in self._running if not job.is_ended}),
                list({job.ack_subject for job in (*self._waiting, *self._intake.fetching)}),
                [job.ack_subject for job in self._responder.answered_by_ticket],
            )
        )

    def _advance(self, now: float) -> None:
        if self._waiting and not self._running:
            self._start_batch(now, self._rule)

    def _start_batch(self, now: float, rule: BatchRule) -> float | None:
        """Returns the end of the delay window, if the requests are to wait for it."""
        closes_at = inf
        if rule.window:
            rows = self._held_rows(self._waiting)
            closes_at = latest_start(self._costs, rows, min(self._waiting, key=attrgetter("deadline")))
            # A queue policy must not refuse a request that only the window is keeping.
            closes_at = min(closes_at, *[job.start_by / 2 + job.stored_at / 2 for job in self._waiting])
        decision = plan(self._waiting, rule, now, closes_at)
        if isinstance(decision, Wait):
            self._next_step.set(decision.until)
            return decision.until
        self._running = batch = decision.batch
        if batch[-1] is self._waiting[len(batch) - 1]:
            del self._waiting[: len(batch)]
        else:
            taken = set(batch)
            self._waiting = [job for job in self._waiting if job not in taken]
        self._run_on_model_thread(self._requests_for(batch))
        return None

    def _requests_for(self, batch: list[Job]) -> list[Request]:
        """Called once for each batch, as it starts."""
        return [job.request for job in batch]

    def _run_on_model_thread(self, work: Work) -> None:
        # Two turns of the loop put answers and pulls on the wire before the model can take the interpreter.
        self._loop.call_soon(self._loop.call_soon, self._execute, work)

    def _hand_back_waiting(self) -> None:
        for job in self._waiting:
            self._responder.hand_back(job)
        self._waiting = []

    def _expire(self) -> None:
        now = time.monotonic()
        self._end_where(lambda job: job.deadline <= now, expired)
        if overdue := [job for job in self._waiting if job.start_by <= now]:
            self._waiting = [job for job in self._waiting if job.start_by > now]
            for job in overdue:
                self._has_waited_too_long(job)
            self._wake()
        self._next_expiry.clear()
        self._next_expiry.set(
            min([inf, *[job.deadline for job in self._open_jobs()], *[job.start_by for job in self._waiting]])
        )

    def _has_waited_too_long(self, job: Job) -> None:
        self._responder.fail(job, expired())

    def _open_jobs(self) -> list[Job]:
        return [job for job in (*self._waiting, *self._running, *self._intake.fetching) if not job.is_ended]

    def _end_where(self, applies: Callable[[Job], bool], error: Callable[[], InferenceError] | None) -> None:
        """A running request is answered at once too; the model is told, and its result is dropped.

        With no `error`, the requests have been answered by someone else.
        """
        if ended := list(filter(applies, self._open_jobs())):
            for job in ended:
                self._responder.fail(job, error()) if error else self._responder.drop(job)
            self._waiting = [job for job in self._waiting if not job.is_ended]
            self._wake()

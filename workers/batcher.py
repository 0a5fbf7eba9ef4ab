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
from ..scheduler.batching import BatchRule, Wait, plan
from ..schemas.errors import InferenceError, expired
from ..schemas.messages import Request
from .intake import Intake
from .job import Job
from .launch import Launch
from .ledger import Holdings, Ledger
from .model import Execution, Model
from .responder import Responder

# For the model's thread: a batch, or anything else that the model must do between batches.
Work = list[Request] | Callable[[], None]

_TICKET_GRACE_SECONDS = 5.0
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

    def hear_from_supervisor(self, is_alone: bool, suspects: list[str]) -> None:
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
        for execution in executions:
            answered, jobs = jobs[: len(execution.outcomes)], jobs[len(execution.outcomes) :]
            self._responder.answer(answered, execution)
        self._step()

    def _enqueue(self, jobs: list[Job]) -> None:
        """The jobs come from one message."""
        waiting, first = self._waiting, jobs[0]
        place = len(waiting)
        if waiting and _rank(waiting[-1]) > _rank(first):
            place = bisect.bisect(waiting, _rank(first), key=_rank)
        waiting[place:place] = jobs
        self._next_expiry.set(first.deadline)

    def _wake(self) -> None:
        if not self._step_is_due:
            self._step_is_due = True
            self._loop.call_soon(self._step)

    def _step(self) -> None:
        self._step_is_due = False
        if self._is_draining:
            self._hand_back_waiting()
        else:
            self._advance(time.monotonic())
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
            self._start_batch(now)

    def _start_batch(self, now: float) -> float | None:
        """Returns the end of the delay window, if the requests are to wait for it."""
        if now >= self._next_expiry.when:
            self._end_where(lambda job: job.deadline <= now, expired)
            if not self._waiting:
                return None
        decision = plan(self._waiting, self._rule, now)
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
        self._next_expiry.set(min((job.deadline for job in self._open_jobs()), default=inf))

    def _open_jobs(self) -> list[Job]:
        return [job for job in (*self._waiting, *self._running, *self._intake.fetching) if not job.is_ended]

    def _end_where(self, applies: Callable[[Job], bool], error: Callable[[], InferenceError]) -> None:
        """A running request is answered at once too; the model is told, and its result is dropped."""
        if ended := list(filter(applies, self._open_jobs())):
            for job in ended:
                self._responder.fail(job, error())
            self._waiting = [job for job in self._waiting if not job.is_ended]
            self._wake()

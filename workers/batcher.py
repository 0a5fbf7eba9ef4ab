"""An instance's loop: pull, form a batch, hand it to the model's thread, answer.

Every event only changes state and asks for a `_step`, which applies the policies to the state as a whole.
"""

import asyncio
import bisect
import time
from collections.abc import Callable
from math import inf
from operator import attrgetter

from nats.aio.msg import Msg

from ..runtime.alarm import Alarm
from ..runtime.bus import Bus, retry
from ..runtime.process import wait_for_event
from ..scheduler import pulling
from ..scheduler.batching import BatchRule, Wait, plan
from ..schemas.errors import InferenceError, cancelled, expired
from ..schemas.messages import Request, cancelled_reply
from .feed import Feed
from .intake import Intake
from .job import Job
from .launch import Launch
from .ledger import Holdings, Ledger
from .model import Execution, Model
from .responder import Responder

_TICKET_GRACE_SECONDS = 5.0
_rank = attrgetter("priority", "stored_at")


class Batcher:
    def __init__(
        self, bus: Bus, launch: Launch, model: Model, ledger: Ledger, execute: Callable[[list[Request]], None]
    ) -> None:
        """`execute` starts a batch on the model's thread, and `finish` is called with what came of it."""
        spec = launch.spec
        self._bus, self._launch, self._ledger, self._execute = bus, launch, ledger, execute
        self._loop = asyncio.get_running_loop()
        self._rule = BatchRule.of(model.config)
        self._pace = pulling.Pace(self._rule)
        self._responder = Responder(bus, launch, ledger.stats, self._wake)
        self._intake = Intake(bus, spec, model, self._responder, ledger.stats, self._enqueue, self._wake)
        self._feeds = [
            Feed(bus, spec, lane, self._intake.receive, self._wake)
            for lane in spec.lanes
            if spec.version_for(lane.version) == launch.version
        ]
        self._waiting: list[Job] = []
        self._running: list[Job] = []
        self._next_step, self._next_expiry = Alarm(self._step), Alarm(self._expire)
        self._step_is_due = self._is_draining = False
        self._is_idle = asyncio.Event()

    async def start(self) -> None:
        await self._responder.tickets.start()
        await self._bus.subscribe(self._bus.names.cancel(self._launch.spec.name), self._hear_cancel)
        for feed in self._feeds:
            await feed.start()
        await retry(self._intake.clock.measure, "read the broker's clock")
        self._bus.on_disconnect.append(self._forget_deliveries)
        self._bus.on_reconnect.append(self._wake)
        self._wake()

    def hear_from_supervisor(self, is_alone: bool, suspects: list[str]) -> None:
        self._pace.is_alone, self._intake.suspects = is_alone, set(suspects)

    async def drain(self) -> None:
        """Finish what has started, and hand back the rest."""
        self._is_draining = True
        for feed in self._feeds:
            await feed.stop()
        for job in self._intake.fetching:
            self._responder.hand_back(job)
        self._step()
        while self._running or self._responder.answered_by_ticket:
            self._is_idle.clear()
            if not await wait_for_event(self._is_idle, None if self._running else _TICKET_GRACE_SECONDS):
                return

    def finish(self, executions: list[Execution]) -> None:
        jobs, self._running = self._running, []
        self._pace.finish(executions[-1].scattered - executions[0].started)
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
        now = time.monotonic()
        if self._is_draining:
            self._hand_back_waiting()
            self._is_idle.set()
        else:
            window_ends = self._start_batch(now) if self._waiting and not self._running else None
            if self._waiting and self._running:
                if (limit := pulling.hand_back_at(self._pace, now)) <= now:
                    self._hand_back_waiting()
                else:
                    self._next_step.set(limit)
            self._pull(now, window_ends)
        self._ledger.write(
            Holdings(
                list({job.ack_subject for job in self._running if not job.is_ended}),
                list({job.ack_subject for job in (*self._waiting, *self._intake.fetching)}),
                [job.ack_subject for job in self._responder.answered_by_ticket],
            )
        )

    def _start_batch(self, now: float) -> float | None:
        """Returns the end of the delay window, if the requests are to wait for it."""
        if now >= self._next_expiry.when:
            self._end_where(lambda job: job.deadline <= now, expired)
            if not self._waiting:
                return None
        if self._held_rows(self._waiting) < self._rule.max_rows:
            announced = [feed.heard_at + pulling.patience(self._pace) for feed in self._feeds if feed.backlog]
            if (until := max(announced, default=now)) > now:
                self._next_step.set(until)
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
        self._pace.start(now, self._held_rows(batch), len(batch))
        for feed in self._feeds:
            feed.has_glanced = False
        # Two turns of the loop put answers and pulls on the wire before the model can take the interpreter.
        self._loop.call_soon(self._loop.call_soon, self._execute, [job.request for job in batch])
        return None

    def _pull(self, now: float, window_ends: float | None) -> None:
        for feed in self._feeds:
            if now >= feed.free_at():
                # Less urgent requests must not keep urgent ones in the queue.
                ahead = [job for job in self._waiting if job.priority <= feed.priority]
                fetching = sum(self._intake.fetching.values()) * self._pace.rows_per_request
                decision = pulling.next_pull(
                    self._pace,
                    now,
                    held_rows=self._held_rows(ahead) + round(fetching),
                    backlog=feed.backlog,
                    window_ends=window_ends,
                    has_glanced=feed.has_glanced,
                )
                if not isinstance(decision, pulling.Pull):
                    self._next_step.set(decision.until if decision else inf)
                    if not self._pace.is_alone:
                        feed.pass_turn()
                    continue
                feed.pull(decision, now)
                feed.has_glanced = bool(self._running)
            self._next_step.set(feed.free_at())

    def _held_rows(self, jobs: list[Job]) -> int:
        return sum([job.rows for job in jobs]) if self._rule.joins else len(jobs)

    def _hand_back_waiting(self) -> None:
        for job in self._waiting:
            self._responder.hand_back(job)
        self._waiting = []

    def _forget_deliveries(self) -> None:
        """The broker delivers them again, if it still has them."""
        self._waiting = []
        for feed in self._feeds:
            feed.reset()

    def _hear_cancel(self, message: Msg) -> None:
        if reply := cancelled_reply(message.data):
            self._intake.cancellations.add(reply, time.monotonic())
            self._end_where(lambda job: job.envelope.reply == reply, cancelled)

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

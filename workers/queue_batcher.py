"""An instance of a stateless model, which pulls its own requests."""

import time
from collections.abc import Callable
from math import inf
from typing import Any

from nats.aio.msg import Msg

from ..runtime.bus import Bus
from ..scheduler import pulling
from ..schemas.errors import cancelled
from ..schemas.messages import Request, cancelled_reply
from .batcher import Batcher, Work
from .feed import Feed
from .job import Job
from .launch import Launch
from .ledger import Ledger
from .model import Execution, Model
from .responder import Responder


class QueueBatcher(Batcher):
    def __init__(self, bus: Bus, launch: Launch, model: Model, ledger: Ledger, execute: Callable[[Work], None]) -> None:
        super().__init__(bus, launch, model, ledger, execute, Responder(bus, launch, ledger.stats, self._wake))
        self._pace = pulling.Pace(self._rule)
        self._feeds = [
            Feed(bus, launch.spec, lane, self._intake.receive, self._wake)
            for lane in launch.spec.lanes
            if launch.spec.version_for(lane.version) == launch.version
        ]

    async def start(self) -> dict[str, Any]:
        await self._bus.subscribe(self._bus.names.cancel(self._launch.spec.name), self._hear_cancel)
        for feed in self._feeds:
            await feed.start()
        self._bus.on_disconnect.append(self._forget_deliveries)
        self._bus.on_reconnect.append(self._wake)
        return await super().start()

    def hear_from_supervisor(self, is_alone: bool, suspects: list[str]) -> None:
        super().hear_from_supervisor(is_alone, suspects)
        self._pace.is_alone = is_alone

    async def drain(self) -> None:
        self._is_draining = True
        for feed in self._feeds:
            await feed.stop()
        await super().drain()

    def finish(self, executions: list[Execution]) -> None:
        self._pace.finish(executions[-1].scattered - executions[0].started)
        super().finish(executions)

    def _advance(self, now: float) -> None:
        window_ends = None
        if self._waiting and not self._running and not self._expects_more(now):
            window_ends = self._start_batch(now)
        if self._waiting and self._running:
            if (limit := pulling.hand_back_at(self._pace, now)) <= now:
                self._hand_back_waiting()
            else:
                self._next_step.set(limit)
        self._pull(now, window_ends)

    def _expects_more(self, now: float) -> bool:
        """Whether the rest of a batch is on its way from the broker."""
        if self._held_rows(self._waiting) >= self._rule.max_rows:
            return False
        announced = [feed.heard_at + pulling.patience(self._pace) for feed in self._feeds if feed.backlog]
        if (until := max(announced, default=now)) > now:
            self._next_step.set(until)
        return until > now

    def _requests_for(self, batch: list[Job]) -> list[Request]:
        self._pace.start(time.monotonic(), self._held_rows(batch), len(batch))
        for feed in self._feeds:
            feed.has_glanced = False
        return super()._requests_for(batch)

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

    def _forget_deliveries(self) -> None:
        """The broker delivers them again, if it still has them."""
        self._waiting = []
        for feed in self._feeds:
            feed.reset()

    def _hear_cancel(self, message: Msg) -> None:
        if reply := cancelled_reply(message.data):
            self._intake.cancellations.add(reply, time.monotonic())
            self._end_where(lambda job: job.envelope.reply == reply, cancelled)

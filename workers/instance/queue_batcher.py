"""An instance of a stateless model, which pulls its own requests."""

import time
from collections.abc import Callable
from math import inf
from typing import Any

from nats.aio.msg import Msg

from ...runtime.nats.bus import Bus, retry
from ...runtime.process import spawn
from ...runtime.queue.queues import queue_again
from ...scheduler.policy import pulling
from ...scheduler.policy.admission import time_needed, too_late, triage
from ...scheduler.policy.batching import BatchRule, MemoryLimit
from ...schemas.errors import InferenceError, cancelled
from ...schemas.wire.messages import Request, cancelled_reply
from ..launch import Launch
from ..ledger import Ledger
from ..model.loaded import Model
from ..model.outcomes import Execution
from .batcher import Batcher, Work
from .pull_consumer import PullConsumer
from .record import Record
from .responder import Responder


class QueueBatcher(Batcher):
    def __init__(self, bus: Bus, launch: Launch, model: Model, ledger: Ledger, execute: Callable[[Work], None]) -> None:
        super().__init__(bus, launch, model, ledger, execute, Responder(bus, launch, ledger.stats, self._wake))
        self._pace = pulling.Pace(self._rule)
        self._memory_limit = MemoryLimit()
        self._is_paused = False
        self._is_newest, self._has_started = launch.version == launch.spec.versions[-1], False
        self._feeds = self._feeds_for(launch.version) + (self._feeds_for(None) if self._is_newest else [])
        self._last_priority = max(feed.priority for feed in self._feeds)

    def _feeds_for(self, pinned: int | None) -> list[PullConsumer]:
        spec = self._launch.spec
        lanes = [lane for lane in spec.lanes if lane.version == pinned]
        return [PullConsumer(self._bus, spec, lane, self._intake.receive, self._wake) for lane in lanes]

    async def start(self) -> dict[str, Any]:
        await self._bus.subscribe(self._bus.names.cancel(self._launch.spec.name), self._hear_cancel)
        await self._bus.subscribe(self._bus.names.drop(self._launch.spec.name), self._hear_drop)
        while unstarted := [feed for feed in self._feeds if not feed.is_started]:
            await unstarted[0].start()
        self._has_started = True
        self._bus.on_disconnect.append(self._forget_deliveries)
        self._bus.on_reconnect += [self._report_reconnection, self._wake]
        return await super().start()

    def _report_reconnection(self) -> None:
        """Has the leader look at the queue. One that is deadlocked cuts off its readers, and may give no other sign."""
        self._bus.send(self._bus.names.internal("reconnected"), self._launch.spec.name.encode())

    def hear_from_supervisor(
        self, is_alone: bool, quarantined: list[str], is_paused: bool, is_newest: bool | None = None, **rest: Any
    ) -> None:
        super().hear_from_supervisor(is_alone, quarantined, is_paused, **rest)
        self._pace.is_alone, was_paused, self._is_paused = is_alone, self._is_paused, is_paused
        if is_newest not in (None, self._is_newest) and not self._is_draining:
            self._follow_newest(bool(is_newest))
        if was_paused != is_paused:
            self._wake()

    def _follow_newest(self, is_newest: bool) -> None:
        """Requests that name no version are the newest's, and other versions come and go while this one runs."""

        async def start(feed: PullConsumer) -> None:
            await retry(feed.start, "pull from the queue")
            self._wake()

        for feed in self._feeds:
            if feed.lane.version is None:
                spawn(feed.stop())
        added = self._feeds_for(None) if is_newest else []
        self._is_newest, self._feeds = is_newest, [f for f in self._feeds if f.lane.version is not None] + added
        for feed in added if self._has_started else ():
            spawn(start(feed))

    async def drain(self) -> None:
        self._is_draining = True
        for feed in self._feeds:
            await feed.stop()
        await super().drain()

    def finish(self, executions: list[Execution]) -> None:
        first, last = executions[0], executions[-1]
        self._pace.finish(last.scattered - first.started, first.staging_seconds, last.ran)
        # Where a request fails alone, the fault is its own, and says nothing about the size of batches.
        if len(executions) > 1 and any(e.ran_out for e in executions) and not any(e.has_raised for e in executions):
            records = iter(self._running)
            fitted = max([self._held_rows([next(records) for _ in execution.outcomes]) for execution in executions])
            self._memory_limit.lower_to(fitted, last.scattered)
        if not self._pace.is_quick:
            # It was set for this batch running over. The step that follows sets it again.
            self._next_step.clear()
        super().finish(executions)

    def _advance(self, now: float) -> None:
        if self._is_paused or self._is_full():
            self._hand_back_waiting()
            for feed in self._feeds:
                feed.pass_turn()
            return
        window_ends = None
        if self._waiting and not self._running:
            rule = self._triage(now)
            if self._waiting and not self._expects_more(now, rule):
                window_ends = self._start_batch(now, rule)
        if self._waiting and self._running and self._model.overlaps:
            self._start_early(now)
        for feed in self._feeds:
            if feed.was_overtaken and window_ends is not None and not self._pace.is_alone:
                self._hand_back_waiting()
                window_ends = None
            feed.was_overtaken = False
        if self._waiting and self._running:
            if (limit := self._hand_back_at(now)) <= now:
                self._hand_back_waiting()
            else:
                self._next_step.set(limit)
        self._pull(now, window_ends)

    def _hand_back_at(self, now: float) -> float:
        return pulling.hand_back_at(self._pace, now)

    def _start_early(self, now: float) -> None:
        """Only a batch that could not grow, and never beside a suspect, which has to be seen to kill alone."""
        if (due := self._pace.early_start) > now:
            self._next_step.set(due)
            return
        rule = self._triage(max(now, self._pace.expected_end))
        if not self._waiting or self._waiting[0].is_quarantined or self._running[0].is_quarantined:
            return
        if self._held_rows(self._waiting) >= max(rule.preferred) and not self._expects_more(now, rule):
            self._start_batch(now, rule)

    def _triage(self, now: float) -> BatchRule:
        """Refuses what can no longer be run in time, and returns the rule that lets the rest be."""
        rule = self._memory_limit.apply(self._rule, now)
        if self._next_expiry.when > now + 2 * time_needed(self._costs, rule.max_rows):
            return rule
        refused, max_rows = triage(self._waiting, rule, self._costs, sum(feed.backlog for feed in self._feeds), now)
        for record in refused:
            self._responder.fail(record, too_late(self._launch.spec.name))
        self._waiting = [record for record in self._waiting if not record.is_ended]
        return rule.within(max_rows)

    def _has_waited_too_long(self, record: Record) -> None:
        if record.delayed is None:
            super()._has_waited_too_long(record)
            return
        lane, body = record.delayed
        subject = self._bus.names.infer(self._launch.spec.name, lane)

        async def queue_behind_the_others() -> None:
            try:
                await queue_again(self._bus, subject, body, record.envelope.is_json, record.deadline)
            except InferenceError as error:
                self._responder.fail(record, error)
            else:
                self._responder.drop(record)

        spawn(queue_behind_the_others())

    def _expects_more(self, now: float, rule: BatchRule) -> bool:
        """Whether the rest of a batch, or something more urgent, is on its way from the broker."""
        first, until = self._waiting[0].priority, now
        for feed in self._feeds:
            if feed.priority < first and feed.may_hide_requests(now):
                # The no-wait pull that follows ends in a status or a request, and either causes another step.
                return True
            if feed.backlog and self._held_rows(self._ahead_of(feed)) < rule.max_rows:
                until = max(until, feed.heard_at + pulling.patience(self._pace))
        if until > now:
            self._next_step.set(until)
        return until > now

    def _requests_for(self, batch: list[Record]) -> list[Request]:
        self._pace.start(time.monotonic(), self._held_rows(batch), len(batch))
        for feed in self._feeds:
            feed.has_pulled = False
        return super()._requests_for(batch)

    def _pull(self, now: float, window_ends: float | None) -> None:
        for feed in self._feeds:
            if now >= (free_at := feed.free_at()):
                fetching = sum(self._intake.fetching.values()) * self._pace.rows_per_request
                decision = pulling.next_pull(
                    self._pace,
                    now,
                    held_rows=self._held_rows(self._ahead_of(feed)) + round(fetching),
                    backlog=feed.backlog,
                    window_ends=window_ends,
                    has_pulled=feed.has_pulled,
                )
                if not isinstance(decision, pulling.Pull):
                    self._next_step.set(decision.until if decision else inf)
                    if not self._pace.is_alone:
                        feed.pass_turn()
                    continue
                if feed.priority < self._last_priority and not feed.was_just_empty(now):
                    # Only a no-wait pull says that an urgent lane is empty.
                    decision = pulling.no_wait_pull(decision.requests)
                self._pace.empty_handed_pulls += bool(feed.backlog) and not (self._waiting or self._running or fetching)
                feed.pull(decision, now)
                feed.has_pulled, free_at = bool(self._running), feed.free_at()
            self._next_step.set(free_at)

    def _ahead_of(self, feed: PullConsumer) -> list[Record]:
        """Less urgent requests must not keep urgent ones in the queue."""
        return [record for record in self._waiting if record.priority <= feed.priority]

    def _hear_drop(self, message: Msg) -> None:
        self._end_where(lambda record: record.envelope.reply.encode() == message.data, None)

    def _forget_deliveries(self) -> None:
        """The broker delivers them again, if it still has them."""
        self._waiting = []
        for feed in self._feeds:
            feed.reset()

    def _hear_cancel(self, message: Msg) -> None:
        if reply := cancelled_reply(message.data):
            self._intake.cancellations.add(reply, time.monotonic())
            self._end_where(lambda record: record.envelope.reply == reply, cancelled)

"""The source of a stateless model's requests: it pulls from the lanes of the model's queue, and hears cancels."""

import time
from collections.abc import Callable
from math import ceil, inf
from typing import Any

from ...runtime.nats.bus import retry
from ...runtime.nats.wire import Message
from ...runtime.process import spawn
from ...runtime.queue.queues import HAND_BACK_FOR_50_MS, queue_again
from ...scheduler.policy import pulling
from ...scheduler.policy.batching import BatchRule
from ...schemas.errors import InferenceError, cancelled, expired
from ...schemas.wire.limits import UNLIMITED
from ...schemas.wire.messages import cancelled_reply, decode
from ...schemas.wire.names import Lane
from ..model.outcomes import Execution
from .intake import Intake
from .loop import Loop
from .overtaking import Overtaking
from .pull_consumer import Delivered, PullConsumer
from .record import ANSWERING, PREPARING, STREAMING, Record
from .table import Ending


class QueueSource:
    def __init__(self, loop: Loop, intake: Intake) -> None:
        self.intake, self.pace = intake, pulling.Pace(BatchRule.of(loop.model.config))
        # How many more requests may be pulled while a batch runs, for a stage that answers without the model.
        self.room_beside_batch: Callable[[], int] | None = None
        # Whether a background lane is pulled, and the most rows that the policy wants to have waiting from it.
        self.has_background, self.background_room = False, inf
        self._loop, self._table, self._bus, self._spec = loop, loop.table, loop.bus, loop.launch.spec
        version = loop.launch.version
        self._is_newest, self._has_started, self._is_stopping = version == self._spec.versions[-1], False, False
        self._overtaking = Overtaking(self._follow_lanes)
        self.consumers = list(map(self._consumer_for, self._wanted_lanes()))
        # Those that are pulled from in this step.
        self._open = self.consumers
        self._last_priority = max(consumer.priority for consumer in self.consumers)
        loop.on_briefing.append(self._follow_briefing)

    def _wanted_lanes(self) -> list[Lane]:
        """Requests that name no version are the newest's, and other versions come and go while this one runs."""
        versions = (self._loop.launch.version, None) if self._is_newest else (self._loop.launch.version,)
        own = [lane for version in versions for lane in self._spec.lanes if lane.version == version]
        in_use = [lane for lane in self._overtaking.lanes if lane.version in versions]
        return sorted(in_use + own, key=lambda lane: (lane.is_background, not lane.is_ahead))

    def _consumer_for(self, lane: Lane) -> PullConsumer:
        return PullConsumer(self._bus, self._spec, lane, self._receive, self._loop.wake)

    def _receive(self, consumer: PullConsumer, delivered: list[Delivered]) -> None:
        if self._overtaking.moving:
            is_moving = {delivery.sequence: self._overtaking.is_moving(delivery.sequence) for _, delivery in delivered}
            self._bus.send_all([(m.reply, HAND_BACK_FOR_50_MS) for m, d in delivered if is_moving[d.sequence]])
            delivered = [(message, delivery) for message, delivery in delivered if not is_moving[delivery.sequence]]
        if consumer.lane.is_background:
            # The leader may never see requests that are served at once.
            self._overtaking.keep(consumer.lane, consumer.heard_at)
        self.intake.receive(consumer, delivered)

    async def start(self) -> dict[str, Any]:
        await self._bus.subscribe(self._bus.names.cancel(self._spec.name), self._hear_cancel)
        await self._bus.subscribe(self._bus.names.drop(self._spec.name), self._hear_drop)
        await self._bus.subscribe(self._bus.names.overtaking(self._spec.name), self._overtaking.hear)
        while unstarted := [consumer for consumer in self.consumers if not consumer.is_started]:
            await unstarted[0].start()
        self._has_started = True
        self._bus.on_disconnect.append(self._forget_deliveries)
        self._bus.on_reconnect += [self._report_reconnection, self._loop.wake]
        return {}

    async def stop(self) -> None:
        self._is_stopping = True
        for consumer in self.consumers:
            await consumer.stop()

    def _report_reconnection(self) -> None:
        """Has the leader look at the queue. One that is deadlocked cuts off its readers, and may give no other sign."""
        self._bus.send(self._bus.names.internal("reconnected"), self._spec.name.encode())

    def _forget_deliveries(self) -> None:
        """The broker delivers them again, if it still has them."""
        self._table.finish(self._table.in_state(PREPARING) + self._table.waiting, Ending.HANDED_OVER)
        self._overtaking.moving.clear()
        for consumer in self.consumers:
            consumer.reset()

    def _follow_briefing(self) -> None:
        briefing = self._loop.briefing
        self.pace.is_alone = briefing.is_alone
        if briefing.is_newest not in (None, self._is_newest):
            self._is_newest = bool(briefing.is_newest)
            self._follow_lanes()
        if self._has_started:
            self._loop.wake()

    def _follow_lanes(self) -> None:
        async def start(consumer: PullConsumer) -> None:
            await retry(consumer.start, "pull from the queue")
            self._loop.wake()

        if self._is_stopping:
            return
        kept, before = self.consumers, {consumer.lane: consumer for consumer in self.consumers}
        self.consumers = [before.pop(lane, None) or self._consumer_for(lane) for lane in self._wanted_lanes()]
        self._last_priority = max(consumer.priority for consumer in self.consumers)
        self.has_background = self.consumers[-1].lane.is_background
        for consumer in before.values():
            spawn(consumer.stop())
        for consumer in self.consumers if self._has_started else ():
            if consumer not in kept:
                spawn(start(consumer))

    def _hear_cancel(self, message: Message) -> None:
        if reply := cancelled_reply(message.data):
            self.intake.cancellations.add(reply, time.monotonic())
            held = self._table.with_reply(reply)
            # One that has been answered by ticket is not told again, and its bytes are freed.
            self._table.finish([record for record in held if record.state is ANSWERING], Ending.DROPPED, cancelled())
            self._loop.replies.fail(held, cancelled())

    def _hear_drop(self, message: Message) -> None:
        reply = message.data.decode(errors="replace")
        self._table.finish(self._table.with_reply(reply) or self._table.in_pack(reply), Ending.DROPPED)

    def take_overdue(self, records: list[Record]) -> None:
        for record in records:
            if record.pack:
                self._table.finish([record], Ending.HANDED_BACK)
            elif record.delayed and self._table.move([record], PREPARING):
                record.is_slow = True
                spawn(self._queue_behind_the_others(record, *record.delayed))
            else:
                self._loop.replies.fail([record], expired())

    async def _queue_behind_the_others(self, record: Record, lane: Lane, data: bytes) -> None:
        subject = self._bus.names.infer(self._spec.name, lane)
        try:
            await queue_again(self._bus, subject, *decode(data, UNLIMITED), record.deadline)
        except InferenceError as error:
            self._loop.replies.fail([record], error)
        else:
            self._table.finish([record], Ending.DROPPED)

    def rest_if_closed(self, is_full: bool = False) -> bool:
        """While the instance takes no requests, hands back those that wait, and returns True.

        Streams that fill it may all be one tenant's, so up to twice as many are taken of those that were moved ahead.
        Background ones are taken only while it is less than half full.
        """
        fullness = self._loop.streams.fullness
        if is_full or self._is_stopping or self._loop.briefing.is_paused or fullness >= 2:
            self._open = []
        elif fullness >= 1:
            self._open = [
                consumer for consumer in self.consumers if consumer.lane.is_ahead and not consumer.lane.is_background
            ]
        elif self.has_background and fullness >= 0.5:
            self._open = [consumer for consumer in self.consumers if not consumer.lane.is_background]
            return False
        else:
            self._open = self.consumers
            return False
        kept = {consumer.priority for consumer in self._open}
        self._table.finish(
            [record for record in self._table.waiting if record.priority not in kept], Ending.HANDED_BACK
        )
        for consumer in self.consumers:
            consumer.pass_turn()
        return not self._open

    @property
    def backlog(self) -> int:
        return sum([consumer.backlog for consumer in self.consumers])

    @property
    def arriving(self) -> int:
        """How many requests the stages are about to pass on."""
        return sum([not record.is_slow for record in self._table.in_state(PREPARING)])

    def batch_started(self, batch: list[Record], now: float) -> None:
        self.pace.start(now, self.pace.rule.rows_in(batch), len(batch))
        for consumer in self.consumers:
            consumer.has_pulled = False

    def batch_ended(self, executions: list[Execution]) -> None:
        first, last = executions[0], executions[-1]
        self.pace.finish(last.scattered - first.started, first.staging_seconds, last.ran)
        if not self.pace.is_quick:
            # It was set for this batch running over. The step that follows sets it again.
            self._loop.next_step.clear()

    def was_overtaken(self) -> bool:
        """Whether a peer's pull has got in between two of ours, since this was last asked."""
        overtaken = False
        for consumer in self.consumers:
            overtaken, consumer.was_overtaken = overtaken or consumer.was_overtaken, False
        return overtaken and not self.pace.is_alone

    def expects_more(self, now: float, rule: BatchRule) -> bool:
        """Whether the rest of a batch, or something more urgent, is on its way from the broker."""
        first, until = self._table.waiting[0].priority, now
        for consumer in self._open:
            if consumer.priority < first and consumer.may_hide_requests(now):
                # The no-wait pull that follows ends in a status or a request, and either causes another step.
                return True
            # A live request does not wait for background ones to fill its batch.
            is_awaited = not consumer.lane.is_background or self._table.waiting[0].is_background
            if consumer.backlog and is_awaited and self._rows_ahead_of(consumer) < rule.max_rows:
                until = max(until, consumer.heard_at + pulling.patience(self.pace))
        if until > now:
            self._loop.next_step.set(until)
        return until > now

    def _rows_ahead_of(self, consumer: PullConsumer) -> int:
        """Less urgent requests do not count, or they would keep urgent ones in the queue."""
        waiting = self._table.waiting
        if consumer.priority < self._last_priority:
            waiting = [record for record in waiting if record.priority <= consumer.priority]
        return self.pace.rule.rows_in(waiting) if waiting else 0

    def pull(self, now: float, window_ends: float | None) -> None:
        """Asks for what the next batch lacks, and hands back what a peer could start sooner."""
        loop, pace = self._loop, self.pace
        if self._table.waiting and loop.batches:
            if (limit := pulling.hand_back_at(pace, now)) <= now:
                self._table.finish(self._table.waiting, Ending.HANDED_BACK)
            else:
                loop.next_step.set(limit)
        for consumer in self._open:
            if now >= (free_at := consumer.free_at()):
                free_at = self._pull_from(consumer, now, window_ends)
            loop.next_step.set(free_at)

    def _pull_from(self, consumer: PullConsumer, now: float, window_ends: float | None) -> float:
        """Returns when to look at this lane again."""
        pace, is_running = self.pace, bool(self._loop.batches)
        held_rows = self._rows_ahead_of(consumer) + round(self.arriving * pace.rows_per_request)
        # Beside peers, whatever the next batch has no place for would be handed back.
        is_rationed = consumer.lane.is_background and not (pace.is_alone or pace.is_quick or pace.keeps_surplus)
        if (ration := self.background_room - held_rows if is_rationed else inf) <= 0:
            return inf
        decision = pulling.next_pull(
            pace,
            now,
            held_rows=held_rows,
            backlog=consumer.backlog,
            window_ends=window_ends,
            has_pulled=consumer.has_pulled,
        )
        if isinstance(decision, pulling.Pull):
            if consumer.priority < self._last_priority and not consumer.was_just_empty(now):
                # Only a no-wait pull says that an urgent lane is empty.
                decision = pulling.no_wait_pull(decision.requests)
            pace.empty_handed_pulls += bool(consumer.backlog) and not (held_rows or self._table.waiting or is_running)
            consumer.has_pulled = is_running
        else:
            self._loop.next_step.set(decision.until if decision else inf)
            if not pace.is_alone:
                consumer.pass_turn()
            if not (is_running and self.room_beside_batch and (room := self.room_beside_batch()) > 0):
                return inf
            decision = pulling.Pull(room, pulling.STANDING_SECONDS)
        if ration < inf:
            decision = decision._replace(requests=min(decision.requests, ceil(ration / pace.rows_per_request)))
        if self._table.counts[STREAMING] and not consumer.lane.is_ahead:
            # More would be handed back, and a request that has been delivered can no longer be moved ahead.
            room = max(1, self._loop.streams.room - len(self._table.waiting))
            decision = decision._replace(requests=min(decision.requests, room))
        consumer.pull(decision, now)
        return consumer.free_at()

    def pull_one(self, now: float) -> None:
        """Asks for the most urgent request, for a policy that takes them one by one.

        It asks for a background one only if there is room for that, and the live lanes are known to be empty.
        """
        may_have_live = False
        most_urgent = min((consumer.priority for consumer in self._open if consumer.backlog), default=inf)
        for consumer in self._open:
            if consumer.lane.is_background and (may_have_live or not self.background_room):
                break
            if consumer.priority <= most_urgent:
                is_asked = self.has_background and not (consumer.lane.is_background or consumer.was_just_empty(now))
                if now >= consumer.free_at():
                    # A backlog may have gone elsewhere, and only a no-wait pull says so at once.
                    standing = pulling.Pull(1, pulling.STANDING_SECONDS)
                    consumer.pull(pulling.no_wait_pull(1) if consumer.backlog or is_asked else standing, now)
                may_have_live |= is_asked and consumer.may_hide_requests(now)
                self._loop.next_step.set(consumer.free_at())

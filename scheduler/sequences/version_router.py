"""Routes one model version's sequences. Whatever has happened since the last transaction goes to Redis in the next."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from math import inf
from typing import Any

from ...runtime.alarm import Alarm
from ...runtime.logs import log
from ...runtime.process import wait_for_event
from ...runtime.redis.sequence_table import RedisAway, SequenceTable, TransactionResult, milliseconds
from ...runtime.role import Role
from ...runtime.telemetry import stats
from ...schemas.config.model_config import is_decoupled
from ...schemas.config.sequences import Reason, SequenceRule, id_in, split_key
from ...schemas.errors import Code, InferenceError
from ...schemas.fleet.catalog import State
from ...schemas.wire.names import escape
from ...schemas.wire.streams import stream_cut
from ..weights import Weights
from .checkpoint import Checkpoint
from .dispatcher import Dispatcher
from .open_streams import OpenStream, OpenStreams
from .step_queues import REMINDER_SECONDS, SequenceQueues
from .steps import Step

_REAP_GRAIN_SECONDS = 0.01
# Steps that have been applied wait this long for a transaction to confirm them, and then leave the queue.
_CONFIRM_SECONDS = 0.02
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.1, 2.0
_COUNTED: dict[str, int] = {Reason.EXPIRED: stats.REAPED, Reason.LOST: stats.LOST, Reason.MOVED: stats.MOVED}


class VersionRouter:
    def __init__(
        self,
        role: Role,
        rule: SequenceRule,
        version: int,
        table: SequenceTable,
        dispatcher: Dispatcher,
        checkpoint: Checkpoint,
        constants: dict[str, str],
    ) -> None:
        """`constants` name the queue and the router's term."""
        self.queues, self.table, self.dispatcher = SequenceQueues(rule), table, dispatcher
        self.open_streams, self._weights = OpenStreams(), Weights(role.bus)
        # As of the last transaction; empty while Redis is away.
        self.gauges: dict[str, int] = {}
        self._role, self._rule, self._version = role, rule, version
        self._checkpoint, self._constants = checkpoint, constants
        self._log = log.bind(model=rule.model, version=version)
        self._work, self._reap_is_due = asyncio.Event(), asyncio.Event()
        self._next_tick, self._next_reap = Alarm(self._tick), Alarm(self._reap_is_due.set)
        self._next_confirmation, self._arrivals = Alarm(self.wake), 0
        self._endings: list[tuple[str, ...]] = []
        # Sequences of format 1 with the tenants that have claimed them, until Redis has noted that.
        self.claims: list[tuple[str, str]] = []
        self._waiting_for_transaction: list[asyncio.Future[TransactionResult]] = []
        self._instances: list[tuple[str, int]] = []
        self._to_check: set[str] = set()
        self._caught_up_at: float | None = None
        self._has_taken_over = self._is_in_doubt = self._has_ended = False
        self._forgets_loss_at = inf

    async def run(self) -> None:
        self.follow_catalog()
        self._work.set()
        pause = _FIRST_RETRY_SECONDS
        try:
            while True:
                await (wait_for_event(self._work, pause) if self._is_in_doubt else self._work.wait())
                self._work.clear()
                await self._transact()
                pause = min(2 * pause, _LONGEST_RETRY_SECONDS) if self._is_in_doubt else _FIRST_RETRY_SECONDS
        finally:
            self._has_ended = True
            for alarm in (self._next_tick, self._next_reap, self._next_confirmation):
                alarm.clear()

    async def reap(self, catch_up: Callable[[], Awaitable[None]]) -> None:
        """Has idle sequences ended when due. The queue is read to its end first: one with a queued step is not idle."""
        while True:
            await self._reap_is_due.wait()
            self._reap_is_due.clear()
            asked_at = time.monotonic()
            await catch_up()
            self._caught_up_at = asked_at
            self._work.set()

    def add(self, step: Step) -> None:
        self.queues.add(step)
        self._arrivals += 1
        if step.deadline < self._next_tick.when:
            self._next_tick.set(step.deadline)
        if self._arrivals == 1:
            asyncio.get_running_loop().call_soon(self._count_and_flush)

    def _count_and_flush(self) -> None:
        """Deals with all the steps that have come together."""
        self._totals.row[stats.ARRIVALS] += self._arrivals
        self._arrivals = 0
        self._flush()

    def disown(self, reply: str, reason: Reason) -> None:
        """Ends a step or a stream whose caller has given up on it."""
        if stream := self.open_streams.get(reply):
            self.dispatcher.cancel_stream(stream)
        if self.queues.disown(reply, reason):
            self.wake()

    def hear_report(self, report: dict[str, Any]) -> None:
        self._cut(self.open_streams.hear(report))
        for key, generation, reason in report.get("broken", ()):
            self.end_later(key, Reason(reason), if_generation=generation)
        going_on = set(report.get("going_on", ()))
        for key, number, generation, is_answered, problem in report["done"]:
            self.queues.hear_done(key, number, generation, is_answered, problem, key in going_on)
        self._flush()

    def wake(self) -> None:
        self._work.set()

    def end_later(self, key: str, reason: Reason, if_last_reply: str = "", if_generation: str = "") -> None:
        self.queues.forget_slot(key)
        self._endings.append((key, reason.value, if_last_reply, if_generation))
        self.wake()

    async def stop_sequence(self, key: str) -> bool:
        """Ends a sequence, and returns whether it was live."""
        if queue := self.queues.queue(key):
            self.queues.abort(queue[0], Reason.STOPPED, self._rule.not_started(key, Reason.STOPPED))
        self.end_later(key, Reason.STOPPED)
        self._waiting_for_transaction.append(result := asyncio.get_running_loop().create_future())
        return any(event[:2] == ["ended", key] for event in (await result).events)

    def follow_catalog(self) -> None:
        catalog = self._role.catalog
        self.queues.is_decoupled |= is_decoupled(catalog.view.configs.get((self._rule.model, self._version), {}))
        # One that is draining keeps what it has, and gets nothing new.
        instances = sorted(
            (report.address, report.slots if report.state == State.READY else 0)
            for report in catalog.view.instances(self._rule.model, self._version)
            if report.state in (State.READY, State.DRAINING)
        )
        if instances != self._instances:
            self._to_check |= dict(instances).keys() - dict(self._instances).keys()
            self._instances = instances
            self.wake()
        self.cut_streams_of_the_absent()

    def cut_streams_of_the_absent(self) -> None:
        if self._role.catalog.has_heard_everyone:
            self._cut(self.open_streams.take_without_owner(dict(self._instances)))

    def _cut(self, streams: list[OpenStream]) -> None:
        for stream in streams:
            self.dispatcher.fail_stream(stream, stream_cut(self._rule.model))
        if self.open_streams.changes:
            self.wake()

    def _tick(self) -> None:
        now = time.monotonic()
        # Each tick visits every step, so a long backlog is visited less often.
        self._next_tick.set(max(self.queues.tick(now), now + 0.002 + 5e-6 * len(self.queues)))
        self._flush()

    def _flush(self) -> None:
        if self._has_ended:
            return
        now = time.monotonic()
        self.queues.advance(now)
        if (effects := self.queues.take_effects()).orders:
            self._next_tick.set(now + REMINDER_SECONDS)
        self.dispatcher.carry_out(effects, self._checkpoint.turn)
        if self.queues.has_questions:
            self.wake()
        elif self.queues.applied and not self._is_in_doubt:
            self._next_confirmation.set(now + _CONFIRM_SECONDS)

    async def _transact(self) -> None:
        self._next_confirmation.clear()
        waiters, self._waiting_for_transaction = self._waiting_for_transaction, []
        endings, self._endings, claimed = self._endings, [], len(self.claims)
        changed = len(self.open_streams.changes)
        try:
            result = await self._ask_redis(endings)
        except RedisAway as error:
            self._go_without_redis(error, [key for key, *_ in endings])
            for waiter in waiters:
                waiter.set_exception(error)
        else:
            for reply, record in result.open_streams:
                self.open_streams.restore(reply, record)
            del self.claims[:claimed], self.open_streams.changes[:changed]
            self._apply(result)
            for waiter in waiters:
                waiter.set_result(result)
        self._flush()

    async def _ask_redis(self, endings: list[tuple[str, ...]]) -> TransactionResult:
        try:
            return await self.table.transact(self._fields(endings))
        except RedisAway:
            if self._is_in_doubt:
                raise
        # It may be this process that was paused, and then perhaps replaced.
        self.queues.ask_again()
        self._to_check |= dict(self._instances).keys()
        return await self.table.transact(self._fields(endings))

    def _fields(self, endings: list[tuple[str, ...]]) -> dict[str, Any]:
        now, checkpoint = time.monotonic(), self._checkpoint
        if self._is_in_doubt:
            self.queues.ask_again()
        if now > self._forgets_loss_at:
            self.queues.likely_reason, self._forgets_loss_at = "", inf
        fields = {
            **self._constants,
            "takes_over": not self._has_taken_over,
            "confirmed": checkpoint.turn,
            "loses_all": checkpoint.all_are_broken,
            "endings": [*[(key, Reason.LOST.value, "") for key in checkpoint.broken], *endings],
            "claims": self.claims,
            "streams": self.open_streams.changes,
            "instances": self._instances,
            "evicts": self._role.catalog.has_heard_everyone,
            **self.queues.questions(now, reaps=self._caught_up_at is not None),
        }
        starting = {split_key(key)[0] for key, (_, is_start, *_), *_ in fields["queues"] if is_start}
        fields["weights"] = {escape(tenant): self._weights.of(tenant) for tenant in starting}
        if self._caught_up_at is not None:
            fields["reaps_behind"], self._caught_up_at = milliseconds(now - self._caught_up_at), None
        return fields

    def _apply(self, result: TransactionResult) -> None:
        now, checkpoint = time.monotonic(), self._checkpoint
        if self._is_in_doubt:
            self._log.info("Redis is back")
        if result.has_lost_data and checkpoint.live:
            self._note_loss(result, now)
        self._next_tick.set(self.queues.apply(result.events, now))
        if result.seconds_to_next_due is not None:
            self._next_reap.set(now + max(result.seconds_to_next_due, _REAP_GRAIN_SECONDS))
        self._count(result)
        is_news = (
            self.queues.effects.finished
            or checkpoint.live != result.live
            or checkpoint.broken
            or checkpoint.all_are_broken
        )
        checkpoint.turn, checkpoint.live = result.number, result.live
        checkpoint.broken, checkpoint.all_are_broken = [], False
        # The first one also records that there is a table to remove when the version goes.
        if is_news or not self._has_taken_over:
            self._publish_checkpoint()
        if self._is_in_doubt or result.has_lost_data:
            self._to_check |= dict(self._instances).keys()
        self._has_taken_over, self._is_in_doubt = True, False
        self._flush()
        while self._to_check:
            self.dispatcher.ask_to_check(self._to_check.pop())

    def _note_loss(self, result: TransactionResult, now: float) -> None:
        self._log.error("Redis has lost writes, so every sequence that was live is lost", count=self._checkpoint.live)
        self.queues.likely_reason = "sequence lost, if it was live when Redis lost its data"
        self._forgets_loss_at = now + self._rule.tombstone_seconds
        # Those that Redis still had are counted with the transaction's other events.
        known = sum(event[0] == "ended" and event[2] == Reason.LOST for event in result.events)
        self._totals.row[stats.LOST] += max(0, self._checkpoint.live - known)

    def _count(self, result: TransactionResult) -> None:
        self.gauges = {"active": result.live - result.waiting, "waiting": result.waiting}
        for key, reason in self.queues.effects.ended:
            if reason in _COUNTED:
                self._totals.row[_COUNTED[reason]] += 1
            self._log.debug("sequence left its instance", sequence_id=id_in(key), reason=reason)

    def _go_without_redis(self, error: RedisAway, unended: list[str]) -> None:
        if not self._is_in_doubt:
            self._log.error("cannot use Redis, so sequence requests fail", reason=str(error))
        self._is_in_doubt, self.gauges = True, {}
        message = f"model '{self._rule.model}' keeps its sequences in Redis, which is unavailable: {error}"
        if broken := [*unended, *self.queues.fail_unsent(InferenceError(Code.UNAVAILABLE, message))]:
            self._checkpoint.note_broken(broken)
            self._publish_checkpoint()

    def _publish_checkpoint(self) -> None:
        self._checkpoint.publish(self._role.bus, self._role.bus.names.checkpoint(self._rule.model, self._version))

    @property
    def _totals(self) -> stats.ModelStats:
        return self._role.stats[self._rule.model, self._version]

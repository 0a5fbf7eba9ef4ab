"""An instance of a model with mixed lengths. It holds more than a batch, so that it can run those of a length together.

What it holds and does not run, it keeps only while its peers are busy. An idle one shows as an open pull at the broker.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from math import inf

from ...runtime.nats import jetstream
from ...runtime.nats.bus import BROKER_ERRORS, Bus
from ...runtime.process import spawn
from ...runtime.telemetry import stats
from ...scheduler.policy import lengths
from ...scheduler.policy.admission import too_late
from ...scheduler.policy.batching import BatchRule, Start, Wait, plan
from ...scheduler.policy.shape_costs import ShapeCosts
from ...schemas.config.padding import Padding
from ...schemas.wire.messages import Request
from ..launch import Launch
from ..ledger import CAPACITY, Ledger
from ..model.loaded import Model
from ..model.outcomes import Execution
from .batcher import Work
from .queue_batcher import QueueBatcher
from .record import Record

# How often it asks whether a peer is idle, while it holds requests and the queue is empty.
_ASKING_SECONDS, _SECOND_LOOK_SECONDS = 0.025, 0.008
_CAPACITY_SECONDS = 0.5


@dataclass(slots=True)
class _Served:
    """All that is remembered of a request, to estimate the capacity for others like it."""

    rows: int
    length: int
    key: Hashable = None
    priority: float = 0
    stored_at: float = 0.0
    deadline: float = inf


class PaddingBatcher(QueueBatcher):
    def __init__(self, bus: Bus, launch: Launch, model: Model, ledger: Ledger, execute: Callable[[Work], None]) -> None:
        super().__init__(bus, launch, model, ledger, execute)
        self._padding, self._shape_costs = Padding.of(model.config), ShapeCosts()
        self._served = deque[_Served](maxlen=lengths.rows_ahead(self._rule.max_rows, 0, is_alone=True))
        self._rows_per_second = 0.0
        # Of the batch that started last.
        self._expected_seconds: float | None = None
        self._next_question, self._split_through = 0.0, -inf

    def _enqueue(self, records: list[Record]) -> None:
        length = self._padding.length_of(records[0].request.inputs)
        for record in records:
            record.length = length
        super()._enqueue(records)

    def _budget(self, rule: BatchRule) -> lengths.Budget:
        return lengths.Budget(rule.max_rows, self._padding.max_tokens)

    def _advance(self, now: float) -> None:
        ahead = lengths.rows_ahead(self._rule.max_rows, self._rows_per_second, self._pace.is_alone)
        if ahead != self._pace.rule.max_rows:
            self._pace.rule = replace(self._rule, max_rows=ahead)
        if self._running:
            self._pace.batch_seconds = self._expected_seconds
        super()._advance(now)
        if self._waiting and self._running and not self._pace.is_alone:
            self._look_for_idle_peers(now)

    def _triage(self, now: float) -> BatchRule:
        rule, backlog = self._memory_limit.apply(self._rule, now), sum(feed.backlog for feed in self._feeds)
        if refused := lengths.hopeless(self._waiting, self._budget(rule), self._shape_costs, backlog, now):
            for record in refused:
                self._responder.fail(record, too_late(self._launch.spec.name))
            self._waiting = [record for record in self._waiting if not record.is_ended]
        return rule

    def _plan(self, rule: BatchRule, now: float, closes_at: float) -> Start[Record] | Wait:
        waiting = self._waiting
        if rule.window and self._may_wait() and isinstance(decision := plan(waiting, rule, now, closes_at), Wait):
            return decision
        starts_at = max(now, self._pace.expected_end) if self._running else now
        batch = lengths.choose(waiting, self._budget(rule), self._shape_costs, starts_at)
        if rule.window and self._held_rows(batch) < rule.max_rows:
            self._split_through = max([record.stored_at for record in waiting if record.key == batch[0].key])
        return Start(batch)

    def _may_wait(self) -> bool:
        """Not once the budget is reached, nor for those that were left out of a batch only for their length."""
        tokens = sum([record.rows * record.length for record in self._waiting])
        return tokens < self._padding.max_tokens and self._waiting[0].stored_at > self._split_through

    def _requests_for(self, batch: list[Record]) -> list[Request]:
        requests, (rows, length) = super()._requests_for(batch), lengths.shape_of(batch)
        self._expected_seconds = self._shape_costs.seconds(rows, length) if self._shape_costs else None
        self._pace.batch_seconds = self._expected_seconds
        tokens, totals = sum([record.rows * record.length for record in batch]), self._ledger.stats.row
        totals[stats.TOKENS] += tokens
        totals[stats.PADDING_TOKENS] += rows * length - tokens
        return requests

    def _learn(self, batch: list[Record], execution: Execution) -> None:
        if any(record.request.is_abandoned for record in batch):
            return
        now, (rows, length) = execution.scattered, lengths.shape_of(batch)
        self._costs.learn(rows, len(batch), now - execution.started, now)
        self._served.extend([_Served(record.rows, record.length) for record in batch])
        has_changed = self._shape_costs.learn(rows, length, now - execution.started)
        if has_changed or now - self._told_capacity_at > _CAPACITY_SECONDS:
            seconds = lengths.seconds_for_all(self._served, self._budget(self._rule), self._shape_costs)
            self._rows_per_second = lengths.shape_of(self._served)[0] / seconds
            self._ledger.vitals[CAPACITY], self._told_capacity_at = len(self._served) / seconds, now

    def _hand_back_at(self, now: float) -> float:
        """Only once the batch has taken far longer than it should."""
        if self._pace.is_alone or self._expected_seconds is None:
            return super()._hand_back_at(now)
        return self._pace.expected_end + 2 * self._expected_seconds + 5 * self._pace.hold_seconds

    def _look_for_idle_peers(self, now: float) -> None:
        if now >= self._next_question:
            has_backlog = any(feed.backlog and now - feed.heard_at < _ASKING_SECONDS for feed in self._feeds)
            self._next_question = now + _ASKING_SECONDS if has_backlog else inf
            if not has_backlog:
                spawn(self._share_with_idle_peers(jetstream.consumer_of(self._waiting[0].ack_subject)))
        self._next_step.set(self._next_question)

    async def _share_with_idle_peers(self, consumer: str) -> None:
        if idle_peers := await self._count_pulls_of_peers(consumer):
            # A busy peer has a pull open too, for a moment before its batch ends.
            await asyncio.sleep(_SECOND_LOOK_SECONDS)
            idle_peers = min(idle_peers, await self._count_pulls_of_peers(consumer))
        if self._running:
            for record in lengths.to_share(self._waiting, idle_peers):
                self._responder.hand_back(record)
            self._waiting = [record for record in self._waiting if not record.is_ended]
        self._next_question = time.monotonic() + max(_ASKING_SECONDS, (self._expected_seconds or 0) / 10)
        self._wake()

    async def _count_pulls_of_peers(self, consumer: str) -> int:
        now, stream = time.monotonic(), self._bus.names.stream(self._launch.spec.name)
        own = sum(feed.lane.consumer == consumer and feed.has_open_pull(now) for feed in self._feeds)
        try:
            return max(0, (await jetstream.call(self._bus, f"CONSUMER.INFO.{stream}.{consumer}"))["num_waiting"] - own)
        except BROKER_ERRORS:
            return 1

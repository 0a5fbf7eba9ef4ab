"""Batches for a model with mixed lengths. The instance holds more than a batch, to run those of a length together.

What it holds and does not run, it keeps only while its peers are busy. An idle one shows as an open pull at the broker.
"""

import asyncio
import time
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from math import inf

from ...runtime.nats import jetstream
from ...runtime.nats.bus import BROKER_ERRORS
from ...runtime.process import spawn
from ...runtime.telemetry import stats
from ...scheduler.policy import lengths
from ...scheduler.policy.batching import BatchRule, Start, Wait, plan
from ...scheduler.policy.costs import Costs
from ...scheduler.policy.shape_costs import ShapeCosts
from ...schemas.config.padding import Padding
from ..ledger import CAPACITY
from .loop import Loop, Stage
from .queue_source import QueueSource
from .record import Record
from .table import Ending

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


class ByLength:
    """A batch costs by its rows and its longest length."""

    def __init__(self, loop: Loop, source: QueueSource, next_stage: Stage) -> None:
        self.rule = BatchRule.of(loop.model.config)
        self.costs, self._shape_costs = Costs(self.rule.max_rows), ShapeCosts()
        self._loop, self._table, self._source, self._pace = loop, loop.table, source, source.pace
        self._padding, self._next_stage = Padding.of(loop.model.config), next_stage
        self._served = deque[_Served](maxlen=lengths.rows_ahead(self.rule.max_rows, 0, is_alone=True))
        self._rows_per_second, self._told_capacity_at = 0.0, -inf
        # Of the batch that started last.
        self._expected_seconds: float | None = None
        self._next_question, self._split_through = 0.0, -inf
        self._pace.keeps_surplus = True
        loop.on_briefing.append(self._set_rows_ahead)
        loop.on_step.append(self._watch_surplus)

    def measure(self, records: list[Record]) -> None:
        length = self._padding.length_of(records[0].request.inputs)
        for record in records:
            record.length = length
        self._next_stage(records)

    def _budget(self, rule: BatchRule) -> lengths.Budget:
        return lengths.Budget(rule.max_rows, self._padding.max_tokens)

    def _set_rows_ahead(self) -> None:
        ahead = lengths.rows_ahead(self.rule.max_rows, self._rows_per_second, self._pace.is_alone)
        self._pace.rule = replace(self.rule, max_rows=ahead)

    def triage(self, rule: BatchRule, backlog: int, now: float) -> tuple[Sequence[Record], BatchRule]:
        return lengths.hopeless(self._table.waiting, self._budget(rule), self._shape_costs, backlog, now), rule

    def plan(self, rule: BatchRule, now: float, closes_at: float) -> Start[Record] | Wait:
        waiting = self._table.waiting
        if rule.window and self._may_wait() and isinstance(decision := plan(waiting, rule, now, closes_at), Wait):
            return decision
        starts_at = max(now, self._pace.expected_end) if self._loop.batches else now
        batch = lengths.choose(waiting, self._budget(rule), self._shape_costs, starts_at)
        if rule.window and rule.rows_in(batch) < rule.max_rows:
            self._split_through = max([record.stored_at for record in waiting if record.key == batch[0].key])
        return Start(batch)

    def _may_wait(self) -> bool:
        """Not once the budget is reached, nor for those that were left out of a batch only for their length."""
        waiting = self._table.waiting
        tokens = sum([record.rows * record.length for record in waiting])
        return tokens < self._padding.max_tokens and waiting[0].stored_at > self._split_through

    def batch_started(self, batch: list[Record]) -> None:
        rows, length = lengths.shape_of(batch)
        self._expected_seconds = self._shape_costs.seconds(rows, length) if self._shape_costs else None
        self._pace.batch_seconds = self._expected_seconds
        tokens, totals = sum([record.rows * record.length for record in batch]), self._loop.ledger.stats.row
        totals[stats.TOKENS] += tokens
        totals[stats.PADDING_TOKENS] += rows * length - tokens

    def learn(self, batch: list[Record], seconds: float, now: float) -> None:
        rows, length = lengths.shape_of(batch)
        self.costs.learn(rows, len(batch), seconds, now)
        self._served.extend([_Served(record.rows, record.length) for record in batch])
        if self._shape_costs.learn(rows, length, seconds) or now - self._told_capacity_at > _CAPACITY_SECONDS:
            total = lengths.seconds_for_all(self._served, self._budget(self.rule), self._shape_costs)
            self._rows_per_second = lengths.shape_of(self._served)[0] / total
            self._loop.ledger.vitals[CAPACITY], self._told_capacity_at = len(self._served) / total, now
            self._set_rows_ahead()

    def _watch_surplus(self, now: float) -> None:
        if not self._loop.batches:
            return
        # On a GPU, the end of the batch before has put its own time here.
        self._pace.batch_seconds = self._expected_seconds
        if not self._table.waiting or self._pace.is_alone:
            return
        if now >= self._next_question:
            has_backlog = any(c.backlog and now - c.heard_at < _ASKING_SECONDS for c in self._source.consumers)
            self._next_question = now + _ASKING_SECONDS if has_backlog else inf
            if not has_backlog:
                spawn(self._share_with_idle_peers(jetstream.consumer_of(self._table.waiting[0].ack_subject)))
        self._loop.next_step.set(self._next_question)

    async def _share_with_idle_peers(self, consumer: str) -> None:
        if idle_peers := await self._count_pulls_of_peers(consumer):
            # A busy peer has a pull open too, for a moment before its batch ends.
            await asyncio.sleep(_SECOND_LOOK_SECONDS)
            idle_peers = min(idle_peers, await self._count_pulls_of_peers(consumer))
        if self._loop.batches:
            self._table.finish(lengths.to_share(self._table.waiting, idle_peers), Ending.HANDED_BACK)
        self._next_question = time.monotonic() + max(_ASKING_SECONDS, (self._expected_seconds or 0) / 10)
        self._loop.wake()

    async def _count_pulls_of_peers(self, consumer: str) -> int:
        bus, now = self._loop.bus, time.monotonic()
        own = sum(c.lane.consumer == consumer and c.has_open_pull(now) for c in self._source.consumers)
        try:
            info = await jetstream.call(
                bus, f"CONSUMER.INFO.{bus.names.stream(self._loop.launch.spec.name)}.{consumer}"
            )
        except BROKER_ERRORS:
            return 1
        return max(0, info["num_waiting"] - own)

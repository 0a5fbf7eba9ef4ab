"""Dynamic batching: the usual batch policy. `scheduler/policy/` has the decisions that it applies."""

from collections.abc import Sequence
from math import inf
from operator import attrgetter
from typing import Protocol

from ...scheduler.policy.admission import latest_start, time_needed, too_late, triage
from ...scheduler.policy.batching import BatchRule, MemoryLimit, Start, Urgency, Wait, plan
from ...scheduler.policy.costs import Costs
from ...schemas.config.model_config import priority_levels
from ...schemas.fleet.catalog import BACKGROUND
from ..ledger import CAPACITY
from ..model.outcomes import Execution, Pending
from .loop import Loop
from .queue_source import QueueSource
from .record import STREAMING, Record
from .table import Ending

_CAPACITY_SECONDS = 0.1
_deadline, _is_abandoned = attrgetter("deadline"), attrgetter("request.is_abandoned")


class Sizing(Protocol):
    """Knows what a model's batches cost, and so which requests go together."""

    rule: BatchRule
    costs: Costs

    def triage(self, rule: BatchRule, backlog: int, now: float) -> tuple[Sequence[Record], BatchRule]:
        """The waiting requests that can no longer be run in time, and a rule under which the rest can."""
        ...

    def plan(self, rule: BatchRule, now: float, closes_at: float) -> Start[Record] | Wait: ...

    def batch_started(self, batch: list[Record]) -> None: ...

    def learn(self, batch: list[Record], seconds: float, now: float) -> None: ...


class ByRows:
    """A batch costs by its rows, and is formed by Triton's rules."""

    def __init__(self, loop: Loop) -> None:
        self.rule = BatchRule.of(loop.model.config)
        self.costs = Costs(self.rule.max_rows)
        self._table, self._vitals, self._told_capacity_at = loop.table, loop.ledger.vitals, -inf

    def triage(self, rule: BatchRule, backlog: int, now: float) -> tuple[Sequence[Record], BatchRule]:
        if self._table.next_due > now + 2 * time_needed(self.costs, rule.max_rows):
            return (), rule
        refused, max_rows = triage(self._table.waiting, rule, self.costs, backlog, now)
        return refused, rule.within(max_rows)

    def plan(self, rule: BatchRule, now: float, closes_at: float) -> Start[Record] | Wait:
        return plan(self._table.waiting, rule, now, closes_at)

    def batch_started(self, batch: list[Record]) -> None:
        pass

    def learn(self, batch: list[Record], seconds: float, now: float) -> None:
        is_new = self.costs.learn(self.rule.rows_in(batch), len(batch), seconds, now)
        if is_new or now - self._told_capacity_at > _CAPACITY_SECONDS:
            self._vitals[CAPACITY], self._told_capacity_at = self.costs.requests_per_second, now


def next_batch(loop: Loop, sizing: Sizing, rule: BatchRule, now: float) -> Start[Record] | Wait:
    """The batch that starts now, or else the end of the delay window, for which it sets a step.

    The wait for the rate limiter has no known end.
    """
    waiting, closes_at = loop.table.waiting, inf
    if rule.window:
        closes_at = latest_start(sizing.costs, rule.rows_in(waiting), min(waiting, key=_deadline))
        # A queue policy must not refuse a request that only the window is keeping.
        closes_at = min(closes_at, *[record.start_by / 2 + record.stored_at / 2 for record in waiting])
    decision = sizing.plan(rule, now, closes_at)
    if isinstance(decision, Wait):
        loop.replies.sampler.window_opens(now)
        loop.next_step.set(decision.until)
    elif loop.permit and not loop.permit.ask():
        return Wait(inf)
    return decision


def learn_cost(loop: Loop, sizing: Sizing, batch: list[Record], executions: list[Execution]) -> None:
    """Only from a batch that shows all of its cost: none of its work was cut short, or goes on afterwards."""
    execution = executions[0]
    if len(executions) > 1 or execution.has_raised or loop.model.only_forwards or any(map(_is_abandoned, batch)):
        return
    if loop.model.host.has_response_queues and not all(map(_is_complete, batch, execution.outcomes)):
        return
    sizing.learn(batch, execution.scattered - execution.started, execution.scattered)


def _is_complete(record: Record, outcome: object) -> bool:
    return not isinstance(outcome, Pending) or record.request.response_queue.has_final


class DynamicBatches:
    def __init__(self, loop: Loop, source: QueueSource, sizing: Sizing) -> None:
        self._loop, self._table, self._source, self._sizing = loop, loop.table, source, sizing
        self._pace, self._memory_limit = source.pace, MemoryLimit()
        self._urgency, self._has_levels = Urgency(), priority_levels(loop.model.config) > 1

    def advance(self, now: float) -> None:
        loop, table, window_ends = self._loop, self._table, None
        if self._source.rest_if_closed():
            return
        if table.waiting and not loop.batches:
            rule = self._triage(now)
            if table.waiting and not self._source.expects_more(now, rule):
                window_ends = self._start(now, rule)
            elif table.waiting and loop.permit:
                # The rest is only a moment away, which is no reason to lose a turn.
                loop.permit.ask()
        if table.waiting and loop.batches and loop.model.overlaps:
            self._start_early(now)
        if self._sizing.rule.window and self._source.was_overtaken() and window_ends not in (None, inf):
            table.finish(table.waiting, Ending.HANDED_BACK)
            window_ends = None
        self._source.pull(now, window_ends)

    def _triage(self, now: float) -> BatchRule:
        rule = self._memory_limit.apply(self._sizing.rule, now)
        waiting, costs = self._table.waiting, self._sizing.costs
        if rule.joins and (self._has_levels or self._source.has_background or waiting[-1].is_background):
            rule = self._urgency.apply(rule, waiting, costs, now)
            if self._source.has_background:
                most = self._sizing.rule.max_rows
                self._source.background_room = self._urgency.rows_for(BACKGROUND, most, costs, now)
        else:
            self._urgency.seen_at[waiting[0].level] = now
        refused, rule = self._sizing.triage(rule, self._source.backlog, now)
        if refused:
            self._loop.replies.fail(refused, too_late(self._loop.launch.spec.name))
        return rule

    def _start(self, now: float, rule: BatchRule) -> float | None:
        """Returns the end of the delay window, if the requests are to wait for it."""
        if self._table.counts[STREAMING] and self._loop.waits_for_quarantined():
            return None
        decision = next_batch(self._loop, self._sizing, rule, now)
        if isinstance(decision, Wait):
            return decision.until
        self._source.batch_started(decision.batch, now)
        self._sizing.batch_started(decision.batch)
        self._loop.start_batch(decision.batch)
        return None

    def _start_early(self, now: float) -> None:
        """Starts a second batch: only one that could not grow, and never beside a request in quarantine."""
        if (due := self._pace.early_start) > now:
            self._loop.next_step.set(due)
            return
        rule, waiting = self._triage(max(now, self._pace.expected_end)), self._table.waiting
        if not waiting or waiting[0].is_quarantined or self._loop.batches[0][0].is_quarantined:
            return
        if rule.rows_in(waiting) >= max(rule.preferred) and not self._source.expects_more(now, rule):
            self._start(now, rule)

    def batch_ended(self, batch: list[Record], executions: list[Execution]) -> None:
        self._source.batch_ended(executions)
        learn_cost(self._loop, self._sizing, batch, executions)
        # Where a request fails alone, the fault is its own, and says nothing about the size of batches.
        if len(executions) > 1 and any(e.ran_out for e in executions) and not any(e.has_raised for e in executions):
            records = iter(batch)
            fitted = max([self._sizing.rule.rows_in([next(records) for _ in e.outcomes]) for e in executions])
            self._memory_limit.lower_to(fitted, executions[-1].scattered)

"""Fair shares among the steps that wait in a sequence model's instance. Unlike requests, they are all at hand."""

import itertools

from ....scheduler.policy.batching import BatchRule, Start, Wait, plan
from ....scheduler.policy.shares import Shares
from ....scheduler.weights import Weights
from ..batches import ByRows
from ..loop import Loop
from ..record import Record


class ByShares(ByRows):
    """Forms batches as `ByRows` does, from the steps of the tenants that are owed most."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._shares, self._numbers = Shares(Weights(loop.bus).of), itertools.count()
        self._waiting: dict[Record, int] = {}
        loop.table.on_finish.append(self._forget)

    def plan(self, rule: BatchRule, now: float, closes_at: float) -> Start[Record] | Wait:
        waiting = self._table.waiting
        if len(waiting) <= rule.max_rows or not any(record.request.tenant for record in waiting):
            return super().plan(rule, now, closes_at)
        for record in waiting:
            if record not in self._waiting:
                number = self._waiting[record] = next(self._numbers)
                self._shares.add(0, number, record.request.tenant)
        by_number = {self._waiting[record]: record for record in waiting}
        fair = self._shares.next_up(0, 2 * rule.max_rows, rule.max_rows)
        return plan([by_number[number] for number in fair], rule, now, closes_at)

    def batch_started(self, batch: list[Record]) -> None:
        self._forget(batch, has_started=True)

    def batch_ended(self, batch: list[Record], seconds: float) -> None:
        for record in batch if self._waiting else ():
            self._shares.report(record.request.tenant, seconds / len(batch), 1)

    def _forget(self, records: list[Record], *_: object, has_started: bool = False) -> None:
        for record in records if self._waiting else ():
            self._shares.remove(0, self._waiting.pop(record, -1), has_started=has_started)

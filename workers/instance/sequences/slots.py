"""The batch policy of a sequence model. Its router sends one step of each sequence at a time, so any can be joined."""

from ....scheduler.policy.batching import Start
from ...model.outcomes import Execution
from ..batches import learn_cost, next_batch
from ..loop import Loop
from ..record import STREAMING, Record
from .replies import step_of
from .sharing import ByShares


class SlotBatches:
    def __init__(self, loop: Loop) -> None:
        assert loop.model.sequence_tensors
        self._loop, self._tensors, self._sizing = loop, loop.model.sequence_tensors, ByShares(loop)
        # With the strategy `direct`, a sequence keeps its row from batch to batch.
        self._is_direct = "oldest" not in loop.model.config["sequence_batching"] and self._sizing.rule.joins

    def advance(self, now: float) -> None:
        loop = self._loop
        if not loop.table.waiting or loop.batches or (loop.table.counts[STREAMING] and loop.waits_for_quarantined()):
            return
        if not isinstance(decision := next_batch(loop, self._sizing, self._sizing.rule, now), Start):
            return
        batch, requests = decision.batch, None
        self._sizing.batch_started(batch)
        if self._is_direct:
            batch.sort(key=_slot_of)
            by_slot, filler = {_slot_of(r): r.request for r in batch}, self._tensors.filler(batch[0].request)
            requests = [by_slot.get(slot, filler) for slot in range(max(by_slot) + 1)]
        loop.start_batch(batch, requests)

    def batch_ended(self, batch: list[Record], executions: list[Execution]) -> None:
        if self._is_direct:
            slots, first = set(map(_slot_of, batch)), 0
            for execution in executions:
                outcomes = list(enumerate(execution.outcomes, first))
                execution.outcomes[:] = [outcome for slot, outcome in outcomes if slot in slots]
                first += len(outcomes)
        self._sizing.batch_ended(batch, executions[-1].scattered - executions[0].started)
        learn_cost(self._loop, self._sizing, batch, executions)


def _slot_of(record: Record) -> int:
    return step_of(record).sequence.slot

"""The batch policy for `iterative_sequence`: a request goes into batch after batch, until the model lets it go.

A whole sequence is one queued request, so it needs no router.
"""

import itertools
from functools import partial

from ...scheduler.policy.batching import BatchRule, background_share
from ...schemas.config.sequences import Mark, Reason, SequenceId, SequenceRule, key_of, slots_of
from ...schemas.errors import invalid
from ..model.outcomes import Execution
from .loop import Loop, Stage
from .queue_source import QueueSource
from .record import STREAMING, Record


class IterativeBatches:
    def __init__(self, loop: Loop, source: QueueSource, next_stage: Stage) -> None:
        model = loop.model
        assert model.sequence_tensors
        self._loop, self._table, self._source, self._next_stage = loop, loop.table, source, next_stage
        self._tensors, self._slots = model.sequence_tensors, slots_of(model.config)
        self._max_rows = BatchRule.of(model.config).max_rows
        self._takes_strings = SequenceRule.of(model.config).id_datatype == "BYTES"
        self._numbers = itertools.count(1)
        # Those that hold a slot, with their ids.
        self._ids: dict[Record, SequenceId] = {}
        # Those of them that wait for a batch, longest first.
        self._due: list[Record] = []
        loop.on_reschedule = partial(self._schedule, is_start=False)

    def check(self, records: list[Record]) -> None:
        if (rows := records[0].rows) == 1:
            self._next_stage(records)
        else:
            self._loop.replies.fail(records, invalid(f"an iterative sequence must specify batch-size 1, got {rows}"))

    def advance(self, now: float) -> None:
        loop, table = self._loop, self._table
        if not loop.batches:
            self._free_slots()
        if not self._source.rest_if_closed() and not loop.batches:
            while table.waiting and self._has_slot_for(table.waiting[0]) and not loop.waits_for_quarantined():
                self._give_slot(table.waiting[0], now)
        due = [] if loop.batches else [record for record in self._due if record.state is STREAMING]
        if due and (not loop.permit or loop.permit.ask()):
            batch = [record for record in due if record.key == due[0].key][: self._max_rows]
            self._due = [record for record in due if record not in batch]
            self._source.batch_started(batch, now)
            loop.start_batch(batch)
        self._source.background_room = background_share(self._slots) - len(self._ids)
        # One that is alone keeps what it has pulled, since nobody else could run it.
        if not self._source.rest_if_closed(len(self._ids) >= self._slots and not self._source.pace.is_alone):
            self._source.pull(now, None)

    def batch_ended(self, batch: list[Record], executions: list[Execution]) -> None:
        """One batch says nothing of how long a request takes, so no cost is learned."""
        self._source.batch_ended(executions)

    def _has_slot_for(self, record: Record) -> bool:
        return len(self._ids) < (background_share(self._slots) if record.is_background else self._slots)

    def _give_slot(self, record: Record, now: float) -> None:
        number = next(self._numbers) % (1 << 31) or next(self._numbers) % (1 << 31)
        self._ids[record] = str(number) if self._takes_strings else number
        self._schedule(record, is_start=True)
        self._loop.model.host.response_queue(record.request)
        self._table.move([record], STREAMING)
        self._loop.streams.follow(record, now, 1, is_in_model=True)

    def _free_slots(self) -> None:
        """A sequence ends with the first batch that does not reschedule it, even if its answers are still to come."""
        self._due = [record for record in self._due if record.state is STREAMING]
        for record in self._ids.keys() - self._due:
            reason = str(Reason.CANCELLED if record.request.is_abandoned else Reason.ENDED)
            self._loop.run_between_batches(partial(self._loop.model.end_sequence, self._ids.pop(record), reason))

    def _schedule(self, record: Record, *, is_start: bool) -> None:
        self._due.append(record)
        request, key = record.request, key_of(self._ids[record])
        # The requests of a pack share their parameters.
        marks = {"sequence_id": self._ids[record], "sequence_start": is_start, "sequence_end": False}
        request.parameters = request.parameters | marks
        request.inputs = [tensor for tensor in request.inputs if tensor.name not in self._tensors.input_names]
        self._tensors.dress(request, Mark(key, is_start, False), self._tensors.id_tensors(key), [])

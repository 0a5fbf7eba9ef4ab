"""An instance of a model with `iterative_sequence`: a request goes into batch after batch, until the model lets it go.

A whole sequence is one queued request, so it needs no router.
"""

import itertools
import time
from collections.abc import Callable
from functools import partial

from ...runtime.nats.bus import Bus
from ...schemas.config.sequences import Mark, Reason, SequenceId, SequenceRule, key_of, slots_of
from ...schemas.errors import invalid
from ..launch import Launch
from ..ledger import Ledger
from ..model.loaded import Model
from ..model.outcomes import Execution
from .batcher import Work
from .queue_batcher import QueueBatcher
from .record import Record


class IterativeBatcher(QueueBatcher):
    def __init__(self, bus: Bus, launch: Launch, model: Model, ledger: Ledger, execute: Callable[[Work], None]) -> None:
        super().__init__(bus, launch, model, ledger, execute)
        assert model.sequence_tensors
        self._tensors, self._slots = model.sequence_tensors, slots_of(model.config)
        self._takes_strings = SequenceRule.of(model.config).id_datatype == "BYTES"
        self._numbers = itertools.count(1)
        self._ids: dict[Record, SequenceId] = {}
        # Those that hold a slot and are not running, longest waiting first.
        self._line: list[Record] = []

    def _is_full(self) -> bool:
        # One that is alone keeps what it has pulled, since nobody else could run it.
        return super()._is_full() or (len(self._ids) >= self._slots and not self._pace.is_alone)

    def _enqueue(self, records: list[Record]) -> None:
        if records[0].rows == 1:
            super()._enqueue(records)
            return
        for record in records:
            self._responder.fail(record, invalid(f"an iterative sequence must specify batch-size 1, got {record.rows}"))

    def _go_again(self, record: Record) -> None:
        self._dress(record, is_start=False)
        self._line.append(record)

    def _learn(self, batch: list[Record], execution: Execution) -> None:
        """One batch says nothing of how long a request takes."""

    def _start_batch(self, *_: object, **__: object) -> None:
        """`_step` does."""

    def _step(self) -> None:
        if not self._running:
            self._free_slots()
            room = 0 if self._is_draining else self._slots
            while self._waiting and len(self._ids) < room and not self._waits_for_suspect():
                self._give_slot(self._waiting.pop(0))
            if self._line:
                batch = [record for record in self._line if record.key == self._line[0].key][: self._rule.max_rows]
                self._line = [record for record in self._line if record not in batch]
                self._run(batch)
        super()._step()

    def _give_slot(self, record: Record) -> None:
        number = next(self._numbers) % (1 << 31) or next(self._numbers) % (1 << 31)
        self._ids[record] = record.request.parameters["sequence_id"] = str(number) if self._takes_strings else number
        self._dress(record, is_start=True)
        self._model.host.response_queue(record.request)
        self._streams.adopt(record, time.monotonic(), 1, is_in_model=True)
        self._line.append(record)

    def _free_slots(self) -> None:
        self._line = [record for record in self._line if not record.is_ended]
        for record in self._ids.keys() - self._line:
            reason = Reason.CANCELLED if record.request.is_abandoned else Reason.ENDED
            self._run_on_model_thread(partial(self._model.end_sequence, self._ids.pop(record), str(reason)))

    def _dress(self, record: Record, *, is_start: bool) -> None:
        request, key = record.request, key_of(self._ids[record])
        request.parameters.update(sequence_start=is_start, sequence_end=False)
        request.inputs = [tensor for tensor in request.inputs if tensor.name not in self._tensors.input_names]
        self._tensors.dress(request, Mark(key, is_start, False), self._tensors.id_tensors(key), [])

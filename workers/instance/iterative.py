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
from .job import Job
from .queue_batcher import QueueBatcher


class IterativeBatcher(QueueBatcher):
    def __init__(self, bus: Bus, launch: Launch, model: Model, ledger: Ledger, execute: Callable[[Work], None]) -> None:
        super().__init__(bus, launch, model, ledger, execute)
        assert model.sequence_tensors
        self._tensors, self._slots = model.sequence_tensors, slots_of(model.config)
        self._takes_strings = SequenceRule.of(model.config).id_datatype == "BYTES"
        self._numbers = itertools.count(1)
        self._ids: dict[Job, SequenceId] = {}
        # Those that hold a slot and are not running, longest waiting first.
        self._line: list[Job] = []

    def _is_full(self) -> bool:
        # One that is alone keeps what it has pulled, since nobody else could run it.
        return super()._is_full() or (len(self._ids) >= self._slots and not self._pace.is_alone)

    def _enqueue(self, jobs: list[Job]) -> None:
        if jobs[0].rows == 1:
            super()._enqueue(jobs)
            return
        for job in jobs:
            self._responder.fail(job, invalid(f"an iterative sequence must specify batch-size 1, got {job.rows}"))

    def _go_again(self, job: Job) -> None:
        self._dress(job, is_start=False)
        self._line.append(job)

    def _learn(self, batch: list[Job], execution: Execution) -> None:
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
                batch = [job for job in self._line if job.key == self._line[0].key][: self._rule.max_rows]
                self._line = [job for job in self._line if job not in batch]
                self._run(batch)
        super()._step()

    def _give_slot(self, job: Job) -> None:
        number = next(self._numbers) % (1 << 31) or next(self._numbers) % (1 << 31)
        self._ids[job] = job.request.parameters["sequence_id"] = str(number) if self._takes_strings else number
        self._dress(job, is_start=True)
        self._model.host.outlet(job.request)
        self._streams.adopt(job, time.monotonic(), 1, is_in_model=True)
        self._line.append(job)

    def _free_slots(self) -> None:
        self._line = [job for job in self._line if not job.is_ended]
        for job in self._ids.keys() - self._line:
            reason = Reason.CANCELLED if job.request.is_abandoned else Reason.ENDED
            self._run_on_model_thread(partial(self._model.end_sequence, self._ids.pop(job), str(reason)))

    def _dress(self, job: Job, *, is_start: bool) -> None:
        request, key = job.request, key_of(self._ids[job])
        request.parameters.update(sequence_start=is_start, sequence_end=False)
        request.inputs = [tensor for tensor in request.inputs if tensor.name not in self._tensors.input_names]
        self._tensors.dress(request, Mark(key, is_start, False), self._tensors.id_tensors(key), [])

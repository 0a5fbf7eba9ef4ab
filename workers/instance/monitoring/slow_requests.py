"""What an instance notes for the doctor, at a few comparisons a batch. Its supervisor gets it once a second."""

import time
from collections.abc import Callable
from math import inf
from typing import Any

from ....runtime.queue.tickets import total_bytes
from ....runtime.telemetry import stats
from ....runtime.telemetry.slowest import SlowBatch, SlowRequest
from ....runtime.telemetry.stats import ModelStats
from ....runtime.telemetry.vitals import Monitor, Vitals
from ....schemas.errors import Code
from ...model.host import Host
from ...model.outcomes import Execution
from ..record import Record

_ID_LENGTH = 128
_GIVING_UP = (Code.DEADLINE_EXCEEDED, Code.CANCELLED, Code.RESOURCE_EXHAUSTED)


def _id_of(record: Record) -> str:
    return str(record.envelope.id)[:_ID_LENGTH].encode(errors="replace").decode()


class SlowRequestSampler:
    def __init__(self, host: Host, totals: ModelStats, is_busy: Callable[[], object]) -> None:
        self._host, self._row = host, totals.row
        self._model, self._instance = host.launch.spec.name, host.launch.name
        self.monitor = Monitor(self._report, is_busy)
        self._before = self.monitor.latest
        self._loaded_at = self._started_at = self._free_since = time.monotonic()
        self._window_opened_at, self._batches = inf, 0
        self._request: SlowRequest | None = None
        self._batch: SlowBatch | None = None
        host.tell_supervisor({"totals": self.monitor.totals()})

    def window_opens(self, now: float) -> None:
        """The instance is free, and holds requests back for more to come."""
        self._window_opened_at = min(now, self._window_opened_at)

    def batch_starts(self, batch: list[Record], now: float) -> None:
        self.monitor.stir()
        if (opened_at := self._window_opened_at) < now:
            self._row[stats.WINDOW_US] += int(sum([now - max(opened_at, record.stored_at) for record in batch]) * 1e6)
        self._row[stats.IDLE_WAIT_US] += int(max(0, now - max(self._free_since, batch[0].stored_at)) * 1e6)
        self._before, self._started_at = self.monitor.latest, now
        self._window_opened_at = self._free_since = inf

    def batch_ends(self, batch: list[Record], executions: list[Execution]) -> None:
        if not executions or not batch:
            return
        ended = self._free_since = executions[-1].scattered
        seconds = ended - executions[0].started
        if self._batch is None or seconds > self._batch.seconds:
            before, now, sizes = (
                self._before,
                self.monitor.read(),
                [total_bytes(record.request.inputs) for record in batch],
            )
            waited = max(now.main_wait - before.main_wait, now.loop_wait - before.loop_wait)
            self._batch = SlowBatch(
                at=ended,
                instance=self._instance,
                seconds=seconds,
                rows=sum([record.rows for record in batch]),
                number=self._batches,
                cpu=now.main_cpu - before.main_cpu,
                cpu_wait=waited,
                gc=now.gc - before.gc,
                id=_id_of(batch[sizes.index(max(sizes))]),
                input_bytes=max(sizes),
                least_bytes=min(*sizes, self._batch.least_bytes if self._batch else sizes[0]),
            )
        self._batches += 1

    def answered(self, oldest: Record, execution: Execution, rows: int) -> None:
        _, started, gathered, ran, ended, *_ = execution
        if self._request is None or ended - oldest.stored_at > self._request.seconds:
            self._note(
                oldest, ended, rows, (started - oldest.stored_at, gathered - started, ran - gathered, ended - ran)
            )

    def failed(self, record: Record, code: Code) -> None:
        if code not in _GIVING_UP:
            return
        now = time.monotonic()
        # A caller who sends no deadline shows its patience by leaving.
        self._row[stats.GIVEN_UP] += 1
        self._row[stats.PATIENCE_US] += int(
            ((now if code is Code.CANCELLED else record.deadline) - record.stored_at) * 1e6
        )
        # When a stream began is not known here.
        if not record.request.response_queue and (
            self._request is None or now - record.stored_at > self._request.seconds
        ):
            batch = self._host.running_records()
            started, rows = (self._started_at, sum([other.rows for other in batch])) if record in batch else (now, 0)
            self._note(record, now, rows, (started - record.stored_at, 0.0, now - started, 0.0), code.value)

    def _note(
        self, record: Record, at: float, rows: int, stages: tuple[float, float, float, float], error: str = ""
    ) -> None:
        self.monitor.stir()
        loading = max(0.0, self._loaded_at - record.stored_at)
        self._request = SlowRequest(
            at, _id_of(record), self._model, self._instance, rows, at - record.stored_at, *stages, error, loading
        )

    def _report(self, vitals: Vitals) -> None:
        notes: dict[str, Any] = {"request": self._request, "batch": self._batch}
        if link := self._host.link:
            notes["calls"], link.time_in_calls = link.time_in_calls, {}
        self._request = self._batch = None
        self._host.tell_supervisor({"totals": self.monitor.totals(), "vitals": vitals, "notes": notes})

"""What an instance notes for the doctor, at a few comparisons a batch. Its supervisor gets it once a second."""

import heapq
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
from ..record import STREAMING, Record

_ID_LENGTH = 128
# Whose slowest request of each second is kept.
_MOST_TENANTS = 8
_GIVING_UP = (Code.DEADLINE_EXCEEDED, Code.CANCELLED, Code.RESOURCE_EXHAUSTED)


_Stages = tuple[float, float, float, float]


def _shortened(request_id: str | int) -> str:
    return str(request_id)[:_ID_LENGTH].encode(errors="replace").decode()


class SlowRequestSampler:
    def __init__(self, host: Host, totals: ModelStats, is_busy: Callable[[], object]) -> None:
        self._host, self._row = host, totals.row
        self._model, self._instance = host.launch.spec.name, host.launch.name
        self.monitor = Monitor(self._report, is_busy)
        self._before = self.monitor.latest
        self._loaded_at = self._started_at = self._free_since = time.monotonic()
        self._window_opened_at, self._batches = inf, 0
        # By tenant, this second's slowest: its seconds, id, end, batch size, stages and error.
        self._slowest: dict[str, tuple[float, str | int, float, int, _Stages, str]] = {}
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
                id=_shortened(batch[sizes.index(max(sizes))].envelope.id),
                input_bytes=max(sizes),
                least_bytes=min(*sizes, self._batch.least_bytes if self._batch else sizes[0]),
            )
        self._batches += 1

    def answered(self, oldest: Record, execution: Execution, rows: int) -> None:
        _, started, gathered, ran, ended, *_ = execution
        if self._is_slowest(oldest, ended):
            self._note(
                oldest, ended, rows, (started - oldest.stored_at, gathered - started, ran - gathered, ended - ran)
            )

    def failed(self, record: Record, code: Code) -> None:
        if code not in _GIVING_UP or record.is_background:
            return
        now = time.monotonic()
        # A caller who sends no deadline shows its patience by leaving.
        self._row[stats.GIVEN_UP] += 1
        self._row[stats.PATIENCE_US] += int(
            ((now if code is Code.CANCELLED else record.deadline) - record.stored_at) * 1e6
        )
        # When a stream began is not known here.
        if not (record.state is STREAMING or record.request.response_queue) and self._is_slowest(record, now):
            batch = self._host.running_records()
            started, rows = (self._started_at, sum([other.rows for other in batch])) if record in batch else (now, 0)
            self._note(record, now, rows, (started - record.stored_at, 0.0, now - started, 0.0), code.value)

    def close(self) -> None:
        """Reports its last requests. An instance that is soon evicted has no others."""
        if self._slowest:
            self.monitor.flush()

    def _is_slowest(self, record: Record, ended: float) -> bool:
        """Never for a background request, which is meant to wait and would hide the live ones."""
        known = self._slowest.get(record.request.tenant)
        return (known is None or ended - record.stored_at > known[0]) and not record.is_background

    def _note(self, record: Record, at: float, rows: int, stages: _Stages, error: str = "") -> None:
        self.monitor.stir()
        self._slowest[record.request.tenant] = (at - record.stored_at, record.envelope.id, at, rows, stages, error)

    def _take_slowest(self) -> dict[str, SlowRequest]:
        """By tenant, slowest first."""
        kept, self._slowest = heapq.nlargest(_MOST_TENANTS, self._slowest.items(), key=lambda pair: pair[1][0]), {}
        requests = {}
        for tenant, (seconds, request_id, at, rows, stages, error) in kept:
            loading = max(0.0, self._loaded_at - (at - seconds))
            requests[tenant] = SlowRequest(
                at, _shortened(request_id), self._model, self._instance, rows, seconds, *stages, error, loading
            )
        return requests

    def _report(self, vitals: Vitals) -> None:
        slowest = self._take_slowest()
        notes: dict[str, Any] = {"request": next(iter(slowest.values()), None), "batch": self._batch}
        if named := {tenant: request for tenant, request in slowest.items() if tenant}:
            notes["by_tenant"] = named
        if link := self._host.link:
            notes["calls"], link.time_in_calls = link.time_in_calls, {}
        self._batch = None
        self._host.tell_supervisor({"totals": self.monitor.totals(), "vitals": vitals, "notes": notes})

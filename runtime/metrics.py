"""Gathers the whole fleet's counters when Prometheus asks, and serves them."""

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgpack
from nats.aio.msg import Msg
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric

from ..schemas.catalog import FleetView, State
from ..schemas.sequences import has_sequences
from . import queues, stats
from .bus import BROKER_ERRORS, Bus
from .catalog import Catalog
from .process import wait_for_event
from .stats import Histogram, ModelStats, StatsBook

_ANSWER_SECONDS = 1.0
# A member that is silent for this long is not coming back with the same counters.
_GONE_SECONDS = 3600.0

_COUNTERS: dict[str, tuple[int, str]] = {
    "nv_inference_request_success": (stats.SUCCESSES, "Requests that succeeded"),
    "nv_inference_count": (stats.ROWS, "Rows in the requests that succeeded"),
    "nv_inference_exec_count": (stats.EXECUTIONS, "Batches run"),
    **{
        f"nv_inference_{stage}_duration_us": (histogram.total, f"Microseconds that requests spent in stage {stage}")
        for stage, histogram in stats.STAGES.items()
        if stage != "gateway"
    },
    "inferfleet_rubbish_total": (stats.RUBBISH, "Queued messages that were not valid requests"),
    "inferfleet_handed_back_total": (stats.HANDED_BACK, "Requests returned to the queue before they finished"),
    "inferfleet_instance_restarts_total": (stats.RESTARTS, "Instances that died"),
}
_SEQUENCE_COUNTERS = {
    "reaped": (stats.REAPED, "Sequences that were idle for too long"),
    "lost": (stats.LOST, "Sequences whose state was lost"),
    "moved": (stats.MOVED, "Sequences that left one instance to go on with another"),
}


@dataclass
class Snapshot:
    view: FleetView
    totals: StatsBook = field(default_factory=StatsBook)
    depths: dict[tuple[str, int], int] = field(default_factory=dict)
    # By model, version and name, from the members that answered.
    gauges: Counter[tuple[str, int, str]] = field(default_factory=Counter)


class MetricsServer:
    """Keeps the last report of members that have left, so that no counter goes down."""

    def __init__(self, bus: Bus, catalog: Catalog) -> None:
        self._bus = bus
        self._catalog = catalog
        self._loop = asyncio.get_running_loop()
        self._reports: dict[str, tuple[float, list[Any]]] = {}
        self._of_the_gone = StatsBook()
        self._listeners: dict[str, Callable[[str], None]] = {}

    def listen(self) -> None:
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self)  # pyright: ignore[reportArgumentType]
        start_http_server(self._bus.settings.metrics_port, self._bus.settings.host, registry)

    async def start(self) -> None:
        await self._bus.subscribe(self._bus.names.internal("report"), self._hear_report)

    def collect(self) -> Iterator[Metric]:
        """Called on the HTTP server's thread."""
        return _families(asyncio.run_coroutine_threadsafe(self._snapshot(), self._loop).result())

    def _hear_report(self, message: Msg) -> None:
        report = msgpack.unpackb(message.data)
        self._reports[report["member"]] = (time.monotonic(), report["rows"])
        if listener := self._listeners.get(report["token"]):
            listener(report["member"])

    async def _ask_members(self) -> set[str]:
        token, heard, done = secrets.token_hex(8), set[str](), asyncio.Event()
        expected = set(self._catalog.view.members)

        def note(member: str) -> None:
            heard.add(member)
            if heard >= expected:
                done.set()

        self._listeners[token] = note
        if self._bus.send(self._bus.names.internal("ask"), token.encode()):
            await wait_for_event(done, _ANSWER_SECONDS)
        del self._listeners[token]
        return heard

    async def _snapshot(self) -> Snapshot:
        live = await self._ask_members()
        snapshot = Snapshot(self._catalog.view)
        for key, totals in self._of_the_gone.items():
            snapshot.totals[key].add(totals.row)
        for member, (heard_at, rows) in list(self._reports.items()):
            is_gone = member not in snapshot.view.members and time.monotonic() - heard_at > _GONE_SECONDS
            for model, version, gauges, row in rows:
                snapshot.totals[model, version].add(row)
                if member in live:
                    snapshot.gauges.update({(model, version, name): value for name, value in gauges.items()})
                if is_gone:
                    self._of_the_gone[model, version].add(row)
            if is_gone:
                del self._reports[member]
        # Without the broker the depth is unknown, and a missing series says so.
        with contextlib.suppress(*BROKER_ERRORS):
            for spec in (snapshot.view.specs or {}).values():
                by_lane = await queues.stored_by_lane(self._bus, spec.name)
                for version in spec.versions:
                    stored = sum(n for lane, n in by_lane.items() if spec.version_for(lane.version) == version)
                    snapshot.depths[spec.name, version] = max(
                        0, stored - snapshot.gauges[spec.name, version, "running"]
                    )
        return snapshot


def _families(snapshot: Snapshot) -> Iterator[Metric]:
    served = [(spec.name, version) for spec in (snapshot.view.specs or {}).values() for version in spec.versions]
    rows = {(model, str(version)): snapshot.totals[model, version] for model, version in served}
    for name, (slot, meaning) in _COUNTERS.items():
        yield _counter(name, meaning, [({"model": m, "version": v}, s.row[slot]) for (m, v), s in rows.items()])
    failures = [
        ({"model": model, "reason": reason, "version": version}, totals.row[slot])
        for (model, version), totals in rows.items()
        for reason, slot in stats.FAILURES.items()
    ]
    yield _counter("nv_inference_request_failure", "Requests that failed", failures)

    labels = ["model", "version"]
    depth = GaugeMetricFamily("nv_inference_pending_request_count", "Requests waiting in the queue", labels=labels)
    for (model, version), waiting in snapshot.depths.items():
        depth.add_metric([model, str(version)], waiting)
    ready = GaugeMetricFamily("inferfleet_instances_ready", "Instances that are serving", labels=labels)
    for model, version in served:
        reports = snapshot.view.instances(model, version)
        ready.add_metric([model, str(version)], sum(report.state == State.READY for report in reports))
    stages = HistogramMetricFamily("inferfleet_stage_seconds", "A request's time by stage", labels=[*labels, "stage"])
    batches = HistogramMetricFamily("inferfleet_batch_size", "Rows in each batch", labels=labels)
    for key, totals in rows.items():
        _add_histogram(batches, [*key], totals, stats.BATCH_SIZE, 1)
        for stage, histogram in stats.STAGES.items():
            _add_histogram(stages, [*key, stage], totals, histogram, 1e6)
    yield from (depth, ready, stages, batches)
    yield from _sequence_families(snapshot)


def _sequence_families(snapshot: Snapshot) -> Iterator[Metric]:
    specs = [spec for spec in (snapshot.view.specs or {}).values() if has_sequences(spec.config)]
    served = [(spec.name, version) for spec in specs for version in spec.versions]
    for name, (slot, meaning) in _SEQUENCE_COUNTERS.items():
        counts = [({"model": m, "version": str(v)}, snapshot.totals[m, v].row[slot]) for m, v in served]
        yield _counter(f"inferfleet_sequences_{name}_total", meaning, counts)
    for name, meaning in (("active", "Sequences that hold a slot"), ("waiting", "Sequences that wait for a slot")):
        family = GaugeMetricFamily(f"inferfleet_sequences_{name}", meaning, labels=["model", "version"])
        for model, version in served:
            if (model, version, name) in snapshot.gauges:
                family.add_metric([model, str(version)], snapshot.gauges[model, version, name])
        yield family


def _counter(name: str, meaning: str, samples: list[tuple[dict[str, str], int]]) -> Metric:
    # The library adds "_total" to a counter's name, and Triton's names have none.
    family = Metric(name.removesuffix("_total"), meaning, "counter" if name.endswith("_total") else "unknown")
    for labels, value in samples:
        family.add_sample(name, labels, value)
    return family


def _add_histogram(
    family: HistogramMetricFamily, labels: list[str], totals: ModelStats, histogram: Histogram, per_unit: float
) -> None:
    buckets: list[tuple[str, float]] = []
    seen = 0
    for slot, bound in enumerate([*(str(bound / per_unit) for bound in histogram.bounds), "+Inf"], histogram.first):
        seen += totals.row[slot]
        buckets.append((bound, seen))
    family.add_metric(labels, buckets, totals.row[histogram.total] / per_unit)

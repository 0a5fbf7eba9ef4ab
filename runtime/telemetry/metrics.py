"""Gathers the whole fleet's counters when Prometheus asks, and serves them."""

import asyncio
import heapq
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric

from ...schemas.config.padding import pads
from ...schemas.config.sequences import has_sequences
from ...schemas.fleet.catalog import State
from ...schemas.fleet.view import FleetView
from ...schemas.wire.generation import generates_text
from ..nats.bus import Bus
from ..process import spawn
from . import stats
from .exposition import serve_metrics
from .gpu_metrics import Readings, gpu_families, read_gpus
from .model_metrics import ModelMetrics, Series
from .stats import Histogram, ModelStats
from .survey import Snapshot, Survey

_COUNTERS: dict[str, tuple[int, str]] = {
    "nv_inference_request_success": (stats.SUCCESSES, "Requests that succeeded"),
    "nv_inference_count": (stats.ROWS, "Rows in the requests that succeeded"),
    "nv_inference_exec_count": (stats.EXECUTIONS, "Batches run"),
    "inferfleet_rubbish_total": (stats.INVALID, "Queued messages that were not valid requests"),
    "inferfleet_handed_back_total": (stats.HANDED_BACK, "Requests returned to the queue before they finished"),
    "inferfleet_instance_restarts_total": (stats.RESTARTS, "Instances that died"),
    "inferfleet_dead_letters_total": (stats.DEAD_LETTERS, "Requests given up on for killing their instances"),
    "inferfleet_out_of_memory_total": (stats.OUT_OF_MEMORY, "Batches that ran out of memory"),
    "inferfleet_timeouts_total": (stats.TIMEOUTS, "Live requests that reached their deadlines"),
    "inferfleet_refusals_total": (stats.REFUSALS, "Live requests refused for load"),
    "inferfleet_cold_starts_total": (stats.COLD_STARTS, "Loads that a request waited for"),
    "inferfleet_evictions_total": (stats.EVICTIONS, "Instances that were ended to make room"),
    "inferfleet_loads_total": (stats.LOADS, "Instances that have loaded"),
    "inferfleet_load_duration_us": (stats.LOAD_US, "Microseconds that those loads took"),
}
# A model's histograms are 150 lines. In a fleet of more models than this, only so many have them.
_MOST_DETAILED = 100
_VITALS = {
    "cpu": ("inferfleet_process_cpu_seconds_total", "CPU time that a process has used"),
    "cpu_wait": ("inferfleet_process_cpu_wait_seconds_total", "Time that its main thread has waited for a core"),
    "throttled": ("inferfleet_process_throttled_seconds_total", "Time that a quota has held its control group back"),
    "gc": ("inferfleet_process_gc_seconds_total", "Time that it has spent collecting garbage"),
    "lag": ("inferfleet_process_loop_lag_seconds_total", "How late its event loop has been, while it had work"),
    "rss": ("inferfleet_process_resident_bytes", "Its resident memory, without mapped files and shared memory"),
    "nats": ("inferfleet_nats_round_trip_seconds", "Its longest round trip to NATS in the last second"),
    "redis": ("inferfleet_redis_round_trip_seconds", "Its longest round trip to Redis in the last second"),
}
_SEQUENCE_COUNTERS = {
    "reaped": (stats.REAPED, "Sequences that were idle for too long"),
    "lost": (stats.LOST, "Sequences whose state was lost"),
    "moved": (stats.MOVED, "Sequences that left one instance to go on with another"),
}
_CACHE_COUNTERS = {
    "num_hits": (stats.CACHE_HITS, "Requests answered from the response cache"),
    "hit_duration": (stats.CACHE_HIT_US, "Microseconds that hits spent being looked up"),
    "num_misses": (stats.CACHE_MISSES, "Requests that the model answered for want of a cached answer"),
    "miss_duration": (stats.CACHE_MISS_US, "Microseconds that misses spent being looked up"),
}
_PADDING_COUNTERS = {
    "inferfleet_tokens_total": (stats.TOKENS, "Rows times length, of the requests in batches of mixed lengths"),
    "inferfleet_padding_tokens_total": (stats.PADDING_TOKENS, "What padding added to inferfleet_tokens_total"),
}
_SIGNALS = {
    "depth": "Live requests waiting in the queue",
    "in_flight": "Live requests being run",
    "oldest_age_seconds": "The age of the oldest unanswered live request, while any waits",
    "arrivals_per_second": "Live requests offered, refused ones included, over the last four to five seconds",
    "capacity_per_instance": "Requests a second that one instance can serve",
    "wanted_instances": "Instances that the load needs",
    "background_depth": "Jobs and background requests that are waiting",
    "background_in_flight": "Jobs and background requests being run",
}


class MetricsServer:
    def __init__(self, survey: Survey, bus: Bus) -> None:
        self._survey, self._bus, self._loop = survey, bus, asyncio.get_running_loop()
        self._of_models = ModelMetrics(bus)

    def listen(self, host: str, port: int) -> None:
        serve_metrics(host, port, self)
        spawn(self._of_models.listen())

    def collect(self) -> Iterator[Metric]:
        """Yields the fleet's metrics for one scrape. It runs on the HTTP server's thread."""
        snapshot, of_gpus, of_models = asyncio.run_coroutine_threadsafe(self._take(), self._loop).result()
        yield from _families(snapshot)
        yield from gpu_families(of_gpus)
        yield from self._of_models.families(of_models)

    async def _take(self) -> tuple[Snapshot, Readings, list[Series]]:
        snapshot = await self._survey.take(is_shared=True)
        view = snapshot.view
        return snapshot, *await asyncio.gather(read_gpus(self._bus, view), self._of_models.take(view))


def _families(snapshot: Snapshot) -> Iterator[Metric]:
    served = [(spec.name, version) for spec in (snapshot.view.specs or {}).values() for version in spec.versions]
    rows = {(model, str(version)): snapshot.totals[model, version] for model, version in served}
    specs, detailed = snapshot.view.specs or {}, rows
    if len(rows) > _MOST_DETAILED:
        awake = snapshot.view.running_models
        rows = {key: totals for key, totals in rows.items() if key[0] in awake or any(totals.row)}
        answering = [(key, totals) for key, totals in rows.items() if totals.row[stats.SUCCESSES]]
        detailed = dict(heapq.nlargest(_MOST_DETAILED, answering, key=lambda item: item[1].row[stats.SUCCESSES]))
    # A model with no version only fails, but a share of failures cannot be computed without its successes.
    counted = rows | {(name, ""): snapshot.totals[name, 0] for name, spec in specs.items() if not spec.versions}
    for name, (slot, meaning) in _COUNTERS.items():
        yield _counter(name, meaning, [({"model": m, "version": v}, s.row[slot]) for (m, v), s in counted.items()])
    for stage in (stage for stage in stats.STAGES if stage != "gateway"):
        times = [({"model": m, "version": v}, s.time_in(stage)[1]) for (m, v), s in counted.items()]
        yield _counter(f"nv_inference_{stage}_duration_us", f"Microseconds that requests spent in stage {stage}", times)
    cached = {key: s for key, s in rows.items() if specs[key[0]].config.get("response_cache", {}).get("enable")}
    for name, (slot, meaning) in _CACHE_COUNTERS.items():
        counts = [({"model": m, "version": v}, s.row[slot]) for (m, v), s in cached.items()]
        yield _counter(f"nv_cache_{name}_per_model", meaning, counts)
    padded = {key: s for key, s in rows.items() if pads(specs[key[0]].config)}
    for name, (slot, meaning) in _PADDING_COUNTERS.items():
        yield _counter(name, meaning, [({"model": m, "version": v}, s.row[slot]) for (m, v), s in padded.items()])
    failures = [
        ({"model": model, "reason": reason, "version": version}, totals.row[slot])
        for (model, version), totals in counted.items()
        for reason, slot in stats.FAILURES.items()
    ]
    yield _counter("nv_inference_request_failure", "Requests that failed", failures)
    orphans = [
        ({"model": model, "version": version, "kind": kind}, totals.row[slot])
        for (model, version), totals in rows.items()
        for kind, slot in stats.ORPHANS.items()
        if generates_text(specs[model].config)
    ]
    yield _counter("inferfleet_llm_orphans_total", "Generations without a caller", orphans)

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
    for key, totals in detailed.items():
        _add_histogram(batches, [*key], totals, stats.BATCH_SIZE, 1)
        for stage, histogram in stats.STAGES.items():
            _add_histogram(stages, [*key, stage], totals, histogram, 1e6)
    yield from (depth, ready, stages, batches)
    yield from _sequence_families(snapshot)
    yield from _vitals_families(snapshot)
    yield from _memory_families(snapshot.view)
    for name, meaning in _SIGNALS.items():
        family = GaugeMetricFamily(f"inferfleet_queue_{name}", meaning, labels=["model"])
        for signal in snapshot.signals:
            if (value := getattr(signal, name)) is not None:
                family.add_metric([signal.model], value)
        yield family


def _memory_families(view: FleetView) -> Iterator[Metric]:
    labels = ["worker", "pool"]
    budget = GaugeMetricFamily("inferfleet_worker_memory_budget_bytes", "What its instances may take", labels=labels)
    used = GaugeMetricFamily("inferfleet_worker_memory_used_bytes", "What its instances take", labels=labels)
    taken = Counter[tuple[str, ...]]()
    for worker in view.members.values():
        for pool, figures in worker.memory.items():
            for family, size in zip((budget, used), figures, strict=True):
                family.add_metric([worker.id, pool], size)
        for report in worker.instances:
            taken.update({(report.model, str(report.version), worker.id, pool): n for pool, n in report.memory.items()})
    meaning = "What a loaded model's instances take"
    models = GaugeMetricFamily("inferfleet_model_memory_bytes", meaning, labels=["model", "version", *labels])
    for key, size in taken.items():
        models.add_metric(key, size)
    yield from (budget, used, models)


def _vitals_families(snapshot: Snapshot) -> Iterator[Metric]:
    for figure, (name, meaning) in _VITALS.items():
        family = Metric(name.removesuffix("_total"), meaning, "counter" if name.endswith("_total") else "gauge")
        for process, (role, totals) in snapshot.processes.items():
            if figure in totals:
                family.add_sample(name, {"role": role, "process": process}, totals[figure])
        yield family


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

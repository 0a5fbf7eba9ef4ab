"""How a fleet stands, as `inferfleet status` and the gateway's page show it. The fields are those of the JSON."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter

from ...runtime.telemetry import stats
from ...runtime.telemetry.history import Counts, History, ModelHistory, SlowRequest
from ...runtime.telemetry.survey import Snapshot
from ...schemas.config.sequences import has_sequences
from ...schemas.fleet.catalog import Member, ModelSpec, State
from ...schemas.fleet.signals import QueueSignal
from ...schemas.fleet.usage import UsageEntry
from ...schemas.fleet.view import FleetView, Status, worst_of
from ..diagnosis import Finding, diagnose
from .jobs import JobSummary
from .problems import Problem, find_problems

_RATE_SECONDS = 5
_SLOWEST, _SLOWEST_OF_A_MODEL = 10, 5
_MOST_USAGE = 20
_HAS_PROCESS = (State.READY, State.LOADING, State.DRAINING, State.TRIPPED)
_STAGES = ("queue", "compute_input", "compute_infer", "compute_output")


@dataclass
class Instance:
    name: str
    version: int
    state: str
    reason: str
    # The share of its KV cache that requests hold, where it generates text.
    kv_use: float | None
    # In bytes, of `host`, `gpu0` and so on. Empty until it has been measured.
    memory: dict[str, int]
    is_pinned: bool


@dataclass
class MemoryUse:
    budget: int
    used: int


@dataclass
class Worker:
    name: str
    # The models that have a process in it.
    loaded: int
    memory: dict[str, MemoryUse]


@dataclass
class Percentiles:
    p50: float
    p95: float
    p99: float


@dataclass
class Sequences:
    active: int
    waiting: int
    slots: int


@dataclass
class Series:
    """A model's figures for the charts: one entry for each second, oldest first."""

    successes: list[int]
    failures: list[int]
    p99: list[float | None]


@dataclass
class Model:
    name: str
    versions: list[int]
    # Those of its worst version.
    state: str
    reason: str
    # It is ready to be called, and no process runs.
    is_asleep: bool
    # The bytes that an instance of its newest version took as it last loaded, of the `host` and of each `gpu`.
    footprint: dict[str, int]
    instances: list[Instance]
    queue: QueueSignal | None
    sequences: Sequences | None
    successes_per_second: float
    failures_per_second: float
    # The rest covers the summary's `seconds`.
    successes: int
    failures: int
    cold_starts: int
    evictions: int
    max_batch_size: int
    mean_batch_size: float | None
    # Batches, by the power of two that their size is at most.
    batch_sizes: dict[str, int]
    # In seconds, for the stages that requests passed.
    stages: dict[str, Percentiles]
    series: Series


@dataclass
class Request:
    ended_at: float
    id: str
    model: str
    instance: str
    batch_size: int
    seconds: float
    stages: dict[str, float]
    error: str


@dataclass
class Summary:
    namespace: str
    at: float
    seconds: int
    # How many run, by role.
    roles: dict[str, int]
    # Members that did not answer, and whose share is missing from the figures.
    silent: list[str]
    problems: list[Problem]
    findings: list[Finding]
    workers: list[Worker]
    models: list[Model]
    # Today's in UTC, of the tenants and models with the most model time. None where it cannot be read.
    usage: list[UsageEntry] | None
    slowest: list[Request]
    # None where they cannot be read.
    jobs: JobSummary | None = None


def summarise(
    namespace: str,
    history: History,
    now: Snapshot,
    kv_use: Mapping[str, float],
    usage: list[UsageEntry] | None = None,
    with_jobs: Collection[str] = (),
) -> Summary:
    """Builds the fleet's summary. `kv_use` is by instance, and `with_jobs` names the models that have jobs open."""
    roles = Counter(member.role for member in history.view.members.values() if not member.is_secondary)
    specs = sorted((history.view.specs or {}).items())
    silent = sorted({*history.silent, *(history.view.members.keys() - now.answered)})
    signals = {signal.model: signal for signal in now.signals}
    return Summary(
        namespace=namespace,
        at=history.ended_at,
        seconds=history.seconds,
        roles={role: roles[role] for role in ("gateway", "scheduler", "worker")},
        silent=silent,
        problems=find_problems(history, now, silent, with_jobs),
        findings=diagnose(history),
        workers=[_worker(member) for _, member in sorted(now.view.members.items()) if member.role == "worker"],
        models=[_model(spec, history.models[name], now, signals.get(name), kv_use) for name, spec in specs],
        usage=usage and usage[:_MOST_USAGE],
        slowest=slowest_of(model.slowest for model in history.models.values()),
    )


def slowest_of(by_model: Iterable[list[SlowRequest]]) -> list[Request]:
    """The slowest requests, with few enough of each model that one slow model does not hide the others."""
    seconds = attrgetter("seconds")
    kept = [request for own in by_model for request in heapq.nlargest(_SLOWEST_OF_A_MODEL, own, key=seconds)]
    return [_request(one) for one in heapq.nlargest(_SLOWEST, kept, key=seconds)]


def state_of(view: FleetView, spec: ModelSpec) -> Status:
    """The state of a model's worst version."""
    return worst_of([view.status(spec, version) for version in spec.versions or [None]])


def _worker(member: Member) -> Worker:
    loaded = {report.model for report in member.instances if report.name and report.state in _HAS_PROCESS}
    return Worker(member.id, len(loaded), {pool: MemoryUse(*figures) for pool, figures in member.memory.items()})


def _model(
    spec: ModelSpec, past: ModelHistory, now: Snapshot, queue: QueueSignal | None, kv_use: Mapping[str, float]
) -> Model:
    view, totals, lately = now.view, past.totals, past.series[-_RATE_SECONDS:]
    state, reason = state_of(view, spec)
    versions = [*spec.versions, *view.draining_versions(spec.name)]
    reports = [report for version in versions for report in view.instances(spec.name, version)]
    slots = sum(report.slots for report in reports if report.state == State.READY)
    footprint = view.footprint(spec.digests[-1]) if spec.versions else None
    return Model(
        name=spec.name,
        versions=spec.versions,
        state=str(state),
        reason=reason,
        is_asleep=state is State.READY and all(report.state == State.ASLEEP for report in reports),
        footprint=footprint["sizes"] if footprint else {},
        instances=[
            Instance(r.name, r.version, str(r.state), r.error, kv_use.get(r.name), r.memory, r.is_pinned)
            for r in reports
        ],
        queue=queue,
        sequences=_sequences(spec, now, slots),
        successes_per_second=sum(second.successes for second in lately) / len(lately),
        failures_per_second=sum(second.failures for second in lately) / len(lately),
        successes=totals.successes,
        failures=totals.failures,
        cold_starts=totals[stats.COLD_STARTS],
        evictions=totals[stats.EVICTIONS],
        max_batch_size=view.config_of(spec, spec.versions[-1]).get("max_batch_size", 0) if spec.versions else 0,
        mean_batch_size=round(totals.mean_batch_size, 2) if totals[stats.EXECUTIONS] else None,
        batch_sizes=_batch_sizes(totals),
        stages=_stages(totals, past.longest) if totals else {},
        series=Series(
            [second.successes if second else 0 for second in past.series],
            [second.failures if second else 0 for second in past.series],
            [
                round(min(one.percentile("request", 0.99), past.longest), 6) if one and one.count("request") else None
                for one in past.series
            ],
        ),
    )


def _stages(totals: Counts, longest: float) -> dict[str, Percentiles]:
    """Estimates percentiles, capped at `longest`. Buckets are wide, and a stage must not exceed its request."""
    found = {
        stage: [totals.percentile(stage, share) for share in (0.5, 0.95, 0.99)]
        for stage in stats.STAGES
        if totals.count(stage)
    }
    for stage in found.keys() - {"gateway"} if "request" in found else ():
        found[stage] = [min(*pair, longest) for pair in zip(found[stage], found["request"], strict=True)]
    return {stage: Percentiles(*(round(seconds, 6) for seconds in own)) for stage, own in found.items()}


def _sequences(spec: ModelSpec, now: Snapshot, slots: int) -> Sequences | None:
    """A model's sequence figures. None if it has no sequences, or while Redis is away."""
    counted = [version for version in spec.versions if (spec.name, version, "active") in now.gauges]
    if not (has_sequences(spec.config) and counted):
        return None
    active, waiting = (sum(now.gauges[spec.name, v, name] for v in counted) for name in ("active", "waiting"))
    return Sequences(active, waiting, slots)


def _batch_sizes(totals: Counts) -> dict[str, int]:
    sizes = Counter[str]()
    for batch in totals.batches():
        sizes[str(1 << (batch.rows - 1).bit_length())] += batch.times
    return dict(sizes)


def _request(one: SlowRequest) -> Request:
    stages = {stage: round(getattr(one, stage), 6) for stage in _STAGES}
    return Request(one.at, one.id, one.model, one.instance, one.batch_size, round(one.seconds, 6), stages, one.error)

"""Says in words what is wrong with a fleet, worst first. It does no I/O.

The doctor explains slow requests. This is about what does not serve, and requests that fail.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from ...runtime.nats.storage_probe import by_broker
from ...runtime.telemetry import stats
from ...runtime.telemetry.history import Counts, History
from ...runtime.telemetry.survey import Snapshot
from ...schemas.fleet.catalog import ModelSpec, State
from ...schemas.fleet.view import FleetView

ERROR, WARNING = "error", "warning"

_NOT_SERVING = {
    State.FAILED: "failed to load",
    State.TRIPPED: "keeps failing",
    State.ABSENT: "not running",
    State.LOADING: "loading",
}
_FAILURES = {
    "BACKEND": "failed in the model",
    "REJECTED": "refused or timed out",
    "OTHER": "invalid or failed otherwise",
    "CANCELED": "cancelled",
}


@dataclass
class Problem:
    # An error where a model cannot answer, or most of its requests fail.
    severity: str
    title: str
    reason: str
    # Those that have it. None of them, where it is the whole fleet's.
    models: list[str] = field(default_factory=list)
    # Their requests that failed in the summary's `seconds`. A model's count is in one problem only.
    failures: int = 0


def find_problems(history: History, now: Snapshot, silent: list[str], with_jobs: Collection[str]) -> list[Problem]:
    """Lists the problems. Models that have the same one share an entry, so that a lost worker is one line."""
    waited_for = {signal.model for signal in now.signals if signal.depth}
    merged, of_requests = dict[tuple[str, str, str], Problem](), list[Problem]()
    for name, spec in sorted((history.view.specs or {}).items()):
        totals = history.models[name].totals
        outages = list(_outages(now.view, spec, is_needed=name in waited_for or totals.failures > 0))
        if outages:
            outages[0].failures = totals.failures
        else:
            of_requests += _of_requests(name, totals)
        for one in (*outages, *_of_instances(now.view, spec), *_of_changes(now.view, name)):
            key = (one.severity, one.title, one.reason)
            shared = merged.setdefault(key, Problem(*key))
            shared.models.append(name)
            shared.failures += one.failures
    # In a large fleet some requests always fail, and must not bury what is down.
    problems = [*_of_brokers(history), *_of_fleet(now.view, silent), *merged.values()]
    problems += _of_jobs(now.view, with_jobs)
    problems += sorted(of_requests, key=lambda one: -one.failures)
    return sorted(problems, key=lambda one: one.severity != ERROR)


def _of_brokers(history: History) -> Iterator[Problem]:
    for fault, models in by_broker(history.faults):
        yield Problem(ERROR, fault.title, fault.reason, models)


def _of_fleet(view: FleetView, silent: list[str]) -> Iterator[Problem]:
    if not any(member.role == "scheduler" for member in view.members.values()):
        yield Problem(WARNING, "no scheduler runs", "No model can be loaded or changed until one starts.")
    if silent:
        yield Problem(WARNING, "figures are missing", f"The figures lack {', '.join(silent)}, which did not answer.")


def _of_jobs(view: FleetView, models: Collection[str]) -> Iterator[Problem]:
    def serves(spec: ModelSpec | None) -> bool:
        return bool(spec and any(view.status(spec, version).state is State.READY for version in spec.versions))

    if away := sorted(model for model in models if not serves((view.specs or {}).get(model))):
        yield Problem(WARNING, "jobs are waiting", "Their model does not serve. They expire unless it does.", away)


def _naming(spec: ModelSpec, version: int | None) -> str:
    return f"version {version}: " if len(spec.versions) > 1 else ""


def _outages(view: FleetView, spec: ModelSpec, is_needed: bool) -> Iterator[Problem]:
    for version in spec.versions or [None]:
        state, reason = view.status(spec, version)
        if state is not State.READY:
            # A first load, or workers scaled to zero, are in order for as long as nobody is kept waiting.
            is_expected = not is_needed and (state is State.ABSENT or (state is State.LOADING and not reason))
            yield Problem(WARNING if is_expected else ERROR, _naming(spec, version) + _NOT_SERVING[state], reason)


def _of_instances(view: FleetView, spec: ModelSpec) -> Iterator[Problem]:
    if reason := next((m.outgrown[spec.name] for m in view.members.values() if spec.name in m.outgrown), ""):
        yield Problem(WARNING, "an instance outgrew the memory budget, and was stopped", reason)
    for version in spec.versions:
        reports, names = view.instances(spec.name, version), defaultdict[str, list[str]](list)
        for report in reports:
            if report.error and report.state != State.READY:
                # A worker that could not fetch the files reports no name.
                names[report.error].append(report.name or "an instance")
        if names and view.status(spec, version).state is State.READY:
            title = f"{_naming(spec, version)}{sum(map(len, names.values()))} of {len(reports)} instances down"
            yield Problem(WARNING, title, "\n".join(f"{', '.join(own)}: {error}" for error, own in names.items()))


def _of_changes(view: FleetView, model: str) -> Iterator[Problem]:
    if rejection := view.desired.rejections.get(model):
        yield Problem(WARNING, "a change failed to load", rejection.reason)
    candidate = view.desired.candidates.get(model)
    if candidate and view.workers_are_current and (reason := view.candidate_status(candidate).reason):
        yield Problem(WARNING, "a change is waiting", reason)


def _of_requests(model: str, totals: Counts) -> Iterator[Problem]:
    # A caller that leaves is no fault of the fleet's.
    if faults := totals.failures - totals[stats.FAILURES["CANCELED"]]:
        kinds = [f"{count:,} {words}" for kind, words in _FAILURES.items() if (count := totals[stats.FAILURES[kind]])]
        reason = f"Of {totals.successes + totals.failures:,} in all: {', '.join(kinds)}."
        severity = ERROR if faults > totals.successes else WARNING
        yield Problem(severity, "requests fail", reason, [model], totals.failures)

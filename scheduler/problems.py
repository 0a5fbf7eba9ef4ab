"""Says in words what is wrong with a fleet, worst first. It does no I/O.

The doctor explains slow requests. This is about what does not serve, and requests that fail.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..runtime import stats
from ..runtime.history import Counts, History
from ..runtime.survey import Snapshot
from ..schemas.catalog import InstanceReport, ModelSpec, State
from ..schemas.view import FleetView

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
    # Their requests that failed in the summary's `seconds`. A model's count is in its first problem only.
    failures: int = 0


def find_problems(history: History, now: Snapshot, silent: list[str]) -> list[Problem]:
    """Models that have the same problem share one entry, so that a lost worker is one line and not a thousand."""
    waited_for = {signal.model for signal in now.signals if signal.depth}
    merged: dict[tuple[str, str, str], Problem] = {}
    for name, spec in sorted((history.view.specs or {}).items()):
        totals = history.models[name].totals
        own = list(_of_model(now.view, spec, totals, is_needed=name in waited_for or totals.failures > 0))
        for index, one in enumerate(sorted(own, key=lambda one: one.severity != ERROR)):
            shared = merged.setdefault((one.severity, one.title, one.reason), one)
            shared.models.append(name)
            shared.failures += 0 if index else totals.failures
    problems = [*_of_fleet(now.view, silent), *merged.values()]
    return sorted(problems, key=lambda one: one.severity != ERROR)


def _of_fleet(view: FleetView, silent: list[str]) -> Iterator[Problem]:
    if not any(member.role == "scheduler" for member in view.members.values()):
        yield Problem(WARNING, "no scheduler runs", "No model can be loaded or changed until one starts.")
    if silent:
        yield Problem(WARNING, "figures are missing", f"The figures lack {', '.join(silent)}, which did not answer.")


def _of_model(view: FleetView, spec: ModelSpec, totals: Counts, is_needed: bool) -> Iterator[Problem]:
    all_serve = True
    for version in spec.versions or [None]:
        state, reason = view.status(spec, version)
        which = f"version {version}: " if len(spec.versions) > 1 else ""
        if state is not State.READY:
            all_serve = False
            # A first load, or workers scaled to zero, are in order for as long as nobody is kept waiting.
            is_expected = not is_needed and (state is State.ABSENT or (state is State.LOADING and not reason))
            yield Problem(WARNING if is_expected else ERROR, which + _NOT_SERVING[state], reason)
        elif version is not None:
            yield from _of_instances(view.instances(spec.name, version), which)
    if rejection := view.roster.rejections.get(spec.name):
        yield Problem(WARNING, "a change failed to load", rejection.reason)
    candidate = view.roster.candidates.get(spec.name)
    if candidate and view.workers_are_current and (reason := view.candidate_status(candidate).reason):
        yield Problem(WARNING, "a change is waiting", reason)
    if all_serve:
        yield from _of_requests(totals)


def _of_instances(reports: list[InstanceReport], which: str) -> Iterator[Problem]:
    names = defaultdict[str, list[str]](list)
    for report in reports:
        if report.error and report.state != State.READY:
            # A worker that could not fetch the files reports no name.
            names[report.error].append(report.name or "an instance")
    if names:
        title = f"{which}{sum(map(len, names.values()))} of {len(reports)} instances down"
        yield Problem(WARNING, title, "\n".join(f"{', '.join(own)}: {error}" for error, own in names.items()))


def _of_requests(totals: Counts) -> Iterator[Problem]:
    # A caller that leaves is no fault of the fleet's.
    if faults := totals.failures - totals[stats.FAILURES["CANCELED"]]:
        kinds = [f"{count:,} {words}" for kind, words in _FAILURES.items() if (count := totals[stats.FAILURES[kind]])]
        reason = f"Of {totals.successes + totals.failures:,}: {', '.join(kinds)}."
        yield Problem(ERROR if faults > totals.successes else WARNING, "requests fail", reason)

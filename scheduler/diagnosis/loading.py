"""Rules for requests that wait while a sleeping model loads, which many models of one worker suffer together."""

from collections import Counter
from collections.abc import Mapping
from math import ceil

from ...runtime.telemetry import stats
from ...runtime.telemetry.history import Counts, History
from ...schemas.config.model_config import PINNED, is_pinned
from ...schemas.fleet.catalog import Member, ModelSpec
from ...schemas.fleet.view import FleetView
from .case import Case
from .finding import Cause, Suspicion, Tier, duration, several

# Fewer are what a budget is for.
_LEAST_RELOADS = 5
# Stored sizes are renewed only after a change of a quarter.
_HEADROOM = 1.25
_FLAGS = {"host": "--memory-budget", "gpu": "--gpu-memory-budget"}


def waits_for_loads(history: History, cases: Mapping[str, Case]) -> dict[str, Suspicion]:
    """One suspicion for all the models whose callers were slowed by cold starts."""
    woken = [case for case in cases.values() if case.model.totals[stats.COLD_STARTS] and case.model.totals.live]
    waits = {case.name: wait for case in woken if (wait := _longest_wait(case)) >= case.slow}
    if not waits:
        return {}
    totals, longest = Counts.of(case.model.totals for case in woken), max(waits.values())
    said = (
        f"Requests waited up to {duration(longest)} in {several(totals[stats.COLD_STARTS], 'cold start')} of "
        f"{several(len(woken), 'model')}, whose loads took "
        f"{duration(totals.mean_load)} on average."
    )
    reloads = sum(map(_reloads, woken))
    if reloads >= _LEAST_RELOADS and (budget := _budget_for(history.view, cases)):
        kind, needed, now = budget
        said += (
            f" {reloads:,} of those loaded a model again that had been evicted within these {history.seconds} s: the "
            f"models in use do not fit in a worker's {_size(now)}{' of a GPU' * (kind == 'gpu')} together."
        )
        remedy = (
            f"Give each worker `{_FLAGS[kind]} {_size(needed)}`, on a machine that has that much free. "
            "Or add workers, which then share the models."
        )
        return dict.fromkeys(waits, Suspicion(Cause.THRASHING, said, remedy, longest, Tier.ROOT, "memory"))
    remedy = (
        f"Keep a model that must not wait loaded, with the parameter {PINNED}. For all models, raise --memory-budget; "
        "or where workers scale, give them --min-instances 1 or a longer --scale-down-delay."
    )
    return dict.fromkeys(waits, Suspicion(Cause.COLD_START, said, remedy, longest, shared="memory"))


def _longest_wait(case: Case) -> float:
    """The longest that a live request was queued, among the first that ended after each cold start.

    It goes by the counters, since an instance reports only its slowest request of each second.
    """
    totals, longest, is_waking, is_loading = case.model.totals, 0.0, False, False
    for counts in filter(None, case.model.series):
        is_waking |= bool(counts[stats.COLD_STARTS])
        is_loading = (is_loading or bool(counts[stats.COLD_STARTS])) and not counts[stats.LOADS]
        if is_waking and counts[stats.TIMEOUTS]:
            longest = max(longest, case.slow, totals.mean_load)
        if is_waking and (answers := counts.count("queue")):
            longest = max(longest, counts.percentile("queue", 1 - 0.5 / answers))
        is_waking &= is_loading or not counts.successes
    return longest


def _reloads(case: Case) -> int:
    """The cold starts that followed an eviction. Within one second, only a second cold start shows the order."""
    reloads, was_evicted, was_loaded = 0, False, False
    for counts in filter(None, case.model.series):
        starts = counts[stats.COLD_STARTS]
        is_first_too = was_evicted or (was_loaded and counts[stats.EVICTIONS])
        reloads += starts if is_first_too else min(max(0, starts - 1), counts[stats.EVICTIONS])
        was_evicted, was_loaded = was_evicted or bool(counts[stats.EVICTIONS]), was_loaded or bool(starts)
    return reloads


def _is_in_use(case: Case) -> bool:
    """Whether live callers have come back to a model, and it was loaded again for them or has stayed."""
    totals = case.model.totals
    return totals.live > 1 and bool(_reloads(case) or not totals[stats.EVICTIONS])


def _budget_for(view: FleetView, cases: Mapping[str, Case]) -> tuple[str, int, int] | None:
    """The kind of memory that is shortest, what a worker needs of it to keep the models in use, and what it has."""
    specs = [
        spec
        for name, spec in (view.specs or {}).items()
        if is_pinned(spec.config) or (name in cases and _is_in_use(cases[name]))
    ]
    workers = [member for member in view.members.values() if member.loads_on_demand]
    found = [
        (kind, _needed(view, specs, kind, len(budgets)), min(budgets))
        for kind in _FLAGS
        if (budgets := [budget for worker in workers if (budget := _budget_of(worker, kind))])
    ]
    if not found:
        return None
    kind, needed, now = max(found, key=lambda one: one[1] / one[2])
    return kind, int(_HEADROOM * max(needed, now)), now


def _budget_of(worker: Member, kind: str) -> int:
    return min((budget for pool, (budget, _) in worker.memory.items() if pool.startswith(kind)), default=0)


def _needed(view: FleetView, specs: list[ModelSpec], kind: str, workers: int) -> float:
    """Room for an instance of each version, and for one of them to load. Every worker holds the pinned ones."""
    footprints = {d: (spec, one) for spec in specs for d in spec.digests if (one := view.footprint(d))}
    sizes = {digest: one["sizes"].get(kind, 0) for digest, (_, one) in footprints.items()}
    # Sizes are measured as a load ends. The sleeping models would grow while they serve as the loaded ones have.
    loaded = Counter[str]()
    for report in view.reports():
        if report.digest in sizes and (now := [n for pool, n in report.memory.items() if pool.startswith(kind)]):
            loaded.update(now=max(now), at_first=sizes[report.digest])
    growth = max(1.0, loaded["now"] / max(1, loaded["at_first"]))
    pinned = sum(sizes[digest] for digest, (spec, _) in footprints.items() if is_pinned(spec.config))
    others, largest = sum(sizes.values()) - pinned, max(sizes.values(), default=0)
    loading = max((one["peaks"].get(kind, 0) - sizes[d] for d, (_, one) in footprints.items()), default=0)
    # Models cannot be divided evenly.
    return growth * (pinned + min(others, others / workers + largest)) + max(0, loading)


def _size(size: int) -> str:
    """As the flags take it, rounded up."""
    return f"{ceil(size / (1 << 30))}GiB" if size >= 10 << 30 else f"{ceil(size / (1 << 20))}MiB"

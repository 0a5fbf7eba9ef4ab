"""Names the causes of slow requests from a fleet's history. It does no I/O.

Rules start from a symptom: slow requests, spikes, timeouts or refusals. A busy host or a busy model alone is none.
"""

from collections.abc import Iterable

from ...runtime.telemetry import stats
from ...runtime.telemetry.history import History, ModelHistory
from ...runtime.telemetry.recorder import has_work
from . import batches, brokers, callers, loading, machine, pipelines, queueing, spikes
from .case import Case, Processes
from .finding import Cause, Finding, Suspicion
from .pauses import pauses
from .storage import storage_faults

__all__ = ["SLOW_SECONDS", "Cause", "Finding", "diagnose"]

SLOW_SECONDS = 0.1

_ANY_MODEL = (
    machine.withheld_cpu,
    machine.busy_gateway,
    brokers.slow_nats,
    brokers.slow_redis,
    callers.short_timeouts,
    callers.orphans,
    queueing.no_instance,
    queueing.exhausted_slots,
    spikes.cold_starts,
    batches.needless_window,
    queueing.backlog,
    machine.crowded_cores,
)
# Where the time goes to another model, these are for that one to answer.
_OWN_WORK = (
    batches.slow_preparation,
    batches.slow_batches,
    spikes.slow_inputs,
    spikes.unfinished_batch,
    spikes.periodic_spikes,
)

_LOOKS_BUSY = {Cause.TOO_FEW_INSTANCES, Cause.CPU_SATURATION}
_LOOKS_SLOW = {*_LOOKS_BUSY, Cause.SLOW_MODEL, Cause.BATCH_TOO_LARGE, Cause.SLOW_INPUT, Cause.BLOCKED_EVENT_LOOP}
# A cause, and those whose signs it brings about.
_EXPLAINS = {
    Cause.THRASHING: {*_LOOKS_BUSY, Cause.PERIODIC_SPIKES, Cause.TIMEOUT_TOO_SHORT},
    Cause.CPU_THROTTLED: {*_LOOKS_SLOW, Cause.SLOW_NATS, Cause.SLOW_REDIS, Cause.STARVED_BY_GATEWAY},
    Cause.CPU_STOLEN: {*_LOOKS_SLOW, Cause.SLOW_NATS, Cause.SLOW_REDIS, Cause.STARVED_BY_GATEWAY},
    Cause.STARVED_BY_GATEWAY: {Cause.BLOCKED_EVENT_LOOP},
    Cause.STARVED_BY_PREPROCESSING: {Cause.SLOW_MODEL, Cause.BATCH_TOO_LARGE},
    Cause.GC_PAUSES: {Cause.SLOW_MODEL, Cause.BATCH_TOO_LARGE},
    Cause.TIMEOUT_TOO_SHORT: {*_LOOKS_BUSY, Cause.GPU_SATURATION},
    Cause.SEQUENCE_SLOTS_EXHAUSTED: {*_LOOKS_BUSY, Cause.TIMEOUT_TOO_SHORT, Cause.PERIODIC_SPIKES},
}


def diagnose(history: History, slow: float = SLOW_SECONDS) -> list[Finding]:
    """Returns the causes of slow requests, likeliest first. A request that takes `slow` seconds is worth explaining."""
    specs = history.view.specs or {}
    used = [name for name, model in history.models.items() if specs[name].versions and _was_used(model)]
    processes = Processes(history)
    cases = {name: Case(history, processes, name, slow) for name in used}
    of_loads = loading.waits_for_loads(history, cases)
    found = {name: _examine(case, of_loads.get(name)) for name, case in cases.items()}
    _blame_callees(cases, found)
    for name, case in cases.items():
        if not found[name] and (suspicion := machine.crowded_host(case)):
            found[name].append(suspicion)
    suspicions = [(name, one) for name, own in found.items() for one in own]
    return [*storage_faults(history), *_ranked([*suspicions, *machine.growing_memory(history)])]


def _was_used(model: ModelHistory) -> bool:
    return any(model.series) or any(map(has_work, filter(None, model.gauges)))


def _examine(case: Case, of_loads: Suspicion | None) -> list[Suspicion]:
    if not case.busy:
        return []
    rules = _ANY_MODEL if case.is_ensemble or pipelines.main_callee(case) else (*_ANY_MODEL, *_OWN_WORK)
    suspicions = [*filter(None, (rule(case) for rule in rules)), *pauses(case)]
    # Where instances die, the rule for cold starts says so.
    if of_loads and not case.model.totals[stats.RESTARTS]:
        suspicions = [of_loads, *(one for one in suspicions if one.cause is not Cause.COLD_START)]
    explained = {cause for one in suspicions for cause in _EXPLAINS.get(one.cause, ())}
    return [one for one in suspicions if one.cause not in explained]


def _blame_callees(cases: dict[str, Case], found: dict[str, list[Suspicion]]) -> None:
    """Blames models' slowness on those that they call. It goes in rounds, since a callee may have callees too."""
    at_fault = {name for name, own in found.items() if any(one.shared in ("", name) for one in own)}
    left = dict(cases)
    while blamed := {name: one for name, case in left.items() if (one := pipelines.slow_callee(case, cases, at_fault))}:
        for name, suspicion in blamed.items():
            found[name].append(suspicion)
            at_fault.add(name)
            del left[name]


def _ranked(suspicions: Iterable[tuple[str | None, Suspicion]]) -> list[Finding]:
    """Sorts suspicions into findings. A cause that models share is named once, with the worst case's evidence."""
    findings: dict[tuple[str, str | None], Finding] = {}
    for model, one in sorted(suspicions, key=lambda pair: (pair[1].tier, -pair[1].delay)):
        key = (one.cause, one.shared or model)
        first = findings.setdefault(key, Finding(one.cause.value, model, one.evidence, one.remedy))
        if first.model != model:
            findings[key] = Finding(first.cause, None, first.evidence, first.remedy)
    return list(findings.values())

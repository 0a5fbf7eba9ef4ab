"""Rules for requests that wait in the queue, which name what is in short supply."""

from collections import Counter

from ...runtime.telemetry import stats
from ...runtime.telemetry.recorder import QUEUED, QUEUED_BY
from ...schemas.config.sequences import slots_of
from ...schemas.fleet.catalog import State
from ...schemas.wire.generation import generates_text
from ..policy.batching import BatchRule
from .case import LASTING, Case, Spell, share
from .finding import Cause, Suspicion, Tier, duration, several

_FULL = 0.9
_MAIN_SHARE = 0.6
# A closed loop keeps a few batches' worth waiting, and that is how a model is kept busy.
_BATCHES_AHEAD = 3


def waiting_of(spell: Spell) -> float:
    """A request's mean wait, without delay windows."""
    return max(0.0, spell.counts.mean("queue") - spell.counts[stats.WINDOW_US] / 1e6 / max(1, spell.counts.successes))


def has_backlog(case: Case) -> bool:
    spell, waiting = case.troubled, waiting_of(case.troubled)
    overflows = spell.counts[stats.TIMEOUTS] + spell.counts[stats.REFUSALS] > max(2, spell.answers / 20)
    if len(spell) < LASTING or case.is_ensemble:
        return False
    if generates_text(case.config):
        return waiting >= (case.slow if overflows else 10 * case.slow)
    if not spell.batches or spell.counts[stats.IDLE_WAIT_US] / 1e6 > spell.running:
        return False
    # Requests that waited for the only instance to load, or to come back, did not wait for a busy one.
    meanwhile = case.model.gauges[min(spell.seconds) : max(spell.seconds) + 1]
    if spell.use < 0.5 and any(own.get("loading") and not own.get("ready") for own in meanwhile):
        return False
    if overflows and spell.use >= 0.7 and waiting >= spell.batch_time / 2:
        return True
    # What others on the machine add to the wait does not count. Nor does a wait that a few slow batches caused.
    is_steady = case.streams or spell.counts.percentile("compute_infer", 0.25) >= spell.counts.mean("compute_infer") / 4
    return (
        is_steady and waiting >= _BATCHES_AHEAD * spell.batch_time and waiting * (1 - spell.contention) >= 2 * case.slow
    )


def backlog(case: Case) -> Suspicion | None:
    if not has_backlog(case):
        return None
    suspicion = _shortage(case)
    if not (culprit := _main_tenant(case)):
        return suspicion
    tenant, part = culprit
    return suspicion._replace(
        evidence=f"{suspicion.evidence} Tenant '{tenant}' sent {part:.0%} of the requests that waited.",
        remedy=f"{suspicion.remedy} Or give that tenant's keys a `max_concurrent` or a `rate`.",
    )


def _main_tenant(case: Case) -> tuple[str, float] | None:
    """The tenant that had clearly most of the queued requests in the troubled seconds, and its share of them."""
    sums = Counter[str]()
    for second in case.troubled.seconds:
        sums.update(case.model.gauges[second])
    for name, count in sums.items():
        if name.startswith(QUEUED_BY) and count >= _MAIN_SHARE * sums[QUEUED] > 0:
            return name.removeprefix(QUEUED_BY), count / sums[QUEUED]
    return None


def _shortage(case: Case) -> Suspicion:
    spell, waiting = case.troubled, waiting_of(case.troubled)
    instances = several(max(1, spell.gauge("ready")), "instance")
    said = f"For {len(spell)} s, requests waited {duration(waiting)} in the queue"
    if spell.batches:
        said += f" for batches of {duration(spell.batch_time)}, with {instances} {spell.use:.0%} busy"
    else:
        said += f" for room in {instances}"
    said += f"{spell.said_losses}."
    delay = max(waiting, case.slow)
    computing = share(spell.instances, lambda one: one.main_cpu + one.main_wait)
    if spell.gauge("gpus"):
        use = spell.gauge("gpu_use") / spell.gauge("gpus")
        if use >= _FULL:
            remedy = "Add a GPU, or make the model cheaper. More instances on this GPU will not help."
            return Suspicion(Cause.GPU_SATURATION, f"{said} Its GPU was {use:.0%} busy.", remedy, delay)
        if use < 0.5 and computing >= 0.75:
            said += (
                f" Its GPU was only {use:.0%} busy, while the model's thread computed for {computing:.0%} of the time."
            )
            remedy = "Move the work on the CPU into an ensemble step of its own, or raise instance_group's count."
            return Suspicion(Cause.STARVED_BY_PREPROCESSING, said, remedy, delay)
    host = share(spell.instances, lambda one: one.host_busy * one.span)
    if computing >= 0.6 and host >= _FULL:
        cores = several(max(one.cores for one in spell.instances), "core")
        said += f" The model is bound by the CPU, and its host's {cores} ran {host:.0%} busy."
        remedy = "Add cores, or a worker on another host. A higher count in instance_group will not help on this one."
        return Suspicion(Cause.CPU_SATURATION, said, remedy, delay)
    return Suspicion(Cause.TOO_FEW_INSTANCES, said, _more_instances(case), delay)


def _more_instances(case: Case) -> str:
    scales = any(case.name in member.bounds for member in case.history.view.members.values())
    remedy = "Raise --max-instances" if scales else "Raise the count in instance_group"
    if generates_text(case.config):
        return f"{remedy}, add a worker, or raise the parameter kv_cache_tokens."
    could_batch = case.config["max_batch_size"] > 1 and not BatchRule.of(case.config).joins
    return f"{remedy}, or add a worker.{' Or add dynamic_batching: each request runs alone.' if could_batch else ''}"


def no_instance(case: Case) -> Suspicion | None:
    state, reason = case.history.view.status(case.spec, case.spec.versions[-1])
    unserved = case.spell(lambda counts: not counts.successes)
    arrivals = max(unserved.counts[stats.ARRIVALS], unserved.counts[stats.TIMEOUTS])
    if state is not State.ABSENT or not arrivals or unserved.gauge("ready"):
        return None
    said = f"{several(arrivals, 'request')} found no instance: {reason}{unserved.said_losses}."
    remedy = "Start a worker that can run it, and check the workers' --models."
    return Suspicion(Cause.TOO_FEW_INSTANCES, said, remedy, len(unserved), Tier.ROOT)


def exhausted_slots(case: Case) -> Suspicion | None:
    if not case.has_sequences:
        return None
    gauges = case.model.gauges
    full = Spell(
        case, (n for n, own in enumerate(gauges) if own.get("waiting") and own.get("active") and own.get("ready"))
    )
    # Only a full backlog refuses a step.
    refused = case.busy.counts[stats.REFUSALS]
    if len(full) < 2 and not refused:
        return None
    slots = several(slots_of(case.config) * max(1, round((full or case.busy).gauge("ready"))), "slot")
    most = max(own.get("waiting", 0) for own in gauges)
    waited = f"for {len(full)} s, and up to {several(most, 'sequence')} waited" if full else "and so was the backlog"
    setting = "max_candidate_sequences" if case.config["sequence_batching"].get("oldest") else "max_batch_size"
    remedy = (
        f"Raise {setting} or the count in instance_group. If callers leave sequences open, have them send "
        "sequence_end, or lower max_sequence_idle_microseconds; `inferfleet sequences` lists them."
    )
    said = f"Its {slots} stayed taken {waited}{case.busy.said_losses}."
    return Suspicion(Cause.SEQUENCE_SLOTS_EXHAUSTED, said, remedy, max(1, len(full)), Tier.ROOT)

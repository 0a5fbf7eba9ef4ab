"""Rules for a process that does not get the CPU that it needs, or keeps taking memory."""

from collections.abc import Iterator
from itertools import pairwise

from ...runtime.telemetry import stats
from ...runtime.telemetry.history import History
from ...runtime.telemetry.vitals import LOOK_SECONDS, Vitals
from ...schemas.wire.generation import generates_text
from .case import LASTING, Case, longest_at_gateways, share, title_of
from .finding import Cause, Suspicion, Tier, duration, several

_WITHHELD = 0.2
_NOTABLE_BYTES = 32 << 20


def _seconds_with_slow_requests(case: Case) -> set[int]:
    slow = [one.at for one in case.model.slowest if (one.queue if case.streams else one.seconds) >= case.slow]
    seconds = case.troubled.seconds | {case.second_of(Vitals(at)) for at in slow}
    if not case.streams:
        seconds |= case.spell(lambda counts: longest_at_gateways(counts) >= case.slow).seconds
    return seconds


def _slowest(case: Case) -> float:
    at_gateways = longest_at_gateways(case.busy.counts)
    return max([case.troubled.latency, at_gateways, *(request.seconds for request in case.model.slowest[:1])])


def withheld_cpu(case: Case) -> Suspicion | None:
    if not any(one.throttled or one.host_stolen >= _WITHHELD for own in case.on_the_way for one in own.samples):
        return None
    seconds = _seconds_with_slow_requests(case)
    effect = f"Requests took up to {duration(_slowest(case))}{case.troubled.said_losses}."
    for process in case.on_the_way:
        samples = [one for one in process.samples if case.second_of(one) in seconds and one.cpu >= 0.05 * one.span]
        throttled = [one for one in samples if one.throttled >= _WITHHELD * one.span]
        if len(throttled) >= LASTING:
            said = (
                f"For {len(throttled)} s, a CPU quota held {title_of(process)} back for "
                f"{min(1, share(throttled, lambda one: one.throttled)):.0%} of the time, at "
                f"{share(throttled, lambda one: one.cpu):.2f} cores of use. {effect}"
            )
            remedy = "Raise or remove its CPU limit: resources.limits.cpu, Docker's --cpus, or the cgroup's cpu.max."
            return Suspicion(Cause.CPU_THROTTLED, said, remedy, _slowest(case), Tier.ROOT, process.member)
        stolen = [one for one in samples if one.host_stolen >= _WITHHELD]
        if len(stolen) >= LASTING:
            taken = share(stolen, lambda one: one.host_stolen * one.span)
            said = f"For {len(stolen)} s, the hypervisor took {taken:.0%} of the CPU from {title_of(process)}. {effect}"
            remedy = "Move it to a machine with dedicated cores. On a burstable one, check the CPU credits."
            return Suspicion(Cause.CPU_STOLEN, said, remedy, _slowest(case), Tier.ROOT, process.member)
    return None


def crowded_cores(case: Case) -> Suspicion | None:
    spell = case.troubled
    ran, waited = (share(spell.instances, figure) for figure in (lambda v: v.main_cpu, lambda v: v.main_wait))
    is_stretched = waited >= 1.25 * ran and spell.contention >= 0.5 and spell.batch_time >= case.slow / 4
    # Some company on the host is usual, so it has to be a crowd, or cost requests much.
    matters = waited >= 2 * ran or spell.latency * spell.contention >= 1.5 * case.slow
    if len(spell) < LASTING or not is_stretched or not matters:
        return None
    host = share(spell.instances, lambda one: one.host_busy * one.span)
    said = (
        f"For {len(spell)} s, requests took {duration(spell.latency)}{spell.said_losses}. Of each batch's "
        f"{duration(spell.batch_time)}, {spell.contention:.0%} went to waiting for a core; its "
        f"{several(max(one.cores for one in spell.instances), 'core')} ran {host:.0%} busy."
    )
    remedy = (
        "Move other programs off the host, or add cores. If instances crowd each other, lower the count in "
        "instance_group, or spread the models over workers with --models."
    )
    return Suspicion(Cause.CPU_SATURATION, said, remedy, max(spell.latency, spell.batch_time))


def crowded_host(case: Case) -> Suspicion | None:
    """Blames a busy host for grave trouble that nothing else explains: there every hop waits for a core."""
    spell = case.troubled
    samples = spell.samples(case.on_the_way)
    ran, waited = (sum(getattr(one, name) for one in samples) for name in ("main_cpu", "main_wait"))
    overflows = spell.counts[stats.TIMEOUTS] + spell.counts[stats.REFUSALS] > max(2, case.busy.counts.successes / 20)
    is_grave = overflows or (spell.latency >= max(5 * case.slow, 2 * spell.counts.mean("compute_infer")))
    host = share(samples, lambda one: one.host_busy * one.span)
    if len(spell) < LASTING or case.streams or not is_grave or host < 0.95 or waited <= 2 * ran:
        return None
    said = (
        f"For {len(spell)} s, requests took {duration(spell.latency)}{spell.said_losses}. The cores ran {host:.0%} "
        f"busy, and the processes on their way waited {duration(waited)} for a core to run for {duration(ran)}."
    )
    remedy = "Move other programs off the host, or add cores."
    return Suspicion(Cause.CPU_SATURATION, said, remedy, spell.latency, Tier.SIDE, "host")


def loop_lag_of(sample: Vitals) -> float:
    """For how long its event loop usually kept a ready event waiting, had it had a core to itself."""
    looks = max(1.0, (sample.span - sample.lag) / LOOK_SECONDS)
    return sample.lag / looks * sample.main_cpu / max(1e-9, sample.main_cpu + sample.main_wait)


def busy_gateway(case: Case) -> Suspicion | None:
    spell = case.busy
    outside = spell.counts.mean("gateway") - spell.counts.mean("request")
    for gateway in case.gateways if spell.use < 0.5 else ():
        flat_out = [v for v in spell.samples([gateway]) if v.main_cpu + v.main_wait >= 0.8 * v.span]
        behind = [v for v in flat_out if loop_lag_of(v) >= case.slow / 5 or outside * v.main_cpu / v.span >= case.slow]
        if len(behind) >= LASTING:
            lag = sum(map(loop_lag_of, behind)) / len(behind)
            said = (
                f"For {len(behind)} s, {title_of(gateway)} was never idle: it used "
                f"{share(behind, lambda one: one.main_cpu):.0%} of a core, and its event loop ran {duration(lag)} "
                f"behind. Instances were {spell.use:.0%} busy, with batches of {duration(spell.batch_time)}."
            )
            remedy = (
                "Send tensors as binary data or over gRPC instead of as JSON. Or raise --gateway-processes, or run "
                "more gateways, and have callers use several connections."
            )
            return Suspicion(Cause.STARVED_BY_GATEWAY, said, remedy, max(lag, outside), Tier.ROOT, gateway.name)
    return None


def growing_memory(history: History) -> Iterator[tuple[str | None, Suspicion]]:
    """Finds processes whose memory keeps growing, each with its model.

    Memory that warms up levels off, and memory that comes and goes has a level floor.
    """
    for process in history.processes:
        samples, spec = process.samples, (history.view.specs or {}).get(process.model)
        # A KV cache on the CPU takes its memory as it fills.
        if len(samples) < 5 or (spec and generates_text(spec.config)):
            continue
        quarters = [samples[len(samples) * n // 4 : len(samples) * (n + 1) // 4] for n in range(4)]
        floors = [min(one.rss for one in quarter) for quarter in quarters]
        growth = floors[-1] - floors[0]
        if growth < max(_NOTABLE_BYTES, floors[0] / 10) or any(b - a < growth / 8 for a, b in pairwise(floors)):
            continue
        first, last = samples[0], samples[-1]
        said = (
            f"The memory of {title_of(process)} rose steadily from {first.rss / 1e6:,.0f} MB to "
            f"{last.rss / 1e6:,.0f} MB in {last.at - first.at:.0f} s."
        )
        remedy = "Look for what the model keeps from each request, such as a list or a cache without a bound."
        if not process.model:
            remedy = "If requests are piling up in it, lower --max-buffered-bytes. Otherwise it is a fault: report it."
        yield process.model or None, Suspicion(Cause.MEMORY_GROWTH, said, remedy, 0.0, Tier.SIDE)

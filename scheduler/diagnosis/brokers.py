"""Rules for slow round trips to NATS or Redis."""

from collections.abc import Callable
from statistics import median

from ...runtime.telemetry.history import Counts, ProcessHistory
from ...runtime.telemetry.vitals import LOOK_SECONDS, Vitals
from .case import LASTING, Case, Spell, latency_of, longest_at_gateways, title_of
from .finding import Cause, Suspicion, Tier, duration

# The shortest and the longest of a sample.
Trips = Callable[[Vitals], tuple[float, float]]


def _delay_in(sample: Vitals, trips: Trips, slow: float) -> float:
    """The round trip time, if the lag of the process and waits for a core do not explain it; otherwise 0."""
    least, most = trips(sample)
    usual_lag = sample.lag / max(1.0, (sample.span - sample.lag) / LOOK_SECONDS)
    if least - 4 * usual_lag >= slow / 6 + sample.stall_wait:
        return least
    return most if most - 4 * (sample.stall + LOOK_SECONDS / 2) >= slow / 2 else 0.0


def _worst(case: Case, processes: list[ProcessHistory], trips: Trips) -> tuple[str, float] | None:
    """The evidence and the delay of the process with the slowest round trips, if any is slow."""

    def is_felt(counts: Counts) -> bool:
        # The time of a request from a producer on NATS holds only one of its crossings.
        return latency_of(counts) >= case.slow / 6 or longest_at_gateways(counts) >= case.slow or bool(counts.failures)

    # Most processes have had no slow trip at all, which is far quicker to see.
    if not (processes := [own for own in processes if any(max(trips(one)) >= case.slow / 6 for one in own.samples)]):
        return None
    felt = case.spell(is_felt)
    seconds = felt.seconds | {case.second_of(Vitals(one.at)) for one in case.model.slowest if one.seconds >= case.slow}
    spell, found = Spell(case, seconds), list[tuple[str, float]]()
    for process in processes:
        delays = {one.at: delay for one in spell.samples([process]) if (delay := _delay_in(one, trips, case.slow))}
        # A crowded host delays a trip now and then.
        if len(delays) >= LASTING and (
            len(delays) >= (max(delays) - min(delays)) / 4 or min(delays.values()) >= 2 * case.slow
        ):
            usual = median(delays.values())
            said = (
                f"took {duration(usual)} from {title_of(process)} in {len(delays)} of the seconds. Requests took "
                f"{duration(spell.latency)}, with batches of {duration(spell.batch_time)}{spell.said_losses}."
            )
            found.append((said, usual))
    worst = max(found, key=lambda one: one[1], default=None)
    # Beside a model that takes far longer, a distant broker is not the trouble.
    return worst if worst and (case.streams or worst[1] >= spell.batch_time / 4) else None


def slow_nats(case: Case) -> Suspicion | None:
    # An instance reaches NATS as its worker does.
    workers = dict.fromkeys(instance.member for instance in case.instances)
    processes = [*case.on_the_way, *(process for name in workers for process in case.processes.by_name[name])]
    if not (worst := _worst(case, processes, lambda one: (one.nats_least, one.nats_most))):
        return None
    remedy = "Point --nats-url at a broker nearby, and check that broker's CPU, network and log."
    return Suspicion(Cause.SLOW_NATS, f"Round trips to NATS {worst[0]}", remedy, worst[1], Tier.ROOT, "nats")


def slow_redis(case: Case) -> Suspicion | None:
    if not (worst := _worst(case, case.on_the_way, lambda one: (one.redis_least, one.redis_most))):
        return None
    remedy = "Point --redis-url at a Redis nearby, and check its SLOWLOG, its other users and its appendfsync."
    return Suspicion(Cause.SLOW_REDIS, f"Round trips to Redis {worst[0]}", remedy, worst[1], Tier.ROOT, "redis")

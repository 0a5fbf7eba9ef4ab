"""Rules for a process on the requests' way that stands still now and then."""

from collections.abc import Iterator

from ...runtime.telemetry.vitals import Vitals
from .case import Case, title_of
from .finding import Cause, Suspicion, Tier, duration, several


def is_notable(delays: list[float], slow: float) -> bool:
    """Whether these delays are worth reporting. A single one is chance, unless it is long."""
    return len(delays) >= 2 or max(delays, default=0) >= 10 * slow


def _is_collection(sample: Vitals, slow: float) -> bool:
    # On a crowded host a short collection can take long.
    work = max(sample.stall_main_cpu, sample.stall_gc - sample.stall_wait)
    return sample.stall_gc >= max(slow / 2, sample.stall / 2) and work >= slow / 2


def is_blockage(sample: Vitals, slow: float, *, runs_a_model: bool) -> bool:
    """Whether the event loop was blocked. A model that holds the interpreter while it computes does not count."""
    withheld = sample.stall_wait + sample.throttled + sample.host_stolen * sample.cores * sample.span
    rest = sample.stall - sample.stall_gc - withheld - (sample.stall_main_cpu if runs_a_model else 0)
    return rest >= max(slow, sample.stall / 3)


def pauses(case: Case) -> Iterator[Suspicion]:
    for process in case.on_the_way:
        samples, title, in_model = case.busy.samples([process]), title_of(process), bool(process.model)
        shared = process.model or process.name
        if is_notable(delays := [one.stall_gc for one in samples if _is_collection(one, case.slow)], case.slow):
            said = (
                f"Garbage collection stopped {title} in {several(len(delays), 'second')}, for up to "
                f"{duration(max(delays))} at a time and {duration(sum(one.gc for one in samples))} in all."
            )
            remedy = (
                "Keep fewer Python objects alive, or call gc.freeze() once they are built. Do not call gc.collect()."
                if in_model
                else "Send tensors as binary data instead of as JSON, and spread the load over more gateways."
            )
            yield Suspicion(Cause.GC_PAUSES, said, remedy, max(delays), Tier.ROOT, shared)
        blocked = [one for one in samples if is_blockage(one, case.slow, runs_a_model=in_model)]
        if is_notable([one.stall for one in blocked], case.slow):
            worst = max(blocked, key=lambda one: one.stall)
            was_computing = worst.stall_main_cpu + worst.stall_wait >= worst.stall / 2
            said = (
                f"The event loop of {title} stood still in {several(len(blocked), 'second')}, for up to "
                f"{duration(worst.stall)}. Its main thread computed for {duration(worst.stall_main_cpu)} of that; "
                "neither collections nor a wait for a core explain it."
            )
            if in_model:
                remedy = "Look for a thread or an extension of the model that holds the interpreter, and for swapping."
            elif was_computing:
                remedy = "Send large tensors as binary data instead of as JSON, or lower --max-request-bytes."
            else:
                remedy = "Look for what stops the process: swapping, a signal, or a log that is not read (--log-level)."
            yield Suspicion(Cause.BLOCKED_EVENT_LOOP, said, remedy, worst.stall, Tier.ROOT, shared)

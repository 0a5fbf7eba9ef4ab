"""Rules for callers that allow too little time, or vanish."""

from ...runtime.telemetry import stats
from .batches import warm_costs
from .case import Case
from .finding import Cause, Suspicion, Tier, duration, several


def _service_time(case: Case) -> float:
    """How long a request takes if it does not wait. 0 where that is not known."""
    if case.is_ensemble:
        steps = [case.history.models[name].totals for name, _ in case.spec.steps if name in case.history.models]
        return max((min((cost.seconds for cost in step.batches()), default=0) for step in steps), default=0)
    counts = case.busy.counts
    if case.streams:
        return counts.percentile("compute_infer", 0.5)
    cheapest = min((cost.seconds for cost in warm_costs(case)), default=0.0)
    usual = min(cheapest, counts.percentile("compute_infer", 0.9)) if counts.successes > case.busy.losses else cheapest
    return usual * (1 - case.busy.contention)


def short_timeouts(case: Case) -> Suspicion | None:
    spell = case.troubled
    given_up = spell.counts[stats.GIVEN_UP]
    if given_up < 2 or spell.losses < spell.answers / 20:
        return None
    patience, service = spell.counts[stats.PATIENCE_US] / 1e6 / given_up, _service_time(case)
    if not service or patience > 1.1 * service:
        return None
    said = (
        f"Callers gave up after {duration(patience)}, and it takes {duration(service)} to serve one request that does "
        f"not wait at all{spell.said_losses}."
    )
    remedy = (
        f"Allow at least {duration(max(2 * service, service + 0.02))}: in the timeout parameter, "
        "Inferfleet-Timeout-Ms, --default-timeout or the client's own timeout, whichever applies."
    )
    return Suspicion(Cause.TIMEOUT_TOO_SHORT, said, remedy, service, Tier.ROOT)


def orphans(case: Case) -> Suspicion | None:
    gone, detected, unowned = (case.model.totals[slot] for slot in stats.ORPHANS.values())
    facts = {
        f"{several(gone, 'generation')} had to be stopped because the caller had died or frozen without a cancel": gone,
        f"the detector aborted {several(detected, 'generation')} that cancellation had missed": detected,
        f"an external engine kept running requests that no instance had open ({several(unowned, 'time')})": unowned,
    }
    if not any(facts.values()):
        return None
    said = "; ".join(fact for fact, count in facts.items() if count)
    remedies = {
        "Have callers cancel or close before they exit, and send a timeout and max_tokens.": gone,
        "Lower the parameter orphan_settle_seconds to find them sooner, and see the instance's warnings.": detected,
        "Find out who else uses that engine, or restart it.": unowned,
    }
    remedy = " ".join(text for text, count in remedies.items() if count)
    # One caller that crashed does not account for a queue.
    tier = Tier.ROOT if gone + detected + unowned > case.model.totals.successes / 20 else Tier.SIDE
    return Suspicion(Cause.ORPHANED_GENERATIONS, f"{said[0].upper()}{said[1:]}.", remedy, 3.0, tier)

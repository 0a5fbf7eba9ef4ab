"""Rules for a model that is slow because of another that it calls."""

from collections.abc import Mapping

from ...schemas.config.steps import ordered_steps
from .case import LASTING, Case
from .finding import Cause, Suspicion, Tier, duration, several
from .queueing import has_backlog, waiting_of


def main_callee(case: Case) -> str | None:
    """The model in whose calls it spends most of its time, if it does."""
    calls = case.model.calls
    if not calls:
        return None
    is_mostly_calls = case.is_ensemble or sum(call.seconds for call in calls.values()) >= case.busy.running / 2
    return max(calls, key=lambda name: calls[name].seconds) if is_mostly_calls else None


def slow_callee(case: Case, cases: Mapping[str, Case], at_fault: set[str]) -> Suspicion | None:
    """Blames the model that this one calls. `at_fault` are the models that have a finding of their own."""
    name, spell = main_callee(case), case.troubled
    if name is None or name not in cases or case.streams or not spell:
        return None
    (calls, seconds), callee = case.model.calls[name], cases[name]
    runs = case.busy.counts.successes + case.busy.losses if case.is_ensemble else case.busy.batches
    each, repeats = seconds / calls, calls / max(1, runs)
    is_repeated = (
        repeats >= 2 and each * repeats * (1 - callee.busy.contention) >= 2 * case.slow and len(spell) >= LASTING
    )
    if name not in at_fault and not is_repeated:
        return None
    part = seconds / sum(call.seconds for call in case.model.calls.values())
    said = f"Requests took {duration(spell.latency or each)}{spell.said_losses}. "
    delay = max(spell.latency, callee.troubled.latency, each)
    if case.is_ensemble and has_backlog(callee) and (starved := _idle_step_after(case, name, cases)):
        said += (
            f"They waited {duration(waiting_of(callee.troubled))} for the step '{name}', which was "
            f"{callee.troubled.use:.0%} busy, while '{starved.name}' behind it was {starved.busy.use:.0%} busy."
        )
        remedy = f"Raise the count in the instance_group of '{name}', or run it on more workers with --models."
        return Suspicion(Cause.STARVED_BY_PREPROCESSING, said, remedy, delay, Tier.ROOT)
    remedy = f"See the finding for '{name}', and change its configuration, not this model's."
    if case.is_ensemble:
        said += f"The step '{name}' took {duration(each)} a call, which is {part:.0%} of the time in all steps."
        return Suspicion(
            Cause.SLOW_STEP, said, remedy if name in at_fault else "Use it in fewer steps.", delay, Tier.ROOT
        )
    said += f"Each batch made {several(max(1, repeats), 'call')} to '{name}', of {duration(each)} each."
    if name not in at_fault:
        remedy = "Send the rows in one call, or make the calls side by side with async_exec."
    return Suspicion(Cause.SLOW_NESTED_CALL, said, remedy, delay, Tier.ROOT)


def _idle_step_after(case: Case, name: str, cases: Mapping[str, Case]) -> Case | None:
    fed: set[str] = set()
    for step in ordered_steps(case.config):
        is_fed = bool(fed & set(step.inputs.values()))
        if is_fed and step.model != name and step.model in cases and cases[step.model].busy.use < 0.5:
            # A light step behind a saturated GPU is not starved.
            return None if cases[name].busy.gauge("gpus") else cases[step.model]
        if is_fed or step.model == name:
            fed |= set(step.outputs.values())
    return None

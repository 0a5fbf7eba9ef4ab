"""Moves a desired state from what serves towards what is wanted.

- What does not serve is replaced at once. What does is replaced only by a candidate that every worker has loaded.
- A candidate that changes only instance groups shares the instances that both want, and loads just the others.
- A candidate that fails is rejected, and is not tried again until something else is wanted.
- A change that would break an ensemble is rejected, until that or one of its steps changes too.
- An ensemble is checked against the steps that serve, so it waits while any of them has a candidate.
"""

import dataclasses

from ...schemas.config.ensemble import link_ensembles
from ...schemas.fleet.catalog import DesiredState, ModelSpec, Rejection, State
from ...schemas.fleet.view import FleetView, status_of
from . import fitting
from .updates import as_update, without_completion

_UNLOADED_VERSIONS_SHOWN = 16
# They all travel in one message.
_LONGEST_REASON = 2000


def want(desired: DesiredState, wanted: dict[str, ModelSpec]) -> DesiredState:
    wanted = {name: as_update(spec, desired.serving.get(name)) for name, spec in wanted.items()}
    return dataclasses.replace(desired, wanted=wanted, named=[name for name in desired.named if name in wanted])


def advance(desired: DesiredState, view: FleetView, *, knows_workers: bool, is_starting: bool = False) -> DesiredState:
    """Returns the next desired state. At a scheduler's start, a model that no instance serves is replaced at once."""
    new = dataclasses.replace(desired, serving={}, candidates={}, rejections={})

    def settle(spec: ModelSpec, is_held: bool = False) -> None:
        name, old = spec.name, desired.serving.get(spec.name)
        if old is None or old.digest == spec.digest or not _is_worth_keeping(old, view, is_starting):
            new.serving[name] = spec
            return
        is_on_trial = name in view.desired.candidates and view.desired.candidates[name].digest == spec.digest
        rejection, cause = desired.rejections.get(name), spec.digest
        if is_held:
            state, reason = State.FAILED, ""
        elif spec.error or (rejection and rejection.digest == spec.digest):
            state, reason = State.FAILED, spec.error or (rejection.reason if rejection else "")
        elif rejection and rejection.digest == fitting.digest_with_ensembles(spec, desired):
            state, (cause, reason) = State.FAILED, rejection
        elif reason := fitting.misfit(spec, desired, view):
            state, cause = State.FAILED, fitting.digest_with_ensembles(spec, desired)
        elif not spec.changes_from(old):
            state, reason = State.READY, ""
        elif is_on_trial and knows_workers and view.workers_are_current:
            state, reason = view.candidate_status(spec)
        else:
            state, reason = State.LOADING, ""
        new.serving[name] = spec if state is State.READY else old
        if state not in (State.READY, State.FAILED):
            new.candidates[name] = spec
        elif state is State.FAILED and reason:
            new.rejections[name] = Rejection(cause, reason[:_LONGEST_REASON])

    ensembles = {name: spec for name, spec in desired.wanted.items() if spec.steps}
    for name, spec in desired.wanted.items():
        if name not in ensembles:
            settle(spec)
    linked = (
        {spec.name: spec for spec in link_ensembles([*new.serving.values(), *ensembles.values()])} if ensembles else {}
    )
    for name in _steps_first(ensembles):
        settle(linked[name], any(step in new.candidates for step, _ in ensembles[name].steps))
    new.serving = dict(sorted(new.serving.items()))
    new.unloaded = _unloaded(desired, new)
    return new


def _is_worth_keeping(spec: ModelSpec, view: FleetView, is_starting: bool) -> bool:
    states = {status_of(view.instances(spec.name, version)).state for version in spec.versions}
    return not spec.error and (State.READY in states if is_starting else states != {State.FAILED})


def _steps_first(ensembles: dict[str, ModelSpec]) -> list[str]:
    order: dict[str, None] = {}
    seen: set[str] = set()

    def visit(name: str) -> None:
        if name in ensembles and name not in seen:
            seen.add(name)
            for step, _ in ensembles[name].steps:
                visit(step)
            order[name] = None

    for name in ensembles:
        visit(name)
    return list(order)


def _unloaded(before: DesiredState, after: DesiredState) -> dict[str, list[int]]:
    unloaded = {}
    for name in after.available:
        was, now = (desired.serving[name].versions if name in desired.serving else [] for desired in (before, after))
        if versions := sorted({*before.unloaded.get(name, ()), *was} - set(now)):
            unloaded[name] = versions[-_UNLOADED_VERSIONS_SHOWN:]
    return unloaded


def load(desired: DesiredState, specs: list[ModelSpec], named: list[str], view: FleetView) -> DesiredState:
    """Adds `specs` to what is wanted, and tries failed ones again.

    `named` were asked for; the others are their steps.
    """
    wanted = dict(desired.wanted)
    for spec in specs:
        if old := desired.serving.get(spec.name):
            has_failed = any(status_of(view.instances(old.name, v)).state is State.FAILED for v in old.versions)
            spec = without_completion(spec, old, view.configs.get((old.name, max(old.versions, default=0))))
            spec = as_update(dataclasses.replace(spec, attempt=old.attempt), old)
            if has_failed or (spec.digest == old.digest and view.failure_among(old)):
                spec = dataclasses.replace(spec, attempt=old.attempt + 1, first_loaded_with={})
        wanted[spec.name] = spec
    names = {spec.name for spec in specs}
    rejections = {name: rejection for name, rejection in desired.rejections.items() if name not in names}
    named = sorted({*desired.named, *named})
    return dataclasses.replace(desired, wanted=wanted, rejections=rejections, named=named)


def unload(desired: DesiredState, models: set[str]) -> DesiredState:
    return want(desired, {name: spec for name, spec in desired.wanted.items() if name not in models})


def steps_of(desired: DesiredState, models: set[str]) -> set[str]:
    specs = [spec for spec in desired.specs() if spec.name in models]
    return {step for spec in specs for step, _ in spec.steps}


def unneeded(desired: DesiredState, steps: set[str]) -> set[str]:
    """Those of `steps` that were loaded only for ensembles which have gone."""
    return (steps & desired.wanted.keys()) - set(desired.named) - steps_of(desired, set(desired.wanted))

"""Whether a changed model still fits the ensembles that call it."""

from ...schemas.config.ensemble import check_steps, is_described
from ...schemas.config.model_config import Config
from ...schemas.config.steps import Step, ordered_steps
from ...schemas.errors import ConfigError
from ...schemas.fleet.catalog import DesiredState, ModelSpec, State, digest_of
from ...schemas.fleet.view import FleetView, status_of


def _ensembles_over(model: str, desired: DesiredState) -> list[ModelSpec]:
    """The serving ensembles that call this model, and are to go on calling it."""
    pairs = [(spec, desired.wanted[name]) for name, spec in desired.serving.items() if name in desired.wanted]
    return [
        old for old, new in pairs if not old.error and all(model in dict(s.steps) for s in (old, new) if not s.error)
    ]


def digest_with_ensembles(spec: ModelSpec, desired: DesiredState) -> str:
    """A digest of everything that decides whether this model fits its ensembles."""
    ensembles = [desired.wanted[ensemble.name] for ensemble in _ensembles_over(spec.name, desired)]
    steps = [desired.wanted[name] for ensemble in ensembles for name, _ in ensemble.steps if name in desired.wanted]
    return digest_of([other.digest for other in (spec, *ensembles, *steps)])


def misfit(spec: ModelSpec, desired: DesiredState, view: FleetView) -> str:
    """Why it would break an ensemble, both as that serves and as it is wanted. Tensors not known yet pass."""

    def config_of(step: Step) -> Config | None:
        theirs, rejection = desired.wanted.get(step.model), desired.rejections.get(step.model)
        if theirs is None or theirs.error or (rejection and rejection.digest == theirs.digest):
            theirs = desired.serving.get(step.model)
        if theirs is None or theirs.error:
            return None
        completed = view.completed.get(theirs.digest_for(theirs.version_for(step.version) or 0))
        return completed or (theirs.config if is_described(theirs.config) else None)

    def problem(ensemble: ModelSpec) -> str:
        if ensemble.error:
            return ensemble.error
        known = {step.number: config for step in ordered_steps(ensemble.config) if (config := config_of(step))}
        try:
            check_steps(ensemble.config, known)
        except ConfigError as error:
            return ensemble.locate(error)
        return ""

    for ensemble in _ensembles_over(spec.name, desired):
        has_loaded = any(status_of(view.instances(ensemble.name, v)).state != State.FAILED for v in ensemble.versions)
        if has_loaded and (why := problem(ensemble)) and problem(desired.wanted[ensemble.name]):
            return f"it would break the ensemble '{ensemble.name}': {why}"
    return ""

"""What a key that may not see everything is shown of a fleet. It does no I/O."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...runtime.telemetry.history import History
from ...schemas.fleet.usage import UsageEntry
from .jobs import JobSummary
from .summary import Request, Summary, slowest_of, state_of


@dataclass
class ModelState:
    name: str
    versions: list[int]
    state: str


@dataclass
class TenantSummary:
    """One tenant's view. It is built from nothing, so what is added to the fleet's summary stays out of it."""

    tenant: str
    at: float
    seconds: int
    models: list[ModelState]
    usage: list[UsageEntry] | None
    slowest: list[Request]
    jobs: JobSummary | None = None


def summarise_for(
    tenant: str, allows: Callable[[str], bool], history: History, usage: list[UsageEntry] | None
) -> TenantSummary:
    specs = [spec for name, spec in sorted((history.view.specs or {}).items()) if allows(name)]
    slowest = slowest_of(history.models[spec.name].slowest_by_tenant.get(tenant, []) for spec in specs)
    return TenantSummary(
        tenant=tenant,
        at=history.ended_at,
        seconds=history.seconds,
        models=[ModelState(spec.name, spec.versions, str(state_of(history.view, spec).state)) for spec in specs],
        usage=usage and [entry for entry in usage if entry.tenant == tenant and allows(entry.model)],
        # A batch's size counts others' rows.
        slowest=[replace(request, batch_size=0) for request in slowest],
    )


def only_models(summary: Summary, allows: Callable[[str], bool]) -> Summary:
    """Leaves other models out of the fleet's summary, and with them the findings that are about several."""
    problems = [one for one in summary.problems if not one.models or any(map(allows, one.models))]
    return replace(
        summary,
        problems=[replace(one, models=list(filter(allows, one.models))) for one in problems],
        findings=[finding for finding in summary.findings if finding.model and allows(finding.model)],
        models=[model for model in summary.models if allows(model.name)],
        usage=summary.usage and [entry for entry in summary.usage if allows(entry.model)],
        slowest=[request for request in summary.slowest if allows(request.model)],
    )

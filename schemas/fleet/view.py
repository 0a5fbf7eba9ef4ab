"""One snapshot of the catalog, and what follows from it: which models serve, and why the others do not."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ..config.model_config import Config, priority_levels
from ..config.sequences import has_sequences
from ..errors import Code, InferenceError, invalid, unknown_model
from ..wire.names import Lane
from .catalog import DesiredState, InstanceReport, Member, ModelSpec, State

NO_WORKER = "no worker runs this model"
NO_GPU_WORKER = f"it needs a GPU, and {NO_WORKER}"
UNLOADED = "unloaded"


class Status(NamedTuple):
    state: State
    reason: str = ""


def status_of(reports: list[InstanceReport]) -> Status:
    """The status of the healthiest of these instances."""
    for state in (State.READY, State.ASLEEP, State.LOADING, State.TRIPPED, State.FAILED):
        for report in reports:
            # One that is refused for being another model serves as soon as that has gone.
            if (State.LOADING if report.identity and report.state == State.FAILED else report.state) == state:
                return Status(State.READY if state is State.ASLEEP else state, report.error)
    return Status(State.ABSENT, next((r.error for r in reports if r.state == State.ABSENT and r.error), NO_WORKER))


def worst_of(statuses: list[Status]) -> Status:
    order = (State.FAILED, State.TRIPPED, State.ABSENT, State.LOADING, State.READY)
    return min(statuses, key=lambda status: order.index(status.state))


def _fails_at(worker: Member, spec: ModelSpec) -> bool:
    reports = [report for report in worker.instances if report.digest in spec.digests]
    return bool(reports) and status_of(reports).state in (State.FAILED, State.ABSENT)


@dataclass
class FleetView:
    """One snapshot. A change makes a new one, which shares the tables of models until the desired state changes."""

    # None until a scheduler has announced the repository.
    specs: dict[str, ModelSpec] | None = None
    configs: dict[tuple[str, int], Config] = field(default_factory=dict)
    members: dict[str, Member] = field(default_factory=dict)
    # What an instance of each model could last do, kept for when none runs.
    capacities: dict[str, float] = field(default_factory=dict)
    desired: DesiredState = field(default_factory=DesiredState)
    # Those of candidates too, by their versions' digests.
    completed: dict[str, Config] = field(default_factory=dict)
    # By a version's digest, what a worker has last measured of it. A new measure makes no new view.
    footprint: Callable[[str], dict[str, Any] | None] = field(default=lambda _: None, compare=False, repr=False)

    @cached_property
    def _instances(self) -> dict[tuple[str, int], list[InstanceReport]]:
        grouped: dict[tuple[str, int], list[InstanceReport]] = {}
        for report in self.reports():
            spec, candidate = (self.specs or {}).get(report.model), self.desired.candidates.get(report.model)
            if report.digest and not (spec and report.digest in spec.digests):
                is_standby = candidate and report.digest in candidate.digests and report.state != State.DRAINING
                if is_standby or report.state not in (State.READY, State.DRAINING):
                    continue
                # Its worker may not have heard yet that it is replaced.
                report = dataclasses.replace(report, state=State.DRAINING)
            grouped.setdefault((report.model, report.version), []).append(report)
        return grouped

    def reports(self) -> Iterator[InstanceReport]:
        """Every instance, those of candidates included."""
        return (report for member in self.members.values() for report in member.instances)

    def instances(self, model: str, version: int) -> list[InstanceReport]:
        """A version's instances that serve now or are draining, and one asleep if a worker would load it on demand."""
        reports, spec = self._instances.get((model, version), []), (self.specs or {}).get(model)
        if spec and self._on_demand and not spec.error and (digest := spec.digest_for(version)):
            awake = self._awake.get(digest, ())
            if any(worker.id not in awake and worker.offers(spec, digest) for worker in self._on_demand):
                return [*reports, InstanceReport("", model, version, State.ASLEEP, digest=digest)]
        return reports

    def on_demand_workers(self, spec: ModelSpec, version: int | None = None) -> list[Member]:
        """The workers that would load a version when it is called, or have done so."""
        digest = spec.digest_for(spec.version_for(version) or 0)
        return [worker for worker in self._on_demand if worker.offers(spec, digest)]

    @cached_property
    def _on_demand(self) -> list[Member]:
        return [member for member in self.members.values() if member.loads_on_demand]

    @cached_property
    def _awake(self) -> dict[str, set[str]]:
        """By a version's digest, the on-demand workers whose own reports say how it stands with them."""
        awake: dict[str, set[str]] = {}
        for worker in self._on_demand:
            for report in worker.instances:
                if report.state != State.DRAINING and (report.state != State.ABSENT or report.error):
                    awake.setdefault(report.digest, set()).add(worker.id)
        return awake

    @cached_property
    def running_models(self) -> set[str]:
        """The models that have a process somewhere, or are about to."""
        return {report.model for report in self.reports() if report.state != State.ASLEEP}

    def config_of(self, spec: ModelSpec, version: int) -> Config:
        """A version's configuration as an instance has completed it, or else as it is written."""
        return self.configs.get((spec.name, version), spec.config)

    def draining_versions(self, model: str) -> list[int]:
        """The versions that are no longer served, and still have work to finish."""
        spec = (self.specs or {}).get(model)
        return sorted(v for v in self._versions.get(model, ()) if not (spec and v in spec.versions))

    @cached_property
    def _versions(self) -> dict[str, list[int]]:
        """By model, those that have instances."""
        versions: dict[str, list[int]] = {}
        for model, version in self._instances:
            versions.setdefault(model, []).append(version)
        return versions

    @property
    def workers_are_current(self) -> bool:
        """Whether each worker's reports follow from this desired state."""
        return all(m.revision == self.desired.revision for m in self.members.values() if m.role == "worker")

    @property
    def schedulers(self) -> list[Member]:
        """The schedulers, oldest first. The last one writes the desired state."""
        return sorted((m for m in self.members.values() if m.repository), key=lambda m: (m.started_at, m.id))

    def status(self, spec: ModelSpec, version: int | None, callers: tuple[str, ...] = ()) -> Status:
        if spec.error or version is None:
            return Status(State.FAILED, spec.error)
        status = self._explained(status_of(self.instances(spec.name, version)), spec, spec.digest_for(version))
        if status.state is State.FAILED:
            return Status(State.LOADING, status.reason) if spec.name in self.desired.candidates else status
        for model, pinned in () if spec.name in callers else spec.steps:
            step = (self.specs or {}).get(model)
            if step is None or not (step.error or pinned is None or pinned in step.versions):
                which = "" if pinned is None else f" version {pinned}"
                return Status(State.FAILED, f"its step '{model}'{which} is not loaded")
            state, reason = self.status(step, step.version_for(pinned), (*callers, spec.name))
            if state is State.FAILED:
                return Status(state, f"its step '{model}' failed to load: {reason}")
            # An ensemble loads for as long as a step is unknown to it, which must not keep the fleet unready.
            is_held_up = status.state is State.LOADING and state in (State.ABSENT, State.TRIPPED)
            if is_held_up or (state is not State.READY and status.state is State.READY):
                status = Status(state, f"its step '{model}' is not ready: {reason or 'it is loading'}")
        return status

    def _explained(self, status: Status, spec: ModelSpec, digest: str) -> Status:
        """Where no worker runs a version, says whether that is for want of a GPU."""
        if status.reason != NO_WORKER or not spec.needs_gpu:
            return status
        return Status(status.state, self._why_unplaced(digest) or NO_GPU_WORKER)

    def _why_unplaced(self, digest: str) -> str:
        return next((member.unplaced[digest] for member in self.members.values() if digest in member.unplaced), "")

    def candidate_status(self, candidate: ModelSpec, version: int | None = None) -> Status:
        """The status of a candidate's worst instance, since a switch waits for all. No version means all it changes."""
        old = self.desired.serving[candidate.name]
        changed = candidate.changes_from(old)
        statuses = [Status(State.READY)]
        for digest in changed if version is None else [candidate.digest_for(version)]:
            is_update = digest in changed and digest in old.digests
            found = [
                (worker, report)
                for worker in self.members.values()
                for report in worker.instances
                if report.digest == digest and (report.is_in_candidate or not is_update)
            ]
            # A worker that cannot run what serves either must not hold the others up.
            reports = [report for worker, report in found if not _fails_at(worker, old)] or [r for _, r in found]
            statuses.append(self._explained(status_of(reports), candidate, digest))
            statuses += [status_of([r]) for r in reports if r.error or r.state == State.LOADING]
        return worst_of(statuses)

    def failure_among(self, spec: ModelSpec) -> str:
        """Why an instance failed to load beside others of its version that serve on the same worker, if one did."""
        for worker in self.members.values():
            reports = [report for report in worker.instances if report.digest in spec.digests]
            serving = {report.digest for report in reports if report.state == State.READY}
            for report in reports:
                if report.state == State.FAILED and report.digest in serving and not report.identity:
                    return report.error
        return ""

    def expiry(self, spec: ModelSpec, lane: Lane, error: InferenceError) -> InferenceError:
        """The error for a request that timed out, with the cause if nothing was serving."""
        state, reason = self.status(spec, version := spec.version_for(lane.version))
        for report in self.instances(spec.name, version or 0):
            if holder := report.memory_held_by:
                return InferenceError(error.code, f"{error.message}: the model waits for memory, held by {holder}")
        return error if state is State.READY else InferenceError(error.code, f"{error.message}: {reason or 'loading'}")

    def statuses(self) -> Iterator[tuple[ModelSpec, int | None, Status]]:
        for spec in (self.specs or {}).values():
            for version in spec.versions or [None]:
                yield spec, version, self.status(spec, version)

    def index(self) -> list[dict[str, str]]:
        """Triton's repository index. A model that has never been loaded has only its name."""
        names = sorted({*self.require_specs(), *self.desired.available})
        return [entry for name in names for entry in list(self._entries(name)) or [{"name": name}]]

    def _entries(self, name: str) -> Iterator[dict[str, str]]:
        desired, spec = self.desired, self.require_specs().get(name)
        rows: dict[int | None, tuple[str, str]] = {
            version: ("UNLOADING", "") if self.instances(name, version) else (State.ABSENT, UNLOADED)
            for version in desired.unloaded.get(name, ())
        }
        if candidate := desired.candidates.get(name):
            for version in candidate.versions:
                state, reason = self.candidate_status(candidate, version)
                rows[version] = (State.LOADING if state is State.READY else state, reason)
        if spec:
            served = {version: self.status(spec, version) for version in spec.versions or [None]}
            for version, (state, reason) in served.items():
                why = candidate and version and self._why_unplaced(candidate.digest_for(version))
                is_held_up = why and self.workers_are_current and rows[version] == (State.ABSENT, why)
                refusals = [
                    r.error for r in self.instances(name, version or 0) if r.identity and r.state == State.FAILED
                ]
                remarks = [reason, f"a change is waiting: {why}" if is_held_up else "", *refusals]
                rows[version] = (state, next(filter(None, remarks), ""))
            if rejection := desired.rejections.get(name):
                new = [version for version in desired.wanted[name].versions if version not in served]
                rows |= dict.fromkeys(new, (State.FAILED, rejection.reason))
                for version, (state, reason) in () if new else served.items():
                    rows[version] = (state, reason or f"a change failed to load: {rejection.reason}")
        for version in sorted(rows, key=lambda version: version or 0):
            state, reason = rows[version]
            yield {
                "name": name,
                **({} if version is None else {"version": str(version)}),
                "state": state if state in (State.READY, State.LOADING, "UNLOADING") else "UNAVAILABLE",
                **({"reason": reason} if reason else {}),
            }

    def require_specs(self) -> dict[str, ModelSpec]:
        if self.specs is None:
            raise InferenceError(Code.UNAVAILABLE, "no scheduler has announced a model repository yet")
        return self.specs

    def resolve(self, model: str, lane: Lane) -> tuple[ModelSpec, int]:
        """The model and version that would serve a request on this lane. Raises why none would."""
        spec = self.require_specs().get(model)
        if spec is None:
            raise unknown_model(model)
        version = spec.version_for(lane.version)
        if not spec.error and version not in spec.versions:
            if version is not None and has_sequences(spec.config) and self.instances(model, version):
                # It is finishing its live sequences.
                return spec, version
            raise unknown_model(model, version)
        state, reason = self.status(spec, version)
        if state is State.FAILED or version is None:
            raise InferenceError(Code.UNAVAILABLE, f"model '{model}' failed to load: {reason}")
        if state is State.TRIPPED:
            raise InferenceError(Code.UNAVAILABLE, f"model '{model}' keeps failing, and is being retried: {reason}")
        if lane.is_ahead:
            raise invalid("a subject that ends in '.ahead' is the fleet's own")
        if lane not in spec.open_lanes:
            levels = priority_levels(spec.config)
            raise invalid(f"model '{model}' has no priority level {lane.priority}: its priority_levels is {levels}")
        return spec, version

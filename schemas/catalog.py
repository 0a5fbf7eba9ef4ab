"""What a fleet knows about itself: the wanted models, their completed configurations, and its live members."""

import dataclasses
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from .config import Config, priority_levels
from .errors import Code, ConfigError, InferenceError, invalid, unknown_model
from .formats import Devices, devices_of
from .messages import DEFAULT_TIMEOUT_SECONDS, pack
from .names import Lane
from .queue_policy import NO_POLICY, QueuePolicy
from .sequences import has_sequences

NO_WORKER = "no worker runs this model"
NO_GPU_WORKER = f"it needs a GPU, and {NO_WORKER}"
UNLOADED = "unloaded"
CRASHES_ALLOWED = 3

Record = TypeVar("Record")


def from_fields(kind: type[Record], fields: dict[str, Any]) -> Record:
    """Unknown fields are ignored, so that roles of two releases can share a fleet."""
    known = getattr(kind, "__dataclass_fields__")  # noqa: B009
    return kind(**{name: value for name, value in fields.items() if name in known})


def digest_of(value: Any) -> str:
    return hashlib.sha256(pack(value)).hexdigest()[:16]


class Rank(NamedTuple):
    """Requests that wait as one queue, whichever subjects they came by."""

    version: int
    # 1 is served first; 0 where the model has no levels.
    level: int


@dataclass
class ModelSpec:
    """A model as the scheduler read it from the repository."""

    name: str
    versions: list[int] = field(default_factory=list)
    config: Config = field(default_factory=dict)
    # Why it cannot be served, if it cannot.
    error: str = ""
    default_timeout: float = DEFAULT_TIMEOUT_SECONDS
    config_file: str = ""
    lines: dict[str, int] = field(default_factory=dict)
    # By output, from its `label_filename`.
    labels: dict[str, list[str]] = field(default_factory=dict)
    # Of each version's files, in the order of `versions`. Empty where changes to the files are not followed.
    fingerprints: list[str] = field(default_factory=list)
    # The text that a load request gave in place of config.pbtxt.
    override: str = ""
    # The files that a load request gave in place of its folder, as runtime/uploads.py lists them.
    uploaded: dict[str, tuple[int, str]] = field(default_factory=dict)
    # Raised to try again what has failed, though nothing has changed.
    attempt: int = 0
    # An ensemble is checked against these steps only as it loads, so it is loaded again when their digests change.
    inferred_steps: list[str] = field(default_factory=list)

    @cached_property
    def digest(self) -> str:
        return digest_of([self.name, self.error, self.labels, self.override, self.digests])

    @cached_property
    def digests(self) -> list[str]:
        """In the order of `versions`. Each changes when that version's instances have to be replaced."""
        shared = [self.name, self.config, self.error, self.default_timeout, self.attempt, self.inferred_steps]
        return [digest_of([shared, version, self.fingerprint_for(version)]) for version in self.versions]

    def digest_for(self, version: int) -> str:
        return self.digests[self.versions.index(version)] if version in self.versions else ""

    def fingerprint_for(self, version: int) -> str:
        return self.fingerprints[self.versions.index(version)] if self.fingerprints else ""

    @cached_property
    def steps(self) -> list[tuple[str, int | None]]:
        """An ensemble's models, each with the version that it is pinned to."""
        steps = self.config.get("ensemble_scheduling", {}).get("step", ())
        pins = [(step["model_name"], step.get("model_version", -1)) for step in steps]
        return [(model, version if version > 0 else None) for model, version in dict.fromkeys(pins)]

    @cached_property
    def needs_gpu(self) -> bool:
        kinds = {group["kind"] for group in self.config.get("instance_group", ())}
        devices = devices_of(self.config) if kinds and not self.steps else Devices.CPU
        return devices is Devices.GPU or (devices is Devices.EITHER and kinds == {"KIND_GPU"})

    @cached_property
    def lanes(self) -> list[Lane]:
        levels = range(1, priority_levels(self.config) + 1)
        lanes = [Lane(version, priority) for version in (None, *self.versions) for priority in (None, *levels)]
        return lanes + [lane._replace(is_late=True) for lane in lanes if self.policy_of(lane).delays]

    @cached_property
    def _policies(self) -> dict[int, QueuePolicy]:
        levels = range(1, priority_levels(self.config) + 1)
        return {level: QueuePolicy.of(self.config, level) for level in levels or [0]}

    @cached_property
    def has_queue_policy(self) -> bool:
        return any(policy != NO_POLICY for policy in self._policies.values())

    def policy_at(self, level: int) -> QueuePolicy:
        return self._policies.get(level, NO_POLICY)

    def policy_of(self, lane: Lane) -> QueuePolicy:
        """One that has been delayed once is only limited by its deadline."""
        return NO_POLICY if lane.is_late else self.policy_at(self.rank_of(lane).level)

    def rank_of(self, lane: Lane) -> Rank:
        usual = self.config["dynamic_batching"]["default_priority_level"] if priority_levels(self.config) else 0
        return Rank(self.version_for(lane.version) or 0, lane.priority or usual)

    def version_for(self, pinned: int | None) -> int | None:
        """The newest version serves requests that name none."""
        return max(self.versions, default=None) if pinned is None else pinned

    def locate(self, error: ConfigError) -> str:
        """The error with its file and line; a field that is not written has the line of its nearest parent."""
        path = error.field
        while path and path not in self.lines:
            path = re.sub(r"(\[\d+\]|\.?[^.\[]*)$", "", path, count=1)
        return f"{self.config_file}{f':{self.lines[path]}' if path else ''}: {error}"


class Rejection(NamedTuple):
    """Why a change will not replace what serves. It stands for as long as what has this digest is wanted."""

    digest: str
    reason: str


@dataclass
class Roster:
    """Which models the fleet is to serve, and how far it has got. Each change is a new one."""

    mode: str = "none"
    # Grows with each change.
    revision: int = 0
    # As they were last read.
    wanted: dict[str, ModelSpec] = field(default_factory=dict)
    serving: dict[str, ModelSpec] = field(default_factory=dict)
    # Being loaded beside what serves, to replace it.
    candidates: dict[str, ModelSpec] = field(default_factory=dict)
    rejections: dict[str, Rejection] = field(default_factory=dict)
    # Every model in the repositories, loaded or not.
    available: list[str] = field(default_factory=list)
    # Versions that served earlier.
    unloaded: dict[str, list[int]] = field(default_factory=dict)
    # Loaded by name, and not only as an ensemble's step.
    named: list[str] = field(default_factory=list)

    def specs(self) -> list[ModelSpec]:
        return [*self.wanted.values(), *self.serving.values(), *self.candidates.values()]


class State(StrEnum):
    READY = "READY"
    LOADING = "LOADING"
    FAILED = "FAILED"
    # Its breaker is open.
    TRIPPED = "TRIPPED"
    # No process runs, and the first request starts one.
    ASLEEP = "ASLEEP"
    # It finishes what it has, and takes nothing new.
    DRAINING = "DRAINING"
    # Nothing runs it, and its requests wait in the queue.
    ABSENT = "ABSENT"


class Status(NamedTuple):
    state: State
    reason: str = ""


@dataclass
class InstanceReport:
    name: str
    model: str
    version: int
    state: str
    error: str = ""
    # For a sequence model: where its process takes orders, which changes with each start, and how many it can hold.
    address: str = ""
    slots: int = 0
    # Requests a second; 0 until it has run.
    capacity: float = 0.0
    # Of the model version that it runs.
    digest: str = ""
    # Where its model's own `is_ready` is asked, if it has one.
    probe: str = ""
    # Which model it has loaded, where its backend can tell, and since when by its worker's clock.
    identity: str = ""
    identified_at: float = 0.0


@dataclass
class Member:
    """One running role, as it announces itself."""

    id: str
    role: str
    # By its own clock. It only decides who tends the queues.
    started_at: float = 0.0
    instances: list[InstanceReport] = field(default_factory=list)
    # Requests that were running when an instance died, and how often.
    suspects: dict[str, int] = field(default_factory=dict)
    # A scheduler's digest of its models' names, once it has read them.
    repository: str = ""
    # That of the last roster which a worker has acted on.
    revision: int = 0
    # The fewest and most instances of each model that it scales.
    bounds: dict[str, list[int]] = field(default_factory=dict)
    # The UUIDs of a worker's GPUs.
    gpus: list[str] = field(default_factory=list)
    # By a version's digest, why this worker has no device for it. It is no instance, so it holds no change up.
    unplaced: dict[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> "Member":
        member = from_fields(cls, fields)
        member.instances = [from_fields(InstanceReport, report) for report in fields["instances"]]
        return member

    def as_fields(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def status_of(reports: list[InstanceReport]) -> Status:
    """That of the best of them."""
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
    """One consistent snapshot. A change makes a new one."""

    # None until a scheduler has announced the repository.
    specs: dict[str, ModelSpec] | None = None
    configs: dict[tuple[str, int], Config] = field(default_factory=dict)
    members: dict[str, Member] = field(default_factory=dict)
    # What an instance of each model could last do, kept for when none runs.
    capacities: dict[str, float] = field(default_factory=dict)
    roster: Roster = field(default_factory=Roster)
    # Those of candidates too, by their versions' digests.
    completed: dict[str, Config] = field(default_factory=dict)

    @cached_property
    def _instances(self) -> dict[tuple[str, int], list[InstanceReport]]:
        grouped: dict[tuple[str, int], list[InstanceReport]] = {}
        for report in self.reports():
            spec, candidate = (self.specs or {}).get(report.model), self.roster.candidates.get(report.model)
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
        """Those that serve now, and those that are draining."""
        return self._instances.get((model, version), [])

    def config_of(self, spec: ModelSpec, version: int) -> Config:
        """As an instance has completed it, or else as it is written."""
        return self.configs.get((spec.name, version), spec.config)

    def draining_versions(self, model: str) -> list[int]:
        """Those that are no longer served, and still have work to finish."""
        spec = (self.specs or {}).get(model)
        return sorted(v for name, v in self._instances if name == model and not (spec and v in spec.versions))

    @property
    def workers_are_current(self) -> bool:
        """Whether each worker's reports follow from this roster."""
        return all(m.revision == self.roster.revision for m in self.members.values() if m.role == "worker")

    @property
    def schedulers(self) -> list[Member]:
        """The newest is last, and is the one that writes the roster."""
        return sorted((m for m in self.members.values() if m.repository), key=lambda m: (m.started_at, m.id))

    def status(self, spec: ModelSpec, version: int | None, callers: tuple[str, ...] = ()) -> Status:
        if spec.error or version is None:
            return Status(State.FAILED, spec.error)
        status = self._explained(status_of(self.instances(spec.name, version)), spec, spec.digest_for(version))
        if status.state is State.FAILED:
            return Status(State.LOADING, status.reason) if spec.name in self.roster.candidates else status
        for model, pinned in () if spec.name in callers else spec.steps:
            step = (self.specs or {}).get(model)
            if step is None or not (step.error or pinned is None or pinned in step.versions):
                which = "" if pinned is None else f" version {pinned}"
                return Status(State.FAILED, f"its step '{model}'{which} is not loaded")
            state, reason = self.status(step, step.version_for(pinned), (*callers, spec.name))
            if state is State.FAILED:
                return Status(state, f"its step '{model}' failed to load: {reason}")
            if state is not State.READY and status.state is State.READY:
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
        """That of its worst instance, since a switch waits for all. No version means all that it changes."""
        old = self.roster.serving[candidate.name]
        changed = [digest for digest in candidate.digests if digest not in old.digests]
        statuses = [Status(State.READY)]
        for digest in changed if version is None else [candidate.digest_for(version)]:
            workers = [member for member in self.members.values() if any(r.digest == digest for r in member.instances)]
            # A worker that cannot run what serves either must not hold the others up.
            able = [worker for worker in workers if not _fails_at(worker, old)] or workers
            reports = [report for worker in able for report in worker.instances if report.digest == digest]
            statuses.append(self._explained(status_of(reports), candidate, digest))
            statuses += [status_of([r]) for r in reports if r.error or r.state == State.LOADING]
        return worst_of(statuses)

    def expiry(self, spec: ModelSpec, lane: Lane, error: InferenceError) -> InferenceError:
        """A timeout, with the cause where nothing was serving."""
        state, reason = self.status(spec, spec.version_for(lane.version))
        return error if state is State.READY else InferenceError(error.code, f"{error.message}: {reason or 'loading'}")

    def statuses(self) -> Iterator[tuple[ModelSpec, int | None, Status]]:
        for spec in (self.specs or {}).values():
            for version in spec.versions or [None]:
                yield spec, version, self.status(spec, version)

    def index(self) -> list[dict[str, str]]:
        """Triton's repository index. A model that has never been loaded has only its name."""
        names = sorted({*self.require_specs(), *self.roster.available})
        return [entry for name in names for entry in list(self._entries(name)) or [{"name": name}]]

    def _entries(self, name: str) -> Iterator[dict[str, str]]:
        roster, spec = self.roster, self.require_specs().get(name)
        rows: dict[int | None, tuple[str, str]] = {
            version: ("UNLOADING", "") if self.instances(name, version) else (State.ABSENT, UNLOADED)
            for version in roster.unloaded.get(name, ())
        }
        if candidate := roster.candidates.get(name):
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
            if rejection := roster.rejections.get(name):
                new = [version for version in roster.wanted[name].versions if version not in served]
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
        if lane not in spec.lanes:
            levels = priority_levels(spec.config)
            raise invalid(f"model '{model}' has no priority level {lane.priority}: its priority_levels is {levels}")
        return spec, version

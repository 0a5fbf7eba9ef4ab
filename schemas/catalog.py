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
from .messages import DEFAULT_TIMEOUT_SECONDS, pack
from .names import Lane
from .queue_policy import NO_POLICY, QueuePolicy

NO_WORKER = "no worker runs this model"
CRASHES_ALLOWED = 3

Record = TypeVar("Record")


def from_fields(kind: type[Record], fields: dict[str, Any]) -> Record:
    """Unknown fields are ignored, so that roles of two releases can share a fleet."""
    known = getattr(kind, "__dataclass_fields__")  # noqa: B009
    return kind(**{name: value for name, value in fields.items() if name in known})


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

    @cached_property
    def digest(self) -> str:
        """Changes when instances have to be reloaded."""
        return hashlib.sha256(pack([self.versions, self.config, self.error, self.default_timeout])).hexdigest()[:16]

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
    # A scheduler's digest of its models.
    repository: str = ""
    # The fewest and most instances of each model that it scales.
    bounds: dict[str, list[int]] = field(default_factory=dict)

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> "Member":
        member = from_fields(cls, fields)
        member.instances = [from_fields(InstanceReport, report) for report in fields["instances"]]
        return member

    def as_fields(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass
class FleetView:
    """One consistent snapshot. A change makes a new one."""

    # None until a scheduler has announced the repository.
    specs: dict[str, ModelSpec] | None = None
    configs: dict[tuple[str, int], Config] = field(default_factory=dict)
    members: dict[str, Member] = field(default_factory=dict)
    # What an instance of each model could last do, kept for when none runs.
    capacities: dict[str, float] = field(default_factory=dict)

    @cached_property
    def _instances(self) -> dict[tuple[str, int], list[InstanceReport]]:
        grouped: dict[tuple[str, int], list[InstanceReport]] = {}
        for member in self.members.values():
            for report in member.instances:
                grouped.setdefault((report.model, report.version), []).append(report)
        return grouped

    def instances(self, model: str, version: int) -> list[InstanceReport]:
        return self._instances.get((model, version), [])

    def status(self, spec: ModelSpec, version: int | None) -> Status:
        if spec.error or version is None:
            return Status(State.FAILED, spec.error)
        reports = self.instances(spec.name, version)
        for state in (State.READY, State.ASLEEP, State.LOADING, State.TRIPPED, State.FAILED):
            for report in reports:
                if report.state == state:
                    return Status(State.READY if state is State.ASLEEP else state, report.error)
        return Status(State.ABSENT, NO_WORKER)

    def expiry(self, spec: ModelSpec, lane: Lane, error: InferenceError) -> InferenceError:
        """A timeout, with the cause where nothing was serving."""
        state, reason = self.status(spec, spec.version_for(lane.version))
        return error if state is State.READY else InferenceError(error.code, f"{error.message}: {reason or 'loading'}")

    def statuses(self) -> Iterator[tuple[ModelSpec, int | None, Status]]:
        for spec in (self.specs or {}).values():
            for version in spec.versions or [None]:
                yield spec, version, self.status(spec, version)

    def index(self) -> list[dict[str, str]]:
        """Triton's repository index."""
        self.require_specs()
        return [
            {
                "name": spec.name,
                **({} if version is None else {"version": str(version)}),
                "state": state if state in (State.READY, State.LOADING) else "UNAVAILABLE",
                **({"reason": reason} if reason else {}),
            }
            for spec, version, (state, reason) in self.statuses()
        ]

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

"""What a fleet knows about itself: the wanted models, their completed configurations, and its live members."""

import hashlib
import re
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from ..config.formats import Devices, devices_of
from ..config.model_config import Config, priority_levels
from ..config.queue_policy import NO_POLICY, QueuePolicy
from ..config.sequences import has_sequences
from ..config.steps import written_steps
from ..errors import ConfigError
from ..wire.messages import DEFAULT_TIMEOUT_SECONDS, pack
from ..wire.names import Lane

CRASHES_ALLOWED = 3
# The level of the background lane, below any that a model can have.
BACKGROUND = 1000
NATS, REDIS = "NATS", "Redis"
# The fields of a configuration that say only which instances run, so that they can change without a reload.
UPDATABLE = ("instance_group", "version_policy")

Record = TypeVar("Record")
# What a worker answers about its GPUs: by UUID, then by metric.
Readings = dict[str, dict[str, float]]


def from_fields(kind: type[Record], fields: dict[str, Any]) -> Record:
    """Builds a record from its fields. Unknown ones are ignored, so that roles of two releases can share a fleet."""
    known = getattr(kind, "__dataclass_fields__")  # noqa: B009
    return kind(**{name: value for name, value in fields.items() if name in known})


def fields_of(record: Any) -> dict[str, Any]:
    """A record's fields, without the copies that `dataclasses.asdict` makes."""
    return {name: getattr(record, name) for name in record.__dataclass_fields__}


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
    # The files that a load request gave in place of its folder, as runtime/storage/uploads.py lists them.
    uploaded: dict[str, tuple[int, str]] = field(default_factory=dict)
    # Raised to try again what has failed, though nothing has changed.
    attempt: int = 0
    # An ensemble is checked against these steps only as it loads, so it is loaded again when their digests change.
    inferred_steps: list[str] = field(default_factory=list)
    # The first values of the `UPDATABLE` fields that have changed since. Versions' digests are made with these.
    first_loaded_with: Config = field(default_factory=dict)

    @cached_property
    def digest(self) -> str:
        updated = [[name, self.config[name]] for name in self.first_loaded_with]
        return digest_of([self.name, self.error, self.labels, self.override, self.digests, *updated])

    @cached_property
    def digests(self) -> list[str]:
        """A digest for each of `versions`, which changes when that version's instances have to be replaced."""
        config = self.config | self.first_loaded_with
        shared = [self.name, config, self.error, self.default_timeout, self.attempt, self.inferred_steps]
        return [digest_of([shared, version, self.fingerprint_for(version)]) for version in self.versions]

    def digest_for(self, version: int) -> str:
        return self.digests[self.versions.index(version)] if version in self.versions else ""

    def fingerprint_for(self, version: int) -> str:
        return self.fingerprints[self.versions.index(version)] if self.fingerprints and version in self.versions else ""

    def changes_from(self, old: "ModelSpec") -> list[str]:
        """The digests of the versions that are new, or have other instance groups than in `old`."""
        is_regrouped = self.config.get("instance_group") != old.config.get("instance_group")
        return [digest for digest in self.digests if is_regrouped or digest not in old.digests]

    def up_to_date(self, completed: Config) -> Config:
        """A completed configuration with this spec's `UPDATABLE` fields, which its instance may not have been given."""
        was_on_gpu = {group["name"]: group["kind"] == "KIND_GPU" for group in completed["instance_group"]}

        def settled(group: Config) -> Config:
            kind = "KIND_GPU" if was_on_gpu.get(group["name"], any(was_on_gpu.values())) else "KIND_CPU"
            return group | {"kind": kind} if group["kind"] == "KIND_AUTO" else group

        groups = [settled(group) for group in self.config["instance_group"]]
        updated = completed | {"instance_group": groups, "version_policy": self.config["version_policy"]}
        return completed if updated == completed else updated

    @cached_property
    def steps(self) -> list[tuple[str, int | None]]:
        """An ensemble's models, each with the version that it is pinned to."""
        return list(dict.fromkeys((step.model, step.version) for step in written_steps(self.config)))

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
    def open_lanes(self) -> list[Lane]:
        """Also the background lanes, which have no consumer until they are used."""
        return self.lanes + [Lane(version, is_background=True) for version in (None, *self.versions)]

    @property
    def lanes_and_twins(self) -> list[Lane]:
        """Also those that fair shares may have added."""
        return self.open_lanes + [lane.ahead for lane in self.open_lanes if not lane.is_late]

    def is_background(self, lane: Lane) -> bool:
        """Whether a lane yields to the others. A sequence's steps keep their order, whichever subject they take."""
        return lane.is_background and not has_sequences(self.config)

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
        """A lane's queue policy. A request that has been delayed once is only limited by its deadline."""
        return NO_POLICY if lane.is_late else self.policy_at(self.rank_of(lane).level)

    def rank_of(self, lane: Lane) -> Rank:
        usual = self.config["dynamic_batching"]["default_priority_level"] if priority_levels(self.config) else 0
        level = BACKGROUND if self.is_background(lane) else lane.priority or usual
        return Rank(self.version_for(lane.version) or 0, level)

    def lane_within(self, lane: Lane, max_priority: int) -> Lane:
        """The lane, lowered to level `max_priority` if it is more urgent. A model's last level is always open."""
        most_urgent = min(max_priority, priority_levels(self.config))
        return lane._replace(priority=most_urgent) if self.rank_of(lane).level < most_urgent else lane

    def version_for(self, pinned: int | None) -> int | None:
        """The version that serves a request, if any. The newest serves those that name none."""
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
class DesiredState:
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
    # Whether a candidate that keeps this version would keep this instance, or has added it.
    is_in_candidate: bool = False
    # The bytes that it was measured to take, by pool.
    memory: dict[str, int] = field(default_factory=dict)
    is_pinned: bool = False
    # For a sleeping version whose requests wait for memory: the kind of thing that holds it.
    memory_held_by: str = ""


@dataclass(frozen=True)
class StorageFault:
    broker: str
    # Empty where it concerns every model.
    model: str
    reason: str
    # The broker did not refuse, but gave no answer. That may be an election, or it may need a restart.
    is_silent: bool = False

    @property
    def title(self) -> str:
        return f"{self.broker} cannot store {'sequences' if self.broker == REDIS else 'requests'}"

    def __str__(self) -> str:
        return f"{self.title}: {self.reason}"


@dataclass
class Member:
    """One running role, as it announces itself."""

    id: str
    role: str
    # By its own clock. It only decides who tends the queues.
    started_at: float = 0.0
    instances: list[InstanceReport] = field(default_factory=list)
    # Requests that were running when an instance died, and how often.
    quarantined: dict[str, int] = field(default_factory=dict)
    # A scheduler's digest of its models' names, once it has read them.
    repository: str = ""
    # That of the last desired state which a worker has acted on.
    revision: int = 0
    # The fewest and most instances of each model that it scales.
    bounds: dict[str, list[int]] = field(default_factory=dict)
    # The UUIDs of a worker's GPUs.
    gpus: list[str] = field(default_factory=list)
    # By a version's digest, why this worker has no device for it. It is no instance, so it holds no change up.
    unplaced: dict[str, str] = field(default_factory=dict)
    # What it knows that the brokers cannot store.
    storage_faults: list[StorageFault] = field(default_factory=list)
    # A worker that loads models when they are called, so that those without a report are asleep.
    loads_on_demand: bool = False
    # The only models that it loads so; empty for all.
    only_models: list[str] = field(default_factory=list)
    # A worker's budget and the bytes that are used of it, by pool.
    memory: dict[str, list[int]] = field(default_factory=dict)
    # By model, why a worker has lately restarted an instance that grew beyond the whole budget.
    outgrown: dict[str, str] = field(default_factory=dict)
    # One of a gateway's further processes, which serves connections but runs no jobs and forwards nothing from NATS.
    is_secondary: bool = False

    @property
    def may_lead(self) -> bool:
        return self.role in ("scheduler", "worker")

    @property
    def rank(self) -> tuple[bool, float, str]:
        """Orders members: schedulers before workers, then the older first, so that a newcomer displaces no equal."""
        return self.role != "scheduler", self.started_at, self.id

    def offers(self, spec: ModelSpec, digest: str) -> bool:
        """Whether it would load this version when that is called."""
        is_its_own = not self.only_models or spec.name in self.only_models
        return self.loads_on_demand and bool(self.revision) and is_its_own and digest not in self.unplaced

"""What the gateway does for a caller, whatever the protocol."""

import asyncio
import dataclasses
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from ..client.packing import Packer
from ..client.producer import Producer
from ..runtime.jobs.service import Jobs
from ..runtime.logs import Throttle, log
from ..runtime.nats.bus import BROKER_ERRORS
from ..runtime.nats.stream_setup import Storage
from ..runtime.process import spawn
from ..runtime.role import Role
from ..runtime.telemetry.stats import ModelStats
from ..runtime.telemetry.tracing import open_tracer
from ..scheduler.policy.admission import Supply
from ..schemas.config.ensemble import as_written
from ..schemas.config.model_config import Config, is_decoupled, is_ensemble, priority_levels
from ..schemas.config.queue_policy import Limits, QueuePolicy
from ..schemas.config.sequences import has_sequences
from ..schemas.config.signature import Signature
from ..schemas.errors import Code, InferenceError, expired
from ..schemas.fleet.catalog import ModelSpec, State, from_fields
from ..schemas.fleet.view import FleetView
from ..schemas.jobs import JobLimits
from ..schemas.wire.names import Lane
from .admission import Admission, Admissions
from .budget import Budget
from .extensions.regions import Regions
from .forwarding import Forwarding
from .grants import Grant
from .http.server.keepalive import Keepalives
from .jobs.webhooks.rules import WebhookRules
from .keys import Keys
from .options import GatewayOptions
from .quotas import Quotas
from .readiness import Readiness

_IS_READY_SECONDS = 5


class Terms(Struct, frozen=True):
    """How a request is queued, as its parameters decide."""

    subject: str
    # Its priority level, and that level's policy.
    level: int
    policy: QueuePolicy
    limits: Limits
    # For the models that its model calls, where that one has no priority levels.
    step_priority: int
    # Equal for requests that can share a pack, and None for one that travels alone.
    patience: int | None


# Slots are quicker to read than a named tuple's fields.
@dataclasses.dataclass(frozen=True, slots=True)
class Target:
    """A model version that requests can be queued for."""

    spec: ModelSpec
    lane: Lane
    # As an instance has completed it, or else as it is written.
    config: Config
    is_decoupled: bool
    # None until an instance has loaded it. Instances check every request in any case.
    signature: Signature | None
    stats: ModelStats
    packer: Packer
    admission: Admission
    # Of a request with no parameters.
    terms: Terms


class Core:
    def __init__(self, role: Role, options: GatewayOptions, grants: Mapping[str, Grant] | None = None) -> None:
        self.settings, self.producer, self.regions = (
            role.settings,
            Producer(role.bus),
            Regions(options.allow_client_shm),
        )
        self.options, self.keys = options, Keys(grants or {})
        self.quotas = Quotas(role.bus, self.keys)
        self.jobs = Jobs(role.bus, self._storage, from_fields(JobLimits, vars(options)))
        self.webhooks = WebhookRules(options)
        # Whether any model has priority levels. Until one has, a key's `max_priority` need not travel with requests.
        self.has_levels = False
        pattern = options.http_header_forward_pattern
        self.http_forwarding = Forwarding(pattern, "http", self.keys) if pattern else None
        self.bus, self.keepalives = role.bus, Keepalives()
        self.refusal: str | None = "the gateway is starting, and waits for JetStream"
        self.admissions, self.budget = Admissions(), Budget(role.settings.max_buffered_bytes)
        self.role, self._readiness = role, Readiness(options.strict_readiness)
        self._targets: dict[tuple[str, int | None], Target] = {}
        # By model, the versions that its targets are kept under.
        self._versions_asked: dict[str, list[int | None]] = {}
        self._packers: dict[tuple[str, int, str], Packer] = {}
        self.tracer = open_tracer(role.settings, "gateway")
        self._throttle = Throttle()
        role.catalog.on_change.append(self._follow_catalog)
        role.catalog.on_change.append(role.storage.check_what_others_found)
        self.producer.outbox.on_doubt = role.storage.doubt

    @property
    def view(self) -> FleetView:
        return self.role.catalog.view

    def _storage(self) -> Storage:
        self.view.require_specs()
        return self.role.catalog.storage

    def _follow_catalog(self) -> None:
        changed = self.role.catalog.changed
        self._readiness.follow(self.view, changed)
        for model in list(self._versions_asked) if changed is None else changed:
            for version in self._versions_asked.pop(model, ()):
                del self._targets[model, version]
        if changed is not None:
            return
        self.producer.outbox.known_models = set(self.view.specs or ())
        self.has_levels = any(priority_levels(spec.config) for spec in (self.view.specs or {}).values())
        served = {(spec.name, version) for spec in (self.view.specs or {}).values() for version in spec.versions}
        self._packers = {key: packer for key, packer in self._packers.items() if key[:2] in served}
        for key in self.admissions.keys() - served:
            del self.admissions[key]

    async def change_regions(self, verb: str, *arguments: Any) -> None:
        """Registers or unregisters shared memory, for all of the gateway's processes."""
        (self.regions.register if verb == "register" else self.regions.unregister)(*arguments)

    async def spread_changes(self) -> None:
        """Returns once the gateway's other processes, if it has any, know what this one knows of the fleet."""

    def require_broker(self) -> None:
        if not self.role.bus.is_connected or not self.role.catalog.is_heard:
            raise InferenceError(Code.UNAVAILABLE, "the gateway is not connected to NATS")
        if self.refusal:
            raise InferenceError(Code.UNAVAILABLE, self.refusal)

    def require_storage(self, model: str = "") -> None:
        """Raises unless NATS is there and stores requests; with a model, also that model's requests and sequences."""
        # First, since a broker that is stuck on a write also stops passing this gateway's heartbeats on.
        if self.bus.is_connected and (fault := self.role.storage.fault_for(model)):
            raise InferenceError(Code.UNAVAILABLE, str(fault))
        self.require_broker()

    def require_ready(self) -> None:
        self.require_storage()
        self.view.require_specs()
        if unready := self._readiness.objections(self.role.storage.faults):
            # This needs no key, and a reason can quote a model's files.
            why = "some models are not ready; the index says why" if self.keys.is_on else "; ".join(unready)
            raise InferenceError(Code.UNAVAILABLE, why)

    async def require_model_ready(self, model: str, version: int | None) -> None:
        self.require_storage(model)
        spec, resolved = self.view.resolve(model, Lane(version))
        state, reason = self.view.status(spec, resolved)
        probes = [report.probe for report in self.view.instances(model, resolved) if report.state == State.READY]
        if state is State.READY and probes and all(probes):
            reason = await self._why_not_ready(probes)
            state = State.LOADING if reason else state
        if state is not State.READY:
            raise InferenceError(Code.UNAVAILABLE, f"model '{model}' is not ready: {reason or 'it is loading'}")

    async def _why_not_ready(self, probes: list[str]) -> str:
        """Empty as soon as one instance's model says that it is."""

        async def ask(subject: str) -> str:
            try:
                return (await self.role.bus.request(subject, timeout=_IS_READY_SECONDS)).data.decode(errors="replace")
            except BROKER_ERRORS:
                return f"its is_ready did not return within {_IS_READY_SECONDS} s"

        reason = ""
        for answer in asyncio.as_completed([spawn(ask(subject), is_vital=False) for subject in probes]):
            if not (reason := await answer):
                break
        return reason

    def config(self, model: str, version: int | None) -> Config:
        spec, resolved = self.view.resolve(model, Lane(version))
        config = self.view.configs.get((spec.name, resolved))
        if config is None and spec.config["input"] and spec.config["output"]:
            # It may be waiting for its first request to be loaded.
            config = spec.config
        if config is None:
            raise InferenceError(Code.UNAVAILABLE, f"model '{model}' is not ready: no worker has loaded it yet")
        return as_written(config)

    def target(self, model: str, version: int | None) -> Target:
        if self.refusal:
            self.require_broker()
        target = self._targets.get((model, version))
        if target is None:
            lane = Lane(version)
            spec, resolved = self.view.resolve(model, lane)
            config = self.view.configs.get((model, resolved))
            subject, stats = self.role.bus.names.infer(model, lane), self.role.stats[model, resolved]
            admission, policy = self.admissions[model, resolved], spec.policy_of(lane)
            # A sequence's step is never refused for load: that would end the sequence.
            admission.supply = Supply() if has_sequences(spec.config) else Supply.of(self.view, model, resolved)
            limits = policy.limits(None, spec.default_timeout)
            terms = Terms(subject, spec.rank_of(lane).level, policy, limits, 0, None if spec.has_queue_policy else 0)
            packer = self._packers.setdefault((model, resolved, subject), Packer(self.producer))
            packer.is_for_ensemble = is_ensemble(spec.config)
            known = (config or spec.config, is_decoupled(config or spec.config), Signature(config) if config else None)
            target = Target(spec, lane, *known, stats, packer, admission, terms)
            self._targets[model, version] = target
            self._versions_asked.setdefault(model, []).append(version)
        return target

    def explain(self, target: Target, error: InferenceError) -> InferenceError:
        if error.code is Code.DEADLINE_EXCEEDED and error.message == expired().message:
            if fault := self.role.storage.fault_for(target.spec.name):
                return InferenceError(error.code, f"{error.message}: {fault}")
            return self.view.expiry(target.spec, target.lane, error)
        return error

    async def queues(self, grant: Grant) -> dict[str, Any]:
        """What autoscalers read."""
        # An empty list would read as no load.
        self.require_broker()
        self.view.require_specs()
        snapshot = await self.role.survey.take()
        if len(snapshot.signals) < sum(bool(spec.versions) for spec in (snapshot.view.specs or {}).values()):
            raise InferenceError(Code.UNAVAILABLE, "NATS does not answer")
        return {"queues": [dataclasses.asdict(signal) for signal in snapshot.signals if grant.allows(signal.model)]}

    def unexpected(self, error: BaseException, path: str) -> InferenceError:
        if self._throttle.allows(type(error)):
            log.error("cannot serve a request", path=path, exc_info=error)
        return InferenceError(Code.INTERNAL, "the gateway failed; its log has the cause")

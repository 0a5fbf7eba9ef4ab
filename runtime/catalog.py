"""Keeps a `FleetView` current, and writes to the catalog.

Models and completed configurations are stored in a stream, so they outlive the roles that wrote them. Members are
only announced (`members/`), so they do not. Every message is whole state: a repeated one does no harm.

Only a new desired state, or a change in who the members are, costs work for every model.
"""

import asyncio
import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from nats.aio.subscription import Subscription

from ..schemas.config.model_config import Config
from ..schemas.fleet.catalog import DesiredState, InstanceReport, Member, ModelSpec, StorageFault, from_fields
from ..schemas.fleet.view import FleetView
from ..schemas.wire.names import escape
from .alarm import Alarm
from .catalog_records import Records
from .members.membership import SMALL_FLEET, Membership
from .nats.bus import Bus
from .nats.stream_setup import Storage
from .process import spawn, wait_for_event

HEARTBEAT_SECONDS = 1.0
# A view costs more with each member, and more members have more news. So news waits this long for each.
_VIEW_GAP_SECONDS = 0.0005
_ECHO_SECONDS = 2.0
# A member's fields that change whenever it loads or evicts a model.
_INSTANCE_FIELDS = dict.fromkeys(("instances", "bounds", "memory"))


def new_member(role: str) -> Member:
    return Member(f"{escape(socket.gethostname())[:40]}-{secrets.token_hex(3)}", role, time.time())


def _differing_models(old: Member | None, new: Member | None) -> set[str] | None:
    """The models that two announcements of a member report differently. None if the difference may concern any."""
    if old is None or new is None or vars(old) | _INSTANCE_FIELDS != vars(new) | _INSTANCE_FIELDS:
        return None
    reports = defaultdict[str, tuple[list[InstanceReport], ...]](lambda: ([], []))
    for side, member in enumerate((old, new)):
        for report in member.instances:
            reports[report.model][side].append(report)
    return {model for model, (before, after) in reports.items() if before != after}


class Catalog:
    def __init__(self, bus: Bus, me: Member, *, only_watches: bool = False) -> None:
        """With `only_watches`, it follows the fleet without announcing itself."""
        self.view = FleetView()
        self.me = me
        self.membership = Membership(bus, me, self._rebuild_soon, only_watches=only_watches)
        self.announce = self.membership.announce
        self.records = Records(bus, self._note_record)
        self.on_change: list[Callable[[], None]] = []
        # For those callbacks: the models that may stand differently than in the view before. None if any may.
        self.changed: set[str] | None = None
        self.on_heartbeat: list[Callable[[], None]] = []
        self._bus = bus
        self._members = self.membership.members
        self._tasks: list[asyncio.Task[None]] = []
        self._subscription: Subscription | None = None
        self._rebuild_is_due, self._rebuilt_at, self._next_rebuild = False, 0.0, Alarm(self._rebuild_soon)
        self._rebuilt = asyncio.Event()
        self._new_records: set[str] = set()
        # Of what serves: each version by its digest, and the ensembles that call each model.
        self._versions: dict[str, tuple[ModelSpec, int]] = {}
        self._ensembles: dict[str, list[str]] = {}

    async def start(self) -> None:
        self._subscription = await self._bus.subscribe(self._bus.names.internal("catalog", ">"), self.records.hear)
        await self.membership.start()
        self._bus.on_reconnect.append(self._load_again)
        self._tasks.append(spawn(self._beat()))
        await self._load()

    def _load_again(self) -> None:
        spawn(self._load())

    async def stop_watching(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._bus.on_reconnect[:] = [callback for callback in self._bus.on_reconnect if callback != self._load_again]
        if self._subscription:
            await self._bus.unsubscribe(self._subscription)
        await self.membership.stop()

    @property
    def has_heard_everyone(self) -> bool:
        return self.membership.has_heard_everyone

    @property
    def is_heard(self) -> bool:
        return self.membership.is_heard

    @property
    def announced_faults(self) -> list[StorageFault]:
        return [fault for member in self._members.values() for fault in member.storage_faults]

    @property
    def storage(self) -> Storage:
        return from_fields(Storage, self.records.by_key["index"]["storage"])

    def leave(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.membership.leave()

    def has_config(self, spec: ModelSpec, version: int) -> bool:
        return f"config.{spec.digest_for(version)}" in self.records.by_key

    def footprint(self, digest: str) -> dict[str, Any] | None:
        """What a worker has measured of a version."""
        return self.records.by_key.get(f"footprint.{digest}")

    async def next_change(self, patience: float | None) -> bool:
        return await wait_for_event(self._rebuilt, patience)

    async def store_desired_state(
        self, storage: Storage, desired: DesiredState, stored: DesiredState | None = None
    ) -> None:
        """Writes `desired`, and returns once the view has it. Specs that `stored` has are not written again."""
        await self.records.store_desired_state(storage, desired, stored)
        while self.view.desired.revision != desired.revision:
            if not await self.next_change(_ECHO_SECONDS):
                raise TimeoutError("the catalog does not show what was written")

    async def store_config(self, spec: ModelSpec, version: int, config: Config, *, if_missing: bool = False) -> None:
        await self.records.store({"config": config}, "config", spec.digest_for(version), if_missing=if_missing)

    async def store_capacity(self, spec: ModelSpec, per_second: float, *, if_missing: bool = False) -> None:
        await self.records.store({"per_second": per_second}, "capacity", spec.digests[-1], if_missing=if_missing)

    async def store_footprint(self, digest: str, footprint: dict[str, Any]) -> None:
        await self.records.store(footprint, "footprint", digest)

    async def _load(self) -> None:
        self.membership.greet()
        await self.records.load()

    def _note_record(self, key: str) -> None:
        if key.startswith(("config.", "capacity.")):
            self._new_records.add(key)
            self._rebuild_soon(is_urgent=key.startswith("config."))
        elif (desired := self.records.desired) and desired is not self.view.desired:
            self._rebuild_soon()

    async def _beat(self) -> None:
        while True:
            self.membership.beat()
            for callback in self.on_heartbeat:
                callback()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _rebuild_soon(self, is_urgent: bool = True) -> None:
        if not is_urgent and len(self.view.members) > SMALL_FLEET:
            self._next_rebuild.set(self._rebuilt_at + _VIEW_GAP_SECONDS * len(self.view.members))
        elif not self._rebuild_is_due:
            self._rebuild_is_due = True
            asyncio.get_running_loop().call_soon(self._rebuild)

    def _rebuild(self) -> None:
        self._rebuild_is_due, self._rebuilt_at = False, time.monotonic()
        self._next_rebuild.clear()
        old, desired = self.view, self.records.desired
        if desired and desired is not old.desired:
            view, changed = self._first_view_of(desired), None
            self._new_records.update(self.records.by_key)
        else:
            view = FleetView(old.specs, old.configs, dict(self._members), old.capacities, old.desired, old.completed)
            changed = self._models_reported_anew()
        recorded = {self._add_record(view, key) for key in self._new_records} - {""}
        self._new_records, view.footprint = set(), self.footprint
        self.view, self.changed = view, None if changed is None else self._with_ensembles(changed | recorded)
        self._rebuilt.set()
        self._rebuilt = asyncio.Event()
        for callback in self.on_change:
            callback()

    def _first_view_of(self, desired: DesiredState) -> FleetView:
        self._versions, self._ensembles = {}, {}
        for spec in desired.serving.values():
            self._versions |= {d: (spec, version) for version, d in zip(spec.versions, spec.digests, strict=True)}
            for step, _ in spec.steps:
                self._ensembles.setdefault(step, []).append(spec.name)
        for model in desired.serving.keys() ^ self.view.desired.serving.keys():
            # Its queue may be removed and made again.
            self._bus.used_streams.pop(self._bus.names.stream(model), None)
        return FleetView(desired.serving, members=dict(self._members), desired=desired)

    def _add_record(self, view: FleetView, key: str) -> str:
        """Puts a configuration or a capacity into a view. Returns the model that serves with it, if one does."""
        (kind, _, digest), record = key.partition("."), self.records.by_key.get(key)
        if kind == "config" and record:
            view.completed[digest] = record["config"]
        if record is None or digest not in self._versions:
            return ""
        spec, version = self._versions[digest]
        if kind == "config":
            view.configs[spec.name, version] = spec.up_to_date(record["config"])
        elif kind == "capacity" and version == spec.versions[-1]:
            view.capacities[spec.name] = record["per_second"]
        return spec.name

    def _models_reported_anew(self) -> set[str] | None:
        changed, before = set[str](), self.view.members
        for member in before.keys() | self._members.keys():
            if (old := before.get(member)) is not (new := self._members.get(member)):
                if (models := _differing_models(old, new)) is None:
                    return None
                changed |= models
        return changed

    def _with_ensembles(self, models: set[str]) -> set[str]:
        pending = list(models)
        while pending:
            callers = set(self._ensembles.get(pending.pop(), ())) - models
            models |= callers
            pending += callers
        return models

"""Keeps a `FleetView` current, and writes to the catalog.

Models and completed configurations are stored in a stream, so they outlive the roles that wrote them. Members are
only announced, once a second, so they do not. Every message is whole state: a repeated one does no harm.

Specs are stored under their digests, and the index names them. So one write changes the whole desired state.
"""

import asyncio
import dataclasses
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

import msgpack
import msgspec
from nats.aio.subscription import Subscription

from ..schemas.config.model_config import Config
from ..schemas.fleet.catalog import DesiredState, Member, ModelSpec, Rejection, StorageFault, from_fields
from ..schemas.fleet.view import FleetView
from ..schemas.wire.messages import pack
from ..schemas.wire.names import escape
from .logs import log
from .nats import jetstream
from .nats.bus import Bus, retry
from .nats.stream_setup import Storage, ensure_stream
from .nats.wire import Message
from .process import spawn, wait_for_event

FORMAT = 1
HEARTBEAT_SECONDS = 1.0
# Those that are kept only while a desired state has a use for them.
RECORD_KINDS = ("model", "config", "capacity")
_MISSED_HEARTBEATS = 3
_ECHO_SECONDS = 2.0
_FEWEST_BYTES, _BYTES_EACH = 4 << 20, 16 << 10
_TABLES = ("wanted", "serving", "candidates")


def new_member(role: str) -> Member:
    return Member(f"{escape(socket.gethostname())[:40]}-{secrets.token_hex(3)}", role, time.time())


async def read_spec(bus: Bus, model: str) -> ModelSpec | None:
    """Reads one model's spec, for a command that looks at the fleet without joining it."""

    async def read(*key: str) -> Any:
        stored = await jetstream.read(bus, bus.names.catalog_stream, last_by_subj=bus.names.internal("catalog", *key))
        return stored and msgpack.unpackb(stored.data)

    index = await read("index")
    record = index and model in index["serving"] and await read("model", index["serving"][model])
    return from_fields(ModelSpec, record["spec"]) if record else None


def keys_of(desired: DesiredState) -> set[str]:
    """The keys of the catalog's records that this desired state uses."""
    running = [
        digest for table in (desired.serving, desired.candidates) for s in table.values() for digest in s.digests
    ]
    keys = {f"{kind}.{digest}" for digest in running for kind in ("config", "capacity")}
    return {*keys, *(f"model.{spec.digest}" for spec in desired.specs())}


def _bytes_for(desired: DesiredState) -> int:
    """The size of the catalog's stream, with room for completed configurations and the previous desired state."""
    specs = {spec.digest: spec for spec in desired.specs()}.values()
    needed = sum(len(pack([spec.config, spec.labels, spec.override])) * (4 + len(spec.versions)) for spec in specs)
    return _FEWEST_BYTES * (1 + (needed + _BYTES_EACH * len(specs)) // (_FEWEST_BYTES // 2))


class Catalog:
    def __init__(self, bus: Bus, me: Member, *, only_watches: bool = False) -> None:
        """With `only_watches`, it follows the fleet without announcing itself."""
        self._only_watches = only_watches
        self.view = FleetView()
        self.me = me
        self.on_change: list[Callable[[], None]] = []
        self.on_heartbeat: list[Callable[[], None]] = []
        self.heard_at: dict[str, float] = {}
        self._bus = bus
        self._beats = self._unheard_beats = 0
        self._records: dict[str, dict[str, Any]] = {}
        self._heard_while_loading: set[str] = set()
        self._announcements: dict[str, bytes] = {}
        self._members: dict[str, Member] = {}
        self._silent_beats: dict[str, int] = {}
        self._specs: dict[str, ModelSpec] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._subscriptions: list[Subscription] = []
        self._rebuild_is_due = False
        self._rebuilt = asyncio.Event()
        self._parsed_index: dict[str, Any] | None = None
        self._desired = DesiredState()
        self._reloaded_for = 0

    async def start(self) -> None:
        names = self._bus.names
        self._subscriptions = [
            await self._bus.subscribe(names.internal("catalog", ">"), self._hear_record),
            await self._bus.subscribe(names.internal("member", "*"), self._hear_member),
            await self._bus.subscribe(names.internal("hello"), lambda _: self.announce()),
        ]
        self._bus.on_reconnect.append(self._load_again)
        self._tasks.append(spawn(self._beat()))
        await self._load()

    def _load_again(self) -> None:
        spawn(self._load())

    async def stop_watching(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._bus.on_reconnect[:] = [callback for callback in self._bus.on_reconnect if callback != self._load_again]
        for subscription in self._subscriptions:
            await self._bus.unsubscribe(subscription)

    @property
    def has_heard_everyone(self) -> bool:
        """Whether every member has had time to announce itself. Until then, a missing one may only be slow."""
        return self._beats > 2

    @property
    def is_heard(self) -> bool:
        """Whether the broker delivers this member's announcements. A connection can look up and pass nothing on."""
        return self._unheard_beats <= _MISSED_HEARTBEATS

    @property
    def announced_faults(self) -> list[StorageFault]:
        return [fault for member in self._members.values() for fault in member.storage_faults]

    @property
    def storage(self) -> Storage:
        return from_fields(Storage, self._records["index"]["storage"])

    def leave(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._bus.send(self._bus.names.internal("member", self.me.id))

    def announce(self) -> None:
        if not self._only_watches:
            self._bus.send(self._bus.names.internal("member", self.me.id), pack(dataclasses.asdict(self.me)))

    def has_config(self, spec: ModelSpec, version: int) -> bool:
        return f"config.{spec.digest_for(version)}" in self._records

    async def next_change(self, patience: float | None) -> bool:
        return await wait_for_event(self._rebuilt, patience)

    async def make_room_for(self, storage: Storage, desired: DesiredState) -> None:
        """Makes the catalog's stream, or gives it the size that these models need."""
        names = self._bus.names
        subjects = [names.internal("catalog", ">"), names.internal("clock"), names.internal("witness", ">")]
        config = {"name": names.catalog_stream, "subjects": subjects, "max_msgs_per_subject": 1, "discard": "new"}
        await ensure_stream(self._bus, storage, config, _bytes_for(desired))

    async def store_desired_state(
        self, storage: Storage, desired: DesiredState, stored: DesiredState | None = None
    ) -> None:
        """Writes `desired`, and returns once the view has it. Specs that `stored` has are not written again."""
        known = {spec.digest for spec in stored.specs()} if stored else set()
        for digest, spec in {spec.digest: spec for spec in desired.specs() if spec.digest not in known}.items():
            await self._store({"spec": dataclasses.asdict(spec), "digests": spec.digests}, "model", digest)
        tables = {t: {name: spec.digest for name, spec in getattr(desired, t).items()} for t in _TABLES}
        await self._store({**vars(desired), **tables, "storage": dataclasses.asdict(storage)}, "index")
        while self.view.desired.revision != desired.revision:
            if not await self.next_change(_ECHO_SECONDS):
                raise TimeoutError("the catalog does not show what was written")

    async def store_config(self, spec: ModelSpec, version: int, config: Config) -> None:
        await self._store({"config": config}, "config", spec.digest_for(version))

    async def store_capacity(self, spec: ModelSpec, per_second: float) -> None:
        await self._store({"per_second": per_second}, "capacity", spec.digests[-1])

    async def _store(self, record: dict[str, Any], *key: str) -> None:
        await jetstream.store(self._bus, self._bus.names.internal("catalog", *key), pack({"format": FORMAT, **record}))

    async def _load(self) -> None:
        self.heard_at = dict.fromkeys(self.heard_at, time.monotonic())
        self._bus.send(self._bus.names.internal("hello"))
        await retry(self._read_stream, "read the catalog")

    async def _read_stream(self) -> None:
        stream, prefix = self._bus.names.catalog_stream, self._bus.names.internal("catalog", "")
        self._heard_while_loading.clear()
        sequence = 1
        while stored := await jetstream.read_from(self._bus, stream, sequence):
            sequence = stored.sequence + 1
            if stored.subject.startswith(prefix) and stored.subject not in self._heard_while_loading:
                self._keep(stored.subject, stored.data)

    def _hear_record(self, message: Message) -> None:
        self._heard_while_loading.add(message.subject)
        self._keep(message.subject, message.data)
        if message.subject.endswith(".catalog.index"):
            self._forget_unused()

    def _forget_unused(self) -> None:
        if desired := self._read_desired_state():
            for key in {key for key in self._records if key.partition(".")[0] in RECORD_KINDS} - keys_of(desired):
                del self._records[key]
                self._specs.pop(key, None)
                self._heard_while_loading.discard(self._bus.names.internal("catalog", key))
        elif (index := self._records.get("index")) and self._reloaded_for != index["revision"]:
            # One of its specs was missed, or was dropped for another scheduler's index.
            self._reloaded_for = index["revision"]
            spawn(retry(self._read_stream, "read the catalog"))

    def _keep(self, subject: str, data: bytes) -> None:
        record = msgpack.unpackb(data)
        if record["format"] > FORMAT:
            log.error("a later release wrote this catalog record; upgrade this role", subject=subject)
            return
        key = subject.split(".", 3)[3]
        self._records[key] = record
        if "spec" in record:
            spec = self._specs[key] = from_fields(ModelSpec, record["spec"])
            # A later release may compute it differently, and the writer's is the one that counts.
            spec.digest, spec.digests = key.partition(".")[2], record["digests"]
        self._rebuild_soon()

    def _hear_member(self, message: Message) -> None:
        member_id = message.subject.rpartition(".")[2]
        if not message.data:
            self._forget(member_id)
            return
        if self._announcements.get(member_id) != message.data:
            self._members[member_id] = msgspec.msgpack.decode(message.data, type=Member)
            self._announcements[member_id] = message.data
            self._rebuild_soon()
        if member_id == self.me.id or self._only_watches:
            self._unheard_beats = 0
        self._silent_beats[member_id], self.heard_at[member_id] = 0, time.monotonic()

    def _forget(self, member_id: str) -> None:
        for table in (self._members, self._announcements, self._silent_beats, self.heard_at):
            table.pop(member_id, None)
        self._rebuild_soon()

    async def _beat(self) -> None:
        while True:
            # Beats count only while this member hears its own, and seconds not at all, so that neither a paused
            # broker nor a pause of this process makes its peers look dead.
            hears_itself = not self._unheard_beats
            self._beats += hears_itself
            self._unheard_beats += 1
            self.announce()
            for callback in self.on_heartbeat:
                callback()
            for member_id in list(self._silent_beats) if hears_itself else ():
                self._silent_beats[member_id] += 1
                if self._silent_beats[member_id] > _MISSED_HEARTBEATS:
                    self._forget(member_id)
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _rebuild_soon(self) -> None:
        if not self._rebuild_is_due:
            self._rebuild_is_due = True
            asyncio.get_running_loop().call_soon(self._rebuild)

    def _rebuild(self) -> None:
        self._rebuild_is_due = False
        desired = self._read_desired_state()
        specs, desired = (desired.serving, desired) if desired else (self.view.specs, self.view.desired)
        configs: dict[tuple[str, int], Config] = {}
        capacities: dict[str, float] = {}
        for spec in desired.serving.values():
            for version, digest in zip(spec.versions, spec.digests, strict=True):
                if record := self._records.get(f"config.{digest}"):
                    configs[spec.name, version] = spec.up_to_date(record["config"])
                if version == spec.versions[-1] and (record := self._records.get(f"capacity.{digest}")):
                    capacities[spec.name] = record["per_second"]
        for model in desired.serving.keys() ^ self.view.desired.serving.keys():
            # Its queue may be removed and made again.
            self._bus.used_streams.pop(self._bus.names.stream(model), None)
        records = {digest: self._records.get(f"config.{digest}") for spec in desired.specs() for digest in spec.digests}
        completed = {digest: record["config"] for digest, record in records.items() if record}
        self.view = FleetView(specs, configs, dict(self._members), capacities, desired, completed)
        self._rebuilt.set()
        self._rebuilt = asyncio.Event()
        for callback in self.on_change:
            callback()

    def _read_desired_state(self) -> DesiredState | None:
        """Builds the desired state from the records. None until the index and all its specs have arrived."""
        if (index := self._records.get("index")) is None:
            return None
        if index is not self._parsed_index:
            try:
                tables = {
                    t: {name: self._specs[f"model.{digest}"] for name, digest in index[t].items()} for t in _TABLES
                }
            except KeyError:
                return None
            rejections = {name: Rejection(*fields) for name, fields in index["rejections"].items()}
            self._desired = from_fields(DesiredState, {**index, **tables, "rejections": rejections})
            self._parsed_index = index
        return self._desired

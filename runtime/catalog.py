"""Keeps a `FleetView` current, and writes to the catalog.

Models and completed configurations are stored in a stream, so they outlive the roles that wrote them. Members are
only announced, once a second, so they do not. Every message is whole state: a repeated one does no harm.
"""

import asyncio
import dataclasses
import secrets
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any

import msgpack
from nats.aio.msg import Msg

from ..schemas.catalog import FleetView, Member, ModelSpec, from_fields
from ..schemas.config import Config
from ..schemas.messages import pack
from ..schemas.names import escape
from . import jetstream
from .bus import Bus, retry
from .logs import log
from .process import spawn
from .queues import Storage, ensure_stream

FORMAT = 1
HEARTBEAT_SECONDS = 1.0
_MISSED_HEARTBEATS = 3


def new_member(role: str) -> Member:
    return Member(f"{escape(socket.gethostname())[:40]}-{secrets.token_hex(3)}", role, time.time())


async def read_spec(bus: Bus, model: str) -> ModelSpec | None:
    """For a command that looks at the fleet without joining it."""
    records = []
    for key in (("index",), ("model", escape(model) or "~")):
        stored = await jetstream.read(bus, bus.names.catalog_stream, last_by_subj=bus.names.internal("catalog", *key))
        records.append(stored and msgpack.unpackb(stored.data))
    index, record = records
    return from_fields(ModelSpec, record["spec"]) if index and record and model in index["models"] else None


class Catalog:
    def __init__(self, bus: Bus, me: Member, *, only_watches: bool = False) -> None:
        """One that `only_watches` follows the fleet, which does not know of it."""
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
        self._rebuild_is_due = False

    async def start(self) -> None:
        names = self._bus.names
        await self._bus.subscribe(names.internal("catalog", ">"), self._hear_record)
        await self._bus.subscribe(names.internal("member", "*"), self._hear_member)
        await self._bus.subscribe(names.internal("hello"), lambda _: self.announce())
        self._bus.on_reconnect.append(lambda: spawn(self._load()))
        self._tasks.append(spawn(self._beat()))
        await self._load()

    @property
    def has_heard_everyone(self) -> bool:
        """Until then, a member that is not in the view may only be slow to answer."""
        return self._beats > 2

    @property
    def is_heard(self) -> bool:
        """False where the connection looks up, and the broker passes nothing on."""
        return self._unheard_beats <= _MISSED_HEARTBEATS

    @property
    def storage(self) -> Storage:
        return from_fields(Storage, self._records["index"]["storage"])

    def leave(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._bus.send(self._bus.names.internal("member", self.me.id))

    def announce(self) -> None:
        if not self._only_watches:
            self._bus.send(self._bus.names.internal("member", self.me.id), pack(self.me.as_fields()))

    async def store_models(self, storage: Storage, specs: Iterable[ModelSpec]) -> None:
        names = self._bus.names
        subjects = [names.internal("catalog", ">"), names.internal("clock"), names.internal("witness", ">")]
        await ensure_stream(
            self._bus, storage, {"name": names.catalog_stream, "subjects": subjects, "max_msgs_per_subject": 1}
        )
        digests = {}
        for spec in specs:
            digests[spec.name] = spec.digest
            await self._store({"spec": dataclasses.asdict(spec), "digest": spec.digest}, "model", escape(spec.name))
        # Written last, so that readers see a whole repository or none.
        await self._store({"models": digests, "storage": dataclasses.asdict(storage)}, "index")

    async def store_config(self, spec: ModelSpec, version: int, config: Config) -> None:
        await self._store({"digest": spec.digest, "config": config}, "config", escape(spec.name), str(version))

    async def store_capacity(self, spec: ModelSpec, per_second: float) -> None:
        await self._store({"digest": spec.digest, "per_second": per_second}, "capacity", escape(spec.name))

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

    def _hear_record(self, message: Msg) -> None:
        self._heard_while_loading.add(message.subject)
        self._keep(message.subject, message.data)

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
            spec.digest = record["digest"]
        self._rebuild_soon()

    def _hear_member(self, message: Msg) -> None:
        member_id = message.subject.rpartition(".")[2]
        if not message.data:
            self._forget(member_id)
            return
        if self._announcements.get(member_id) != message.data:
            self._members[member_id] = Member.parse(msgpack.unpackb(message.data))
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
        specs = self._indexed_specs()
        configs: dict[tuple[str, int], Config] = {}
        capacities: dict[str, float] = {}
        for spec in (specs or {}).values():
            record = self._records.get(f"capacity.{escape(spec.name)}")
            if record and record["digest"] == spec.digest:
                capacities[spec.name] = record["per_second"]
            for version in spec.versions:
                record = self._records.get(f"config.{escape(spec.name)}.{version}")
                if record and record["digest"] == spec.digest:
                    configs[spec.name, version] = record["config"]
        self.view = FleetView(specs, configs, dict(self._members), capacities)
        for callback in self.on_change:
            callback()

    def _indexed_specs(self) -> dict[str, ModelSpec] | None:
        index = self._records.get("index")
        keys = {name: f"model.{escape(name)}" for name in index["models"]} if index else None
        if keys is None or not all(key in self._specs for key in keys.values()):
            return self.view.specs
        return {name: self._specs[key] for name, key in keys.items()}

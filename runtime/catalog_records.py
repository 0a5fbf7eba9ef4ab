"""The catalog's stream: the records that outlive the roles which wrote them, and a copy of them in memory.

Specs are stored under their digests, and the index names them. So one write changes the whole desired state. An index
that is too large for a message is stored in parts in the same way, and then names those.
"""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any

import msgpack

from ..schemas.fleet.catalog import DesiredState, ModelSpec, Rejection, digest_of, fields_of, from_fields
from ..schemas.wire.messages import pack
from .logs import log
from .nats import jetstream
from .nats.bus import Bus, retry
from .nats.stream_setup import Storage, ensure_stream
from .nats.wire import Message
from .process import in_batches, spawn

FORMAT, _FORMAT_IN_PARTS = 1, 2
# What is known of a model version, under its digest.
_FINDINGS = ("config", "capacity", "footprint")
# Those that are kept only while a desired state has a use for them.
RECORD_KINDS = ("model", "part", *_FINDINGS)
_TABLES = ("wanted", "serving", "candidates")
# A few models may complete their configurations to a large size, but not each of thousands.
_FEWEST_BYTES, _BYTES_EACH, _SPARE_BYTES_EACH, _MOST_SPARE_BYTES = 4 << 20, 1 << 10, 15 << 10, 4 << 20
# For one round trip. The broker cuts off a connection for which it has 64 MB waiting.
_READS_AT_ONCE = 32

Fields = dict[str, Any]


async def read_spec(bus: Bus, model: str) -> ModelSpec | None:
    """Reads one model's spec, for a command that looks at the fleet without joining it."""

    async def read(*key: str) -> Any:
        stored = await jetstream.read(bus, bus.names.catalog_stream, last_by_subj=bus.names.internal("catalog", *key))
        return stored and msgpack.unpackb(stored.data)

    if (index := await read("index")) and "parts" in index:
        index = _joined([await read("part", digest) for digest in index["parts"]])
    record = index and model in index["serving"] and await read("model", index["serving"][model])
    return from_fields(ModelSpec, record["spec"]) if record else None


def _joined(parts: list[Fields]) -> Fields:
    return msgpack.unpackb(zlib.decompress(b"".join(part["data"] for part in parts)))


def _bytes_for(desired: DesiredState) -> int:
    """The size of the catalog's stream, with room for completed configurations and the previous desired state."""
    specs = {spec.digest: spec for spec in desired.specs()}.values()
    needed = sum(len(pack([spec.config, spec.labels, spec.override])) * (4 + len(spec.versions)) for spec in specs)
    needed += _BYTES_EACH * len(specs) + min(_SPARE_BYTES_EACH * len(specs), _MOST_SPARE_BYTES)
    return _FEWEST_BYTES * (1 + needed // (_FEWEST_BYTES // 2))


class Records:
    def __init__(self, bus: Bus, on_record: Callable[[str], None]) -> None:
        """`on_record` is told the key of each record that arrives."""
        self.by_key: dict[str, Fields] = {}
        self._bus, self._on_record = bus, on_record
        self._heard_while_loading: set[str] = set()
        self._specs: dict[str, ModelSpec] = {}
        self._parsed_index: Fields | None = None
        self._desired = DesiredState()
        self._reloaded_for = 0

    @property
    def desired(self) -> DesiredState | None:
        """None until the index and all that it names have arrived."""
        if (stored := self.by_key.get("index")) is None:
            return None
        if stored is not self._parsed_index:
            try:
                index = _joined([self.by_key[f"part.{d}"] for d in stored["parts"]]) if "parts" in stored else stored
                tables = {t: {name: self._specs[f"model.{d}"] for name, d in index[t].items()} for t in _TABLES}
            except KeyError:
                return None
            rejections = {name: Rejection(*fields) for name, fields in index["rejections"].items()}
            self._desired = from_fields(DesiredState, {**index, **tables, "rejections": rejections})
            self._parsed_index = stored
        return self._desired

    def used_keys(self) -> set[str]:
        """The keys of the records that the last whole desired state uses, and of the latest index's parts."""
        desired = self._desired
        running = [d for table in (desired.serving, desired.candidates) for s in table.values() for d in s.digests]
        return {
            *(f"{kind}.{digest}" for digest in running for kind in _FINDINGS),
            *(f"model.{spec.digest}" for spec in desired.specs()),
            *(f"part.{digest}" for digest in self.by_key.get("index", {}).get("parts", ())),
        }

    async def make_room_for(self, storage: Storage, desired: DesiredState) -> None:
        """Makes the stream, or gives it the size that these models need."""
        names = self._bus.names
        subjects = [names.internal("catalog", ">"), names.internal("clock"), names.internal("witness", ">")]
        config = {"name": names.catalog_stream, "subjects": subjects, "max_msgs_per_subject": 1, "discard": "new"}
        await ensure_stream(self._bus, storage, config, _bytes_for(desired))

    async def remove_hidden(self) -> None:
        """Removes the records that no read by subject finds, each of which would cost every later one on its subject.

        nats-server 2.9 can come back from a kill with a record and the one that it replaced. It then removes the later
        one, hides the earlier, and takes each new one for the one too many.
        """
        bus, stream = self._bus, self._bus.names.catalog_stream
        if not (info := await jetstream.look_into(bus, stream, "STREAM.INFO", {"subjects_filter": ">"})):
            return
        subjects, before = list[str](info["state"].get("subjects") or ()), info["state"]["last_seq"] + 1
        found = {stored.subject async for stored in jetstream.read_last_of_each(bus, stream, subjects, _READS_AT_ONCE)}
        for subject in set(subjects) - found:
            await jetstream.call(bus, f"STREAM.PURGE.{stream}", {"filter": subject, "seq": before})

    async def store_desired_state(self, storage: Storage, desired: DesiredState, stored: DesiredState | None) -> None:
        """Specs that `stored` has are not written again."""

        async def store_spec(spec: ModelSpec) -> None:
            await self.store({"spec": fields_of(spec), "digests": spec.digests}, "model", spec.digest)

        known = {spec.digest for spec in stored.specs()} if stored else set()
        await in_batches(store_spec, {s.digest: s for s in desired.specs() if s.digest not in known}.values())
        tables = {t: {name: spec.digest for name, spec in getattr(desired, t).items()} for t in _TABLES}
        head = {"revision": desired.revision, "storage": dataclasses.asdict(storage)}
        index = {**fields_of(desired), **tables, **head}
        if len(data := pack(index)) > (size := self._bus.max_payload * 7 // 8):
            data = zlib.compress(data, 1)
            parts = [data[start : start + size] for start in range(0, len(data), size)]
            for part in parts:
                await self.store({"data": part}, "part", digest_of(part))
            index = {"format": _FORMAT_IN_PARTS, "parts": list(map(digest_of, parts)), **head}
        await self.store(index, "index")

    async def store(self, record: Fields, *key: str, if_missing: bool = False) -> None:
        """Every member hears each attempt, even one that fails. So what many would repeat is stored `if_missing`."""
        bus, subject = self._bus, self._bus.names.internal("catalog", *key)
        if if_missing:
            if await jetstream.read(bus, stream := bus.names.catalog_stream, last_by_subj=subject):
                return
            # It may be hidden, and the scheduler may not have come to `remove_hidden` yet.
            await jetstream.look_into(bus, stream, "STREAM.PURGE", {"filter": subject})
        await jetstream.store(bus, subject, pack({"format": FORMAT, **record}))

    async def load(self) -> None:
        await retry(self._read_stream, "read the catalog")

    async def _read_stream(self) -> None:
        stream, pattern = self._bus.names.catalog_stream, self._bus.names.internal("catalog", ">")
        self._heard_while_loading.clear()
        # The index comes last, so that what it names is at hand.
        subjects = sorted(await jetstream.subjects_in(self._bus, stream, pattern), key=lambda s: s.endswith(".index"))
        async for stored in jetstream.read_last_of_each(self._bus, stream, subjects, _READS_AT_ONCE):
            if stored.subject not in self._heard_while_loading:
                self._keep(stored.subject, stored.data)

    def hear(self, message: Message) -> None:
        self._heard_while_loading.add(message.subject)
        self._keep(message.subject, message.data)
        if message.subject.endswith(".catalog.index"):
            self._forget_unused()

    def _forget_unused(self) -> None:
        if self.desired:
            for key in {key for key in self.by_key if key.partition(".")[0] in RECORD_KINDS} - self.used_keys():
                del self.by_key[key]
                self._specs.pop(key, None)
                self._heard_while_loading.discard(self._bus.names.internal("catalog", key))
        elif (index := self.by_key.get("index")) and self._reloaded_for != index["revision"]:
            # One of its specs was missed, or was dropped for another scheduler's index.
            self._reloaded_for = index["revision"]
            spawn(self.load())

    def _keep(self, subject: str, data: bytes) -> None:
        record = msgpack.unpackb(data)
        if record["format"] > _FORMAT_IN_PARTS:
            log.error("a later release wrote this catalog record; upgrade this role", subject=subject)
            return
        key = subject.split(".", 3)[3]
        if key.partition(".")[0] in _FINDINGS and self.by_key.get(key) == record:
            return
        self.by_key[key] = record
        if "spec" in record:
            spec = self._specs[key] = from_fields(ModelSpec, record.pop("spec"))
            # A later release may compute it differently, and the writer's is the one that counts.
            spec.digest, spec.digests = key.partition(".")[2], record["digests"]
        self._on_record(key)

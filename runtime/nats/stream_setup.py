"""Makes and resizes JetStream streams. Each has a size, since an account may require one."""

import secrets
from dataclasses import dataclass
from typing import Any

from ...schemas.fleet.catalog import DesiredState
from ..logs import log
from . import jetstream
from .bus import Bus

_OUT_OF_ROOM = (10023, 10028, 10047)
NO_PLACE, _OVER_STREAM_LIMIT = 10005, 10122
_FEWEST_BYTES, _FIRST_BYTES, _FEWEST_QUEUE_BYTES = 64 << 10, 2 << 20, 2 << 20
# More than a stream can gain between a look at it and its update.
_MOST_SPARE_BYTES = 64 << 20


@dataclass(frozen=True)
class Storage:
    kind: str = "file"
    replicas: int = 1
    queue_bytes: int = 256 << 20
    # The most queues that are kept for models with no instance and no request.
    idle_queues: int = 64

    def is_on_demand(self, desired: DesiredState) -> bool:
        """Whether the leader makes stateless models' queues as they are needed, and the scheduler none at the start."""
        return len(desired.serving) > self.idle_queues

    def share_of_queue(self, share: float) -> int:
        return max(int(self.queue_bytes * share), min(self.queue_bytes, _FEWEST_QUEUE_BYTES))


def is_out_of_room(error: jetstream.JetStreamError) -> bool:
    # A cluster has one code for every reason not to place a stream, a missing node included.
    return error.code in _OUT_OF_ROOM or (error.code == NO_PLACE and "insufficient" in str(error))


async def ensure_stream(bus: Bus, storage: Storage, config: dict[str, Any], max_bytes: int) -> None:
    """Makes the stream, or brings it up to date. It gets less than `max_bytes` where its account allows less."""
    name, size = config["name"], max_bytes
    wanted = {**config, "storage": storage.kind, "num_replicas": storage.replicas}
    found = await jetstream.find(bus, f"STREAM.INFO.{name}")
    if not found and storage.replicas > 1:
        # A cluster places new streams by figures that lag, so it can reserve more than it has, and 2.15 then lets no
        # stream shrink. Growth is checked against the true figure.
        found = await _create(bus, wanted, min(size, _FIRST_BYTES))
    if found and found["config"]["storage"] != storage.kind:
        # NATS cannot change this in place, and making the stream again would lose what it holds.
        wanted["storage"] = found["config"]["storage"]
        log.warning("a stream keeps the storage it was made with", stream=name, storage=wanted["storage"])
    while True:
        try:
            await (_update(bus, found, wanted, size) if found else _create(bus, wanted, size))
            break
        except jetstream.JetStreamError as error:
            if error.code != _OVER_STREAM_LIMIT or size <= _FEWEST_BYTES:
                raise
            size //= 2
    if size < max_bytes and not (found and found["config"]["max_bytes"] == size):
        setting = "memory_max_stream_bytes" if wanted["storage"] == "memory" else "disk_max_stream_bytes"
        log.warning(f"the NATS account's {setting} makes a stream smaller", stream=name, bytes=size)


async def resize_stream(bus: Bus, name: str, max_bytes: int) -> None:
    if found := await jetstream.find(bus, f"STREAM.INFO.{name}"):
        await _update(bus, found, {"name": name}, max_bytes)


async def _create(bus: Bus, wanted: dict[str, Any], size: int) -> dict[str, Any]:
    # The description tells it from an earlier stream of the same name.
    config = {**wanted, "max_bytes": size, "description": secrets.token_hex(8)}
    return await jetstream.call(bus, f"STREAM.CREATE.{wanted['name']}", config)


async def _update(bus: Bus, found: dict[str, Any], wanted: dict[str, Any], size: int) -> None:
    async def change_to(config: dict[str, Any]) -> None:
        if config != found["config"]:
            await jetstream.call(bus, f"STREAM.UPDATE.{wanted['name']}", config)

    old_size, held = found["config"]["max_bytes"], found["state"]["bytes"]
    if size != old_size:
        # A limit below what it holds would delete the difference.
        size = max(size, held + min(held, _MOST_SPARE_BYTES))
    try:
        await change_to({**found["config"], **wanted, "max_bytes": size})
    except jetstream.JetStreamError as error:
        # A broker that restarts with less free disk than it has reserved refuses any new size, even a smaller one.
        if not is_out_of_room(error) or 0 < old_size <= size:
            raise
        await change_to({**found["config"], **wanted})

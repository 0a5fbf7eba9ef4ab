"""Makes the streams that a set of models needs, and announces the models."""

import asyncio
import contextlib

from ...runtime.logs import log
from ...runtime.nats import jetstream
from ...runtime.nats.stream_setup import NO_PLACE, Storage, is_out_of_room
from ...runtime.queue import dead_letters, queues, stream_marks
from ...runtime.role import Role
from ...runtime.storage import uploads
from ...runtime.telemetry import usage_store
from ...schemas.config.model_config import is_decoupled
from ...schemas.fleet.catalog import DesiredState

_FEWEST_BYTES, _LEAST_SHARE = 2 << 20, 1e-6
# A cluster places a stream by what its nodes last said of their room, which they do at most once a second.
_CLUSTER_NEWS_SECONDS = 1.1


async def declare(role: Role, storage: Storage, desired: DesiredState, stored: DesiredState | None = None) -> None:
    """Creates the streams for `desired` and stores it, leaving out what `stored` already has.

    The broker reserves each stream's bytes. Where it has too few for all, each gets the same smaller share.
    """

    async def ensure_fixed_sizes() -> None:
        await role.catalog.records.make_room_for(storage, desired)
        if any(is_decoupled(spec.config) for spec in desired.serving.values()):
            await stream_marks.ensure_in(role.bus, storage)

    # Before the queues, which could take all the room, and again after them, in case they have had to give some back.
    with contextlib.suppress(jetstream.JetStreamError):
        await ensure_fixed_sizes()
    share = 1.0
    while True:
        max_bytes = max(int(storage.queue_bytes * share), min(storage.queue_bytes, _FEWEST_BYTES))
        try:
            if stored is None:
                await dead_letters.ensure(role.bus, storage, share)
                await usage_store.ensure(role.bus, storage, share)
                if desired.mode == "explicit":
                    await uploads.ensure(role.bus, storage, max_bytes)
            done = {spec.digest for spec in stored.serving.values()} if stored else ()
            for spec in desired.serving.values():
                if spec.digest not in done:
                    await queues.ensure_queue(role.bus, storage, spec, max_bytes)
            await ensure_fixed_sizes()
            await role.catalog.store_desired_state(storage, desired, stored)
            break
        except jetstream.JetStreamError as error:
            if not is_out_of_room(error) or share < _LEAST_SHARE:
                raise
            share, stored = share / 2, None
            if error.code == NO_PLACE:
                await asyncio.sleep(_CLUSTER_NEWS_SECONDS)
    if share < 1:
        log.warning("NATS has no room for --max-queue-bytes for every model", bytes_each=max_bytes)


async def restore(role: Role) -> None:
    """Recreates from a worker's memory what an emptied broker forgot, while there is no scheduler."""
    bus, catalog = role.bus, role.catalog
    index = await jetstream.read(bus, bus.names.catalog_stream, last_by_subj=bus.names.internal("catalog", "index"))
    if index is None and catalog.view.specs is not None:
        await declare(role, catalog.storage, catalog.view.desired)

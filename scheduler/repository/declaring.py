"""Makes the streams that a set of models needs, and announces the models."""

import asyncio
import contextlib

from ...runtime.logs import log
from ...runtime.nats import jetstream
from ...runtime.nats.bus import Bus
from ...runtime.nats.stream_setup import NO_PLACE, Storage, is_out_of_room
from ...runtime.queue import dead_letters, queues, stream_marks
from ...runtime.role import Role
from ...runtime.storage import uploads
from ...runtime.telemetry import usage_store
from ...schemas.config.model_config import is_decoupled
from ...schemas.config.sequences import has_sequences
from ...schemas.fleet.catalog import DesiredState, ModelSpec

_LEAST_SHARE = 1e-6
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
        max_bytes = storage.share_of_queue(share)
        try:
            if stored is None:
                await role.catalog.records.remove_hidden()
                await dead_letters.ensure(role.bus, storage, share)
                await usage_store.ensure(role.bus, storage, share)
                if desired.mode == "explicit":
                    await uploads.ensure(role.bus, storage, max_bytes)
            await _ensure_queues(role.bus, storage, desired, stored, max_bytes)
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


async def _ensure_queues(
    bus: Bus, storage: Storage, desired: DesiredState, stored: DesiredState | None, max_bytes: int
) -> None:
    """A sequence model always has its queue: one that is made on demand may reorder its first requests."""

    def with_queues(state: DesiredState) -> dict[str, ModelSpec]:
        specs = state.serving.values()
        return {spec.digest: spec for spec in specs if not storage.is_on_demand(state) or has_sequences(spec.config)}

    if storage.is_on_demand(desired) and max_bytes < storage.queue_bytes:
        await queues.resize_all(bus, max_bytes)
    done = with_queues(stored) if stored else {}
    for digest, spec in with_queues(desired).items():
        if digest not in done:
            await queues.ensure_stream_of(bus, storage, spec.name, max_bytes)
            await queues.ensure_consumers(bus, spec)


async def restore(role: Role) -> None:
    """Recreates from a worker's memory what a restarted broker forgot, while there is no scheduler."""
    bus, catalog = role.bus, role.catalog
    index = await jetstream.read(bus, bus.names.catalog_stream, last_by_subj=bus.names.internal("catalog", "index"))
    if index is None and catalog.view.specs is not None:
        await declare(role, catalog.storage, catalog.view.desired)
    elif catalog.view.specs and not catalog.storage.is_on_demand(catalog.view.desired):
        # While the fleet had more models, their consumers were made in memory.
        for model in await queues.queued_models(bus) & catalog.view.specs.keys():
            if spec := catalog.view.desired.serving.get(model):
                await queues.ensure_consumers(bus, spec)

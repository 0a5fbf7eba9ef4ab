"""Hands back what was on its way to an instance when it died, and so is in no ledger."""

import asyncio
import contextlib

from ...runtime.nats import jetstream
from ...runtime.nats.bus import BROKER_ERRORS
from ...runtime.queue.held_requests import ask_workers
from ...runtime.queue.queues import HAND_BACK, consumer_of, counted_state_of
from ...runtime.role import Role
from ...schemas.fleet.catalog import ModelSpec
from ...schemas.wire.names import Lane

# For the broker to see the connection close, and then for live instances to note what they were sent.
_SETTLE_SECONDS = 0.05
_MOST_READ = 2048


async def hand_back_unacknowledged(role: Role, spec: ModelSpec, spared: set[int]) -> None:
    """Requeues the delivered requests that no live instance holds.

    One that is handed back in error runs twice. One that is missed comes again by itself, seconds later.
    """
    with contextlib.suppress(*BROKER_ERRORS):
        await asyncio.sleep(_SETTLE_SECONDS)
        # Most instances that end were idle, and leave an empty queue.
        queued = (await counted_state_of(role.bus, spec.name)).by_lane
        delivered = [await _delivered(role, spec.name, lane) for lane in spec.lanes_and_twins if lane in queued]
        if not any(delivered):
            return
        await asyncio.sleep(_SETTLE_SECONDS)
        if (holdings := await ask_workers(role, spec.name)) is not None:
            for ack_subjects in delivered:
                for number, ack_subject in ack_subjects.items():
                    if number not in spared and number not in holdings.running and number not in holdings.waiting:
                        role.bus.send(ack_subject, HAND_BACK)


async def _delivered(role: Role, model: str, lane: Lane) -> dict[int, str]:
    """What a lane has delivered and nobody has acknowledged, each with a subject that the broker takes as its own."""
    bus, stream = role.bus, role.bus.names.stream(model)
    consumer = await consumer_of(bus, model, lane)
    if consumer is None:
        return {}
    last, position = consumer["delivered"]["stream_seq"], consumer["delivered"]["consumer_seq"]
    found: dict[int, str] = {}
    number = 1
    while len(found) < min(consumer["num_ack_pending"], _MOST_READ):
        stored = await jetstream.read(bus, stream, seq=number, next_by_subj=bus.names.infer(model, lane))
        if stored is None or stored.sequence > last:
            break
        found[stored.sequence] = f"$JS.ACK.{stream}.{lane.consumer}.1.{stored.sequence}.{position}.0.0"
        number = stored.sequence + 1
    return found

"""Moves waiting requests to a lane that instances serve first, so that they pass older ones.

A stream cannot reorder its messages, so a copy is stored in the lane's twin and then the original is deleted. A crash
between the two runs a request twice, and never loses it. Otherwise only one of them runs:

1. The instances are told which requests are about to move. One that is delivered such a request hands it back.
2. The consumer is asked how far it has delivered. Whatever lies beyond can reach an instance only after step 1.
3. Those requests are moved, and the instances are told which others are staying.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgpack

from ...schemas.wire.messages import pack
from ...schemas.wire.names import Lane
from ..nats import jetstream
from ..nats.bus import Bus
from . import queues

# On a copy: when its original was stored, in seconds on the broker's clock.
_FIRST_STORED = "Inferfleet-First-Stored"
# Headers count towards a message's limit.
_HEADER_BYTES = 80


class Notice(NamedTuple):
    """Tells a model's instances that a lane which exists on demand is in use, such as a twin."""

    lane: Lane
    # By their numbers in the queue.
    moving: Sequence[int] = ()
    staying: Sequence[int] = ()

    def send(self, bus: Bus, model: str) -> None:
        bus.send(bus.names.overtaking(model), pack(self))

    @classmethod
    def parse(cls, data: bytes) -> "Notice":
        lane, moving, staying = msgpack.unpackb(data)
        return cls(Lane(*lane), moving, staying)


def first_stored(headers: Mapping[str, str] | None, stored_at: float) -> float:
    """When a request first entered its queue, given when this message did."""
    try:
        return min(stored_at, float((headers or {})[_FIRST_STORED]))
    except (KeyError, ValueError):
        return stored_at


async def move_ahead(bus: Bus, model: str, lane: Lane, numbers: list[int]) -> list[int]:
    """Returns those that it has moved. The rest have been delivered, have gone, or found no room."""
    stream, moved = bus.names.stream(model), []
    Notice(lane.ahead, moving=numbers).send(bus, model)
    try:
        consumer = await queues.consumer_of(bus, model, lane)
        undelivered = [number for number in numbers if consumer and number > consumer["delivered"]["stream_seq"]]
        originals = await jetstream.read_all(bus, stream, undelivered)
        originals = [one for one in originals if len(one.data) + _HEADER_BYTES <= bus.max_payload]
        copies, headers = [one.data for one in originals], [{_FIRST_STORED: repr(one.stored_at)} for one in originals]
        are_stored = await jetstream.store_all(bus, bus.names.infer(model, lane.ahead), copies, headers)
        moved = [one.sequence for one, is_stored in zip(originals, are_stored, strict=True) if is_stored]
        await jetstream.delete_all(bus, stream, moved)
    finally:
        if staying := sorted(set(numbers).difference(moved)):
            Notice(lane.ahead, staying=staying).send(bus, model)
    return moved

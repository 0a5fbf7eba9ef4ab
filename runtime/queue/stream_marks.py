"""Stream-start marks: which requests have sent a chunk, so that none is started again after its instance dies."""

import msgpack

from ...schemas.wire.messages import pack
from ...schemas.wire.names import escape
from ..nats import jetstream
from ..nats.bus import Bus
from ..nats.stream_setup import Storage, ensure_stream

FORMAT = 1
# The oldest note goes first, so none has to be deleted.
MOST_NOTES, _MOST_BYTES = 50_000, 8 << 20


def _subject(bus: Bus, model: str, number: int) -> str:
    return bus.names.internal("begun", escape(model), str(number))


async def ensure(bus: Bus, model: str) -> None:
    """Creates the stream of marks, stored as durably as the model's queue."""
    queue = (await jetstream.call(bus, f"STREAM.INFO.{bus.names.stream(model)}"))["config"]
    await ensure_in(bus, Storage(queue["storage"], queue["num_replicas"]))


async def ensure_in(bus: Bus, storage: Storage) -> None:
    config = {"name": bus.names.marks_stream, "subjects": [bus.names.internal("begun", ">")], "max_msgs": MOST_NOTES}
    await ensure_stream(bus, storage, config, _MOST_BYTES)


def note(bus: Bus, model: str, delivery: jetstream.Delivery, instance: str) -> None:
    """Marks a request as started. Call it before the first chunk is sent, on the same connection."""
    record = {"format": FORMAT, "instance": instance, "stored_at": delivery.stored_ns / 1e9}
    bus.send(_subject(bus, model, delivery.sequence), pack(record))


async def find(bus: Bus, model: str, number: int, stored_at: float) -> str | None:
    """The instance that started this request's stream, if any.

    `stored_at` is on the broker's clock, and is needed because a recreated queue uses the same numbers.
    """
    stored = await jetstream.read(bus, bus.names.marks_stream, last_by_subj=_subject(bus, model, number))
    record = stored and msgpack.unpackb(stored.data)
    return record["instance"] if record and abs(record["stored_at"] - stored_at) <= 1e-3 else None

"""Requests that kill their instance, kept so that they can be looked at and sent again."""

import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple

import msgpack

from ...schemas.errors import InferenceError
from ...schemas.wire.limits import UNLIMITED
from ...schemas.wire.messages import Body, decode, id_of, pack, tensors_as_bytes
from ...schemas.wire.names import split_subject
from ...schemas.wire.tensor import parse_tensors
from ..logs import log
from ..nats import jetstream
from ..nats.bus import BROKER_ERRORS, Bus
from ..nats.storage_probe import fault_of
from ..nats.stream_setup import Storage, ensure_stream
from . import tickets
from .fetching import TicketFetcher

FORMAT = 1
_MOST_LETTERS, _MOST_BYTES = 1000, 64 << 20
_FETCH_SECONDS = 1.0


class DeadLetter(NamedTuple):
    number: int
    stored_at: float
    # Where it was queued.
    subject: str
    request_id: str | int
    reason: str
    # None where it was too large to keep.
    request: Body | None

    @property
    def model(self) -> str:
        return split_subject(self.subject)[0]


async def ensure(bus: Bus, storage: Storage, share: float) -> None:
    """Creates the dead-letter stream. `share` scales its size, and is below 1 on a broker that is short of room."""
    config = {"name": bus.names.dead_letter_stream, "subjects": [bus.names.internal("dead")], "discard": "old"}
    max_bytes = max(int(_MOST_BYTES * share), 2 * bus.max_payload)
    await ensure_stream(bus, storage, {**config, "max_msgs": _MOST_LETTERS}, max_bytes)


async def keep(bus: Bus, stored: jetstream.Stored, reason: str) -> None:
    """Stores a dead letter, and only logs a failure.

    Call it before the caller is told, while it still holds its ticket.
    """
    body = decode(stored.data, UNLIMITED)[0]
    record = {"format": FORMAT, "subject": stored.subject, "id": id_of(body), "reason": reason, "request": None}
    data = pack(record)
    with contextlib.suppress(InferenceError):
        if len(whole := pack({**record, "request": await _self_contained(bus, body)})) <= bus.max_payload:
            data = whole
    try:
        await jetstream.store(bus, bus.names.internal("dead"), data)
    except BROKER_ERRORS as error:
        log.error("cannot keep a dead letter", request_id=record["id"], reason=fault_of(error).reason)


async def _self_contained(bus: Bus, body: Body) -> Body:
    attached = None
    if body.get("ticket") is not None:
        ticket = tickets.check_ticket(bus, body["ticket"], bus.max_payload)
        attached = await TicketFetcher(bus).fetch(ticket, lambda silence: silence >= _FETCH_SECONDS)
    outputs = [{"name": output["name"]} for output in body.get("outputs") or ()]
    inputs = tensors_as_bytes(parse_tensors(body["inputs"], attached))
    return {"id": id_of(body), "inputs": inputs, "outputs": outputs, "parameters": body.get("parameters") or {}}


async def newest_number(bus: Bus) -> int:
    return (await jetstream.call(bus, f"STREAM.INFO.{bus.names.dead_letter_stream}"))["state"]["last_seq"]


async def read_all(bus: Bus, number: int = 1) -> AsyncIterator[DeadLetter]:
    while stored := await jetstream.read_from(bus, bus.names.dead_letter_stream, number):
        number, record = stored.sequence + 1, msgpack.unpackb(stored.data)
        request = record.get("request") if record["format"] <= FORMAT else None
        yield DeadLetter(stored.sequence, stored.stored_at, record["subject"], record["id"], record["reason"], request)

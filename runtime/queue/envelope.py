"""The outside of a queued request, which is enough to answer it with a failure."""

import contextlib

from msgspec import Struct

from ...schemas.errors import InferenceError, invalid, quoted
from ...schemas.wire.limits import UNLIMITED, RequestLimits
from ...schemas.wire.messages import FORMAT, Body, address_in, decode, encode, failure_body, id_of, looks_like_json
from ...schemas.wire.names import is_reply_subject
from ...schemas.wire.packs import with_room_for_members
from ...schemas.wire.requests import QueuedRequest, decode_json, decode_msgpack, later_format
from ..logs import Throttle, log
from ..nats.bus import Bus
from ..telemetry import stats
from ..telemetry.stats import ModelStats

_throttle = Throttle()


class Envelope(Struct, gc=False):
    reply: str
    id: str | int
    is_json: bool

    def is_grouped(self, body: Body) -> bool:
        """Whether its producer is our own client."""
        return body.get("grouped") is True and not self.is_json

    def send_failure(self, bus: Bus, error: InferenceError, served: Body | None = None) -> bool:
        body = failure_body(self.id, error)
        if served and not error.is_the_fleets:
            body["served"] = served
        return bus.send(self.reply, encode(body, self.is_json))


def open_envelope(data: bytes, reply_prefix: str, limits: RequestLimits = UNLIMITED) -> tuple[Envelope, Body]:
    """Raises where the body cannot be read, or there is nobody to answer."""
    body, is_json = decode(data, limits)
    _require_reply(body.get("reply"), reply_prefix)
    return Envelope(body["reply"], id_of(body), is_json), body


def open_steps(data: bytes, reply_prefix: str, limits: RequestLimits) -> tuple[Envelope, Body]:
    """The same for a sequence model's message. Later steps may follow a pack, so it is not refused for being one."""
    try:
        return open_envelope(data, reply_prefix, limits)
    except InferenceError:
        with contextlib.suppress(InferenceError):
            envelope, body = open_envelope(data, reply_prefix, with_room_for_members(limits))
            if envelope.is_grouped(body) and "pack" in body:
                return envelope, body
        raise


def open_request(
    data: bytes, reply_prefix: str, limits: RequestLimits = UNLIMITED
) -> tuple[Envelope, QueuedRequest, InferenceError | None]:
    """Reads a whole request, and says what is wrong with it, if anything. It raises as `open_envelope` does."""
    is_json = looks_like_json(data)
    try:
        queued = decode_json(data, QueuedRequest, limits) if is_json else decode_msgpack(data, limits)
    except InferenceError as error:
        envelope, body = open_envelope(data, reply_prefix, limits)
        empty = QueuedRequest(
            [], grouped=body.get("grouped"), pack=body.get("pack"), traceparent=body.get("traceparent")
        )
        return envelope, empty, later_format(body.get("format", FORMAT)) or error
    _require_reply(queued.reply, reply_prefix)
    request_id = queued.id if type(queued.id) is str else id_of({"id": queued.id})
    return Envelope(queued.reply, request_id, is_json), queued, later_format(queued.format)


def _require_reply(reply: object, prefix: str) -> None:
    if not is_reply_subject(reply, prefix):
        raise invalid(f"'reply' must be a literal subject under {prefix}, not {quoted(reply)}")


def refuse_unopened(bus: Bus, data: bytes, error: InferenceError) -> None:
    """Tells the producer of a message that `open_envelope` refused, if its `reply` can still be found."""
    address = address_in(data)
    if bus.may_answer(address.get("reply")):
        Envelope(address["reply"], id_of(address), looks_like_json(data)).send_failure(bus, error)


def count_invalid(totals: ModelStats, model: str, error: InferenceError, request_id: str | int = "") -> None:
    totals.row[stats.INVALID] += 1
    if _throttle.allows(model):
        log.warning("refused an invalid message", model=model, request_id=request_id, reason=error.message)

"""The outside of a queued request, which is enough to answer it with a failure."""

from dataclasses import dataclass

from ...schemas.errors import InferenceError, invalid, quoted
from ...schemas.wire.limits import UNLIMITED, RequestLimits
from ...schemas.wire.messages import Body, address_in, decode, encode, failure_body, id_of, looks_like_json
from ...schemas.wire.names import is_reply_subject
from ..logs import Throttle, log
from ..nats.bus import Bus
from ..telemetry import stats
from ..telemetry.stats import ModelStats

_throttle = Throttle()


@dataclass(slots=True)
class Envelope:
    reply: str
    id: str | int
    is_json: bool

    def is_grouped(self, body: Body) -> bool:
        """Whether its producer is our own client."""
        return body.get("grouped") is True and not self.is_json

    def send_failure(self, bus: Bus, error: InferenceError, served: Body | None = None) -> bool:
        body = failure_body(self.id, error)
        return bus.send(self.reply, encode({**body, "served": served} if served else body, self.is_json))


def open_envelope(data: bytes, reply_prefix: str, limits: RequestLimits = UNLIMITED) -> tuple[Envelope, Body]:
    """Raises where the body cannot be read, or there is nobody to answer."""
    body, is_json = decode(data, limits)
    reply = body.get("reply")
    if not is_reply_subject(reply, reply_prefix):
        raise invalid(f"'reply' must be a literal subject under {reply_prefix}, not {quoted(reply)}")
    return Envelope(body["reply"], id_of(body), is_json), body


def refuse_unopened(bus: Bus, data: bytes, error: InferenceError) -> None:
    """Tells the producer of a message that `open_envelope` refused, if its `reply` can still be found."""
    address = address_in(data)
    if bus.may_answer(address.get("reply")):
        Envelope(address["reply"], id_of(address), looks_like_json(data)).send_failure(bus, error)


def count_invalid(totals: ModelStats, model: str, error: InferenceError, request_id: str | int = "") -> None:
    totals.row[stats.INVALID] += 1
    if _throttle.allows(model):
        log.warning("refused an invalid message", model=model, request_id=request_id, reason=error.message)

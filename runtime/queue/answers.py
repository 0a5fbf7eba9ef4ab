"""Sends one answer: inline where it fits, and otherwise by ticket."""

from collections.abc import Callable

from ...schemas.errors import Code, InferenceError
from ...schemas.wire.messages import Body, encode, tensor_as_attached, tensor_as_list, tensors_as_bytes
from ...schemas.wire.tensor import Tensor
from ..nats.bus import Bus
from . import tickets
from .envelope import Envelope

_UNREAD_TICKET_SECONDS = 30.0
_TICKET_BYTES = 1024


def send_answer(
    bus: Bus,
    holder: tickets.TicketHolder,
    envelope: Envelope,
    prefers_tickets: bool,
    body: Body,
    outputs: list[Tensor],
    on_release: Callable[[], None] | None = None,
    acknowledgement: str = "",
) -> bool:
    """Returns whether it went by ticket, in which case `on_release` follows. Raises if it cannot be sent."""
    body = {**body, "id": envelope.id}
    if tickets.total_bytes(outputs) <= (tickets.INLINE_LIMIT if prefers_tickets else bus.max_payload):
        body["outputs"] = list(map(tensor_as_list, outputs)) if envelope.is_json else tensors_as_bytes(outputs)
        if len(data := _encode(envelope, body)) <= bus.max_payload:
            bus.send(envelope.reply, data, acknowledgement)
            return False
    body["outputs"] = [tensor_as_attached(tensor) for tensor in outputs]
    if len(_encode(envelope, body)) > bus.max_payload - _TICKET_BYTES:
        raise InferenceError(Code.INTERNAL, "the answer's parameters do not fit in a NATS message")
    body["ticket"] = holder.hold([tensor.data for tensor in outputs], on_release)
    holder.trim(bus.settings.max_buffered_bytes)
    holder.release_when_unread(body["ticket"]["id"], _UNREAD_TICKET_SECONDS)
    bus.send(envelope.reply, _encode(envelope, body), acknowledgement)
    return True


def _encode(envelope: Envelope, body: Body) -> bytes:
    try:
        return encode(body, envelope.is_json)
    except (TypeError, ValueError) as error:
        raise InferenceError(Code.INTERNAL, f"the model's answer cannot be encoded: {error}") from None

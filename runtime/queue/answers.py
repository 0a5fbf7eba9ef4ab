"""Sends one answer: inline where it fits, and otherwise by ticket."""

from collections.abc import Callable

from ...schemas.errors import Code, InferenceError
from ...schemas.wire.messages import Body, encode, tensor_as_attached, tensor_as_list, tensors_as_bytes
from ...schemas.wire.tensor import Tensor
from . import tickets
from .envelope import Envelope

_TICKET_BYTES = 1024


def send_answer(
    holder: tickets.TicketHolder,
    envelope: Envelope,
    prefers_tickets: bool,
    body: Body,
    outputs: list[Tensor],
    on_end: Callable[[InferenceError | None], None],
    acknowledgement: str = "",
) -> str:
    """Returns the id of its ticket, if it went by one. `on_end` then follows. Raises if it cannot be sent."""
    bus, body = holder.bus, {**body, "id": envelope.id}
    if tickets.total_bytes(outputs) <= (tickets.INLINE_LIMIT if prefers_tickets else bus.max_payload):
        body["outputs"] = list(map(tensor_as_list, outputs)) if envelope.is_json else tensors_as_bytes(outputs)
        if len(data := _encode(envelope, body)) <= bus.max_payload:
            bus.send(envelope.reply, data, acknowledgement)
            return ""
    body["outputs"] = [tensor_as_attached(tensor) for tensor in outputs]
    if len(_encode(envelope, body)) > bus.max_payload - _TICKET_BYTES:
        raise InferenceError(Code.INTERNAL, "the answer's parameters do not fit in a NATS message")
    body["ticket"] = holder.hold([tensor.data for tensor in outputs], on_end)
    bus.send(envelope.reply, _encode(envelope, body), acknowledgement)
    holder.drop_the_unfetched()
    return body["ticket"]["id"]


def _encode(envelope: Envelope, body: Body) -> bytes:
    try:
        return encode(body, envelope.is_json)
    except (TypeError, ValueError) as error:
        raise InferenceError(Code.INTERNAL, f"the model's answer cannot be encoded: {error}") from None

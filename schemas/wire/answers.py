"""The two usual forms of an answer, as typed messages: one request's, and a batch's for one of our own producers."""

from typing import Any

import msgspec

from .messages import Body
from .tensor import Tensor, TensorEntry

# The last token of a request's reply subject, its microseconds in the queue, and its outputs.
GroupMember = tuple[str, int, list[Tensor]]


class Group(msgspec.Struct):
    group: list[GroupMember]
    model_version: str
    served: dict[str, Any]


class _Plain(msgspec.Struct):
    id: str | int
    model_name: str
    model_version: str
    served: Body
    outputs: list[TensorEntry]


_encode = msgspec.msgpack.Encoder().encode
decode_group = msgspec.msgpack.Decoder(Group).decode
# A map of three fields, of which the first is `group`. No other message to a producer begins so.
GROUP_START = b"\x83\xa5group"
# A key of a group's `served`: its instance has no need to get each request as a message of its own.
PACKABLE = "packable"


def encode_group(members: list[GroupMember], version: str, served: Body) -> bytes:
    return _encode(Group(members, version, served))


def encode_plain(request_id: str | int, model: str, version: str, served: Body, outputs: list[Tensor]) -> bytes:
    entries = [TensorEntry(tensor.name, tensor.datatype, tensor.shape, tensor.data) for tensor in outputs]
    return _encode(_Plain(request_id, model, version, served, entries))

"""Several requests of one form in one message: their reply tokens, their ids, and a column of data for each input.

A pack of steps also has their sequence ids. It holds one step of each sequence, and none that starts or ends one.
"""

import dataclasses
import re
from typing import Any

from ..errors import invalid
from .limits import RequestLimits
from .messages import MAX_ID_LENGTH, Body, Request
from .tensor import Tensor

# What an answer has under `PACKABLE` where the requests are steps, which a router reads from packs.
AS_STEPS = "steps"
MOST_MEMBERS = 64
# Beside larger tensors a message costs next to nothing, and one pull would bring an instance too much.
MOST_TICKET_BYTES = 2 << 20
_TOKENS = re.compile(r"[0-9]{1,20}(?: [0-9]{1,20})*")


def pack_members(tokens: list[str], requests: list[Request]) -> list[Any]:
    columns = [b"".join([request.inputs[i].data for request in requests]) for i in range(len(requests[0].inputs))]
    members = [" ".join(tokens), [request.id for request in requests], columns]
    if "sequence_id" in requests[0].parameters:
        members.append([request.parameters["sequence_id"] for request in requests])
    return members


def _tokens_in(text: Any, ids: Any) -> list[str] | None:
    if type(text) is not str or type(ids) is not list or not _TOKENS.fullmatch(text):
        return None
    # A failure repeats its request's id, and has to fit in a message.
    are_ids = all(len(one) <= MAX_ID_LENGTH if type(one) is str else type(one) is int for one in ids)
    return tokens if are_ids and len(tokens := text.split()) == len(ids) <= MOST_MEMBERS else None


def with_room_for_members(limits: RequestLimits) -> RequestLimits:
    """Lets in a pack of steps that are each within `limits`. It adds a column for each tensor, and two lists of ids."""
    return dataclasses.replace(limits, values=2 * (limits.values + MOST_MEMBERS), fields=limits.fields + 2)


def steps_in(members: Any) -> tuple[list[str], list[str | int], list[Any]]:
    """The tokens, ids and sequence ids in a pack of steps. Its tensors are not read."""
    match members:
        case [text, ids, _, list(sequences)] if (tokens := _tokens_in(text, ids)) and len(ids) == len(sequences):
            return tokens, ids, sequences
    raise invalid("'pack' is reserved")


def parse_pack(members: Any, first: Request) -> list[tuple[str, Request]] | None:
    """Each member's token, and a request whose tensors are like those of `first`. None if it is not a pack."""
    match members:
        case [text, ids, list(columns)] if (tokens := _tokens_in(text, ids)) and 0 < len(columns) == len(first.inputs):
            tensors = []
        case _:
            return None
    for like, column in zip(first.inputs, columns, strict=True):
        name, datatype, shape, size = like.name, like.datatype, like.shape, len(like.data)
        if datatype == "BYTES" or type(column) is not bytes or not 0 < len(column) == size * len(ids):
            return None
        tensors.append([Tensor(name, datatype, shape, column[i : i + size]) for i in range(0, len(column), size)])
    outputs, parameters, tenant = first.outputs, first.parameters, first.tenant
    return [
        (token, Request(inputs, request_id, outputs, parameters, tenant=tenant))
        for token, request_id, *inputs in zip(tokens, ids, *tensors, strict=True)
    ]


def pack_tickets(tokens: list[str], requests: list[Request], tickets: list[Body]) -> list[Any]:
    """The members of a pack of large requests, which share the holder and size of the message's own ticket."""
    return [" ".join(tokens), [request.id for request in requests], [[t["id"], t.get("local")] for t in tickets]]


def tickets_in(members: Any, like: Any) -> list[tuple[str, str | int, Body]] | None:
    """Each member's token, id and unchecked ticket. None if it is not a pack."""
    match members, like:
        case [text, ids, list(places)], {"size": int(size)} if size <= MOST_TICKET_BYTES:
            tokens = _tokens_in(text, ids)
            tickets = [{**like, "id": p[0], "local": p[1]} for p in places if type(p) is list and len(p) == 2]
            return list(zip(tokens, ids, tickets, strict=True)) if tokens and len(tickets) == len(ids) else None
        case _:
            return None

"""Several requests of one form in one message: their reply tokens, their ids, and a column of data for each input."""

import re
from typing import Any

from .messages import Request
from .tensor import Tensor

_MOST_MEMBERS = 256
_TOKENS = re.compile(r"[0-9]{1,20}(?: [0-9]{1,20})*")
_ID_TYPES = frozenset({str, int})


def pack_members(tokens: list[str], requests: list[Request]) -> list[Any]:
    columns = [b"".join([request.inputs[i].data for request in requests]) for i in range(len(requests[0].inputs))]
    return [" ".join(tokens), [request.id for request in requests], columns]


def parse_pack(members: Any, first: Request) -> list[tuple[str, Request]] | None:
    """Each member's token, and a request whose tensors are like those of `first`. None if it is not a pack."""
    match members:
        case [str(text), list(ids), list(columns)] if _TOKENS.fullmatch(text) and _ID_TYPES.issuperset(map(type, ids)):
            tokens = text.split()
        case _:
            return None
    if not len(tokens) == len(ids) <= _MOST_MEMBERS or not 0 < len(columns) == len(first.inputs):
        return None
    tensors = []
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

"""A ModelInferRequest, from its bytes to a `Request`.

Its id and raw tensors are cut out first, so that protobuf copies no tensor. What is left describes the request, and
most traffic repeats a few such descriptions. So each is parsed and checked once.
"""

from dataclasses import dataclass
from typing import Any

from ...schemas.wire.limits import RequestLimits
from ...schemas.wire.messages import Parameters, Request
from ...schemas.wire.requests import RequestBody
from ...schemas.wire.tensor import Buffer, Tensor, convert
from ..exchange import Exchange
from . import codec
from .limits import read_varint
from .messages import pb

_ID_TAG = pb.ModelInferRequest.ID_FIELD_NUMBER << 3 | 2
_RAW_TAG = pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | 2
# Of the fields that hold bytes, and whose tags take one.
_TAGS = frozenset(number << 3 | 2 for number in range(1, 16))
_MOST_DESCRIPTION_BYTES, _MOST_RAW, _MOST_FORMS = 4096, 256, 512


@dataclass(slots=True)
class _Form:
    model: str
    version: str
    # Name, datatype and shape.
    inputs: list[tuple[str, str, tuple[int, ...]]]
    sizes: list[int]
    outputs: tuple[str, ...]
    parameters: Parameters
    wants_empty_final: bool


Forms = dict[bytes, _Form]


def split(data: Buffer) -> tuple[bytes, str, list[Buffer]] | None:
    """Splits a message into description, id and raw tensors. None if it is unusual, and so left to protobuf."""
    described: list[Buffer] = []
    raw: list[Buffer] = []
    request_id, at, end, room = "", 0, len(data), _MOST_DESCRIPTION_BYTES
    try:
        while at < end:
            tag, size, start = data[at], data[at + 1], at + 2
            if size > 0x7F:
                size, start = read_varint(data, at + 1, most_bytes=5)
            if tag == _RAW_TAG and len(raw) < _MOST_RAW:
                raw.append(data[start : start + size])
            elif tag == _RAW_TAG or tag not in _TAGS or (room := room - size - 2) < 0:
                return None
            elif tag == _ID_TAG and size <= 0x7F:
                request_id = str(data[start : start + size], "utf-8")
            elif tag == _ID_TAG:
                return None
            else:
                described.append(data[at : start + size])
            at = start + size
    except (IndexError, ValueError):
        return None
    return (b"".join(described), request_id, raw) if at == end else None


class Incoming:
    __slots__ = ("_description", "_form", "_forms", "_message", "_raw", "id", "model", "version", "wants_empty_final")
    _message: Any

    def __init__(self, data: Buffer, forms: Forms, limits: RequestLimits) -> None:
        self._forms = forms
        self._description, self.id, self._raw = split(data) or (b"", "", None)
        form = self._form = forms.get(self._description)
        if form and form.sizes == [*map(len, self._raw or ())]:
            self.model, self.version, self.wants_empty_final = form.model, form.version, form.wants_empty_final
            return
        message = codec.parse(pb.ModelInferRequest, data if self._raw is None else self._description, limits)
        self._form, self._message, self.wants_empty_final = None, message, False
        self.model, self.version, self.id = message.model_name, message.model_version, self.id or message.id

    def take_request(self, exchange: Exchange) -> Request:
        """Hands over the request, once only, so that nothing here keeps its tensors in memory."""
        form, raw, self._raw = self._form, self._raw, None
        if form:
            inputs = [Tensor(*tensor, data) for tensor, data in zip(form.inputs, raw or (), strict=False)]
            return Request(inputs, self.id, form.outputs, form.parameters.copy())
        body, self._message = codec.body_of(self._message, raw), None
        body["id"], self.wants_empty_final = self.id, codec.take_wish_for_empty_final(body)
        request = exchange.parse(convert(body, RequestBody))
        if raw and not (exchange.classes or exchange.spans):
            self._remember(request, raw)
        return request

    def _remember(self, request: Request, raw: list[Buffer]) -> None:
        # Strings have to be checked each time, and so has what came by another way.
        plain = [t for t, data in zip(request.inputs, raw, strict=False) if t.data is data and t.datatype != "BYTES"]
        if len(plain) == len(raw) == len(request.inputs):
            if len(self._forms) >= _MOST_FORMS:
                self._forms.clear()
            inputs, sizes = [(t.name, t.datatype, t.shape) for t in plain], [len(data) for data in raw]
            rest = (request.outputs, request.parameters.copy(), self.wants_empty_final)
            self._forms[self._description] = _Form(self.model, self.version, inputs, sizes, *rest)

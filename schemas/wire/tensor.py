"""Tensors as they travel: a name, a datatype, a shape and little-endian row-major bytes.

Lists are converted with `struct`, so that a gateway needs no numpy.
"""

import functools
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from math import nan, prod
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec

from ..errors import Code, InferenceError, invalid, quoted
from .limits import HIGHEST_RANK, UNLIMITED, RequestLimits

Buffer = bytes | bytearray | memoryview
if TYPE_CHECKING:
    _Data = Buffer
else:
    # What a tensor is decoded with.
    _Data = bytes
T = TypeVar("T")

_MAX_ELEMENTS = 1 << 48
_LENGTH = struct.Struct("<I")


@dataclass(frozen=True, slots=True)
class Datatype:
    # Bytes in an element, or None where each element carries its own length.
    size: int | None
    struct_code: str
    list_types: frozenset[type]


_INTEGERS, _NUMBERS = frozenset({int}), frozenset({int, float})
DATATYPES = {
    "BOOL": Datatype(1, "?", frozenset({bool})),
    "UINT8": Datatype(1, "B", _INTEGERS),
    "UINT16": Datatype(2, "H", _INTEGERS),
    "UINT32": Datatype(4, "I", _INTEGERS),
    "UINT64": Datatype(8, "Q", _INTEGERS),
    "INT8": Datatype(1, "b", _INTEGERS),
    "INT16": Datatype(2, "h", _INTEGERS),
    "INT32": Datatype(4, "i", _INTEGERS),
    "INT64": Datatype(8, "q", _INTEGERS),
    "FP16": Datatype(2, "e", _NUMBERS),
    "FP32": Datatype(4, "f", _NUMBERS),
    "FP64": Datatype(8, "d", _NUMBERS),
    "BF16": Datatype(2, "", _NUMBERS),
    "BYTES": Datatype(None, "", frozenset({str, bytes})),
}


class Tensor(msgspec.Struct, array_like=True, gc=False):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: _Data

    def values(self) -> list[Any]:
        """The elements as a flat list; BYTES elements are `bytes`."""
        if packer := _layout(self.datatype, self.shape).packer:
            return list(packer.unpack(self.data))
        return split_strings(self.data) if self.datatype == "BYTES" else _unpack_bfloat16(self.data)


class TensorWithNulls(Tensor):
    """A tensor whose list had nulls, which have become NaN. Only a model that reads NaN as missing may be given it."""


class TensorEntry(msgspec.Struct, omit_defaults=True):
    """A tensor as a message spells it."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    # Bytes, or a list of values.
    data: Any = None
    # PHP writes an empty map as [].
    parameters: dict[str, Any] | tuple[()] | None = None


class WrongByteSize(InferenceError):
    """A tensor's bytes do not fill its shape."""

    tensor: str
    expected: int
    found: int


def convert(value: Any, kind: type[T]) -> T:
    """Checks plain lists and maps against a type, as decoding would."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise invalid(f"the request is malformed: {str(error)[:300]}") from None


class Attachment:
    """Bytes that travel beside a message. Tensors with a `binary_data_size` take theirs from it, in order."""

    def __init__(self, data: Buffer) -> None:
        self.rest = memoryview(data)

    def take(self, name: str, size: Any) -> memoryview:
        if type(size) is not int or size < 0:
            raise invalid(f"tensor {quoted(name)}: binary_data_size must be a count of bytes, not {quoted(size)}")
        if size > len(self.rest):
            raise invalid(f"tensor {quoted(name)}: binary_data_size is {size}, but {len(self.rest)} bytes are left")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken


def make_tensor(name: str, datatype: str, shape: Any, data: Any) -> Tensor:
    """A checked tensor, from bytes or from a list of values."""
    entry = convert({"name": name, "datatype": datatype, "shape": shape, "data": data}, TensorEntry)
    return _parse_tensor(entry, None, UNLIMITED)


def parse_tensors(entries: Any, attached: Buffer | None = None) -> list[Tensor]:
    """The tensors in a list of maps."""
    return tensors_of(convert(entries, list[TensorEntry]), attached, UNLIMITED)


def tensors_of(entries: list[TensorEntry], attached: Buffer | None, limits: RequestLimits) -> list[Tensor]:
    if attached is None and len(entries) == 1:
        return [_parse_tensor(entries[0], None, limits)]
    if len(entries) > limits.tensors:
        raise limits.too_many_tensors("inputs", len(entries))
    attachment = None if attached is None else Attachment(attached)
    tensors, strings = [], 0
    for entry in entries:
        tensors.append(tensor := _parse_tensor(entry, attachment, limits))
        if tensor.datatype == "BYTES" and (strings := strings + prod(tensor.shape)) > limits.values:
            raise limits.too_many_strings()
    if attachment is not None and len(attachment.rest):
        raise invalid(f"{len(attachment.rest)} bytes of binary data belong to no tensor; check each binary_data_size")
    return tensors


def _parse_tensor(entry: TensorEntry, attachment: Attachment | None, limits: RequestLimits) -> Tensor:
    name, datatype, shape, data = entry.name, entry.datatype, entry.shape, entry.data
    if len(shape) > limits.rank:
        raise limits.too_many_sizes(name)
    try:
        count, packer, list_types = _layout(datatype, shape)
    except ValueError as error:
        raise invalid(f"tensor {quoted(name)}: {error}") from None
    if count > limits.elements:
        raise limits.too_many_elements(name, count)
    if type(data) is list:
        if packer and list_types.issuperset(map(type, data)):
            try:
                return Tensor(name, datatype, shape, packer.pack(*data))
            except (struct.error, OverflowError):
                pass  # The slower way names the cause.
        return _from_list(name, datatype, shape, count, data)
    if type(data) is not bytes and type(data) is not memoryview:
        data = _attached_data(entry, attachment)
    if count > limits.values and datatype == "BYTES":
        raise limits.too_many_strings()
    if packer is None or len(data) != packer.size:
        _check_length(name, datatype, list(shape), count, data)
    return Tensor(name, datatype, shape, data)


class _Layout(NamedTuple):
    elements: int
    packer: struct.Struct | None
    list_types: frozenset[type]


# Most traffic has few distinct shapes.
@functools.lru_cache(maxsize=1024)
def _layout(datatype: str, shape: tuple[int, ...]) -> _Layout:
    if (kind := DATATYPES.get(datatype)) is None:
        raise ValueError(f"datatype {quoted(datatype)} is not one of {', '.join(DATATYPES)}")
    if min(shape, default=0) < 0:
        raise ValueError(f"sizes in 'shape' are whole numbers from 0, not {quoted(min(shape))}")
    # Zeros are left out of the span, because numpy refuses a huge shape even when it holds nothing.
    if prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise ValueError("its shape is too large")
    count = prod(shape)
    return _Layout(count, struct.Struct(f"<{count}{kind.struct_code}") if kind.struct_code else None, kind.list_types)


def _attached_data(entry: TensorEntry, attachment: Attachment | None) -> Buffer:
    name, parameters = entry.name, entry.parameters or {}
    if entry.data is not None:
        raise invalid(f"tensor {quoted(name)}: 'data' must be a list or raw bytes, not {quoted(entry.data)}")
    if "shared_memory_region" in parameters:
        raise invalid(f"tensor {quoted(name)}: the shared-memory extension is not supported")
    if "binary_data_size" not in parameters:
        raise invalid(f"tensor {quoted(name)} has neither 'data' nor a binary_data_size")
    return (attachment or Attachment(b"")).take(name, parameters["binary_data_size"])


def _check_length(name: str, datatype: str, shape: list[int], count: int, data: Buffer) -> None:
    size = DATATYPES[datatype].size
    if size is None:
        try:
            found = _count_strings(data, at_most=count)
        except ValueError as error:
            raise invalid(f"tensor {quoted(name)}: {error}") from None
        if found != count:
            raise invalid(f"tensor {quoted(name)}: shape {shape} needs {count} strings, got {found}")
    elif len(data) != count * size:
        message = f"tensor {quoted(name)}: {datatype} of shape {shape} needs {count * size} bytes, got {len(data)}"
        wrong = WrongByteSize(Code.INVALID_ARGUMENT, message)
        wrong.tensor, wrong.expected, wrong.found = name, count * size, len(data)
        raise wrong


def _from_list(name: str, datatype: str, shape: tuple[int, ...], count: int, values: list[Any]) -> Tensor:
    kind, made = DATATYPES[datatype], Tensor
    if not kind.list_types.issuperset(map(type, values)):
        values = _flatten(name, values, list(shape))
        if float in kind.list_types and None in values:
            values, made = [nan if value is None else value for value in values], TensorWithNulls
        for value in values:
            if type(value) not in kind.list_types:
                raise invalid(f"tensor {quoted(name)}: {quoted(value)} is not a value of datatype {datatype}")
    if len(values) != count:
        raise invalid(f"tensor {quoted(name)}: shape {list(shape)} needs {count} values, got {len(values)}")
    try:
        if kind.struct_code:
            return made(name, datatype, shape, struct.pack(f"<{count}{kind.struct_code}", *values))
        return made(name, datatype, shape, join_strings(values) if datatype == "BYTES" else _pack_bfloat16(values))
    except (struct.error, OverflowError):
        raise invalid(f"tensor {quoted(name)}: a value is out of range for datatype {datatype}") from None


def _flatten(name: str, values: list[Any], shape: list[int]) -> list[Any]:
    sizes = [len(values)]
    while list in map(type, values):
        lengths = {len(value) if type(value) is list else -1 for value in values}
        if len(lengths) > 1:
            raise invalid(f"tensor {quoted(name)}: the nested lists in 'data' are not all of one length")
        if len(sizes) > HIGHEST_RANK:
            raise invalid(f"tensor {quoted(name)}: 'data' is nested more than {HIGHEST_RANK} deep")
        sizes.append(lengths.pop())
        values = [leaf for value in values for leaf in value]
    if 1 < len(sizes) == len(shape) and sizes != shape and len(values) == prod(shape):
        raise invalid(f"tensor {quoted(name)}: 'data' is nested as {sizes}, but its shape is {shape}")
    return values


def join_strings(values: Iterable[str | bytes]) -> bytes:
    """BYTES framing: each element is a 4-byte length, then that many bytes."""
    encoded = (value.encode() if isinstance(value, str) else value for value in values)
    return b"".join(part for value in encoded for part in (_LENGTH.pack(len(value)), value))


def _count_strings(data: Buffer, at_most: int) -> int:
    position, end, length_at = 0, len(data), _LENGTH.unpack_from
    for count in range(at_most):
        if position == end:
            return count
        if (start := position + 4) > end or (position := start + length_at(data, position)[0]) > end:
            raise _runs_past_the_end(count)
    if position < end:
        raise ValueError(f"{end - position} bytes follow the {at_most} strings that its shape needs")
    return at_most


def _runs_past_the_end(number: int) -> ValueError:
    return ValueError(f"string {number} runs past the end of the data; each needs a 4-byte length first")


def split_strings(data: Buffer) -> list[bytes]:
    strings: list[bytes] = []
    position, end = 0, len(data)
    while position < end:
        start = position + _LENGTH.size
        if start > end or (position := start + _LENGTH.unpack_from(data, position)[0]) > end:
            raise _runs_past_the_end(len(strings))
        strings.append(bytes(data[start:position]))
    return strings


def _pack_bfloat16(values: list[float]) -> bytes:
    # BF16 is the upper half of an FP32, rounded to nearest even. Rounding must not turn a NaN into infinity.
    count = len(values)
    words = struct.unpack(f"<{count}I", struct.pack(f"<{count}f", *values))
    halves = (
        (word >> 16) | 0x40 if word & 0x7FFFFFFF > 0x7F800000 else (word + 0x7FFF + (word >> 16 & 1)) >> 16
        for word in words
    )
    return struct.pack(f"<{count}H", *halves)


def _unpack_bfloat16(data: Buffer) -> list[float]:
    wide = bytearray(2 * len(data))
    wide[2::4], wide[3::4] = data[0::2], data[1::2]
    return list(struct.unpack(f"<{len(data) // 2}f", wide))

"""Tensors and their datatypes."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ....schemas.config.model_config import data_type_of
from ....schemas.wire import tensor as wire
from ....schemas.wire.arrays import Array, datatype_of, dtype_of, join_elements, to_array
from . import dlpack
from .errors import TritonModelException
from .text import text

# In the order of Triton's DataType enumeration, which starts at 1.
_NUMBERED = ("BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64")
_NUMBERED += ("FP16", "FP32", "FP64", "BYTES", "BF16")


TRITON_STRING_TO_NUMPY = {data_type_of(name): dtype_of(name).type for name in _NUMBERED[:-1]} | {"TYPE_BOOL": bool}


class _ReusedBuffers:
    """Keeps requests' results apart where a model fills one buffer for each request of a batch in turn.

    A tensor shares its array, since a model may fill that afterwards. But if a later tensor was made of the same
    memory, it goes back to the values that it was made with.
    """

    def __init__(self) -> None:
        # Each tensor that shares its array, with those values. None unless a batch of several requests is running.
        self.made: list[tuple[Tensor, bytes]] | None = None

    def restore(self) -> None:
        """Call it once `execute` has returned."""
        made, self.made = self.made or [], None
        # An address takes longer to find than a small tensor's values do.
        if changed := [(tensor, values) for tensor, values in made if tensor._array.tobytes() != values]:
            latest = {tensor._array.ctypes.data: tensor for tensor, _ in made}
            for tensor, values in changed:
                if latest[(array := tensor._array).ctypes.data] is not tensor:
                    tensor._array = np.ndarray(array.shape, array.dtype, bytearray(values))


reused_buffers = _ReusedBuffers()


class Tensor:
    __slots__ = ("_array", "_name")

    def __init__(self, name: str, array: Array) -> None:
        if not isinstance(array, np.ndarray):
            if not isinstance(array, np.generic):
                raise TypeError(f"tensor {name!r} needs a numpy array, not {type(array).__name__}")
            array = np.asarray(array)
        self._name = name if type(name) is str else text(name, "a tensor's name")
        if not name:
            raise TritonModelException("Tensor name cannot be an empty string.")
        # As in Triton, strings and strided views are copied, and any other array is shared with its maker.
        self._array = array if array.flags.c_contiguous and array.dtype.kind not in "OS" else array.copy()
        if self._array is array and (made := reused_buffers.made) is not None:
            made.append((self, array.tobytes()))

    @classmethod
    def _received(cls, tensor: wire.Tensor) -> "Tensor":
        """A copy, because models write into their inputs and a failed batch is run again."""
        self = cls.__new__(cls)
        self._name, self._array = tensor.name, to_array(tensor, writable=True)
        return self

    @staticmethod
    def from_dlpack(name: str, tensor: Any) -> "Tensor":
        return Tensor(name, dlpack.copy_to_array(tensor))

    def to_dlpack(self) -> Any:
        return dlpack.to_capsule(self._array)

    def __dlpack__(self, stream: Any = None, **options: Any) -> Any:
        return dlpack.to_capsule(self._array, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return _NUMBERED.index(datatype_of(self._array.dtype)) + 1

    def is_cpu(self) -> bool:
        return True


def checked_tensors(tensors: Iterable[Tensor], what: str) -> list[Tensor]:
    """Checks an argument that is a list of tensors, and returns a copy of the list."""
    if type(tensors) is not list and not isinstance(tensors, Iterable):
        raise TypeError(f"{what} must be a list of tensors, not {type(tensors).__name__}")
    for tensor in (tensors := list(tensors)):
        if tensor is None:
            raise TritonModelException(f"A tensor in {what} should not be empty.")
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{what} must hold only pb_utils.Tensor, not {type(tensor).__name__}")
    return tensors


def triton_string_to_numpy(triton_type_string: str) -> type:
    return dtype_of("BF16").type if triton_type_string == "TYPE_BF16" else TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type | None:
    return dtype_of(_NUMBERED[data_type - 1]).type if 0 < data_type <= len(_NUMBERED) else None


def numpy_to_triton_type(data_type: Any) -> int | None:
    try:
        return _NUMBERED.index(datatype_of(np.dtype(data_type))) + 1
    except TypeError:
        return None


def serialize_byte_tensor(input_tensor: Array) -> bytes | tuple[()] | None:
    """Encodes strings for the wire. As in Triton, an empty tensor gives `()`, and one of numbers gives None."""
    if not input_tensor.size:
        return ()
    return join_elements(input_tensor) if input_tensor.dtype.kind in "OSU" else None


def deserialize_bytes_tensor(encoded_tensor: bytes) -> Array:
    return np.array(wire.split_strings(encoded_tensor), dtype=object)

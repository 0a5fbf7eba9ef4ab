"""Between tensors and numpy arrays."""

from typing import Any

import numpy as np

from .tensor import Buffer, Tensor, join_strings, split_strings

Array = np.ndarray[Any, np.dtype[Any]]

_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    "UINT8": np.dtype("u1"),
    "UINT16": np.dtype("<u2"),
    "UINT32": np.dtype("<u4"),
    "UINT64": np.dtype("<u8"),
    "INT8": np.dtype("i1"),
    "INT16": np.dtype("<i2"),
    "INT32": np.dtype("<i4"),
    "INT64": np.dtype("<i8"),
    "FP16": np.dtype("<f2"),
    "FP32": np.dtype("<f4"),
    "FP64": np.dtype("<f8"),
    "BYTES": np.dtype(object),
}
_DATATYPES = {dtype: datatype for datatype, dtype in _DTYPES.items()}
# Below this, copying is cheaper than making a view.
_COPY_BELOW_BYTES = 1 << 16


def dtype_of(datatype: str) -> np.dtype[Any]:
    if datatype == "BF16":
        import ml_dtypes  # Few models use it, and it costs start-up time.

        return np.dtype(ml_dtypes.bfloat16)
    return _DTYPES[datatype]


def datatype_of(dtype: np.dtype[Any]) -> str:
    if dtype in _DATATYPES:
        return _DATATYPES[dtype]
    if dtype.kind in "SUT":
        return "BYTES"
    if dtype.name == "bfloat16":
        return "BF16"
    if dtype.newbyteorder("<") in _DATATYPES:
        return _DATATYPES[dtype.newbyteorder("<")]
    raise TypeError(f"numpy's {dtype} has no tensor datatype")


def to_array(tensor: Tensor, *, writable: bool = False) -> Array:
    """A view of the tensor's bytes, or with `writable` a copy. BYTES become an object array of `bytes`."""
    if tensor.datatype == "BYTES":
        return np.array(split_strings(tensor.data), dtype=object).reshape(tensor.shape)
    if writable:
        return np.ndarray(tensor.shape, dtype_of(tensor.datatype), bytearray(tensor.data))
    array = np.ndarray(tensor.shape, dtype_of(tensor.datatype), tensor.data)
    return array if array.flags.aligned else array.copy()


def join_elements(array: Array) -> bytes:
    """Encodes an array as BYTES data. As in Triton, an element that is not bytes is sent as its text."""
    values = np.asarray(array).ravel().tolist()
    return join_strings(bytes(value) if isinstance(value, Buffer) else str(value) for value in values)


def from_array(name: str, array: Array) -> Tensor:
    """Makes a tensor of an array. A large one is not copied, so it must not change while the tensor is in use."""
    if (datatype := _DATATYPES.get(array.dtype)) is None:
        datatype = datatype_of(array.dtype)
        if array.dtype.byteorder == ">":
            array = array.astype(array.dtype.newbyteorder("<"))
    if datatype == "BYTES":
        return Tensor(name, datatype, array.shape, join_elements(array))
    if array.nbytes < _COPY_BELOW_BYTES:
        return Tensor(name, datatype, array.shape, array.tobytes())
    return Tensor(name, datatype, array.shape, np.asarray(array).ravel().view(np.uint8).data)

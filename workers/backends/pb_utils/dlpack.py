"""DLPack, to and from numpy. numpy's own reader takes neither a bare capsule nor BF16, so the header is read here."""

import contextlib
import ctypes
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from ....schemas.wire.arrays import Array, datatype_of, dtype_of
from .errors import TritonModelException

CPU = (1, 0)
# The CPU, and memory that CUDA or ROCm has pinned there.
_HOST_DEVICES = (1, 3, 11)
# By DLPack's type code and bits.
_DATATYPES = {
    **{(0, bits): f"INT{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"UINT{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"FP{bits}" for bits in (16, 32, 64)},
    (4, 16): "BF16",
    (6, 8): "BOOL",
}
_CODES = {datatype: code for (code, _), datatype in _DATATYPES.items()}


class _Header(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


# In a versioned capsule the header follows a version, two pointers and flags.
_HEADER_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 16 + 2 * ctypes.sizeof(ctypes.c_void_p)}
# Prototypes of our own, since other libraries set the types of those that `pythonapi` shares.
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def to_capsule(array: Array, **options: Any) -> Any:
    """Shares the array's memory where DLPack can describe it. `options` are those of `__dlpack__`."""
    datatype = datatype_of(array.dtype)
    if datatype == "BYTES":
        raise TritonModelException("DLPack does not have support for string tensors.")
    array = np.require(array, dtype_of(datatype), ("C", "A", "W"))
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**options)
    _header_of(capsule).code = _CODES[datatype]
    return capsule


def copy_to_array(source: Any) -> Array:
    """From a capsule, or an object with `__dlpack__`. A capsule is left unconsumed, so it frees its own tensor."""
    capsule = _export(source) if hasattr(source, "__dlpack__") else source
    header = _header_of(capsule)
    if header.device_type not in _HOST_DEVICES:
        capsule = _bring_to_host(capsule, header.device_type)
        header = _header_of(capsule)
    if header.lanes != 1 or (header.code, header.bits) not in _DATATYPES:
        raise TritonModelException(f"DLPack type code {header.code} of {header.bits} bits has no tensor datatype")
    dtype, shape = dtype_of(_DATATYPES[header.code, header.bits]), tuple(header.shape[: header.ndim])
    if 0 in shape:
        return np.empty(shape, dtype)
    layout = {
        "version": 3,
        "shape": shape,
        "typestr": f"<u{dtype.itemsize}",
        "data": (header.data + header.byte_offset, True),
        "strides": tuple(step * dtype.itemsize for step in header.strides[: header.ndim]) if header.strides else None,
    }
    return np.array(SimpleNamespace(__array_interface__=layout), order="C").view(dtype)


def _header_of(capsule: Any) -> _Header:
    for name, offset in _HEADER_OFFSETS.items():
        if _is_capsule(capsule, name):
            return _Header.from_address(_pointer_in(capsule, name) + offset)
    raise TritonModelException(
        f"from_dlpack needs an unused DLPack capsule or an object with __dlpack__, not this {type(capsule).__name__}"
    )


def _export(source: Any) -> Any:
    if isinstance(source, np.ndarray):
        return to_capsule(source)
    if (device := source.__dlpack_device__()[0]) in _HOST_DEVICES:
        return source.__dlpack__()
    # PyTorch's and CuPy's own copies, which wait for the work that is queued on the tensor.
    for method in ("cpu", "get"):
        if hasattr(source, method):
            return getattr(source, method)().__dlpack__()
    try:
        return source.__dlpack__(dl_device=CPU, copy=True)
    except (TypeError, ValueError, BufferError) as error:
        raise _on_device(device) from error


def _bring_to_host(capsule: Any, device: int) -> Any:
    """A capsule does not say who made it, so a library that the model has imported reads it."""
    for library in ("torch", "cupy"):
        if library in sys.modules:
            # A build of PyTorch without CUDA fails an assertion.
            with contextlib.suppress(AssertionError):
                return _export(sys.modules[library].from_dlpack(capsule))
    raise _on_device(device)


def _on_device(device: int) -> TritonModelException:
    return TritonModelException(
        f"this tensor is on a GPU (DLPack device type {int(device)}), and tensors travel in host memory here: "
        "copy it to the CPU before from_dlpack"
    )

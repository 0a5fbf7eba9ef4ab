"""ONNX Runtime."""

import ctypes
import re
from typing import Any

import numpy as np

from ...runtime.logs import log
from ...schemas.arrays import Array, dtype_of
from ...schemas.config import Config, parameter
from ...schemas.errors import ConfigError, LoadError, invalid, missing_extra
from ...schemas.sequences import server_tensors
from .base import Context
from .declared import Declared, complete_config
from .joined import Arrays, JoinedBackend

try:
    import onnxruntime as ort
except ModuleNotFoundError:
    raise missing_extra("onnxruntime", "cpu") from None

_DATATYPES = {
    **{
        name: name.upper()
        for name in ("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
    },
    "float16": "FP16",
    "float": "FP32",
    "double": "FP64",
    "bfloat16": "BF16",
    "string": "BYTES",
}
_ONNX_BFLOAT16 = 16
_CUDA = "CUDAExecutionProvider"


class OnnxBackend(JoinedBackend):
    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self._session = session = _open_session(config, context)
        inputs = [_declared(node) for node in session.get_inputs()]
        inputs += [_declared(node)._replace(is_optional=True) for node in session.get_overridable_initializers()]
        complete_config(config, inputs, [_declared(node) for node in session.get_outputs()])
        takes, gives = (
            {tensor["data_type"] for tensor in (*config[side], *server_tensors(config, side).values())}
            for side in ("input", "output")
        )
        # The runtime passes BF16 only as its own values, and cannot make such a value of strings.
        self._takes_bfloat16, self._gives_bfloat16 = "TYPE_BF16" in takes, "TYPE_BF16" in gives
        if self._gives_bfloat16 and "TYPE_STRING" in takes:
            raise ConfigError("output", "ONNX Runtime cannot return BF16 from a model that takes strings")

    def run(self, batch: Arrays) -> dict[str, Array]:
        feeds = {
            name: _as_text(name, array) if array.dtype == object else array for name, array in batch.inputs.items()
        }
        if self._gives_bfloat16:
            values = self._session.run_with_ort_values(batch.output_names, {n: _as_value(a) for n, a in feeds.items()})
            arrays = [_as_array(value) for value in values]
        else:
            if self._takes_bfloat16:
                feeds = {name: array if array.dtype == object else _as_value(array) for name, array in feeds.items()}
            arrays: Any = self._session.run(batch.output_names, feeds)
        return dict(zip(batch.output_names, arrays, strict=True))


def _open_session(config: Config, context: Context) -> Any:
    path = context.model_file(config)
    # A model with external weights is a folder.
    path = path / "model.onnx" if path.is_dir() else path
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    threads = parameter(config, "intra_op_thread_count") or "0"
    if not threads.isdecimal():
        raise ConfigError("parameters", f"intra_op_thread_count must be a whole number, not {threads!r}")
    options.intra_op_num_threads = int(threads) or context.threads
    # Threads that spin on after a run take the cores from the gateway and the broker.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Its errors reach the caller, and are logged once, by us.
    options.log_severity_level = 4
    providers: list[Any] = ["CPUExecutionProvider"]
    if context.slot.kind == "GPU" and _CUDA in ort.get_available_providers():
        # The gpu extra brings CUDA and cuDNN as wheels, where the loader does not look.
        ort.preload_dlls()
        providers.insert(0, (_CUDA, {"device_id": context.slot.device}))
    try:
        session = ort.InferenceSession(str(path), options, providers=providers)
    except Exception as error:
        raise LoadError(f"ONNX Runtime cannot load {path}: {error}") from None
    if context.slot.kind == "GPU" and _CUDA not in session.get_providers():
        if not context.slot.may_use_cpu:
            raise missing_extra("a working CUDA provider for onnxruntime", "gpu")
        log.warning("running on the CPU: onnxruntime has no working CUDA provider; install the gpu extra")
    return session


def _declared(node: Any) -> Declared:
    match = re.fullmatch(r"(optional\()?tensor\((\w+)\)\)?", node.type)
    dims = [size if isinstance(size, int) and size >= 0 else -1 for size in node.shape or ()]
    # The runtime reports a scalar and an unknown rank alike.
    return Declared(node.name, _DATATYPES.get(match[2]) if match else None, dims or None, bool(match and match[1]))


def _as_text(name: str, array: Array) -> Array:
    """The runtime takes strings only as `str`."""
    try:
        return np.array([value.decode() for value in array.ravel()], dtype=object).reshape(array.shape)
    except UnicodeDecodeError:
        raise invalid(f"input '{name}' is not UTF-8, which an ONNX string must be") from None


def _as_value(array: Array) -> Any:
    if array.dtype.name == "bfloat16":
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _ONNX_BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(array)


def _as_array(value: Any) -> Array:
    if value.element_type() != _ONNX_BFLOAT16:
        return value.numpy()
    data = ctypes.string_at(value.data_ptr(), 2 * int(np.prod(value.shape())))
    return np.ndarray(value.shape(), dtype_of("BF16"), data)


BACKEND = OnnxBackend

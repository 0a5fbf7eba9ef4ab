"""ONNX Runtime."""

import contextlib
import ctypes
import importlib
import re
from collections import Counter
from typing import Any

import numpy as np

from ....runtime.logs import log
from ....schemas.config.model_config import Config
from ....schemas.config.sequences import model_tensors
from ....schemas.errors import ConfigError
from ....schemas.wire.arrays import Array, dtype_of
from ....schemas.wire.messages import Request
from ...cuda.feeder import DeviceArray, Flight
from ..base import Context
from ..declared import Declared, complete_config
from ..joined import Arrays, JoinedBackend, as_text
from ..on_gpu import GpuBackend
from .operators import selecting_operators_in
from .session import (
    CPU,
    CUDA,
    TENSORRT,
    NoProvider,
    accelerators_in,
    gpu_providers,
    open_on_cpu,
    open_session,
    ort,
    run_options,
    session_options,
    warm_up,
)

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
_DEVICE_TYPE = "cuda"


class OnnxBackend(JoinedBackend):
    """Passes tensors in host memory."""

    def __init__(self, config: Config, context: Context, session: Any) -> None:
        super().__init__(config, context)
        self._session, self._options, self._path = session, run_options(config), context.model_file(config)
        takes, gives = _data_types(config, "input"), _data_types(config, "output")
        # The runtime passes BF16 only as its own values, and cannot make such a value of strings.
        self._takes_bfloat16, self._gives_bfloat16 = "TYPE_BF16" in takes, "TYPE_BF16" in gives
        if self._gives_bfloat16 and "TYPE_STRING" in takes:
            raise ConfigError("output", "ONNX Runtime cannot return BF16 from a model that takes strings")

    def selecting_operators(self) -> set[str]:
        return selecting_operators_in(self._path)

    def run(self, batch: Arrays) -> dict[str, Array]:
        feeds = {name: as_text(name, array) if array.dtype == object else array for name, array in batch.inputs.items()}
        if self._gives_bfloat16:
            values = {name: _as_value(array) for name, array in feeds.items()}
            arrays = map(_as_array, self._session.run_with_ort_values(batch.output_names, values, self._options))
        else:
            if self._takes_bfloat16:
                feeds = {name: array if array.dtype == object else _as_value(array) for name, array in feeds.items()}
            arrays = self._session.run(batch.output_names, feeds, self._options)
        return dict(zip(batch.output_names, arrays, strict=True))


class OnnxOnGpu(GpuBackend):
    """Binds tensors in the GPU's memory. The runtime has its own stream, and returns when that is done."""

    def __init__(self, config: Config, context: Context, session: Any) -> None:
        super().__init__(config, context)
        self._session, self._options, self._path = session, run_options(config), context.model_file(config)
        self._dtypes = {d.name: dtype_of(d.datatype) for d in map(_declared, session.get_outputs()) if d.datatype}

    def selecting_operators(self) -> set[str]:
        return selecting_operators_in(self._path)

    def gather(self, requests: list[Request]) -> Flight:
        flight = super().gather(requests)
        self.gpu.uploads.wait()
        return flight

    def launch(self, flight: Flight) -> dict[str, DeviceArray | Array]:
        binding = self._session.io_binding()
        for name, array in flight.on_device.items():
            kind = _ONNX_BFLOAT16 if array.dtype.name == "bfloat16" else array.dtype.type
            binding.bind_input(name, _DEVICE_TYPE, self.gpu.index, kind, array.shape, array.address)
        for name in flight.output_names:
            # The runtime allocates them, from its arena, since only it knows their shapes.
            binding.bind_output(name, _DEVICE_TYPE, self.gpu.index)
        self._session.run_with_iobinding(binding, self._options)
        return {
            name: DeviceArray(value.data_ptr(), tuple(value.shape()), self._dtypes[name], (value, binding))
            for name, value in zip(flight.output_names, binding.get_outputs(), strict=True)
        }


def load(config: Config, context: Context) -> JoinedBackend:
    session = _open_on_gpu(config, context) if context.slot.kind == "GPU" else None
    is_on_gpu = session is not None
    if session is None:
        if accelerators_in(config):
            log.warning("gpu_execution_accelerator has no effect on this instance, which runs on the CPU")
        session = open_on_cpu(config, context)
    inputs = [_declared(node) for node in session.get_inputs()]
    inputs += [_declared(node)._replace(is_optional=True) for node in session.get_overridable_initializers()]
    complete_config(config, inputs, [_declared(node) for node in session.get_outputs()])
    # Strings cannot be bound.
    has_strings = "TYPE_STRING" in _data_types(config, "input") | _data_types(config, "output")
    return (OnnxOnGpu if is_on_gpu and not has_strings else OnnxBackend)(config, context, session)


def _open_on_gpu(config: Config, context: Context) -> Any:
    """Opens a session on the GPU. None where the model is to run on the CPU instead."""
    providers = [(name, {**own, "device_id": str(context.slot.device)}) for name, own in gpu_providers(config)]
    options = session_options(config, context.threads)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if CUDA in ort.get_available_providers():
        # The extras bring CUDA, cuDNN and TensorRT as wheels, where the loader does not look.
        ort.preload_dlls()
        if TENSORRT in dict(providers):
            with contextlib.suppress(ImportError):
                importlib.import_module("tensorrt")
    try:
        session = open_session(context.model_file(config), options, providers)
    except NoProvider as missing:
        if missing.provider != CUDA:
            raise
        context.fall_back_to_cpu(missing)
        return None
    if on_cpu := operators_on_cpu(session):
        log.warning("some operators run on the CPU, as those on shapes always do", operators=on_cpu)
    return session


def operators_on_cpu(session: Any) -> dict[str, int]:
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == CPU]
    return dict(Counter(node.op_type for part in parts for node in part.get_nodes()))


def _data_types(config: Config, side: str) -> set[str]:
    return {tensor["data_type"] for tensor in model_tensors(config, side).values()}


def _declared(node: Any) -> Declared:
    match = re.fullmatch(r"(optional\()?tensor\((\w+)\)\)?", node.type)
    dims = [size if isinstance(size, int) and size >= 0 else -1 for size in node.shape or ()]
    # The runtime reports a scalar and an unknown rank alike.
    return Declared(node.name, _DATATYPES.get(match[2]) if match else None, dims or None, bool(match and match[1]))


def _as_value(array: Array) -> Any:
    if array.dtype.name == "bfloat16":
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _ONNX_BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(array)


def _as_array(value: Any) -> Array:
    if value.element_type() != _ONNX_BFLOAT16:
        return value.numpy()
    data = ctypes.string_at(value.data_ptr(), 2 * int(np.prod(value.shape())))
    return np.ndarray(value.shape(), dtype_of("BF16"), data)


# In a template, so that instances share the result.
warm_up()
BACKEND = load

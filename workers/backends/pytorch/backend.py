"""PyTorch: TorchScript, and the files of torch.export and AOTInductor."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from ....runtime.process import keep_freed_memory
from ....schemas.config.model_config import Config, model_dims, parameter
from ....schemas.config.sequences import model_tensors
from ....schemas.errors import missing_extra
from ....schemas.wire.arrays import Array, datatype_of, dtype_of
from ....schemas.wire.tensor import Tensor
from ...cuda.feeder import DeviceArray, Flight
from ...shared_weights import open_shared
from ..base import Context
from ..joined import Arrays, JoinedBackend, as_text
from ..on_gpu import GpuBackend
from ..settings import switch, whole_number
from .programs import DATATYPES, open_program, torch

_TORCH_TYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}
_AFTER_TRACEBACK = re.compile(r".*Traceback of TorchScript.*\n[\w.]*(?:Error|Exception): (.*)", re.DOTALL)
_JIT_SWITCHES = {
    "ENABLE_JIT_EXECUTOR": "_jit_set_profiling_executor",
    "ENABLE_JIT_PROFILING": "_jit_set_profiling_mode",
    "ENABLE_TENSOR_FUSER": "_jit_set_texpr_fuser_enabled",
}


def _share(weights: list[Any], context: Context) -> None:
    """Swaps weights for a mapped copy, where that is equal. A model that writes to one gets pages of its own."""

    def swap(folder: Path) -> None:
        for own, copy in zip(weights, torch.load(folder / "weights", mmap=True, weights_only=True), strict=True):
            if (own.dtype, own.stride()) == (copy.dtype, copy.stride()) and torch.equal(own, copy):
                own.data = copy

    def write(folder: Path) -> None:
        torch.save([own.detach() for own in weights], folder / "weights")

    if weights:
        open_shared(context.version_folder, [torch.__version__, [list(own.shape) for own in weights]], write, swap)


class _Module:
    """The model, with its settings."""

    def __init__(self, config: Config, context: Context, device: Any) -> None:
        torch.set_num_threads(whole_number(config, "INTRA_OP_THREAD_COUNT") or context.threads)
        if (threads := whole_number(config, "INTER_OP_THREAD_COUNT")) and threads != torch.get_num_interop_threads():
            torch.set_num_interop_threads(threads)
        torch.backends.cudnn.enabled = not switch(config, "DISABLE_CUDNN", False)
        torch._C._set_graph_executor_optimize(not switch(config, "DISABLE_OPTIMIZED_EXECUTION", False))
        for name, setter in _JIT_SWITCHES.items():
            if parameter(config, name) is not None:
                getattr(torch._C, setter)(switch(config, name, True))
        self._mode = torch.inference_mode if switch(config, "INFERENCE_MODE", True) else torch.no_grad
        self._config, self.program = config, open_program(context.model_file(config), config, device)
        self._outputs = model_tensors(config, "output")
        if context.has_peers:
            _share([w for w in self.program.weights if w.is_cpu and w.layout == torch.strided], context)

    def call(self, inputs: dict[str, Any], output_names: list[str]) -> dict[str, Any]:
        """Runs the model. Each output is a row-major tensor, or an array of strings."""
        with self._mode():
            try:
                results = self.program.call(inputs)
            except (RuntimeError, torch.jit.Error) as error:
                # TorchScript puts its traceback first. The log keeps that.
                if cause := _AFTER_TRACEBACK.match(str(error)):
                    raise RuntimeError(cause[1].strip()) from error
                raise
            return {name: self._checked(name, results[name]) for name in output_names}

    def _checked(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            dims = model_dims(self._config, self._outputs[name])
            return np.array(value, dtype=object).reshape(dims if dims.count(-1) == 1 else -1)
        if not isinstance(value, torch.Tensor) or value.dtype not in DATATYPES:
            raise TypeError(f"output '{name}' is {getattr(value, 'dtype', type(value).__name__)}, which cannot be sent")
        return value.detach().contiguous()


def _from_host(name: str, array: Array) -> Any:
    if array.dtype == object:
        return as_text(name, array).ravel().tolist()
    # PyTorch does not know numpy's BF16.
    is_bfloat16 = datatype_of(array.dtype) == "BF16"
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)


def _to_host(value: Any) -> Array:
    if isinstance(value, np.ndarray):
        return value
    if value.dtype == torch.bfloat16:
        return value.cpu().view(torch.int16).numpy().view(dtype_of("BF16"))
    return value.cpu().numpy()


class PytorchBackend(JoinedBackend):
    may_keep_state = True

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        # The page faults for its activations would take a fifth of a ResNet's time.
        keep_freed_memory(1 << 30)
        self._module = _Module(config, context, None if context.slot.kind == "MODEL" else torch.device("cpu"))

    def selecting_operators(self) -> set[str]:
        return set(self._module.program.selecting_operators)

    def assemble(self, parts: list[Tensor], shape: tuple[int, ...]) -> Array:
        """Concatenates one input into a copy, since a model may write to its inputs."""
        if parts[0].datatype == "BYTES":
            return super().assemble(parts, shape)
        return np.ndarray(shape, dtype_of(parts[0].datatype), bytearray().join([part.data for part in parts]))

    def run(self, batch: Arrays) -> dict[str, Array]:
        inputs = {name: _from_host(name, array) for name, array in batch.inputs.items()}
        return {name: _to_host(value) for name, value in self._module.call(inputs, batch.output_names).items()}


class _Bytes:
    """Shows GPU memory to PyTorch. A tensor that is made of it keeps the memory from being reused."""

    def __init__(self, array: DeviceArray) -> None:
        self._array = array
        layout = {"shape": (array.nbytes,), "typestr": "|u1", "data": (array.address, False)}
        self.__cuda_array_interface__ = {"version": 2, **layout}


class PytorchOnGpu(GpuBackend):
    may_keep_state = True

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self._device = torch.device("cuda", self.gpu.index)
        torch.cuda.set_device(self._device)
        torch.cuda.set_stream(torch.cuda.ExternalStream(self.gpu.compute.handle, self._device))
        self._module = _Module(config, context, self._device)
        self._empties_cache = switch(config, "ENABLE_CACHE_CLEANING", False)

    def selecting_operators(self) -> set[str]:
        return set(self._module.program.selecting_operators)

    def launch(self, flight: Flight) -> dict[str, DeviceArray | Array]:
        inputs = {
            name: self._view(flight.on_device[name]) if name in flight.on_device else _from_host(name, array)
            for name, array in flight.inputs.items()
        }
        return {name: _located(value) for name, value in self._module.call(inputs, flight.output_names).items()}

    def _view(self, array: DeviceArray) -> Any:
        dtype = _TORCH_TYPES[datatype_of(array.dtype)]
        if not array.nbytes:
            return torch.empty(array.shape, dtype=dtype, device=self._device)
        return torch.as_tensor(_Bytes(array), device=self._device).view(dtype).view(array.shape)

    def wait(self, produced: Flight) -> dict[str, Array]:
        outputs = super().wait(produced)
        if self._empties_cache:
            torch.cuda.empty_cache()
        return outputs

    def free_memory(self) -> None:
        super().free_memory()
        torch.cuda.empty_cache()


def _located(value: Any) -> DeviceArray | Array:
    if isinstance(value, np.ndarray) or not value.is_cuda:
        return _to_host(value)
    return DeviceArray(value.data_ptr(), tuple(value.shape), dtype_of(DATATYPES[value.dtype]), value)


def load(config: Config, context: Context) -> JoinedBackend:
    if context.slot.kind == "GPU":
        if torch.cuda.is_available():
            return PytorchOnGpu(config, context)
        what = f"a PyTorch that can use CUDA here, which {torch.__version__} cannot"
        context.fall_back_to_cpu(missing_extra(what, "torch"))
    return PytorchBackend(config, context)


BACKEND = load

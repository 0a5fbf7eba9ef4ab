"""Opens a TensorRT engine, and reads its tensors and profiles."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ....schemas.config.model_config import Config
from ....schemas.errors import LoadError
from .build import build_plan
from .cache import cache_key, cached
from .config import Port
from .library import failure, start, trt
from .profiles import Profile, Range
from .recipe import Recipe

if TYPE_CHECKING:
    from ...cuda.driver import Gpu

_DATATYPES = {
    "FLOAT": "FP32",
    "HALF": "FP16",
    **{name: name for name in ("BF16", "BOOL", "INT8", "UINT8", "INT32", "INT64")},
}
# What TensorRT's words mean. The first that matches is taken.
_CAUSES = {
    r"incompatible device|compute capability|not compatible with this hardware": "was built for another GPU",
    r"version of TensorRT|version tag|newer plan file|older TensorRT": "was built by another version of TensorRT",
    r"platform.specific tag": "was built for another operating system or processor",
    r"magic ?tag": "is not a TensorRT plan, or was built by another version of TensorRT",
    r"plugin": "needs a plugin that TensorRT does not come with",
}


class Engine:
    def __init__(self, path: Path, config: Config, gpu: "Gpu") -> None:
        self._path, self._gpu = path, gpu
        self._runtime = start(trt.Runtime)
        # A version-compatible plan brings its own runtime. A repository is trusted with code anyway.
        self._runtime.engine_host_code_allowed = True
        self.is_built_here = path.suffix == ".onnx"
        if self.is_built_here:
            recipe = Recipe.of(config)
            key = cache_key(path, recipe, gpu.name, gpu.compute_capability, trt.__version__)
            self.native = cached(key, lambda: build_plan(path, recipe), self._load)
        else:
            self.native = self._load(path.read_bytes())
        self.profile_count: int = self.native.num_optimization_profiles
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        for name in map(self.native.get_tensor_name, range(self.native.num_io_tensors)):
            is_input = self.native.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            (self.inputs if is_input else self.outputs).append(self._port(name))

    def profile(self, number: int) -> Profile:
        for port in (*self.inputs, *self.outputs):
            if (layout := self.native.get_tensor_format(port.name, number)) != trt.TensorFormat.LINEAR:
                raise LoadError(
                    f"the engine's {port.name!r} has the format {layout.name}; build it with linear inputs and outputs"
                )
        return Profile(number, {port.name: self._range(port, number) for port in self.inputs})

    def _load(self, plan: bytes) -> Any:
        if not plan:
            raise LoadError(f"{self._path} is empty")
        if (native := self._runtime.deserialize_cuda_engine(plan)) is not None:
            return native
        if self.is_built_here:
            raise failure(f"load the engine that it built from {self._path}", LoadError)
        error = failure("load it", LoadError)
        if isinstance(error, MemoryError):
            raise error
        cause = next((c for words, c in _CAUSES.items() if re.search(words, str(error), re.I)), "cannot be loaded")
        raise LoadError(
            f"{self._path} {cause}. This worker has TensorRT {trt.__version__} and {self._gpu.name} (compute "
            f"capability {self._gpu.compute_capability}): build the plan with those, or give model.onnx in its place. "
            f"{error}"
        )

    def _port(self, name: str) -> Port:
        native = self.native
        if (kind := native.get_tensor_dtype(name).name) not in _DATATYPES:
            raise LoadError(f"the engine's {name!r} has the type {kind}, which no request or response can carry")
        is_on_host = native.get_tensor_location(name) == trt.TensorLocation.HOST
        dims = tuple(native.get_tensor_shape(name))
        return Port(name, _DATATYPES[kind], dims, native.is_shape_inference_io(name), is_on_host)

    def _range(self, port: Port, number: int) -> Range:
        if port.is_shape_tensor:
            try:
                # The bindings take these in the opposite order to that of their documentation.
                bounds = self.native.get_tensor_profile_values(number, port.name)
            except TypeError:
                bounds = self.native.get_tensor_profile_values(port.name, number)
        elif -1 in port.dims:
            bounds = self.native.get_tensor_profile_shape(port.name, number)
        else:
            bounds = [port.dims] * 3
        if len(bounds) != 3:
            raise LoadError(f"the engine's profile {number} gives no range for {port.name!r}")
        return Range(*map(tuple, bounds))

"""Queues a batch on one of an engine's execution contexts."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ....schemas.errors import LoadError, invalid
from ....schemas.wire.arrays import Array, dtype_of
from ...cuda.feeder import DeviceArray, Feeder, Flight
from .config import Port
from .engine import Engine
from .library import failure, take_errors, trt
from .profiles import Sizes

if TYPE_CHECKING:
    from ...cuda.driver import Event

_BYTE = np.dtype(np.uint8)


class Lane:
    """A context that stays on one profile, because to change that makes the next run slow."""

    def __init__(self, engine: Engine, profile: int, feeder: Feeder, scratch: DeviceArray) -> None:
        self._engine, self._feeder, self._scratch = engine, feeder, scratch
        self._stream = feeder.gpu.compute
        context = self._context = engine.native.create_execution_context(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        if context is None:
            raise failure("make an execution context", LoadError)
        try:
            is_set = context.set_optimization_profile_async(profile, self._stream.handle)
        except RuntimeError:
            is_set = False
        if not is_set:
            raise failure(f"use profile {profile}", LoadError)
        context.set_device_memory(scratch.address, scratch.nbytes)
        self._takes_shape_tensors = any(port.is_shape_tensor for port in engine.inputs)
        self._shapes: dict[str, Sizes] = {}
        self._allocators: dict[str, _Allocator] = {}
        self._done: Event = self._stream.mark()

    def launch(self, flight: Flight) -> dict[str, DeviceArray | Array]:
        # NVIDIA does not promise that a context may be changed while its work is queued.
        self._done.wait()
        take_errors()
        for port in self._engine.inputs:
            self._bind_input(port, flight)
        # Each output needs memory, wanted or not. Shape tensors get theirs first: working out shapes writes to them.
        outputs = {
            port.name: self._bind_output(port, port.dims) for port in self._engine.outputs if -1 not in port.dims
        }
        flight.keep(outputs)
        varying = [port for port in self._engine.outputs if -1 in port.dims]
        if self._takes_shape_tensors:
            self._infer_shapes()
        for port in varying:
            if (shape := self._output_shape(port.name)) is not None:
                outputs[port.name] = self._bind_output(port, shape)
        for allocator in self._allocators.values():
            allocator.begin(flight)
        try:
            is_queued = self._context.execute_async_v3(self._stream.handle)
        finally:
            allotted = {name: allocator.end() for name, allocator in self._allocators.items()}
            self._done = self._stream.mark()
        for _, _, error in allotted.values():
            if error:
                raise error
        if not is_queued:
            raise failure("run the batch")
        for port in varying:
            if port.name in allotted:
                address, shape, _ = allotted[port.name]
                if shape is None:
                    raise failure(f"tell the shape of output {port.name!r}")
                outputs[port.name] = DeviceArray(address, shape, dtype_of(port.datatype), None)
        return {name: outputs[name] for name in flight.output_names}

    def _bind_input(self, port: Port, flight: Flight) -> None:
        array = flight.inputs[port.name]
        if -1 in port.dims and self._shapes.get(port.name) != array.shape:
            self._shapes.pop(port.name, None)
            if not self._context.set_input_shape(port.name, array.shape):
                raise invalid(f"the engine refuses shape {list(array.shape)} for '{port.name}': {take_errors()}")
            self._shapes[port.name] = array.shape
        self._bind(port.name, array if port.is_on_host else flight.on_device[port.name])

    def _bind_output(self, port: Port, shape: Sizes) -> DeviceArray | Array:
        make = self._feeder.pinned_array if port.is_on_host else self._feeder.device_array
        memory = make(shape, dtype_of(port.datatype))
        self._bind(port.name, memory)
        return memory

    def _bind(self, name: str, memory: DeviceArray | Array) -> None:
        address = memory.address if isinstance(memory, DeviceArray) else memory.ctypes.data
        if not self._context.set_tensor_address(name, address):
            raise failure(f"bind {name!r}")

    def _infer_shapes(self) -> None:
        """Has the context infer shapes. It cannot see that a shape tensor's values have changed at the same address."""
        try:
            self._context.infer_shapes()
        except RuntimeError:
            raise _mismatch() from None

    def _output_shape(self, name: str) -> Sizes | None:
        """An output's shape, or None where it depends on the data. That output has an allocator from then on."""
        if name in self._allocators:
            return None
        try:
            shape = tuple(self._context.get_tensor_shape(name))
        except ValueError:
            # The bindings' Dims of rank -1, which stands for an error, has no length.
            raise _mismatch() from None
        if not shape:
            raise _mismatch()
        if min(shape) >= 0:
            return shape
        allocator = _Allocator(self._feeder)
        if not self._context.set_output_allocator(name, allocator):
            raise failure(f"allocate {name!r}")
        self._allocators[name] = allocator
        return None


def _mismatch() -> Exception:
    return invalid(f"the shapes of the inputs do not go together: {take_errors()}")


class _Allocator(trt.IOutputAllocator):
    """TensorRT asks it for an output's memory, and tells it the shape, before `execute_async_v3` returns."""

    def __init__(self, feeder: Feeder) -> None:
        trt.IOutputAllocator.__init__(self)
        self._feeder = feeder
        self.begin(None)

    def begin(self, flight: Any) -> None:
        self._flight, self._address = flight, 0
        self._shape: Sizes | None = None
        self._error: Exception | None = None

    def end(self) -> tuple[int, Sizes | None, Exception | None]:
        result = self._address, self._shape, self._error
        self.begin(None)
        return result

    def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
        try:
            block = self._feeder.device_array((size + alignment,), _BYTE)
        except Exception as error:
            # The bindings would only print it.
            self._error = error
            return 0
        self._flight.keep(block)
        self._address = block.address + -block.address % max(1, alignment)
        return self._address

    def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
        return self.reallocate_output(name, memory, size, alignment)

    def notify_shape(self, name: str, shape: Any) -> None:
        self._shape = tuple(shape)

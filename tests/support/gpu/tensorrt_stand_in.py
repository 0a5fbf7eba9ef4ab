"""Stands in for the `tensorrt` module, on lazy_gpu.py's memory and streams, for a few ONNX operators.

It keeps the rules that NVIDIA documents for a context, and is as late as a stream may be: work runs only once
something waits for it. So memory that is reused too early gives wrong answers.
"""

import ctypes
import enum
import pickle
from math import prod
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

__version__ = "10.16.0.0"
DataType = enum.Enum("DataType", {"FLOAT": 1, "INT32": 6, "INT64": 7, "BOOL": 9, "HALF": 10, "FP8": 17})
TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
TensorLocation = enum.Enum("TensorLocation", "DEVICE HOST")
TensorFormat = enum.Enum("TensorFormat", "LINEAR CHW4")
ExecutionContextAllocationStrategy = enum.Enum("ExecutionContextAllocationStrategy", "USER_MANAGED")
NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": 1})
_OPERATORS = {
    "Add": lambda a, b: a + b,
    "Neg": lambda a: -a,
    "Reshape": lambda a, shape: a.reshape(shape.tolist()),
    "NonZero": lambda a: np.stack(a.nonzero()),
}
_logger = []


def view(address, shape, dtype):
    return np.ndarray(shape, dtype, (ctypes.c_char * (prod(shape) * np.dtype(dtype).itemsize)).from_address(address))


class ILogger:
    Severity = enum.Enum("Severity", "INTERNAL_ERROR ERROR WARNING")


class IOutputAllocator: ...


def init_libnvinfer_plugins(logger, namespace):
    _logger[:] = [logger]


def complain(message):
    _logger[0].log(ILogger.Severity.ERROR, message)


def _tensors(graph):
    shape_tensors = {node.input[1] for node in graph.node if node.op_type == "Reshape"}
    return {
        value.name: SimpleNamespace(
            name=value.name,
            shape=tuple(dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim),
            kind=value.type.tensor_type.elem_type,
            dtype=onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type),
            is_shape_tensor=value.name in shape_tensors,
            is_input=value in graph.input,
        )
        for value in (*graph.input, *graph.output)
    }


class OnnxParser:
    num_errors = 0

    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, path):
        try:
            graph = onnx.load_from_string(Path(path).read_bytes()).graph
        except Exception as error:
            return complain(str(error))
        inputs = [tensor for tensor in _tensors(graph).values() if tensor.is_input]
        vars(self._network).update(graph=graph, num_inputs=len(inputs), get_input=inputs.__getitem__)
        return True


class _Profile(dict):
    def set_shape(self, name, *bounds):
        self[name] = bounds

    set_shape_input = set_shape


class _Settings(list):
    def add_optimization_profile(self, profile):
        self.append(dict(profile))
        return len(self) - 1


class Builder:
    create_builder_config, create_optimization_profile = _Settings, _Profile

    def __init__(self, logger): ...

    def create_network(self, flags):
        return SimpleNamespace()

    def build_serialized_network(self, network, settings):
        return b"plan" + pickle.dumps((network.graph, list(settings)))


class Runtime:
    def __init__(self, logger): ...

    def deserialize_cuda_engine(self, plan):
        return Engine(*pickle.loads(plan[4:])) if plan[:4] == b"plan" else complain("header.magicTag is wrong")


class Engine:
    def __init__(self, graph, profiles):
        self.graph, self.profiles, self.tensors = graph, profiles, _tensors(graph)
        self.num_optimization_profiles, self.num_io_tensors = len(profiles), len(self.tensors)
        self.get_tensor_name = list(self.tensors).__getitem__

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if self.tensors[name].is_input else TensorIOMode.OUTPUT

    def get_tensor_location(self, name):
        return TensorLocation.HOST if self.is_shape_inference_io(name) else TensorLocation.DEVICE

    def get_tensor_format(self, name, profile):
        return TensorFormat.LINEAR

    def get_tensor_dtype(self, name):
        return DataType(self.tensors[name].kind)

    def get_tensor_shape(self, name):
        return self.tensors[name].shape

    def is_shape_inference_io(self, name):
        return self.tensors[name].is_shape_tensor

    def get_tensor_profile_shape(self, name, profile):
        return self.profiles[profile][name]

    def get_tensor_profile_values(self, profile, name):
        return self.profiles[profile][name]

    def get_device_memory_size_for_profile_v2(self, profile):
        return 1000 * (1 + profile)

    def create_execution_context(self, strategy):
        return Context(self)


class Context:
    def __init__(self, engine):
        self.engine, self.profile, self.is_busy = engine, 0, False
        self.shapes = {name: t.shape for name, t in engine.tensors.items() if t.is_input and -1 not in t.shape}
        self.addresses, self.allocators = {}, {}

    def set_optimization_profile_async(self, profile, stream):
        self.profile = profile
        return True

    def set_device_memory(self, address, size):
        assert size >= self.engine.get_device_memory_size_for_profile_v2(self.profile)

    def set_input_shape(self, name, shape):
        assert not self.is_busy
        least, _, most = self.engine.profiles[self.profile][name]
        self.shapes[name] = shape
        return all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True))

    def set_tensor_address(self, name, address):
        assert not self.is_busy and address and address % 256 == 0
        self.addresses[name] = address
        return True

    def set_output_allocator(self, name, allocator):
        self.allocators[name] = allocator
        return True

    def infer_shapes(self):
        return []

    def get_tensor_shape(self, name):
        if any(node.op_type == "NonZero" and name in node.output for node in self.engine.graph.node):
            return self.engine.tensors[name].shape
        try:
            return self.compute(self.blank)[name].shape
        except ValueError as error:
            complain(str(error))
            raise ValueError("__len__() should return >= 0") from None

    def blank(self, tensor):
        return self.read(tensor) if tensor.is_shape_tensor else np.zeros(self.shapes[tensor.name], tensor.dtype)

    def read(self, tensor):
        return view(self.addresses[tensor.name], self.shapes[tensor.name], tensor.dtype)

    def compute(self, read):
        values = {name: read(tensor) for name, tensor in self.engine.tensors.items() if tensor.is_input}
        for node in self.engine.graph.node:
            values[node.output[0]] = _OPERATORS[node.op_type](*[values[name] for name in node.input])
        return {output.name: values[output.name] for output in self.engine.graph.output}

    def write(self):
        for name, array in self.compute(self.read).items():
            if allocator := self.allocators.get(name):
                self.addresses[name] = allocator.reallocate_output_async(name, 0, max(1, array.nbytes), 512, 1)
                if not self.addresses[name]:
                    return False
                allocator.notify_shape(name, array.shape)
            self.store(self.addresses[name], array)
        self.is_busy = False
        return True

    def store(self, address, array):
        view(address, array.shape, array.dtype)[...] = array

    def execute_async_v3(self, stream):
        if self.allocators:
            stream.wait()
            return self.write()
        self.is_busy = True
        stream.queued.append(self.write)
        return True

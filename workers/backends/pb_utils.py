"""What a model.py imports as `triton_python_backend_utils`. Names and arguments are Triton's."""

import json
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from ...runtime.logs import log
from ...schemas import tensor as wire
from ...schemas.arrays import Array, datatype_of, dtype_of, join_elements, to_array
from ...schemas.config import Config, blank_batching, blank_tensor, data_type_of
from ...schemas.messages import Request

# In the order of Triton's DataType enumeration, which starts at 1.
_NUMBERED = ("BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64")
_NUMBERED += ("FP16", "FP32", "FP64", "BYTES", "BF16")
# Triton gives these their own accessors, and keeps them out of `parameters()`.
_RESERVED_PARAMETERS = ("timeout", "priority", "sequence_id", "sequence_start", "sequence_end")

TRITON_STRING_TO_NUMPY = {data_type_of(name): dtype_of(name).type for name in _NUMBERED[:-1]}
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class _ErrorCode(IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = _ErrorCode

    def __init__(self, message: str, code: int = _ErrorCode.INTERNAL) -> None:
        self._message, self._code = str(message), _ErrorCode(code)

    def message(self) -> str:
        return self._message

    def code(self) -> _ErrorCode:
        return self._code


class Tensor:
    __slots__ = ("_array", "_name")

    def __init__(self, name: str, array: Array) -> None:
        if not isinstance(array, np.ndarray):
            if not isinstance(array, np.generic):
                raise TypeError(f"tensor {name!r} needs a numpy array, not {type(array).__name__}")
            array = np.asarray(array)
        self._name, self._array = name, array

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


class ReceivedRequest:
    """One of the requests that `execute` is given."""

    __slots__ = ("_inputs", "_request")

    def __init__(self, request: Request) -> None:
        self._request = request
        # Copies, because models write into their inputs and a failed batch is run again.
        self._inputs = [Tensor(tensor.name, to_array(tensor, writable=True)) for tensor in request.inputs]

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def request_id(self) -> str:
        return str(self._request.id)

    def requested_output_names(self) -> list[str]:
        return list(self._request.outputs)

    def parameters(self) -> str:
        given = self._request.parameters
        return json.dumps({name: value for name, value in given.items() if name not in _RESERVED_PARAMETERS})

    def timeout(self) -> int:
        return int(self._request.parameters.get("timeout", 0))

    def correlation_id(self) -> Any:
        return self._request.parameters.get("sequence_id", 0)

    def flags(self) -> int:
        given = self._request.parameters
        start = TRITONSERVER_REQUEST_FLAG_SEQUENCE_START if given.get("sequence_start") else 0
        return start | (TRITONSERVER_REQUEST_FLAG_SEQUENCE_END if given.get("sequence_end") else 0)

    def is_cancelled(self) -> bool:
        return self._request.is_abandoned


class InferenceResponse:
    __slots__ = ("_error", "_outputs", "_parameters")

    def __init__(
        self,
        output_tensors: Sequence[Tensor] = (),
        error: TritonError | str | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        self._outputs = output_tensors
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)
        self._parameters = parameters

    def output_tensors(self) -> Sequence[Tensor]:
        return self._outputs

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters or {})


class Logger:
    VERBOSE, INFO, WARNING, ERROR = 10, 20, 30, 40

    @staticmethod
    def log(message: str, level: int = INFO) -> None:
        log.log(level, str(message))

    @staticmethod
    def log_verbose(message: str) -> None:
        log.debug(str(message))

    @staticmethod
    def log_info(message: str) -> None:
        log.info(str(message))

    @staticmethod
    def log_warn(message: str) -> None:
        log.warning(str(message))

    @staticmethod
    def log_error(message: str) -> None:
        log.error(str(message))


class ModelConfig:
    """What `auto_complete_config` is given. It may add to the written configuration, but not contradict it."""

    def __init__(self, model_config: str) -> None:
        self._config: Config = json.loads(model_config)

    def as_dict(self) -> Config:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        written = self._config["max_batch_size"]
        if written > max_batch_size:
            raise ValueError(f"config.pbtxt has max_batch_size {written}, but the model allows {max_batch_size}")
        self._config["max_batch_size"] = written or max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._config:
            raise ValueError("config.pbtxt has sequence_batching, but the model asks for dynamic batching")
        self._config.setdefault("dynamic_batching", blank_batching())

    def set_model_transaction_policy(self, transaction_policy_dict: Config) -> None:
        self._config["model_transaction_policy"] = transaction_policy_dict

    def add_input(self, input: Config) -> None:
        self._add("input", input)

    def add_output(self, output: Config) -> None:
        self._add("output", output)

    def _add(self, side: str, tensor: Config) -> None:
        if missing := {"name", "data_type", "dims"} - tensor.keys():
            raise ValueError(f"{side} {tensor} lacks {sorted(missing)}")
        tensor = {**tensor, "dims": list(tensor["dims"])}
        written = _named(self._config[side], tensor["name"])
        if written is None:
            self._config[side].append(blank_tensor(side, tensor["name"]) | tensor)
            return
        for field, unset in (("data_type", "TYPE_INVALID"), ("dims", [])):
            if written[field] not in (unset, tensor[field]):
                raise ValueError(f"{side} {tensor['name']!r} has {field} {written[field]}, not {tensor[field]}")
        written.update(tensor)


def _named(entries: list[Config], name: str) -> Config | None:
    return next((entry for entry in entries if entry["name"] == name), None)


def get_input_tensor_by_name(inference_request: ReceivedRequest, name: str) -> Tensor | None:
    for tensor in inference_request.inputs():
        if tensor.name() == name:
            return tensor
    return None


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_response.output_tensors() if tensor.name() == name), None)


def get_input_config_by_name(model_config: Config, name: str) -> Config | None:
    return _named(model_config.get("input", []), name)


def get_output_config_by_name(model_config: Config, name: str) -> Config | None:
    return _named(model_config.get("output", []), name)


def using_decoupled_model_transaction_policy(model_config: Config) -> bool:
    return model_config.get("model_transaction_policy", {}).get("decoupled", False)


def triton_string_to_numpy(triton_type_string: str) -> type:
    return dtype_of("BF16").type if triton_type_string == "TYPE_BF16" else TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type:
    return dtype_of(_NUMBERED[data_type - 1]).type


def numpy_to_triton_type(data_type: Any) -> int:
    return _NUMBERED.index(datatype_of(np.dtype(data_type))) + 1


def serialize_byte_tensor(input_tensor: Array) -> bytes:
    return join_elements(input_tensor)


def deserialize_bytes_tensor(encoded_tensor: bytes) -> Array:
    return np.array(wire.split_strings(encoded_tensor), dtype=object)


def __getattr__(name: str) -> Any:
    raise AttributeError(f"triton_python_backend_utils.{name} is not supported by inferfleet")

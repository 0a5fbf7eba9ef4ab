"""What a model.py imports as `triton_python_backend_utils`. Names and arguments are Triton's."""
# ruff: noqa: F401, F403

from typing import Any

from .config import (
    ModelConfig,
    get_input_config_by_name,
    get_output_config_by_name,
    using_decoupled_model_transaction_policy,
)
from .errors import TritonError, TritonModelException
from .exchange import *
from .folder import get_model_dir
from .logger import Logger
from .metrics import Metric, MetricFamily
from .tensors import (
    TRITON_STRING_TO_NUMPY,
    Tensor,
    deserialize_bytes_tensor,
    numpy_to_triton_type,
    serialize_byte_tensor,
    triton_string_to_numpy,
    triton_to_numpy_type,
)


def __getattr__(name: str) -> Any:
    raise AttributeError(f"triton_python_backend_utils.{name} is not supported by inferfleet")

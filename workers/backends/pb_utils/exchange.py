"""Everything about requests and responses."""

from .requests import (
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_END,
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_START,
    ReceivedRequest,
    get_input_tensor_by_name,
)
from .responses import InferenceResponse, get_output_tensor_by_name

__all__ = [
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_END",
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_START",
    "InferenceResponse",
    "ReceivedRequest",
    "get_input_tensor_by_name",
    "get_output_tensor_by_name",
]

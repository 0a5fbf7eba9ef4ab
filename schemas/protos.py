"""Triton's protobuf messages, without the client that ships them."""

import functools
import importlib
import importlib.util
import sys
import threading
from typing import Any

_PACKAGE = "tritonclient.grpc"
_swapping = threading.Lock()


@functools.cache
def triton_protos(module: str) -> Any:
    """Imports `service_pb2` or `model_config_pb2` without their package's __init__, which brings in grpc and numpy."""
    with _swapping:
        if _PACKAGE in sys.modules:
            return importlib.import_module(f"{_PACKAGE}.{module}")
        spec = importlib.util.find_spec(_PACKAGE)
        assert spec
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
        try:
            return importlib.import_module(f"{_PACKAGE}.{module}")
        finally:
            # A copy, since another thread may be importing.
            for name in [name for name in sys.modules.copy() if name.startswith(_PACKAGE)]:
                del sys.modules[name]

"""Triton's protobuf messages, without the client that ships them."""

import importlib
import importlib.util
import sys
from typing import Any


def _load() -> Any:
    # The package's own __init__ brings in numpy and a JSON library, which would double what gRPC costs a gateway.
    package = "tritonclient.grpc"
    if package in sys.modules:
        return importlib.import_module(f"{package}.service_pb2")
    spec = importlib.util.find_spec(package)
    assert spec
    sys.modules[package] = importlib.util.module_from_spec(spec)
    try:
        return importlib.import_module(f"{package}.service_pb2")
    finally:
        for name in [name for name in sys.modules if name.startswith(package)]:
            del sys.modules[name]


pb: Any = _load()

"""Backends. Each is imported only in the process of an instance that uses it."""

import importlib

from ...schemas.errors import ConfigError
from .base import Backend

_MODULES = {"onnxruntime": ".onnx", "python": ".python"}
BACKENDS = tuple(_MODULES)


def backend_class(name: str) -> type[Backend]:
    if name not in _MODULES:
        raise ConfigError("backend", f"{name!r} is not supported; the backends are {' and '.join(_MODULES)}")
    return importlib.import_module(_MODULES[name], __name__).BACKEND

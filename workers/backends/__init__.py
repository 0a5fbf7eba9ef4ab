"""Backends. Each is imported only in the process of an instance that uses it."""

import importlib

from ...schemas.config import Config, is_ensemble
from ...schemas.errors import ConfigError
from .base import Backend

_MODULES = {"onnxruntime": ".onnx", "python": ".python"}
BACKENDS = tuple(_MODULES)


def backend_class(config: Config) -> type[Backend]:
    name = config["backend"]
    if name not in _MODULES and not is_ensemble(config):
        raise ConfigError("backend", f"{name!r} is not supported; the backends are {' and '.join(_MODULES)}")
    return importlib.import_module(".ensemble" if is_ensemble(config) else _MODULES[name], __name__).BACKEND

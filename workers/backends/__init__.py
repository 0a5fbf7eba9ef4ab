"""Backends. Each is imported only in the process of an instance that uses it."""

import importlib
from typing import TYPE_CHECKING

from ...schemas.config import Config, is_ensemble
from ...schemas.errors import ConfigError, LoadError
from ...schemas.formats import FORMATS
from .base import Backend

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

# Where the module is not named after its backend.
_MODULES = {"onnxruntime": "onnx"}


def backend_class(config: Config) -> type[Backend]:
    name = "ensemble" if is_ensemble(config) else config["backend"]
    if name in FORMATS or is_ensemble(config):
        return importlib.import_module(f".{_MODULES.get(name, name)}", __name__).BACKEND
    if why := why_unsupported(name):
        raise ConfigError("backend", why)
    entry = _plugins()[name]
    found = entry.load()
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise LoadError(f"the backend {name!r} is {entry.value}, which is not a subclass of JoinedBackend")
    return found


def why_unsupported(name: str) -> str:
    if name in FORMATS or name in (installed := _plugins().names):
        return ""
    return f"the backend {name!r} is not supported; the backends are {', '.join(sorted({*FORMATS, *installed}))}"


def _plugins() -> "EntryPoints":
    from importlib.metadata import entry_points  # Slow to import.

    return entry_points(group="inferfleet.backends")

"""Backends. Each is imported only in the process of an instance that uses it.

A module's BACKEND is its class, or a function that chooses one and loads it.
"""

import importlib
from typing import TYPE_CHECKING

from ...schemas.config.formats import FORMATS
from ...schemas.config.model_config import Config, backend_of, is_ensemble
from ...schemas.errors import ConfigError, LoadError
from .base import Backend, Context

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

# Where a backend is not in the module of its name.
_MODULES = {
    "function": "function.backend",
    "hub": "hub.backend",
    "llm": "llm.backend",
    "onnxruntime": "onnx.backend",
    "openai": "openai.backend",
    "python": "python.backend",
    "pytorch": "pytorch.backend",
    "vllm": "openai.backend",
}


def load_backend(config: Config, context: Context) -> Backend:
    name = backend_of(config)
    if name in FORMATS or is_ensemble(config):
        module = "ensemble.backend" if is_ensemble(config) else _MODULES.get(name, name)
        return importlib.import_module(f".{module}", __name__).BACKEND(config, context)
    if why := why_unsupported(name):
        raise ConfigError("backend", why)
    entry = _plugins()[name]
    try:
        found = entry.load()
    except (ImportError, AttributeError) as error:
        raise LoadError(f"the backend {name!r} is {entry.value}, which cannot be imported: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise LoadError(f"the backend {name!r} is {entry.value}, which is not a subclass of JoinedBackend")
    return found(config, context)


def why_unsupported(name: str) -> str:
    if name in FORMATS or name in (installed := _plugins().names):
        return ""
    known = ", ".join(sorted({*FORMATS, *installed}))
    others = f"and any that an installed package adds, and --backend-directory has no {name}/model.py"
    return f"the backend {name!r} is not supported; the backends are {known}, {others}"


def _plugins() -> "EntryPoints":
    from importlib.metadata import entry_points  # Slow to import.

    return entry_points(group="inferfleet.backends")

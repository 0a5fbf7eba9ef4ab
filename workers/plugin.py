"""What another package needs to add a backend. It is public: see docs/reference/backends.md."""

from ..schemas.errors import ConfigError, LoadError
from .backends.base import Context
from .backends.declared import Declared, complete_config
from .backends.joined import Arrays, JoinedBackend

__all__ = ["Arrays", "ConfigError", "Context", "Declared", "JoinedBackend", "LoadError", "complete_config"]

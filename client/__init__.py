"""Call a fleet's models over NATS, with numpy arrays. See docs/reference/nats.md."""

from typing import TYPE_CHECKING, Any

from ..schemas.errors import InferenceError

if TYPE_CHECKING:
    from .api import AsyncClient, Client
    from .jobs import Job
    from .values import Result

__all__ = ["AsyncClient", "Client", "InferenceError", "Job", "Result"]


def __getattr__(name: str) -> Any:
    # A gateway uses this package too, and does without numpy.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import api, jobs

    return getattr(jobs if name == "Job" else api, name)

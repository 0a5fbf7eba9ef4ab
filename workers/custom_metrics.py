"""Carries the metrics that a model defines from its instance to whoever serves /metrics."""

from ..runtime.bus import Bus
from .launch import Launch


async def serve_custom_metrics(bus: Bus, launch: Launch) -> None:
    """Called once on the instance's event loop, after the model has loaded."""

"""Log settings that callers change while the fleet runs."""

from .bus import Bus


async def follow_log_settings(bus: Bus) -> None:
    """Each process calls it once it is connected."""

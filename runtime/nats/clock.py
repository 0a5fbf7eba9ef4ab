"""The broker's clock, which deadlines and delay windows count from, mapped onto this host's monotonic one."""

import contextlib
import time

from ..process import spawn
from . import jetstream
from .bus import BROKER_ERRORS, Bus

_FRESH_SECONDS = 30.0
_PROBES = 3


class BrokerClock:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._offset = time.time() - time.monotonic()
        self._stale_at = 0.0
        bus.on_reconnect.append(self._expire)

    def to_local(self, broker_seconds: float, now: float) -> float:
        """Converts the time at which a message was stored to `time.monotonic()`. Only traffic refreshes the offset."""
        if now > self._stale_at:
            self._stale_at = now + 1
            spawn(self._refresh())
        local = broker_seconds - self._offset
        return local if local < now else now

    async def measure(self) -> None:
        """Measures the clocks' offset by storing a message and reading its time, which lies between the two calls."""
        subject = self._bus.names.internal("clock")
        lowest, highest = float("-inf"), float("inf")
        for _ in range(_PROBES):
            before = time.monotonic()
            await jetstream.store(self._bus, subject, b"")
            stored = await jetstream.read(self._bus, self._bus.names.catalog_stream, last_by_subj=subject)
            if stored is None:
                raise TimeoutError("the broker did not keep the clock probe")
            lowest, highest = max(lowest, stored.stored_at - time.monotonic()), min(highest, stored.stored_at - before)
        own = time.time() - time.monotonic()
        # A local clock that agrees with the probes is more exact than they are.
        self._offset = own if lowest <= own <= highest else (lowest + highest) / 2
        self._stale_at = time.monotonic() + _FRESH_SECONDS

    async def _refresh(self) -> None:
        with contextlib.suppress(*BROKER_ERRORS):
            await self.measure()

    def _expire(self) -> None:
        self._stale_at = 0.0

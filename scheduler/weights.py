"""The tenants' weights, which only gateways know, from their keys."""

import asyncio
import contextlib
import time
from itertools import islice

import msgpack

from ..runtime.nats.bus import BROKER_ERRORS, Bus
from ..runtime.process import spawn
from ..schemas.wire.messages import pack

_FRESH_SECONDS = 2.0
# Between questions. Otherwise a crowd of new tenants would cost one each.
_PAUSE_SECONDS = 0.25
# Their names fit a message.
_MOST_ASKED = 4096


class Weights:
    """Gives what was last heard, and asks in the background. So it asks only while someone needs to know."""

    def __init__(self, bus: Bus) -> None:
        self._bus, self._is_asking = bus, False
        # By tenant: its weight, and when that was asked for.
        self._known: dict[str, tuple[float, float]] = {}
        self._wanted: set[str] = set()

    def of(self, tenant: str) -> float:
        weight, asked_at = self._known.get(tenant, (1.0, -_FRESH_SECONDS))
        if tenant and time.monotonic() >= asked_at + _FRESH_SECONDS:
            self._wanted.add(tenant)
            if not self._is_asking:
                self._is_asking = True
                spawn(self._ask())
        return weight

    async def _ask(self) -> None:
        while tenants := list(islice(self._wanted, _MOST_ASKED)):
            # While no gateway answers, the last weights stay.
            heard = {tenant: self._known[tenant][0] for tenant in tenants if tenant in self._known}
            with contextlib.suppress(*BROKER_ERRORS):
                answer = await self._bus.request(self._bus.names.internal("weights"), pack(tenants), _FRESH_SECONDS)
                heard = msgpack.unpackb(answer.data)
            now = time.monotonic()
            if len(self._known) > 2 * _MOST_ASKED:
                self._known = {name: known for name, known in self._known.items() if now < known[1] + _FRESH_SECONDS}
            self._known |= {tenant: (heard.get(tenant, 1.0), now) for tenant in tenants}
            self._wanted.difference_update(tenants)
            await asyncio.sleep(_PAUSE_SECONDS)
        self._is_asking = False

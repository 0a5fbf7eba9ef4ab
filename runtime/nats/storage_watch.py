"""Follows whether the brokers can store, for one member, which announces what it finds.

It probes a queue only from the first sign of trouble until that queue stores again. So it is idle while all is well,
and notices a recovery without any traffic.
"""

import asyncio
import time

from ...schemas.fleet.catalog import NATS, REDIS, StorageFault
from ..catalog import Catalog
from ..logs import log
from ..process import spawn
from . import jetstream
from .bus import BROKER_ERRORS, Bus
from .storage_probe import probe

_PAUSE_SECONDS = 1.0
# Most elections in a cluster are over by then.
_SILENCE_SECONDS = 4.0


class StorageWatch:
    def __init__(self, bus: Bus, catalog: Catalog) -> None:
        self._bus, self._catalog = bus, catalog
        # By model, since when its queue has been in doubt.
        self._doubted: dict[str, float] = {}
        self._is_probing = False
        self._in_nats: list[StorageFault] = []
        self._in_redis: list[StorageFault] = []
        # Before any request is sent again, since a deadlocked stream then holds up the new connection too.
        bus.on_reconnect.append(self._report_silence)

    @property
    def faults(self) -> list[StorageFault]:
        """Those that this member has found in NATS, and those of Redis, which only a router can know of."""
        return [*self._in_nats, *(fault for fault in self._catalog.announced_faults if fault.broker == REDIS)]

    def fault_for(self, model: str = "") -> StorageFault | None:
        """What keeps this model from serving, or with no model, all of them."""
        return next((fault for fault in self.faults if fault.model in ("", model)), None)

    def doubt(self, model: str) -> None:
        """Has this model's queue probed. Call it when a request seems not to have been stored."""
        self._doubted.setdefault(model, time.monotonic())
        if not self._is_probing:
            self._is_probing = True
            spawn(self._probe_until_well())

    async def look_at(self, model: str) -> None:
        """Asks the broker about a model's queue, and has the queue probed if there is no answer."""
        try:
            await jetstream.find(self._bus, f"STREAM.INFO.{self._bus.names.stream(model)}")
        except BROKER_ERRORS:
            self.doubt(model)

    def check_what_others_found(self) -> None:
        """Probes the faults that other members report, since one's bad link must not make every gateway unready."""
        for fault in self._catalog.announced_faults:
            if fault.broker == NATS and fault.model in (self._catalog.view.specs or ()):
                self.doubt(fault.model)

    def note_redis(self, faults: list[StorageFault]) -> None:
        self._in_redis = faults
        self._announce()

    async def _probe_until_well(self) -> None:
        while self._doubted:
            epoch, models = self._bus.epoch, list(self._doubted)
            general, *results = await asyncio.gather(*[probe(self._bus, model) for model in ("", *models)])
            # An outage says nothing about the store.
            if self._bus.is_connected and epoch == self._bus.epoch:
                self._conclude(general, dict(zip(models, results, strict=True)))
            await asyncio.sleep(_PAUSE_SECONDS)
        self._is_probing = False

    def _conclude(self, general: StorageFault | None, results: dict[str, StorageFault | None]) -> None:
        faults, now = list[StorageFault](), time.monotonic()
        for model, fault in results.items():
            if fault is None or model not in (self._catalog.view.specs or ()):
                del self._doubted[model]
            elif not fault.is_silent or now - self._doubted[model] > _SILENCE_SECONDS:
                faults.append(fault)
        # A queue that fails alone, as on a cluster's lost node, leaves the other models ready.
        faults = [general, *faults] if general and faults else faults
        if faults and not self._in_nats:
            log.error(str(faults[0]), **({"model": faults[0].model} if faults[0].model else {}))
        elif self._in_nats and not faults:
            log.info("NATS stores requests again")
        self._in_nats = faults
        self._announce()
        self._report_silence()

    def _announce(self) -> None:
        if (faults := [*self._in_nats, *self._in_redis]) != self._catalog.me.storage_faults:
            self._catalog.me.storage_faults = faults
            self._catalog.announce()

    def _report_silence(self) -> None:
        """Reports that the broker is stuck to the other members, and to `up`, which restarts its nats-server."""
        if any(fault.is_silent for fault in self._in_nats):
            self._catalog.announce()
            self._bus.send(self._bus.names.internal("stuck"))

"""What a gateway, a worker and a scheduler have in common: they join the fleet, report, and leave."""

import gc
from collections.abc import Callable, Iterable

from ..schemas.messages import pack
from .bus import Bus
from .catalog import Catalog, new_member
from .logs import log
from .process import require_free_port
from .settings import Settings
from .stats import ModelStats, StatsBook

# Model, version, gauges by name, and counters.
LiveStats = tuple[str, int, dict[str, int], ModelStats]


class Role:
    def __init__(self, settings: Settings, name: str) -> None:
        self.settings = settings
        self.bus = Bus(settings, f"inferfleet {name}")
        self.catalog = Catalog(self.bus, new_member(name))
        self.stats = StatsBook()
        self.live_stats: list[Callable[[], Iterable[LiveStats]]] = []
        self._metrics = None
        if settings.metrics_port:
            from .metrics import MetricsServer  # Most processes serve none, and save the import.

            require_free_port(settings.host, settings.metrics_port, "--metrics-port")
            self._metrics = MetricsServer(self.bus, self.catalog)
            self._metrics.listen()

    async def join(self) -> None:
        await self.bus.connect()
        if self._metrics:
            await self._metrics.start()
        await self.bus.subscribe(self.bus.names.internal("ask"), lambda message: self._report(message.data.decode()))
        await self.catalog.start()
        # What exists by now lives as long as the process, so collections need not visit it.
        gc.freeze()
        log.debug("joined the fleet", member=self.catalog.me.id, nats=self.bus.address)

    async def leave(self) -> None:
        if self.bus.is_connected:
            self._report("")
            self.catalog.leave()
        await self.bus.close()

    def _report(self, token: str) -> None:
        own = [(model, version, {}, stats) for (model, version), stats in self.stats.items()]
        live = [row for source in self.live_stats for row in source()]
        rows = [(*head, stats.row.tolist()) for *head, stats in (*own, *live)]
        self.bus.send(
            self.bus.names.internal("report"), pack({"member": self.catalog.me.id, "token": token, "rows": rows})
        )

"""What a gateway, a worker and a scheduler have in common: they join the fleet, report, and leave."""

import gc
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..schemas.fleet.signals import RATE_SECONDS
from ..schemas.wire.messages import pack
from ..schemas.wire.names import unescape
from .catalog import HEARTBEAT_SECONDS, Catalog, new_member
from .log_settings import follow_log_settings
from .logs import log
from .nats.bus import Bus
from .nats.storage_watch import StorageWatch
from .nats.wire import Message
from .process import require_free_port
from .settings import Settings
from .telemetry.recorder import LiveStats as LiveStats
from .telemetry.recorder import Recorder
from .telemetry.stats import ARRIVALS, BY_BATCH_SIZE, ModelStats, StatsBook
from .telemetry.survey import Survey
from .telemetry.usage_book import UsageBook
from .telemetry.wanted import Wanted

_RATE_BEATS = round(RATE_SECONDS / HEARTBEAT_SECONDS) + 1


def _arrivals_in(
    own: Iterable[tuple[tuple[str, int], ModelStats]], live: Iterable[LiveStats]
) -> dict[tuple[str, int], int]:
    """Counts arrivals by model and version. A queue counts a pack as one, and the instance that opens it the rest."""
    arrivals = {key: stats.row[ARRIVALS] for key, stats in own}
    for model, version, _, stats in live:
        arrivals[model, version] = arrivals.get((model, version), 0) + stats.row[ARRIVALS]
    return arrivals


class Role:
    def __init__(self, settings: Settings, name: str) -> None:
        self.settings = settings
        self.bus = Bus(settings, f"inferfleet {name}")
        self.catalog = Catalog(self.bus, new_member(name))
        self.storage = StorageWatch(self.bus, self.catalog)
        self.usage = UsageBook(self.bus, self.catalog.me.id)
        self.stats = StatsBook(self.usage.count_failure)
        self.live_stats: list[Callable[[], Iterable[LiveStats]]] = []
        # The vitals so far of the processes that it runs, by their names.
        self.instance_totals: Callable[[], Mapping[str, Mapping[str, float]]] = dict
        self.recorder = Recorder(self.bus, self.catalog, self.stats, self._live_rows)
        self.survey = Survey(self.bus, self.catalog)
        self.wanted = Wanted(self.bus, self.catalog, self.survey)
        self._arrivals: deque[tuple[float, dict[tuple[str, int], int]]] = deque([(time.monotonic(), {})], _RATE_BEATS)
        self.catalog.on_heartbeat.append(self._sample_arrivals)
        if settings.metrics_port:
            from .telemetry.metrics import MetricsServer  # Most processes serve none, and save the import.

            require_free_port(settings.host, settings.metrics_port, "--metrics-port")
            MetricsServer(self.survey, self.bus).listen(settings.host, settings.metrics_port)

    async def join(self) -> None:
        await self.bus.connect()
        if self.settings.metrics_port:
            await self.survey.listen()
        await self.bus.subscribe(self.bus.names.internal("ask"), self._hear_ask)
        await self.wanted.start()
        await self.recorder.start()
        await self.usage.start()
        await self.catalog.start()
        await follow_log_settings(self.bus)
        # What exists by now lives as long as the process, so collections need not visit it.
        gc.freeze()
        log.debug("joined the fleet", member=self.catalog.me.id, nats=self.bus.address)

    async def leave(self) -> None:
        if self.bus.is_connected:
            await self.usage.store()
            self._report("")
            self.catalog.leave()
        await self.bus.close()

    def _sample_arrivals(self) -> None:
        self._arrivals.append((time.monotonic(), _arrivals_in(self.stats.items(), self._live_rows())))

    def _live_rows(self) -> list[LiveStats]:
        return [row for source in self.live_stats for row in source()]

    def _hear_ask(self, message: Message) -> None:
        self._report(message.data.decode(), message.reply if self.bus.may_answer(message.reply) else "")

    def _report(self, token: str, inbox: str = "") -> None:
        """Answers a survey. After its first word, `token` may name the only models that are asked about."""
        only = set(map(unescape, token.split()[1:]))
        since, before = self._arrivals[0]
        seconds = max(time.monotonic() - since, RATE_SECONDS)
        live = [row for row in self._live_rows() if not only or row[0] in only]
        counted = [item for item in self.stats.items() if not only or item[0][0] in only]
        own = [
            (*key, {"arrivals_per_second": (count - before.get(key, 0)) / seconds}, self.stats[key])
            for key, count in _arrivals_in(counted, live).items()
        ]
        by_model: dict[str, list[Any]] = {}
        for model, version, gauges, stats in (*own, *live):
            by_model.setdefault(model, []).append((model, version, gauges, stats.used_slots()))
        me = self.catalog.me
        processes = [(name, "instance", totals) for name, totals in self.instance_totals().items()]
        processes.append((me.id, me.role, self.recorder.monitor.totals()))
        rest = {"token": token} | ({} if only else {"processes": processes})
        self._send_report(inbox or self.bus.names.internal("report"), list(by_model.values()), rest)

    def _send_report(self, subject: str, models: list[list[Any]], rest: dict[str, Any]) -> None:
        """Sends the rows of these models, in parts if they are too many. The last part has the `rest`."""
        rows = [row for rows in models for row in rows]
        data = pack({"member": self.catalog.me.id, "counters": BY_BATCH_SIZE, "rows": rows, **rest})
        if len(data) > self.bus.max_payload and len(models) > 1:
            self._send_report(subject, models[: len(models) // 2], {"token": ""})
            self._send_report(subject, models[len(models) // 2 :], rest)
        else:
            self.bus.send(subject, data)

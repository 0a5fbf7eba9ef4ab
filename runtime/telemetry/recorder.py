"""Keeps a member's last minutes in its own memory, and sends them to whoever asks. An idle second leaves no record.

A record is ["counts", at, changes by model, gauges by model] or ["vitals", process, role, model, pid, `Vitals`, notes].
Its moments are in this host's `time.monotonic()`.
"""

import dataclasses
import os
import struct
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from itertools import zip_longest
from typing import Any

import msgpack

from ...schemas.wire.messages import pack
from ..catalog import Catalog
from ..nats.bus import Bus
from ..nats.wire import Message
from .stats import LAST_INFERENCE_MS, ModelStats, StatsBook
from .vitals import Monitor, Vitals

FORMAT = 1
KEPT_SECONDS = 300
# Followed by an instance's name, the gauge of how long its batch has run so far. It is left out below a second.
BATCH_AGE = "batch_age "
# The queued requests whose tenants the leader has read; and followed by a name, those of the tenant that has most.
QUEUED, QUEUED_BY = "queued", "queued_by "
_MOST_BYTES = 8 << 20
_PART_BYTES = 256 << 10
_ECHO_SECONDS = 0.2
_MOMENT = struct.Struct("d")

# Model, version, gauges by name, and counters.
LiveStats = tuple[str, int, Mapping[str, float], ModelStats]


def has_work(gauges: Mapping[str, float]) -> bool:
    """Whether the gauges show work. Idle sequences do not count, and a batch whose callers have all left does."""
    return any(
        value and (name in ("running", "waiting", QUEUED) or name.startswith(BATCH_AGE))
        for name, value in gauges.items()
    )


class Recorder:
    def __init__(self, bus: Bus, catalog: Catalog, book: StatsBook, live: Callable[[], list[LiveStats]]) -> None:
        """`book` has the member's own counters, and `live` gives those of what it runs."""
        # Asked in each second that has work, for gauges by model.
        self.more_gauges: Callable[[], Iterable[tuple[str, Mapping[str, float]]]] = list
        # Asked in every second, for gauges that show work by themselves.
        self.work_gauges: Callable[[], Iterable[tuple[str, Mapping[str, float]]]] = list
        self._bus, self._catalog, self._book, self._live = bus, catalog, book, live
        # As of the last beat: a copy of each of the book's rows, and the models that had others.
        self._copies: dict[tuple[str, int], object] = {}
        self._were_live: set[str] = set()
        self._records: deque[tuple[float, bytes]] = deque()
        self._bytes = 0
        self._counted: dict[str, list[int]] = {}
        self._beat_at = self._echoed_at = time.monotonic()
        me = catalog.me
        self._echo = bus.names.internal("echo", me.id)
        self.monitor = Monitor(lambda vitals: self.keep_vitals(me.id, me.role, "", os.getpid(), vitals, {}))
        self.monitor.on_look = self._send_echo

    async def start(self) -> None:
        await self._bus.subscribe(self._echo, self._hear_echo)
        await self._bus.subscribe(self._bus.names.internal("history"), self._answer)
        self._catalog.on_heartbeat.append(self._beat)

    def keep_vitals(self, process: str, role: str, model: str, pid: int, vitals: Vitals, notes: Any) -> None:
        self._keep(vitals.at, ["vitals", process, role, model, pid, vitals, notes])

    def _keep(self, at: float, record: list[Any]) -> None:
        self._records.append((at, data := pack(record)))
        self._bytes += len(data)

    def _beat(self) -> None:
        now = self._beat_at = time.monotonic()
        while self._records and (self._records[0][0] < now - KEPT_SECONDS or self._bytes > _MOST_BYTES):
            self._bytes -= len(self._records.popleft()[1])
        rows: dict[str, list[list[int]]] = {}
        gauges: dict[str, Counter[str]] = {}
        for model, _, figures, stats in self._rows():
            rows.setdefault(model, []).append(stats.used_slots())
            gauges.setdefault(model, Counter()).update(figures)
        for model, figures in self.work_gauges():
            gauges.setdefault(model, Counter()).update(figures)
        changes = {model: change for model, own in rows.items() if (change := self._change_of(model, own))}
        busy = changes.keys() | {model for model, own in gauges.items() if has_work(own)}
        if busy:
            self.monitor.stir()
        if busy or any(own["loading"] for own in gauges.values()):
            for model, figures in self.more_gauges():
                gauges.setdefault(model, Counter()).update(figures)
            self._keep(now, ["counts", now, changes, {model: dict(+own) for model, own in gauges.items() if +own}])

    def _rows(self) -> list[LiveStats]:
        """The rows of the models that may have changed. Of thousands that have been called, most are asleep."""
        live, copies = self._live(), self._copies
        changed = {key: stats.row[:] for key, stats in self._book.items() if stats.row != copies.get(key)}
        copies.update(changed)
        were_live, self._were_live = self._were_live, {row[0] for row in live}
        models = were_live | self._were_live | {model for model, _ in changed}
        return [(*key, {}, stats) for key, stats in self._book.items() if key[0] in models] + live

    def _change_of(self, model: str, rows: list[list[int]]) -> dict[int, int]:
        """How a model's counters changed, summed over its rows: an ended instance's counts move to its worker's."""
        rows = [row for row in rows if row]
        total = rows[0] if len(rows) == 1 else list(map(sum, zip_longest(*rows, fillvalue=0)))
        before, self._counted[model] = self._counted.get(model, []), total
        if total == before:
            return {}
        pairs = enumerate(zip_longest(total, before, fillvalue=0))
        return {slot: new - old for slot, (new, old) in pairs if new > old and slot != LAST_INFERENCE_MS}

    def _send_echo(self) -> None:
        if (now := time.monotonic()) - self._echoed_at > _ECHO_SECONDS:
            self._echoed_at = now
            self._bus.send(self._echo, _MOMENT.pack(now))

    def _hear_echo(self, message: Message) -> None:
        if len(message.data) == _MOMENT.size:
            self.monitor.nats_trips.note(time.monotonic() - _MOMENT.unpack(message.data)[0])

    def _answer(self, message: Message) -> None:
        if not self._bus.may_answer(message.reply):
            return
        since = time.monotonic() - msgpack.unpackb(message.data)["seconds"] - 2
        data = b"".join(record for at, record in self._records if at > since)
        size = min(_PART_BYTES, self._bus.max_payload // 2)
        head = {"format": FORMAT, "member": self._catalog.me.id, "now": time.monotonic(), "beat_at": self._beat_at}
        head["peers"] = len(self._catalog.view.members)
        head["faults"] = list(map(dataclasses.asdict, self._catalog.me.storage_faults))
        for start in range(0, len(data) or 1, size):
            part = {"start": start, "length": len(data), "data": data[start : start + size]}
            self._bus.send(message.reply, pack(head | part))

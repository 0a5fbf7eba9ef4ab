"""Hears the metrics that models define, and adds them up over the fleet's instances.

An instance sends its whole state when it changes and when it is asked. Its last report outlives it, so no count goes
down. Where models disagree about a name's kind or buckets, the instance that started last is believed.
"""

import asyncio
import secrets
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgpack
from prometheus_client.core import Metric

from ...schemas.fleet.catalog import State
from ...schemas.fleet.view import FleetView
from ..logs import Throttle, log
from ..nats.bus import Bus
from ..nats.wire import Message
from ..process import wait_for_event

# All that a model which holds the interpreter can add to a scrape. Its last report stands in.
_ANSWER_SECONDS = 0.1
_FIRST_ANSWER_SECONDS = 1.0
_GONE_SECONDS = 3600.0
_OWN_PREFIXES = ("inferfleet_", "nv_inference_", "nv_cache_", "nv_gpu_", "nv_energy_consumption_")

_Labels = tuple[tuple[str, str], ...]


class Series(NamedTuple):
    name: str
    kind: str
    description: str
    labels: _Labels
    bounds: tuple[float, ...]
    # The value; or a histogram's sum, and then how many observations were within each bound and within infinity.
    values: tuple[float, ...]


@dataclass
class _Process:
    instance: str
    started_at: float
    heard_at: float = 0.0
    series: list[Series] = field(default_factory=list)
    parts: list[bytes] = field(default_factory=list)
    # The last question that it has answered.
    answered: str = ""


class ModelMetrics:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._processes: dict[str, _Process] = {}
        self._of_the_gone: list[Series] = []
        self._heard, self._asking = asyncio.Event(), asyncio.Lock()
        self._question = ""
        self._throttle = Throttle(3600)

    async def listen(self) -> None:
        while not self._bus.is_connected:
            await asyncio.sleep(0.1)
        await self._bus.subscribe(self._bus.names.internal("model-metrics"), self._hear)
        self._bus.on_reconnect.append(self._ask)
        self._ask()

    async def take(self, view: FleetView) -> list[Series]:
        """Returns the models' series, after giving running instances a moment to send their latest."""
        if awaited := [process for process in self._running(view) if process.series]:
            async with self._asking:
                until = self._ask() + _ANSWER_SECONDS
                while any(process.answered != self._question for process in awaited):
                    self._heard.clear()
                    if not await wait_for_event(self._heard, until - time.monotonic()):
                        break
        return self._totals(view)

    async def take_once(self, view: FleetView, instances: set[str]) -> list[Series]:
        """Asks for the series once, for a reader that does not `listen` and so has no last report."""
        subscription = await self._bus.subscribe(self._bus.names.internal("model-metrics"), self._hear)
        try:
            until = self._ask() + _FIRST_ANSWER_SECONDS
            while instances - {p.instance for p in self._processes.values() if p.answered == self._question}:
                self._heard.clear()
                if not await wait_for_event(self._heard, until - time.monotonic()):
                    break
        finally:
            await self._bus.unsubscribe(subscription)
        return self._totals(view)

    def _totals(self, view: FleetView) -> list[Series]:
        running, series = {id(process) for process in self._running(view)}, list(self._of_the_gone)
        for key, process in sorted(self._processes.items(), key=lambda item: item[1].started_at):
            is_running = id(process) in running
            kept = [one for one in process.series if is_running or one.kind != "gauge"]
            series += kept
            if not is_running and time.monotonic() - process.heard_at > _GONE_SECONDS:
                self._of_the_gone = add_up([*self._of_the_gone, *kept])
                del self._processes[key]
        return add_up(series)

    def families(self, totals: list[Series]) -> Iterator[Metric]:
        by_name: dict[str, list[Series]] = {}
        for series in totals:
            by_name.setdefault(series.name, []).append(series)
        histograms = [name for name, members in by_name.items() if members[0].kind == "histogram"]
        taken = {name + suffix for name in histograms for suffix in ("_bucket", "_sum", "_count")}
        for name, members in sorted(by_name.items()):
            if name not in taken and not _is_reserved(name):
                yield _family(members, taken | by_name.keys())
            elif self._throttle.allows(name):
                log.warning("a model's metric is left out, because its name is taken", metric=name)

    def _running(self, view: FleetView) -> list[_Process]:
        names = {r.name for r in view.reports() if r.state in (State.READY, State.DRAINING, State.TRIPPED)}
        # A restarted instance keeps its name.
        latest = {p.instance: p for p in sorted(self._processes.values(), key=lambda process: process.started_at)}
        return [process for name, process in latest.items() if name in names]

    def _ask(self) -> float:
        self._question = secrets.token_hex(8)
        self._bus.send(self._bus.names.internal("ask-model-metrics"), self._question.encode())
        return time.monotonic()

    def _hear(self, message: Message) -> None:
        report = msgpack.unpackb(message.data)
        process = self._processes.setdefault(report["process"], _Process(report["instance"], report["started_at"]))
        process.heard_at = time.monotonic()
        if report["part"] == 0:
            process.parts = []
        if report["part"] == len(process.parts):
            process.parts.append(report["data"])
        if len(process.parts) == report["parts"]:
            process.series = [Series(*row) for row in msgpack.unpackb(b"".join(process.parts), use_list=False)]
            process.parts = []
            if report["question"] == self._question:
                process.answered = self._question
                self._heard.set()


def _is_reserved(name: str) -> bool:
    """Whether a name is kept for the fleet's own metrics. Text generators report theirs this way too."""
    return f"{name}_".startswith(_OWN_PREFIXES) and not name.startswith("inferfleet_llm_")


def add_up(oldest_first: Iterable[Series]) -> list[Series]:
    kinds: dict[str, str] = {}
    sums: dict[tuple[str, _Labels], Series] = {}
    for series in reversed(list(oldest_first)):
        key = (series.name, series.labels)
        if kinds.setdefault(series.name, series.kind) != series.kind:
            continue
        if (known := sums.get(key)) is None:
            sums[key] = series
        elif known.bounds == series.bounds:
            sums[key] = known._replace(values=tuple(a + b for a, b in zip(known.values, series.values, strict=True)))
    return list(sums.values())


def _family(members: list[Series], names: Collection[str]) -> Metric:
    name, kind, description = members[0][:3]
    stem = name.removesuffix("_total")
    if kind == "counter" and stem and stem not in names and not _is_reserved(stem):
        family = Metric(stem, description, kind)
    else:
        # The library would add "_total" to a counter's name.
        family = Metric(name, description, "unknown" if kind == "counter" else kind)
    for series in members:
        labels, (value, *counts) = dict(series.labels), series.values
        if kind != "histogram":
            family.add_sample(name, labels, value)
            continue
        # As Triton writes them, since queries name a bucket by its text.
        bounds = [str(bound).removesuffix(".0") for bound in series.bounds]
        for bound, count in zip([*bounds, "+Inf"], counts, strict=True):
            family.add_sample(f"{name}_bucket", {**labels, "le": bound}, count)
        family.add_sample(f"{name}_count", labels, counts[-1])
        family.add_sample(f"{name}_sum", labels, value)
    return family

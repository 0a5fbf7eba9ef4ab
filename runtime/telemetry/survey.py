"""Asks every member and the broker how the fleet stands. Any role can, so the figures depend on no one of them."""

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import chain
from math import ceil, inf
from typing import Any

import msgpack

from ...schemas.config.sequences import has_sequences, slots_of
from ...schemas.fleet.catalog import ModelSpec, State
from ...schemas.fleet.signals import QueueSignal, wanted_instances
from ...schemas.fleet.view import FleetView
from ...schemas.wire.names import escape
from ..catalog import Catalog
from ..jobs.queue import backlog
from ..nats.bus import BROKER_ERRORS, Bus
from ..nats.clock import BrokerClock
from ..nats.wire import Message
from ..process import in_batches, wait_for_event
from ..queue import queues
from .stats import LAST_INFERENCE_MS, StatsBook, aligned

_ANSWER_SECONDS = 1.0
# A member that is silent for this long is not coming back with the same counters.
_GONE_SECONDS = 3600.0
_EMPTY = queues.QueueState()


@dataclass
class Snapshot:
    view: FleetView
    totals: StatsBook = field(default_factory=StatsBook)
    answered: set[str] = field(default_factory=set)
    # By model, version and name, from the members that answered.
    gauges: Counter[tuple[str, int, str]] = field(default_factory=Counter)
    # By name: the role and the vitals so far of each of their processes.
    processes: dict[str, tuple[str, dict[str, float]]] = field(default_factory=dict)
    # These two are empty while the broker is away.
    depths: dict[tuple[str, int], int] = field(default_factory=dict)
    signals: list[QueueSignal] = field(default_factory=list)


class Survey:
    """Collects the members' reports. It keeps the last one of a member that has left, so that no counter goes down."""

    def __init__(self, bus: Bus, catalog: Catalog) -> None:
        self._bus, self._catalog, self._clock = bus, catalog, BrokerClock(bus)
        # By member: when it last reported, and its rows by model.
        self._reports: dict[str, tuple[float, dict[str, list[Any]]]] = {}
        self._processes: dict[str, list[Any]] = {}
        self._of_the_gone = StatsBook()
        self._listeners: dict[str, Callable[[str], None]] = {}
        self._is_listening, self._inbox = False, bus.new_inbox()

    async def listen(self) -> None:
        if not self._is_listening:
            self._is_listening = True
            await self._bus.subscribe(self._bus.names.internal("report"), self._hear_report)
            await self._bus.subscribe(self._inbox, self._hear_report)

    def last_reports(self) -> dict[str, Any]:
        """For another process on this host to `inherit`, so that it too counts the members that have left."""
        gone = [[*key, {}, totals.used_slots()] for key, totals in self._of_the_gone.items()]
        return self._reports | {"": (-inf, {"": gone})}

    def inherit(self, reports: dict[str, Any]) -> None:
        self._reports |= reports

    async def take(self, models: Collection[str] | None = None, *, is_shared: bool = False) -> Snapshot:
        """With `models`, it looks only at their queues; and unless there are none, only at their counters.

        The reports of a shared survey go to all who keep counters, so that they agree on those of a member that dies.
        """
        live = await self._ask_members(models or (), is_shared) if self._bus.is_connected else set[str]()
        snapshot = Snapshot(self._catalog.view, answered=live)
        self._processes = {member: rows for member, rows in self._processes.items() if member in snapshot.view.members}
        snapshot.processes = {name: (role, own) for rows in self._processes.values() for name, role, own in rows}
        for key, totals in self._of_the_gone.items():
            snapshot.totals[key].add(totals.used_slots())
        for member, (heard_at, by_model) in list(self._reports.items()):
            is_gone = member not in snapshot.view.members and time.monotonic() - heard_at > _GONE_SECONDS
            own = [by_model.get(model, ()) for model in models] if models and not is_gone else by_model.values()
            for model, version, gauges, row in chain.from_iterable(own):
                snapshot.totals[model, version].add(row)
                if member in live:
                    snapshot.gauges.update({(model, version, name): value for name, value in gauges.items()})
                if is_gone:
                    self._of_the_gone[model, version].add(row)
            if is_gone:
                del self._reports[member]
        served = snapshot.view.specs or {}
        specs = {m: served[m] for m in (served if models is None else models) if m in served and served[m].versions}
        with contextlib.suppress(*BROKER_ERRORS):
            queued = list(await queues.with_queues(self._bus, set(specs)))
            states = dict(zip(queued, await in_batches(self._state_of, map(specs.__getitem__, queued)), strict=True))
            for model, spec in specs.items():
                self._add_queue(snapshot, spec, states.get(model, _EMPTY))
            await self._add_jobs(snapshot)
        return snapshot

    async def _add_jobs(self, snapshot: Snapshot) -> None:
        """Counts the stored jobs that are not in their models' queues yet."""
        signals = {signal.model: signal for signal in snapshot.signals}
        for jobs in await backlog(self._bus):
            if signal := signals.get(jobs.model):
                signal.background_depth += jobs.waiting
                signal.wanted_instances = max(1, signal.wanted_instances)

    async def _state_of(self, spec: ModelSpec) -> queues.QueueState:
        """A queue's state, with the age of its oldest live request."""
        state = await queues.state_of(self._bus, spec.name)
        live = [lane for lane in state.by_lane if not spec.is_background(lane)]
        if 0 < len(live) < len(state.by_lane):
            oldest = await queues.oldest_among(self._bus, spec.name, live, state.first)
            return state._replace(oldest_stored_at=oldest or inf)
        return state

    def _hear_report(self, message: Message) -> None:
        if not message.data:  # The broker says that nobody listens.
            return
        report = msgpack.unpackb(message.data)
        by_model, news = self._reports.get(report["member"], (0.0, {}))[1], dict[str, list[Any]]()
        counters = report.get("counters", LAST_INFERENCE_MS + 1)
        for *labels, row in report["rows"]:
            news.setdefault(labels[0], []).append([*labels, aligned(row, counters)])
        by_model.update(news)
        self._reports[report["member"]] = (time.monotonic(), by_model)
        if "processes" in report:
            self._processes[report["member"]] = report["processes"]
        if listener := self._listeners.get(report["token"]):
            listener(report["member"])

    async def _ask_members(self, models: Collection[str], is_shared: bool) -> set[str]:
        await self.listen()
        token, heard, done = " ".join([secrets.token_hex(8), *map(escape, models)]), set[str](), asyncio.Event()
        # One that has missed a heartbeat is likely dead, and would only hold the others up.
        expected = self._catalog.membership.heard_since(time.monotonic() - 1.5)

        def note(member: str) -> None:
            heard.add(member)
            if heard >= expected:
                done.set()

        self._listeners[token] = note
        try:
            if self._bus.send(self._bus.names.internal("ask"), token.encode(), "" if is_shared else self._inbox):
                await wait_for_event(done, _ANSWER_SECONDS)
        finally:
            del self._listeners[token]
        return heard

    def _add_queue(self, snapshot: Snapshot, spec: ModelSpec, state: queues.QueueState) -> None:
        def total(gauge: str) -> Any:
            return sum(snapshot.gauges[spec.name, version, gauge] for version in spec.versions)

        view, now, gauges = snapshot.view, time.monotonic(), snapshot.gauges
        live = {lane: count for lane, count in state.by_lane.items() if not spec.is_background(lane)}
        for version in spec.versions:
            stored = sum(count for lane, count in live.items() if spec.version_for(lane.version) == version)
            # A router knows better, since the broker counts a pack once.
            if stored and (spec.name, version, "steps") in gauges:
                stored = gauges[spec.name, version, "steps"]
            running = gauges[spec.name, version, "running"] - gauges[spec.name, version, "in_background"]
            snapshot.depths[spec.name, version] = max(0, stored - running)
        in_background, background_in_flight = sum(state.by_lane.values()) - sum(live.values()), total("in_background")
        depth = sum(snapshot.depths[spec.name, version] for version in spec.versions)
        age = now - self._clock.to_local(state.oldest_stored_at, now) if depth and state.oldest_stored_at < inf else 0.0
        ready = [report for report in view.instances(spec.name, spec.versions[-1]) if report.state == State.READY]
        known = [report.capacity for report in ready if report.capacity]
        capacity = sum(known) / len(known) if known else view.capacities.get(spec.name)
        config = view.config_of(spec, spec.versions[-1])
        for_sequences = ceil((total("active") + total("waiting")) / slots_of(config)) if has_sequences(config) else 0
        in_flight, arrivals = total("running") - background_in_flight, total("arrivals_per_second")
        # Background work wakes a model, and otherwise takes the time that is left over.
        wanted = wanted_instances(depth, in_flight, arrivals, capacity, for_sequences) or min(1, in_background)
        background = (max(0, in_background - background_in_flight), background_in_flight)
        figures = (round(age, 3), round(arrivals, 2), capacity and round(capacity, 4))
        snapshot.signals.append(QueueSignal(spec.name, depth, in_flight, *figures, len(ready), wanted, *background))

"""Asks every member for what it has recorded, and joins the answers. Hosts' clocks need not agree."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from math import ceil
from typing import Any

import msgpack

from ...schemas.fleet.catalog import StorageFault, from_fields
from ...schemas.fleet.view import FleetView
from ...schemas.wire.messages import pack
from ..catalog import Catalog, new_member
from ..nats.bus import Bus
from ..nats.wire import Message
from ..process import wait_for_event
from .history import CallTime, Counts, History, ModelHistory, ProcessHistory
from .recorder import FORMAT, KEPT_SECONDS
from .slowest import SlowBatch, SlowRequest
from .vitals import Vitals

_ANSWER_SECONDS, _CATALOG_SECONDS = 2.0, 20.0
# Of a thousand models, most have nothing in most seconds. Those share these two, which are never changed.
_NO_COUNTS, _NO_GAUGES = Counts(), dict[str, float]()
_MOMENTS = Vitals._fields.index("at"), Vitals._fields.index("stall_at")


@dataclass
class _Answer:
    # What turns its moments into the reader's.
    offset: float
    beat_at: float
    length: int
    # How many members it knows of.
    peers: int
    faults: list[StorageFault]
    data: bytearray = field(default_factory=bytearray)


async def read_history(bus: Bus, seconds: float = KEPT_SECONDS, view: FleetView | None = None) -> History:
    """Reads the fleet's last `seconds`. A caller that follows the catalog gives its `view`."""
    length = min(max(1, ceil(seconds)), KEPT_SECONDS)
    view = await look_at_fleet(bus) if view is None else view
    answers = await _ask(bus, length, lambda heard: heard.keys() >= view.members.keys())
    history = History(view, length, time.time(), silent=sorted(view.members.keys() - answers.keys()))
    # In a thread, so that a gateway's requests do not wait for the records of a large fleet.
    return await asyncio.to_thread(_join, history, answers)


def _join(history: History, answers: dict[str, _Answer]) -> History:
    for name in history.view.specs or ():
        history.models[name] = ModelHistory(name, [_NO_COUNTS] * history.seconds, [_NO_GAUGES] * history.seconds)
    for member, answer in answers.items():
        _add_answer(history, member, answer)
        history.faults += answer.faults
    for model in history.models.values():
        model.totals = Counts.of(filter(None, model.series))
        model.slowest.sort(key=lambda request: -request.seconds)
        model.slowest_batches.sort(key=lambda batch: -batch.seconds)
    return history


async def look_at_fleet(bus: Bus) -> FleetView:
    """Takes a view of the fleet without joining it. The view has no members where there is no fleet."""
    catalog = Catalog(bus, new_member("reader"), only_watches=True)
    try:
        # It would keep trying for as long as JetStream is away.
        await asyncio.wait_for(catalog.start(), _CATALOG_SECONDS)
        # Members announce themselves to a newcomer before they answer this, and say how many there are.
        await _ask(bus, 0, lambda heard: len(heard) >= max(answer.peers for answer in heard.values()))
        await asyncio.sleep(0)
        return catalog.view
    finally:
        await catalog.stop_watching()


async def _ask(bus: Bus, seconds: int, is_enough: Callable[[dict[str, _Answer]], bool]) -> dict[str, _Answer]:
    arriving, whole, done, inbox = dict[str, _Answer](), dict[str, _Answer](), asyncio.Event(), bus.new_inbox()

    def hear(message: Message) -> None:
        if not message.data:  # The broker says that nobody listens.
            done.set()
        elif (part := msgpack.unpackb(message.data))["format"] == FORMAT:
            faults = [from_fields(StorageFault, fault) for fault in part.get("faults", ())]
            fresh = _Answer(time.time() - part["now"], part["beat_at"], part["length"], part["peers"], faults)
            answer = arriving.setdefault(part["member"], fresh)
            answer.data += part["data"]
            if len(answer.data) == answer.length:
                whole[part["member"]] = answer
                if is_enough(whole):
                    done.set()

    subscription = await bus.subscribe(inbox, hear)
    try:
        if bus.send(bus.names.internal("history"), pack({"seconds": seconds}), inbox):
            await wait_for_event(done, _ANSWER_SECONDS)
    finally:
        await bus.unsubscribe(subscription)
    return whole


def _add_answer(history: History, member: str, answer: _Answer) -> None:
    records = msgpack.Unpacker(strict_map_key=False)
    records.feed(answer.data)
    processes: dict[tuple[str, int], ProcessHistory] = {}
    for kind, *fields in records:
        if kind == "counts":
            # From its last heartbeat, so that each second gets one record however the members' beats are spread.
            _add_counts(history, history.seconds - 1 - round(answer.beat_at - fields[0]), *fields[1:])
            continue
        name, role, model, pid, values, notes = fields
        for place in _MOMENTS:
            values[place] += answer.offset
        vitals = Vitals(*values)
        if vitals.at > history.ended_at - history.seconds:
            if (name, pid) not in processes:
                processes[name, pid] = ProcessHistory(name, role, member, model, pid)
            processes[name, pid].samples.append(vitals)
            if model in history.models:
                _add_notes(history.models[model], notes, answer.offset)
    history.processes += processes.values()


def _add_counts(history: History, second: int, changes: dict[str, Any], gauges: dict[str, Any]) -> None:
    for name in history.models.keys() & changes.keys() if second >= 0 else ():
        if (series := history.models[name].series)[second] is _NO_COUNTS:
            series[second] = Counts()
        series[second].update(changes[name])
    for name in history.models.keys() & gauges.keys() if second >= 0 else ():
        if (own := history.models[name].gauges)[second] is _NO_GAUGES:
            own[second] = {}
        own[second] |= {gauge: own[second].get(gauge, 0) + n for gauge, n in gauges[name].items()}


def _add_notes(model: ModelHistory, notes: dict[str, Any], offset: float) -> None:
    if request := notes.get("request"):
        model.slowest.append(SlowRequest(request[0] + offset, *request[1:]))
    for tenant, own in notes.get("by_tenant", {}).items():
        model.slowest_by_tenant.setdefault(tenant, []).append(SlowRequest(own[0] + offset, *own[1:]))
    if batch := notes.get("batch"):
        model.slowest_batches.append(SlowBatch(batch[0] + offset, *batch[1:]))
    for callee, (calls, seconds) in notes.get("calls", {}).items():
        before = model.calls.get(callee, CallTime())
        model.calls[callee] = CallTime(before.calls + calls, before.seconds + seconds)

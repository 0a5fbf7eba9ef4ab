"""Wakes a sleeping model for the requests in its queue, on the worker whose turn that is."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import msgpack

from ....runtime.nats import jetstream
from ....runtime.nats.bus import BROKER_ERRORS
from ....runtime.nats.wire import Message
from ....runtime.process import cancel, spawn
from ....runtime.queue import queues
from ....runtime.queue.arrivals import Arrivals
from ....runtime.role import Role
from ....scheduler.policy.memory.demand import Need
from ....scheduler.policy.memory.homes import Home, in_order, needs_another
from ....schemas.config.sequences import has_sequences
from ....schemas.errors import InferenceError
from ....schemas.fleet.catalog import InstanceReport, Member, ModelSpec, State
from ....schemas.wire.messages import decode
from ....schemas.wire.names import Lane, split_subject
from ..instance_group import Demand, InstanceGroup
from .footprints import Footprints
from .measuring import HOST

_LOOK_SECONDS, _SHORT_LOOK_SECONDS = 0.25, 0.05
# A request is heard before it is stored.
_STORING_SECONDS = 0.005
# For how long each worker ahead in the order may leave a model unloaded, when this one would have to evict for it.
_TAKEOVER_SECONDS = 1.0
_MOST_LOOKS_PER_SECOND = 50
# A worker that has used this share of its budget passes new models on to those that have not.
_FULL_SHARE = 0.75


class Sleepers(Protocol):
    specs: dict[str, ModelSpec]

    def sleeping(self, name: str) -> list[int]: ...
    def group(self, spec: ModelSpec, version: int) -> InstanceGroup | None: ...
    def wake(self, spec: ModelSpec, version: int, demand: Demand, *, is_helper: bool = False) -> None: ...
    def resume(self, name: str) -> None: ...
    def settle(self, name: str) -> None: ...


@dataclass
class _Looks:
    """What the looks at one queue have shown, since it was last empty."""

    since: float
    at: float = 0.0
    last: int = 0
    arrivals_per_second: float = 0.0
    # Its oldest request: the number, since when it has been the oldest, and the deadline.
    first: int = 0
    first_since: float = 0.0
    deadline: float = 0.0


class Waker:
    def __init__(
        self, role: Role, models: Sleepers, footprints: Footprints, running: Callable[[str, int], int]
    ) -> None:
        self._bus, self._catalog, self._me = role.bus, role.catalog, role.catalog.me
        self._models, self._footprints, self._running = models, footprints, running
        self._arrivals = Arrivals(self._bus, self._hear)
        # Only for models whose queues hold requests.
        self._following: dict[str, asyncio.Task[None]] = {}

    async def start(self) -> None:
        await self._bus.subscribe(self._bus.names.internal("wake"), self._hear_wake)

    def attend(self, model: str) -> None:
        """Waits for a model's requests, be they queued already or yet to come."""
        self.forget(model)
        self._arrivals.watch(model)

    def forget(self, model: str) -> None:
        self._arrivals.forget(model)
        if task := self._following.pop(model, None):
            cancel(task)

    def _hear(self, model: str, is_live: bool) -> None:
        self._models.resume(model)
        spec, sleeping, now = self._models.specs.get(model), self._models.sleeping(model), time.monotonic()
        if spec and sleeping == spec.versions[:1] == spec.versions[-1:] and not self._running(model, sleeping[0]):
            need = Need.LIVE if is_live or has_sequences(spec.config) else Need.BACKGROUND
            self._offer(spec, sleeping[0], Demand(need, now, 1, now + spec.default_timeout, True), None, 0)
            pause = _LOOK_SECONDS
        else:
            # Only the queue shows which version is asked for. One that is awake may be asked all the time.
            pause = _STORING_SECONDS if spec and sleeping == spec.versions else _SHORT_LOOK_SECONDS
        if model not in self._following:
            self._following[model] = spawn(self._follow(model, _Looks(now), pause))

    def _hear_wake(self, message: Message) -> None:
        """Loads a version whose tensors somebody has to know."""
        model, version = msgpack.unpackb(message.data)
        if version in self._models.sleeping(model):
            self._offer(self._models.specs[model], version, Demand.now(Need.LIVE, is_quiet=True), None, 0)

    async def _follow(self, model: str, looks: _Looks, pause: float) -> None:
        """Looks at a queue for as long as it holds requests, and a version has no instance here."""
        while True:
            await asyncio.sleep(pause)
            pause, is_empty = max(_LOOK_SECONDS, len(self._following) / _MOST_LOOKS_PER_SECOND), False
            with contextlib.suppress(*BROKER_ERRORS):
                is_empty = not self._models.sleeping(model) or not await self._look(model, looks)
            if self._following.get(model) is not asyncio.current_task():
                return
            if is_empty:
                del self._following[model]
                self._models.settle(model)
                return

    async def _look(self, model: str, looks: _Looks) -> bool:
        """Has each sleeping version follow its part of the queue. Returns whether the queue holds anything."""
        running = {version: self._running(model, version) for version in self._models.sleeping(model)}
        state = await queues.state_of(self._bus, model)
        if state.messages and state.first != looks.first:
            looks.first_since = time.monotonic() if looks.first else looks.since
            looks.first, looks.deadline = state.first, looks.first_since + await self._patience_of(model, state.first)
        if self._following.get(model) is not asyncio.current_task():
            return False
        now = time.monotonic()
        looks.arrivals_per_second = (state.last - looks.last) / (now - looks.at) if looks.at else 0.0
        looks.at, looks.last = now, state.last
        for version in self._models.sleeping(model):
            spec = self._models.specs[model]
            lanes = {lane: count for lane, count in state.by_lane.items() if spec.version_for(lane.version) == version}
            if (backlog := sum(lanes.values()) - running.get(version, 0)) > 0:
                need = Need.BACKGROUND if all(map(spec.is_background, lanes)) else Need.LIVE
                self._offer(spec, version, Demand(need, looks.since, backlog, looks.deadline, True), looks, backlog)
            elif (group := self._models.group(spec, version)) and (old := group.demand) and old.backlog:
                # Its requests were cancelled, are late, or were served elsewhere.
                # A download goes on, or one that outlasts a request's timeout would never end.
                group.wake(old._replace(backlog=0, is_kept=True) if old.is_kept or group.is_fetching else None)
        return bool(state.messages)

    async def _patience_of(self, model: str, number: int) -> float:
        """For how many seconds a queued request may wait."""
        stored = await jetstream.read(self._bus, self._bus.names.stream(model), seq=number)
        spec, parameters = self._models.specs.get(model) or ModelSpec(model), None
        lane = stored and spec.versions and split_subject(stored.subject)[1]
        if not (stored and isinstance(lane, Lane)):
            return spec.default_timeout
        with contextlib.suppress(InferenceError):
            parameters = decode(stored.data, self._bus.settings.limits)[0].get("parameters")
        limits = spec.policy_of(lane).limits(parameters, spec.default_timeout)
        return min(limits.total, limits.in_queue)

    def _offer(self, spec: ModelSpec, version: int, demand: Demand, looks: _Looks | None, queued: int) -> None:
        """Wakes a version, unless that is for another worker to do."""
        group, digest = self._models.group(spec, version), spec.digest_for(version)
        if group and (old := group.demand):
            need = min(old.need, demand.need) if old.is_kept or not demand.backlog else demand.need
            both = (demand if demand.backlog else old)._replace(need=need, is_quiet=old.is_quiet)
            # What was to load with no request still is, should another worker serve this one.
            is_kept = old.is_kept or demand.is_kept or old.need is Need.SPARE
            # The looks begin anew when another version is evicted, which must not cost this one its place.
            since = min(old.since, both.since) if old.backlog else both.since
            self._models.wake(spec, version, both._replace(since=since, is_kept=is_kept))
            return
        others = {m.id: m for m in self._catalog.view.members.values() if m.role == "worker" and m.id != self._me.id}
        reports = {name: [r for r in member.instances if r.digest == digest] for name, member in others.items()}
        active = {name: [r for r in own if r.state in (State.READY, State.LOADING)] for name, own in reports.items()}
        turn = self._order(spec, digest, reports).index(self._me.id) if others else 0
        if not any(active.values()):
            patience = _LOOK_SECONDS if _has_room(self._me) else _TAKEOVER_SECONDS
            if time.monotonic() - demand.since >= turn * patience:
                self._models.wake(spec, version, demand)
        elif looks and not turn and all(r.state == State.READY for own in active.values() for r in own):
            most = sum(others[name].bounds.get(spec.name, [0, len(own)])[1] for name, own in active.items() if own)
            capacity = max(report.capacity for own in active.values() for report in own)
            # A step that stays queued waits for a slot, which no rate shows.
            lacks_slots = has_sequences(spec.config) and queued > most and looks.at - looks.first_since > 1
            if lacks_slots or needs_another(queued, most, looks.arrivals_per_second, capacity):
                self._models.wake(spec, version, demand, is_helper=True)

    def _order(self, spec: ModelSpec, digest: str, reports: dict[str, list[InstanceReport]]) -> list[str]:
        """The workers that could load a version and have no instance of it, this one included."""
        stored = self._footprints.stored(digest)
        workers = {member.id: member for member in self._catalog.view.on_demand_workers(spec)} | {self._me.id: self._me}
        free = [
            Home(name, _has_room(member), bool(stored and stored.fetched_by == name))
            for name, member in workers.items()
            if all(
                r.state in (State.ASLEEP, State.DRAINING, State.ABSENT) and not r.error for r in reports.get(name, ())
            )
        ]
        return in_order(spec.name, free)

    def is_first_for(self, spec: ModelSpec) -> bool:
        return self._order(spec, spec.digests[-1], {})[0] == self._me.id


def _has_room(worker: Member) -> bool:
    budget, used = worker.memory.get(HOST, (1, 0))
    return used < _FULL_SHARE * budget

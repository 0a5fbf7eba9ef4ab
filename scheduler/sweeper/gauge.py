"""Looks at a queue's length, and tells the gateways what they cannot see for themselves."""

from collections import Counter

from nats.aio.subscription import Subscription

from ...runtime.queue import queues
from ...runtime.queue.queues import QueueState
from ...runtime.role import Role
from ...runtime.telemetry import stats
from ...runtime.telemetry.stats import ModelStats
from ...schemas.fleet.catalog import ModelSpec, Rank
from ...schemas.wire.messages import pack
from ...schemas.wire.names import Lane


class Gauge:
    def __init__(self, role: Role, spec: ModelSpec, last_counted: int | None) -> None:
        self._role, self._bus, self._spec = role, role.bus, spec
        self._last_counted = last_counted
        self._announced: Counter[Rank] = Counter()
        self._subscriptions: list[Subscription] = []
        # Messages that are no live arrivals: those since the last look, and those that it found not yet stored.
        self._discounted = self._carried = 0

    def discount(self, messages: int) -> None:
        """Keeps the sweeper's own copies, and background requests, from counting as arrivals."""
        self._discounted += messages

    async def stop(self) -> None:
        while self._subscriptions:
            await self._bus.unsubscribe(self._subscriptions.pop())

    async def look(self, has_read_some: bool) -> QueueState:
        """While requests that have been read remain, the count needs no read to confirm it."""
        state = await (queues.counted_state_of if has_read_some else queues.state_of)(self._bus, self._spec.name)
        if not self._subscriptions and _background_in(state):
            state = await self._hear_background()
        arrivals = 0 if self._last_counted is None else max(0, state.last - self._last_counted - self._carried)
        stats_of(self._role, self._spec, Lane()).row[stats.ARRIVALS] += max(0, arrivals - self._discounted)
        self._carried = 0 if self._last_counted is None else max(0, self._discounted - arrivals)
        self._last_counted, self._discounted = state.last, 0
        lengths = lengths_of(self._spec, state)
        if lengths or self._announced:
            # What the other gateways, and producers on NATS, have queued.
            self._bus.send(self._bus.names.length(self._spec.name), pack([(*rank, n) for rank, n in lengths.items()]))
        self._announced = lengths
        return state

    async def _hear_background(self) -> QueueState:
        """Counts background requests from now on, since the broker counts only all of a queue's arrivals together."""
        subject, before = self._bus.names.infer(self._spec.name), self._discounted
        for pattern in (f"{subject}.background", f"{subject}.*.background"):
            self._subscriptions.append(await self._bus.subscribe(pattern, lambda _: self.discount(1)))
        state = await queues.counted_state_of(self._bus, self._spec.name)
        self._discounted = before + _background_in(state)
        return state


def _background_in(state: QueueState) -> int:
    return sum(count for lane, count in state.by_lane.items() if lane.is_background)


def lengths_of(spec: ModelSpec, state: QueueState) -> Counter[Rank]:
    lengths = Counter[Rank]()
    for lane, count in state.by_lane.items():
        lengths[spec.rank_of(lane)] += count
    return lengths


def stats_of(role: Role, spec: ModelSpec, lane: Lane) -> ModelStats:
    """Where what happens in a lane is counted."""
    if not spec.versions:
        return ModelStats()
    return role.stats[spec.name, lane.version if lane.version in spec.versions else spec.versions[-1]]

"""Looks at a queue's length, and tells the gateways what they cannot see for themselves."""

from collections import Counter

from ...runtime.queue import queues
from ...runtime.queue.queues import QueueState
from ...runtime.role import Role
from ...runtime.telemetry import stats
from ...runtime.telemetry.stats import ModelStats
from ...schemas.fleet.catalog import ModelSpec, Rank
from ...schemas.wire.messages import pack
from ...schemas.wire.names import Lane


class Gauge:
    def __init__(self, role: Role, spec: ModelSpec) -> None:
        self._role, self._bus, self._spec = role, role.bus, spec
        self._last_counted: int | None = None
        self._announced: Counter[Rank] = Counter()

    def discount(self, copies: int) -> None:
        """Keeps the sweeper's own copies from counting as arrivals."""
        self._last_counted = (self._last_counted or 0) + copies

    async def look(self, has_read_some: bool) -> QueueState:
        """While requests that have been read remain, the count needs no read to confirm it."""
        state = await (queues.counted_state_of if has_read_some else queues.state_of)(self._bus, self._spec.name)
        if self._last_counted is not None:
            stats_of(self._role, self._spec, Lane()).row[stats.ARRIVALS] += max(0, state.last - self._last_counted)
        self._last_counted = state.last
        lengths = lengths_of(self._spec, state)
        if lengths or self._announced:
            # What the other gateways, and producers on NATS, have queued.
            self._bus.send(self._bus.names.length(self._spec.name), pack([(*rank, n) for rank, n in lengths.items()]))
        self._announced = lengths
        return state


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

"""Applies fair shares to one model's queue: it moves the requests of tenants that are owed time ahead of the others.

It acts only on a queue in which several tenants wait. Without it, as between two leaders, requests run in order.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import takewhile
from math import ceil, inf

import msgpack
from nats.aio.subscription import Subscription

from ...runtime.nats.wire import Message
from ...runtime.queue import queues
from ...runtime.queue.overtaking import Notice, move_ahead
from ...runtime.queue.queues import QueueState
from ...runtime.role import Role
from ...schemas.config.model_config import is_decoupled, is_ensemble
from ...schemas.fleet.catalog import BACKGROUND, ModelSpec, Rank
from ...schemas.wire.generation import generates_text
from ...schemas.wire.names import Lane, escape
from ..policy.admission import Supply
from ..policy.shares import Shares, excess
from ..weights import Weights
from .backlog import Entry
from .gauge import lengths_of

# Between a sweeper's passes while requests are being moved. A request waits this long at most to be noticed.
QUICK_PASS_SECONDS = 0.015
# A queue whose oldest request is younger than this is served in order, since reading it would cost more than it gains.
_CONTESTED_SECONDS = 0.05
# How far ahead requests are moved, so that instances do not run out of them between passes.
_LEAD_SECONDS = 0.04
_MOST_MOVED, _MOST_BYTES_MOVED = 256, 4 << 20
_RECENT_SECONDS = 2.0
_UNTIMED_SECONDS = 0.01
# The rest of a queue is kept free for the tenants that have not filled it.
_FULLEST, _FULL_ENOUGH = 0.9, 0.88
_MOST_IN_BACKGROUND = 0.5


class Sharing:
    def __init__(self, role: Role, spec: ModelSpec) -> None:
        self._role, self._bus, self._spec, self._weights = role, role.bus, spec, Weights(role.bus)
        self._subscription: Subscription | None = None
        # The named tenant that was last seen, when that was, and when it was last another than the one before.
        self._last_tenant, self._seen_at, self._changed_at, self._moved_at = "", -inf, -inf, -inf
        self.start_over()

    def start_over(self) -> None:
        """For an empty queue, in which nobody is owed anything."""
        self._shares = defaultdict[int, Shares](self._new_shares)
        # Of the waiting requests, by number.
        self._lanes: dict[int, Lane] = {}
        self._ensured_at: dict[Lane, float] = {}
        # How many requests instances held at the last look.
        self._held = Counter[Rank]()

    def _new_shares(self) -> Shares:
        config = self._spec.config
        # Their requests are mostly served where no instance can time it, and so count alike.
        is_untimed = is_ensemble(config) or (is_decoupled(config) and not generates_text(config))
        return Shares(self._weights.of, _UNTIMED_SECONDS) if is_untimed else Shares(self._weights.of)

    async def start(self) -> None:
        subject = self._bus.names.internal("served", escape(self._spec.name))
        self._subscription = await self._bus.subscribe(subject, self._hear_report)

    async def stop(self) -> None:
        if self._subscription:
            await self._bus.unsubscribe(self._subscription)

    def _hear_report(self, message: Message) -> None:
        version, tenants = msgpack.unpackb(message.data)
        for tenant, (seconds, ended) in tenants.items():
            self._note_tenant(tenant)
            if version in self._shares:
                self._shares[version].report(tenant, seconds, ended)

    def _note_tenant(self, tenant: str) -> None:
        self._seen_at = now = time.monotonic()
        if self._last_tenant not in ("", tenant):
            self._changed_at = now
        self._last_tenant = tenant

    @property
    def is_moving(self) -> bool:
        return time.monotonic() < self._moved_at + _RECENT_SECONDS

    def wants_young_requests(self, oldest_seconds: float, read_age: float) -> bool:
        """Whether each request should be read as it comes, because it might have to pass the others."""
        now = time.monotonic()
        if now < self._changed_at + _RECENT_SECONDS:
            return oldest_seconds > _CONTESTED_SECONDS
        return oldest_seconds > read_age and (now < self._seen_at + _RECENT_SECONDS or self.has_tenants)

    @property
    def has_tenants(self) -> bool:
        return bool(self._last_tenant and self._lanes)

    def add(self, number: int, entry: Entry) -> None:
        """Notes a request that has been read."""
        if entry.tenant:
            self._note_tenant(entry.tenant)
        if not (entry.lane.is_ahead or entry.lane.is_late):
            version, level = self._spec.rank_of(entry.lane)
            self._shares[version].add(level, number, entry.tenant)
            self._lanes[number] = entry.lane

    def remove(self, number: int, *, has_started: bool = False) -> None:
        if (lane := self._lanes.pop(number, None)) is not None:
            version, level = self._spec.rank_of(lane)
            self._shares[version].remove(level, number, has_started=has_started)

    def refund(self, entry: Entry) -> None:
        """Notes that the sweeper has ended a request. One that was moved has been charged, and will not be reported."""
        if entry.lane.is_ahead:
            self._shares[self._spec.rank_of(entry.lane).version].refund(entry.tenant)

    def forget_before(self, first: int) -> None:
        for number in self._numbers_up_to(first - 1):
            self.remove(number, has_started=True)

    def _numbers_up_to(self, last: int) -> list[int]:
        return list(takewhile(lambda number: number <= last, self._lanes))

    def waiting_by_tenant(self) -> Counter[str]:
        return sum((shares.counts(BACKGROUND) for shares in self._shares.values()), Counter[str]())

    def is_shared(self, rank: Rank) -> bool:
        return rank.version in self._shares and self._shares[rank.version].is_shared(rank.level)

    def ahead_of(self, entry: Entry) -> int:
        """About how many requests of its own level start before this one, which is its tenant's newest."""
        version, level = self._spec.rank_of(entry.lane)
        return self._shares[version].ahead_of(level, entry.tenant)

    def excess(self, waiting: Mapping[int, Entry], count: int) -> list[int]:
        """Which of these to refuse so that there are this many fewer. One that was moved ahead is owed its turn."""
        candidates = ((number, entry.tenant, 1) for number, entry in waiting.items() if not entry.lane.is_ahead)
        return excess(candidates, count, self._weights.of)

    async def overflow(self, state: QueueState, entries: Mapping[int, Entry]) -> list[int]:
        """The requests to refuse so that one tenant does not fill the queue, which would then refuse all alike."""
        # Until most have been read, it is not known who has most.
        if state.fullness <= _FULLEST or not self.has_tenants or len(entries) < _FULLEST * state.messages:
            return []
        for rank in lengths_of(self._spec, state):
            await self._follow_deliveries(rank, state)
        is_by_bytes = state.fullness > state.messages / queues.MAX_QUEUED
        amount = (1 - _FULL_ENOUGH / state.fullness) * state.messages * (state.mean_bytes if is_by_bytes else 1)
        waiting = ((number, entries[number]) for number in self._lanes if number in entries)
        rooms = ((number, entry.tenant, entry.size if is_by_bytes else 1) for number, entry in waiting)
        return excess(rooms, amount, self._weights.of)

    async def background_overflow(self, state: QueueState, entries: Mapping[int, Entry]) -> list[int]:
        """The background requests to refuse so that half of the queue stays free for live ones."""
        if state.fullness <= _MOST_IN_BACKGROUND:
            return []
        for rank in lengths_of(self._spec, state):
            if rank.level == BACKGROUND:
                await self._follow_deliveries(rank, state)
        waiting = {n: entries[n] for n, lane in self._lanes.items() if lane.is_background and n in entries}
        # What share of the queue a request takes by its count, and by each byte.
        each, each_byte = 1 / queues.MAX_QUEUED, state.fullness / max(1, state.messages * state.mean_bytes)
        rooms = [(number, entry.tenant, max(each, entry.size * each_byte)) for number, entry in waiting.items()]
        return excess(rooms, sum(room for *_, room in rooms) - _MOST_IN_BACKGROUND, self._weights.of)

    async def open_lanes(self, state: QueueState) -> None:
        """Has instances pull from those lanes with requests that exist only on demand."""
        for lane in state.by_lane:
            if lane.is_on_demand and lane.ordinary in self._spec.open_lanes:
                await self._ensure(lane)
                Notice(lane).send(self._bus, self._spec.name)

    async def reorder(self, state: QueueState, oldest_seconds: float) -> list[int]:
        """Moves what should start next. Returns the numbers that those requests had."""
        ranks = lengths_of(self._spec, state) if oldest_seconds > _CONTESTED_SECONDS else ()
        return [number for rank in ranks if self.is_shared(rank) for number in await self._reorder(rank, state)]

    async def _reorder(self, rank: Rank, state: QueueState) -> list[int]:
        shares, model = self._shares[rank.version], self._spec.name
        supply = Supply.of(self._role.catalog.view, model, rank.version)
        # A text generator holds many more than it pulls at once, and several may end together.
        at_once = max(supply.most_running, self._held[rank] // 2)
        window = max(2, at_once + ceil(supply.per_second * _LEAD_SECONDS))
        window = min(window, _MOST_MOVED, _MOST_BYTES_MOVED // max(1, state.mean_bytes) + 1)
        # Some of the oldest are with instances. Asking which is only worth it if the order may be wrong.
        if not supply.most_running or not shares.overtakers(rank.level, window + 2 * at_once, at_once):
            return []
        room = window - await self._follow_deliveries(rank, state)
        by_lane, moved = defaultdict[Lane, list[int]](list), list[int]()
        for number in shares.overtakers(rank.level, max(2, room), at_once) if room > 0 else ():
            by_lane[self._lanes[number]].append(number)
        for lane, numbers in by_lane.items():
            await self._ensure(lane.ahead)
            moved += await move_ahead(self._bus, model, lane, numbers)
            self._moved_at = time.monotonic()
            # One that could not be moved counts as started too, or it would be tried again and again.
            for number in numbers:
                self.remove(number, has_started=True)
        return moved

    async def _ensure(self, lane: Lane) -> None:
        """Looks again now and then, since a queue that is closed or made anew loses its consumers."""
        if time.monotonic() > self._ensured_at.get(lane, -inf) + _RECENT_SECONDS:
            await queues.ensure_lane(self._bus, self._spec, lane)
            self._ensured_at[lane] = time.monotonic()

    async def _follow_deliveries(self, rank: Rank, state: QueueState) -> int:
        """Notes what instances have taken from a level. Returns how many moved requests they have not yet."""
        untaken = self._held[rank] = 0
        for lane in [lane for lane in state.by_lane if self._spec.rank_of(lane) == rank]:
            if not (info := await queues.consumer_of(self._bus, self._spec.name, lane)):
                continue
            self._held[rank] += info["num_ack_pending"]
            untaken += info["num_pending"] if lane.is_ahead else 0
            for number in () if lane.is_ahead else self._numbers_up_to(info["delivered"]["stream_seq"]):
                if self._lanes[number] == lane:
                    self.remove(number, has_started=True)
        return untaken

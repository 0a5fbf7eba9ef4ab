"""Takes entries from the lanes of one model, or of one tenant's tasks of one kind, as far as there is room for them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

from ...runtime.alarm import Alarm
from ...runtime.jobs.calls import StoreAway
from ...runtime.jobs.queue import JobLane
from ...runtime.nats.wire import Message
from ...runtime.process import spawn
from ...scheduler.policy.job_shares import JobShares, WindowSize
from ..core import Core

# Entries are taken in batches, once this part of the places is free.
_REFILL_SHARE = 4
_PAUSE_SECONDS = 0.25


class WindowHost(Protocol):
    core: Core

    def begin(self, window: "Window", lane: JobLane, entry: Message) -> None: ...
    def may_serve(self, lane: JobLane) -> bool: ...


class Window:
    def __init__(self, host: WindowHost, least_size: Callable[[], int]) -> None:
        self.shares, self._size = JobShares(), WindowSize()
        # How many places are taken.
        self.taken = 0
        self._host, self._least_size = host, least_size
        # The lanes that may have entries at hand, with the one whose turn it is first.
        self._waiting: dict[JobLane, None] = {}
        self._with_consumer: set[JobLane] = set()
        self._paused: set[JobLane] = set()
        self._resumption = Alarm(self._resume)
        self._is_filling = False

    @property
    def is_idle(self) -> bool:
        return not (self.taken or self._is_filling)

    def wake(self, lane: JobLane) -> None:
        self._waiting[lane] = None
        self.fill()

    def pause(self, lane: JobLane) -> None:
        """Leaves a lane alone for a moment, since what was taken from it could not be run."""
        self._paused.add(lane)
        self._resumption.set(time.monotonic() + _PAUSE_SECONDS)

    def _resume(self) -> None:
        self._paused.clear()
        self.fill()

    def free_place(self) -> None:
        self.taken -= 1
        self._size.note_end(time.monotonic())
        self.fill()

    def fill(self) -> None:
        if not self._is_filling and self._waiting and self._room():
            self._is_filling = True
            spawn(self._fill())

    def _room(self) -> int:
        room = (size := self._size.at(time.monotonic(), self._least_size())) - self.taken
        return room if room >= max(1, size // _REFILL_SHARE) else 0

    async def _fill(self) -> None:
        while (room := self._room()) and (lanes := self._lanes_by_tenant()):
            weights = dict.fromkeys(lanes, 1.0) | self._host.core.keys.weights_of(lanes)
            pulls = []
            for tenant, count in self.shares.deal(room, weights).items():
                own = lanes[tenant][:count]
                each, more = divmod(count, len(own))
                pulls += [self._take(lane, each + (index < more), weights[tenant]) for index, lane in enumerate(own)]
            await asyncio.gather(*pulls)
        self._is_filling = False

    def _lanes_by_tenant(self) -> dict[str, list[JobLane]]:
        lanes = defaultdict[str, list[JobLane]](list)
        for lane in self._waiting:
            if lane not in self._paused and self._host.may_serve(lane):
                lanes[lane.tenant].append(lane)
        return lanes

    async def _take(self, lane: JobLane, count: int, weight: float) -> None:
        # Before the pull, so that a notice which comes meanwhile is not lost.
        del self._waiting[lane]
        try:
            entries, is_drained = await self._host.core.jobs.queue.take(lane, count, lane in self._with_consumer)
            self._with_consumer.add(lane)
        except StoreAway:
            # The runner's next look at the queue wakes the lane again.
            entries, is_drained = [], True
        if not is_drained:
            self._waiting[lane] = None
        self.shares.give_back(lane.tenant, count - len(entries), weight)
        for entry in entries:
            self._host.begin(self, lane, entry)

"""Follows how much of each pool of memory a worker's instances take, and how much they may."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable
from math import inf
from pathlib import Path

from humanfriendly import format_size

from ....runtime.alarm import Alarm
from ....runtime.logs import log
from ....runtime.process import spawn
from ....runtime.storage.stores import in_thread
from ....runtime.telemetry.kernel import memory_bytes
from ....scheduler.policy.memory.demand import Phase, Pool, Sizes
from ....scheduler.policy.memory.residents import total_size
from ....schemas.config.model_config import is_pinned
from ....schemas.fleet.catalog import Member
from ...placement import Slot
from .allocation import Allocation
from .footprints import GPU, Footprints
from .measuring import HOST, MemoryReader, MemoryReading, gpu_pool

# Kept free for the other roles and for growth: a share of the machine or container, within these bytes.
_RESERVE_SHARE, _LEAST_RESERVE, _MOST_RESERVE = 16, 48 << 20, 256 << 20
# Measuring walks a process's page tables, so a large one is measured less often.
_LOADING_PAUSE_SECONDS, _PAUSE_IN_READINGS = 0.025, 10
_KNOWN_LOAD_PAUSE_SECONDS, _SERVING_PAUSE_SECONDS = 0.25, 0.9
_FRESH_SECONDS, _STUCK_SECONDS, _SHIFT_SECONDS = 2.0, 2.0, 5.0
_NOTABLE_CHANGE = 0.1


class MemoryAccount:
    def __init__(self, me: Member, budgets: Sizes, footprints: Footprints, on_change: Callable[[], None]) -> None:
        """`budgets` are those of the flags, for the host and for each GPU."""
        self.allocations: dict[str, Allocation] = {}
        self._me, self._budgets, self._footprints, self._on_change = me, budgets, footprints, on_change
        self._reserve = min(max(memory_bytes() // _RESERVE_SHARE, _LEAST_RESERVE), _MOST_RESERVE)
        if budgets.get(HOST, 0) > (most := memory_bytes() - 2 * self._reserve):
            limit = f"at most {format_size(most, binary=True)}, less what other processes take"
            log.warning("--memory-budget is more than this machine or container has room for", limit=limit)
        self._reader: MemoryReader | None = None
        # By pool: what is free, and what the instances could have if they had that too.
        self._free, self._reach = Sizes(), Sizes()
        self._read_at = self._began_at = -inf
        self._reading: asyncio.Task[None] | None = None
        self._next_reading = Alarm(self.measure_soon)
        # When an instance last came or went, which changes the others' shares of the pages that they have in common.
        self._shifted_at = -inf

    @property
    def _gpus(self) -> list[str]:
        return self._me.gpus if GPU in self._budgets else []

    def by_pool(self, sizes: Sizes, slot: Slot) -> Sizes:
        """A footprint's sizes for an instance in this slot. One that places itself may use every GPU."""
        devices = {"CPU": (), "GPU": (slot.device,)}.get(slot.kind, range(len(self._gpus))) if self._gpus else ()
        return {HOST: sizes[HOST], **{gpu_pool(device): sizes.get(GPU, 0) for device in devices}}

    def pools(self) -> dict[str, Pool]:
        pools = {}
        for name in (HOST, *map(gpu_pool, range(len(self._gpus)))):
            flag = self._budgets.get(HOST if name == HOST else GPU) or 1 << 62
            reach, reserve = self._reach.get(name, 1 << 62), self._reserve if name == HOST else 0
            pools[name] = Pool(min(flag, reach - 2 * reserve), min(flag, reach - reserve), reach - reserve * 3 // 4)
        return pools

    def _used(self) -> Counter[str]:
        return total_size(allocation.resident for allocation in self.allocations.values())

    @property
    def is_over(self) -> bool:
        used = self._used()
        return any(used[name] > max(0, pool.budget) for name, pool in self.pools().items())

    def add(self, allocation: Allocation) -> None:
        self.allocations[allocation.instance.launch.name] = allocation

    def remove(self, name: str) -> None:
        del self.allocations[name]
        self._shifted_at = time.monotonic()
        self._announce()

    def begin_load(self, name: str) -> None:
        """Watches a process from its start, which may be a restart."""
        if (allocation := self.allocations.get(name)) and allocation.resident.phase is not Phase.LEAVING:
            allocation.enter(Phase.LOADING)
            allocation.sizes, allocation.free_before = {}, self._free
            allocation.resident.sizes, allocation.resident.growth = allocation.resident.sizes or allocation.reserved, 0
            self._watch(allocation, 0.0)
            # Should memory run out between two readings, the kernel then kills an instance, and not a broker.
            with contextlib.suppress(OSError):
                Path(f"/proc/{allocation.instance.pid}/oom_score_adj").write_text("1000")

    def _watch(self, allocation: Allocation, reading_seconds: float) -> None:
        least = _LOADING_PAUSE_SECONDS if allocation.resident.is_unknown else _KNOWN_LOAD_PAUSE_SECONDS
        least = max(least, min((time.monotonic() - allocation.resident.since) / 200, _KNOWN_LOAD_PAUSE_SECONDS))
        allocation.measurable_at = time.monotonic() + max(least, _PAUSE_IN_READINGS * reading_seconds)
        self._next_reading.set(allocation.measurable_at)

    async def finish_load(self, allocation: Allocation) -> float:
        """Measures an instance that has loaded, and returns how long that took it."""
        seconds = time.monotonic() - allocation.resident.since
        # Measuring would add a tenth to a small model's load. One that stays is measured at the next beat.
        if known := allocation.is_measured and self._footprints.note_reload(allocation.group, seconds):
            allocation.sizes = self.by_pool(known, allocation.instance.launch.slot)
        # A reading that is under way may have begun too early.
        for _ in range(0 if known else 1 + bool(self._reading and not self._reading.done())):
            allocation.measurable_at = 0.0
            self.measure_soon()
            assert self._reading
            await asyncio.wait([self._reading], timeout=_STUCK_SECONDS)
        if allocation.resident.phase is Phase.LOADING:
            if not known:
                self.note_load(allocation, is_complete=True)
            allocation.enter(Phase.SERVING)
            allocation.resident.sizes = allocation.reserved | allocation.sizes
            allocation.resident.load_seconds = (allocation.resident.load_seconds + seconds) / 2 if known else seconds
            self._shifted_at, allocation.free_before = time.monotonic(), {}
            allocation.measurable_at = self._shifted_at + _KNOWN_LOAD_PAUSE_SECONDS
            self._announce()
        return seconds

    def note_load(self, allocation: Allocation, *, is_complete: bool) -> None:
        """Remembers what a load took. One that was ended takes at least what it had reached."""
        if allocation.sizes:
            sizes = _by_kind(allocation.reserved | allocation.sizes)
            peaks = sizes | {HOST: max(sizes[HOST], allocation.peak)}
            if not is_complete:
                peaks = {kind: max(peaks[kind], size) for kind, size in _by_kind(allocation.resident.sizes).items()}
            self._footprints.note_load(
                allocation.group, sizes, peaks, time.monotonic() - allocation.resident.since, is_complete
            )

    def beat(self, *, is_wanted: bool) -> None:
        if is_wanted or self._due(time.monotonic()):
            self.measure_soon()

    def is_stale(self, now: float) -> bool:
        """Whether what is free was read too long ago to go by. A reading that hangs in a driver is not waited for."""
        is_stuck = self._reading and not self._reading.done() and now - self._began_at > _STUCK_SECONDS
        return now - self._read_at > _FRESH_SECONDS and not is_stuck

    def _due(self, now: float) -> list[Allocation]:
        # What a load has taken is then missing from the budget, so it has to be measured with what is free.
        is_limited_by_machine = self.pools()[HOST].budget != self._budgets.get(HOST)

        def is_due(allocation: Allocation) -> bool:
            if allocation.resident.phase is Phase.LOADING:
                return is_limited_by_machine or now + 0.001 >= allocation.measurable_at
            # Shares shift with every load, so an idle instance is measured for that only now and then.
            is_outdated = allocation.measurable_at < min(self._shifted_at, now - _SHIFT_SECONDS)
            return is_outdated or (allocation.has_worked and now >= allocation.measurable_at)

        return [
            allocation for allocation in self.allocations.values() if allocation.instance.pid and is_due(allocation)
        ]

    def measure_soon(self) -> None:
        if not self._reading or self._reading.done():
            self._began_at, self._reading = time.monotonic(), spawn(self._measure())

    async def _measure(self) -> None:
        reader = self._reader = self._reader or MemoryReader(self._gpus)
        due = {allocation.instance.pid: allocation for allocation in self._due(time.monotonic())}

        def read(_: object) -> tuple[MemoryReading, float]:
            began = time.thread_time()
            return reader.read(due), time.thread_time() - began

        try:
            reading, seconds = await in_thread(read)
        except RuntimeError:
            # The worker is out of threads.
            reading, seconds = read(None)
        self._read_at, self._free = time.monotonic(), reading.free
        for pid, allocation in due.items():
            self._note(allocation, reading, pid, seconds)
        taken = sum((Counter(allocation.sizes) for allocation in self.allocations.values()), Counter[str]())
        self._reach = {name: free + taken[name] for name, free in reading.free.items()}
        loading = [a for a in self.allocations.values() if a.resident.phase is Phase.LOADING and a.instance.pid]
        self._next_reading.set(min((allocation.measurable_at for allocation in loading), default=inf))
        self._announce()
        self._on_change()

    def _note(self, allocation: Allocation, reading: MemoryReading, pid: int, seconds: float) -> None:
        resident, sizes = allocation.resident, reading.sizes.get(pid)
        if sizes:
            for name in allocation.reserved.keys() & allocation.free_before.keys() & reading.free.keys() - sizes.keys():
                sizes[name] = max(allocation.free_before[name] - reading.free[name], 0) or allocation.reserved[name]
            allocation.sizes, allocation.peak = allocation.sizes | sizes, reading.peaks[pid]
        if resident.phase is Phase.LOADING:
            resident.sizes = dict(Counter(allocation.reserved) | Counter(allocation.sizes))
            self._watch(allocation, seconds)
        else:
            resident.growth += sum(size - resident.sizes.get(name, 0) for name, size in allocation.sizes.items())
            resident.sizes, allocation.has_worked = resident.sizes | allocation.sizes, False
            allocation.measurable_at = self._read_at + max(_SERVING_PAUSE_SECONDS, 10 * _PAUSE_IN_READINGS * seconds)
            self._footprints.note_growth(allocation.group, _by_kind(resident.sizes))

    def _announce(self) -> None:
        """Puts the figures into the next announcement, where they have changed enough for every member to hear."""

        def has_changed(old: int, new: int) -> bool:
            return abs(new - old) > _NOTABLE_CHANGE * abs(old)

        for allocation in self.allocations.values():
            report = allocation.instance.report
            sizes = allocation.sizes if allocation.instance.pid else {}
            if any(has_changed(report.memory.get(name, 0), size) for name, size in sizes.items()):
                report.memory, report.is_pinned = (
                    dict(allocation.sizes),
                    is_pinned(allocation.instance.launch.spec.config),
                )
        used = sum(
            (Counter(allocation.instance.report.memory) for allocation in self.allocations.values()), Counter[str]()
        )
        for name, pool in self.pools().items():
            budget = self._me.memory.get(name, [0])[0]
            self._me.memory[name] = [max(0, pool.budget) if has_changed(budget, pool.budget) else budget, used[name]]


def _by_kind(sizes: Sizes) -> Sizes:
    gpus = [size for name, size in sizes.items() if name != HOST]
    return {HOST: sizes.get(HOST, 0), **({GPU: max(gpus)} if gpus else {})}

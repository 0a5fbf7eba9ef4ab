"""Keeps a worker's instances within its memory: tells the residency policy how things stand, and does as it says."""

import asyncio
import time
from collections import Counter
from itertools import islice
from math import inf
from typing import Protocol

from humanfriendly import format_size

from ....runtime.alarm import Alarm
from ....runtime.logs import Throttle, log
from ....runtime.role import Role
from ....runtime.telemetry import stats
from ....runtime.telemetry.kernel import count_cores
from ....scheduler.policy.memory.demand import Need, Phase, Pool, Resident, Waiter
from ....scheduler.policy.memory.residency import QUICK_LOAD_SECONDS, MemoryPlan, Shortage, plan
from ....schemas.config.sequences import has_sequences
from ...placement import Slot
from ..instance_group import InstanceGroup
from ..instance_process import InstanceProcess
from .account import MemoryAccount
from .allocation import Allocation
from .footprints import Footprints
from .measuring import HOST

# Of the groups that no request waits for, the policy sees only the first few. So a thousand cost no more.
_SPARES_SHOWN, _TRIALS_SHOWN = 64, 2
_SOONEST_SECONDS, _LATEST_SECONDS = 0.005, 0.25
_OUTGROWN_SHOWN_SECONDS = 300.0


class GroupOwner(Protocol):
    def instance_changed(self) -> None: ...
    def group_changed(self, group: InstanceGroup) -> None:
        """Called when a group has lost an instance or its demand, or has to wait."""


class MemoryManager:
    def __init__(self, role: Role, owner: GroupOwner, budgets: dict[str, int]) -> None:
        self.footprints = Footprints(role.catalog, budgets)
        self.account = MemoryAccount(role.catalog.me, budgets, self.footprints, self.replan)
        self._role, self._owner, self._allocations = role, owner, self.account.allocations
        # The groups that lack an instance, in the order in which they asked, each with its waiters and their slots.
        self._wanting: dict[InstanceGroup, dict[Waiter, Slot]] = {}
        self._most_loads = count_cores() + 1
        self._next_look, self._is_due = Alarm(self._plan), False
        self._changed_at, self._throttle = 0.0, Throttle(60)
        self._outgrown_at: dict[str, float] = {}

    @property
    def wanting(self) -> int:
        return len(self._wanting)

    def follow(self, group: InstanceGroup) -> None:
        """Notes which instances a group lacks, and why it wants them."""
        if group.missing:
            self._wanting[group] = {}
        elif self._wanting.pop(group, None) is None:
            return
        self.replan()

    def replan(self) -> None:
        if not self._is_due and (self._wanting or self.account.is_over or self._closed):
            self._is_due, self._changed_at = True, time.monotonic()
            asyncio.get_running_loop().call_soon(self._plan)

    @property
    def _closed(self) -> bool:
        return any(allocation.is_closed for allocation in self._allocations.values())

    def holds_back(self, name: str) -> bool:
        """Whether an instance must take no requests: it is closed, or may yet prove larger than the budget."""
        allocation = self._allocations.get(name)
        return bool(allocation) and (allocation.is_closed or not allocation.is_measured)

    async def instance_loaded(self, name: str) -> None:
        if (allocation := self._allocations.get(name)) and allocation.resident.phase is Phase.LOADING:
            seconds = await self.account.finish_load(allocation)
            self._count(allocation.group, stats.LOADS)
            self._count(allocation.group, stats.LOAD_US, int(seconds * 1e6))
            if self._wanting or self.account.is_over:
                self._plan()
            if allocation.resident.phase is Phase.SERVING:
                allocation.is_measured = True
                allocation.instance.brief()

    def instance_leaves(self, instance: InstanceProcess) -> None:
        if allocation := self._allocations.get(instance.launch.name):
            allocation.observe(time.monotonic())
            allocation.enter(Phase.LEAVING)

    def _instance_gone(self, instance: InstanceProcess) -> None:
        self.account.remove(instance.launch.name)
        self.replan()

    def beat(self) -> None:
        now = time.monotonic()
        for allocation in list(self._allocations.values()):
            allocation.observe(now)
            if allocation.resident.is_working and allocation.resident.phase is Phase.SERVING:
                allocation.group.ask_again()
        for model in [model for model, at in self._outgrown_at.items() if now - at > _OUTGROWN_SHOWN_SECONDS]:
            del self._outgrown_at[model], self._role.catalog.me.outgrown[model]
            self._owner.instance_changed()
        self.account.beat(is_wanted=bool(self._wanting))

    def _count(self, group: InstanceGroup, slot: int, amount: int = 1) -> None:
        self._role.stats[group.model, group.version].row[slot] += amount

    def _waiters(self, now: float) -> dict[Waiter, InstanceGroup]:
        asked, trials, spares = list[InstanceGroup](), list[InstanceGroup](), list[InstanceGroup]()
        for group in self._wanting:
            is_spare = not group.demand or group.demand.need is Need.SPARE or group.has_instance
            is_trial = group.demand and group.demand.need > Need.PINNED and not group.demand.backlog
            (asked if group.refusal else spares if is_spare else trials if is_trial else asked).append(group)
        groups = [*asked, *islice(trials, _TRIALS_SHOWN), *islice(spares, _SPARES_SHOWN)]
        for group in groups:
            if not self._wanting[group] or group.refusal:
                self._wanting[group] = {self._waiter(group, n, now): slot for n, slot in enumerate(group.missing)}
        return {waiter: group for group in groups for waiter in self._wanting[group]}

    def _waiter(self, group: InstanceGroup, number: int, now: float) -> Waiter:
        assert group.demand
        slot, demand = group.missing[number], group.demand
        footprint, is_measured = self.footprints.expected(group, slot)
        sizes, peaks = self.account.by_pool(footprint.sizes, slot), self.account.by_pool(footprint.peaks, slot)
        need = Need.SPARE if number or group.has_instance else demand.need
        # A further instance of a model that is in use may take the place of one that is not.
        backlog = demand.backlog or int(group.is_in_use)
        since = demand.since if demand.backlog else now
        waiter = Waiter(group.model, sizes, peaks, footprint.load_seconds, since, need, is_measured, backlog)
        waiter.deadline, waiter.is_unknown = demand.deadline, not (is_measured or self.footprints.predicts(group))
        return waiter

    def _is_loading_enough(self, now: float) -> bool:
        """Whether a plan would only say to wait for the loads that are under way, and can be spared."""
        residents = [allocation.resident for allocation in self._allocations.values()]
        loads = sum(r.phase is Phase.LOADING and now - r.since < QUICK_LOAD_SECONDS and not r.calls for r in residents)
        return loads >= self._most_loads and not (self._closed or self.account.is_over)

    def _plan(self) -> None:
        self._is_due, now = False, time.monotonic()
        if self.account.is_stale(now):
            self.account.measure_soon()
            return
        if self._is_loading_enough(now):
            self._next_look.set(now + _LATEST_SECONDS)
            return
        residents, serving = {a.resident: a for a in self._allocations.values()}, Counter[InstanceGroup]()
        for resident, allocation in residents.items():
            allocation.observe(now)
            resident.is_spare = resident.phase is Phase.SERVING and serving[allocation.group] > 0
            serving[allocation.group] += resident.phase is Phase.SERVING
        waiters = self._waiters(now)
        steps = plan(list(residents), list(waiters), self.account.pools(), self._most_loads, now)
        slots = {waiter: self._wanting[group][waiter] for waiter, group in waiters.items()}
        has_changed = self._refuse(steps, waiters) | self._close(steps) | self._note_holders(waiters, now)
        for resident in (*steps.evict, *steps.abort):
            self._evict(residents[resident], is_aborted=resident in steps.abort)
        for waiter, sizes in steps.load.items():
            if slots[waiter] in (group := waiters[waiter]).missing:
                self._load(group, waiter, slots[waiter], sizes)
        for group in {waiters[waiter] for waiter in steps.decline}:
            group.decline()
            self._owner.group_changed(group)
        if has_changed or steps.load or steps.evict or steps.abort or steps.decline:
            self._owner.instance_changed()
        # Nobody tells of an instance that falls idle, so it is looked for: often at first, and then less often.
        is_waiting = any(not group.refusal for group in self._wanting) or steps.close
        is_waiting = is_waiting or (self.account.is_over and not all(resident.is_idle(now) for resident in residents))
        pause = min(max(_SOONEST_SECONDS, (now - self._changed_at) / 2), _LATEST_SECONDS)
        self._next_look.set(now + pause if is_waiting else inf)

    def _load(self, group: InstanceGroup, waiter: Waiter, slot: Slot, sizes: dict[str, int]) -> None:
        is_cold = waiter.need is not Need.SPARE and bool(group.demand and group.demand.backlog)
        self._count(group, stats.COLD_STARTS, is_cold)
        instance = group.start(slot)
        self.account.add(Allocation(instance, group, waiter, sizes, self.footprints.use_of(group.digest), is_cold))
        instance.when_done(self._instance_gone)

    def _evict(self, allocation: Allocation, *, is_aborted: bool) -> None:
        group, resident = allocation.group, allocation.resident
        is_unserved = resident.phase is Phase.LOADING or not allocation.is_measured
        if resident.phase is Phase.LOADING:
            self.account.note_load(allocation, is_complete=False)
        elif not is_unserved:
            self._note_if_outgrown(allocation)
        self._count(group, stats.EVICTIONS)
        log.debug("evicting an instance", model=group.model, instance=allocation.instance.launch.name)
        if self._throttle.allows("evicting"):
            log.info("evicting models to make room; --log-level debug names each", model=group.model)
        group.evict(allocation.instance, is_wanted_again=is_unserved)
        if is_aborted:
            allocation.instance.kill()
        self._owner.group_changed(group)

    def _note_if_outgrown(self, allocation: Allocation) -> None:
        group = allocation.group
        for name, pool in self.account.pools().items():
            if (size := allocation.sizes.get(name, 0)) > pool.largest:
                reason = _explain(Shortage(name, size, max(0, pool.largest), []))
                log.warning("stopping an instance that has outgrown the budget", model=group.model, reason=reason)
                self._role.catalog.me.outgrown[group.model], self._outgrown_at[group.model] = reason, time.monotonic()
                self.footprints.doubted.add(group.digest)

    def _note_holders(self, waiters: dict[Waiter, InstanceGroup], now: float) -> bool:
        """Tells each group what its requests wait for, so that their timeouts can. Returns whether that is news."""
        holders = {
            group: _holder(waiter, list(self._allocations.values()), self.account.pools())
            for waiter, group in waiters.items()
            if waiter.need is not Need.SPARE and waiter.backlog and now >= waiter.due_at
        }
        changed = [group for group, holder in holders.items() if group.memory_held_by != holder]
        for group in changed:
            group.memory_held_by = holders[group]
        return bool(changed)

    def _close(self, steps: MemoryPlan) -> bool:
        changed = [a for a in self._allocations.values() if a.is_closed != (a.resident in steps.close)]
        for allocation in changed:
            allocation.is_closed = not allocation.is_closed
            if allocation.is_closed:
                allocation.group.closed.add(allocation.instance)
            else:
                allocation.group.closed.discard(allocation.instance)
            allocation.instance.brief()
        return bool(changed)

    def _refuse(self, steps: MemoryPlan, waiters: dict[Waiter, InstanceGroup]) -> bool:
        reasons = {waiters[w]: _explain(why) for w, why in steps.refuse.items() if not waiters[w].has_instance}
        changed = [group for group in {*waiters.values()} if bool(group.refusal) != (group in reasons)]
        for group in changed:
            group.refusal = reasons.get(group, "")
            if group.refusal:
                log.error("model failed to load", model=group.model, version=group.version, reason=group.refusal)
        steps.decline += [waiter for waiter in steps.refuse if waiters[waiter].has_instance]
        return bool(changed)


def _holder(waiter: Waiter, allocations: list[Allocation], pools: dict[str, Pool]) -> str:
    """The kind of thing that keeps a model out, if any does. It names no model, which may be another tenant's."""
    kinds: dict[str, list[Resident]] = {"a live sequence": [], "an open stream": [], "models that are busy": []}
    sequences, streams, busy = kinds.values()
    kept = list[Resident]()
    for allocation in allocations:
        resident, is_sequence = allocation.resident, has_sequences(allocation.instance.launch.spec.config)
        if resident.is_pinned or resident.is_held or resident.is_working:
            held = sequences if is_sequence else streams
            (kept if resident.is_pinned else held if resident.is_held else busy).append(resident)
    for kind, residents in kinds.items():
        kept += residents
        for name in waiter.peaks.keys() & pools.keys():
            taken = sum(resident.sizes.get(name, 0) for resident in kept)
            if any(name in r.sizes for r in residents) and waiter.peaks[name] + taken > pools[name].budget:
                return kind
    return ""


def _explain(shortage: Shortage) -> str:
    kind = "memory" if shortage.pool == HOST else f"the memory of {shortage.pool}"
    needed, available = (format_size(size, binary=True) for size in (shortage.needed, shortage.available))
    beside = f" beside {', '.join(shortage.beside[:5])}, which cannot be evicted" if shortage.beside else ""
    return f"it needs at least {needed} of {kind}, and the worker's budget has {available}{beside}"

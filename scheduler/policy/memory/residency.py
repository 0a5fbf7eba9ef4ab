"""Chooses which instances a worker loads and which it evicts.

- Room is made before a load. Idle instances go first: those that save the least loading for their bytes.
- A busy instance makes way only for a model that has waited, and only once it has had its turn. So a backlog is
  served before its model goes, and no model starves.
- One that holds a stream or a sequence is never evicted. It is closed to new ones, and goes once it holds none.
- A caller that waits for a sleeping model cannot go, nor can the streams and sequences that it has in other models.
  So that model loads first, if need be beyond the budget.
- Background work takes no memory from a model that live callers use.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import log2
from typing import NamedTuple

from .demand import Need, Phase, Pool, Resident, Sizes, Waiter
from .residents import blocked_among, enough, total_size

# A load that takes longer than this probably waits for something other than a core.
QUICK_LOAD_SECONDS = 1.0
# While other loads are under way, one of unknown size is taken to need a share of the budget, up to these bytes.
# After these seconds, what it has taken so far has to do.
_UNKNOWN_SHARE, _UNKNOWN_BYTES, _UNKNOWN_SECONDS = 4, 1 << 30, 5.0
# A load may briefly hold its weights twice.
_LOAD_OVERSHOOT = 2
_SHORT_TURN_IN_LOADS = 2
_FIRST_REOPENING_SECONDS = 16.0


class Shortage(NamedTuple):
    pool: str
    needed: int
    available: int
    # The models that keep the rest of the pool: those that are pinned, or wait for this one.
    beside: list[str]


@dataclass
class MemoryPlan:
    # Each with the memory to set aside for it.
    load: dict[Waiter, Sizes] = field(default_factory=dict)
    # These finish what they run.
    evict: list[Resident] = field(default_factory=list)
    # These are ended at once: loads that have outgrown the memory, and callers that would never finish.
    abort: list[Resident] = field(default_factory=list)
    # These take no new streams, sequences or requests, for as long as a plan says so.
    close: list[Resident] = field(default_factory=list)
    # Spare instances for which there is no room.
    decline: list[Waiter] = field(default_factory=list)
    refuse: dict[Waiter, Shortage] = field(default_factory=dict)


def plan(
    residents: Sequence[Resident], waiters: Sequence[Waiter], pools: Mapping[str, Pool], most_loads: int, now: float
) -> MemoryPlan:
    """Says what to do now. Ask again when anything changes, and from time to time while something waits."""
    return _Planner(residents, waiters, pools, now).run(most_loads)


class _Planner:
    def __init__(
        self, residents: Sequence[Resident], waiters: Sequence[Waiter], pools: Mapping[str, Pool], now: float
    ) -> None:
        self._waiters, self._pools, self._now, self._plan = waiters, pools, now, MemoryPlan()
        self._blocked = blocked_among(residents, waiters)
        self._called = {model for resident in self._blocked for model in resident.calls}
        self._pinned = [r for r in residents if r.is_pinned and r.phase is not Phase.LEAVING]
        going = [r for r in residents if r.phase is Phase.LEAVING and not r.is_held and r not in self._blocked]
        # Those that may yet be told to go.
        self._staying = [r for r in residents if r.phase is not Phase.LEAVING and not r.is_pinned]
        self._lingering = [r for r in residents if r.phase is Phase.LEAVING and r not in going]
        self._loading = [r for r in residents if r.phase is Phase.LOADING and r not in self._blocked]
        self._is_settled = not (going or self._loading)
        # Until the configured instances have loaded, there may be more room than it seems. But an ensemble's load
        # waits for its steps to load or to be declined.
        self._is_starting = any(not (resident.owes_answer or resident.calls) for resident in self._loading)
        self._held = [resident for resident in residents if resident.is_held and not resident.is_pinned]
        used, self._freeing = total_size(residents), total_size(going)
        self._free = {name: pool.budget - used[name] for name, pool in pools.items()}
        self._unknown_loads = sum(r.is_unknown and now - r.since < _UNKNOWN_SECONDS for r in self._loading)
        present = {resident.model for resident in residents}
        self._lenders = [r for r in residents if not present.isdisjoint(r.calls) and not r.is_idle(now)]

    def run(self, most_loads: int) -> MemoryPlan:
        self._shed_the_oversized()
        self._shed_pinned_latecomers()
        self._shed_the_excess()
        loads = sum(self._now - resident.since < QUICK_LOAD_SECONDS for resident in self._loading)
        for waiter in sorted(self._waiters, key=self._urgency):
            if shortage := self._shortage(waiter, [] if waiter.need is Need.SPARE else self._pinned, "largest"):
                self._plan.refuse[waiter] = shortage
            elif loads < most_loads:
                loads += self._admit(waiter)
        return self._plan

    def _urgency(self, waiter: Waiter) -> tuple[bool, Need, bool, float]:
        is_due = self._now >= waiter.due_at
        rank = waiter.due_at if is_due else waiter.load_seconds / max(1, waiter.backlog)
        return not self._is_called(waiter), waiter.need, not is_due, rank

    def _is_called(self, waiter: Waiter) -> bool:
        return waiter.model in self._called and waiter.need is not Need.SPARE

    def _shortage(self, waiter: Waiter, beside: list[Resident], bound: str) -> Shortage | None:
        """Why a model cannot fit, however much is evicted. An estimate is no reason: the load is tried."""
        for name, size in waiter.sizes.items() if waiter.is_measured else ():
            taken = sum(resident.sizes.get(name, 0) for resident in beside)
            if name in self._pools and size > (available := getattr(self._pools[name], bound) - taken):
                return Shortage(name, size, max(0, available), sorted({r.model for r in beside if name in r.sizes}))
        return None

    def _lack(self, sizes: Sizes, lent: Mapping[str, int]) -> Sizes:
        """What would be missing even once the instances that are leaving have gone."""
        lack = {name: size - self._free[name] - self._freeing[name] - lent.get(name, 0) for name, size in sizes.items()}
        return {name: size for name, size in lack.items() if size > 0}

    def _lent_by(self, callers: list[Resident]) -> Sizes:
        """How far the callees of these may exceed the budget: by the callers, and the callees that cannot go."""
        called = {model for caller in callers for model in caller.calls}
        held = total_size({*callers, *(resident for resident in self._held if resident.model in called)})
        return {name: max(0, min(held[name], pool.limit - pool.budget)) for name, pool in self._pools.items()}

    def _shed_the_oversized(self) -> None:
        """Evicts instances that would not fit even alone."""
        for resident in list(self._staying):
            must_stay = resident.is_held or (resident.owes_answer and resident.is_working)
            if not must_stay and self._is_too_large(resident, []):
                self._remove(resident)

    def _shed_pinned_latecomers(self) -> None:
        """Evicts a pinned instance that proves, as it loads, not to fit beside those that came before it."""
        new = [r for r in self._pinned if r.phase is Phase.LOADING or self._now - r.since < QUICK_LOAD_SECONDS]
        for resident in new:
            serving = [r for r in self._pinned if r.phase is Phase.SERVING]
            earlier = [r for r in serving if r.since < resident.since or r.phase > resident.phase]
            if not resident.is_held and self._is_too_large(resident, earlier):
                self._pinned.remove(resident)
                self._staying.append(resident)
                self._remove(resident)

    def _shed_the_excess(self) -> None:
        """Evicts instances where together they have grown beyond the budget: idle, then loading, then busy ones."""
        if not (lack := self._lack(dict.fromkeys(self._pools, 0), self._lent_by(self._lenders))):
            return
        # Others make way for the one that has grown, although its size now makes it look the best to evict.
        grown = max((r for r in self._staying if r.is_live(self._now)), key=lambda r: r.growth, default=None)

        def grown_last(residents: list[Resident]) -> list[Resident]:
            return sorted(residents, key=lambda r: r is grown and r.growth > 0)

        later_loads = sorted((r for r in self._loading if r in self._staying), key=lambda r: -r.since)[:-1]
        busy = [r for r in self._busy() if not r.owes_answer]
        order = [*grown_last(self._idle(lack)), *later_loads, *grown_last(busy)]
        # The last one has the pool to itself.
        for resident in (enough(order, lack) or order)[: max(0, len(self._staying) - 1)]:
            if not lack.keys().isdisjoint(resident.sizes):
                self._remove(resident)

    def _is_too_large(self, resident: Resident, beside: list[Resident]) -> bool:
        factor, sizes = _LOAD_OVERSHOOT if resident.phase is Phase.LOADING else 1, total_size([resident, *beside])
        return any(
            sizes[name] > min(factor * pool.largest, pool.limit)
            for name, pool in self._pools.items()
            if name in resident.sizes
        )

    def _admit(self, waiter: Waiter) -> bool:
        """Loads an instance, or makes room for it. Returns whether its load is near."""
        sizes, must_wait = self._room_wanted_by(waiter)
        if must_wait:
            self._reserve(waiter, sizes)
            return False
        lack = self._lack(sizes, lent := self._lent_to(waiter, sizes))
        if all(size <= self._free[name] + lent.get(name, 0) for name, size in sizes.items()):
            self._plan.load[waiter] = sizes
            self._unknown_loads += waiter.is_unknown
            self._is_settled, self._is_starting = False, self._is_starting or waiter.need is Need.SPARE
        elif waiter.need is Need.SPARE:
            self._make_spare_room(waiter, lack)
            return False
        elif lack and not self._make_room(waiter, lack):
            # What only the end of a sequence or a stream can free must not keep other models out meanwhile.
            if enough(self._removable(), lack):
                self._reserve(waiter, sizes)
            return False
        self._set_aside(sizes)
        return True

    def _room_wanted_by(self, waiter: Waiter) -> tuple[Sizes, bool]:
        """The memory to set aside for a load, and whether other loads of unknown size must end first."""
        pinned, sizes = total_size(self._pinned), Sizes()
        for name, peak in waiter.peaks.items():
            if pool := self._pools.get(name):
                # Its peak or its estimate may be too much even so, and then it loads alone.
                room = pool.budget - (0 if waiter.need is Need.SPARE else pinned[name])
                sizes[name] = min(peak, max(0, room))
                margin = (self._unknown_loads + 1) * min(pool.budget // _UNKNOWN_SHARE, _UNKNOWN_BYTES)
                if waiter.is_unknown and self._unknown_loads and self._free[name] < margin:
                    return sizes, True
        return sizes, False

    def _lent_to(self, waiter: Waiter, sizes: Sizes) -> Sizes:
        """How far a model may exceed the budget. Only one that others wait for may, where evicting is not enough."""
        lack = self._lack(sizes, {})
        if not (self._is_called(waiter) and lack) or enough(self._removable(), lack):
            return {}
        # In the end any stream or sequence may be its callers', by way of a model that has since been evicted.
        return self._lent_by([*self._blocked, *(self._held if self._now >= waiter.pressed_at else ())])

    def _set_aside(self, sizes: Sizes) -> None:
        for name, size in sizes.items():
            self._free[name] -= size

    def _reserve(self, waiter: Waiter, sizes: Sizes) -> None:
        """Keeps later models from taking the room of one that is due, and cannot have it yet."""
        if waiter.need <= Need.LIVE and self._now >= waiter.due_at:
            self._set_aside(sizes)

    def _make_spare_room(self, waiter: Waiter, lack: Sizes) -> None:
        """A spare instance with a backlog takes the place of unused ones, and is otherwise declined."""
        unused = [r for r in self._idle(lack) if not r.is_live(self._now)]
        if victims := waiter.backlog and enough(unused, lack):
            for resident in victims:
                self._remove(resident)
        elif lack and not self._is_starting:
            self._plan.decline.append(waiter)

    def _make_room(self, waiter: Waiter, lack: Sizes) -> bool:
        now, is_live = self._now, waiter.need <= Need.LIVE or self._is_called(waiter)
        order = self._idle(lack) + [r for r in self._busy() if not r.owes_answer and self._has_had_turn(r, waiter)]
        if victims := enough([r for r in order if is_live or not r.is_live(now)], lack):
            for resident in victims:
                self._remove(resident)
            return True
        if not enough(removable := [r for r in self._removable() if is_live or not r.is_live(now)], lack):
            if self._is_called(waiter):
                return self._unblock(waiter, removable, lack)
            if now >= waiter.due_at:
                among = [r for r in self._staying if is_live or (r.is_working and not r.is_live(now))]
                self._close(waiter, removable, lack, among)
        return False

    def _close(self, waiter: Waiter, removable: list[Resident], lack: Sizes, among: list[Resident]) -> bool:
        """Closes those that have to let go before there is room. Returns whether that can be enough."""
        held = sorted((r for r in among if r not in removable), key=lambda r: r.since)
        lingering = [r for r in self._lingering if r not in self._blocked]
        needed, waited = enough([*removable, *lingering, *held], lack), self._now - waiter.since
        # What they hold may never end, so they open for a second at growing intervals, or their own callers starve.
        if waited < _FIRST_REOPENING_SECONDS or waited - 2 ** int(log2(waited)) > 1:
            self._plan.close += [r for r in needed if r in held and self._has_had_turn(r, waiter)]
        return bool(needed)

    def _unblock(self, waiter: Waiter, removable: list[Resident], lack: Sizes) -> bool:
        """Finds room for a model whose callers fill the machine: all but the oldest start again later."""
        outermost = sorted((r for r in self._blocked if r.model not in self._called), key=lambda r: -r.since)
        others = [r for r in outermost[:-1] if r in self._staying and not r.is_held]
        if victims := enough([*removable, *others], lack):
            for resident in victims:
                if resident in others:
                    self._remove(resident)
        elif not self._close(waiter, removable, lack, [r for r in self._staying if r not in self._blocked]):
            beside = list(dict.fromkeys([*self._pinned, *self._blocked]))
            if shortage := self._shortage(waiter, beside, "limit"):
                self._plan.refuse[waiter] = shortage
            elif self._is_settled and not removable:
                # Only its peak, or its estimate, is too much.
                self._plan.load[waiter], self._is_settled = waiter.sizes, False
            for resident in self._idle(lack):
                self._remove(resident)
        return False

    def _removable(self) -> list[Resident]:
        """Those that can be evicted now, or soon."""
        return [r for r in self._staying if not r.is_held and r not in self._blocked]

    def _idle(self, lack: Sizes) -> list[Resident]:
        """The idle instances, the least valuable first."""

        def worth(resident: Resident) -> tuple[bool, float, float]:
            size = sum(resident.sizes.get(name, 0) for name in lack)
            saved = resident.load_seconds / max(resident.use.next_call_in(self._now), 1e-6)
            return not resident.is_spare, saved / max(1, size), resident.use.last_at

        return sorted((r for r in self._staying if r.phase is Phase.SERVING and r.is_idle(self._now)), key=worth)

    def _busy(self) -> list[Resident]:
        """The busy instances that could go: spare ones, those with background work, then the longest here."""
        busy = [r for r in self._removable() if r.phase is Phase.SERVING and not r.is_idle(self._now)]
        return sorted(busy, key=lambda r: (not r.is_spare, r.is_live(self._now), r.since))

    def _has_had_turn(self, resident: Resident, waiter: Waiter) -> bool:
        now, served = self._now, self._now - resident.since
        if resident.is_spare or (waiter.need <= Need.LIVE and not resident.is_live(now)):
            return True
        is_pressed = waiter.pressed_at <= now < waiter.deadline - waiter.load_seconds
        turn = _SHORT_TURN_IN_LOADS * resident.load_seconds if is_pressed else resident.turn
        return now >= waiter.due_at and served >= turn

    def _remove(self, resident: Resident) -> None:
        self._staying.remove(resident)
        self._freeing.update(resident.sizes)
        self._is_settled = False
        is_stuck = resident.phase is Phase.LOADING or resident in self._blocked
        (self._plan.abort if is_stuck else self._plan.evict).append(resident)

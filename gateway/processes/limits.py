"""A gateway's limits, counted over all its processes. Each asks the rules for one process about the totals."""

import contextlib
import functools
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from ...runtime.nats.bus import Bus
from ...runtime.tally import SharedTally
from ...scheduler.policy.quota import QuotaReport
from ..budget import Budget, Claim, pool_of
from ..grants import Grant
from ..keys import Keys
from ..quotas import Quotas

# There can be more pairs of a tenant and a model than the tally has slots. Two that collide share their part.
_BUDGET_SLOTS = 1 << 16


class SharedBudget(Budget):
    """It takes no lock, so requests that arrive in the same microsecond may each be given the last of the room."""

    def __init__(self, limit: int, tally: SharedTally) -> None:
        super().__init__(limit)
        self._limit, self._tally, self._own = limit, tally, tally.own
        self._used = tally.counts(tally.slot("budget"))
        self._slots_of = functools.lru_cache(4096)(self._find_slots)

    def has_room(self, model: str, tenant: str, size: int) -> bool:
        self._read_totals(model, tenant)
        return super().has_room(model, tenant, size)

    def grow(self, claim: Claim, size: int) -> None:
        # While half stays free, every rule allows it.
        if 2 * (sum(self._used) + size) > self._limit:
            self._read_totals(pool_of(claim), claim.tenant)
            super().grow(Claim(claim.model, claim.tenant, claim.size, claim.is_background), size)
        self.force(claim, size)

    def force(self, claim: Claim, size: int) -> None:
        claim.size += size
        own = self._own
        for slot in self._slots_of(pool_of(claim), claim.tenant):
            own[slot] += size

    def release(self, claim: Claim) -> None:
        self.force(claim, -claim.size)

    def _find_slots(self, pool: str, tenant: str) -> list[int]:
        """The slots for all requests and the pool's; and with a tenant, for its part of the pool and for its whole."""
        names = [("pool", pool), ("share", tenant, pool), ("tenant", tenant)][: 3 if tenant else 1]
        parts = [self._tally.slot(name[0], zlib.crc32(ascii(name).encode()) % _BUDGET_SLOTS) for name in names]
        return [self._tally.slot("budget"), *parts]

    def _read_totals(self, pool: str, tenant: str) -> None:
        used, held, *of_tenant = (sum(self._tally.counts(slot)) for slot in self._slots_of(pool, tenant))
        self._free, self._held = self._limit - used, defaultdict(int, {pool: held})
        if tenant:
            self._shares, self._totals = {(tenant, pool): of_tenant[0]}, {tenant: of_tenant[1]}


class SharedQuotas(Quotas):
    """The processes have one bucket for each key, and see each other's requests at once, so its limits stay exact."""

    def __init__(self, bus: Bus, keys: Keys, tally: SharedTally, gateway: str, is_primary: Callable[[], bool]) -> None:
        super().__init__(bus, keys)
        self._tally, self._gateway, self._is_primary = tally, gateway, is_primary
        self._name = gateway + self._name

    def take(self, grant: Grant, may_refuse: bool = True) -> None:
        with self._in_step(grant):
            super().take(grant, may_refuse)

    def release(self, grant: Grant) -> None:
        self._tally.own[self._tally.slot("key", grant.id)] -= 1
        super().release(grant)

    def _note_report(self, grant: Grant, gateway: str, report: QuotaReport) -> None:
        if not gateway.startswith(self._gateway):
            with self._in_step(grant):
                # Every process hears it, and only one may take those requests from the bucket.
                super()._note_report(grant, gateway, report if self._is_primary() else report._replace(started=0))

    @contextlib.contextmanager
    def _in_step(self, grant: Grant) -> Iterator[None]:
        """Brings this process's copy of a quota up to date, and afterwards shares what has changed."""
        tally = self._tally
        bucket = tally.common(slot := tally.slot("key", grant.id))
        with tally:
            quota = self._quota_of(grant, now := time.monotonic())
            quota.spent, quota.refilled_at = bucket
            quota.hear(self._gateway, QuotaReport(tally.elsewhere(slot), 0), now)
            yield
            bucket[0], bucket[1], tally.own[slot] = quota.spent, quota.refilled_at, quota.in_flight


class CountedSet(set[Any]):
    """A listener's connections, whose number the other processes can read."""

    def __init__(self, tally: SharedTally, slot: int) -> None:
        self._own, self._slot = tally.own, slot

    def add(self, element: Any) -> None:
        super().add(element)
        self._own[self._slot] = len(self)

    def discard(self, element: Any) -> None:
        super().discard(element)
        self._own[self._slot] = len(self)

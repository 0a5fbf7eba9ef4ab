"""Jobs that were submitted together, such as the lines of a file. They are kept for as long as their document is."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field

from ...schemas.jobs import Job, JobStatus
from .store import SIZE_HEADER, STATUS_HEADER, JobStore
from .streams import as_token

_MOST_TALLIES = 1024


@dataclass
class _Tally:
    """The ends that are stored before number `next`. An end is never written again, so each is read once."""

    counts: Counter[JobStatus] = field(default_factory=Counter)
    result_bytes: int = 0
    next: int = 1
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Groups:
    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._tallies = defaultdict[tuple[str, str], _Tally](_Tally)

    def members(self, tenant: str, group: str) -> AsyncGenerator[list[Job], None]:
        """A group's jobs, in the order in which they were stored."""
        return self._store.scan(tenant, group)

    async def ended(self, tenant: str, group: str) -> tuple[Counter[JobStatus], int]:
        """How many of a group's jobs have ended in each way, and the bytes of their results."""
        if len(self._tallies) > _MOST_TALLIES:
            del self._tallies[next(iter(self._tallies))]
        tally = self._tallies[tenant, group]
        async with tally.lock:
            states = self._store.stream_of(tenant).scan(f"state.{as_token(group)}.*", tally.next, headers_only=True)
            async for part in states:
                statuses = [JobStatus((stored.headers or {})[STATUS_HEADER]) for stored in part]
                tally.counts.update(status for status in statuses if status.has_ended)
                tally.result_bytes += sum(int((stored.headers or {}).get(SIZE_HEADER, 0)) for stored in part)
                tally.next = part[-1].sequence + 1
        return tally.counts.copy(), tally.result_bytes

    async def cancel(self, tenant: str, group: str) -> None:
        await self._for_each(tenant, group, self._store.cancel)

    async def delete(self, tenant: str, group: str) -> None:
        await self._for_each(tenant, group, self._store.delete)
        self._tallies.pop((tenant, group), None)

    async def _for_each(self, tenant: str, group: str, act: Callable[[Job], Awaitable[object]]) -> None:
        async with contextlib.aclosing(self.members(tenant, group)) as parts:
            async for jobs in parts:
                await asyncio.gather(*map(act, jobs))

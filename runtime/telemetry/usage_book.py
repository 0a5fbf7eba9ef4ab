"""A member's counts for each tenant: its instances', and the failures that it answers itself.

It stores the day's usage a few seconds after any change, and at once for a reader. Statistics stay in its memory.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import msgpack
from msgspec.structs import astuple

from ...schemas.fleet.usage import USAGE_FIELDS, TenantCounts, add_row
from ...schemas.wire.messages import pack
from ...schemas.wire.tenants import account_of
from ..alarm import Alarm
from ..logs import log
from ..nats.bus import BROKER_ERRORS, Bus
from ..nats.wire import Message
from ..process import spawn
from .usage_store import KEPT_DAYS, ROWS_A_PAGE, UsagePage, today

_STORE_SECONDS = 5.0
_NOTHING, _ONE_FAILURE = astuple(TenantCounts()), astuple(TenantCounts(requests=1, failures=1))[:USAGE_FIELDS]


class UsageBook:
    def __init__(self, bus: Bus, member: str) -> None:
        self._bus, self._member = bus, member
        # Since this member started. By tenant, then by model and version.
        self._totals = defaultdict[str, dict[tuple[str, int], list[Any]]](dict)
        self._answered_ms: dict[tuple[str, str, int], int] = {}
        # The newest page, and by tenant and model the page of that day which has their row.
        self._page, self._pages = UsagePage(today()), dict[tuple[str, str], UsagePage]()
        self._unstored: set[UsagePage] = set()
        self._next_store, self._storing = Alarm(lambda: self._store_for("")), asyncio.Lock()
        self._is_failing = False

    async def start(self) -> None:
        await self._bus.subscribe(self._bus.names.store_usage(self._member), lambda ask: self._store_for(ask.reply))
        await self._bus.subscribe(self._bus.names.tenant_counts(self._member), self._tell_counts)

    def count_failure(self, model: str, version: int, tenant: str) -> None:
        self.add(model, version, [(account_of(tenant), _ONE_FAILURE)])

    def add(self, model: str, version: int, rows: Iterable[tuple[str, Sequence[Any]]]) -> None:
        """Adds tenants' counts, each as a row of `TenantCounts`."""
        if (day := today()) != self._page.day:
            self._page, self._pages = UsagePage(day), {}
            self._unstored = {page for page in self._unstored if (day - page.day).days < KEPT_DAYS}
        now_ms = int(time.time() * 1000)
        for tenant, row in rows:
            page = self._pages.get(key := (tenant, model)) or self._find_room(key)
            add_row(page.rows[key], row)
            self._unstored.add(page)
            if tenant:
                add_row(self._totals[tenant].setdefault((model, version), list(_NOTHING)), row)
                if row[0] > row[1]:
                    self._answered_ms[tenant, model, version] = now_ms
        self._next_store.set(time.monotonic() + _STORE_SECONDS)

    def _find_room(self, key: tuple[str, str]) -> UsagePage:
        if len(self._page.rows) >= ROWS_A_PAGE:
            self._page = UsagePage(self._page.day)
        self._page.rows[key], self._pages[key] = list(_NOTHING[:USAGE_FIELDS]), self._page
        return self._page

    async def store(self) -> bool:
        """Stores what has changed. Returns False if NATS did not take it all, and then tries again later."""
        async with self._storing:
            self._next_store.clear()
            for page in list(self._unstored):
                self._unstored.discard(page)
                try:
                    await page.store(self._bus)
                except BROKER_ERRORS as error:
                    self._unstored.add(page)
                    self._next_store.set(time.monotonic() + _STORE_SECONDS)
                    if not self._is_failing and self._bus.is_connected:
                        self._is_failing = True
                        log.warning("cannot store the usage yet; still trying", reason=str(error) or "no answer")
                    return False
            self._is_failing = False
            return True

    def _store_for(self, reply: str) -> None:
        async def store() -> None:
            is_stored = await self.store()
            if self._bus.may_answer(reply):
                self._bus.send(reply, pack(is_stored))

        spawn(store(), is_vital=False)

    def _tell_counts(self, message: Message) -> None:
        """Answers with one tenant's counts, for one model or else for all."""
        tenant, model = msgpack.unpackb(message.data)
        own = self._totals.get(tenant, {}).items()
        rows = [(*key, self._answered_ms.get((tenant, *key), 0), row) for key, row in own if model in ("", key[0])]
        if self._bus.may_answer(message.reply) and len(data := pack(rows)) <= self._bus.max_payload:
            self._bus.send(message.reply, data)

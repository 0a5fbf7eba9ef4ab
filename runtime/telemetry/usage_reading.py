"""Reads what tenants have used: over a period from the stream, and for their statistics from the members."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import date
from typing import Any

import msgpack
from msgspec.structs import astuple

from ...schemas.fleet.usage import USAGE_FIELDS, TenantCounts, UsageEntry, UsageReport, add_row
from ...schemas.fleet.view import FleetView
from ...schemas.wire.messages import pack
from ..nats.bus import BROKER_ERRORS, Bus
from .usage_store import UsageRows, read_rows, today

_ANSWER_SECONDS = 1.0
# An instance tells its worker of a few tenants' requests within this time.
_SETTLE_SECONDS = 0.07
# A member that is silent for this long is not coming back with the same counters.
_GONE_SECONDS = 3600.0

# By model and version: when the latest answer was given, in milliseconds since 1970, and a row of `TenantCounts`.
_Counted = dict[tuple[str, int], tuple[int, list[Any]]]


async def _ask_each(bus: Bus, view: FleetView, subject_of: Callable[[str], str], data: bytes = b"") -> dict[str, Any]:
    """Asks every member. The answer of one that gives none is None."""

    async def ask(member: str) -> Any:
        try:
            return msgpack.unpackb((await bus.request(subject_of(member), data, _ANSWER_SECONDS)).data)
        except BROKER_ERRORS:
            return None

    members = list(view.members)
    return dict(zip(members, await asyncio.gather(*map(ask, members)), strict=True))


async def read_usage(
    bus: Bus, view: FleetView, first: date, last: date, tenant: str | None = None, model: str | None = None
) -> UsageReport:
    """Adds up these days, for one tenant and model or else for all. Members first store what they have not yet."""
    # What was counted just before midnight may not have been stored.
    stored = await _ask_each(bus, view, bus.names.store_usage) if (today() - last).days <= 1 else {}
    totals: UsageRows = defaultdict(lambda: [0] * USAGE_FIELDS)
    async for rows in read_rows(bus, first, last):
        for row in rows:
            if tenant in (None, row[0]) and model in (None, row[1]):
                add_row(totals[row[0], row[1]], row[2:])
    entries = [UsageEntry(*key, *row) for key, row in totals.items()]
    for entry in entries:
        entry.model_seconds = round(float(entry.model_seconds), 6)
    entries.sort(key=lambda entry: (-entry.model_seconds, -entry.requests, entry.tenant, entry.model))
    silent = sorted(member for member, is_stored in stored.items() if not is_stored)
    return UsageReport(first.isoformat(), last.isoformat(), silent, entries)


class TenantSurvey:
    """Collects one tenant's counts. It keeps the last answer of a member that has left, so no counter goes down."""

    def __init__(self, bus: Bus, tenant: str) -> None:
        self._bus, self._tenant = bus, tenant
        self._answers: dict[str, _Counted] = {}
        self._heard_at: dict[str, float] = {}
        self._of_the_gone: _Counted = {}

    async def take(self, view: FleetView, model: str) -> dict[tuple[str, int], tuple[int, TenantCounts]]:
        """By model and version: when the latest answer was given, and the counts. With a `model`, only its are new."""
        await asyncio.sleep(_SETTLE_SECONDS)
        answers = await _ask_each(self._bus, view, self._bus.names.tenant_counts, pack([self._tenant, model]))
        now = time.monotonic()
        for member, rows in answers.items():
            self._heard_at[member] = now
            for name, version, answered_ms, row in rows or ():
                self._answers.setdefault(member, {})[name, version] = answered_ms, row
        for member in [member for member, heard_at in self._heard_at.items() if now - heard_at > _GONE_SECONDS]:
            del self._heard_at[member]
            self._of_the_gone = _sum_of([self._of_the_gone, self._answers.pop(member, {})])
        total = _sum_of([self._of_the_gone, *self._answers.values()])
        return {key: (answered_ms, TenantCounts(*row)) for key, (answered_ms, row) in total.items()}


def _sum_of(parts: Iterable[_Counted]) -> _Counted:
    total: _Counted = {}
    for part in parts:
        for key, (answered_ms, row) in part.items():
            latest, counts = total.get(key) or (0, list(astuple(TenantCounts())))
            add_row(counts, row)
            total[key] = max(latest, answered_ms), counts
    return total

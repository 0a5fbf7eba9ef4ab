"""`GET /v2/fleet/usage`: what its query asks for, and what of that a key may see."""

import asyncio
import contextlib
import re
from collections import defaultdict
from datetime import date, timedelta
from typing import NamedTuple
from urllib.parse import parse_qsl

from ..runtime.nats.bus import BROKER_ERRORS
from ..runtime.role import Role
from ..runtime.telemetry.usage_reading import read_usage
from ..runtime.telemetry.usage_store import KEPT_DAYS, today
from ..schemas.errors import Code, InferenceError, invalid, quoted
from ..schemas.fleet.usage import UsageReport
from .grants import Grant, Right

_USUAL_DAYS = 30
_PARAMETERS = ("first_day", "last_day", "tenant", "model")


class UsageQuery(NamedTuple):
    first: date
    last: date
    tenant: str | None
    model: str | None


def parse_query(query: str, now: date) -> UsageQuery:
    given: dict[str, str] = {}
    for name, value in parse_qsl(query, keep_blank_values=True):
        if name not in _PARAMETERS:
            raise invalid(f"unknown query parameter {quoted(name)}; there are {', '.join(_PARAMETERS)}")
        if name in given:
            raise invalid(f"the query gives '{name}' twice")
        given[name] = value
    oldest = now - timedelta(KEPT_DAYS - 1)
    first, last = _day(given, "first_day"), _day(given, "last_day")
    if first and last and first > last:
        raise invalid(f"'first_day' is {first}, which is after 'last_day', {last}")
    for name, day in (("first_day", first), ("last_day", last)):
        # An answer without the older days would pass for the whole period's.
        if day and day < oldest:
            raise invalid(f"'{name}' is {day}, and usage is kept for {KEPT_DAYS} days, so from {oldest} on")
    last = last or max(now, first or now)
    first = first or max(oldest, min(last, now) - timedelta(_USUAL_DAYS - 1))
    return UsageQuery(first, last, given.get("tenant"), given.get("model"))


def _day(given: dict[str, str], name: str) -> date | None:
    if (text := given.get(name)) is None:
        return None
    if re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text):
        with contextlib.suppress(ValueError):
            return date.fromisoformat(text)
    raise invalid(f"'{name}' must be a day in UTC, as YYYY-MM-DD, not {quoted(text)}")


class UsageRoute:
    def __init__(self, role: Role) -> None:
        self._role = role
        # A long period is many messages, so each tenant reads one at a time.
        self._reading = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def read(self, grant: Grant, query: str) -> UsageReport:
        first, last, tenant, model = parse_query(query, today())
        if grant.right < Right.MANAGE:
            if tenant not in (None, grant.tenant):
                raise InferenceError(Code.PERMISSION_DENIED, "another tenant's usage needs the right 'manage'")
            tenant = grant.tenant
        if model is not None:
            grant.require_model(model)
        try:
            async with self._reading[grant.tenant]:
                report = await read_usage(self._role.bus, self._role.catalog.view, first, last, tenant, model)
        except BROKER_ERRORS:
            raise InferenceError(Code.UNAVAILABLE, "NATS does not answer") from None
        report.usage = [entry for entry in report.usage if grant.allows(entry.model)]
        return report

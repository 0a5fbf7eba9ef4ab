"""The stream that keeps what tenants have used, by day in UTC.

A page holds one member's totals of one day, for some tenants and models, under a subject of its own. Only that member
writes it, and always whole, and only the latest is read. So a write that is repeated counts nothing twice.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator
from datetime import UTC, date, datetime
from typing import Any

import msgpack

from ...schemas.wire.messages import pack
from ..nats import jetstream
from ..nats.bus import Bus
from ..nats.stream_setup import Storage, ensure_stream

FORMAT = 1
KEPT_DAYS = 100
# With the longest names, a page then has 160 KB.
ROWS_A_PAGE = 500
_MOST_BYTES, _FEWEST_BYTES = 32 << 20, 1 << 20
_PAGES_AT_ONCE = 64

# By tenant and model.
UsageRows = dict[tuple[str, str], list[Any]]


def today() -> date:
    return datetime.now(UTC).date()


async def ensure(bus: Bus, storage: Storage, share: float) -> None:
    """Creates the stream. `share` scales its size, and is below 1 on a broker that is short of room."""
    config = {
        "name": bus.names.usage_stream,
        "subjects": [bus.names.internal("usage", ">")],
        "discard": "old",
        "max_age": KEPT_DAYS * 86_400 * 10**9,
    }
    await ensure_stream(bus, storage, config, max(int(_MOST_BYTES * share), _FEWEST_BYTES))


class UsagePage:
    def __init__(self, day: date) -> None:
        self.day, self._id = day, secrets.token_hex(8)
        self.rows: UsageRows = {}

    async def store(self, bus: Bus) -> None:
        stream, subject = bus.names.usage_stream, bus.names.internal("usage", self.day.isoformat(), self._id)
        # It is not remembered, since in a stream that has been made again its number would be another page's.
        earlier = await jetstream.read(bus, stream, last_by_subj=subject)
        data = pack({"format": FORMAT, "rows": [[*key, *row] for key, row in self.rows.items()]})
        await jetstream.store(bus, subject, data, timeout=2.0)
        if earlier:
            jetstream.drop_replaced(bus, stream, earlier.sequence)


async def read_rows(bus: Bus, first: date, last: date) -> AsyncIterator[list[list[Any]]]:
    """Each page's rows from these days: a tenant, a model and their counts. A later format's pages are left out."""
    stream, since, until = bus.names.usage_stream, first.isoformat(), last.isoformat()
    subjects = await jetstream.subjects_in(
        bus, stream, bus.names.internal("usage", since if first == last else "*", "*")
    )
    subjects = [subject for subject in subjects if since <= subject.split(".")[-2] <= until]
    async for stored in jetstream.read_last_of_each(bus, stream, subjects, _PAGES_AT_ONCE):
        if (page := msgpack.unpackb(stored.data))["format"] == FORMAT:
            yield page["rows"]
        # A gateway's requests must not wait for a long period's pages.
        await asyncio.sleep(0)

"""Enlarges a stream of jobs under a lock.

NATS sets whatever size it is told, and drops what does not fit. So a gateway that acted on an old size, after another
had enlarged and filled the stream, would lose jobs.
"""

import asyncio
import time

from ...schemas.wire.names import escape
from ..nats import jetstream
from ..nats.bus import Bus
from ..nats.jetstream import JetStreamError
from .calls import Calls, StoreAway, as_store_away

# A lock is a message in the queue of jobs, in a lane of this kind.
LOCK = "lock"
# A holder does nothing after the first, and is taken for dead after the second.
_HOLD_SECONDS, LOCK_SECONDS = 3.0, 8.0
_WAIT_SECONDS = 0.02


async def enlarge(bus: Bus, calls: Calls, stream: str, size: int) -> None:
    """Gives a stream at least this size. Raises JetStreamError if the broker refuses, and otherwise StoreAway."""
    lock, locked_at = await _lock(bus, calls, stream)
    refusal = None
    with as_store_away():
        config = (await jetstream.call(bus, f"STREAM.INFO.{stream}"))["config"]
        if time.monotonic() - locked_at > _HOLD_SECONDS:
            raise StoreAway
        try:
            if config["max_bytes"] < size:
                await jetstream.call(bus, f"STREAM.UPDATE.{stream}", {**config, "max_bytes": size})
        except JetStreamError as error:
            if error.is_temporary:
                raise
            refusal = error
    # Not after a silence, since the update may still be on its way.
    await calls.delete(bus.names.job_queue_stream, lock)
    if refusal:
        raise refusal


async def _lock(bus: Bus, calls: Calls, stream: str) -> tuple[int, float]:
    """Returns the lock's number, and a time before it was taken."""
    queue, subject = bus.names.job_queue_stream, bus.names.internal("job-queue", LOCK, escape(stream), "~", "~")
    first_seen: dict[int, float] = {}
    while True:
        asked_at = time.monotonic()
        if lock := await calls.put(subject, b"", {"Nats-Expected-Last-Subject-Sequence": "0"}):
            return lock, asked_at
        held, _ = await calls.get(queue, last_by_subj=subject)
        if held and asked_at - first_seen.setdefault(held, time.monotonic()) > LOCK_SECONDS:
            await calls.delete(queue, held)
        await asyncio.sleep(_WAIT_SECONDS)

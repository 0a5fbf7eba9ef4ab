"""Finds out whether NATS can store a request, by writing a message of a request's size.

Nothing but a write tells. With a full disk nats-server 2.10 refuses each write until there is room. 2.9 can deadlock
at a write that fails and 2.15 shuts that stream, so these leave publishers unanswered until they restart.
"""

from collections.abc import Iterator
from dataclasses import replace

from nats.errors import NoRespondersError

from ...schemas.fleet.catalog import NATS, REDIS, StorageFault
from . import jetstream
from .bus import BROKER_ERRORS, Bus

UNACKNOWLEDGED = "it does not acknowledge writes, as when its disk has had no space left"
_NO_STREAM = "JetStream does not answer, as when an error in its store has disabled it"
_MARK = b"inferfleet storage probe\n"
# As much as a request carries without a ticket. A small write can fit into the last page of a file on a full disk.
_PROBE_BYTES = 128 << 10
_ANSWER_SECONDS = 2.0


def by_broker(faults: list[StorageFault]) -> Iterator[tuple[StorageFault, list[str]]]:
    """Groups faults by broker, each with the models that it affects. No models means all."""
    for broker in (NATS, REDIS):
        if own := [fault for fault in faults if fault.broker == broker]:
            models = {fault.model for fault in own}
            # A refusal says more than a silence does.
            yield min(own, key=lambda fault: fault.is_silent), [] if "" in models else sorted(models)


def is_probe(data: bytes) -> bool:
    """Whether a queued message is a storage probe, which whoever tends the queue drops silently."""
    return data.startswith(_MARK)


async def probe(bus: Bus, model: str = "") -> StorageFault | None:
    """Writes to a model's queue, on a subject that no instance reads, or else to the catalog's stream."""
    subject = f"{bus.names.infer(model)}.probe" if model else bus.names.internal("clock")
    try:
        await jetstream.store(bus, subject, _MARK.ljust(min(_PROBE_BYTES, bus.max_payload)), _ANSWER_SECONDS)
    except BROKER_ERRORS as error:
        if not (isinstance(error, jetstream.JetStreamError) and error.is_full_stream):
            return fault_of(error, model)
        # A queue at its own limit is overloaded and not faulty, but it may hide a fault.
        if model and (fault := await probe(bus)):
            return replace(fault, model=model)
    return None


async def probe_from_outside(bus: Bus) -> StorageFault | None:
    """Probes storage for a command that does not join the fleet. It finds no fault where no fleet has ever run."""
    try:
        # A stream that is deadlocked holds up the list.
        await jetstream.list_all(bus, "STREAM.LIST", "streams", {"subject": bus.names.every("infer")})
        has_catalog = await jetstream.find(bus, f"STREAM.INFO.{bus.names.catalog_stream}")
    except BROKER_ERRORS as error:
        return replace(fault_of(error), is_silent=True)
    return await probe(bus) if has_catalog else None


def fault_of(error: Exception, model: str = "") -> StorageFault:
    if isinstance(error, jetstream.JetStreamError):
        return StorageFault(NATS, model, str(error), is_silent=error.is_temporary)
    return StorageFault(NATS, model, _NO_STREAM if isinstance(error, NoRespondersError) else UNACKNOWLEDGED, True)

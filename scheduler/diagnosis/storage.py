"""Rules for a NATS or Redis that cannot store what the fleet gives it."""

from collections.abc import Iterator

from ...runtime.nats.storage_probe import by_broker
from ...runtime.telemetry.history import History
from ...schemas.fleet.catalog import REDIS
from .finding import Cause, Finding

_FOR_NATS = (
    "Free space on the disk of NATS's store (with `up`, its data folder) and make sure that it is writable, or raise "
    "the limit that is named."
)
_RESTART = " Then restart nats-server, whose log has the first error; `up` restarts its own once there is room."
_FOR_REDIS = "Start Redis if it is down. If it is full, raise its maxmemory or free space on its disk."


def storage_faults(history: History) -> Iterator[Finding]:
    for fault, models in by_broker(history.faults):
        if fault.broker == REDIS:
            cause, remedy = Cause.REDIS_CANNOT_STORE, _FOR_REDIS
        else:
            cause, remedy = Cause.NATS_CANNOT_STORE, _FOR_NATS + (_RESTART if fault.is_silent else "")
        yield Finding(cause.value, models[0] if len(models) == 1 else None, f"{str(fault).rstrip('.')}.", remedy)

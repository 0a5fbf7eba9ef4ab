"""What the diagnosis says. The causes' names are public, and docs/slow-requests.md lists them."""

from dataclasses import dataclass
from enum import IntEnum, StrEnum, auto
from typing import NamedTuple


class Cause(StrEnum):
    TOO_FEW_INSTANCES = auto()
    CPU_SATURATION = auto()
    GPU_SATURATION = auto()
    STARVED_BY_PREPROCESSING = auto()
    STARVED_BY_GATEWAY = auto()
    DELAY_WINDOW = auto()
    BATCH_TOO_LARGE = auto()
    SLOW_INPUT = auto()
    COLD_START = auto()
    THRASHING = auto()
    SLOW_MODEL = auto()
    SLOW_STEP = auto()
    SLOW_NESTED_CALL = auto()
    SLOW_NATS = auto()
    SLOW_REDIS = auto()
    NATS_CANNOT_STORE = auto()
    REDIS_CANNOT_STORE = auto()
    GC_PAUSES = auto()
    BLOCKED_EVENT_LOOP = auto()
    MEMORY_GROWTH = auto()
    CPU_STOLEN = auto()
    CPU_THROTTLED = auto()
    PERIODIC_SPIKES = auto()
    TIMEOUT_TOO_SHORT = auto()
    SEQUENCE_SLOTS_EXHAUSTED = auto()
    ORPHANED_GENERATIONS = auto()


@dataclass(frozen=True)
class Finding:
    cause: str
    # None where it concerns several models, or none.
    model: str | None
    evidence: str
    remedy: str


class Tier(IntEnum):
    """Ranks causes: one that can bring about the signs of others comes before those."""

    ROOT = 0
    DIRECT = 1
    SIDE = 2


class Suspicion(NamedTuple):
    """A rule's verdict on one model."""

    cause: Cause
    evidence: str
    remedy: str
    # The seconds that it costs a request which it hits.
    delay: float
    tier: Tier = Tier.DIRECT
    # The process or broker at fault, where other models can suffer from the same one.
    shared: str = ""


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"


def several(count: float, thing: str, things: str = "") -> str:
    return f"{count:,.0f} {thing if round(count) == 1 else things or thing + 's'}"

"""What autoscalers are told about a model."""

from dataclasses import dataclass
from math import ceil

# Instances are wanted for this share of their capacity, and for clearing the queue in this time.
_TARGET_USE = 0.8
_CLEARING_SECONDS = 5.0


@dataclass
class QueueSignal:
    model: str
    depth: int
    in_flight: int
    oldest_age_seconds: float
    arrivals_per_second: float
    # Requests a second. None until an instance has run.
    capacity_per_instance: float | None
    instances: int
    wanted_instances: int


def wanted_instances(
    depth: int, in_flight: int, arrivals_per_second: float, capacity: float | None, for_sequences: int
) -> int:
    """`for_sequences` is how many instances the live sequences need for their slots."""
    if not (depth or in_flight or arrivals_per_second or for_sequences):
        return 0
    needed = (arrivals_per_second / _TARGET_USE + depth / _CLEARING_SECONDS) / capacity if capacity else 1
    return max(1, ceil(needed), for_sequences)

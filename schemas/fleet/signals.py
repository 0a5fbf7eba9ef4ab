"""What autoscalers are told about a model."""

from dataclasses import dataclass
from math import ceil

# Instances are wanted for this share of their capacity, and for clearing the queue in this time.
_TARGET_USE = 0.8
_CLEARING_SECONDS = 5.0
# The arrival rate is taken over this long, and up to a second more.
RATE_SECONDS = 4


@dataclass
class QueueSignal:
    model: str
    # These four are of live requests.
    depth: int
    in_flight: int
    oldest_age_seconds: float
    arrivals_per_second: float
    # Requests a second. None until an instance has run.
    capacity_per_instance: float | None
    instances: int
    wanted_instances: int
    # These two are of jobs and background requests.
    background_depth: int = 0
    background_in_flight: int = 0


def wanted_instances(
    depth: int, in_flight: int, arrivals_per_second: float, capacity: float | None, for_sequences: int
) -> int:
    """How many instances a model needs. `for_sequences` is how many its live sequences need for their slots."""
    if not (depth or in_flight or arrivals_per_second or for_sequences):
        return 0
    needed = (arrivals_per_second / _TARGET_USE + depth / _CLEARING_SECONDS) / capacity if capacity else 1
    # One request to a slow model is far beyond an instance's capacity, and still only one instance can run it.
    requests = max(depth + in_flight, round(arrivals_per_second * RATE_SECONDS))
    return max(1, min(ceil(needed), requests), for_sequences)

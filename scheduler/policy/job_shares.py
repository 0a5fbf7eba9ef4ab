"""How many jobs a model is handed at a time, and whose they are."""

import heapq
from collections import Counter
from collections.abc import Mapping
from math import ceil, exp

# A window grows by as many jobs as end in this time, so that it does not run dry while it is refilled.
_REFILL_SECONDS = 0.2
_LARGEST_WINDOW = 4096
# A job costs the fleet about this much even where its model takes no time.
_LEAST_SECONDS = 1e-4
_NEW_COST_WEIGHT = 0.1


class WindowSize:
    """How many jobs one runner keeps with a model. More would only hold up a tenant that comes later."""

    def __init__(self) -> None:
        self._ended, self._at = 0.0, 0.0

    def note_end(self, now: float) -> None:
        self._ended, self._at = self._ended_lately(now) + 1, now

    def at(self, now: float, least: int) -> int:
        return least and min(_LARGEST_WINDOW, least + int(self._ended_lately(now)))

    def _ended_lately(self, now: float) -> float:
        return self._ended * exp(min(0.0, self._at - now) / _REFILL_SECONDS)


def least_window(most_running: int, runners: int) -> int:
    """One runner's part of the batches that run, and of the next."""
    return ceil(2 * most_running / max(1, runners))


class JobShares:
    """Start-time fair queueing: the next job is of the tenant that has had the least of the model's time by weight."""

    def __init__(self) -> None:
        self._now = 0.0
        self._used: dict[str, float] = {}
        # What one of each tenant's jobs takes of late, and the last of anyone's.
        self._costs: dict[str, float] = {}
        self._last_cost = _LEAST_SECONDS

    def deal(self, count: int, weights: Mapping[str, float]) -> Counter[str]:
        """Divides places among the tenants that have jobs waiting. One that had none has saved nothing up."""
        turns = [(max(self._now, self._used.get(tenant, 0.0)), tenant) for tenant in weights]
        heapq.heapify(turns)
        dealt = Counter[str]()
        for _ in range(count):
            self._now, tenant = turns[0]
            self._used[tenant] = self._now + self._step(tenant, weights[tenant])
            heapq.heapreplace(turns, (self._used[tenant], tenant))
            dealt[tenant] += 1
        return dealt

    def give_back(self, tenant: str, count: int, weight: float) -> None:
        """Takes note of places for which a tenant had no jobs."""
        self._used[tenant] -= count * self._step(tenant, weight)

    def note_cost(self, tenant: str, seconds: float) -> None:
        self._last_cost = seconds = max(seconds, _LEAST_SECONDS)
        before = self._costs.get(tenant, seconds)
        self._costs[tenant] = before + _NEW_COST_WEIGHT * (seconds - before)

    def _step(self, tenant: str, weight: float) -> float:
        return self._costs.get(tenant, self._last_cost) / weight

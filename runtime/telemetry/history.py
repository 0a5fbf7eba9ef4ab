"""A fleet's last minutes, as plain data. Lengths of time are seconds, and moments are in the reader's `time.time()`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from ...schemas.fleet.catalog import StorageFault
from ...schemas.fleet.view import FleetView
from . import stats
from .recorder import KEPT_SECONDS as KEPT_SECONDS
from .slowest import SlowBatch as SlowBatch
from .slowest import SlowRequest as SlowRequest
from .vitals import Vitals


class BatchCost(NamedTuple):
    rows: int
    times: int
    seconds: float


class Counts(Counter[int]):
    """By how much a model's counters changed, by their slots in `stats`."""

    @classmethod
    def of(cls, parts: Iterable[Mapping[int, int]]) -> "Counts":
        total = cls()
        for part in parts:
            total.update(part)
        return total

    @property
    def successes(self) -> int:
        return self[stats.SUCCESSES]

    @property
    def failures(self) -> int:
        return sum(self[slot] for slot in stats.FAILURES.values())

    @property
    def live(self) -> int:
        """The requests that ended, without jobs and background requests."""
        return self.successes + self.failures - self[stats.BACKGROUND_SUCCESSES] - self[stats.BACKGROUND_FAILURES]

    def count(self, stage: str) -> int:
        histogram = stats.STAGES[stage]
        # Most slots are missing, and a Counter runs Python for each of those that is indexed.
        return sum(filter(None, map(self.get, range(histogram.first, histogram.total))))

    def mean(self, stage: str) -> float:
        return self[stats.STAGES[stage].total] / 1e6 / max(1, self.count(stage))

    def percentile(self, stage: str, share: float) -> float:
        """Estimates a stage's percentile within its bucket. Where that holds nearly all, the total narrows it down."""
        bounds, first, total = stats.STAGES[stage]
        buckets, count, least, most = list[tuple[int, float, float]](), 0, 0, 0
        for place, here in enumerate(map(self.get, range(first, total))):
            if here:
                low = bounds[place - 1] if place else 0
                high = bounds[place] if place < len(bounds) else max(low, self[total])
                buckets.append((here, low, high))
                count, least, most = count + here, least + here * low, most + here * high
        rank = share * count
        for here, low, high in buckets:
            if rank <= here:
                below, above = 2 * (self[total] - least) / here, 2 * (most - self[total]) / here
                low, high = max(low, high - above), min(high, low + below)
                return (low + (high - low) * rank / here) / 1e6
            rank -= here
        return 0.0

    @property
    def mean_batch_size(self) -> float:
        return self[stats.BATCH_SIZE.total] / max(1, self[stats.EXECUTIONS])

    @property
    def mean_load(self) -> float:
        return self[stats.LOAD_US] / 1e6 / max(1, self[stats.LOADS])

    def batches(self) -> list[BatchCost]:
        """The cost of each batch size that has run, smallest first."""
        sizes = [
            (rows, slot)
            for slot in sorted(self)
            if slot >= stats.BY_BATCH_SIZE and (rows := stats.batch_size_at(slot)) and self[slot]
        ]
        return [BatchCost(rows, self[s], sum(self[s + n] for n in (1, 2, 3)) / 1e6 / self[s]) for rows, s in sizes]


class CallTime(NamedTuple):
    calls: int = 0
    seconds: float = 0.0


@dataclass
class ModelHistory:
    """One model's history, with all its versions together."""

    name: str
    # These two have an entry for each second, oldest first.
    series: list[Counts] = field(default_factory=list)
    gauges: list[dict[str, float]] = field(default_factory=list)
    totals: Counts = field(default_factory=Counts)
    # These two have at most one for each instance and second, slowest first.
    slowest: list[SlowRequest] = field(default_factory=list)
    slowest_batches: list[SlowBatch] = field(default_factory=list)
    # Each named tenant's own, in no order. An instance keeps those of a few tenants in each second.
    slowest_by_tenant: dict[str, list[SlowRequest]] = field(default_factory=dict)
    # Its steps or nested calls, by the model that they went to.
    calls: dict[str, CallTime] = field(default_factory=dict)

    @property
    def longest(self) -> float:
        """The slowest request's time. It is measured, and so caps a percentile, which is estimated within a bucket."""
        return self.slowest[0].seconds if self.slowest else inf


@dataclass
class ProcessHistory:
    name: str
    role: str
    # The member that it is, or whose instance it is.
    member: str
    model: str = ""
    pid: int = 0
    # Oldest first. There are none for the time in which it was idle.
    samples: list[Vitals] = field(default_factory=list)


@dataclass
class History:
    view: FleetView
    seconds: int
    ended_at: float
    models: dict[str, ModelHistory] = field(default_factory=dict)
    processes: list[ProcessHistory] = field(default_factory=list)
    # Members that did not answer.
    silent: list[str] = field(default_factory=list)
    # What the brokers cannot store at its end.
    faults: list[StorageFault] = field(default_factory=list)

    @property
    def slowest(self) -> list[SlowRequest]:
        return sorted((one for model in self.models.values() for one in model.slowest), key=lambda one: -one.seconds)

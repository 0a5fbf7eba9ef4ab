"""Counters for one version of one model, as a flat row of integers.

A flat row can live in memory that a supervisor shares with its instance, so a killed instance loses no count.
"""

import time
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress, count
from typing import NamedTuple

from ...schemas.errors import Code, InferenceError, QuotaExceeded

_slots = count()
_STAGE_BOUNDS_US = (
    *(base * scale for scale in (100, 1_000, 10_000, 100_000, 1_000_000) for base in (1, 2.5, 5)),
    10_000_000,
    60_000_000,
)


class Histogram(NamedTuple):
    bounds: Sequence[float]
    # One slot for each bound, then one for what is above them all.
    first: int
    total: int

    @classmethod
    def allocate(cls, bounds: Sequence[float]) -> "Histogram":
        slots = [next(_slots) for _ in range(len(bounds) + 2)]
        return cls(bounds, slots[0], slots[-1])


SUCCESSES, ROWS, EXECUTIONS, INVALID, HANDED_BACK, RESTARTS = (next(_slots) for _ in range(6))
FAILURES = {reason: next(_slots) for reason in ("REJECTED", "CANCELED", "BACKEND", "OTHER")}
STAGES = {
    stage: Histogram.allocate(_STAGE_BOUNDS_US)
    for stage in ("queue", "compute_input", "compute_infer", "compute_output", "request", "gateway")
}
_COMPUTE_STAGES = [STAGES[stage] for stage in ("compute_input", "compute_infer", "compute_output")]
BATCH_SIZE = Histogram.allocate([2**power for power in range(11)])
REAPED, LOST, MOVED = (next(_slots) for _ in range(3))
# ARRIVALS counts every request, refused or not. The first slot is unused: releases in one fleet share these numbers.
_, ARRIVALS, DEAD_LETTERS = (next(_slots) for _ in range(3))
OUT_OF_MEMORY = next(_slots)
TOKENS, PADDING_TOKENS = (next(_slots) for _ in range(2))
CACHE_HITS, CACHE_HIT_US, CACHE_MISSES, CACHE_MISS_US = (next(_slots) for _ in range(4))
TIMEOUTS, REFUSALS = (next(_slots) for _ in range(2))
# Requests that an instance held when they were late, refused or cancelled, and the time that their callers allowed.
GIVEN_UP, PATIENCE_US = (next(_slots) for _ in range(2))
# What requests waited in delay windows, and for how long an instance ran nothing although a request was stored.
WINDOW_US, IDLE_WAIT_US = (next(_slots) for _ in range(2))
ORPHANS = {kind: next(_slots) for kind in ("caller_gone", "detected", "unowned")}
# Since 1970. Rows are combined by taking the latest, where every other slot is summed.
LAST_INFERENCE_MS = next(_slots)
# Loads that a request waited for; instances ended to make room; and all loads, with the time that they took.
COLD_STARTS, EVICTIONS, LOADS, LOAD_US = (next(_slots) for _ in range(4))
# Jobs and background requests wait on purpose, so the stages' histograms, TIMEOUTS and REFUSALS leave their waits out.
# These count those that succeeded and those that failed, and the microseconds that the histograms lack.
BACKGROUND_SUCCESSES, BACKGROUND_FAILURES, BACKGROUND_CANCELS = (next(_slots) for _ in range(3))
_BACKGROUND_US = {stage: next(_slots) for stage in ("queue", "request")}
# The rest is by batch size: a count, and microseconds in each of the three stages. Reports leave out the unused end.
_EXACT_SIZES = 512
_BATCH_SIZES = (*range(1, _EXACT_SIZES + 1), *(2**power for power in range(10, 32)))
BY_BATCH_SIZE = next(_slots)
ROW_LENGTH = BY_BATCH_SIZE + 4 * len(_BATCH_SIZES)

_REASONS = {
    Code.DEADLINE_EXCEEDED: "REJECTED",
    Code.RESOURCE_EXHAUSTED: "REJECTED",
    Code.UNAVAILABLE: "REJECTED",
    Code.CANCELLED: "CANCELED",
}
_SYMPTOMS = {Code.DEADLINE_EXCEEDED: TIMEOUTS, Code.RESOURCE_EXHAUSTED: REFUSALS}


def batch_size_at(slot: int) -> int:
    """The size of the batches that this slot counts, or 0 if it counts something else."""
    index, stage = divmod(slot - BY_BATCH_SIZE, 4)
    return _BATCH_SIZES[index] if 0 <= index < len(_BATCH_SIZES) and not stage else 0


class ModelStats:
    def __init__(self, row: "array[int] | memoryview[int] | None" = None) -> None:
        # Most rows never count a batch, so the slots for that are added on demand.
        self.row = array("q", bytes(8 * BY_BATCH_SIZE)) if row is None else row
        # Told the tenant of each failure. An instance's counters have none, since its meter sees every request end.
        self.on_failure: Callable[[str], None] | None = None

    def _make_room(self, slots: int) -> None:
        if slots > len(self.row) and isinstance(self.row, array):
            self.row.frombytes(bytes(8 * (min(slots + -(slots - BY_BATCH_SIZE) % 4, ROW_LENGTH) - len(self.row))))

    def observe(self, histogram: Histogram, value: int, times: int = 1) -> None:
        bounds, first, total = histogram
        self.row[first + bisect_left(bounds, value)] += times
        self.row[total] += value * times

    def observe_all(self, histogram: Histogram, values: list[int], plus: int = 0) -> None:
        """Observes each value with `plus` added. One batch's values mostly fall into one bucket."""
        bounds, first, total = histogram
        row, lowest = self.row, bisect_left(bounds, min(values, default=0) + plus)
        if len(values) < 2 or lowest == bisect_left(bounds, max(values) + plus):
            row[first + lowest] += len(values)
        else:
            for value in values:
                row[first + bisect_left(bounds, value + plus)] += 1
        row[total] += sum(values) + plus * len(values)

    def count_successes(self, requests: int, rows: int, *compute_us: int) -> None:
        """Counts the requests of one batch, and its microseconds in each of the three stages."""
        row = self.row
        row[SUCCESSES] += requests
        row[ROWS] += rows
        for (bounds, first, total), value in zip(_COMPUTE_STAGES, compute_us, strict=True):
            row[first + bisect_left(bounds, value)] += requests
            row[total] += value * requests

    def count_waits(self, waits: list[int], running_us: int, *, is_background: bool = False) -> None:
        """Counts for how long requests that succeeded were queued, and what they took in all."""
        if is_background:
            self.row[BACKGROUND_SUCCESSES] += len(waits)
            self.row[_BACKGROUND_US["queue"]] += sum(waits)
            self.row[_BACKGROUND_US["request"]] += sum(waits) + running_us * len(waits)
        else:
            self.observe_all(STAGES["queue"], waits)
            self.observe_all(STAGES["request"], waits, running_us)

    def time_in(self, stage: str) -> tuple[int, int]:
        """How many requests passed a stage, and in how many microseconds. Background work counts too."""
        row, (_, first, total), more = self.row, STAGES[stage], _BACKGROUND_US.get(stage)
        count, microseconds = (row[BACKGROUND_SUCCESSES], row[more]) if more else (0, 0)
        return count + sum(row[first:total]), microseconds + row[total]

    def count_batch(self, rows: int, input_us: int, infer_us: int, output_us: int, times: int = 1) -> None:
        row, first = self.row, BY_BATCH_SIZE + 4 * bisect_left(_BATCH_SIZES, rows)
        self._make_room(first + 4)
        row[EXECUTIONS] += times
        row[LAST_INFERENCE_MS] = int(time.time() * 1000)
        self.observe(BATCH_SIZE, rows, times)
        row[first] += times
        row[first + 1] += input_us * times
        row[first + 2] += infer_us * times
        row[first + 3] += output_us * times

    def batches(self) -> Iterator[tuple[int, int, Sequence[int]]]:
        """Each size that has run, how often, and its microseconds by stage. Large ones are rounded up."""
        for first, size in zip(range(BY_BATCH_SIZE, len(self.row), 4), _BATCH_SIZES, strict=False):
            if self.row[first]:
                yield size, self.row[first], self.row[first + 1 : first + 4]

    def used_slots(self) -> list[int]:
        return list(self.row[: (len(self.row.tobytes().rstrip(b"\0")) + 7) // 8])

    def count_refusal(self, error: InferenceError, tenant: str, *, is_background: bool = False) -> None:
        """Counts a request that was never queued. A key's own quota says nothing of the model, so only usage has it."""
        if not isinstance(error, QuotaExceeded):
            self.count_failure(error.code, tenant, is_background=is_background)
        elif self.on_failure:
            self.on_failure(tenant)

    def count_failure(
        self, code: Code, tenant: str = "", *, from_model: bool = False, is_background: bool = False
    ) -> None:
        if self.on_failure:
            self.on_failure(tenant)
        self.row[FAILURES["BACKEND" if from_model else _REASONS.get(code, "OTHER")]] += 1
        if is_background:
            self.row[BACKGROUND_FAILURES] += 1
            self.row[BACKGROUND_CANCELS] += code is Code.CANCELLED and not from_model
        elif not from_model and code in _SYMPTOMS:
            self.row[_SYMPTOMS[code]] += 1

    def add(self, row: Sequence[int]) -> None:
        slots = list(compress(range(ROW_LENGTH), row))
        self._make_room(slots[-1] + 1 if slots else 0)
        for slot in slots:
            self.row[slot] = max(self.row[slot], row[slot]) if slot == LAST_INFERENCE_MS else self.row[slot] + row[slot]


def aligned(row: list[int], counters: int) -> list[int]:
    """Moves the batch sizes of another member's row to where ours are. Its release has this many slots before them."""
    shared = row[: min(counters, BY_BATCH_SIZE)]
    return shared + [0] * (BY_BATCH_SIZE - len(shared)) + row[counters:] if len(row) > counters else shared


class StatsBook(dict[tuple[str, int], ModelStats]):
    """Each model's counters, by name and version."""

    def __init__(self, on_failure: Callable[[str, int, str], None] | None = None) -> None:
        """`on_failure` is told each failure's model, version and tenant."""
        self._on_failure = on_failure

    def __missing__(self, key: tuple[str, int]) -> ModelStats:
        stats = self[key] = ModelStats()
        stats.on_failure = self._on_failure and partial(self._on_failure, *key)
        return stats

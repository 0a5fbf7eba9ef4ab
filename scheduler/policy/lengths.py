"""Which waiting requests of mixed lengths run together, each padded to the longest.

- The first in the order of service is in every batch, so none starves.
- All that could join it are sorted by length and split into the batches that take least time in all. Its own runs.
- A batch of several keeps to the rows, the token budget and its members' deadlines. One request alone always may run.
- A less urgent request never takes a more urgent one's place, or makes its rows longer.
"""

from collections.abc import Hashable, Sequence
from math import ceil, inf
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from .admission import model_seconds
from .shape_costs import ShapeCosts

_BATCHES_AHEAD, _MOST_ROWS_AHEAD = 4, 256
_SECONDS_AHEAD_OF_PEERS = 0.25


class Measured(Protocol):
    rows: int
    length: int
    # Only requests with equal keys can be joined.
    key: Hashable
    priority: float
    stored_at: float
    deadline: float


M = TypeVar("M", bound=Measured)


class Budget(NamedTuple):
    rows: int
    # Rows times the longest length, so padding counts.
    tokens: int


def shape_of(batch: Sequence[Measured]) -> tuple[int, int]:
    return sum([request.rows for request in batch]), max([request.length for request in batch])


def choose(waiting: Sequence[M], budget: Budget, costs: ShapeCosts, now: float) -> list[M]:
    """Picks the next batch from `waiting`, which is not empty. Both are in the order of service."""
    first = waiting[0]
    joinable = [request for request in waiting if request.key == first.key]
    urgent = [request for request in joinable if request.priority == first.priority]
    batch = _batch_of_first(urgent, budget, costs, now)
    if len(batch) == len(urgent) < len(joinable):
        longest = shape_of(batch)[1]
        wider = _batch_of_first([request for request in joinable if request.length <= longest], budget, costs, now)
        if wider[: len(batch)] == batch:
            return wider
    return batch


def _batch_of_first(requests: list[M], budget: Budget, costs: ShapeCosts, now: float) -> list[M]:
    if len(requests) == 1:
        return requests
    order = sorted(range(len(requests)), key=lambda index: requests[index].length)
    line, place = [requests[index] for index in order], order.index(0)
    table = _seconds_of_runs(line, budget, costs, now)
    runs, width = _cheapest_split(table), table.shape[1]
    start, end = next(run for run in runs if place < run[1])

    def seconds(start: int, end: int) -> float:
        return table[end - 1, end - start - 1] if start >= 0 and end <= len(line) and end - start <= width else inf

    # The split takes these requests to be the last. More will come, and fill the later batches: so a neighbour joins
    # this one wherever it adds less than its part of its own. That is what fills a GPU's batches.
    parts = [seconds(*run) / (run[1] - run[0]) for run in runs for _ in range(*run)]
    while True:
        so_far = seconds(start, end)
        if (shorter := seconds(start - 1, end)) < inf and shorter - so_far < parts[start - 1]:
            start -= 1
        elif (longer := seconds(start, end + 1)) < inf and longer - so_far < parts[end]:
            end += 1
        else:
            return [requests[index] for index in sorted(order[start:end])]


def _seconds_of_runs(line: Sequence[Measured], budget: Budget, costs: ShapeCosts, now: float) -> np.ndarray:
    """A table of the time for each run of requests as one batch.

    `line` is sorted by length. [4, 2] is the time for its requests 2, 3 and 4 as a batch, or inf if not allowed.
    """
    firsts = np.arange(len(line))[:, None] - np.arange(min(len(line), budget.rows))
    members = np.maximum(firsts, 0)
    rows = np.array([request.rows for request in line], float)[members].cumsum(axis=1)
    lengths = np.array([request.length for request in line], float)[:, None]
    table = costs.seconds(rows, lengths)
    is_barred = (firsts < 0) | (rows > budget.rows) | (rows * lengths > budget.tokens)
    if costs and model_seconds(min([request.deadline for request in line]) - now) < table.max():
        deadlines = np.minimum.accumulate(np.array([request.deadline for request in line])[members], axis=1)
        is_barred |= table > model_seconds(deadlines - now)
    is_barred[:, 0] = False
    table[is_barred] = inf
    return table


def _cheapest_split(table: np.ndarray) -> list[tuple[int, int]]:
    """The half-open runs that cover the line in the least time, in order."""
    count, width = table.shape
    # Kept backwards, so that it lines up with a row of the table: least[count - n] is for the first n requests.
    least, sizes = np.zeros(count + width), list[int]()
    for last in range(count):
        totals = table[last] + least[count - last : count - last + width]
        best = int(totals.argmin())
        least[count - last - 1] = totals[best]
        sizes.append(best + 1)
    runs, end = list[tuple[int, int]](), count
    while end:
        runs.append((end - sizes[end - 1], end))
        end -= sizes[end - 1]
    return runs[::-1]


def hopeless(waiting: Sequence[M], budget: Budget, costs: ShapeCosts, backlog: int, now: float) -> list[M]:
    """The requests to refuse as too late. As in `admission.triage`, never the only work there is."""

    def seconds_when_full(request: M) -> float:
        rows = min(budget.rows, budget.tokens // max(request.length, 1))
        return costs.seconds(max(rows, request.rows), request.length)

    pressed = [request for request in waiting if model_seconds(request.deadline - now) < 2 * seconds_when_full(request)]
    if not pressed or not costs:
        return []
    # Then saving the oldest, one at a time, would lose more of the others.
    is_overloaded = len(pressed) == len(waiting) and (backlog > 0 or shape_of(waiting)[0] > budget.rows)

    def seconds_needed(request: M) -> float:
        in_company = min(seconds_when_full(request), model_seconds(request.deadline - request.stored_at) / 2)
        return max(costs.seconds(request.rows, request.length), in_company if is_overloaded else 0)

    refused = [request for request in pressed if model_seconds(request.deadline - now) < seconds_needed(request)]
    return refused[:-1] if len(refused) == len(waiting) and not backlog else refused


def seconds_for_all(requests: Sequence[Measured], budget: Budget, costs: ShapeCosts) -> float:
    """The time to run all these requests in the best batches, with no regard to deadlines."""
    table = _seconds_of_runs(sorted(requests, key=lambda request: request.length), budget, costs, -inf)
    return float(sum(table[end - 1, end - start - 1] for start, end in _cheapest_split(table)))


def rows_ahead(max_rows: int, rows_per_second: float, is_alone: bool) -> int:
    """How many rows an instance holds to choose from. Beside peers, no more than it will soon have run."""
    rows = min(_BATCHES_AHEAD * max_rows, _MOST_ROWS_AHEAD)
    return max(max_rows, rows if is_alone else min(rows, int(rows_per_second * _SECONDS_AHEAD_OF_PEERS)))


def to_share(waiting: Sequence[M], idle_peers: int) -> Sequence[M]:
    """What a busy instance hands back. It keeps an even share, of the newest, since the others start sooner."""
    return waiting[: ceil(len(waiting) * idle_peers / (idle_peers + 1))]

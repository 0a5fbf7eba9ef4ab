"""Which waiting requests run next, and when. The rules are those of Triton's dynamic batcher."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import ceil, inf
from typing import Generic, NamedTuple, Protocol, TypeVar

from ...schemas.config.model_config import Config, is_ensemble, window_seconds
from ...schemas.fleet.catalog import BACKGROUND
from .costs import Costs

_ENSEMBLE_ROWS = 64
_MEMORY_LIMIT_SECONDS = 10.0
_NEARLY_FREE, _PROMPT_SECONDS = 1.25, 0.06


class _Restraint(NamedTuple):
    """For a time after an urgent request, a batch with others is short, but keeps a share of the best throughput."""

    lasts: float
    batch_seconds: float
    kept_throughput: float


# Background work holds back a little for much longer, for the sake of live callers who come seldom.
_ACTIVE, _LATELY_ACTIVE = _Restraint(10.0, 0.028, 0.75), _Restraint(600.0, 0.05, 0.9)


class Waiting(Protocol):
    rows: int
    # Only requests with equal keys can be joined.
    key: Hashable
    stored_at: float


class Ranked(Protocol):
    rows: int
    stored_at: float

    @property
    def level(self) -> int: ...


W = TypeVar("W", bound=Waiting)


@dataclass(frozen=True)
class BatchRule:
    max_rows: int = 1
    preferred: frozenset[int] = frozenset({1})
    window: float = 0.0
    # Without dynamic batching each request runs alone, and counts as one row whatever it holds.
    joins: bool = False

    @classmethod
    def of(cls, config: Config) -> "BatchRule":
        if is_ensemble(config):
            # Each request goes its own way, so this is only how many are started at once.
            return cls(_ENSEMBLE_ROWS, frozenset({_ENSEMBLE_ROWS}), joins=True)
        if config["max_batch_size"] and "sequence_batching" in config:
            return cls._of_sequences(config["max_batch_size"], config["sequence_batching"])
        if not config["max_batch_size"] or "dynamic_batching" not in config:
            return cls()
        preferred = frozenset(config["dynamic_batching"]["preferred_batch_size"])
        return cls(config["max_batch_size"], preferred, window_seconds(config), joins=True)

    @classmethod
    def _of_sequences(cls, max_rows: int, batching: Config) -> "BatchRule":
        if oldest := batching.get("oldest"):
            window = oldest["max_queue_delay_microseconds"] / 1e6
            return cls(max_rows, frozenset(oldest["preferred_batch_size"]), window, joins=True)
        # `direct` waits only while too few slots have a step. The share is an FP32, so 0.1 is a little more.
        direct = batching.get("direct", {})
        enough = max(1, ceil(max_rows * direct.get("minimum_slot_utilization", 0) - 1e-4))
        window = direct.get("max_queue_delay_microseconds", 0) / 1e6
        return cls(max_rows, frozenset(range(enough, max_rows + 1)), window, joins=True)

    def within(self, max_rows: int) -> "BatchRule":
        preferred = frozenset({size for size in self.preferred if size < max_rows} | {max_rows})
        return self if max_rows >= self.max_rows else BatchRule(max_rows, preferred, self.window, self.joins)

    def rows_in(self, requests: Sequence[Waiting]) -> int:
        return sum([request.rows for request in requests]) if self.joins else len(requests)

    def rows_to_preferred(self, rows: int) -> int:
        """How many more rows would make a preferred size."""
        return min((size - rows for size in self.preferred if size > rows), default=0)


class MemoryLimit:
    """Keeps batches to a size that has fitted, for a while: the memory may have gone to another model's peak."""

    def __init__(self) -> None:
        self._rows, self._until = 0, -inf

    def lower_to(self, rows: int, now: float) -> None:
        self._rows, self._until = rows, now + _MEMORY_LIMIT_SECONDS

    def apply(self, rule: BatchRule, now: float) -> BatchRule:
        return rule.within(self._rows) if now < self._until else rule


class Urgency:
    """Keeps batches short while a more urgent level has been active, since its next request must wait one out."""

    def __init__(self) -> None:
        # By level: when one of its requests was last the first to wait.
        self.seen_at: dict[int, float] = {}

    def apply(self, rule: BatchRule, waiting: Sequence[Ranked], costs: Costs, now: float) -> BatchRule:
        """`waiting` is in the order of service and not empty."""
        first, last = waiting[0], waiting[-1]
        self.seen_at[first.level] = now
        rows = self.rows_for(last.level, rule.max_rows, costs, now)
        if last.level == BACKGROUND != first.level:
            live = [request for request in waiting if request.level != BACKGROUND]
            own = sum([request.rows for request in live])
            rows = max(own, min(rows, _filled_up(own, now - first.stored_at, costs)))
            return self.apply(rule, live, costs, now).within(rows)
        if rows < rule.max_rows and first.level < last.level and not self._is_outranked(first.level, _ACTIVE, now):
            rows = max(rows, sum([request.rows for request in waiting if request.level == first.level]))
        return rule.within(rows)

    def rows_for(self, level: int, max_rows: int, costs: Costs, now: float) -> int:
        """The most rows of a batch that holds requests of this level."""
        for restraint in (_ACTIVE, _LATELY_ACTIVE) if level == BACKGROUND else (_ACTIVE,):
            if self._is_outranked(level, restraint, now):
                costs.remember_longer(now)
                return _short_batch(max_rows, costs, restraint)
        return max_rows

    def _is_outranked(self, level: int, restraint: _Restraint, now: float) -> bool:
        return any(other < level and now < seen_at + restraint.lasts for other, seen_at in self.seen_at.items())


def _short_batch(max_rows: int, costs: Costs, restraint: _Restraint) -> int:
    """Halves a batch until it is short, or would lose too much throughput. A size that has never run is tried."""
    rows, best = max_rows, costs.rows_per_second
    while rows > 1 and costs.seconds(rows) > restraint.batch_seconds:
        half = rows // 2
        if costs.is_below_all_seen(half):
            return half
        # The last step may be less than a halving.
        half = max(half, costs.rows_within(restraint.batch_seconds))
        if half >= rows or half / costs.seconds(half) < restraint.kept_throughput * best:
            break
        rows = half
    return rows


def background_share(places: int) -> int:
    """How many places may be taken when background work starts. The last eighth, or last one, is for live requests."""
    return max(1, places - ceil(places / 8))


def _filled_up(rows: int, waited: float, costs: Costs) -> int:
    """How far background requests may fill a batch of live ones: while that is nearly free, or the answer prompt."""
    if costs.is_below_all_seen(rows):
        return rows
    return costs.rows_within(max(_NEARLY_FREE * costs.seconds(rows), _PROMPT_SECONDS - waited))


@dataclass(slots=True)
class Start(Generic[W]):
    batch: list[W]


class Wait(NamedTuple):
    until: float


def plan(waiting: Sequence[W], rule: BatchRule, now: float, closes_at: float = inf) -> Start[W] | Wait:
    """Picks the next batch, or says how long to wait.

    `waiting` is in the order of service and not empty. Its first request is in every batch, so none starves.

    The delay window ends by `closes_at`, whatever the rule says.
    """
    first = waiting[0]
    if not rule.joins or (len(waiting) == 1 and not rule.window):
        return Start([first])
    largest_preferred, key = max(rule.preferred), first.key
    batch: list[W] = []
    rows = preferred_length = 0
    for request in waiting:
        if request.key is not key and request.key != key:
            continue
        if (rows := rows + request.rows) > largest_preferred:
            preferred_length = preferred_length or len(batch)
            if rows > rule.max_rows and batch:
                break
        batch.append(request)
        if rows in rule.preferred:
            preferred_length = len(batch)
    window_ends = min(min([request.stored_at for request in batch]) + rule.window, closes_at)
    if rule.window and now >= window_ends:
        return Start(batch)
    if preferred_length:
        return Start(batch[:preferred_length])
    # A batch's worth is waiting even if other shapes make up part of it.
    if not rule.window or sum([request.rows for request in waiting]) >= largest_preferred:
        return Start(batch)
    return Wait(window_ends)

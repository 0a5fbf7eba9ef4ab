"""Which requests cannot meet their deadlines, so that the time goes to those that can.

Admission control refuses by the length of the queue. It errs towards admitting, and `triage` catches the rest just
before a batch starts. Neither refuses the only work there is, so a cost that was learned wrongly gets corrected.
"""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from ...schemas.config.queue_policy import Limits
from ...schemas.errors import Code, InferenceError
from ...schemas.fleet.catalog import State
from ...schemas.fleet.view import FleetView
from .batching import BatchRule
from .costs import Costs

# For an answer to reach its caller, and for a batch to be slower than usual.
_RETURN_SECONDS = 0.005
_CAUTION = 1.15


class Supply(NamedTuple):
    """What a model version's ready instances can do together."""

    # 0 where that is not known.
    per_second: float = 0.0
    most_running: int = 0

    @classmethod
    def of(cls, view: FleetView, model: str, version: int) -> "Supply":
        ready = [report.capacity for report in view.instances(model, version) if report.state == State.READY]
        config = view.configs.get((model, version))
        if not ready or config is None:
            return cls()
        # One that has not run yet is taken to be as good as the best.
        return cls(sum(capacity or max(ready) for capacity in ready), len(ready) * BatchRule.of(config).max_rows)

    def refusal(self, model: str, ahead: int, left: Limits) -> InferenceError | None:
        """The error for a request that would be too late behind `ahead` others, running ones included."""
        if not self.per_second or ahead < self.most_running:
            return None
        wait = (ahead + 1) / self.per_second
        if wait <= left.total and (ahead - self.most_running) / self.per_second <= left.in_queue:
            return None
        message = f"model '{model}' is overloaded: the {ahead} requests ahead need {wait:.3f} s, more than this one has"
        return InferenceError(Code.RESOURCE_EXHAUSTED, message, retry_after=wait)


def queue_is_full(model: str, max_size: int) -> InferenceError:
    # The first words are Triton's.
    return InferenceError(
        Code.RESOURCE_EXHAUSTED, f"Exceeds maximum queue size: {max_size} requests wait for model '{model}'"
    )


def queue_is_nearly_full(model: str) -> InferenceError:
    message = f"the queue of model '{model}' is nearly full, and this tenant has the largest part of it"
    return InferenceError(Code.RESOURCE_EXHAUSTED, message, retry_after=1.0)


def background_is_full(model: str) -> InferenceError:
    message = f"background requests fill half of the queue of model '{model}', and the rest is kept for live ones"
    return InferenceError(Code.RESOURCE_EXHAUSTED, message, retry_after=1.0)


def too_late(model: str) -> InferenceError:
    message = f"model '{model}' is overloaded: too little of this request's time is left to run it"
    return InferenceError(Code.RESOURCE_EXHAUSTED, message)


class Timed(Protocol):
    rows: int
    stored_at: float
    deadline: float


T = TypeVar("T", bound=Timed)


class Triage(NamedTuple, Generic[T]):
    refused: list[T]
    max_rows: int


def time_needed(costs: Costs, rows: float) -> float:
    return _CAUTION * costs.seconds(rows) + _RETURN_SECONDS


def model_seconds(seconds: Any) -> Any:
    """How much of a time budget, or of each in an array, the model itself may be expected to take."""
    return (seconds - _RETURN_SECONDS) / _CAUTION


def latest_start(costs: Costs, rows: int, request: Timed) -> float:
    """When a delay window must close for this request's sake."""
    budget = request.deadline - request.stored_at
    return request.deadline - (max(2 * time_needed(costs, rows), budget / 5) if costs else budget * 3 / 4)


def triage(waiting: Sequence[T], rule: BatchRule, costs: Costs, backlog: int, now: float) -> Triage[T]:
    """Picks the `waiting` requests that an idle instance should refuse, given the `backlog` queued behind them."""
    after_two_batches = now + 2 * time_needed(costs, rule.max_rows)
    pressed = [request for request in waiting if request.deadline < after_two_batches]
    if not pressed or not costs:
        return Triage([], rule.max_rows)

    def rows_of(request: T) -> int:
        return request.rows if rule.joins else 1

    # A request may wait out one batch and then run in the next, so a batch gets half of its time.
    limit = costs.rows_within(min(request.deadline - request.stored_at for request in pressed) / 2)
    if len(pressed) == len(waiting) and sum(map(rows_of, waiting)) + backlog > limit:
        # Small batches to save the oldest would lose more of the others.
        after_one_batch = now + time_needed(costs, limit)
        refused = [request for request in pressed if request.deadline < after_one_batch]
    else:
        refused = [request for request in pressed if request.deadline < now + time_needed(costs, rows_of(request))]
    if len(refused) == len(waiting) and not backlog:
        refused.pop()
    slack = min((request.deadline - now for request in waiting if request not in refused), default=0.0)
    return Triage(refused, min(limit, costs.rows_within(model_seconds(slack))))

"""What a tenant has used of a model. Counts travel and are stored as rows of numbers, in the order of their fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

# Of `TenantCounts`, the fields that are stored.
USAGE_FIELDS = 5


class TenantCounts(Struct, gc=False):
    # Those that have ended, and the failures among them.
    requests: int = 0
    failures: int = 0
    model_seconds: float = 0.0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    # The rest is for a named tenant's statistics. Times are summed over the requests that the model has answered.
    computed: int = 0
    rows: int = 0
    # The batches in which it had such a request.
    executions: int = 0
    queue_us: int = 0
    compute_input_us: int = 0
    compute_infer_us: int = 0
    compute_output_us: int = 0
    cache_hits: int = 0
    cache_hit_us: int = 0
    cache_misses: int = 0
    cache_miss_us: int = 0


def add_row(total: list[Any], row: Sequence[Any]) -> None:
    """Adds a row to a total. Fields that only one of them has, as another release's may, are left as they are."""
    total[: len(row)] = [old + new for old, new in zip(total, row, strict=False)]


@dataclass
class UsageEntry:
    tenant: str
    model: str
    requests: int
    failures: int
    model_seconds: float
    prompt_tokens: int
    completion_tokens: int


@dataclass
class UsageReport:
    # Days in UTC, as YYYY-MM-DD. Both count.
    first_day: str
    last_day: str
    # Members that did not answer, whose last seconds may be missing.
    silent: list[str]
    # Most model time first.
    usage: list[UsageEntry]

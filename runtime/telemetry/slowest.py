"""What an instance tells of the slowest request and the slowest batch in each second. Times are in seconds."""

from typing import NamedTuple


class SlowRequest(NamedTuple):
    # When it ended.
    at: float
    id: str
    model: str
    instance: str
    batch_size: int
    seconds: float
    queue: float
    compute_input: float = 0.0
    compute_infer: float = 0.0
    compute_output: float = 0.0
    # Its code, if it failed.
    error: str = ""
    # The part of `queue` that passed before its instance had loaded.
    loading: float = 0.0


class SlowBatch(NamedTuple):
    at: float
    instance: str
    seconds: float
    rows: int
    # How many its instance had run before.
    number: int = 0
    # Meanwhile: what the model's thread ran and waited for a core, and what collections took.
    cpu: float = 0.0
    cpu_wait: float = 0.0
    gc: float = 0.0
    # Its largest request.
    id: str = ""
    input_bytes: int = 0
    # Of a small request that ran in the same second.
    least_bytes: int = 0

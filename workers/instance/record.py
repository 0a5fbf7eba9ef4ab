"""A request that an instance has been delivered and has not acknowledged yet."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import inf

from ...runtime.queue.envelope import Envelope
from ...schemas.wire.messages import Body, Request
from ...schemas.wire.names import Lane
from .sequences.owned import OrderedStep


@dataclass(slots=True)
class Pack:
    """A message that holds several requests. It is acknowledged when the last of them ends."""

    unended: int


@dataclass(slots=True, eq=False, weakref_slot=True)
class Record:
    envelope: Envelope
    ack_subject: str
    # The connection that delivered it.
    epoch: int
    # 1 is served first.
    priority: float
    # Both in `time.monotonic()`.
    stored_at: float
    deadline: float
    # Its producer is our own client, which takes grouped answers, and tickets for answers of any size.
    is_grouped: bool
    request: Request
    rows: int = 1
    key: Hashable = None
    pack: Pack | None = None
    # When its queue policy acts, if it has not started; and, if that delays it, the lane and body to queue it with.
    start_by: float = inf
    delayed: tuple[Lane, Body] | None = None
    step: OrderedStep | None = None
    # It was running when an instance died, so it runs alone.
    is_quarantined: bool = False
    # Part of its stream has been sent, so it is never run again.
    has_streamed: bool = False
    # The models above it, where another model called.
    chain: Sequence[str] = ()
    # For the models that it calls, where its own has no priority levels.
    step_priority: int = 0
    is_ended: bool = False
    # Along the axis that is padded, for a model with mixed lengths.
    length: int = 0

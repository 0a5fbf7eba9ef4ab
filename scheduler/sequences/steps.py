"""A step as its router knows it, and what the router has to send for steps."""

from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from msgspec import Struct

from ...schemas.config.sequences import Reason
from ...schemas.errors import InferenceError


class Slot(NamedTuple):
    owner: str
    number: int
    generation: str


class Step(Struct, eq=False):
    # Its message's place in the model's queue.
    number: int
    key: str
    is_start: bool
    reply: str
    stored_at: float
    deadline: float
    # Whatever the router needs to deliver, answer and acknowledge it.
    parcel: Any = None
    # Its place in its pack.
    index: int = 0
    # Its caller named no version.
    is_unpinned: bool = False
    # Its producer and number. An original needs them too: left on an old connection, it may be queued after its copy.
    origin: tuple[str, int] = ("", 0)
    # Its producer had sent it before, or an earlier router may have had it.
    is_copy: bool = False
    slot: Slot | None = None
    # It was sent to its instance without a transaction, and none has heard of it since.
    is_direct: bool = False
    remind_at: float = inf
    # When it stops waiting for a slot.
    gives_up_at: float = inf
    tries: int = 0
    was_tried: bool = False
    # Another step waits behind it, which a decoupled model's instance has to know.
    is_followed: bool = False
    is_answered: bool = False
    # Why it ends its sequence, and what its caller is told unless it turns out to have been applied.
    abort_reason: Reason | None = None
    error: InferenceError | None = None
    # Its caller takes it for failed, so its sequence ends even if it was applied.
    is_disowned: bool = False


@dataclass
class Effects:
    """The answers, acknowledgements and orders that the dispatcher is to send."""

    failures: list[tuple[Step, InferenceError]] = field(default_factory=list)
    # Steps that were applied and perhaps not answered, with the answer that Redis kept, if any.
    repeats: list[tuple[Step, str]] = field(default_factory=list)
    finished: list[Step] = field(default_factory=list)
    # By owner, in order: a step to run, or the key, generation and reason of a sequence that it no longer holds.
    orders: dict[str, list[Step | tuple[str, str, str]]] = field(default_factory=dict)
    ended: list[tuple[str, str]] = field(default_factory=list)

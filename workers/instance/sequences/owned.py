"""A sequence and its steps, as the instance that owns it knows them."""

from msgspec import Struct

from ....schemas.config.sequences import SequenceId
from ....schemas.wire.tensor import Tensor


class Owned(Struct, eq=False):
    key: str
    generation: str
    slot: int
    id_for_model: SequenceId
    id_tensors: list[Tensor]
    # None until it has started here, or its state has been read from Redis.
    state: list[Tensor] | None = None
    # How many of its steps are detached.
    open_streams: int = 0


class OrderedStep(Struct, eq=False):
    sequence: Owned
    queue: str
    number: int
    is_start: bool
    is_end: bool = False
    # What the caller asked for, which may leave out the state.
    outputs: tuple[str, ...] = ()
    # It has been committed, and has not ended its sequence.
    goes_on: bool = False
    is_reported: bool = False
    # The router has another step of its sequence.
    is_followed: bool = False
    # An earlier step's stream was open when it came.
    follows_open_stream: bool = False
    # Its stream is open, and it is being recorded as applied; and that has been done.
    is_detached: bool = False
    is_applied: bool = False

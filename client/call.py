"""A request in flight, as its producer knows it."""

import asyncio
from collections.abc import Callable

from msgspec import Struct

from ..runtime.telemetry.stats import ModelStats
from ..schemas.errors import InferenceError
from ..schemas.wire.messages import Answer, Body, Request
from .stream_reader import Chunk, StreamReader

__all__ = ["Call", "Chunk", "OnEnd"]

OnEnd = Callable[[Answer | InferenceError], None]


class Call(Struct, eq=False):
    """It ends once, by `deadline`, in an Answer or an InferenceError. A stream is read from `stream_reader` instead."""

    token: str
    model: str
    subject: str
    request: Request
    deadline: float
    # Where the outcome goes. A callback spares a turn of the event loop.
    receiver: asyncio.Future[Answer] | OnEnd | None
    has_ended: bool = False
    # It ended in an error, so nobody needs the bytes that are still being fetched for it.
    has_failed: bool = False
    # What was sent, once it has been sent alone.
    body: Body | None = None
    # The token of the pack that it was sent in.
    packed_in: str | None = None
    was_published: bool = False
    # It was sent again after an outage, which the first may have outlived.
    may_have_copy: bool = False
    stream_reader: StreamReader | None = None
    # The models above it, where a model calls.
    chain: list[str] | None = None
    # For the models that its model calls, where that one has no priority levels.
    step_priority: int = 0
    # The most urgent level that its steps and nested calls may take, or 0 for any.
    max_priority: int = 0
    # Where it is counted if it fails without having been queued, which no other role hears of.
    counters: ModelStats | None = None

    @property
    def answer(self) -> asyncio.Future[Answer]:
        """For a call that was opened without a callback."""
        assert isinstance(self.receiver, asyncio.Future)
        return self.receiver

    @property
    def sequence(self) -> tuple[str, str, object] | None:
        sequence_id = self.request.parameters.get("sequence_id")
        return (self.model, self.request.tenant, sequence_id) if sequence_id else None

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from ..schemas.errors import Code
from ..schemas.wire.messages import Answer, Body, Request
from .stream_reader import Chunk, StreamReader

__all__ = ["Call", "Chunk"]


@dataclass(slots=True, eq=False)
class Call:
    """A request in flight. `answer` ends in an Answer or an InferenceError, by `deadline`.

    A stream is read from `inflow` instead.
    """

    token: str
    model: str
    subject: str
    request: Request
    deadline: float
    answer: asyncio.Future[Answer]
    # What was sent, once it has been sent alone.
    body: Body | None = None
    # The token of the pack that it was sent in.
    packed_in: str | None = None
    was_published: bool = False
    stream_reader: StreamReader | None = None
    # The models above it, where a model calls.
    chain: list[str] | None = None
    # For the models that its model calls, where that one has no priority levels.
    step_priority: int = 0
    # Called if it cannot be queued, which no other role hears of.
    on_refusal: Callable[[Code], None] | None = None

    @property
    def sequence(self) -> tuple[str, str, object] | None:
        sequence_id = self.request.parameters.get("sequence_id")
        return (self.model, self.request.tenant, sequence_id) if sequence_id else None

import asyncio
from dataclasses import dataclass
from typing import NamedTuple

from ..schemas.errors import InferenceError
from ..schemas.messages import Answer, Body, Request


class Chunk(NamedTuple):
    """One message of a stream. Only the final one can be empty. An error that is not final is one the model sent."""

    outcome: Answer | InferenceError | None
    is_final: bool


@dataclass(slots=True, eq=False)
class Call:
    """A request in flight. `answer` ends in an Answer or an InferenceError, by `deadline`."""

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

    @property
    def sequence(self) -> tuple[str, object] | None:
        sequence_id = self.request.parameters.get("sequence_id")
        return (self.model, sequence_id) if sequence_id else None

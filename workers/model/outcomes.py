"""What can come of running a request."""

import asyncio
from enum import Enum
from typing import NamedTuple

from msgspec import Struct

from ...schemas.errors import Code, InferenceError
from ...schemas.wire.messages import Body, Parameters
from ...schemas.wire.tensor import Tensor
from ..cuda.faults import is_out_of_memory

# What a model's code can raise without ending its instance.
MODEL_FAULTS = (Exception, SystemExit, asyncio.CancelledError)


class Result(Struct, gc=False):
    outputs: list[Tensor]
    parameters: Parameters | None = None
    # For the last message of a stream: its number and its final mark.
    marks: Body | None = None


Outcome = Result | InferenceError


class Pending(Enum):
    """The batch is over, and the request is not."""

    # Its answers come through its response queue, or an ensemble's only one through its host.
    LATER = 1
    # It goes into another batch.
    AGAIN = 2


class Execution(NamedTuple):
    """One call of the model. Times are in `time.monotonic()`."""

    outcomes: list[Outcome]
    started: float
    gathered: float
    ran: float
    scattered: float
    has_raised: bool = False
    # Set where the outcomes are only part of a batch, which is then counted by itself.
    batch_rows: int = 0
    # It is what came of a batch that did not fit in memory.
    ran_out: bool = False
    # What gathering took, where it was done beside another batch.
    staging_seconds: float = 0.0


def raised(model: str, error: BaseException) -> InferenceError:
    if is_out_of_memory(error):
        return InferenceError(Code.RESOURCE_EXHAUSTED, f"model '{model}' ran out of memory: {error}")
    # Clients match on Triton's words.
    start = f"Failed to process the request(s) for model '{model}', message"
    return InferenceError(Code.INTERNAL, f"{start}: {type(error).__name__}: {error}")

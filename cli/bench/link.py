"""What the load generator needs of a protocol."""

import re
from typing import Any, NamedTuple, Protocol

from ...schemas.config.model_config import Config
from ...schemas.wire.messages import Request

STAGES = ("queue", "compute_input", "compute_infer", "compute_output")
_TIMING = re.compile(r"(\w+);dur=([^,;]+)")


class Served(NamedTuple):
    """The timings and batch size that an answer reports."""

    # Seconds in each of STAGES. Triton does not say.
    stages: tuple[float, ...] = ()
    batch_size: int = 0
    # Of a stream. The time is by `time.perf_counter`.
    chunks: int = 0
    first_chunk_at: float = 0.0
    tokens: int = 0


class Failure(Exception):
    """A request failed. `status` is what the protocol calls it, such as "HTTP 503" or "UNAVAILABLE"."""

    def __init__(self, status: str, message: str, retry_after: float = 0.0, is_from_instance: bool = False) -> None:
        self.status, self.message = status, message
        self.retry_after, self.is_from_instance = retry_after, is_from_instance
        # The server's text must not move a terminal's cursor.
        shown = "".join(character if character.isprintable() else " " for character in message[:400])
        super().__init__(f"{status}: {shown}")


class Link(Protocol):
    """A connection to one model, over one protocol. Each coroutine may raise Failure."""

    address: str

    async def config(self) -> Config: ...

    async def statistics(self) -> list[dict[str, Any]]:
        """Triton's `model_stats`."""
        ...

    def encode(self, request: Request) -> Any:
        """Encodes a request once, however often it is then sent."""

    async def call(self, encoded: Any) -> Served: ...
    async def stream(self, encoded: Any) -> Served: ...
    async def close(self) -> None: ...


def served_in(server_timing: str, batch_size: str) -> Served:
    """Reads timings and batch size from a gateway's headers. A proxy may have added timings of its own."""
    try:
        milliseconds = dict(_TIMING.findall(server_timing))
        return Served(tuple([float(milliseconds[stage]) / 1e3 for stage in STAGES]), int(batch_size))
    except (KeyError, ValueError):
        return Served()

"""The memory of a gateway's requests in flight. A model may hold as much as is left free, so a flood leaves room."""

from collections import defaultdict
from dataclasses import dataclass

from ..schemas.errors import Code, InferenceError, quoted

# A connection, a task and their buffers. It also keeps one model from taking every connection.
BYTES_EACH = 128 << 10


@dataclass(slots=True)
class Claim:
    """What one request holds."""

    model: str
    size: int = 0


class Budget:
    def __init__(self, limit: int) -> None:
        self._free = limit
        self._held: defaultdict[str, int] = defaultdict(int)

    def has_room(self, model: str, size: int) -> bool:
        return self._held.get(model, 0) + size <= self._free - size

    def grow(self, claim: Claim, size: int) -> None:
        held = self._held[claim.model]
        # A model's only request always fits, however large.
        if held + size > self._free - size and held > claim.size:
            whose = f"model {quoted(claim.model)}" if claim.model else "management"
            message = f"the gateway holds too many requests for {whose} (--max-buffered-bytes)"
            raise InferenceError(Code.RESOURCE_EXHAUSTED, message)
        self._held[claim.model] = held + size
        self._free -= size
        claim.size += size

    def force(self, claim: Claim, size: int) -> None:
        """For what is in memory already, and cannot be refused."""
        self._held[claim.model] += size
        self._free -= size
        claim.size += size

    def release(self, claim: Claim) -> None:
        self._held[claim.model] -= claim.size
        self._free += claim.size
        claim.size = 0

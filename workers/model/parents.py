"""What a nested call takes over from its parents: the requests that it is made for."""

import secrets
import time

from ...schemas.errors import expired
from ...schemas.wire.messages import Request
from ...schemas.wire.tenants import SHARED_PREFIX
from ..instance.record import Record

# The attributes of a record that decide where its calls go, and on what terms.
CALL_TERMS = (
    *("priority", "step_priority", "max_priority", "chain"),
    *("request.tenant", "request.parameters", "request.trace"),
)


def seconds_left(request: Request, parents: list[Record], default: float) -> float:
    """A call that serves a whole batch lasts while any of it does."""
    own = int(request.parameters.get("timeout", 0)) / 1e6
    if not parents:
        return own or default
    if (left := max([record.deadline for record in parents]) - time.monotonic()) <= 0:
        raise expired()
    return min(left, own or left)


def tenant_of(request: Request, parents: list[Record]) -> str:
    """Whose a call is: the tenant of the requests that it serves, or of those whose sequence id it passes on."""
    if sequence_id := request.parameters.get("sequence_id"):
        parents = [
            record for record in parents if record.request.parameters.get("sequence_id") == sequence_id
        ] or parents
    tenants = {record.request.tenant for record in parents}
    if len(tenants) < 2:
        return tenants.pop() if tenants else ""
    if sequence_id:
        # Not an InferenceError, which the model would get as an answer. Its batch fails, and runs again in parts.
        raise RuntimeError("a nested call cannot continue a sequence of its own while it serves several tenants")
    # It is nobody's, so it shares no cache with anyone.
    return SHARED_PREFIX + secrets.token_hex(8)


def are_abandoned(parents: list[Record]) -> bool:
    return bool(parents) and parents[0].request.is_abandoned and all(record.request.is_abandoned for record in parents)


def priority_of(record: Record) -> int:
    return 0 if record.is_background else record.level or record.step_priority

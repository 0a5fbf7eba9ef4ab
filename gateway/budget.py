"""The memory of a gateway's requests in flight, divided so that a flood leaves room for others.

One tenant's requests for one model may hold no more than stays free, which is half of the budget if they are alone.
A named tenant's for all models may hold three times what stays free. Background requests count as another model's.
"""

from collections import defaultdict
from dataclasses import dataclass

from ..schemas.errors import Code, InferenceError, quoted

# A connection, a task and their buffers. It also keeps one model from taking every connection.
BYTES_EACH = 128 << 10
_TENANT_TIMES_FREE = 3


@dataclass(slots=True)
class Claim:
    """What one request holds."""

    model: str
    tenant: str = ""
    size: int = 0
    is_background: bool = False


def pool_of(claim: Claim) -> str:
    return claim.model + "\0background" if claim.is_background else claim.model


class Budget:
    def __init__(self, limit: int) -> None:
        self._free = limit
        self._held: defaultdict[str, int] = defaultdict(int)
        # What named tenants hold, for as long as they hold any: by tenant and model, and by tenant.
        self._shares: dict[tuple[str, str], int] = {}
        self._totals: dict[str, int] = {}

    def has_room(self, model: str, tenant: str, size: int) -> bool:
        left = self._free - size
        if not tenant:
            return self._held.get(model, 0) + size <= left
        share, total = self._shares.get((tenant, model), 0), self._totals.get(tenant, 0)
        return share + size <= left and total + size <= _TENANT_TIMES_FREE * left

    def grow(self, claim: Claim, size: int) -> None:
        held = self._held[pool := pool_of(claim)]
        # A model's only request always fits, however large.
        if held > claim.size and not (self._fits(claim, size) if claim.tenant else held + size <= self._free - size):
            whose = f"model {quoted(claim.model)}" if claim.model else "management"
            message = f"the gateway holds too many requests for {whose} (--max-buffered-bytes)"
            raise InferenceError(Code.RESOURCE_EXHAUSTED, message)
        self._held[pool] = held + size
        self._free -= size
        claim.size += size
        if claim.tenant:
            self._charge_tenant(claim, size)

    def force(self, claim: Claim, size: int) -> None:
        """For what is in memory already, and cannot be refused."""
        self._held[pool_of(claim)] += size
        self._free -= size
        claim.size += size
        if claim.tenant:
            self._charge_tenant(claim, size)

    def release(self, claim: Claim) -> None:
        self._held[pool_of(claim)] -= claim.size
        self._free += claim.size
        if claim.tenant:
            self._charge_tenant(claim, -claim.size)
        claim.size = 0

    def _fits(self, claim: Claim, size: int) -> bool:
        """A tenant's only request for a model may take all that is free, but no more: there may be many tenants."""
        is_only = self._shares.get((claim.tenant, pool := pool_of(claim)), 0) == claim.size
        return size <= self._free if is_only else self.has_room(pool, claim.tenant, size)

    def _charge_tenant(self, claim: Claim, size: int) -> None:
        tenant, share = claim.tenant, (claim.tenant, pool_of(claim))
        if held := self._shares.pop(share, 0) + size:
            self._shares[share] = held
        if held := self._totals.pop(tenant, 0) + size:
            self._totals[tenant] = held

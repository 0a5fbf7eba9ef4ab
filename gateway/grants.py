"""What an API key allows."""

from enum import IntEnum

from msgspec import Struct

from ..schemas.errors import Code, InferenceError, quoted


class Right(IntEnum):
    """What a key may do. Each right includes those before it."""

    OPEN = 0
    INFER = 1
    MANAGE = 2


class Grant(Struct, frozen=True):
    """What a key allows, and whose work its requests are. A limit of 0 is no limit."""

    right: Right
    tenant: str
    # The key's id, under which its requests count against its limits.
    id: str = ""
    # The tenant's, and so the same for all its keys.
    weight: float = 1.0
    # None allows every model.
    models: frozenset[str] | None = None
    # The most urgent level that it may use, where 1 is the most urgent of all.
    max_priority: int = 0
    max_concurrent: int = 0
    # Requests a second.
    rate: float = 0.0
    # Whether its requests take a model's background lane, where they yield to all others.
    is_background: bool = False
    # For a job, which is background work that was admitted when it was stored: the time that it has left, in place
    # of the default timeout.
    job_seconds: float = 0.0

    @property
    def has_quota(self) -> bool:
        return bool(self.max_concurrent or self.rate) and not self.job_seconds

    def allows(self, model: str) -> bool:
        return self.models is None or model in self.models

    def require_model(self, model: str) -> None:
        """Raises unless the key may use a model. The error does not depend on whether there is such a model."""
        if not self.allows(model):
            raise InferenceError(Code.PERMISSION_DENIED, f"this API key may not use model {quoted(model)}")


# Of every caller of a gateway that has no keys.
KEYLESS = Grant(Right.MANAGE, "")

"""API keys with their tenants, and the right that each route and method needs."""

import base64
import re
from collections.abc import Callable, Iterable, Mapping
from hashlib import blake2s

from ..runtime.logs import log
from ..schemas.errors import Code, InferenceError
from ..schemas.wire.tenants import key_id
from .grants import KEYLESS, Grant, Right

_KEY_ID = re.compile(r"[0-9a-f]{16}")
# Statistics and queues hold only counts, and load generators and autoscalers should not need to manage.
_ACTIONS = {
    **dict.fromkeys(("live", "server_ready", "connected"), Right.OPEN),
    **dict.fromkeys(("infer", "generate", "predict", "openai", "jobs"), Right.INFER),
    **dict.fromkeys(("server", "metadata", "config", "ready", "statistics", "queues", "openapi"), Right.INFER),
    # Such a key is shown only its own tenant's part, as it is of the statistics.
    **dict.fromkeys(("usage", "status", "page"), Right.INFER),
}
_METHODS = {
    **dict.fromkeys(("ServerLive", "ServerReady", "Check", "Watch"), Right.OPEN),
    **dict.fromkeys(("ModelInfer", "ModelStreamInfer", "ServerReflectionInfo"), Right.INFER),
    **dict.fromkeys(("ServerMetadata", "ModelMetadata", "ModelConfig", "ModelReady", "ModelStatistics"), Right.INFER),
}


def right_of_action(action: str) -> Right:
    """The right that a `Route.action` needs, whatever the HTTP method. "openai" stands for all in `openai`."""
    return _ACTIONS.get(action, Right.MANAGE)


def right_of_method(method: str) -> Right:
    """The right that a gRPC method needs, by its bare name. `Check` and `Watch` are the health service's."""
    return _METHODS.get(method, Right.MANAGE)


def invalid_key() -> InferenceError:
    return InferenceError(Code.UNAUTHENTICATED, "the API key is not valid")


class Keys:
    """Checks API keys.

    Only digests are compared, so a check's time says nothing about how near a guess came.
    """

    def __init__(self, grants: Mapping[str, Grant]) -> None:
        # No later change turns them off.
        self.is_on = bool(grants)
        # For whoever remembers the result of a check.
        self.on_change: list[Callable[[], object]] = []
        self._index(grants)

    def replace(self, grants: Mapping[str, Grant]) -> None:
        self._index(grants)
        for callback in self.on_change:
            callback()
        log.info("read the API keys again", keys=len(grants))

    def _index(self, grants: Mapping[str, Grant]) -> None:
        # By the header as clients write it, so that the usual check parses nothing.
        self._grants = {_digest(f"Bearer {key}"): grant for key, grant in grants.items()}
        self.by_id = {key_id(key): grant for key, grant in grants.items()}
        self._weights = {grant.tenant: grant.weight for grant in grants.values() if grant.weight != 1}

    def require(self, authorization: str | None, right: Right) -> Grant:
        """Checks that a key has this right, and returns its grant, which is `KEYLESS` where no key is needed.

        `authorization` is the header's value: `Bearer KEY`, or Basic with the key as its password.
        """
        if not (self.is_on and right):
            return KEYLESS
        if not authorization:
            raise InferenceError(Code.UNAUTHENTICATED, "an API key is needed, as 'Authorization: Bearer KEY'")
        grant = self._grants.get(_digest(authorization)) or self._grant_of(key_in(authorization))
        if grant is None:
            raise invalid_key()
        if grant.right < right:
            raise InferenceError(Code.PERMISSION_DENIED, "this needs an API key with the right 'manage'")
        return grant

    def knows(self, text: str) -> bool:
        """Whether a text is a key, bare or as `Authorization` would carry it."""
        return bool(self._grant_of(text.strip()) or self._grant_of(key_in(text)))

    def _grant_of(self, key: str) -> Grant | None:
        return self._grants.get(_digest(f"Bearer {key}"))

    def grant_of_user(self, user: str) -> Grant:
        """The grant of a user on NATS: that of the key whose id is its name, or else that of a tenant of this name."""
        if grant := self.by_id.get(user):
            return grant
        # The broker may still admit a key that has been removed, which must not come back without its limits.
        if self.is_on and _KEY_ID.fullmatch(user):
            raise invalid_key()
        return Grant(Right.INFER, user)

    def weights_of(self, tenants: Iterable[str]) -> dict[str, float]:
        """The weights of those of these tenants whose weight is not 1."""
        return {tenant: self._weights[tenant] for tenant in tenants if tenant in self._weights}


def _digest(text: str) -> bytes:
    return blake2s(text.encode("utf-8", "surrogatepass")).digest()


def key_in(authorization: str) -> str:
    """The key in the value of an `Authorization` header, or nothing."""
    scheme, _, value = authorization.strip().partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(value).partition(b":")[2].decode()
        except ValueError:
            return ""
    return value.strip() if scheme.lower() == "bearer" else ""

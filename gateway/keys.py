"""API keys with their tenants, and the right that each route and method needs."""

import base64
import os
import re
from collections.abc import Iterator, Mapping
from enum import IntEnum
from hashlib import blake2s
from pathlib import Path
from typing import NamedTuple

from ..runtime.process import StartError
from ..runtime.secret_files import read_secret_file
from ..schemas.errors import Code, InferenceError
from ..schemas.wire.tenants import MAX_TENANT_BYTES, key_id


class Right(IntEnum):
    """What a key may do. Each right includes those before it."""

    OPEN = 0
    INFER = 1
    MANAGE = 2


KEY_VARIABLES = {Right.INFER: "INFERFLEET_INFER_KEYS", Right.MANAGE: "INFERFLEET_MANAGE_KEYS"}
# Visible ASCII, which every client can put in a header.
_KEY = re.compile(r"[!-~]{1,1024}")
_ENTRY = re.compile(
    rf"(?P<right>infer|manage)\s+(?P<key>{_KEY.pattern})(\s+tenant=(?P<tenant>[!-~]{{1,{MAX_TENANT_BYTES}}}))?(\s+#.*)?"
)
# Statistics and queues hold only counts, and load generators and autoscalers should not need to manage.
_ACTIONS = {
    **dict.fromkeys(("live", "server_ready", "connected"), Right.OPEN),
    **dict.fromkeys(("infer", "generate", "predict", "openai"), Right.INFER),
    **dict.fromkeys(("server", "metadata", "config", "ready", "statistics", "queues", "openapi"), Right.INFER),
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


class Grant(NamedTuple):
    """What a key allows, and whose work its requests are."""

    right: Right
    tenant: str


class Keys:
    """Checks API keys.

    Only digests are kept and compared, so a check's time says nothing about how near a guess came.
    """

    def __init__(self, grants: Mapping[str, Grant]) -> None:
        self.is_on = bool(grants)
        # By the header as clients write it, so that the usual check parses nothing.
        self._grants = {_digest(f"Bearer {key}"): grant for key, grant in grants.items()}
        self._tenants = {key_id(key): grant.tenant for key, grant in grants.items()}

    @classmethod
    def load(cls, file: Path | None, environment: Mapping[str, str] = os.environ) -> "Keys":
        return cls(read_keys(file, environment))

    def require(self, authorization: str | None, right: Right) -> str:
        """Checks that a key has this right, and returns its tenant, which is empty where no key is needed.

        `authorization` is the header's value: `Bearer KEY`, or Basic with the key as its password.
        """
        if not (self.is_on and right):
            return ""
        if not authorization:
            raise InferenceError(Code.UNAUTHENTICATED, "an API key is needed, as 'Authorization: Bearer KEY'")
        grant = self._grants.get(_digest(authorization)) or self._grant_of(key_in(authorization))
        if grant is None:
            raise InferenceError(Code.UNAUTHENTICATED, "the API key is not valid")
        if grant.right < right:
            raise InferenceError(Code.PERMISSION_DENIED, "this needs an API key with the right 'manage'")
        return grant.tenant

    def knows(self, text: str) -> bool:
        """Whether a text is a key, bare or as `Authorization` would carry it."""
        return bool(self._grant_of(text.strip()) or self._grant_of(key_in(text)))

    def _grant_of(self, key: str) -> Grant | None:
        return self._grants.get(_digest(f"Bearer {key}"))

    def tenant_of_user(self, user: str) -> str:
        """The tenant of a user on NATS: that of the key whose id is its name, or else the tenant of its own name."""
        return self._tenants.get(user, user)


def read_keys(file: Path | None, environment: Mapping[str, str] = os.environ) -> dict[str, Grant]:
    """Reads the API keys. One given twice has the higher of its rights; one that names no tenant is its own tenant."""
    rights, tenants = dict(_in_variables(environment)), dict[str, str]()
    for number, key, right, tenant in _in_file(file) if file else ():
        rights[key] = max(right, rights.get(key, right))
        if tenant and tenants.setdefault(key, tenant) != tenant:
            raise StartError(f"--api-keys: line {number} gives its key a second tenant")
    return {key: Grant(right, tenants.get(key) or key_id(key)) for key, right in rights.items()}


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


def _in_variables(environment: Mapping[str, str]) -> Iterator[tuple[str, Right]]:
    for right, variable in KEY_VARIABLES.items():
        text = environment.get(variable, "")
        keys = text.replace(",", " ").split()
        if text and not (keys and all(map(_KEY.fullmatch, keys))):
            raise StartError(f"{variable} must hold keys of visible ASCII characters, with commas between them")
        yield from ((key, right) for key in keys)


def _in_file(file: Path) -> Iterator[tuple[int, str, Right, str]]:
    """Each entry's line number, key, right and tenant. No message repeats a line. A comment may be in any encoding."""
    lines = read_secret_file(file, "--api-keys", "replace").splitlines()
    entries = {number: line.strip() for number, line in enumerate(lines, 1) if line.strip()[:1] not in ("", "#")}
    if not entries:
        raise StartError("--api-keys: the file holds no key")
    for number, line in entries.items():
        if not (entry := _ENTRY.fullmatch(line)):
            raise StartError(
                f"--api-keys: line {number} must be 'infer KEY' or 'manage KEY', and may end with 'tenant=NAME'. "
                f"Both are visible ASCII, and a name has at most {MAX_TENANT_BYTES} characters"
            )
        yield number, entry["key"], Right[entry["right"].upper()], entry["tenant"] or ""

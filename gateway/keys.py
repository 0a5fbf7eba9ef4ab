"""API keys, and the right that each route and method needs."""

import base64
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from hashlib import blake2s
from pathlib import Path

from ..runtime.process import StartError
from ..runtime.secret_files import read_secret_file
from ..schemas.errors import Code, InferenceError


class Right(IntEnum):
    """Each includes those before it."""

    OPEN = 0
    INFER = 1
    MANAGE = 2


def _needing(names: Iterable[str], right: Right) -> dict[str, Right]:
    return dict.fromkeys(names, right)


KEY_VARIABLES = {Right.INFER: "INFERFLEET_INFER_KEYS", Right.MANAGE: "INFERFLEET_MANAGE_KEYS"}
_RIGHTS = {"infer": Right.INFER, "manage": Right.MANAGE}
# Visible ASCII, which every client can put in a header.
_KEY = re.compile(r"[!-~]{1,1024}")
# Statistics and queues hold only counts, and load generators and autoscalers should not need to manage.
_ACTIONS = _needing(("live", "server_ready"), Right.OPEN) | _needing(
    ("infer", "generate", "openai", "server", "metadata", "config", "ready", "statistics", "queues", "openapi"),
    Right.INFER,
)
_METHODS = _needing(("ServerLive", "ServerReady", "Check", "Watch"), Right.OPEN) | _needing(
    (
        "ModelInfer",
        "ModelStreamInfer",
        "ServerMetadata",
        "ModelMetadata",
        "ModelConfig",
        "ModelReady",
        "ModelStatistics",
    ),
    Right.INFER,
)


def right_of_action(action: str) -> Right:
    """For a `Route.action`, whatever the HTTP method, or "openai" for all under /v1/."""
    return _ACTIONS.get(action, Right.MANAGE)


def right_of_method(method: str) -> Right:
    """For a gRPC method's bare name. `Check` and `Watch` are those of the health service."""
    return _METHODS.get(method, Right.MANAGE)


class Keys:
    """Only digests are kept and compared, so the time of a check says nothing about how near a guess came."""

    def __init__(self, rights: Mapping[str, Right]) -> None:
        self.is_on = bool(rights)
        # By the header as clients write it, so that the usual check parses nothing.
        self._rights = {_digest(f"Bearer {key}"): right for key, right in rights.items()}

    @classmethod
    def load(cls, file: Path | None, environment: Mapping[str, str] = os.environ) -> "Keys":
        rights = dict(_in_variables(environment))
        for key, right in _in_file(file) if file else ():
            rights[key] = max(right, rights.get(key, right))
        return cls(rights)

    def require(self, authorization: str | None, right: Right) -> None:
        """`authorization` is the header's value: `Bearer KEY`, or Basic with the key as its password."""
        if not (self.is_on and right):
            return
        if not authorization:
            raise InferenceError(Code.UNAUTHENTICATED, "an API key is needed, as 'Authorization: Bearer KEY'")
        held = self._rights.get(_digest(authorization)) or self._rights.get(_digest(_as_bearer(authorization)))
        if held is None:
            raise InferenceError(Code.UNAUTHENTICATED, "the API key is not valid")
        if held < right:
            raise InferenceError(Code.PERMISSION_DENIED, "this needs an API key with the right 'manage'")


def _digest(text: str) -> bytes:
    return blake2s(text.encode("utf-8", "surrogatepass")).digest()


def _as_bearer(authorization: str) -> str:
    scheme, _, value = authorization.strip().partition(" ")
    if scheme.lower() == "basic":
        try:
            return "Bearer " + base64.b64decode(value).partition(b":")[2].decode()
        except ValueError:
            return ""
    return f"Bearer {value.strip()}" if scheme.lower() == "bearer" else ""


def _in_variables(environment: Mapping[str, str]) -> Iterator[tuple[str, Right]]:
    for right, variable in KEY_VARIABLES.items():
        text = environment.get(variable, "")
        keys = text.replace(",", " ").split()
        if text and not (keys and all(map(_KEY.fullmatch, keys))):
            raise StartError(f"{variable} must hold keys of visible ASCII characters, with commas between them")
        yield from ((key, right) for key in keys)


def _in_file(file: Path) -> Iterator[tuple[str, Right]]:
    """No message repeats a line. A comment may be in any encoding."""
    lines = read_secret_file(file, "--api-keys", "replace").splitlines()
    entries = {number: line.split() for number, line in enumerate(lines, 1) if line.strip()[:1] not in ("", "#")}
    if not entries:
        raise StartError("--api-keys: the file holds no key")
    for number, words in entries.items():
        is_entry = len(words) > 1 and words[0] in _RIGHTS and _KEY.fullmatch(words[1])
        if not is_entry or (words[2:] and not words[2].startswith("#")):
            raise StartError(f"--api-keys: line {number} must be 'infer KEY' or 'manage KEY', in visible ASCII")
        yield words[1], _RIGHTS[words[0]]

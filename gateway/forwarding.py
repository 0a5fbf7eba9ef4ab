"""Turns the headers that match a pattern into request parameters, as Triton does, but keeps credentials back."""

import re
import warnings
from collections.abc import Iterable

from ..runtime.logs import log
from ..runtime.process import StartError
from ..schemas.errors import invalid, quoted
from ..schemas.wire.messages import Parameters
from .keys import Keys, key_in
from .options import GatewayOptions

_RESERVED = ("sequence_id", "sequence_start", "sequence_end", "priority", "timeout", "headers", "binary_data_output")
_CREDENTIAL = re.compile(r"authorization|cookie|api.?key|(access|auth|security).?token|password|secret")
# Unlike RE2, `re` backtracks, so a longer name could take it minutes.
_LONGEST_NAME = 256
_LEADING_FLAGS = re.compile(r"\(\?([ims]*(?:-[ims]+)?)\)")
# What RE2 spells differently.
_SPELLINGS = {
    r"\z": r"\Z",
    "[:alnum:]": "0-9A-Za-z",
    "[:alpha:]": "A-Za-z",
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:upper:]": "A-Z",
    "[:word:]": r"\w",
    "[:xdigit:]": "0-9A-Fa-f",
}


def compile_pattern(pattern: str, protocol: str) -> re.Pattern[str]:
    """Compiles a pattern in RE2's syntax, which ignores case unless it begins with `(?-i)`."""
    text = re.sub(r"\\.|\[:\w+:\]", lambda found: _SPELLINGS.get(found[0], found[0]), pattern)
    flags = _LEADING_FLAGS.match(text)
    rest = text[flags.end() :] if flags else text
    try:
        # `re` only warns of a class that it would read otherwise than RE2 does.
        with warnings.catch_warnings(action="error"):
            if unknown := re.search(r"\[:\^?\w+:\]", rest):
                raise re.error(f"{unknown[0]} is not supported")
            re.compile(rest)
            return re.compile(f"(?{flags[1]}:{rest})" if flags else rest, re.IGNORECASE | re.ASCII)
    except (re.error, FutureWarning, OverflowError) as error:
        why = error.msg if isinstance(error, re.error) else error
        raise StartError(f"--{protocol}-header-forward-pattern: {pattern!r} is not a valid pattern: {why}") from None


def check_patterns(options: GatewayOptions) -> None:
    compile_pattern(options.http_header_forward_pattern, "http")
    compile_pattern(options.grpc_header_forward_pattern, "grpc")


class Forwarding:
    """Chooses the headers of one protocol that models see."""

    def __init__(self, pattern: str, protocol: str, keys: Keys) -> None:
        self._pattern, self._keys = compile_pattern(pattern, protocol), keys
        # The names that the pattern spells out in full.
        self._named = set(re.findall(r"[\w-]+", re.sub(r"\\\w", " ", pattern.replace(r"\-", "-")).lower()))
        if keys.is_on and "authorization" in self._named and self._pattern.search("authorization"):
            log.warning(f"--{protocol}-header-forward-pattern names Authorization, but API keys are never forwarded")

    def parameters(self, headers: Iterable[tuple[str, bytes]], authorization: str) -> Parameters:
        """The parameters for a request's headers. The last of a repeated header counts."""
        # A proxy may have copied the caller's key into any other header, as it came or decoded.
        secrets = (*authorization.split()[-1:], key_in(authorization)) if self._keys.is_on and authorization else ()
        parameters: Parameters = {}
        for name, content in headers:
            if len(name) > _LONGEST_NAME or not self._pattern.search(name):
                continue
            if _is_reserved(name):
                raise invalid(f"Header {quoted(name)} is reserved for Triton usage and cannot be forwarded.")
            if _CREDENTIAL.search(name.lower()) and name.lower() not in self._named:
                continue
            value = _text_of(content)
            if not (secrets and (any(secret in value for secret in secrets) or self._keys.knows(value))):
                # Triton keeps a name's case, which clients and proxies change as they like. So a model finds both.
                parameters[name] = parameters[name if _is_reserved(name.lower()) else name.lower()] = value
        return parameters


def _is_reserved(name: str) -> bool:
    return name in _RESERVED or name.startswith("triton_")


def _text_of(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        # As Python's HTTP clients write it.
        return content.decode("latin-1")

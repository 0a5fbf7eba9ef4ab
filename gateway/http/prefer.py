"""Reads the `Prefer` header of RFC 7240."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from ..grants import Grant

# Up to the next comma that is outside quotes.
_PREFERENCE = re.compile(r'(?:[^,"]|"(?:[^"\\]|\\.)*"?)+')
_SECONDS = re.compile(r"[0-9]{1,9}")


class Preferences(NamedTuple):
    respond_async: bool = False
    background: bool = False
    # In seconds.
    wait: int | None = None


def preferences_in(headers: Mapping[str, str]) -> Preferences:
    """As the RFC asks, what is unknown or malformed is ignored, and the first of a name counts."""
    values: dict[str, str] = {}
    for preference in _PREFERENCE.findall(headers.get("prefer", "")):
        name, _, value = preference.partition(";")[0].partition("=")
        values.setdefault(name.strip().lower(), value.strip().strip('"'))
    wait = values.get("wait", "")
    return Preferences(
        "respond-async" in values, "background" in values, int(wait) if _SECONDS.fullmatch(wait) else None
    )


def as_preferred(grant: Grant, headers: Mapping[str, str]) -> Grant:
    """The grant for a request, which may ask for the background lane."""
    return replace(grant, is_background=True) if "prefer" in headers and preferences_in(headers).background else grant

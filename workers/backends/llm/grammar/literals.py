"""Mends or refuses the values in a schema that llguidance would write wrongly."""

import json
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

from .....schemas.wire.messages import Body

# Those without a short escape, which it would leave out of a literal: as such, and as a pattern spells them.
_CONTROL = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")
_SPELLED_CONTROL = re.compile(
    r"\\(?:(?-i:[av])|(?:x|u00)(?:0[0-7bef]|1[0-9a-f]|7f)|[xu]\{0*(?:[0-7bef]|1[0-9a-f]|7f)\})", re.I
)
_CLASS_OR_BACKSLASH = re.compile(r"\\\\|\[(?:\\.|[^\]])*\]")
_MOST_EXACT = 2**53
# By bound, the way to the values that it allows.
_INWARD = {"minimum": math.inf, "exclusiveMinimum": math.inf, "maximum": -math.inf, "exclusiveMaximum": -math.inf}
# Its own formats also allow year 0, any 29 February and any 60th second.
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE = f"(?:{_YEAR}-(?:(?:0[13-9]|1[0-2])-..|02-(?:[01].|2[0-8]))|(?:..{_FOURTH}|{_FOURTH}00)-02-29)"
_REAL = {"date": f"^{_DATE}$", "date-time": f"^{_DATE}T..:..:[0-5]", "time": "^..:..:[0-5]"}


def mend_literals(part: Body) -> None:
    """Changes one part of a schema so that it allows only valid values. Raises ValueError where that cannot be."""
    for keyword in ("const", "enum", "required", "properties"):
        given = part.get(keyword)
        for value in _scalars(list(given) if keyword == "properties" and type(given) is dict else given):
            if type(value) is str and _CONTROL.search(value):
                raise ValueError(f'its "{keyword}" has a control character, in {json.dumps(value[:50])}')
            if type(value) is int and abs(value) > _MOST_EXACT:
                raise ValueError(f'its "{keyword}" has an integer beyond 2^53; give it as a string')
    if type(pattern := part.get("pattern")) is str:
        outside_classes = _CLASS_OR_BACKSLASH.sub("", pattern)
        if _CONTROL.search(outside_classes) or _SPELLED_CONTROL.search(outside_classes):
            raise ValueError('its "pattern" has a control character')
    for keyword, inward in _INWARD.items():
        # It reads them as doubles, which may round outward, and writes them as 64-bit integers.
        if (
            type(bound := part.get(keyword)) in (int, float)
            and bound
            and _MOST_EXACT < abs(bound) <= sys.float_info.max
        ):
            is_loose = (bound > 0) != (inward > 0)
            kept = math.copysign(min(abs(bound), 2**63), bound) if is_loose else bound
            part[keyword] = int(math.nextafter(kept, inward))
    if part.get("uniqueItems") is False:
        del part["uniqueItems"]
    if real := _REAL.get(str(part.get("format"))):
        part.setdefault("pattern", real)


def _scalars(value: Any) -> Iterator[Any]:
    """The keys and values in a JSON value."""
    if type(value) not in (list, dict):
        yield value
        return
    for inner in [*value, *value.values()] if type(value) is dict else value:
        yield from _scalars(inner)

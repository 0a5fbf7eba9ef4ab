"""Tells from a few rows' answers whether a model has changed, since its configuration does not show weights or code."""

from math import inf, isfinite
from typing import Any

_ROUNDING, _SMALLEST_SCALE = 1e-3, 1e-2
_TIMES_NOISE = 10


def distance(one: Any, other: Any) -> float:
    """The largest difference between two results' numbers, relative to the largest number in its list.

    It is infinite if anything else differs.
    """
    if type(one) is dict and type(other) is dict and one.keys() == other.keys():
        return max((distance(value, other[name]) for name, value in one.items()), default=0)
    if type(one) is not list or type(other) is not list:
        if _is_number(one) and _is_number(other):
            return distance([one], [other])
        return 0 if one == other or (one != one and other != other) else inf
    if len(one) != len(other):
        return inf
    if one and all(map(_is_number, one + other)):
        return max(abs(a - b) for a, b in zip(one, other, strict=True)) / max(_SMALLEST_SCALE, *map(abs, one + other))
    return max(map(distance, one, other), default=0)


def changed_rows(stored: list[Any], alone: list[Any], together: list[Any]) -> list[int]:
    """The places of the answers that differ from those stored by far more than the model differs from itself.

    `alone` and `together` are new answers, from separate batches and from one. A model that rounds coarsely or draws
    random numbers differs between those too.
    """
    noise = max(map(distance, alone, together), default=0)
    bound = max(_ROUNDING, _TIMES_NOISE * noise)
    return [place for place, pair in enumerate(zip(stored, alone, strict=True)) if distance(*pair) > bound]


def _is_number(value: Any) -> bool:
    return (type(value) is int and abs(value) < 1 << 64) or (type(value) is float and isfinite(value))

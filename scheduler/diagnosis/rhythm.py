"""Whether spikes come at a fixed period."""

from collections.abc import Iterable
from itertools import pairwise
from statistics import median
from typing import NamedTuple

# Only one request a second is kept, so spikes that are closer together cannot be told apart.
_APART_SECONDS = 1.0


class Rhythm(NamedTuple):
    period: float
    # The longest spike of each beat.
    lengths: list[float]


def rhythm_of(spikes: Iterable[tuple[float, float]]) -> Rhythm | None:
    """The period of the spikes, if they have one. Each spike is when it ended, and how long it was."""
    starts, lengths, last_end = list[float](), list[float](), float("-inf")
    for start, end in sorted((end - length, end) for end, length in spikes):
        if start < last_end + _APART_SECONDS:
            lengths[-1] = max(lengths[-1], end - start)
        else:
            starts.append(start)
            lengths.append(end - start)
        last_end = max(last_end, end)
    gaps = [later - earlier for earlier, later in pairwise(starts)]
    if len(gaps) < 2:
        return None
    period = median(gaps)
    # A few gaps can be alike by chance, unless they are very much alike.
    tolerance = period * {2: 0.01, 3: 0.05}.get(len(gaps), 0.1)
    is_regular = sum(abs(gap - period) <= tolerance for gap in gaps) >= 0.75 * len(gaps)
    return Rhythm(period, lengths) if is_regular else None

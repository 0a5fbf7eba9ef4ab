"""Chooses which of an engine's optimisation profiles runs a batch. Nothing here needs TensorRT."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ....schemas.errors import InferenceError, invalid

Sizes = tuple[int, ...]


class Range(NamedTuple):
    """The bounds of an input's shape or, for a shape tensor, of its values."""

    least: Sizes
    best: Sizes
    most: Sizes

    def holds(self, sizes: Sizes, start: int = 0) -> bool:
        return len(sizes) == len(self.least) and all(
            self.least[axis] <= sizes[axis] <= self.most[axis] for axis in range(start, len(sizes))
        )

    def __str__(self) -> str:
        spans = (str(low) if low == high else f"{low}..{high}" for low, high in zip(self.least, self.most, strict=True))
        return f"[{', '.join(spans)}]"


class Profile(NamedTuple):
    number: int
    ranges: dict[str, Range]

    @property
    def fewest_rows(self) -> int:
        return max(allowed.least[0] for allowed in self.ranges.values())

    @property
    def most_rows(self) -> int:
        return min(allowed.most[0] for allowed in self.ranges.values())

    def holds(self, inputs: Mapping[str, Sizes], start: int = 0) -> bool:
        return all(allowed.holds(inputs[name], start) for name, allowed in self.ranges.items())

    def distance(self, inputs: Mapping[str, Sizes]) -> int:
        """How far the inputs are from the shapes that its kernels were tuned for."""
        return sum(
            abs(size - best)
            for name, allowed in self.ranges.items()
            for size, best in zip(inputs[name], allowed.best, strict=True)
        )

    def __str__(self) -> str:
        return f"profile {self.number} takes " + ", ".join(f"'{name}' {span}" for name, span in self.ranges.items())


class Piece(NamedTuple):
    """Rows `start` to `stop` of a batch, filled up to `rows` for the profile."""

    profile: int
    start: int
    stop: int
    rows: int


def choose_profile(profiles: Sequence[Profile], inputs: Mapping[str, Sizes]) -> int:
    """Picks the nearest profile that holds the inputs, and the first of equals."""
    if not (fitting := [profile for profile in profiles if profile.holds(inputs)]):
        raise _fits_none(profiles, inputs)
    return (fitting[0] if len(fitting) == 1 else min(fitting, key=lambda profile: profile.distance(inputs))).number


def cut_batch(profiles: Sequence[Profile], inputs: Mapping[str, Sizes]) -> list[Piece]:
    """Cuts a batch along its first dimension into pieces that fit the profiles, since any size must run.

    With one profile of 4 to 8 rows, 10 rows run as [0, 8) and as [8, 10) filled up to 4.
    """
    usable = [p for p in profiles if p.holds(inputs, start=1) and p.most_rows >= max(1, p.fewest_rows)]
    if not usable:
        raise _fits_none(profiles, inputs)
    total = next(iter(inputs.values()))[0]
    largest = max(profile.most_rows for profile in usable)
    pieces: list[Piece] = []
    for start in range(0, total or 1, largest):
        count = min(largest, total - start)
        rows = min(max(count, profile.fewest_rows) for profile in usable if profile.most_rows >= count)
        number = choose_profile(usable, {name: (rows, *shape[1:]) for name, shape in inputs.items()})
        pieces.append(Piece(number, start, start + count, rows))
    return pieces


def _fits_none(profiles: Sequence[Profile], inputs: Mapping[str, Sizes]) -> InferenceError:
    given = ", ".join(f"'{name}' {list(sizes)}" for name, sizes in inputs.items())
    return invalid(f"no optimization profile in use takes {given}: {'; '.join(map(str, profiles))}")

"""What the residency policy is told: the memory that there is, the instances that hold it, and those that want it."""

from collections.abc import Set
from dataclasses import dataclass
from enum import IntEnum
from math import inf
from typing import NamedTuple

# Bytes by pool: the host's memory, and each GPU's.
Sizes = dict[str, int]

# A busy model keeps its memory for a turn of ten loads, so that loading takes a small share of the time.
_TURN_IN_LOADS, _LEAST_TURN_SECONDS = 10, 2.0
_LEAST_PATIENCE_SECONDS = 0.5
_LIVE_SECONDS = 10.0
# For a new instance to pull the request that woke it.
_FIRST_PULL_SECONDS = 1.0
_REMEMBERED_GAPS = 8


class Pool(NamedTuple):
    # For all instances together.
    budget: int
    # For one instance that has the pool to itself.
    largest: int
    # Beyond this, the machine runs out.
    limit: int


@dataclass(slots=True)
class Use:
    """When live callers have used a model. It is kept while the model sleeps."""

    last_at: float = -inf
    last_gap: float = inf
    mean_gap: float = inf
    gaps: int = 0

    def note(self, at: float, calls: int = 1) -> None:
        """Counts the calls since the last note. However many they are, they weigh as one gap."""
        if self.last_at > -inf and at > self.last_at:
            self.last_gap, self.gaps = (at - self.last_at) / calls, min(self.gaps + 1, _REMEMBERED_GAPS)
            self.mean_gap = self.last_gap if self.gaps == 1 else self.mean_gap
            self.mean_gap += (self.last_gap - self.mean_gap) / self.gaps
        self.last_at = max(self.last_at, at)

    def next_call_in(self, now: float) -> float:
        """The seconds until the next call, as far as the past says."""
        age = now - self.last_at
        # Of models that are called in turn, the one that was called last is needed last.
        return max(age, self.mean_gap - age / 4)


class Phase(IntEnum):
    LOADING = 0
    SERVING = 1
    LEAVING = 2


@dataclass(slots=True, eq=False)
class Resident:
    """An instance that holds memory."""

    model: str
    # While it loads, the most that it is expected to take.
    sizes: Sizes
    load_seconds: float
    use: Use
    # When its phase began.
    since: float
    phase: Phase = Phase.LOADING
    # It loads, and nothing says how much it will take.
    is_unknown: bool = False
    is_pinned: bool = False
    # Another instance here serves the same version.
    is_spare: bool = False
    is_working: bool = False
    # It has not yet ended any of the requests that it was loaded for.
    owes_answer: bool = False
    # It has an open stream, or a live sequence whose state is in its process.
    is_held: bool = False
    # The bytes that it has gained since it loaded.
    growth: int = 0
    # The models that it has ever called.
    calls: Set[str] = frozenset()

    @property
    def turn(self) -> float:
        return max(_LEAST_TURN_SECONDS, _TURN_IN_LOADS * self.load_seconds)

    def is_live(self, now: float) -> bool:
        """Whether live callers use it, and not only background work."""
        return now - self.use.last_at < max(_LIVE_SECONDS, self.turn)

    def is_idle(self, now: float) -> bool:
        """Whether it has nothing to do, and no caller who would be back before it could load again."""
        if self.is_working or self.is_held or (self.owes_answer and now - self.since < _FIRST_PULL_SECONDS):
            return False
        return not (self.use.last_gap < self.load_seconds / 2 and now - self.use.last_at < self.load_seconds)


class Need(IntEnum):
    """Why an instance is wanted, the strongest reason first."""

    PINNED = 0
    LIVE = 1
    BACKGROUND = 2
    # It is configured, and no request waits for it.
    SPARE = 3


@dataclass(slots=True, eq=False)
class Waiter:
    """An instance that is wanted, and has no memory yet."""

    model: str
    # Once loaded, and at the most while it loads.
    sizes: Sizes
    peaks: Sizes
    load_seconds: float
    since: float
    need: Need = Need.LIVE
    is_measured: bool = True
    backlog: int = 1
    # Of its oldest request.
    deadline: float = inf
    # Its sizes are an estimate, of a kind that has not lately come true.
    is_unknown: bool = False

    @property
    def pressed_at(self) -> float:
        """When it has used half of the time that its oldest request can spare."""
        return (self.since + self.deadline - self.load_seconds) / 2

    @property
    def due_at(self) -> float:
        """From then on nobody overtakes it, and busy models make way."""
        return min(self.since + max(_LEAST_PATIENCE_SECONDS, self.load_seconds), self.pressed_at)

"""Decides which of one worker's instances may run a batch, given the resources that each needs.

- An instance takes all its resources at once or none, and holds them for one batch.
- Instances take turns in proportion to 1 / priority. Time spent idle earns no turns.
- One that waits keeps later ones from its resources, or a stream of small needs would starve a large one.
- A model that is called goes ahead of those, and exceeds the limit if all that it lacks is held by callers that wait.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...schemas.config.model_config import Config

_FLAG = re.compile(r"([^:]+):([0-9]{1,18})(?::([0-9]{1,9}))?")


class Resource(NamedTuple):
    name: str
    # None for a global resource. In a limit, it stands for every device.
    device: int | None


Counts = dict[Resource, int]


def parse_limits(texts: Iterable[str]) -> Counts:
    """Reads the values of --rate-limit-resource. Raises ValueError."""
    limits: Counts = {}
    for text in texts:
        if not (match := _FLAG.fullmatch(text)):
            raise ValueError(f"{text!r} must be NAME:COUNT or NAME:COUNT:GPU, with whole numbers")
        resource = Resource(match[1], None if match[3] is None else int(match[3]))
        if resource in limits:
            raise ValueError(f"{text!r} repeats a resource")
        limits[resource] = int(match[2])
    return limits


def needs_of(rate_limiter: Config, device: int) -> Counts:
    """What an instance on this device needs, by its group's `rate_limiter`."""
    listed = rate_limiter.get("resources", ())
    return {Resource(r["name"], None if r["global"] else device): r["count"] for r in listed if r["count"]}


@dataclass(eq=False)
class Claim:
    """One instance, as the limiter sees it."""

    model: str
    needs: Counts
    # 1 or more.
    priority: int = 1
    # Its place in the order of turns. Each turn moves it back by its priority.
    place: int = field(default=0, init=False)


class RateLimit:
    def __init__(self, limits: Counts) -> None:
        """Without `limits`, there is as much of each resource as the most that one instance needs."""
        self._limits = limits
        self._claims: set[Claim] = set()
        self._capacity: Counts = {}
        # Oldest first.
        self._waiting: list[Claim] = []
        self._holding: set[Claim] = set()
        # For each resource, the place whose turn came last.
        self._reached: Counts = {}

    def refusal(self, model: str, needs: Iterable[Counts]) -> str:
        """Why a model whose instances have these needs cannot be loaded, if it cannot."""
        wanted = _most_of(needs)
        others = _most_of(claim.needs for claim in self._claims if claim.model != model)
        kinds = {(name, device is None) for name, device in (*wanted, *others)}
        # Each message begins with the words that Triton's has.
        for resource, count in wanted.items():
            if (resource.name, resource.device is not None) in kinds:
                return f'Resource "{resource.name}" is present as both global and device-specific; it can be only one'
            if self._limits and (limit := self._limit_of(resource)) < count:
                cause = f"by --rate-limit-resource, and an instance needs {count}"
                return f'Resource count for "{resource.name}" is limited to {limit} {cause}'
        return ""

    def add(self, claim: Claim) -> None:
        self._claims.add(claim)
        self._count_capacity()

    def remove(self, claim: Claim) -> None:
        self.release(claim)
        self._claims.discard(claim)
        self._count_capacity()

    def ask(self, claim: Claim) -> None:
        """Queues an instance for its next turn. It gives up what it holds."""
        self.release(claim)
        claim.place = max(claim.place, *[self._reached.get(resource, 0) for resource in claim.needs])
        self._waiting.append(claim)

    def release(self, claim: Claim) -> None:
        """Frees what an instance holds, or takes it out of the queue."""
        self._holding.discard(claim)
        if claim in self._waiting:
            self._waiting.remove(claim)

    def grant(self, callees_of: Callable[[Claim], Collection[str]]) -> list[Claim]:
        """Returns those that may run now. `callees_of` gives the models that a holder has called in its turn."""
        granted, reserved = list[Claim](), set[Resource]()
        for claim in sorted(self._waiting, key=lambda claim: (claim.place + claim.priority, claim.priority)):
            if self._may_run(claim, reserved, callees_of):
                self._take(claim)
                granted.append(claim)
            else:
                reserved.update(claim.needs)
        return granted

    def _may_run(self, claim: Claim, reserved: set[Resource], callees_of: Callable[[Claim], Collection[str]]) -> bool:
        used = sum((Counter(holder.needs) for holder in self._holding), Counter[Resource]())
        lacking = {
            resource for resource, count in claim.needs.items() if used[resource] + count > self._capacity[resource]
        }
        if not lacking and reserved.isdisjoint(claim.needs):
            return True
        if not any(claim.model in callees_of(holder) for holder in self._holding):
            return False
        in_the_way = [holder for holder in self._holding if not lacking.isdisjoint(holder.needs)]
        return all(any(other.model in callees_of(holder) for other in self._waiting) for holder in in_the_way)

    def _take(self, claim: Claim) -> None:
        self._waiting.remove(claim)
        self._holding.add(claim)
        for resource in claim.needs:
            self._reached[resource] = max(self._reached.get(resource, 0), claim.place)
        claim.place += claim.priority

    def _count_capacity(self) -> None:
        needed = _most_of(claim.needs for claim in self._claims)
        self._capacity = {resource: self._limit_of(resource) for resource in needed} if self._limits else needed
        self._reached = {resource: place for resource, place in self._reached.items() if resource in needed}

    def _limit_of(self, resource: Resource) -> int:
        """The largest limit that applies. As in Triton, there is none of a resource that the limits leave out."""
        named = {device: count for (name, device), count in self._limits.items() if name == resource.name}
        return max(
            (n for device, n in named.items() if resource.device is None or device in (None, resource.device)),
            default=0,
        )


def _most_of(needs: Iterable[Counts]) -> Counts:
    most = Counter[Resource]()
    for counts in needs:
        most |= Counter(counts)
    return dict(most)

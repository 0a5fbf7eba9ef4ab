"""Questions about a set of loaded instances."""

from collections import Counter
from collections.abc import Iterable, Sequence

from .demand import Need, Phase, Resident, Sizes, Waiter


def total_size(residents: Iterable[Resident]) -> Counter[str]:
    total = Counter[str]()
    for resident in residents:
        for pool, size in resident.sizes.items():
            total[pool] += size
    return total


def blocked_among(residents: Sequence[Resident], waiters: Sequence[Waiter]) -> list[Resident]:
    """The instances that may be waiting for a model that has no memory yet, directly or through one another."""
    callers = [r for r in residents if r.calls and (r.is_working or r.phase is Phase.LOADING)]
    missing, blocked = {waiter.model for waiter in waiters if waiter.need is not Need.SPARE}, list[Resident]()
    while more := [r for r in callers if r not in blocked and not missing.isdisjoint(r.calls)]:
        blocked += more
        missing |= {resident.model for resident in more}
    return blocked


def enough(order: list[Resident], lack: Sizes) -> list[Resident]:
    """The first of these that free what is lacking, without those that prove needless. Empty if all do not."""
    left, chosen = dict(lack), list[Resident]()
    for resident in order:
        if any(size > 0 and resident.sizes.get(name) for name, size in left.items()):
            chosen.append(resident)
            left = {name: size - resident.sizes.get(name, 0) for name, size in left.items()}
    if any(size > 0 for size in left.values()):
        return []
    for resident in chosen[-2::-1]:
        if all(size + resident.sizes.get(name, 0) <= 0 for name, size in left.items()):
            chosen.remove(resident)
            left = {name: size + resident.sizes.get(name, 0) for name, size in left.items()}
    return chosen

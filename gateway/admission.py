"""What a gateway refuses before it is queued, because it cannot be served in time."""

import time
from collections import defaultdict
from collections.abc import Mapping

import msgpack

from ..runtime.nats.bus import Bus
from ..runtime.nats.wire import Message
from ..scheduler.policy.admission import Supply, queue_is_full
from ..schemas.config.queue_policy import Limits, QueuePolicy
from ..schemas.wire.names import unescape

# What others have queued is believed for this long, in case whoever reports it has died.
_FRESH_SECONDS = 0.5
_NO_COUNTS: Mapping[int, int] = {}


class Admission:
    """For one model version. Counts are by priority level, and include requests that are running."""

    def __init__(self, model: str) -> None:
        self.supply = Supply()
        self.own: defaultdict[int, int] = defaultdict(int)
        # Of those, each named tenant's, for as long as it has any.
        self._by_tenant: dict[str, dict[int, int]] = {}
        self._model = model
        self._others: dict[int, int] = {}
        self._stale_at = 0.0

    def hear_lengths(self, stored: dict[int, int]) -> None:
        self._others = {level: count - self.own[level] for level, count in stored.items() if count > self.own[level]}
        self._stale_at = time.monotonic() + _FRESH_SECONDS

    def count(self, tenant: str, level: int, change: int) -> None:
        """Counts a named tenant's request in or out. It is counted in `own` besides."""
        counts = self._by_tenant.setdefault(tenant, {})
        counts[level] = counts.get(level, 0) + change
        if not any(counts.values()):
            del self._by_tenant[tenant]

    def check(self, level: int, limits: Limits, policy: QueuePolicy, tenant: str = "") -> None:
        """Raises if a request should not be queued.

        A named tenant may overtake the others, so only its own requests count against it. The sweeper sees them all.
        """
        if tenant:
            own, others = self._by_tenant.get(tenant, _NO_COUNTS), _NO_COUNTS
        else:
            if self._others and time.monotonic() > self._stale_at:
                self._others = {}
            own, others = self.own, self._others
        here = ahead = own.get(level, 0) + others.get(level, 0)
        # It can start at once.
        if here < self.supply.most_running and level <= 1:
            return
        if level > 1:
            ahead += sum(n for counts in (own, others) for other, n in counts.items() if other < level)
        # How many are running is not known here, so this is sure but late. The sweeper is exact.
        if policy.max_size and here >= policy.max_size + self.supply.most_running:
            raise queue_is_full(self._model, policy.max_size)
        if error := self.supply.refusal(self._model, ahead, Limits(limits.total) if policy.delays else limits):
            raise error


class Admissions(dict[tuple[str, int], Admission]):
    def __init__(self) -> None:
        # By model, the versions that had requests queued when it was last heard of.
        self._queued_versions: dict[str, set[int]] = {}

    def __missing__(self, key: tuple[str, int]) -> Admission:
        admission = self[key] = Admission(key[0])
        return admission

    async def start(self, bus: Bus) -> None:
        await bus.subscribe(bus.names.internal("length", "*"), self._hear_lengths)

    def _hear_lengths(self, message: Message) -> None:
        model, lengths = unescape(message.subject.rpartition(".")[2]), msgpack.unpackb(message.data)
        before, self._queued_versions[model] = self._queued_versions.get(model, ()), {v for v, *_ in lengths}
        for version in self._queued_versions[model].union(before):
            self[model, version].hear_lengths({level: count for v, level, count in lengths if v == version})

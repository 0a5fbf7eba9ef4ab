"""What a gateway refuses before it is queued, because it cannot be served in time."""

import time
from collections import defaultdict

import msgpack

from ..runtime.nats.bus import Bus
from ..runtime.nats.wire import Message
from ..scheduler.policy.admission import Supply, queue_is_full
from ..schemas.config.queue_policy import Limits, QueuePolicy
from ..schemas.wire.names import unescape

# What others have queued is believed for this long, in case whoever reports it has died.
_FRESH_SECONDS = 0.5


class Admission:
    """For one model version. Counts are by priority level, and include requests that are running."""

    def __init__(self, model: str) -> None:
        self.supply = Supply()
        self.own: defaultdict[int, int] = defaultdict(int)
        self._model = model
        self._others: dict[int, int] = {}
        self._stale_at = 0.0

    def hear_lengths(self, stored: dict[int, int]) -> None:
        self._others = {level: count - self.own[level] for level, count in stored.items() if count > self.own[level]}
        self._stale_at = time.monotonic() + _FRESH_SECONDS

    def check(self, level: int, limits: Limits, policy: QueuePolicy) -> None:
        if self._others and time.monotonic() > self._stale_at:
            self._others = {}
        here = ahead = self.own[level] + self._others.get(level, 0)
        # It can start at once.
        if here < self.supply.most_running and level <= 1:
            return
        if level > 1:
            ahead += sum(n for counts in (self.own, self._others) for other, n in counts.items() if other < level)
        # How many are running is not known here, so this is sure but late. The sweeper is exact.
        if policy.max_size and here >= policy.max_size + self.supply.most_running:
            raise queue_is_full(self._model, policy.max_size)
        if error := self.supply.refusal(self._model, ahead, Limits(limits.total) if policy.delays else limits):
            raise error


class Admissions(dict[tuple[str, int], Admission]):
    def __missing__(self, key: tuple[str, int]) -> Admission:
        admission = self[key] = Admission(key[0])
        return admission

    async def start(self, bus: Bus) -> None:
        await bus.subscribe(bus.names.internal("length", "*"), self._hear_lengths)

    def _hear_lengths(self, message: Message) -> None:
        model, lengths = unescape(message.subject.rpartition(".")[2]), msgpack.unpackb(message.data)
        for version in {version for name, version in self if name == model} | {version for version, *_ in lengths}:
            self[model, version].hear_lengths({level: count for v, level, count in lengths if v == version})

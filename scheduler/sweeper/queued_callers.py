"""Finds the requests, waiting or running, whose callers have gone, with bounded work however long the queue is."""

import time
from collections.abc import Collection, Mapping
from itertools import chain, islice

from ...runtime.nats.bus import Bus
from ...runtime.queue.callers import MOST_ROUNDS, ROUND_SECONDS, Absence, Asked, Caller, Callers
from ...schemas.config.model_config import Config
from ...schemas.wire.generation import generates_text
from ..policy.orphans import checks_plain_producers

# A round asks about those that instances hold, those that run next, and a stretch that moves through the rest.
# Each plain one costs a question.
_FRONT, _PLAIN_IN_FRONT, _STRETCH = 2048, 256, 256


class QueuedCallers:
    def __init__(self, bus: Bus, config: Config) -> None:
        # A generation is long and costly, so its caller is held to more.
        self.is_strict = generates_text(config)
        checks_plain = self.is_strict and checks_plain_producers(config)
        self.callers = Callers(bus, checks_plain=checks_plain, is_lenient=not self.is_strict)
        self._next_round = 0.0
        self._rounds = self._moved_after = 0
        self._stretch: list[int] = []

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_round

    @staticmethod
    def may_miss_held(queued: int, stored: int) -> bool:
        """Whether a request that an instance holds could lie outside the front."""
        return queued > min(stored, _PLAIN_IN_FRONT)

    def absent(self, queued: Mapping[int, Asked], stored: int, held: Collection[int] = ()) -> dict[int, Absence]:
        """One round. `queued` is by number, oldest first. Beyond the `stored` that remain, some of it has ended."""
        self._next_round = max(self._next_round + ROUND_SECONDS, time.monotonic() + ROUND_SECONDS * 0.9)
        first = max(0, len(queued) - stored)
        front = list(islice(queued, first, first + _FRONT))
        ours, plain = (n for n in front if queued[n].is_grouped), (n for n in front if not queued[n].is_grouped)
        numbers = chain(held, ours, islice(plain, _PLAIN_IN_FRONT), self._moving_stretch(queued))
        asked = {number: Caller.of(queued[number]) for number in numbers if number in queued}
        verdicts = self.callers.check(set(asked.values()))
        absent = {number: verdicts[caller] for number, caller in asked.items() if caller in verdicts}
        # One of our producers that has gone takes all of its requests along, asked about or not.
        if gone := {c.address: why for c, why in verdicts.items() if c.is_ours and why is not Absence.GAVE_UP}:
            absent |= {n: why for n, request in queued.items() if (why := gone.get(Caller.of(request).address))}
        return absent

    def _moving_stretch(self, queued: Mapping[int, Asked]) -> list[int]:
        """It stays for as long as a verdict can take."""
        if self._rounds % MOST_ROUNDS == 0:
            self._stretch = list(islice((number for number in queued if number > self._moved_after), _STRETCH))
            self._moved_after = self._stretch[-1] if len(self._stretch) == _STRETCH else 0
        self._rounds += 1
        return self._stretch

"""Applies keys' `max_concurrent` and `rate`, and shares the counts with the other gateways.

No request waits for a report, and nothing is sent or kept while no limited key is in use.
"""

import secrets
import time
from collections.abc import Iterable

import msgpack

from ..runtime.alarm import Alarm
from ..runtime.nats.bus import Bus
from ..runtime.nats.wire import Message
from ..scheduler.policy.quota import LAPSE_SECONDS, Quota, QuotaReport
from ..schemas.wire.messages import pack
from .grants import Grant
from .keys import Keys

_REPORT_SECONDS = 0.02
_REPEAT_SECONDS = LAPSE_SECONDS / 3
# Their reports fit a message.
_MOST_KEYS = 2048


class Quotas:
    def __init__(self, bus: Bus, keys: Keys) -> None:
        self._bus, self._keys, self._subject = bus, keys, bus.names.internal("quotas")
        self._name = secrets.token_hex(8)
        # By key id.
        self._quotas: dict[str, Quota] = {}
        self._changed: set[str] = set()
        self._next_report, self._next_repeat = Alarm(self._report_changes), Alarm(self._repeat)
        keys.on_change.append(self._follow_keys)

    async def start(self) -> None:
        if self._keys.is_on:
            await self._bus.subscribe(self._subject, self._hear)

    def take(self, grant: Grant, may_refuse: bool = True) -> None:
        """Counts a request of a key that has a quota, until `release`. Raises `QuotaExceeded` if it is over."""
        quota = self._quota_of(grant, now := time.monotonic())
        if may_refuse and (refusal := quota.refusal(now)):
            raise refusal
        quota.start(now)
        self._note_change(grant.id, now)

    def release(self, grant: Grant) -> None:
        if self._quotas[grant.id].end(now := time.monotonic()):
            # Ahead of the answer, after which the caller may turn to another gateway.
            self._report([grant.id])
            self._bus.send_now()
        else:
            self._note_change(grant.id, now)

    def _quota_of(self, grant: Grant, now: float) -> Quota:
        if (quota := self._quotas.get(grant.id)) is None:
            # A request that is slow to arrive has the grant of the time at which it began.
            grant = self._keys.by_id.get(grant.id, grant)
            quota = self._quotas[grant.id] = Quota(grant.max_concurrent, grant.rate, now)
            self._next_repeat.set(now + _REPEAT_SECONDS)
        return quota

    def _note_change(self, key: str, now: float) -> None:
        self._changed.add(key)
        self._next_report.set(now + _REPORT_SECONDS)

    def _report_changes(self) -> None:
        self._report(self._changed)
        self._changed.clear()

    def _repeat(self) -> None:
        """Keeps this gateway's counts from lapsing, and forgets idle keys."""
        now = time.monotonic()
        self._quotas = {key: quota for key, quota in self._quotas.items() if not quota.is_idle(now)}
        self._report(key for key, quota in self._quotas.items() if quota.in_flight)
        if self._quotas:
            self._next_repeat.set(now + _REPEAT_SECONDS)

    def _report(self, keys: Iterable[str]) -> None:
        rows = [(key, *self._quotas[key].report()) for key in keys if key in self._quotas]
        for start in range(0, len(rows), _MOST_KEYS):
            self._bus.send(self._subject, pack([self._name, rows[start : start + _MOST_KEYS]]))

    def _hear(self, message: Message) -> None:
        gateway, rows = msgpack.unpackb(message.data)
        for key, in_flight, started in rows if gateway != self._name else ():
            if grant := self._keys.by_id.get(key):
                self._note_report(grant, gateway, QuotaReport(in_flight, started))

    def _note_report(self, grant: Grant, gateway: str, report: QuotaReport) -> None:
        self._quota_of(grant, now := time.monotonic()).hear(gateway, report, now)

    def _follow_keys(self) -> None:
        for key, quota in self._quotas.items():
            if grant := self._keys.by_id.get(key):
                quota.max_concurrent, quota.rate = grant.max_concurrent, grant.rate

"""Adds up what each tenant uses of an instance, and tells the fair-share scheduler as it goes.

A batch's time is split among its requests by rows, whatever became of them. A text generator splits its own time.
"""

import asyncio
import time
from collections import defaultdict, deque
from math import inf
from operator import attrgetter

from ...runtime.alarm import Alarm
from ...runtime.nats.bus import Bus
from ...schemas.fleet.usage import TenantUsage
from ...schemas.wire.messages import pack
from ...schemas.wire.names import escape
from ...schemas.wire.tenants import account_of
from ..launch import Launch
from ..model.outcomes import Execution
from .record import Record
from .table import Ending, RequestTable

_ANNOUNCE_SECONDS = 0.05
_tenant = attrgetter("request.tenant")


class Meter:
    def __init__(self, bus: Bus, launch: Launch, table: RequestTable) -> None:
        self._bus, self._version = bus, launch.version
        self._subject = bus.names.internal("served", escape(launch.spec.name))
        self.usage = defaultdict[str, TenantUsage](TenantUsage)
        # By tenant: the seconds, and the requests that have left the queue, since the last announcement.
        self._news: dict[str, list[float]] = {}
        self._next_announcement, self._announced_at = Alarm(self._announce), 0.0
        self._last_batch_ended = -inf
        self._spent = deque[tuple[str, float, int, int]]()
        self._is_collecting, self._call_from_thread = False, asyncio.get_running_loop().call_soon_threadsafe
        table.on_finish.append(self._count_endings)

    def count_batch(self, batch: list[Record], executions: list[Execution], handed_over_at: float) -> None:
        """Splits a batch's time. `handed_over_at` is when the model was given it."""
        started, ended = executions[0].started, executions[-1].scattered
        if len(executions) > 1 or executions[0].ran_out:
            # The try that failed came before these, and took the model's time too.
            started = min(started, max(handed_over_at, self._last_batch_ended))
        self._last_batch_ended, seconds = ended, ended - started
        if len(tenants := set(map(_tenant, batch))) == 1:
            self._charge(tenants.pop(), seconds)
            return
        all_rows = sum([record.rows or 1 for record in batch])
        for record in batch:
            self._charge(record.request.tenant, seconds * (record.rows or 1) / all_rows)

    def spend(self, tenant: str, seconds: float, prompt_tokens: int, completion_tokens: int) -> None:
        """Counts what a generation has used since it last said. For any thread."""
        self._spent.append((tenant, seconds, prompt_tokens, completion_tokens))
        if not self._is_collecting:
            self._is_collecting = True
            self._call_from_thread(self._collect)

    def _collect(self) -> None:
        self._is_collecting = False
        while self._spent:
            tenant, seconds, prompt_tokens, completion_tokens = self._spent.popleft()
            usage = self._charge(tenant, seconds)
            usage.prompt_tokens += prompt_tokens
            usage.completion_tokens += completion_tokens

    def _count_endings(self, records: list[Record], ending: Ending, _error: object) -> None:
        if ending is Ending.HANDED_BACK or ending is Ending.HANDED_OVER:
            return
        tenants = set(map(_tenant, records))
        each = len(records) if len(tenants) == 1 else 1
        for tenant in tenants if len(tenants) == 1 else map(_tenant, records):
            usage = self._charge(tenant, 0.0, each)
            usage.requests += each
            usage.failures += 0 if ending is Ending.ANSWERED else each

    def _charge(self, tenant: str, seconds: float, ended: int = 0) -> TenantUsage:
        if tenant and (seconds or ended):
            if (news := self._news.get(tenant := account_of(tenant))) is None:
                if not self._news:
                    self._next_announcement.set(self._announced_at + _ANNOUNCE_SECONDS)
                news = self._news[tenant] = [0.0, 0]
            news[0] += seconds
            news[1] += ended
        usage = self.usage[account_of(tenant)]
        usage.model_seconds += seconds
        return usage

    def _announce(self) -> None:
        self._next_announcement.clear()
        if self._news:
            self._bus.send(self._subject, pack([self._version, self._news]))
            self._news, self._announced_at = {}, time.monotonic()

    def close(self) -> None:
        """Sends what has not been sent."""
        self._collect()
        self._announce()

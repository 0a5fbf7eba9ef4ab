"""Refuses the queued requests that are too many, or that cannot start in time."""

import time
from collections import Counter
from math import inf

from ...runtime.queue.held_requests import ask_workers
from ...runtime.queue.queues import QueueState
from ...runtime.role import Role
from ...schemas.config.queue_policy import Limits
from ...schemas.errors import InferenceError, expired
from ...schemas.fleet.catalog import ModelSpec, Rank
from ..policy.admission import Supply, background_is_full, queue_is_full, queue_is_nearly_full
from .backlog import Backlog
from .gauge import Gauge, lengths_of
from .sharing import Sharing


class Overload:
    def __init__(self, role: Role, spec: ModelSpec, backlog: Backlog, sharing: Sharing, gauge: Gauge) -> None:
        self._role, self._spec, self._backlog, self._sharing, self._gauge = role, spec, backlog, sharing, gauge

    def refuse_if_hopeless(self, sequence: int, left: Limits, lengths: Counter[Rank], behind: int) -> bool:
        """Admission control, for producers that pass no gateway. One whose time is up is left to expire."""
        entry, model = self._backlog.entries[sequence], self._spec.name
        version, level = rank = self._spec.rank_of(entry.lane)
        more_urgent = sum(n for (v, other), n in lengths.items() if v == version and other < level)
        supply, ahead = Supply.of(self._role.catalog.view, model, version), lengths[rank] - behind - 1
        error = supply.refusal(model, more_urgent + ahead, left) if min(left.total, left.in_queue) > 0 else None
        if error and self._sharing.is_shared(rank):
            error = supply.refusal(model, more_urgent + min(ahead, self._sharing.ahead_of(entry)), left)
        if error:
            self._refuse(sequence, error)
            lengths[rank] -= 1
        return bool(error)

    def _refuse(self, sequence: int, error: InferenceError) -> None:
        self._sharing.remove(sequence)
        if sequence in self._backlog.entries:
            self._backlog.condemn(sequence, error)

    async def apply_policies(self, state: QueueState, first_unread: int) -> None:
        """These limit only the wait, so they need to know what is running."""
        for sequence in await self._sharing.background_overflow(state, self._backlog.entries):
            self._refuse(sequence, background_is_full(self._spec.name))
        for sequence in await self._sharing.overflow(state, self._backlog.entries):
            self._refuse(sequence, queue_is_nearly_full(self._spec.name))
        now, lengths = time.monotonic(), lengths_of(self._spec, state)
        is_over = any(0 < self._spec.policy_at(level).max_size < n for (_, level), n in lengths.items())
        if not is_over and not self._backlog.to_start.has_due(now):
            return
        if (held := await ask_workers(self._role, self._spec.name)) is None:
            return
        for sequence in self._backlog.to_start.take_due(now):
            if sequence in self._backlog.entries and sequence not in held.running:
                self._backlog.condemn(sequence, expired())
        if is_over:
            self._refuse_the_excess(await self._gauge.look(has_read_some=True), held.running, first_unread)

    def _refuse_the_excess(self, state: QueueState, running: set[int], first_unread: int) -> None:
        unread, entries = max(0, state.last - first_unread + 1), self._backlog.entries
        for rank, stored in lengths_of(self._spec, state).items():
            max_size = self._spec.policy_at(rank.level).max_size
            numbers = [n for n, entry in entries.items() if n >= state.first and self._spec.rank_of(entry.lane) == rank]
            waiting = {n: entries[n] for n in numbers if n not in running and not entries[n].error}
            excess = stored - unread - (len(numbers) - len(waiting)) - (max_size or inf)
            for sequence in self._sharing.excess(waiting, int(excess)) if excess > 0 else ():
                self._refuse(sequence, queue_is_full(self._spec.name, max_size))

"""Answers, deletes and counts the queued requests whose end is due."""

import asyncio
import time
from collections.abc import Container
from itertools import compress

from ...runtime.logs import Throttle, log
from ...runtime.nats import jetstream
from ...runtime.queue import queues
from ...runtime.queue.callers import Absence, Caller
from ...runtime.queue.envelope import count_invalid
from ...runtime.queue.held_requests import ask_workers
from ...runtime.queue.queues import QueueState
from ...runtime.role import Role
from ...runtime.telemetry import stats
from ...schemas.errors import Code, InferenceError, expired
from ...schemas.fleet.catalog import ModelSpec, State
from .backlog import Backlog, Entry
from .gauge import stats_of
from .pace import PASS_SECONDS, READ_AGE_SECONDS, at_once
from .queued_callers import QueuedCallers
from .sharing import Sharing

_ENDS_AT_ONCE = 512
_throttle = Throttle()


class Ending:
    def __init__(self, role: Role, spec: ModelSpec, backlog: Backlog, sharing: Sharing, orphans: QueuedCallers) -> None:
        self._role, self._bus, self._spec, self._stream = role, role.bus, spec, role.bus.names.stream(spec.name)
        self._backlog, self._sharing, self._orphans = backlog, sharing, orphans

    async def end_what_is_due(self, state: QueueState) -> None:
        now, entries, to_end = time.monotonic(), self._backlog.entries, self._backlog.to_end
        running = await self._still_running(now)
        while numbers := to_end.take_due(now, _ENDS_AT_ONCE):
            due = {sequence: entries[sequence] for sequence in numbers if sequence in entries}
            for sequence in [n for n, entry in due.items() if entry.is_unservable and n in running]:
                if now < due[sequence].deadline:
                    to_end.add(now + READ_AGE_SECONDS, sequence)
                    del due[sequence]
                else:
                    due[sequence].error = expired()
            try:
                await self._end(due, state)
            except BaseException:
                for sequence in due:
                    to_end.add(now, sequence)
                raise
            for sequence in due:
                del entries[sequence]
                self._sharing.remove(sequence)

    async def _still_running(self, now: float) -> Container[int]:
        """Those of the unservable requests that a draining instance will answer."""
        view, model = self._role.catalog.view, self._spec.name
        if not self._backlog.to_end.has_due(now):
            return ()
        if not any(report.state == State.DRAINING for v in self._versions() for report in view.instances(model, v)):
            return ()
        if not any(entry.is_unservable for entry in self._backlog.entries.values()):
            return ()
        held = await ask_workers(self._role, model)
        return self._backlog.entries if held is None else held.running

    def _versions(self) -> list[int]:
        return [*self._spec.versions, *self._role.catalog.view.draining_versions(self._spec.name)]

    async def _end(self, due: dict[int, Entry], state: QueueState) -> None:
        """Answers and deletes those that are still stored."""
        stored = await self._still_stored(due, state)
        await self._spare_the_returned(due)
        numbers = [sequence for sequence in stored if sequence in due]
        if (task := asyncio.current_task()) and task.cancelling():
            # nats-py has swallowed this sweeper's dismissal, and what it concluded since may not hold.
            raise asyncio.CancelledError
        # Answer first: a crash in between repeats an answer, where the other order would lose it.
        errors = {sequence: self._answer(due[sequence]) for sequence in numbers}
        try:
            deleted = await jetstream.delete_all(self._bus, self._stream, numbers)
        finally:
            # Only now, since until a request is deleted an instance can still pull it.
            for sequence, error in errors.items():
                self._tell_instances(due[sequence], error)
        for sequence in compress(numbers, deleted):
            self._count(due[sequence], errors[sequence])
            self._sharing.refund(due[sequence])

    async def _still_stored(self, due: dict[int, Entry], state: QueueState) -> list[int]:
        numbers, step = list(due), at_once(state)
        if len(numbers) > step:
            # A queue without gaps holds everything from its oldest request on, which spares reading each.
            state = await queues.counted_state_of(self._bus, self._spec.name)
            oldest = self._backlog.entries.get(state.first)
            if oldest and oldest.stored_at == state.oldest_stored_at and state.messages > state.last - state.first:
                return [sequence for sequence in numbers if sequence >= state.first]
        found: list[int] = []
        for start in range(0, len(numbers), step):
            batch = await jetstream.read_all(self._bus, self._stream, numbers[start : start + step])
            found += [stored.sequence for stored in batch if stored.stored_at == due[stored.sequence].stored_at]
        return found

    async def _spare_the_returned(self, due: dict[int, Entry]) -> None:
        """Takes the requests of our producers that have reconnected since their verdict out of `due`."""
        gone = {sequence: Caller.of(entry) for sequence, entry in due.items() if entry.absence is Absence.GONE}
        returned = await self._orphans.callers.returned(gone.values())
        for sequence in [sequence for sequence, caller in gone.items() if caller in returned]:
            entry = due.pop(sequence)
            entry.error = entry.absence = None
            self._backlog.to_end.add(entry.deadline + PASS_SECONDS, sequence)

    def _answer(self, entry: Entry) -> InferenceError:
        error = entry.error or self._role.catalog.view.expiry(self._spec, entry.lane, expired())
        entry.envelope.send_failure(self._bus, error)
        if entry.absence and not entry.is_grouped:
            self._orphans.callers.tell_on_return(entry.envelope)
        return error

    def _tell_instances(self, entry: Entry, error: InferenceError) -> None:
        """Has an instance drop a request whose end it cannot know of."""
        if error.code is Code.RESOURCE_EXHAUSTED or entry.absence:
            self._bus.send(self._bus.names.drop(self._spec.name), entry.envelope.reply.encode())
        if entry.absence is Absence.GONE and entry.is_grouped:
            # Its producer may have come back during the deletion, and this drops the copy that it then sent.
            entry.envelope.send_failure(self._bus, error)

    def _count(self, entry: Entry, error: InferenceError) -> None:
        totals = stats_of(self._role, self._spec, entry.lane)
        totals.count_failure(error.code, entry.tenant, is_background=self._spec.is_background(entry.lane))
        if error.code in (Code.INVALID_ARGUMENT, Code.NOT_FOUND):
            count_invalid(totals, self._spec.name, error, entry.envelope.id)
        if entry.absence and self._orphans.is_strict:
            totals.row[stats.ORPHANS["caller_gone"]] += 1
        if entry.absence and _throttle.allows(self._spec.name):
            log.info("ending requests whose callers have gone", model=self._spec.name, reason=entry.absence.value)

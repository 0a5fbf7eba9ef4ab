"""Finds generations that go on for nobody, in case cancellation has missed them.

It trusts neither the leader's check of callers nor the request table: it starts from what the generator is doing, and
sleeps while there is no work.
"""

import asyncio
import time
from collections.abc import Callable

from ...runtime.logs import log
from ...runtime.process import spawn
from ...runtime.queue.callers import MOST_ROUNDS, ROUND_SECONDS, Absence, Caller, Callers
from ...runtime.telemetry.stats import ORPHANS
from ...scheduler.policy.orphans import Detector, Reading, checks_plain_producers, settle_seconds
from ..instance.loop import Loop
from ..instance.record import Record
from .generator import Generator, Run


class OrphanWatch:
    def __init__(self, loop: Loop, generator: Generator, record_of: Callable[[Run], Record | None]) -> None:
        self._generator, self._record_of = generator, record_of
        self._replies, self._totals, config = loop.replies, loop.ledger.stats.row, loop.launch.spec.config
        self._settle = settle_seconds(config)
        self._callers = Callers(loop.bus, checks_plain=checks_plain_producers(config))
        self._detecting: asyncio.Task[None] | None = None
        self._has_reported_unowned = False

    async def start(self) -> None:
        await self._callers.start()

    def note_change(self) -> None:
        if not self._detecting or self._detecting.done():
            self._detecting = spawn(self._detect_while_busy())

    async def _detect_while_busy(self) -> None:
        detector = Detector(self._settle)
        await asyncio.sleep(ROUND_SECONDS)
        while (load := self._generator.load()).running or self._generator.runs():
            reading = Reading(load.running, load.waiting, load.kv_use, load.prompt_tokens, load.generated_tokens)
            if detector.is_suspicious(reading, time.monotonic()):
                await self._inspect()
            await asyncio.sleep(ROUND_SECONDS)
        self._has_reported_unowned = False

    async def _inspect(self) -> None:
        """Several rounds, since a caller is given time, and the generator's books may lag by a moment."""
        unrecorded: set[Run] = set()
        aborted: set[Run] = set()
        unowned: list[int] = []
        for _ in range(MOST_ROUNDS):
            runs = self._generator.runs()
            unowned.append(self._generator.load().running - len(runs))
            records = {run: record for run in runs if (record := self._record_of(run)) and not record.is_ended}
            absent = self._callers.check({Caller.of(record) for record in records.values()})
            for run in set(runs) - aborted:
                record = records.get(run)
                absence = absent.get(Caller.of(record)) if record else None
                if absence or (not record and run in unrecorded):
                    self._abort(run, record, absence)
                    aborted.add(run)
            unrecorded = set(runs) - records.keys()
            await asyncio.sleep(ROUND_SECONDS)
        self._note_unowned(min(unowned))

    def _abort(self, run: Run, record: Record | None, absence: Absence | None) -> None:
        log.warning(
            "aborted an orphaned generation that cancellation had missed",
            request_id=record.envelope.id if record else None,
            reason=absence.value if absence else "its request had ended",
            kv_use=self._generator.load().kv_use,
        )
        self._generator.abort(run)
        self._totals[ORPHANS["detected"]] += 1
        if record and absence:
            self._replies.fail([record], absence.error)
            if not record.is_grouped:
                self._callers.tell_on_return(record.envelope)

    def _note_unowned(self, count: int) -> None:
        if count > 0 and not self._has_reported_unowned:
            log.warning("the engine keeps running requests that this instance does not have open", count=count)
            self._totals[ORPHANS["unowned"]] += 1
        self._has_reported_unowned = count > 0

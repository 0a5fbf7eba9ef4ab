"""Stops generations that nobody waits for, in two ways that share no state.

The regular check asks after the callers of the requests that the batcher holds. The detector trusts neither that nor
the batcher: it starts from what the generator is doing. Both sleep while there is no work.
"""

import asyncio
import time
from collections.abc import Callable

from ...runtime.logs import log
from ...runtime.nats.bus import Bus
from ...runtime.process import spawn
from ...runtime.queue.callers import MOST_ROUNDS, ROUND_SECONDS, Absence, Caller, Callers
from ...scheduler.policy.orphans import Detector, Reading, checks_plain_producers, settle_seconds
from ...schemas.errors import InferenceError
from ..instance.record import Record
from ..launch import Launch
from .generator import Generator, Run

# What is reported: by the regular check, by the detector, and for work in an external engine that is not ours to stop.
CALLER_GONE, DETECTED, UNOWNED = "caller_gone", "detected", "unowned"


class OrphanWatch:
    def __init__(
        self,
        bus: Bus,
        launch: Launch,
        generator: Generator,
        held: Callable[[], list[Record]],
        record_of: Callable[[Run], Record | None],
        end: Callable[[Record, InferenceError], None],
        report: Callable[[str], None],
    ) -> None:
        self._generator, self._held, self._record_of, self._end, self._report = generator, held, record_of, end, report
        config = launch.spec.config
        self._settle, checks_plain = settle_seconds(config), checks_plain_producers(config)
        self._callers = Callers(bus, checks_plain=checks_plain)
        self._suspects = Callers(bus, checks_plain=checks_plain)
        self._checking: asyncio.Task[None] | None = None
        self._detecting: asyncio.Task[None] | None = None
        self._has_reported_unowned = False

    async def start(self) -> None:
        await self._callers.start()
        await self._suspects.start()
        self.note_change()

    def note_change(self) -> None:
        if not self._checking or self._checking.done():
            self._checking = spawn(self._check_while_held())
        if not self._detecting or self._detecting.done():
            self._detecting = spawn(self._detect_while_busy())

    async def _check_while_held(self) -> None:
        await asyncio.sleep(ROUND_SECONDS)
        while records := [record for record in self._held() if not record.is_ended]:
            absent = self._callers.check({Caller.of(record) for record in records})
            for record in records:
                if not record.is_ended and (absence := absent.get(Caller.of(record))):
                    self._end_orphan(record, absence)
                    self._report(CALLER_GONE)
            if absent:
                log.info("ended requests whose callers have gone", count=len(absent))
            await asyncio.sleep(ROUND_SECONDS)

    def _end_orphan(self, record: Record, absence: Absence) -> None:
        self._end(record, absence.error)
        if not record.is_grouped:
            self._callers.tell_on_return(record.envelope)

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
            absent = self._suspects.check({Caller.of(record) for record in records.values()})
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
        self._report(DETECTED)
        if record and absence:
            self._end_orphan(record, absence)

    def _note_unowned(self, count: int) -> None:
        if count > 0 and not self._has_reported_unowned:
            log.warning("the engine keeps running requests that this instance does not have open", count=count)
            self._report(UNOWNED)
        self._has_reported_unowned = count > 0

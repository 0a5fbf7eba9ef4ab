"""Watches an instance's outcomes, and ends its process when a fresh one may serve what this one fails.

A process that has used up a resource which it had at its start is replaced at once. For anything less certain, such as
a GPU's memory or a model's own state, `scheduler/policy/replacement.py` decides.
"""

import asyncio
import os
import time
from collections.abc import Callable, Sequence

from ....runtime.logs import log
from ....runtime.queue.tickets import total_bytes
from ....scheduler.policy.replacement import FailureStreak, wait_after_replacing
from ....schemas.config.sequences import SequenceRule, has_sequences
from ....schemas.errors import Code, InferenceError
from ...ledger import REPLACEABLE_AT, REPLACED_STATUS, Holdings, Ledger
from ...model.loaded import Model
from ...model.outcomes import Outcome, Pending, Result
from ..record import Record
from .exhaustion import is_exhaustion, what_is_used_up

# With any other code the model says that the fault lies elsewhere: in the request, or in something that it calls.
_OWN_FAULTS = (Code.INTERNAL, Code.UNKNOWN, Code.RESOURCE_EXHAUSTED)


class SelfCheck:
    def __init__(self, model: Model, ledger: Ledger, holdings: Callable[[], Holdings]) -> None:
        self._model, self._ledger, self._holdings = model, ledger, holdings
        self._streak, self._began_with_room = FailureStreak(), not what_is_used_up()
        self._wait_seconds = wait_after_replacing(time.monotonic() - model.host.created_at)
        self._idle_seconds = SequenceRule.of(model.config).idle_seconds if has_sequences(model.config) else 0.0
        # By slot, when a sequence whose latest step succeeded expires.
        self._live_until: dict[int, float] = {}

    def observe(self, records: list[Record], outcomes: Sequence[Outcome | Pending]) -> None:
        """Call it before the outcomes are sent. It may not return, and the requests then run again."""
        if self._model.only_forwards:
            return
        now, served, failed, has_run_out = time.monotonic(), None, None, False
        for record, outcome in zip(records, outcomes, strict=True):
            if record.is_ended:
                continue
            if isinstance(outcome, Result):
                served = record
                if record.is_quarantined:
                    # The last process could not serve it, so replacing that one has helped.
                    self._ledger.vitals[REPLACEABLE_AT] = 0
                if record.step:
                    self._live_until[record.step.sequence.slot] = 0 if record.step.is_end else now + self._idle_seconds
            elif isinstance(outcome, InferenceError) and outcome.code in _OWN_FAULTS:
                failed, has_run_out = record, is_exhaustion(outcome)
                self._streak.note_failure(now, total_bytes(record.request.inputs), is_exhaustion=has_run_out)
                if record.step:
                    self._live_until[record.step.sequence.slot] = 0
        if served:
            self._streak.note_success(total_bytes(served.request.inputs))
        if failed and (reason := self._reason_to_replace(failed, has_run_out, now)):
            self._ledger.vitals[REPLACEABLE_AT] = now + self._wait_seconds
            if failed.has_streamed:
                # It cannot start over, so its error is sent first.
                asyncio.get_running_loop().call_soon(self._exit, reason, [])
            else:
                self._exit(reason, [failed.ack_subject])

    def _reason_to_replace(self, failed: Record, has_run_out: bool, now: float) -> str:
        if failed.is_quarantined:
            # It has ended a process before, and must not go on to end the others.
            return ""
        resource = what_is_used_up() if has_run_out and self._began_with_room else ""
        keeps_failing = self._streak.reason_to_replace(now)
        if self._would_cut_others(failed, now) and not (resource and keeps_failing):
            return ""
        if resource:
            return f"it has used up its {resource}"
        return keeps_failing if now >= self._ledger.vitals[REPLACEABLE_AT] else ""

    def _would_cut_others(self, failed: Record, now: float) -> bool:
        """Whether streams or sequences that are going well would end with this process."""
        others = (record for record in self._model.host.open_records() if record is not failed and not record.is_ended)
        holds_sequences = not self._model.saves_state and max(self._live_until.values(), default=0) > now
        return holds_sequences or any(record.has_streamed for record in others)

    def _exit(self, reason: str, quarantined: list[str]) -> None:
        """Exits without the model's `finalize`, which a process in this state may never finish."""
        try:
            others = [subject for subject in self._holdings().everything if subject not in quarantined]
            self._ledger.write(Holdings(quarantined, others, []))
            self._model.host.bus.send_now()
            log.error("replacing the instance's process", reason=reason)
        finally:
            os._exit(REPLACED_STATUS)

"""Records each step in Redis, then answers it, then reports it to the router, which acknowledges it."""

import asyncio
import secrets
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ....runtime.process import spawn
from ....runtime.queue import tickets
from ....runtime.redis.access import connect
from ....runtime.redis.sequence_table import Commit, RedisAway, SequenceTable, commit_of
from ....runtime.telemetry.stats import ModelStats
from ....schemas.config.sequences import Reason, SequenceRule
from ....schemas.errors import Code, InferenceError, cancelled
from ....schemas.wire.answers import PACKABLE, encode_plain
from ....schemas.wire.messages import Body, failure_body, pack, tensors_as_bytes
from ....schemas.wire.packs import AS_STEPS
from ...model.loaded import Model
from ...model.outcomes import Execution, Outcome, Result
from ..record import ANSWERING, ENDED, Record
from ..replies import Replies
from ..table import Ending, RequestTable
from .owned import OrderedStep

_REDIS_PATIENCE_SECONDS = 2.0
_REASONS = {Code.CANCELLED: Reason.CANCELLED, Code.DEADLINE_EXCEEDED: Reason.TIMED_OUT}


def step_of(record: Record) -> OrderedStep:
    assert record.step is not None
    return record.step


class StepReplies(Replies):
    def __init__(self, model: Model, totals: ModelStats, table: RequestTable) -> None:
        super().__init__(model, totals, table)
        assert model.sequence_tensors
        launch, names, rule = model.host.launch, model.host.bus.names, SequenceRule.of(model.config)
        self.stored = SequenceTable(connect(launch.settings, _REDIS_PATIENCE_SECONDS), names, rule, launch.version)
        self._tensors, self._model, self._saves_state = model.sequence_tensors, model, rule.saves_state
        self._router, self._version_number = names.router(launch.spec.name), launch.version
        self._uncommitted: list[tuple[Record, Commit, str]] = []
        self._after_commit: list[Callable[[], None]] = []
        # At which the router reaches this instance.
        self.address = secrets.token_hex(8)
        self._reports: dict[str, list[Any]] = {}
        # The detached steps, as the router knows them.
        self._open: dict[Record, tuple[Any, ...]] = {}
        self._is_committing = False
        # The number of the router's latest transaction.
        self.turn = 0

    def note_router(self, *, takes_packs: bool) -> None:
        if self._packable:
            self._packable[PACKABLE] = takes_packs and AS_STEPS

    def answer(self, records: list[Record], execution: Execution) -> None:
        if ANSWERING in [record.state for record in records]:
            # Its stream has failed while it ran, and that is being recorded.
            kept = [pair for pair in zip(records, execution.outcomes, strict=True) if pair[0].state is not ANSWERING]
            records, execution = [pair[0] for pair in kept], execution._replace(outcomes=[pair[1] for pair in kept])
        served, outcomes = self.served_by(records, execution), execution.outcomes
        # What a model did to its own state before it raised is unknown.
        is_spoilt = execution.has_raised and not self._model.may_run_again
        for index, record in enumerate(records):
            if record.state is ENDED or (step := step_of(record)).is_detached:
                continue
            outcome = outcomes[index] = self._keep_state(step, outcomes[index])
            kept = self._to_keep(
                record, outcome, {**served, "queue_us": int((execution.started - record.stored_at) * 1e6)}
            )
            self._record(record, kept, Reason.FAILED if is_spoilt else Reason.ENDED if step.is_end else "", True)
        self._table.move(records, ANSWERING)
        self._commit_then(partial(super().answer, records, execution))

    def _to_keep(self, record: Record, outcome: Outcome, served: Body) -> bytes:
        """The answer as Redis keeps it, for a step that is sent again."""
        if isinstance(outcome, InferenceError):
            return pack(failure_body(record.envelope.id, outcome))
        # The end of a stream is no answer by itself.
        if outcome.marks or not (self._saves_state or tickets.total_bytes(outcome.outputs) <= tickets.INLINE_LIMIT):
            return b""
        if outcome.parameters:
            return pack({**self.answer_body(outcome, served), "outputs": tensors_as_bytes(outcome.outputs)})
        return encode_plain("", self._model_name, self._version, served, outcome.outputs)

    def _keep_state(self, step: OrderedStep, outcome: Outcome) -> Outcome:
        if isinstance(outcome, InferenceError):
            return outcome
        for tensor in outcome.outputs:
            # A large output is a view of the model's array, which its next batch may overwrite.
            tensor.data = bytes(tensor.data)
        if not self._tensors.state_outputs:
            return outcome
        try:
            step.sequence.state = self._tensors.next_state(step.sequence.state or [], outcome.outputs)
        except InferenceError as error:
            return error
        return Result([tensor for tensor in outcome.outputs if tensor.name in step.outputs], outcome.parameters)

    def fail(self, records: Iterable[Record], error: InferenceError) -> None:
        if error.code is Code.DEADLINE_EXCEEDED:
            # The router has the same deadline for a step that is still its own, and ends the sequence.
            records = list(records)
            self._table.finish([record for record in records if not step_of(record).is_detached], Ending.HANDED_BACK)
        if failed := self._table.move([record for record in records if record.state is not ANSWERING], ANSWERING):
            for record in failed:
                record.request.is_abandoned = True
                if (step := step_of(record)).is_detached:
                    # Later steps' answers may be meant for this stream, so the sequence cannot go on without it.
                    reason = _REASONS.get(error.code, Reason.LOST)
                    self._report("broken", (step.sequence.key, step.sequence.generation, str(reason)))
                    continue
                # A sequence outlives an invalid step, as it does one that a gateway refuses, unless that was its start.
                is_harmless = error.code is Code.INVALID_ARGUMENT and not step_of(record).is_start
                self._record(record, self._to_keep(record, error, {}), "" if is_harmless else Reason.FAILED, False)
            self._commit_then(partial(super().fail, failed, error))

    def fail_unrecorded(self, records: list[Record], error: InferenceError) -> None:
        """Fails steps whose sequences Redis no longer has."""
        super().fail(records, error)

    def drop(self, record: Record) -> None:
        self.fail([record], cancelled())

    def detach(self, record: Record) -> None:
        """Records a step as applied while its stream is open."""

        def tell_router() -> None:
            if not record.is_ended:
                # It is out of the queue, so it is neither vouched for nor run again.
                record.ack_subject = ""
                self._table.note_streamed(record)
                step.is_applied, envelope = True, record.envelope
                self._open[record] = (envelope.reply, envelope.id, envelope.is_json, record.is_grouped)
                self._report("opened", self._open[record])
                self.report(step, is_answered=True)

        step = step_of(record)
        step.is_detached = True
        step.sequence.open_streams += 1
        self._record(record, b"", Reason.ENDED if step.is_end else "", True)
        self._commit_then(tell_router)

    def report_all_streams(self) -> None:
        """Lists the open streams, so that the router ends any whose end was lost on the way."""
        self._send_reports()
        self._send_to_router({"opened": list(self._open.values()), "are_all": True})

    def give_up(self, record: Record, problem: str) -> None:
        """Leaves a step to its router, which sends it again or ends its sequence."""
        if not record.is_ended:
            self._table.finish([record], Ending.HANDED_OVER)
            self.report(step_of(record), problem=problem)

    def report(self, step: OrderedStep, *, is_answered: bool = False, problem: str = "") -> None:
        step.is_reported = True
        self._report("done", (step.sequence.key, step.number, step.sequence.generation, is_answered, problem))
        if step.goes_on and is_answered:
            self._report("going_on", step.sequence.key)

    def _report(self, kind: str, entry: Any) -> None:
        if not self._reports:
            asyncio.get_running_loop().call_soon(self._send_reports)
        self._reports.setdefault(kind, []).append(entry)

    def _send_reports(self) -> None:
        reports, self._reports = self._reports, {}
        if reports:
            self._send_to_router(reports)

    def _send_to_router(self, body: Body) -> None:
        self._bus.send(self._router, pack({"version": self._version_number, "owner": self.address, "done": [], **body}))

    def _settle(self, records: list[Record], ending: Ending) -> None:
        """The router acknowledges a step, and still has one that ends here without an answer."""
        for record in records:
            if (step := step_of(record)).is_detached:
                step.sequence.open_streams -= 1
                self._open.pop(record, None)
                self._report("closed", record.envelope.reply)
            elif ending in (Ending.ANSWERED, Ending.FAILED):
                self.report(step, is_answered=True)

    def _record(self, record: Record, answer: bytes, ending: str, has_run: bool) -> None:
        step, state = step_of(record), b""
        if self._saves_state and has_run and not ending:
            # For a model with state of its own an empty list is saved, from which no other instance can go on.
            state = pack(tensors_as_bytes((step.sequence.state or []) if self._model.saves_state else []))
        place = (step.sequence.key, step.sequence.generation, step.queue, step.number)
        commit = commit_of(*place, record.envelope.reply, record.is_grouped, answer, state, str(ending))
        self._uncommitted.append((record, commit, ending))

    def _commit_then(self, answer: Callable[[], None]) -> None:
        self._after_commit.append(answer)
        if not self._is_committing:
            self._is_committing = True
            spawn(self._commit_all())

    async def _commit_all(self) -> None:
        problem = ""
        while self._after_commit:
            (steps, self._uncommitted), (answers, self._after_commit) = (
                (self._uncommitted, []),
                (self._after_commit, []),
            )
            counted = [0] * len(steps)
            # Steps that have waited for a commit that failed do not wait as long again.
            if steps and not problem:
                counted, problem = await self._commit([commit for _, commit, _ in steps])
            for (record, _, ending), does_count in zip(steps, counted, strict=True):
                if does_count:
                    step_of(record).goes_on = not ending
                else:
                    self.give_up(record, problem)
            for answer in answers:
                answer()
            self._send_reports()
            self._bus.send_now()
        self._is_committing = False

    async def _commit(self, commits: list[Commit]) -> tuple[list[int], str]:
        problem = ""
        # A model that held the interpreter can make one try time out, and a repeat is safe.
        for _ in range(2):
            try:
                return await self.stored.commit(commits, self.turn), ""
            except RedisAway as error:
                problem = f"its instance cannot write to Redis: {error}"
        return [0] * len(commits), problem

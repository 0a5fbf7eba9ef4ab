"""Requests that outlive their batch: those whose answers come through a response queue, and an ensemble's."""

import itertools
import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf

from msgspec.structs import replace

from ...runtime.alarm import Alarm
from ...runtime.nats.bus import retry
from ...runtime.nats.jetstream import Delivery
from ...runtime.nats.wire import Message
from ...runtime.process import spawn
from ...runtime.queue import stream_marks
from ...runtime.queue.answers import send_answer
from ...runtime.queue.tickets import INLINE_LIMIT, total_bytes
from ...schemas.config.model_config import is_decoupled
from ...schemas.errors import Code, InferenceError, cancelled
from ...schemas.wire.messages import Body, encode, failure_body
from ...schemas.wire.names import escape
from ...schemas.wire.streams import NOT_WANTED, STILL_READING, stream_cut
from ..cuda.faults import exit_if_gpu_is_lost
from ..model.loaded import Model
from ..model.outcomes import Execution, Outcome, Result
from ..model.response_queue import Piece, ResponseQueue
from .record import STREAMING, Record
from .replies import Replies
from .table import RequestTable

# A chunk asks for an acknowledgement once this much has been sent since the last one that did.
_ASK_AFTER_CHUNKS, _ASK_AFTER_BYTES, _ASK_AFTER_SECONDS = 32, INLINE_LIMIT, 1.0
_MOST_UNANSWERED = 4
# An instance takes no more requests while this many, or their inputs, have outlived their batch.
_MOST_OPEN, _MOST_OPEN_BYTES = 1024, 512 << 20


@dataclass(slots=True, eq=False)
class _Stream:
    record: Record
    response_queue: ResponseQueue
    # When its first batch started, and that batch's size.
    started: float
    batch_rows: int
    # While its batch runs or it waits for the next one, the model can still take its sender.
    is_in_model: bool = True
    run: str = ""
    sent: int = 0
    # Since the last chunk that asked.
    chunks: int = 0
    size: int = 0
    asked_at: float = 0.0
    unanswered: deque[int] = field(default_factory=deque)
    silent_since: float = inf


class Streams:
    def __init__(
        self,
        model: Model,
        table: RequestTable,
        replies: Replies,
        on_change: Callable[[], None],
        before_answer: Callable[[list[Record], list[Outcome]], None],
    ) -> None:
        self._model, self._table, self._replies, self._totals = model, table, replies, replies.totals
        self._bus, self._name, self._instance = model.host.bus, model.host.launch.spec.name, model.host.launch.name
        self._is_decoupled, self._on_change, self._before_answer = is_decoupled(model.config), on_change, before_answer
        self._open: dict[ResponseQueue, _Stream] = {}
        self._by_run: dict[str, _Stream] = {}
        # The bytes of each open request's inputs, and their sum.
        self._sizes: dict[Record, int] = {}
        self._input_bytes = 0
        self._acknowledgements = self._bus.new_inbox() + "."
        self._next_silence = Alarm(self._end_the_silent)
        table.on_finish.append(self._close_all)
        model.host.answer_forwarded = self._answer_forwarded

    @property
    def are_full(self) -> bool:
        return self.fullness >= 1

    @property
    def room(self) -> int:
        """How many more may open."""
        return _MOST_OPEN - len(self._sizes)

    @property
    def fullness(self) -> float:
        """By their count or their inputs' bytes, where 1 is the limit. One alone always fits."""
        count = len(self._sizes)
        return max(count / _MOST_OPEN, self._input_bytes / _MOST_OPEN_BYTES) if count > 1 else 0.0

    async def start(self) -> None:
        async def keep_notes() -> None:
            await retry(
                lambda: stream_marks.ensure(self._bus, self._name), "create the stream for notes of begun streams"
            )

        if self._is_decoupled:
            await self._bus.subscribe(self._acknowledgements + ">", self._hear_acknowledgement)
            await self._bus.subscribe(self._bus.names.internal("stop", escape(self._name)), self._hear_stop)
            self._bus.on_disconnect.append(self._cut)
            self._bus.on_reconnect.append(lambda: spawn(keep_notes()))
            await keep_notes()

    def keep_open(self, records: list[Record]) -> None:
        """Counts them towards the instance's limits until they are closed."""
        sizes = {record: total_bytes(record.request.inputs) for record in records}
        self._sizes |= sizes
        self._input_bytes += sum(sizes.values())

    def follow(self, record: Record, started: float, batch_rows: int, *, is_in_model: bool) -> None:
        """From now on, sends what the model puts into the request's response queue."""
        queue = record.request.response_queue
        if queue.is_closed:
            return
        if (stream := self._open.get(queue)) is None:
            stream = self._open[queue] = _Stream(record, queue, started, batch_rows)
            self.keep_open([record])
        stream.is_in_model = is_in_model
        self.advance(queue)

    def close(self, record: Record) -> None:
        """Drops whatever else the model sends for this request."""
        self._input_bytes -= self._sizes.pop(record, 0)
        if queue := record.request.response_queue:
            queue.close()
            if stream := self._open.pop(queue, None):
                self._by_run.pop(stream.run, None)
                self._on_change()

    def _close_all(self, records: list[Record], *_: object) -> None:
        for record in records if self._sizes or self._model.host.has_response_queues else ():
            self.close(record)

    def advance(self, queue: ResponseQueue) -> bool:
        """Sends what the caller has room for. Returns False for a queue that is not being followed."""
        if (stream := self._open.get(queue)) is None:
            return False
        # Looked at first, since a sender that lets go has put all that it ever will.
        is_let_go = not stream.is_in_model and not queue.has_sender
        while not queue.is_closed and len(stream.unanswered) < _MOST_UNANSWERED:
            piece = queue.take() or (Piece(self._why_let_go(stream), True) if is_let_go else None)
            if piece is None:
                break
            if self._model.cut_late and isinstance(piece.outcome, Result):
                piece = piece._replace(outcome=self._model.cut_late(piece.outcome, stream.record.request))
            if isinstance(piece.outcome, Result):
                self._model.reshape_outputs(piece.outcome)
            if piece.is_final:
                self._finish(stream, piece.outcome)
            elif piece.outcome is not None:
                self._send_chunk(stream, piece.outcome)
        if (step := stream.record.step) and step.is_followed and not step.is_detached:
            self._on_change()
        return True

    def _why_let_go(self, stream: _Stream) -> InferenceError | None:
        """The error for a request that was dropped unfinished."""
        if (step := stream.record.step) and step.follows_open_stream and not stream.response_queue.is_claimed:
            # The model never wanted its sender, and answers through an earlier step's.
            return stream.response_queue.fault
        message = f"model '{self._name}' let go of a request without sending TRITONSERVER_RESPONSE_COMPLETE_FINAL"
        return stream.response_queue.fault or InferenceError(Code.INTERNAL, message)

    def _answer_forwarded(self, records: list[Record], outcomes: Sequence[Outcome], started: float) -> None:
        """They have equal rows, and share a message to their producer. Each still counts as a batch of its own."""
        now, rows, count = time.monotonic(), records[0].rows, sum([record.state is STREAMING for record in records])
        if not count:
            return
        for record, outcome in zip(records, outcomes, strict=True):
            # One that is answered by ticket ends later, and must not keep others out meanwhile.
            self.close(record)
            if isinstance(outcome, Result):
                self._model.reshape_outputs(outcome)
        self._replies.answer(records, Execution([*outcomes], started, started, now, now, batch_rows=rows))
        self._totals.count_batch(rows, 0, int((now - started) * 1e6), 0, times=count)
        self._on_change()

    def _finish(self, stream: _Stream, outcome: Outcome | None) -> None:
        record = stream.record
        if isinstance(outcome, InferenceError):
            exit_if_gpu_is_lost()
        self._before_answer([stream.record], [outcome or Result([])])
        if self._is_decoupled and not isinstance(outcome, InferenceError):
            outcome = replace(outcome or Result([]), marks={**self._marks(stream), "final": True})
        assert outcome is not None
        self.close(record)
        started, now, has_raised = stream.started, time.monotonic(), stream.response_queue.has_raised
        execution = Execution([outcome], started, started, now, now, has_raised, stream.batch_rows)
        self._replies.answer([stream.record], execution)

    def _marks(self, stream: _Stream) -> Body:
        if not stream.run:
            # Whoever knows it can acknowledge the stream, or end it.
            stream.run, stream.asked_at = secrets.token_hex(8), time.monotonic()
            self._table.note_streamed(stream.record)
            self._by_run[stream.run] = stream
            if stream.record.step is None:
                stream_marks.note(self._bus, self._name, Delivery.parse(stream.record.ack_subject), self._instance)
            self._on_change()
        stream.sent += 1
        return {"chunk": stream.sent - 1, "run": stream.run}

    def _send_chunk(self, stream: _Stream, outcome: Outcome) -> None:
        record, marks, now = stream.record, self._marks(stream), time.monotonic()
        ask = self._ask(stream, total_bytes(outcome.outputs) if isinstance(outcome, Result) else 0, now)
        try:
            if not self._bus.is_connected:
                raise stream_cut(self._name)
            if isinstance(outcome, InferenceError):
                body = {**failure_body(record.envelope.id, outcome), **marks}
                self._bus.send(record.envelope.reply, encode(body, record.envelope.is_json), ask)
                return
            body = self._replies.answer_body(replace(outcome, marks=marks), self._served(stream, now))
            holder, envelope = self._replies.tickets, record.envelope
            send_answer(holder, envelope, record.is_grouped, body, outcome.outputs, lambda _: self._on_change(), ask)
        except InferenceError as error:
            self._fail(stream, error)

    def _served(self, stream: _Stream, now: float) -> Body:
        return {
            "instance": self._instance,
            "batch_size": stream.batch_rows or stream.record.rows,
            "queue_us": int((stream.started - stream.record.stored_at) * 1e6),
            "compute_input_us": 0,
            "compute_infer_us": int((now - stream.started) * 1e6),
            "compute_output_us": 0,
        }

    def _ask(self, stream: _Stream, size: int, now: float) -> str:
        """The subject for the newest chunk's acknowledgement, if it needs one."""
        stream.chunks, stream.size = stream.chunks + 1, stream.size + size
        is_early = now < stream.asked_at + _ASK_AFTER_SECONDS
        if is_early and stream.chunks < _ASK_AFTER_CHUNKS and stream.size <= _ASK_AFTER_BYTES:
            return ""
        stream.chunks, stream.size, stream.asked_at = 0, 0, now
        stream.unanswered.append(stream.sent)
        stream.silent_since = min(stream.silent_since, now)
        self._next_silence.set(stream.silent_since + self._bus.settings.stall_timeout)
        return f"{self._acknowledgements}{stream.run}.{stream.sent}"

    def _hear_acknowledgement(self, message: Message) -> None:
        run, _, count = message.subject.removeprefix(self._acknowledgements).partition(".")
        stream = self._by_run.get(run)
        if stream is None or not (count.isdecimal() and len(count) < 20):
            return
        if not message.data and (message.headers or {}).get("Status") == "503":
            self._fail(stream, InferenceError(Code.CANCELLED, "nobody listens to the stream"))
        elif message.data == NOT_WANTED:
            self._totals.count_failure(Code.CANCELLED, is_background=stream.record.is_background)
            if not stream.record.is_grouped:
                # A gateway may be counting it against its key's limit, until the last chunk.
                envelope = stream.record.envelope
                body = {**failure_body(envelope.id, cancelled()), **self._marks(stream), "final": True}
                self._bus.send(envelope.reply, encode(body, envelope.is_json))
            self.close(stream.record)
            self._replies.drop(stream.record)
        else:
            while message.data != STILL_READING and stream.unanswered and stream.unanswered[0] <= int(count):
                stream.unanswered.popleft()
            stream.silent_since = time.monotonic() if stream.unanswered else inf
            self.advance(stream.response_queue)

    def _hear_stop(self, message: Message) -> None:
        """Tells the model that a stream is cancelled, for a calling model that still reads the rest."""
        if stream := self._by_run.get(message.data.decode(errors="replace")):
            stream.record.request.is_abandoned = True
            stream.response_queue.fault = stream.response_queue.fault or cancelled()
            if link := self._model.host.link:
                link.cancel_orphans()

    def _end_the_silent(self) -> None:
        patience, now = self._bus.settings.stall_timeout, time.monotonic()
        for stream in list(self._by_run.values()):
            if stream.silent_since + patience <= now:
                message = f"the caller read nothing of the stream for {patience:g} s (--stall-timeout)"
                self._fail(stream, InferenceError(Code.CANCELLED, message))
            else:
                self._next_silence.set(stream.silent_since + patience)

    def _cut(self) -> None:
        """Chunks may have been lost. The broker delivers a queued request again, and it starts over if it can."""
        for stream in list(self._open.values()):
            if stream.record.has_streamed or stream.record.step is None:
                self._fail(stream, stream_cut(self._name))

    def _fail(self, stream: _Stream, error: InferenceError) -> None:
        self.close(stream.record)
        self._replies.fail([stream.record], error)

    def count_batch(self, rows: int, execution: Execution) -> None:
        times = (execution.started, execution.gathered, execution.ran, execution.scattered)
        self._totals.count_batch(rows, *[int((end - start) * 1e6) for start, end in itertools.pairwise(times)])

"""Puts requests into queues, and gives each exactly one answer."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import AsyncGenerator
from operator import attrgetter
from typing import Any

import msgpack

from ..runtime.alarm import Alarm
from ..runtime.nats.bus import Bus
from ..runtime.nats.wire import Message
from ..runtime.process import spawn
from ..runtime.queue import tickets
from ..runtime.queue.callers import QUESTION_TOKEN
from ..runtime.queue.fetching import TicketFetcher
from ..schemas.errors import Code, InferenceError, cancelled, expired
from ..schemas.wire.answers import GROUP_START, Group, decode_group
from ..schemas.wire.messages import Answer, Body, Request, pack, parse_answer, tensor_as_attached, tensors_as_bytes
from ..schemas.wire.packs import pack_members, pack_tickets
from ..schemas.wire.streams import NOT_WANTED, needs_a_stream, stream_cut
from ..schemas.wire.tensor import Buffer
from .call import Call, OnEnd
from .outbox import Outbox
from .stream_reader import Chunk, StreamReader

# Deadlines that fall this close together are found in one pass.
_EXPIRY_GRAIN_SECONDS = 0.002
# For chunks that arrived before a connection broke to be handled.
_LAST_CHUNKS_SECONDS = 0.5
# For a stream to show that it is alive, once another instance has begun the same request.
_FIRST_RUN_SECONDS = 3.0


class Producer:
    def __init__(self, bus: Bus) -> None:
        self.bus, self.send_now = bus, bus.send_now
        self.outbox = Outbox(bus, self._give_up, self._unpack)
        self._answers = bus.new_inbox() + "."
        self._tokens = map(str, itertools.count())
        self._calls: dict[str, Call] = {}
        self._unsent_cancels: deque[tuple[str, bytes]] = deque(maxlen=100_000)
        self.tickets, self.fetcher = tickets.TicketHolder(bus), TicketFetcher(bus)
        self._expiry = Alarm(self._expire)
        self._loop = asyncio.get_running_loop()

    async def start(self) -> None:
        await self.tickets.start()
        await self.bus.subscribe(self._answers + "*", self._hear_answers)
        await self.outbox.start()
        self.bus.on_reconnect.append(self._send_all_again)
        self.bus.on_disconnect.append(self._note_outage)

    def open(
        self,
        model: str,
        subject: str,
        request: Request,
        timeout: float,
        is_stream: bool = False,
        on_end: OnEnd | None = None,
    ) -> Call:
        """Makes a call, which still has to be sent. `on_end` must not raise, and may be called while it is sent."""
        token, deadline = next(self._tokens), time.monotonic() + timeout
        call = self._calls[token] = Call(token, model, subject, request, deadline, on_end or self._loop.create_future())
        if is_stream:
            call.stream_reader = StreamReader(self.bus)
        if deadline < self._expiry.when:
            self._expiry.set(deadline)
        return call

    def awaits(self, token: str) -> bool:
        return token in self._calls

    def prepare(self, call: Call) -> None:
        """Takes a call's ticket now, while its tensors are still valid, although it is sent later."""
        call.body = self._body(call)

    def send(self, call: Call) -> None:
        call.body = call.body or self._body(call)
        self.outbox.send(call)

    async def stream(self, call: Call) -> AsyncGenerator[Chunk, None]:
        """Ends with exactly one final chunk. The model is held back while it is not read."""
        assert call.stream_reader
        while not (chunk := await call.stream_reader.read()).is_final:
            yield chunk
        # The stream may have ended here and not at its source, for a chunk that could not be fetched.
        self.cancel(call)
        yield chunk

    def send_pack(self, calls: list[Call]) -> None:
        token = "p" + next(self._tokens)
        if is_of_steps := calls[0].sequence:
            # An outage or a cancel may have come while they were held.
            self._send_again([call for call in calls if call.has_ended and not call.body])
            calls = [call for call in calls if not call.body]
        if len(calls) > 1:
            # A pack has one deadline, the latest. A member with an earlier one is cancelled when that comes.
            latest = max(calls, key=attrgetter("deadline"))
            body = {**(latest.body or self._body(latest)), "reply": self._answers + token}
            tokens, requests = [call.token for call in calls], [call.request for call in calls]
            if "ticket" in body:
                body["pack"] = pack_tickets(tokens, requests, [call.body["ticket"] for call in calls if call.body])
            else:
                body["pack"] = pack_members(tokens, requests)
            if is_of_steps:
                body["parameters"] = {"timeout": body["parameters"].get("timeout", 0)}
            if self.outbox.send_pack(token, calls, body):
                for call in calls:
                    call.packed_in, call.was_published = token, True
                return
        for call in calls:
            self.send(call)

    def cancel(self, call: Call, error: InferenceError | None = None) -> None:
        """Does nothing once the call has ended."""
        if call.token in self._calls:
            self._say_given_up(call, "reply")
            self._end(call, error or cancelled())

    def _give_up(self, call: Call, error: InferenceError) -> None:
        if call.token in self._calls and call.was_published and error.code is Code.UNAVAILABLE:
            # It may have been stored after all.
            self._say_given_up(call, "reply")
        if call.counters and call.token in self._calls:
            call.counters.count_failure(error.code, call.request.tenant)
        self._end(call, error)

    def _say_given_up(self, call: Call, field: str) -> None:
        body: Body = {field: self._answers + call.token}
        if sequence_id := call.request.parameters.get("sequence_id"):
            # The step may have been applied by now, and its router then needs to know which sequence to end.
            body |= {"sequence_id": sequence_id, "tenant": call.request.tenant}
        message = (self.bus.names.cancel(call.model), pack(body))
        if not self.bus.send(*message):
            self._unsent_cancels.append(message)

    def cancel_all(self, error: InferenceError | None = None) -> None:
        for call in list(self._calls.values()):
            self.cancel(call, error)
        self._expiry.clear()
        self.tickets.close_spare_files()
        self.outbox.clear()

    def _body(self, call: Call) -> Body:
        request = call.request
        # `grouped` lets an instance send one batch's answers for this producer in one message.
        body: Body = {"id": request.id, "reply": self._answers + call.token, "grouped": True}
        if request.outputs:
            body["outputs"] = [{"name": name} for name in request.outputs]
        if request.parameters:
            body["parameters"] = request.parameters
        if request.tenant:
            body["tenant"] = request.tenant
        if call.step_priority:
            body["step_priority"] = call.step_priority
        if call.max_priority:
            body["max_priority"] = call.max_priority
        if request.trace:
            body |= request.trace
        if call.chain:
            body["chain"] = call.chain
        self.add_inputs(body, request)
        return body

    def add_inputs(self, body: Body, request: Request) -> None:
        """Large ones go by a ticket, which has to be released."""
        if tickets.total_bytes(request.inputs) > tickets.INLINE_LIMIT:
            body["ticket"] = self.tickets.hold([tensor.data for tensor in request.inputs])
            body["inputs"] = [tensor_as_attached(tensor) for tensor in request.inputs]
            # The ticket has its own copy.
            request.inputs = []
        else:
            body["inputs"] = tensors_as_bytes(request.inputs)

    def _note_outage(self) -> None:
        """A stream that has begun cannot outlive it, and the broker may never come back."""
        self._loop.call_later(_LAST_CHUNKS_SECONDS, lambda: self.bus.is_connected or self._cut_streams())

    def _cut_streams(self) -> None:
        for call in [call for call in self._calls.values() if call.stream_reader and call.stream_reader.run]:
            self.cancel(call, stream_cut(call.model))

    def _send_all_again(self) -> None:
        """The outage may have taken a request or its answer. If it has not, the first answer cancels the other."""
        self._cut_streams()
        calls = {*self._calls.values(), *self.outbox.unstored_steps()}
        self.outbox.clear()
        for subject, data in self._unsent_cancels:
            self.bus.send(subject, data)
        self._unsent_cancels.clear()
        for call in calls:
            # A sequence's router drops a step's copy itself, and would take a cancel for the sequence's end.
            call.may_have_copy = call.was_published and not call.sequence
        self._send_again(sorted(calls, key=lambda call: int(call.token)))

    def _send_again(self, calls: list[Call]) -> None:
        for call in calls:
            call.packed_in = None
            self.send(call)

    def _unpack(self, token: str) -> None:
        """`token` is a pack's, or that of one request in a pack."""
        calls = dict.fromkeys((*self._calls.values(), *self.outbox.unstored_steps()))
        members = [call for call in calls if call.packed_in and token in (call.packed_in, call.token)]
        for step in [call for call in members if call.sequence]:
            later = [call for call in calls if int(call.token) > int(step.token) and call.sequence == step.sequence]
            if any(call.was_published for call in later):
                members.remove(step)
                self._lose_sequence([step, *later])
        self._send_again(members)

    def _lose_sequence(self, steps: list[Call]) -> None:
        """Fails a step whose stored pack was refused, and the later ones, which would be applied without it."""
        why = "its router could not read a step's pack; a fleet's schedulers may be of different releases"
        lost = InferenceError(Code.UNAVAILABLE, f"sequence lost: {why}")
        self.outbox.give_up(steps[0], lost)
        for step in steps:
            self._give_up(step, lost)

    def _end(self, call: Call, outcome: Answer | InferenceError | None) -> None:
        if self._calls.pop(call.token, None) is None:
            return
        call.has_ended, call.has_failed, receiver = True, isinstance(outcome, InferenceError), call.receiver
        if call.may_have_copy:
            self._say_given_up(call, "reply")
        if call.body and "ticket" in call.body:
            self.tickets.release(call.body["ticket"]["id"])
        if call.stream_reader:
            call.answer.cancel()
            call.stream_reader.add(Chunk(outcome, True), is_final=True)
        elif outcome is None or receiver is None:
            return
        elif callable(receiver):
            # Its owner refers to the call, and the two would wait for the collector.
            call.receiver = None
            receiver(outcome)
        elif not receiver.done():
            receiver.set_result(outcome) if isinstance(outcome, Answer) else receiver.set_exception(outcome)

    def _expire(self) -> None:
        now = time.monotonic()
        for call in [call for call in self._calls.values() if call.deadline <= now]:
            if call.request.parameters.get("sequence_id"):
                self._say_given_up(call, "expired")
            elif call.packed_in:
                self._say_given_up(call, "reply")
            self.outbox.note_expiry(call)
            self._end(call, expired())
        if self._calls:
            self._expiry.set(max(min(call.deadline for call in self._calls.values()), now + _EXPIRY_GRAIN_SECONDS))

    def _hear_answers(self, message: Message) -> None:
        if message.data.startswith(GROUP_START):
            self._hear_group(decode_group(message.data))
            return
        body = msgpack.unpackb(message.data)
        if type(body) is list:
            self._hear_question(message, body)
            return
        token = message.subject.rpartition(".")[2]
        call = self._calls.get(token)
        if "unpack" in body or token.startswith("p"):
            self._unpack(token)
        elif "chunk" in body:
            self._hear_chunk(call, body, message.reply)
        elif "ticket" in body:
            spawn(self._redeem(call, body), is_vital=False)
        elif call:
            self._deliver(call, body, None)

    def _hear_question(self, message: Message, tokens: list[Any]) -> None:
        """Says which of these calls have ended. Silence would tell the fleet that this process has vanished."""
        if message.subject.endswith(QUESTION_TOKEN) and self.bus.may_answer(message.reply):
            self.bus.send(message.reply, pack([token for token in tokens if token not in self._calls]))

    def _hear_chunk(self, call: Call | None, body: Body, acknowledgement: str) -> None:
        if not self.bus.may_answer(acknowledgement):
            acknowledgement = ""
        if not call or not call.stream_reader or not self._is_next(call, call.stream_reader, body):
            if call and not call.stream_reader:
                self.cancel(call, needs_a_stream(call.model))
            if "ticket" in body:
                spawn(self._redeem(None, body), is_vital=False)
            if acknowledgement:
                self.bus.send(acknowledgement, NOT_WANTED)
            return
        self.outbox.note_answer(call)
        is_final = body.get("final", False)
        chunk = spawn(self._fetch_chunk(call, body), is_vital=False) if "ticket" in body else _as_chunk(body, None)
        call.stream_reader.add(chunk, acknowledgement, is_final=is_final)
        if is_final:
            self._end(call, None)

    def _is_next(self, call: Call, stream_reader: StreamReader, body: Body) -> bool:
        if stream_reader.run is None and body["chunk"] == 0:
            stream_reader.run = body["run"]
        if stream_reader.run == body["run"] and body["chunk"] == stream_reader.received:
            stream_reader.received += 1
            return True
        # Where the request was sent twice, the copy gives the whole stream.
        if stream_reader.run != body["run"] and call.body and call.body.get("again") and not call.sequence:
            return False
        if stream_reader.run in (None, body["run"]):
            self.cancel(call, stream_cut(call.model))
        elif body["chunk"] == 0:
            # nats-server 2.9 can deliver a request twice, so a second run is no proof that the first has died.
            self._loop.call_later(_FIRST_RUN_SECONDS, self._cut_if_stalled, call, stream_reader.received)
        return False

    def _cut_if_stalled(self, call: Call, received: int) -> None:
        if call.stream_reader and call.stream_reader.received == received:
            self.cancel(call, stream_cut(call.model))

    async def _fetch_chunk(self, call: Call, body: Body) -> Chunk:
        ticket = tickets.check_ticket(self.bus, body["ticket"])
        try:
            return _as_chunk(body, await self._bytes_of(ticket, call))
        except InferenceError:
            return Chunk(stream_cut(call.model), True)
        finally:
            tickets.release_ticket(self.bus, ticket)

    async def _bytes_of(self, ticket: Body, call: Call) -> Buffer:
        attached = tickets.map_ticket(self.bus, ticket)
        if attached is None:
            return await self.fetcher.fetch(ticket, lambda _: call.has_failed or time.monotonic() > call.deadline)
        return attached

    def _hear_group(self, answers: Group) -> None:
        version, served, calls, outbox = answers.model_version, answers.served, self._calls, self.outbox
        for token, queue_us, outputs in answers.group:
            if call := calls.get(token):
                if not call.packed_in or call.request.parameters:
                    outbox.note_answer(call)
                self._end(call, Answer(version, outputs, {}, served, queue_us))

    async def _redeem(self, call: Call | None, body: Body) -> None:
        ticket = tickets.check_ticket(self.bus, body["ticket"])
        if call:
            try:
                attached = await self._bytes_of(ticket, call)
            except InferenceError:
                # Either its instance has dropped the bytes and says so, or it has died and another will answer.
                return
            self._deliver(call, body, attached)
        tickets.release_ticket(self.bus, ticket)

    def _deliver(self, call: Call, body: Body, attached: Buffer | None) -> None:
        self.outbox.note_answer(call)
        try:
            self._end(call, parse_answer(body, attached))
        except InferenceError as error:
            self._end(call, error)


def _as_chunk(body: Body, attached: Buffer | None) -> Chunk:
    is_final = body.get("final", False)
    try:
        answer = parse_answer(body, attached)
    except InferenceError as error:
        return Chunk(error, is_final)
    return Chunk(None if is_final and not answer.outputs and not answer.parameters else answer, is_final)

"""Puts requests into queues, and gives each exactly one answer."""

import asyncio
import itertools
import time
from dataclasses import dataclass

import msgpack
import orjson
from nats.aio.msg import Msg

from ..runtime import tickets
from ..runtime.alarm import Alarm
from ..runtime.bus import Bus
from ..runtime.process import spawn
from ..schemas.errors import Code, InferenceError, cancelled, expired, invalid, unknown_model
from ..schemas.messages import Answer, Body, Request, pack, parse_answer, tensor_as_attached, tensors_as_bytes
from ..schemas.tensor import Buffer

# Deadlines that fall this close together are found in one pass.
_EXPIRY_GRAIN_SECONDS = 0.002


def refusal_in(acknowledgement: Msg, model: str) -> InferenceError | None:
    """Why JetStream did not store a request, if it did not."""
    if not acknowledgement.data:
        return unknown_model(model)
    if b'"error"' not in acknowledgement.data:
        return None
    reason = orjson.loads(acknowledgement.data)["error"].get("description")
    return InferenceError(Code.RESOURCE_EXHAUSTED, f"the queue of model '{model}' refused the request: {reason}")


@dataclass(slots=True, eq=False)
class Call:
    """A request in flight. `answer` ends in an Answer or an InferenceError, by `deadline`."""

    token: str
    model: str
    subject: str
    body: Body
    deadline: float
    answer: asyncio.Future[Answer]


class Producer:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._answers, self._acknowledgements = bus.new_inbox() + ".", bus.new_inbox() + "."
        self._tokens = map(str, itertools.count())
        self._calls: dict[str, Call] = {}
        self._tickets = tickets.TicketHolder(bus)
        self._expiry = Alarm(self._expire)
        self._loop = asyncio.get_running_loop()

    async def start(self) -> None:
        await self._tickets.start()
        await self._bus.subscribe(self._answers + "*", self._hear_answers)
        await self._bus.subscribe(self._acknowledgements + "*", self._hear_acknowledgement)
        self._bus.on_reconnect.append(self._send_again)

    def submit(self, model: str, subject: str, request: Request, timeout: float) -> Call:
        token = next(self._tokens)
        # `grouped` lets an instance send one batch's answers for this producer in one message.
        body: Body = {"id": request.id, "reply": self._answers + token, "grouped": True}
        if request.outputs:
            body["outputs"] = [{"name": name} for name in request.outputs]
        if request.parameters:
            body["parameters"] = request.parameters
        if tickets.total_bytes(request.inputs) > tickets.INLINE_LIMIT:
            body["ticket"] = self._tickets.hold([tensor.data for tensor in request.inputs])
            body["inputs"] = [tensor_as_attached(tensor) for tensor in request.inputs]
        else:
            body["inputs"] = tensors_as_bytes(request.inputs)
        call = Call(token, model, subject, body, time.monotonic() + timeout, self._loop.create_future())
        self._calls[token] = call
        self._expiry.set(call.deadline)
        self._send(call)
        return call

    def cancel(self, call: Call) -> None:
        """Does nothing once the call has ended."""
        if call.token in self._calls:
            self._bus.send(self._bus.names.cancel(call.model), pack({"reply": call.body["reply"]}))
            self._end(call, cancelled())

    def cancel_all(self) -> None:
        for call in list(self._calls.values()):
            self.cancel(call)
        self._expiry.clear()

    def _send(self, call: Call) -> None:
        data = pack(call.body)
        if len(data) > self._bus.max_payload:
            self._end(call, invalid(f"apart from its tensors, a request must fit in {self._bus.max_payload} bytes"))
        elif not self._bus.send(call.subject, data, self._acknowledgements + call.token):
            self._end(call, InferenceError(Code.UNAVAILABLE, "the connection to NATS is down"))

    def _send_again(self) -> None:
        """The outage may have taken the request or its answer. Running twice is allowed; answering twice is not."""
        now = time.monotonic()
        for call in list(self._calls.values()):
            remaining = max(1, int((call.deadline - now) * 1e6))
            call.body["parameters"] = {**call.body.get("parameters", {}), "timeout": remaining}
            self._send(call)

    def _end(self, call: Call, outcome: Answer | InferenceError) -> None:
        if self._calls.pop(call.token, None) is None:
            return
        if "ticket" in call.body:
            self._tickets.release(call.body["ticket"]["id"])
        if call.answer.done():
            return
        if isinstance(outcome, Answer):
            call.answer.set_result(outcome)
        else:
            call.answer.set_exception(outcome)

    def _expire(self) -> None:
        now = time.monotonic()
        for call in [call for call in self._calls.values() if call.deadline <= now]:
            self._end(call, expired())
        if self._calls:
            self._expiry.set(max(min(call.deadline for call in self._calls.values()), now + _EXPIRY_GRAIN_SECONDS))

    def _hear_acknowledgement(self, message: Msg) -> None:
        if message.data.startswith(b'{"stream"'):
            return
        call = self._calls.get(message.subject.rpartition(".")[2])
        if call and (refusal := refusal_in(message, call.model)):
            self._end(call, refusal)

    def _hear_answers(self, message: Msg) -> None:
        content = msgpack.unpackb(message.data)
        for token, body in content if type(content) is list else [(message.subject.rpartition(".")[2], content)]:
            call = self._calls.get(token)
            if "ticket" in body:
                spawn(self._redeem(call, body))
            elif call:
                self._deliver(call, body, None)

    async def _redeem(self, call: Call | None, body: Body) -> None:
        ticket = tickets.check_ticket(self._bus, body["ticket"])
        if call:
            try:
                attached = tickets.map_ticket(self._bus, ticket)
                if attached is None:
                    attached = await tickets.fetch_ticket(self._bus, ticket, call.deadline - time.monotonic())
            except InferenceError:
                # The instance died with the bytes. It had not acknowledged the request, so another will answer.
                return
            self._deliver(call, body, attached)
        tickets.release_ticket(self._bus, ticket)

    def _deliver(self, call: Call, body: Body, attached: Buffer | None) -> None:
        try:
            self._end(call, parse_answer(body, attached))
        except InferenceError as error:
            self._end(call, error)

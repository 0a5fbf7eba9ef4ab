"""One ModelStreamInfer call.

Requests are submitted in the order in which they arrive. As in Triton, those for models that answer once are answered
in that order too; a decoupled model's are only if it has `preserve_ordering`.
"""

import asyncio
import contextlib
from collections import deque

from ...client.call import Chunk
from ...runtime.process import spawn
from ...schemas.config.model_config import Config
from ...schemas.errors import Code, InferenceError
from ...schemas.wire.tensor import Buffer
from ..budget import Claim
from ..core import Core, Target
from ..exchange import Exchange, find_target
from . import codec
from .call import Call
from .incoming import Forms, Incoming

# Past either, the stream is not read until some request has been answered.
_MOST_REQUESTS = 4096
_MOST_UNSENT_BYTES = 64 << 20
# A task and its buffers. The connection is shared.
_BYTES_EACH = 16 << 10


def _preserves_ordering(config: Config) -> bool:
    batching = config.get("dynamic_batching") or config.get("sequence_batching", {}).get("oldest", {})
    return batching.get("preserve_ordering", False)


class _Reply:
    """The responses to one request. They wait here while an earlier request of their queue is unanswered."""

    def __init__(self, incoming: Incoming, tenant: str) -> None:
        self.id, self.model, self.version = incoming.id, incoming.model, incoming.version
        self.wants_empty_final = False
        self.queue: deque[_Reply] = deque()
        self.is_first = asyncio.Event()
        self.unsent: deque[list[Buffer] | InferenceError] = deque()
        self.claim = Claim("", tenant)

    def encode(self, chunk: Chunk) -> list[Buffer]:
        outcome, is_final = chunk
        if outcome is None or isinstance(outcome, InferenceError):
            return [codec.encode_without_answer(self.model, self.version, self.id, outcome, is_final)]
        return codec.encode_answer(self.model, self.id, outcome, is_final)


class InferStream:
    def __init__(self, core: Core, forms: Forms, call: Call) -> None:
        self._core, self._forms, self._call = core, forms, call
        self._tasks: set[asyncio.Task[None]] = set()
        # By decoupled model, and under "" for all other models.
        self._queues: dict[str, deque[_Reply]] = {}
        self._unsent_bytes = 0
        self._writing = asyncio.Lock()
        self._one_ended = asyncio.Event()
        self._is_reading = True
        self._reader = spawn(self._read(), is_vital=False)
        self._ended: asyncio.Future[InferenceError | None] = asyncio.get_running_loop().create_future()
        # The status with which it ends once every request has been answered.
        self._last_word: InferenceError | None = None

    async def run(self) -> InferenceError | None:
        self._reader.add_done_callback(self._note_end)
        try:
            return await self._ended
        finally:
            for task in (self._reader, *self._tasks):
                task.cancel()

    def drain(self) -> None:
        """Stops reading requests. What has been read is still answered."""
        if self._reader.cancel():
            self._last_word = InferenceError(Code.UNAVAILABLE, "the gateway is stopping")

    def _end(self, error: InferenceError | None) -> None:
        if not self._ended.done():
            self._ended.set_result(error)

    def _note_end(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._one_ended.set()
        self._call.is_working &= bool(self._tasks)
        self._is_reading &= task is not self._reader
        if not task.cancelled() and (error := task.exception()):
            self._end(error if isinstance(error, InferenceError) else self._core.unexpected(error, "ModelStreamInfer"))
        elif not self._tasks and not self._is_reading:
            self._end(self._last_word)

    async def _read(self) -> None:
        overhead = _BYTES_EACH + self._call.metadata.forwarded_bytes
        while (data := await self._next_message()) is not None:
            incoming, size = Incoming(data, self._forms, self._core.settings.limits), overhead + len(data)
            del data
            while self._tasks and not self._has_room(incoming.model, size):
                self._one_ended.clear()
                await self._one_ended.wait()
            # Tasks start in the order in which they are made, and each submits its request before it first waits.
            task = spawn(self._answer([incoming], size), is_vital=False)
            del incoming
            self._tasks.add(task)
            task.add_done_callback(self._note_end)
            self._call.begin_work()

    async def _next_message(self) -> Buffer | None:
        try:
            return await self._call.read()
        except InferenceError as error:
            self._last_word = error.with_traceback(None)
            return None

    def _has_room(self, model: str, size: int) -> bool:
        is_full = len(self._tasks) >= _MOST_REQUESTS or self._unsent_bytes > _MOST_UNSENT_BYTES
        return not is_full and self._core.budget.has_room(model, self._call.metadata.grant.tenant, size)

    async def _answer(self, only_reference: list[Incoming], size: int) -> None:
        """Answers one request. Its message comes in a list so that it can be freed once it has been submitted."""
        metadata = self._call.metadata
        reply = _Reply(only_reference[0], metadata.grant.tenant)
        try:
            try:
                target = find_target(self._core, metadata.grant, reply.model, codec.version_in(reply.version))
                self._join_queue(reply, target)
                with Exchange(self._core, target, metadata.grant, "grpc", metadata.trace) as exchange:
                    self._submit(exchange, reply, only_reference.pop(), size)
                    async with contextlib.aclosing(exchange.chunks()) as chunks:
                        async for chunk in chunks:
                            await self._send(reply, chunk, metadata.has_triton_grpc_error)
            except InferenceError as error:
                only_reference.clear()
                if not reply.queue:
                    self._join_queue(reply, None)
                # As in Triton, a request that was never queued does not end the stream.
                await self._send(reply, Chunk(error.with_traceback(None), True), ends_on_error=False)
            if not reply.unsent and reply.queue[0] is not reply:
                # It has nothing to keep in order, and the first may stay open for a whole sequence.
                reply.queue.remove(reply)
                return
            await reply.is_first.wait()
            await self._flush(reply)
            reply.queue.popleft()
            if reply.queue:
                # Its model may be in the middle of a long pause, and what it has sent so far must not wait for that.
                await self._flush(reply.queue[0])
                reply.queue[0].is_first.set()
        finally:
            self._release(reply)

    def _submit(self, exchange: Exchange, reply: _Reply, incoming: Incoming, size: int) -> None:
        self._core.budget.grow(exchange, size)
        request = incoming.take_request(exchange)
        reply.wants_empty_final = incoming.wants_empty_final
        if self._call.metadata.forwarded:
            request.parameters |= self._call.metadata.forwarded
        if self._call.deadline:
            codec.apply_deadline(request, self._call.deadline)
        exchange.submit_for_chunks(request)

    def _join_queue(self, reply: _Reply, target: Target | None) -> None:
        if target is None or not target.is_decoupled:
            reply.queue = self._queues.setdefault("", reply.queue)
        elif _preserves_ordering(target.config):
            reply.queue = self._queues.setdefault(reply.model, reply.queue)
        reply.claim.model = reply.model if target else ""
        reply.queue.append(reply)
        if len(reply.queue) == 1:
            reply.is_first.set()

    async def _send(self, reply: _Reply, chunk: Chunk, ends_on_error: bool) -> None:
        if isinstance(chunk.outcome, InferenceError) and ends_on_error:
            reply.unsent.append(chunk.outcome)
        elif chunk.outcome is not None or reply.wants_empty_final:
            size = sum(map(len, parts := reply.encode(chunk)))
            if reply.is_first.is_set() or chunk.is_final:
                self._core.budget.force(reply.claim, size)
            else:
                # Holding the model back could keep the earlier request from ever running, so this fails instead.
                self._core.budget.grow(reply.claim, size)
            self._unsent_bytes += size
            reply.unsent.append(parts)
        if reply.is_first.is_set():
            await self._flush(reply)

    async def _flush(self, reply: _Reply) -> None:
        while reply.unsent:
            async with self._writing:
                await self._write(reply.unsent.popleft())
        self._release(reply)

    async def _write(self, response: list[Buffer] | InferenceError) -> None:
        if isinstance(response, InferenceError):
            self._end(response)
        elif not self._ended.done():
            await self._call.write(response)

    def _release(self, reply: _Reply) -> None:
        self._unsent_bytes -= reply.claim.size
        self._core.budget.release(reply.claim)

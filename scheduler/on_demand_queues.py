"""Makes a model's queue at its first request, and removes it again, for a fleet with more models than idle queues.

While a model has no queue, the leader subscribes to its subjects. It acknowledges nothing: it makes the queue and
publishes again what it has heard, so JetStream alone accepts requests. The subscription and the stream overlap at each
change, since a gap would drop requests. The queue has no consumers meanwhile, so whatever both have got is still in it.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable
from functools import partial

import orjson

from ..runtime.logs import log
from ..runtime.nats import jetstream
from ..runtime.nats.bus import BROKER_ERRORS, retry
from ..runtime.nats.stream_setup import NO_PLACE, is_out_of_room
from ..runtime.nats.wire import Message
from ..runtime.process import spawn
from ..runtime.queue import queues
from ..runtime.queue.envelope import refuse_unopened
from ..runtime.role import Role
from ..schemas.errors import Code, InferenceError
from ..schemas.fleet.catalog import ModelSpec
from ..schemas.wire.names import OTHER_ACCOUNT

_MOST_HELD_BYTES = 64 << 20
# The broker makes one stream at a time, and a call that waits too long behind others counts as failed.
_OPENED_AT_ONCE, _READS_AT_ONCE = 16, 32
# No stream has this name, so a message that expects it is refused once all before it have been stored.
_NEVER_STORED = {"Nats-Expected-Stream": "-"}


class OnDemandQueues:
    def __init__(self, role: Role, on_request: Callable[[str], None]) -> None:
        """`on_request` is told the model of each request that waits for `open`."""
        self._catalog, self._bus, self._on_request = role.catalog, role.bus, on_request
        # Both by model, for those that have no open queue.
        self._taps: dict[str, list[int]] = {}
        self.held: dict[str, list[Message]] = {}
        self._held_bytes = 0
        self._share = 1.0
        self._opening, self._resizing = asyncio.Semaphore(_OPENED_AT_ONCE), asyncio.Lock()

    def stands_in_for(self, model: str) -> bool:
        return model in self._taps

    def stand_in_for(self, model: str) -> None:
        """Hears the requests of a model that has no queue."""
        if model not in self._taps:
            hold = partial(self._hold, model)
            self._taps[model] = [self._bus.tap(subject, hold) for subject in self._bus.names.queue_subjects(model)]

    def forget(self, model: str) -> None:
        self._stop_listening(model)
        self._refuse(self._release(model))

    def _stop_listening(self, model: str) -> None:
        for tap in self._taps.pop(model, ()):
            self._bus.untap(tap)

    def _hold(self, model: str, message: Message) -> None:
        if self._held_bytes > _MOST_HELD_BYTES:
            self._refuse([message])
            return
        self._held_bytes += len(message.data)
        self.held.setdefault(model, []).append(message)
        self._on_request(model)

    def _release(self, model: str) -> list[Message]:
        messages = self.held.pop(model, [])
        self._held_bytes -= sum(len(message.data) for message in messages)
        return messages

    def _refuse(self, messages: list[Message], cause: Exception | None = None) -> None:
        """Answers as JetStream would. Unless it has refused the queue, the fleet's own producers try again."""
        is_lasting = isinstance(cause, jetstream.JetStreamError) and cause.code not in (0, jetstream.NOT_NOW, NO_PLACE)
        reason = f"the model's queue could not be made: {str(cause or '') or 'try again'}"
        error = {"code": 503, "err_code": 0 if is_lasting else jetstream.NOT_NOW, "description": reason}
        for message in messages:
            if self._bus.may_answer(message.reply):
                self._bus.send(message.reply, orjson.dumps({"error": error}))
            elif not message.reply:
                # A plain publish hears no acknowledgement, so it is told where its answer would have gone.
                refuse_unopened(self._bus, message.data, InferenceError(Code.UNAVAILABLE, reason))

    async def open(self, spec: ModelSpec) -> None:
        """Returns once the model has its queue, with the requests that were held."""

        async def try_to_open() -> None:
            try:
                async with self._opening:
                    await self._ensure_stream(spec.name)
                    await self._pass_on(spec.name)
                    # Each leader opens every queue as it begins, which it does again after any outage.
                    await queues.ensure_consumers(self._bus, spec, in_memory=self._catalog.storage.replicas == 1)
            except BROKER_ERRORS as error:
                self._refuse(self._release(spec.name), error)
                raise

        await retry(try_to_open, f"create the queue of {spec.name}")

    async def _ensure_stream(self, model: str) -> None:
        """Where the broker has too few bytes to reserve, each queue gets the same smaller share."""
        storage = self._catalog.storage
        while True:
            size = storage.share_of_queue(share := self._share)
            try:
                return await queues.ensure_stream_of(self._bus, storage, model, size)
            except jetstream.JetStreamError as error:
                if not is_out_of_room(error) or (smaller := storage.share_of_queue(share / 2)) == size:
                    raise
            async with self._resizing:
                if self._share == share:
                    await queues.resize_all(self._bus, smaller)
                    self._share = share / 2
                    log.warning("NATS has no room for --max-queue-bytes for every model", bytes_each=smaller)

    async def _pass_on(self, model: str) -> None:
        """Stops standing in for a queue that is open, and publishes those of the held requests that it lacks."""
        if model in self._taps:
            # What the broker passed on before the stream began is heard before this returns.
            await self._bus.flush()
            self._stop_listening(model)
        if model not in self.held:
            return
        await jetstream.store_all(self._bus, self.held[model][0].subject, [b""], [_NEVER_STORED])
        state, stored = await queues.counted_state_of(self._bus, model), Counter[bytes]()
        numbers = range(state.first, state.last + 1) if state.messages else range(0)
        for start in range(0, len(numbers), _READS_AT_ONCE):
            batch = await jetstream.read_all(self._bus, self._bus.names.stream(model), numbers[start:][:_READS_AT_ONCE])
            stored.update(message.data for message in batch)
        for message in self._release(model):
            if stored[message.data]:
                stored[message.data] -= 1
            elif message.reply.startswith(OTHER_ACCOUNT):
                spawn(self._relay(message), is_vital=False)
            else:
                self._bus.send(message.subject, message.data, message.reply, message.headers)

    async def _relay(self, message: Message) -> None:
        """The broker does not let the reply subject of another account's request be used as one again."""
        with contextlib.suppress(*BROKER_ERRORS):
            (said,) = await self._bus.request_all(message.subject, [message.data], 5.0, [message.headers or {}])
            self._bus.send(message.reply, said.data)

    async def remove(self, model: str) -> bool:
        """Returns whether the queue has gone, with no request waiting. If not, it has to be opened again."""
        with contextlib.suppress(*BROKER_ERRORS):
            async with self._resizing:
                if (await queues.counted_state_of(self._bus, model)).messages:
                    return False
                await queues.delete_consumers(self._bus, model)
                self.stand_in_for(model)
                await queues.close_queue(self._bus, model)
                if model in self.held or (await queues.counted_state_of(self._bus, model)).messages:
                    return False
                await queues.delete_queue(self._bus, model)
                return model not in self.held
        return False

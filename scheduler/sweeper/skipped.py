"""Deals with stored requests that their lane's consumer will neither deliver nor wait for.

Before 2.10.25, nats-server keeps a wrong first number for a subject whose newest and oldest messages are removed from
around a third, and never delivers the third. Two cancels are enough. That leaves one request, the lane's oldest, which
is queued again. Any others were answered while a replica was away and came back with it, so they must not run again.
"""

from itertools import islice

from ...runtime.nats import jetstream
from ...runtime.nats.bus import Bus
from ...runtime.nats.jetstream import Stored
from ...runtime.queue import queues
from ...runtime.queue.envelope import open_envelope
from ...schemas.errors import Code, InferenceError
from ...schemas.wire.names import Lane

LOOK_SECONDS = 0.2
_READS_PER_LOOK = 200


class Skipped:
    def __init__(self, bus: Bus, model: str) -> None:
        self._bus, self._model, self._stream = bus, model, bus.names.stream(model)
        # An acknowledged message leaves its stream a little later, so a request has to be seen twice.
        self._suspects: set[tuple[int, float]] = set()

    async def passed(self, lane: Lane) -> int:
        """The number up to which the lane's consumer has finished."""
        consumer = await queues.consumer_of(self._bus, self._model, lane)
        return consumer["ack_floor" if consumer["num_ack_pending"] else "delivered"]["stream_seq"] if consumer else 0

    async def clear(self, lanes: list[dict[int, float]]) -> list[int]:
        """Takes each lane's passed numbers, oldest first, with their deadlines. Returns those no longer stored."""
        earlier, self._suspects = self._suspects, set()
        gone: list[int] = []
        for deadlines in lanes:
            is_oldest = True
            for number in islice(deadlines, _READS_PER_LOOK):
                if stored := await jetstream.read(self._bus, self._stream, seq=number):
                    if (number, stored.stored_at) not in earlier:
                        self._suspects.add((number, stored.stored_at))
                        continue
                    await self._remove(stored, deadlines[number] if is_oldest else None)
                    is_oldest = False
                gone.append(number)
        return gone

    async def _remove(self, stored: Stored, runs_by: float | None) -> None:
        envelope, body = open_envelope(stored.data, "")
        try:
            if runs_by is None:
                raise InferenceError(Code.ABORTED, "the broker counts this request as answered")
            await queues.queue_again(self._bus, stored.subject, body, envelope.is_json, runs_by)
        except InferenceError as error:
            envelope.send_failure(self._bus, error)
        await jetstream.delete(self._bus, self._stream, stored.sequence)

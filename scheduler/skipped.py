"""Finds queued requests that the broker has passed over, and queues them again.

Before 2.10.25, nats-server keeps a wrong first number for a subject whose newest and oldest messages are removed from
around a third. That subject's consumer then never delivers the third. Two cancels are enough.
"""

from collections.abc import Iterable

from ..runtime import jetstream, queues
from ..runtime.bus import Bus
from ..runtime.envelope import open_envelope
from ..runtime.jetstream import Stored
from ..schemas.errors import InferenceError
from ..schemas.names import Lane

# An acknowledged message leaves its stream a little later, so a request has to be seen twice.
LOOK_SECONDS = 0.2
_READS_PER_LOOK = 100


class Skipped:
    def __init__(self, bus: Bus, model: str) -> None:
        self._bus, self._stream = bus, bus.names.stream(model)
        self._suspects: set[int] = set()

    async def look(self, numbers_by_lane: dict[Lane, list[int]]) -> tuple[list[Stored], list[int]]:
        """Returns the skipped requests among these, and the numbers of those that turned out to be gone."""
        earlier, self._suspects = self._suspects, set()
        skipped: list[Stored] = []
        gone: list[int] = []
        for lane, numbers in numbers_by_lane.items():
            for number in (await self._passed(lane, numbers))[:_READS_PER_LOOK]:
                if (stored := await jetstream.read(self._bus, self._stream, seq=number)) is None:
                    gone.append(number)
                elif number in earlier:
                    skipped.append(stored)
                else:
                    self._suspects.add(number)
        return skipped, gone

    async def _passed(self, lane: Lane, numbers: Iterable[int]) -> list[int]:
        """Those that the lane's consumer will neither deliver nor wait for."""
        consumer = await jetstream.find(self._bus, f"CONSUMER.INFO.{self._stream}.{lane.consumer}")
        if consumer is None:
            return []
        done = consumer["ack_floor" if consumer["num_ack_pending"] else "delivered"]["stream_seq"]
        return [number for number in numbers if number <= done]

    async def queue_again(self, stored: Stored, seconds_left: float) -> None:
        envelope, body = open_envelope(stored.data, "")
        try:
            await queues.queue_again(self._bus, stored.subject, body, envelope.is_json, seconds_left)
        except InferenceError as error:
            envelope.send_failure(self._bus, error)
        await jetstream.delete(self._bus, self._stream, stored.sequence)

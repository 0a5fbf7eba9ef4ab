"""What a router notes in NATS about a table in Redis, so that it, or its successor, can tell what Redis has missed.

It is published before the answers and acknowledgements that depend on it.
"""

from dataclasses import dataclass, field

import msgpack

from ...runtime.nats import jetstream
from ...runtime.nats.bus import Bus
from ...schemas.fleet.catalog import from_fields
from ...schemas.wire.messages import pack

_MOST_BROKEN = 1000


@dataclass
class Checkpoint:
    """The last known state of a sequence table. Its fields are stored under these names."""

    format: int = 1
    # The number of the last transaction that Redis confirmed, and how many sequences were live after it.
    turn: int = 0
    live: int = 0
    # Sequences with a step that failed while Redis was away. Past the bound, all count as broken.
    broken: list[str] = field(default_factory=list)
    all_are_broken: bool = False

    def note_broken(self, keys: list[str]) -> None:
        self.broken = list(dict.fromkeys([*self.broken, *keys]))
        if len(self.broken) > _MOST_BROKEN:
            self.broken, self.all_are_broken = [], True

    def publish(self, bus: Bus, subject: str) -> None:
        bus.send(subject, pack(vars(self)))

    @classmethod
    async def read(cls, bus: Bus, subject: str) -> "Checkpoint":
        stored = await jetstream.read(bus, bus.names.catalog_stream, last_by_subj=subject)
        return from_fields(cls, msgpack.unpackb(stored.data)) if stored else cls()

"""What an instance knows of one request that it has been delivered."""

from collections.abc import Hashable, Sequence
from enum import IntEnum
from math import inf
from operator import attrgetter

from msgspec import Struct

from ...runtime.queue.envelope import Envelope
from ...schemas.fleet.catalog import BACKGROUND
from ...schemas.wire.messages import Request
from ...schemas.wire.names import Lane
from .sequences.owned import OrderedStep


class State(IntEnum):
    # A stage has it: its tensors are being fetched, its prompt is being tokenized, and so on.
    PREPARING = 0
    WAITING = 1
    # It is in a batch that the model has.
    RUNNING = 2
    # The model goes on with it outside any batch, and answers through its response queue.
    STREAMING = 3
    # Its answer is decided and on its way: a ticket has not been fetched yet, or a step is being saved.
    ANSWERING = 4
    ENDED = 5


# A plain name is several times quicker to read than an enum's attribute.
PREPARING, WAITING, RUNNING, STREAMING, ANSWERING, ENDED = State


class Pack(Struct):
    """A message that holds several requests. It is acknowledged when the last of them ends."""

    unended: int
    # The message's own, by which a sweeper names it.
    reply: str = ""


class Record(Struct, eq=False):
    envelope: Envelope
    request: Request
    ack_subject: str
    # The connection that delivered it.
    epoch: int
    # 1 is served first. Within a level, a request that was moved ahead has a quarter less, and a delayed one half more.
    priority: float
    # Both in `time.monotonic()`.
    stored_at: float
    deadline: float
    # Its producer is our own client, which takes grouped answers, and tickets for answers of any size.
    is_grouped: bool = False
    # When it is overdue, if it is still waiting.
    start_by: float = inf
    rows: int = 1
    # Only requests with equal keys can be joined.
    key: Hashable = None
    pack: Pack | None = None
    # The models above it, where another model called.
    chain: Sequence[str] = ()
    # For the models that it calls, where its own has no priority levels.
    step_priority: int = 0
    max_priority: int = 0
    # Where its queue policy delays overdue requests: the lane to queue it in, and its message.
    delayed: tuple[Lane, bytes] | None = None
    step: OrderedStep | None = None
    # It was running when an instance died, so it runs alone.
    is_quarantined: bool = False
    # Part of its stream has been sent, so it is never run again.
    has_streamed: bool = False
    # Its stage may take long, so it does not keep the instance from pulling others.
    is_slow: bool = False
    # Along the axis that is padded, for a model with mixed lengths.
    length: int = 0
    # Only `RequestTable` changes it.
    state: State = PREPARING

    @property
    def level(self) -> int:
        return int(self.priority + 0.25)

    @property
    def is_background(self) -> bool:
        return self.level == BACKGROUND

    @property
    def is_ended(self) -> bool:
        return self.state is ENDED


tenant_of, _priority_of = attrgetter("request.tenant"), attrgetter("priority")


def by_lane(records: list[Record]) -> list[tuple[bool, list[Record]]]:
    """Splits live requests from background ones. Each part comes with whether it is background work."""
    if not max(records, key=_priority_of).is_background:
        return [(False, records)]
    parts = [(kind, [record for record in records if record.is_background is kind]) for kind in (False, True)]
    return [part for part in parts if part[1]]


def by_tenant(records: list[Record]) -> dict[str, list[Record]]:
    """Groups requests, in their order. Where all are one tenant's, no line of Python runs for each."""
    if len(tenants := set(map(tenant_of, records))) == 1:
        return {tenants.pop(): records}
    groups: dict[str, list[Record]] = {tenant: [] for tenant in tenants}
    for record in records:
        groups[record.request.tenant].append(record)
    return groups

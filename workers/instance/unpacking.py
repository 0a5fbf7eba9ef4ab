"""Opens a pack into its requests, or has their producer send them again one by one. See `client/packing.py`."""

import time
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from ...runtime.nats.jetstream import Delivery
from ...runtime.queue.envelope import Envelope
from ...runtime.telemetry.stats import ARRIVALS
from ...schemas.config.signature import Fit
from ...schemas.errors import InferenceError, invalid
from ...schemas.wire.messages import Parameters, Request
from ...schemas.wire.packs import parse_pack, tickets_in
from ...schemas.wire.requests import QueuedRequest, request_of
from .loop import Loop
from .record import Pack, Record
from .table import Ending

# The queue's depth counts a pack once, so one that waits for longer is sent again as single requests.
_PACK_WAIT_SECONDS = 0.2


class Unpacking:
    def __init__(self, loop: Loop) -> None:
        self._table, self._model, self._limits = loop.table, loop.model, loop.bus.settings.limits
        self._spec, self._totals, self._born_at = loop.launch.spec, loop.ledger.stats, time.monotonic()

    def check_members(
        self, queued: QueuedRequest, pack: Any, parameters: Parameters
    ) -> tuple[list[tuple[str, Request]], Fit]:
        """Checks a pack's requests and returns them with their tokens. `parameters` are added to those of each.

        `queued` is one of them, and the others differ only in reply, id and data.
        """
        first = request_of(queued, None, self._limits, queued.tenant)
        first.parameters = {**first.parameters, **parameters}
        fit = self._model.signature.check(first)
        self._model.prepare(first)
        if (members := parse_pack(pack, first)) is None:
            raise invalid("'pack' is reserved")
        return members, fit

    def requests_in(self, whole: Record, queued: QueuedRequest, delivery: Delivery) -> list[Record]:
        try:
            members, fit = self.check_members(queued, queued.pack, {})
        except InferenceError:
            members = fit = None
        if not ((inbox := self._take_pack(whole, delivery, len(members or ()))) and members and fit):
            return []
        shared = (whole.ack_subject, whole.epoch, whole.priority, whole.stored_at, whole.deadline, True)
        shared += (whole.start_by, fit.rows, fit.key, whole.pack, whole.chain)
        return [Record(Envelope(inbox + token, one.id, False), one, *shared) for token, one in members]

    def tickets_in(
        self, whole: Record, queued: QueuedRequest, delivery: Delivery
    ) -> Iterator[tuple[Record, QueuedRequest]]:
        """A pack's requests, each as if it had come alone, since its bytes may have to be fetched."""
        members = tickets_in(queued.pack, queued.ticket) or []
        inbox = self._take_pack(whole, delivery, len(members))
        for token, request_id, ticket in members if inbox else ():
            record = replace(whole, envelope=Envelope(inbox + token, request_id, False), request=replace(whole.request))
            yield record, replace(queued, id=request_id, ticket=ticket)

    def _take_pack(self, whole: Record, delivery: Delivery, members: int) -> str:
        """Returns the start of its members' reply subjects, or else nothing, and has them sent again one by one."""
        # One that comes again may have killed an instance, and the culprit has to be found. One that is older than
        # this instance may be such a double, and have members whose cancels it never heard. And a queue policy
        # counts messages.
        if not members or delivery.attempt > 1 or whole.stored_at < self._born_at or self._spec.has_queue_policy:
            whole.pack = Pack(1)
            self._table.add([whole])
            self._table.finish([whole], Ending.HANDED_BACK)
            return ""
        whole.pack, whole.start_by = Pack(members, whole.envelope.reply), whole.stored_at + _PACK_WAIT_SECONDS
        # The queue has counted it as one.
        self._totals.row[ARRIVALS] += members - 1
        return whole.envelope.reply.rpartition(".")[0] + "."

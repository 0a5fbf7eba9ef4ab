"""Sends the requests that a producer has at hand as one queued message. Private to the fleet.

Storing, delivering and acknowledging a message costs more than a small model does. Packing is only for such models,
and only while they are answering at once. If anything unusual happens to a pack, its requests are sent again one by
one, so that depth, hand-backs and crash isolation deal in single requests. Steps would lose their order that way, so
their router deals with each member by itself.
"""

import asyncio
import time
from collections.abc import Hashable

from ..runtime.queue.tickets import INLINE_LIMIT
from ..schemas.wire.answers import PACKABLE
from ..schemas.wire.messages import Answer, Body, Parameters
from ..schemas.wire.packs import AS_STEPS, MOST_MEMBERS, MOST_TICKET_BYTES
from .call import Call
from .producer import Producer

_QUICK_REQUEST_US = 200
_QUICK_BATCH_US = 2_000
# An ensemble's instance takes requests at once, and its time is that of all its steps and their queues.
_QUICK_ENSEMBLE_US = 50_000
_SHORT_QUEUE_US = 10_000
# An answer older than this says nothing about the queue.
_FRESH_SECONDS = 0.01
_HOLD_SECONDS = 0.001
# An ensemble's pack becomes a message for each of its steps too, so a fuller one is worth a longer wait.
_ENSEMBLE_HOLD_SECONDS = 0.002
# Large requests arrive further apart.
_TICKET_HOLD_SECONDS = 0.004
MOST_BYTES_EACH = 4096
# A pack can hold the tickets of these.
TICKET_SIZES = range(INLINE_LIMIT + 1, MOST_TICKET_BYTES + 1)
_TIMEOUT_GRAIN_US, _SHORTEST_TIMEOUT_US = 50_000, 500_000
_REQUEST_PARAMETERS = frozenset({"timeout"})
_STEP_PARAMETERS = _REQUEST_PARAMETERS | {"sequence_id", "sequence_start", "sequence_end"}


def patience_in(parameters: Parameters) -> int | None:
    """A request's timeout in coarse grains, since a pack has only one. None where its parameters keep it out."""
    get = parameters.get
    if not parameters.keys() <= (_STEP_PARAMETERS if get("sequence_id") else _REQUEST_PARAMETERS):
        return None
    if get("sequence_start", False) is not False or get("sequence_end", False) is not False:
        return None
    timeout = int(get("timeout", 0))
    return None if 0 < timeout < _SHORTEST_TIMEOUT_US else timeout // _TIMEOUT_GRAIN_US


class Packer:
    """For one subject. While a pack is out the next one fills, since the instance is busy with the first."""

    def __init__(self, producer: Producer, fresh_seconds: float = _FRESH_SECONDS) -> None:
        self._producer, self._fresh_seconds = producer, fresh_seconds
        self.is_for_ensemble = self._takes_steps = False
        self._open_until = 0.0
        self._calls: dict[Hashable, list[Call]] = {}
        # Only its token, since a call keeps its answer, which may be large.
        self._last_sent = ""
        self._last_served: Body | None = None
        self._holding: asyncio.TimerHandle | None = None

    def note(self, answer: Answer, now: float) -> None:
        served = answer.served
        if served is self._last_served:
            return
        self._last_served, self._takes_steps = served, served.get(PACKABLE) == AS_STEPS
        if self.is_for_ensemble:
            limit = _QUICK_ENSEMBLE_US
        else:
            limit = min(_QUICK_BATCH_US, _QUICK_REQUEST_US * (served["batch_size"] + 1))
        # A router counts the steps in a pack, so they may wait there.
        if served["compute_infer_us"] < limit and (answer.queue_us < _SHORT_QUEUE_US or self._takes_steps):
            self._open_until = now + self._fresh_seconds
        if self._holding:
            self._flush()

    def send(self, call: Call, form: Hashable) -> None:
        """Requests of one `form` differ only in their id, their sequence and the content of their tensors."""
        self._add(call, form, _ENSEMBLE_HOLD_SECONDS if self.is_for_ensemble else _HOLD_SECONDS)

    def send_by_ticket(self, call: Call, form: Hashable) -> None:
        """The same for a request whose size is in `TICKET_SIZES`."""
        self._producer.prepare(call)
        self._producer.send(call) if call.sequence else self._add(call, form, _TICKET_HOLD_SECONDS)

    def _add(self, call: Call, form: Hashable, hold_seconds: float) -> None:
        is_open = self._calls or time.monotonic() <= self._open_until
        if is_open and "sequence_id" in call.request.parameters:
            # Steps have packs of their own.
            is_open, form = self._takes_steps and self._producer.outbox.reserve(call), (AS_STEPS, form)
        if not is_open:
            self._producer.send(call)
            return
        if not self._calls:
            if self._producer.awaits(self._last_sent):
                self._holding = asyncio.get_running_loop().call_later(hold_seconds, self._flush)
            else:
                asyncio.get_running_loop().call_soon(self._flush)
        self._calls.setdefault(form, []).append(call)

    def _flush(self) -> None:
        if self._holding:
            self._holding.cancel()
        by_form, self._calls, self._holding = self._calls, {}, None
        for calls in by_form.values():
            self._last_sent = calls[0].token
            for start in range(0, len(calls), MOST_MEMBERS):
                self._producer.send_pack(calls[start : start + MOST_MEMBERS])
        self._producer.send_now()

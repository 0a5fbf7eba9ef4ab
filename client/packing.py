"""Sends the requests of one turn of the event loop as one queued message. Private to gateways and instances.

Storing, delivering and acknowledging a message costs more than a small model does. Packing is only for such models,
and only while they are answering at once. If anything unusual happens to a pack, its requests are sent again one by
one, so that depth, hand-backs and crash isolation deal in single requests.
"""

import asyncio
import time
from collections.abc import Hashable

from ..schemas.messages import Answer
from .producer import Call, Producer

_QUICK_REQUEST_US = 200
_QUICK_BATCH_US = 2_000
_SHORT_QUEUE_US = 10_000
# An answer older than this says nothing about the queue.
_FRESH_SECONDS = 0.01
_MOST_REQUESTS = 64
MOST_BYTES_EACH = 4096


class Packer:
    """For one subject."""

    def __init__(self, producer: Producer) -> None:
        self._producer = producer
        self._open_until = 0.0
        self._calls: dict[Hashable, list[Call]] = {}

    def note(self, answer: Answer, now: float) -> None:
        served = answer.served
        limit = min(_QUICK_BATCH_US, _QUICK_REQUEST_US * (served["batch_size"] + 1))
        if served["compute_infer_us"] < limit and answer.queue_us < _SHORT_QUEUE_US:
            self._open_until = now + _FRESH_SECONDS

    def send(self, call: Call, form: Hashable) -> None:
        """Requests of one `form` differ only in their id and the content of their tensors."""
        if not self._calls:
            if time.monotonic() > self._open_until:
                self._producer.send(call)
                return
            asyncio.get_running_loop().call_soon(self._flush)
        self._calls.setdefault(form, []).append(call)

    def _flush(self) -> None:
        by_form, self._calls = self._calls, {}
        for calls in by_form.values():
            for start in range(0, len(calls), _MOST_REQUESTS):
                self._producer.send_pack(calls[start : start + _MOST_REQUESTS])

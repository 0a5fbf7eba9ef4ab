"""Which of the Python client's requests share a message."""

import time
from collections.abc import Hashable

from ..runtime.queue.tickets import total_bytes
from ..schemas.wire.answers import PACKABLE
from ..schemas.wire.messages import MAX_ID_LENGTH, Answer
from .call import Call
from .packing import MOST_BYTES_EACH, TICKET_SIZES, Packer, patience_in
from .producer import Producer

_REMEMBERED_SUBJECTS = 1024


class ClientPacking:
    """The client knows no model's configuration, so it packs only while an instance's answers say that it may."""

    def __init__(self, producer: Producer) -> None:
        self._producer, self._packers = producer, dict[str, Packer]()

    def send(self, call: Call) -> None:
        packer = self._packers.get(call.subject)
        size = total_bytes(call.request.inputs) if (form := packer and _form_of(call)) else 0
        if packer and 0 < size <= MOST_BYTES_EACH:
            packer.send(call, form)
        elif packer and size in TICKET_SIZES:
            packer.send_by_ticket(call, form)
        else:
            self._producer.send(call)

    def note(self, call: Call, answer: Answer) -> None:
        if PACKABLE not in answer.served:
            return
        if (packer := self._packers.get(call.subject)) is None:
            if len(self._packers) >= _REMEMBERED_SUBJECTS:
                self._packers.clear()
            packer = self._packers[call.subject] = Packer(self._producer)
        packer.note(answer, time.monotonic())


def _form_of(call: Call) -> Hashable:
    """What the requests of one pack have in common, or None for one that goes alone."""
    request = call.request
    patience = patience_in(request.parameters)
    if patience is None or request.trace or call.step_priority or len(str(request.id)) > MAX_ID_LENGTH:
        return None
    form = [patience, request.outputs]
    for tensor in request.inputs:
        if tensor.datatype == "BYTES" or not tensor.data:
            return None
        form += tensor.name, tensor.datatype, tensor.shape
    return tuple(form)

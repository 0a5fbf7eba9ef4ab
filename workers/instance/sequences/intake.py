"""Turns the steps that a router has ordered into checked requests in the table."""

from math import inf
from typing import Any

from ....runtime.nats.jetstream import Delivery
from ....runtime.queue.envelope import Envelope, open_request
from ....runtime.queue.members import member_subjects
from ....schemas.config.queue_policy import NO_POLICY
from ....schemas.errors import InferenceError, invalid
from ....schemas.wire.messages import Request
from ....schemas.wire.packs import parse_pack
from ....schemas.wire.requests import request_of
from ..intake import Intake
from ..record import Record
from .owned import OrderedStep


class StepIntake(Intake):
    def receive_step(self, step: OrderedStep, data: bytes, ack_subject: str, delivery: Delivery, now: float) -> None:
        """Its router has checked its envelope."""
        envelope, queued, fault = open_request(data, "")
        record = self._new_record(envelope, queued, ack_subject, delivery.stored_ns / 1e9, now, 0, NO_POLICY)
        record.step = step
        self._admit(record, queued, delivery, now, fault)

    def receive_steps(
        self, steps: dict[int, OrderedStep], data: bytes, ack_subject: str, delivery: Delivery, now: float
    ) -> None:
        """Takes steps by their places in a pack, whose envelope and members their router has checked."""
        envelope, queued, fault = open_request(data, "")
        whole = self._new_record(envelope, queued, ack_subject, delivery.stored_ns / 1e9, now, 0, NO_POLICY)
        inbox, (text, ids, _, sequence_ids) = envelope.reply.rpartition(".")[0] + ".", queued.pack
        shared: tuple[Any, ...] = (whole.epoch, 0, whole.stored_at, whole.deadline, True)
        requests = None
        try:
            first = request_of(queued, None, self._limits, queued.tenant)
            first.parameters = {**first.parameters, "sequence_id": sequence_ids[next(iter(steps))]}
            fit = self._model.signature.check(first)
            self._model.prepare(first)
            requests, shared = parse_pack(queued.pack[:3], first), (*shared, inf, fit.rows, fit.key)
        except InferenceError as error:
            fault = fault or error
        members = requests or [(token, Request([], tenant=whole.request.tenant)) for token in text.split()]
        records = []
        for (place, step), subject in zip(steps.items(), member_subjects(ack_subject, steps), strict=True):
            token, request = members[place]
            records.append(record := Record(Envelope(inbox + token, ids[place], False), request, subject, *shared))
            record.step = step
        self._table.add(records)
        for record in records if self._loop.briefing.quarantined else ():
            self._note_quarantine(record, Delivery.parse(record.ack_subject))
        if requests and not fault:
            self.next_stage(records)
            return
        for record in records:
            self._refuse(record, fault or invalid("'pack' is reserved"))

"""Turns the steps that a router has ordered into checked requests in the table."""

from math import inf
from typing import Any

from ....runtime.nats.jetstream import Delivery
from ....runtime.queue.envelope import Envelope, open_request
from ....runtime.queue.members import member_subjects
from ....schemas.config.queue_policy import NO_POLICY
from ....schemas.errors import InferenceError
from ....schemas.wire.messages import Request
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
        try:
            first_id = {"sequence_id": sequence_ids[next(iter(steps))]}
            members, fit = self._unpacking.check_members(queued, queued.pack[:3], first_id)
            shared += (inf, fit.rows, fit.key)
        except InferenceError as error:
            fault = fault or error
            members = [(token, Request([], tenant=whole.request.tenant)) for token in text.split()]
        records = []
        for (place, step), subject in zip(steps.items(), member_subjects(ack_subject, steps), strict=True):
            token, request = members[place]
            records.append(record := Record(Envelope(inbox + token, ids[place], False), request, subject, *shared))
            record.step = step
        self._table.add(records)
        for record in records if self._loop.briefing.quarantined else ():
            self._note_quarantine(record, Delivery.parse(record.ack_subject))
        if not fault:
            self.next_stage(records)
            return
        for record in records:
            self._refuse(record, fault)

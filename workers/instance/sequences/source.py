"""The source of a sequence model's requests. It does not pull: its router sends one step of each sequence at a time."""

import time
from functools import partial
from typing import Any

import msgpack

from ....runtime.logs import log
from ....runtime.nats import jetstream
from ....runtime.nats.bus import BROKER_ERRORS
from ....runtime.nats.jetstream import Delivery
from ....runtime.nats.wire import Message
from ....runtime.process import spawn
from ....runtime.redis.sequence_table import RedisAway
from ....schemas.config.model_config import is_decoupled
from ....schemas.config.sequences import Reason, SequenceId, SequenceRule, id_in, key_of, slots_of
from ....schemas.errors import Code, InferenceError, cancelled, expired
from ....schemas.wire.tensor import parse_tensors
from ...launch import Fate
from ...ledger import OWN_SEQUENCES
from ..loop import Loop, Stage
from ..record import STREAMING, Record
from ..table import Ending
from .detaching import detach_followed_steps
from .intake import StepIntake
from .owned import OrderedStep, Owned
from .replies import StepReplies, step_of

# What a message brings: one step, or a pack's by their places.
Steps = OrderedStep | dict[int, OrderedStep]


class RouterSource:
    def __init__(self, loop: Loop, steps: StepReplies, next_stage: Stage) -> None:
        model = loop.model
        assert model.sequence_tensors
        self._model, self._tensors, self._sequences = model, model.sequence_tensors, SequenceRule.of(model.config)
        self._loop, self._bus, self._steps, self._next_stage = loop, loop.bus, steps, next_stage
        self._intake, self._address = StepIntake(loop, self._add_state), steps.address
        self._owned: dict[str, Owned] = {}
        self._latest: dict[str, OrderedStep] = {}
        self._by_slot: dict[int, Owned] = {}
        self._ids_for_model: set[SequenceId] = set()
        self._unrestored: list[Record] = []
        # Implicit state comes with a step's last response, so the next step has to wait for that.
        if is_decoupled(model.config) and not self._tensors.state_outputs:
            loop.on_step.append(partial(detach_followed_steps, loop, steps))
            loop.on_step.append(self._end_streams_if_unloaded)
            loop.on_briefing.append(loop.wake)

    async def start(self) -> dict[str, Any]:
        await self._bus.subscribe(self._bus.names.orders(self._address), self._hear_orders)
        self._bus.on_reconnect.append(lambda: spawn(self._check()))
        return {"address": self._address, "slots": slots_of(self._model.config)}

    @property
    def _must_finish_sequences(self) -> bool:
        """Those whose state is in Redis can go on elsewhere, unless elsewhere runs something else."""
        fate = self._loop.briefing.fate
        return fate != Fate.UNLOADED and (fate == Fate.REPLACED or not self._model.saves_state)

    async def stop(self) -> None:
        if self._owned and self._must_finish_sequences:
            log.info("waiting for sequences to end", count=len(self._owned))
            while self._owned and self._must_finish_sequences:
                await self._loop.next_change()

    def _end_streams_if_unloaded(self, _now: float) -> None:
        """Ends the streams that may be waiting for a later step, since none will come."""
        if self._loop.briefing.fate == Fate.UNLOADED:
            waiting = [record for record in self._loop.table.in_state(STREAMING) if not step_of(record).is_end]
            error = InferenceError(Code.UNAVAILABLE, f"model '{self._sequences.model}' was unloaded")
            self._steps.fail_unrecorded(waiting, error)

    def take_overdue(self, records: list[Record]) -> None:
        self._steps.fail(records, expired())

    def _hear_orders(self, message: Message) -> None:
        body = msgpack.unpackb(message.data)
        if "check" in body:
            spawn(self._check())
            return
        if "cancel" in body:
            self._steps.fail(self._loop.table.with_reply(body["cancel"]), cancelled())
            return
        # A router that has been replaced may still be talking.
        if body["turn"] < self._steps.turn:
            return
        self._steps.turn, queue, packs = body["turn"], body["queue"], body.get("packs", {})
        self._steps.note_router(takes_packs="packs" in body)
        # By acknowledgement subject: the message's delivery, and its steps by their places.
        taken = {subject: (Delivery.parse(subject), dict[int, OrderedStep]()) for subject in packs}
        for order in body["orders"]:
            if len(order) == 3:
                if (owned := self._owned.get(order[0])) and order[1] in (owned.generation, ""):
                    self._let_go(owned, order[2])
                continue
            key, generation, slot, is_start, ack_subject, content = order
            delivery, members = taken.get(ack_subject) or (Delivery.parse(ack_subject), None)
            if not (step := self._take_step(key, generation, slot, is_start, queue, delivery.sequence)):
                continue
            if members is None:
                self._receive(step, content, ack_subject, delivery)
            else:
                members[content] = step
        for ack_subject, (delivery, members) in taken.items():
            self._receive(members, packs[ack_subject], ack_subject, delivery)
        for key, number in body.get("followed", ()):
            if (latest := self._latest.get(key)) and latest.number == number:
                latest.is_followed = True
        self._loop.wake()

    def _take_step(
        self, key: str, generation: str, slot: int, is_start: bool, queue: str, number: int
    ) -> OrderedStep | None:
        """None for an order that it has had before."""
        owned = self._owned.get(key)
        if owned is None or owned.generation != generation:
            owned = self._own(key, generation, slot)
        elif (latest := self._latest[key]).queue == queue and number <= latest.number:
            if latest.is_reported:
                self._steps.report(latest, is_answered=latest.is_applied)
            return None
        step = self._latest[key] = OrderedStep(owned, queue, number, is_start)
        step.follows_open_stream = owned.open_streams > 0
        return step

    def _receive(self, steps: Steps, data: bytes | None, ack_subject: str, delivery: Delivery) -> None:
        if data is None:
            spawn(self._read_steps(steps, ack_subject, delivery))
        elif isinstance(steps, OrderedStep):
            if self._is_current(steps.sequence):
                self._intake.receive_step(steps, data, ack_subject, delivery, time.monotonic())
        elif current := {place: step for place, step in steps.items() if self._is_current(step.sequence)}:
            self._intake.receive_steps(current, data, ack_subject, delivery, time.monotonic())

    def _own(self, key: str, generation: str, slot: int) -> Owned:
        for former in {self._owned.get(key), self._by_slot.get(slot)}:
            if former:
                # Word of its end was lost, or this is the same sequence, to be read from Redis again.
                self._let_go(former, "" if former.key == key and self._model.saves_state else Reason.LOST)
        # An ensemble passes the id on with its tenant, to a model that makes its own.
        seen = id_in(key) if self._model.only_forwards else self._sequences.id_for_model(key, self._ids_for_model)
        self._ids_for_model.add(seen)
        owned = Owned(key, generation, slot, seen, self._tensors.id_tensors(key_of(seen)))
        self._owned[key] = self._by_slot[slot] = owned
        self._note_sequences()
        return owned

    def _note_sequences(self) -> None:
        self._loop.ledger.vitals[OWN_SEQUENCES] = 0 if self._model.saves_state else len(self._owned)

    def _let_go(self, owned: Owned, reason: str) -> None:
        del self._owned[owned.key], self._by_slot[owned.slot]
        self._note_sequences()
        self._ids_for_model.discard(owned.id_for_model)
        # The streams of earlier steps go on, as they do in Triton.
        if not (latest := self._latest.pop(owned.key)).is_reported:
            table = self._loop.table
            table.finish([record for record in table.unanswered() if record.step is latest], Ending.HANDED_BACK)
        if reason and owned.state is not None:
            self._loop.run_between_batches(partial(self._model.end_sequence, owned.id_for_model, str(reason)))

    def _is_current(self, owned: Owned) -> bool:
        return self._owned.get(owned.key) is owned

    async def _read_steps(self, steps: Steps, ack_subject: str, delivery: Delivery) -> None:
        try:
            stored = await jetstream.read(
                self._bus, self._bus.names.stream(self._sequences.model), seq=delivery.sequence
            )
        except BROKER_ERRORS:
            stored = None
        if stored:
            self._receive(steps, stored.data, ack_subject, delivery)
            self._loop.wake()
            return
        for step in [steps] if isinstance(steps, OrderedStep) else steps.values():
            self._steps.report(step, problem="its instance cannot read the step from the queue")

    def _add_state(self, records: list[Record]) -> None:
        """The stage that gives a step its controls and its implicit state."""
        ready, dress = [], self._tensors.dress
        for record in records:
            step, request = step_of(record), record.request
            owned = step.sequence
            if step.is_start:
                owned.state = self._tensors.initial_state
            if (state := owned.state) is not None:
                # A pack's members share theirs.
                request.parameters = {**request.parameters, "sequence_id": owned.id_for_model}
                step.is_end, step.outputs = request.parameters.get("sequence_end") is True, request.outputs
                dress(request, step, owned.id_tensors, state)
                if state:
                    record.key = (record.key, *[tensor.shape for tensor in state])
                ready.append(record)
            elif self._model.saves_state:
                if not self._unrestored:
                    spawn(self._restore())
                self._unrestored.append(record)
            else:
                self._steps.give_up(record, "its instance no longer has its state")
        self._next_stage(ready)

    async def _restore(self) -> None:
        records, self._unrestored = self._unrestored, []
        problem = "its state was in an instance that has gone, or what Redis has does not fit the model"
        try:
            rows = await self._steps.stored.read(
                [step_of(record).sequence.key for record in records], "generation", "state"
            )
        except RedisAway as error:
            rows, problem = [[None, None]] * len(records), f"its instance cannot read from Redis: {error}"
        for record, (generation, stored) in zip(records, rows, strict=True):
            owned = step_of(record).sequence
            state = parse_tensors(msgpack.unpackb(stored)) if stored else []
            if generation == owned.generation.encode() and self._tensors.fits(state) and self._is_current(owned):
                owned.state = state
                self._add_state([record])
            else:
                self._steps.give_up(record, problem)
        self._loop.wake()

    async def _check(self) -> None:
        """Lets go of sequences whose end it has missed, and tells its router which streams are open."""
        self._steps.report_all_streams()
        known = list(self._owned.values())
        try:
            records = await self._steps.stored.read([owned.key for owned in known], "generation", "reason")
        except RedisAway:
            # The router asks again once Redis is back.
            return
        for owned, (generation, reason) in zip(known, records, strict=True):
            if generation != owned.generation.encode() and self._is_current(owned):
                elsewhere = Reason.MOVED if self._model.saves_state else Reason.RESTARTED
                self._let_go(owned, reason.decode() if reason else elsewhere if generation else Reason.LOST)
        self._loop.wake()

"""One term as the router of one model: from making its consumer until anything puts the order of steps in doubt."""

import asyncio
import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable
from typing import Any

import msgpack
from redis.asyncio import Redis

from ...runtime.nats.bus import BROKER_ERRORS
from ...runtime.nats.clock import BrokerClock
from ...runtime.nats.jetstream import Delivery
from ...runtime.nats.wire import Message
from ...runtime.process import first_of, spawn
from ...runtime.queue.callers import ROUND_SECONDS, Caller, Callers
from ...runtime.queue.envelope import Envelope, count_invalid, open_steps, refuse_unopened
from ...runtime.queue.members import member_subjects
from ...runtime.queue.queues import ACK
from ...runtime.queue.tickets import TicketHolder
from ...runtime.redis.sequence_table import Deposed, RedisAway, SequenceTable
from ...runtime.role import Role
from ...runtime.telemetry.stats import ModelStats
from ...schemas.config.queue_policy import NO_POLICY
from ...schemas.config.sequences import Reason, SequenceRule, origin_of
from ...schemas.errors import Code, InferenceError, bad_subject, unknown_model
from ...schemas.fleet.catalog import CRASHES_ALLOWED, ModelSpec
from ...schemas.wire.messages import pack
from ...schemas.wire.names import Lane, split_subject
from ...schemas.wire.packs import steps_in
from ...schemas.wire.requests import check_envelope
from ...schemas.wire.tenants import tenant_in
from ..policy.cancellations import Cancellations
from .checkpoint import Checkpoint
from .dispatcher import Bodies, Dispatcher, Parcel
from .inquiries import answer_inquiry
from .reader import Reader
from .steps import Step
from .version_router import VersionRouter


class Router:
    def __init__(
        self,
        role: Role,
        spec: ModelSpec,
        redis: Redis,
        clock: BrokerClock,
        holder: TicketHolder,
        cancellations: Cancellations,
    ) -> None:
        self.version_routers: dict[int, VersionRouter] = {}
        self._role, self._bus, self._spec, self._rule = role, role.bus, spec, SequenceRule.of(spec.config)
        self._redis, self._clock, self._holder, self._cancellations = redis, clock, holder, cancellations
        self._term = secrets.token_hex(8)
        self._is_over = asyncio.Event()
        self._reader = Reader(role.bus, spec.name, self._hear_step, self._is_over.set)
        self._by_subject: dict[str, tuple[VersionRouter, Lane]] = {}
        # Live sequences that name no version and began on an older one, each with the number of its START.
        self._on_older: dict[str, tuple[int, VersionRouter]] = {}
        # Sequences of format 1, which have no tenant in their keys, each with the tenant that has claimed it.
        self._inherited: dict[str, str] = {}
        self._has_surveyed, self._bodies = False, Bodies(role.bus)
        self._callers = Callers(role.bus, is_lenient=True)

    async def run(self, checkpoints: dict[int, Checkpoint]) -> None:
        """Routes steps until the term ends. `checkpoints` are kept from term to term, in case NATS forgets them."""
        names, model = self._bus.names, self._spec.name
        async with contextlib.AsyncExitStack() as stack:

            async def listen(subject: str, handle: Callable[[Message], None]) -> None:
                subscription = await self._bus.subscribe(subject, handle)
                stack.push_async_callback(self._bus.unsubscribe, subscription)

            queue = await self._reader.queue_identity()
            for version in sorted({*self._spec.versions, *self._role.catalog.view.draining_versions(model)}):
                stored = await Checkpoint.read(self._bus, names.checkpoint(model, version))
                if version not in checkpoints or stored.turn >= checkpoints[version].turn:
                    checkpoints[version] = stored
                self.version_routers[version] = self._new_version_router(version, checkpoints[version], queue)
            for version in checkpoints.keys() - self.version_routers.keys():
                del checkpoints[version]
            with contextlib.suppress(RedisAway):
                await self._survey()
            stack.push_async_callback(self._callers.stop)
            await self._callers.start()
            await listen(self._reader.inbox, self._reader.hear)
            await listen(names.router(model), self._hear_report)
            await listen(names.inquiries(model), self._hear_inquiry)
            self._bus.send(names.router(model), pack({"term": self._term}))
            await self._reader.start()
            await self._serve()

    def _new_version_router(self, version: int, checkpoint: Checkpoint, queue: str) -> VersionRouter:
        # A version that is draining has no instance to move a sequence to.
        rule = self._rule if version in self._spec.versions else dataclasses.replace(self._rule, saves_state=False)
        table = SequenceTable(self._redis, self._bus.names, rule, version)
        dispatcher = Dispatcher(
            self._bus, self._bodies, self._holder, self._role.stats[self._spec.name, version], queue
        )
        return VersionRouter(
            self._role, rule, version, table, dispatcher, checkpoint, {"queue": queue, "leader": self._term}
        )

    async def _survey(self) -> None:
        for version, router in self.version_routers.items():
            self._inherited |= await router.table.inherited()
            for key, number, has_started in await router.table.survey_unpinned() if version != self._newest else ():
                if not has_started:
                    router.end_later(key, Reason.RESTARTED)
                elif key not in self._on_older or number > self._on_older[key][0]:
                    self._on_older[key] = (number, router)
        self._has_surveyed = True

    @property
    def _newest(self) -> int:
        return self._spec.versions[-1]

    async def _serve(self) -> None:
        with contextlib.suppress(Deposed, *BROKER_ERRORS):
            work = [
                job
                for router in self.version_routers.values()
                for job in (router.run(), router.reap(self._reader.catch_up))
            ]
            try:
                await first_of(self._is_over.wait(), *work)
            finally:
                self._is_over.set()

    @property
    def is_idle(self) -> bool:
        """Whether it has no step and no stream, and Redis has said that no sequence is live."""
        return bool(self.version_routers) and all(
            router.gauges
            and not (any(router.gauges.values()) or len(router.queues) or router.queues.applied)
            and not any(router.open_streams.callers())
            for router in self.version_routers.values()
        )

    def gauges_of(self, version: int) -> dict[str, int]:
        """`steps` is for the depth: the broker counts a pack once, and applied steps for a moment more."""
        router = self.version_routers[version]
        is_reading = self._reader.has_caught_up and not self._is_over.is_set()
        return router.gauges | {"steps": len(router.queues)} if is_reading else router.gauges

    def beat(self) -> None:
        self._reader.check_alive()
        if not self._has_surveyed and any(router.gauges for router in self.version_routers.values()):
            # Redis is back, and the next term can ask it.
            self._is_over.set()
        for router in self.version_routers.values():
            router.cut_streams_of_the_absent()
        self._check_callers()

    def _check_callers(self) -> None:
        """Cancels the waiting steps and open streams of callers that have gone. A step that runs is left."""
        before = time.monotonic() - ROUND_SECONDS
        waiting = {
            Caller(step.reply, step.parcel.is_grouped): router
            for router in self.version_routers.values()
            for step in router.queues.steps()
            if step.stored_at < before and not (step.slot or step.abort_reason or step.is_answered)
        }
        waiting |= {
            caller: router for router in self.version_routers.values() for caller in router.open_streams.callers()
        }
        if gone := {caller: waiting[caller] for caller in self._callers.check(waiting)}:
            spawn(self._disown(gone), is_vital=False)

    async def _disown(self, gone: dict[Caller, VersionRouter]) -> None:
        returned = await self._callers.returned(gone)
        for caller, router in gone.items():
            if caller not in returned:
                router.disown(caller.reply, Reason.CANCELLED)

    def follow_catalog(self) -> None:
        self._by_subject.clear()
        for version, router in self.version_routers.items():
            router.follow_catalog()
            try:
                self._role.catalog.view.resolve(self._spec.name, Lane(version))
            except InferenceError as error:
                for step in router.queues.steps():
                    router.queues.abort(step, Reason.FAILED, error)
                    router.wake()
            self._stop_killers(router)

    def _stop_killers(self, router: VersionRouter) -> None:
        """Aborts steps that keep crashing instances, which would otherwise move on to the next."""
        members = self._role.catalog.view.members.values()
        killers = {
            key for member in members for key, crashes in member.quarantined.items() if crashes >= CRASHES_ALLOWED
        }
        for step in router.queues.steps() if killers else ():
            if Delivery.parse(member_subjects(step.parcel.ack_subject, [step.index])[0]).identity in killers:
                message = f"model '{self._spec.name}' died {CRASHES_ALLOWED} times while running this request"
                router.queues.abort(step, Reason.FAILED, InferenceError(Code.INTERNAL, message))
                router.wake()

    def hear_cancel(self, body: dict[str, Any]) -> None:
        """Handles a cancel. The fleet's own producers also send one at a deadline, and name the sequence."""
        reply, reason = body.get("reply"), Reason.CANCELLED
        if reply is None:
            reply, reason = body.get("expired"), Reason.TIMED_OUT
        if type(reply) is not str or not reply:
            return
        for router in self.version_routers.values():
            router.disown(reply, reason)
            # Its answer may have been on the way, and its caller does not know that it was applied.
            with contextlib.suppress(InferenceError):
                router.end_later(self._key_for(body.get("sequence_id"), tenant_in(body.get("tenant"))), reason, reply)

    def _hear_inquiry(self, message: Message) -> None:
        spawn(answer_inquiry(self._role, self.version_routers, message), is_vital=False)

    def _hear_report(self, message: Message) -> None:
        report = msgpack.unpackb(message.data)
        if report.get("term", self._term) != self._term:
            self._is_over.set()
        elif router := self.version_routers.get(report.get("version")):
            router.hear_report(report)
            for reply, *_ in report.get("opened", ()):
                if reply in self._cancellations:
                    router.disown(reply, Reason.CANCELLED)

    def _hear_step(self, message: Message, delivery: Delivery) -> None:
        if self._is_over.is_set():
            return
        try:
            envelope, body = open_steps(message.data, self._bus.settings.reply_prefix, self._bus.settings.limits)
        except InferenceError as error:
            refuse_unopened(self._bus, message.data, error)
            self._bus.send(message.reply, ACK)
            count_invalid(self._totals, self._spec.name, error)
            return
        is_grouped, parameters, tenant = envelope.is_grouped(body), body.get("parameters"), ""
        parcel = Parcel(message.reply, [envelope.id], envelope.is_json, is_grouped, is_grouped and "pack" in body)
        replies, sequence_ids, is_start = [envelope.reply], [], False
        try:
            if parcel.is_pack:
                tokens, parcel.ids, sequence_ids = steps_in(body["pack"])
                inbox = envelope.reply.rpartition(".")[0]
                replies = [f"{inbox}.{token}" for token in tokens]
            tenant = tenant_in(body.get("tenant"))
            usual, lane = self._router_for(message.subject)
            check_envelope(body, self._spec.name, lane)
            if not parcel.is_pack:
                is_start, sequence_ids = self._rule.mark(parameters).is_start, [body["parameters"]["sequence_id"]]
            if is_start and lane.version is not None and lane.version not in self._spec.versions:
                raise unknown_model(self._spec.name, lane.version)
        except InferenceError as error:
            for reply, request_id in zip(replies, parcel.ids, strict=True):
                self._refuse(Envelope(reply, request_id, envelope.is_json), error, tenant)
            self._bus.send(message.reply, ACK)
            return
        stored_at = self._clock.to_local(delivery.stored_ns / 1e9, time.monotonic())
        deadline = stored_at + NO_POLICY.limits(parameters, self._spec.default_timeout).total
        number, is_unpinned = delivery.sequence, lane.version is None
        is_copy = is_grouped and (body.get("again") is True or not self._reader.has_caught_up)
        parcel.unfinished, has_cancels = len(replies), bool(self._cancellations)
        self._bodies.keep(parcel, message.data)
        for index, reply in enumerate(replies):
            try:
                key = self._key_for(sequence_ids[index], tenant)
            except InferenceError as error:
                self._refuse(Envelope(reply, parcel.ids[index], envelope.is_json), error, tenant)
                self._bodies.release(parcel)
                continue
            router = self._router_of_unpinned(key, is_start, number) if self._on_older and is_unpinned else usual
            if key in self._inherited:
                self._claim(key, is_start, tenant)
            origin = origin_of(reply) if is_grouped else ("", 0)
            router.add(
                Step(number, key, is_start, reply, stored_at, deadline, parcel, index, is_unpinned, origin, is_copy)
            )
            if has_cancels and reply in self._cancellations:
                router.disown(reply, Reason.CANCELLED)

    def _refuse(self, envelope: Envelope, error: InferenceError, tenant: str) -> None:
        if envelope.send_failure(self._bus, error):
            self._totals.count_failure(error.code, tenant)
        count_invalid(self._totals, self._spec.name, error, envelope.id)

    @property
    def _totals(self) -> ModelStats:
        return self._role.stats[self._spec.name, self._newest]

    def _key_for(self, sequence_id: Any, tenant: str) -> str:
        """A sequence that format 1 left keeps its key, for the tenant that names it first."""
        if self._inherited and self._inherited.get(plain := self._rule.key_for(sequence_id)) in ("", tenant):
            return plain
        return self._rule.key_for(sequence_id, tenant)

    def _claim(self, key: str, is_start: bool, tenant: str) -> None:
        """Records a tenant's claim on a format 1 sequence. A START repeats it, since Redis forgets an idle table."""
        holder = self._inherited[key]
        if holder and not (holder == tenant and is_start):
            return
        if tenant:
            self._inherited[key] = tenant
        else:
            del self._inherited[key]
        for router in self.version_routers.values():
            router.claims.append((key, tenant))
            router.wake()

    def _router_of_unpinned(self, key: str, is_start: bool, number: int) -> VersionRouter:
        if key in self._on_older:
            started_by, router = self._on_older[key]
            if not is_start or number <= started_by:
                return router
            del self._on_older[key]
            # Steps that are still in its queue were sent first. After them it ends, or else it idles out.
            if not router.queues.queue(key):
                router.end_later(key, Reason.RESTARTED)
        return self.version_routers[self._newest]

    def end_term(self) -> None:
        """Stops routing at once. Cancelling the task alone would let it hear a few more steps."""
        self._is_over.set()

    def _router_for(self, subject: str) -> tuple[VersionRouter, Lane]:
        if subject not in self._by_subject:
            lane = split_subject(subject)[1]
            if lane is None:
                raise bad_subject(subject)
            version = self._role.catalog.view.resolve(self._spec.name, lane)[1]
            if version not in self.version_routers:
                raise unknown_model(self._spec.name, version)
            self._by_subject[subject] = (self.version_routers[version], lane)
        return self._by_subject[subject]

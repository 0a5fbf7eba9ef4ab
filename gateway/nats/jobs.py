"""Serves jobs to producers on NATS: the subjects under `<namespace>.jobs.`."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

import msgpack
import orjson
from nats.aio.subscription import Subscription

from ...runtime.nats.bus import BROKER_ERRORS
from ...runtime.nats.wire import Message
from ...runtime.process import spawn
from ...runtime.queue.answers import send_answer
from ...runtime.queue.envelope import Envelope
from ...runtime.queue.fetching import TicketFetcher
from ...runtime.queue.tickets import TicketHolder, check_ticket, map_ticket
from ...schemas.config.signature import check_nulls
from ...schemas.errors import InferenceError, invalid, quoted
from ...schemas.jobs import Job, JobTooLarge
from ...schemas.wire.generation import generates_text
from ...schemas.wire.messages import Body, Request, decode, encode, failure_body, id_of, looks_like_json
from ...schemas.wire.names import Lane, split_subject
from ...schemas.wire.requests import check_envelope, parse_request
from ...schemas.wire.tenants import tenant_in
from ...schemas.wire.tensor import Buffer, parse_tensors
from ..budget import BYTES_EACH, Claim
from ..core import Core
from ..exchange import decoupled_refusal, find_target
from ..grants import KEYLESS, Grant
from ..jobs import queued_form
from ..jobs.replay import NOT_STREAMED
from ..jobs.routes import JobRoutes
from ..jobs.submission import check_options, require_stateless
from .producers import sender_of

_ACTIONS = ("get", "result", "cancel", "delete", "list")
_LONGEST_WAIT_SECONDS, _HOLDER_PATIENCE_SECONDS = 60, 10.0


class JobSubjects:
    def __init__(self, core: Core, routes: JobRoutes, authorize: Callable[[str, Body], Grant]) -> None:
        """`authorize` gives the grant of a user of the permission set, or raises."""
        self._core, self._bus, self._routes, self._authorize = core, core.bus, routes, authorize
        self._holder, self._fetcher = TicketHolder(core.bus), TicketFetcher(core.bus)
        self._subscriptions: list[Subscription] = []
        self._answering: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        await self._holder.start()
        for subject, is_checked in ((self._bus.names.every("jobs"), False), (self._bus.names.unchecked("jobs"), True)):
            hear = partial(self._hear, is_checked)
            self._subscriptions.append(await self._bus.subscribe(subject, hear, queue="gateways"))

    async def stop(self) -> None:
        """What has reached this gateway is still answered."""
        with contextlib.suppress(*BROKER_ERRORS):
            for subscription in self._subscriptions if self._bus.is_connected else ():
                await subscription.drain()
        if self._answering:
            await asyncio.wait(self._answering, timeout=_HOLDER_PATIENCE_SECONDS)

    def _hear(self, is_checked: bool, message: Message) -> None:
        user = sender_of(message) if is_checked else None
        if user != "" and self._bus.may_answer(message.reply):
            self._answering.add(task := spawn(self._answer(message, user), is_vital=False))
            task.add_done_callback(self._answering.discard)

    async def _answer(self, message: Message, user: str | None) -> None:
        """`user` is None for the fleet's own, which may name any tenant."""
        envelope, claim = Envelope(message.reply, "", looks_like_json(message.data)), Claim("(jobs)")
        rest = message.subject.split(".", 2 if user is None else 3)[-1]
        try:
            body = decode(message.data, self._bus.settings.limits)[0] if message.data else {}
            envelope.id = id_of(body)
            grant = self._authorize(user, body) if user else Grant(KEYLESS.right, tenant_in(body.get("tenant")))
            self._core.require_broker()
            claim.tenant = grant.tenant
            self._core.budget.grow(claim, BYTES_EACH // 8 + len(message.data))
            if rest.startswith("submit."):
                reply = {"job": (await self._submit(rest, body, grant, claim)).describe()}
            elif rest not in _ACTIONS:
                raise invalid(
                    f"after 'jobs.' comes submit.<model>, or one of {', '.join(_ACTIONS)}; not {quoted(rest)}"
                )
            elif rest == "list":
                reply = await self._routes.page(grant.tenant, grant, {"after": _text_in(body, "after") or "0"})
            elif (job := await self._act(rest, body, grant)).status.has_ended and rest == "result":
                await self._send_result(envelope, job, claim)
                return
            else:
                reply = {} if rest == "delete" else {"job": job.describe()}
            self._bus.send(envelope.reply, encode(reply, envelope.is_json))
        except InferenceError as error:
            envelope.send_failure(self._bus, error)
        except Exception as error:
            envelope.send_failure(self._bus, self._core.unexpected(error, message.subject))
        finally:
            self._core.budget.release(claim)

    async def _act(self, action: str, body: Body, grant: Grant) -> Job:
        if type(wait := body.get("wait") or 0) not in (int, float) or not wait >= 0:
            raise invalid(f"'wait' must be a number of seconds, not {quoted(wait)}")
        job = await self._routes.find(grant.tenant, grant, _text_in(body, "job") or "")
        if action == "cancel":
            await self._core.jobs.cancel(job)
        elif action == "delete":
            await self._core.jobs.delete(job)
        elif wait and not job.status.has_ended:
            job = await self._routes.wait(job, min(wait, _LONGEST_WAIT_SECONDS), asyncio.Event())
        return job

    async def _submit(self, rest: str, body: Body, grant: Grant, claim: Claim) -> Job:
        core, (model, lane) = self._core, split_subject(f"jobs.{rest}")
        if lane is None or lane != Lane(lane.version):
            raise invalid(f"subject {quoted(rest)} must end in <model>[.v<N>]")
        key, webhook = _text_in(body, "idempotency_key"), _text_in(body, "webhook")
        check_options(core, key, webhook)
        target = find_target(core, grant, model, lane.version)
        if target.is_decoupled and not generates_text(target.config):
            raise decoupled_refusal("A job")
        require_stateless(core, model)
        check_envelope(body, model, lane._replace(is_background=True))
        if grant.has_quota:
            core.quotas.take(grant)
        try:
            request = parse_request(body, await self._attached_to(body, claim), core.settings.limits)
            if target.is_decoupled and _asks_for_stream(request):
                raise invalid(NOT_STREAMED)
            # Nulls are stored as NaN, so no instance could refuse them.
            fit = target.signature.check(request) if target.signature else check_nulls(target.config, request.inputs)
            stored = queued_form.as_job(model, lane.version, request)
            stored.max_priority, stored.rows, stored.webhook = grant.max_priority, fit.rows if fit else 1, webhook or ""
            return await core.jobs.submit(grant.tenant, stored, key or "")
        finally:
            if grant.has_quota:
                core.quotas.release(grant)

    async def _attached_to(self, body: Body, claim: Claim) -> Buffer | None:
        if body.get("ticket") is None:
            return None
        ticket = check_ticket(self._bus, body["ticket"], self._bus.settings.max_request_bytes)
        if ticket["size"] > (limit := self._core.jobs.limits.max_job_bytes):
            raise JobTooLarge(limit)
        self._core.budget.grow(claim, 2 * ticket["size"])
        mapped = map_ticket(self._bus, ticket)
        return mapped or await self._fetcher.fetch(ticket, lambda silence: silence > _HOLDER_PATIENCE_SECONDS)

    async def _send_result(self, envelope: Envelope, job: Job, claim: Claim) -> None:
        if not queued_form.is_queued_form(job.request):
            raise invalid(f"this job was submitted over HTTP, and its result is at /v2/jobs/{job.id}/result")
        envelope.id, record = orjson.loads(job.request.label), {"job": job.describe()}
        if error := queued_form.error_of(job):
            self._bus.send(envelope.reply, encode(failure_body(envelope.id, error) | record, envelope.is_json))
            return
        self._core.budget.grow(claim, 2 * job.state.blob.size if job.state.blob else 0)
        answer = msgpack.unpackb((await self._core.jobs.result(job))[2])
        send_answer(self._holder, envelope, False, answer | record, parse_tensors(answer["outputs"], None), _ignore)


def _asks_for_stream(request: Request) -> bool:
    return any(tensor.name == "stream" and any(tensor.data) for tensor in request.inputs)


def _text_in(body: Body, field: str) -> str | None:
    if (value := body.get(field)) is not None and type(value) is not str:
        raise invalid(f"'{field}' must be a string, not {quoted(value)}")
    return value


def _ignore(_: InferenceError | None) -> None:
    """A result whose ticket was dropped can be asked for again."""

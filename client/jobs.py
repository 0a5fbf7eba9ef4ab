"""The clients' jobs: requests that a gateway stores, and whose results wait to be fetched."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, TypedDict, Unpack

import msgpack
from nats.errors import MaxPayloadError
from numpy.typing import ArrayLike

from ..runtime.nats.bus import BROKER_ERRORS
from ..runtime.queue import tickets
from ..schemas.errors import Code, InferenceError, invalid
from ..schemas.fleet.catalog import from_fields
from ..schemas.wire.messages import Body, pack, parse_answer
from ..schemas.wire.names import Lane, escape
from .producer import Producer
from .values import Parameter, Result, as_request, as_result, check_model_name, whole_number

# A gateway that dies says nothing, so a long wait is made of short ones.
_WAIT_SECONDS, _ANSWER_SECONDS, _RETRY_SECONDS = 10.0, 20.0, 0.5
_SLOWEST_BYTES_PER_SECOND = 1 << 20


@dataclass(frozen=True)
class Job:
    """How a job stood when it was read. Times are in seconds since 1970."""

    id: str
    model: str
    status: str
    created_at: float
    started_at: float | None
    finished_at: float | None
    error: str | None = None


class JobOptions(TypedDict, total=False):
    idempotency_key: str
    webhook: str
    outputs: Sequence[str]
    version: int | str | None
    parameters: Mapping[str, Parameter] | None
    request_id: str


class AsyncJobs:
    """Each method raises InferenceError. None of them cancels a job by being cancelled."""

    def __init__(self, connect: Callable[[], Awaitable[Producer]]) -> None:
        self._connect = connect

    async def submit(self, model: str, inputs: Mapping[str, ArrayLike], **options: Unpack[JobOptions]) -> Job:
        """Returns once the job is stored. With an `idempotency_key` it is safe to call again after any error."""
        if unknown := options.keys() - JobOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        check_model_name(model)
        lane, parameters = Lane(whole_number("version", options.get("version"))), options.get("parameters") or {}
        request = as_request(inputs, options.get("request_id", ""), options.get("outputs", ()), parameters)
        body: Body = {name: options.get(name) for name in ("idempotency_key", "webhook")}
        body |= {"id": request.id, "outputs": [{"name": name} for name in request.outputs]}
        body["parameters"], size = request.parameters, tickets.total_bytes(request.inputs)
        (producer := await self._connect()).add_inputs(body, request)
        try:
            return _job_in(
                await self._ask(f"submit.{escape(model)}{lane.suffix}", body, size / _SLOWEST_BYTES_PER_SECOND)
            )
        finally:
            if "ticket" in body:
                producer.tickets.release(body["ticket"]["id"])

    async def get(self, job: Job | str, wait: float = 0) -> Job:
        """Reads a job, once it has ended or `wait` seconds have passed."""
        return _job_in(await self._until_ended("get", job, wait))

    async def result(self, job: Job | str, timeout: float | None = None) -> Result:
        """Waits for a job's end, and returns or raises what `infer` would have. Raises TimeoutError if it goes on."""
        body = await self._until_ended("result", job, inf if timeout is None else timeout)
        if (found := _job_in(body)).finished_at is None:
            raise TimeoutError(f"job {found.id} is still {found.status}")
        attached, producer = None, await self._connect()
        if "ticket" in body:
            ticket = tickets.check_ticket(producer.bus, body["ticket"])
            try:
                attached = tickets.map_ticket(producer.bus, ticket)
                attached = attached or await producer.fetcher.fetch(ticket, lambda silence: silence > _WAIT_SECONDS)
            finally:
                tickets.release_ticket(producer.bus, ticket)
        return as_result(body["id"], parse_answer(body, attached))

    async def cancel(self, job: Job | str) -> Job:
        """A job that has ended stays as it is."""
        return _job_in(await self._ask("cancel", {"job": _id_of(job)}))

    async def delete(self, job: Job | str) -> None:
        """Removes a job and its result, after cancelling it if it has not ended."""
        await self._ask("delete", {"job": _id_of(job)})

    async def list(self) -> list[Job]:
        """All of this tenant's jobs, oldest first."""
        jobs, page = [], {"next": ""}
        while page["next"] is not None:
            page = await self._ask("list", {"after": page["next"]})
            jobs += [from_fields(Job, record) for record in page["jobs"]]
        return jobs

    async def _until_ended(self, action: str, job: Job | str, seconds: float) -> Body:
        """Asks again while the job goes on, or while no gateway can say, for as long as there is time."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                wait = min(max(0.0, deadline - time.monotonic()), _WAIT_SECONDS)
                body = await self._ask(action, {"job": _id_of(job), "wait": wait}, wait)
                if body["job"]["finished_at"] is not None or time.monotonic() >= deadline:
                    return body
            except InferenceError as error:
                if error.code not in (Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED) or time.monotonic() >= deadline:
                    raise
                await asyncio.sleep(_RETRY_SECONDS)

    async def _ask(self, action: str, body: Body, seconds: float = 0) -> Body:
        """`seconds` is how much longer than usual the reply may take."""
        bus = (await self._connect()).bus
        subject = bus.names.every("jobs").replace(">", action)
        try:
            reply = msgpack.unpackb((await bus.request(subject, pack(body), seconds + _ANSWER_SECONDS)).data)
        except MaxPayloadError:
            raise invalid(f"apart from its tensors, a job must fit in {bus.max_payload} bytes") from None
        except BROKER_ERRORS:
            raise InferenceError(Code.UNAVAILABLE, f"no gateway answers on {subject}, and jobs need one") from None
        # A failure that comes with a job is that job's result.
        if "error" in reply and "job" not in reply:
            parse_answer(reply)
        return reply


def _id_of(job: Job | str) -> str:
    return job.id if isinstance(job, Job) else job


def _job_in(reply: Body) -> Job:
    return from_fields(Job, reply["job"])


class Jobs:
    """The same as AsyncJobs, for code without an event loop."""

    def __init__(self, jobs: AsyncJobs, wait: Callable[[Coroutine[Any, Any, Any]], Any]) -> None:
        self._jobs, self._wait = jobs, wait

    def submit(self, model: str, inputs: Mapping[str, ArrayLike], **options: Unpack[JobOptions]) -> Job:
        return self._wait(self._jobs.submit(model, inputs, **options))

    def get(self, job: Job | str, wait: float = 0) -> Job:
        return self._wait(self._jobs.get(job, wait))

    def result(self, job: Job | str, timeout: float | None = None) -> Result:
        return self._wait(self._jobs.result(job, timeout))

    def cancel(self, job: Job | str) -> Job:
        return self._wait(self._jobs.cancel(job))

    def delete(self, job: Job | str) -> None:
        self._wait(self._jobs.delete(job))

    def list(self) -> list[Job]:
        return self._wait(self._jobs.list())

"""Jobs from NATS. Their requests and answers are stored as they travel there, since HTTP's forms hold less."""

import contextlib

import msgpack

from ...schemas.errors import Code, InferenceError, invalid
from ...schemas.jobs import Job, JobRequest, JobStatus, encode
from ...schemas.wire.answers import PACKABLE
from ...schemas.wire.messages import Answer, Request, dump_json, tensors_as_bytes
from ...schemas.wire.names import Lane, escape, split_subject
from ...schemas.wire.requests import parse_request
from ..core import Core
from ..exchange import Exchange, find_target
from ..grants import Grant
from ..http.codec import Response, error_response, served_headers
from .replay import NOT_STREAMED, Replay

# No HTTP path begins so.
_PREFIX = "nats.infer."
_CODE_HEADER = "inferfleet-error-code"


def as_job(model: str, version: int | None, request: Request) -> JobRequest:
    outputs = [{"name": name} for name in request.outputs]
    body = {"id": request.id, "inputs": tensors_as_bytes(request.inputs), "outputs": outputs}
    path, label = _PREFIX + escape(model) + Lane(version).suffix, dump_json(request.id).decode()
    return JobRequest(model, path, body=encode(body | {"parameters": request.parameters}), label=label)


def is_queued_form(request: JobRequest) -> bool:
    return request.path.startswith(_PREFIX)


async def serve(core: Core, replay: Replay, content: bytes, grant: Grant) -> None:
    """Runs such a job, as a route runs any other."""
    try:
        response = await _answer(core, replay, content, grant)
    except Exception as raised:
        error = raised if isinstance(raised, InferenceError) else core.unexpected(raised, replay.head.path)
        status, headers, body = error_response(error)
        response = status, [*headers, (_CODE_HEADER, error.code.value)], body
    replay.respond(*response)


async def _answer(core: Core, replay: Replay, content: bytes, grant: Grant) -> Response:
    (model, lane), request = split_subject(replay.head.path), parse_request(msgpack.unpackb(content))
    with Exchange(core, find_target(core, grant, model, lane and lane.version), grant, "nats") as exchange:
        exchange.submit_for_chunks(request)
        replay.when_left(exchange.cancel)
        answer = await _only_answer(exchange)
    body = {"id": request.id, "model_name": model, "model_version": answer.model_version}
    body |= {"outputs": tensors_as_bytes(answer.outputs), "served": {"queue_us": answer.queue_us, **answer.served}}
    body["served"].pop(PACKABLE, None)
    body |= {"parameters": answer.parameters} if answer.parameters else {}
    headers = [*served_headers(answer.served, answer.queue_us), ("content-type", "application/msgpack")]
    return 200, headers, encode(body)


async def _only_answer(exchange: Exchange) -> Answer:
    answer = None
    async with contextlib.aclosing(exchange.chunks()) as chunks:
        async for outcome, _ in chunks:
            if isinstance(outcome, InferenceError):
                raise outcome
            if answer and outcome:
                raise invalid(NOT_STREAMED)
            answer = answer or outcome
    if answer is None:
        raise InferenceError(Code.INTERNAL, "the model ended the request without an answer")
    return answer


def error_of(job: Job) -> InferenceError | None:
    """The failure that is the result of a job that has ended, if it is one."""
    if job.status is JobStatus.SUCCEEDED:
        return None
    usual = {JobStatus.CANCELLED: Code.CANCELLED, JobStatus.EXPIRED: Code.DEADLINE_EXCEEDED}.get(job.status)
    code = usual or Code(dict(job.state.headers).get(_CODE_HEADER, Code.INTERNAL))
    return InferenceError(code, job.state.error or "the job was cancelled")

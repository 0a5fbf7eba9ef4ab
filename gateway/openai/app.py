"""The routes under /v1/, Cohere's /v2/rerank, and vLLM's /tokenize and /detokenize. Each has its model in its body."""

from collections.abc import Callable

import orjson

from ...schemas.errors import InferenceError, invalid, quoted
from ...schemas.wire.messages import Body, Parameters
from ..budget import Claim
from ..core import Core, Target
from ..describing import find_described_target
from ..exchange import find_target
from ..grants import Grant
from ..http.bodies import forwarded_headers, read_body, too_large
from ..http.codec import JSON_TYPE, TIMEOUT_HEADER, Response, load_object, parse_timeout
from ..http.compression import BodyTooLarge
from ..http.large_json import read_json
from ..http.prefer import as_preferred
from ..http.server.request import HttpRequest
from ..jobs.replay import NOT_STREAMED
from ..jobs.submission import submit_job, wants_job
from ..keys import right_of_action
from . import completions, embeddings, models, rerank, tokens, transcriptions
from .batches.routes import answer_batches
from .errors import as_cohere_failure, error_in, failure, failure_of
from .fanout import Fanout
from .fields import renaming, whole
from .orders import Order, parse_chat, parse_completion
from .replies import ChatReply, CompletionReply, Reply
from .responses.order import parse_response
from .responses.reply import ResponseReply

_GENERATING: dict[str, tuple[Callable[[Body], Order], Callable[[str, Order], Reply]]] = {
    "/v1/completions": (parse_completion, CompletionReply),
    "/v1/chat/completions": (parse_chat, ChatReply),
    "/v1/responses": (parse_response, ResponseReply),
}
_MODELS, _TRANSCRIPTIONS = "/v1/models", "/v1/audio/transcriptions"
_RERANKING = dict.fromkeys(("/v1/rerank", "/v2/rerank"), rerank.rerank)
_TOKENIZING = {"/tokenize": tokens.tokenize, "/detokenize": tokens.detokenize}
_OTHERS = {"/v1/embeddings": embeddings.embed, _TRANSCRIPTIONS: transcriptions.transcribe, **_RERANKING, **_TOKENIZING}


async def answer_openai(core: Core, http_request: HttpRequest, job_grant: Grant | None = None) -> Response | None:
    """Answers a request. Returns its response, or None if it has streamed that itself."""
    path = http_request.head.path.removesuffix("/")
    try:
        grant = job_grant or core.keys.require(
            http_request.head.headers.get("authorization"), right_of_action("openai")
        )
        response = await _route(core, path, http_request, as_preferred(grant, http_request.head.headers))
    except Exception as error:
        response = _failure_for(core, http_request, error)
    return as_cohere_failure(response) if response and response[0] >= 400 and path in _RERANKING else response


def _failure_for(core: Core, http_request: HttpRequest, error: Exception) -> Response:
    if isinstance(error, BodyTooLarge):
        return failure(413, too_large(core))
    if isinstance(error, InferenceError):
        return failure_of(error.with_traceback(None))
    return failure_of(core.unexpected(error, http_request.head.path))


async def _route(core: Core, path: str, http_request: HttpRequest, grant: Grant) -> Response | None:
    if f"{path}/".startswith(("/v1/files/", "/v1/batches/")):
        return await answer_batches(core, path, http_request, grant)
    is_of_models = f"{path}/".startswith(f"{_MODELS}/")
    methods = ("GET", "HEAD") if is_of_models else ("POST",) if path in _GENERATING or path in _OTHERS else ()
    if not methods:
        return failure(404, f"Not Found: {quoted(http_request.head.path)}")
    if http_request.head.method not in methods:
        return failure(405, "Method Not Allowed", headers=[JSON_TYPE, ("allow", ", ".join(methods))])
    if not is_of_models:
        if path not in _TOKENIZING and not grant.job_seconds and wants_job(http_request.head.headers):
            return await _submit(core, path, http_request, grant)
        return await _infer(core, path, http_request, grant)
    model = path[len(_MODELS) + 1 :]
    found = models.describe_model(core.view, grant, model) if model else models.list_models(core.view, grant)
    return 200, [JSON_TYPE], orjson.dumps(found)


def _model_in(core: Core, path: str, body: Body, grant: Grant) -> str:
    if (model := body.get("model")) is None and path in _TOKENIZING:
        model = models.only_generator(core.view, grant)
    if type(model) is not str:
        raise invalid(f"'model' must be a model's name, not {quoted(model)}")
    return model


async def _submit(core: Core, path: str, http_request: HttpRequest, grant: Grant) -> Response:
    async def check(content: bytes) -> tuple[Target, int]:
        body = await _parse(core, content, http_request, grant, is_form=path == _TRANSCRIPTIONS)
        target = find_target(core, grant, _model_in(core, path, body, grant), None)
        rows = body.get("documents", body.get("input"))
        if body.get("stream") in (True, "true"):
            raise invalid(f"'stream' must be false: {NOT_STREAMED}")
        return target, len(rows) if type(rows) is list and rows and path in _OTHERS else 1

    return await submit_job(core, http_request, grant, check, is_json=path != _TRANSCRIPTIONS)


async def _infer(core: Core, path: str, http_request: HttpRequest, grant: Grant) -> Response | None:
    body, size = await _read(core, http_request, grant, is_form=path == _TRANSCRIPTIONS)
    model = _model_in(core, path, body, grant)
    target = await find_described_target(core, grant, model, None)
    reply: Reply | None = None
    try:
        with Fanout(core, target, http_request, grant) as fanout:
            head = http_request.head
            fanout.parameters = _parameters(body, head.headers) | forwarded_headers(core, head)
            if answer := _OTHERS.get(path):
                return await answer(fanout, core.config(model, None), body, size)
            models.require_generator(target)
            parse, reply_type = _GENERATING[path]
            order = parse(body)
            del body
            reply = reply_type(model, order)
            with core.keepalives.watch(http_request.connection.socket), renaming(order.field_names):
                await completions.submit(core, fanout, order, size)
                if order.is_streamed:
                    return await completions.stream(fanout, order, reply, http_request)
                return await completions.gather(fanout, order, reply)
    except Exception as error:
        if not (reply and http_request.is_streaming):
            raise
        events = reply.failure_events(error_in(_failure_for(core, http_request, error)))
    return await completions.end_stream(http_request, reply, events)


async def _read(core: Core, http_request: HttpRequest, grant: Grant, *, is_form: bool) -> tuple[Body, int]:
    # Only the body says whose share of the memory it belongs to.
    claim = Claim("(not yet known)", grant.tenant, 0, grant.is_background)
    try:
        content = await read_body(core, http_request, claim, is_json=not is_form)
    finally:
        core.budget.release(claim)
    return await _parse(core, content, http_request, grant, is_form=is_form), len(content)


async def _parse(core: Core, content: bytes, http_request: HttpRequest, grant: Grant, *, is_form: bool) -> Body:
    if is_form:
        content_type = http_request.head.headers.get("content-type", "")
        return await read_json(transcriptions.read_fields, content, content_type, is_background=grant.is_background)
    return await read_json(load_object, content, core.settings.limits, is_background=grant.is_background)


def _parameters(body: Body, headers: dict[str, str]) -> Parameters:
    timeout = headers.get(TIMEOUT_HEADER)
    given = {"priority": whole(body, "priority", 0), "timeout": None if timeout is None else parse_timeout(timeout)}
    return {name: value for name, value in given.items() if value}

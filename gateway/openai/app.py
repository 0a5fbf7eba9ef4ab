"""The routes under /v1/, and Cohere's /v2/rerank. Each names its model in its body."""

import orjson

from ...schemas.errors import InferenceError, invalid, quoted
from ...schemas.wire.generation import generates_text
from ...schemas.wire.messages import Body, Parameters
from ..budget import Claim
from ..core import Core
from ..exchange import find_target
from ..http.bodies import forwarded_headers, read_body, too_large
from ..http.codec import JSON_TYPE, TIMEOUT_HEADER, Response, load_object, parse_timeout
from ..http.compression import BodyTooLarge
from ..http.events import send_event
from ..http.large_json import read_json
from ..http.server.request import HttpRequest
from ..keys import right_of_action
from . import completions, embeddings, models, rerank, transcriptions
from .errors import as_cohere_failure, failure, failure_of
from .fanout import Fanout
from .fields import whole
from .orders import parse_chat, parse_completion
from .replies import ChatReply, CompletionReply

_GENERATING = {"completions": (parse_completion, CompletionReply), "chat/completions": (parse_chat, ChatReply)}
_TRANSCRIPTIONS = "audio/transcriptions"
_OTHERS = {"embeddings": embeddings.embed, "rerank": rerank.rerank, _TRANSCRIPTIONS: transcriptions.transcribe}


async def answer_openai(core: Core, http_request: HttpRequest) -> Response | None:
    """Answers a request. Returns its response, or None if it has streamed that itself."""
    path = http_request.head.path[len("/v1/") :].removesuffix("/")
    try:
        tenant = core.keys.require(http_request.head.headers.get("authorization"), right_of_action("openai"))
        response = await _route(core, path, http_request, tenant)
    except InferenceError as error:
        response = failure_of(error.with_traceback(None))
    except BodyTooLarge:
        response = failure(413, too_large(core))
    except Exception as error:
        response = failure_of(core.unexpected(error, http_request.head.path))
    if not http_request.is_streaming:
        return as_cohere_failure(response) if response and response[0] != 200 and path == "rerank" else response
    if response:
        await send_event(http_request, response[2])
    await send_event(http_request, b"[DONE]")
    return None


async def _route(core: Core, path: str, http_request: HttpRequest, tenant: str) -> Response | None:
    top, _, model = path.partition("/")
    methods = ("GET", "HEAD") if top == "models" else ("POST",) if path in (*_GENERATING, *_OTHERS) else ()
    if not methods:
        return failure(404, f"Not Found: {quoted(http_request.head.path)}")
    if http_request.head.method not in methods:
        return failure(405, "Method Not Allowed", headers=[JSON_TYPE, ("allow", ", ".join(methods))])
    if top != "models":
        return await _infer(core, path, http_request, tenant)
    found = models.describe_model(core.view, model) if model else models.list_models(core.view)
    return 200, [JSON_TYPE], orjson.dumps(found)


async def _infer(core: Core, path: str, http_request: HttpRequest, tenant: str) -> Response | None:
    body, size = await _read(core, http_request, is_form=path == _TRANSCRIPTIONS)
    if type(model := body.get("model")) is not str:
        raise invalid(f"'model' must be a model's name, not {quoted(model)}")
    target = find_target(core, model, None)
    with Fanout(core, target, http_request, tenant) as fanout:
        fanout.parameters = _parameters(body, http_request.head.headers) | forwarded_headers(core, http_request.head)
        if answer := _OTHERS.get(path):
            return await answer(fanout, core.config(model, None), body, size)
        if not generates_text(target.config):
            raise invalid(f"'model' must be one that generates text, and '{model}' does not")
        parse, reply_type = _GENERATING[path]
        order = parse(body)
        del body
        with core.keepalives.watch(http_request.connection.socket):
            await completions.submit(core, fanout, order, size)
            if order.is_streamed:
                return await completions.stream(fanout, order, reply_type(model, order), http_request)
            return await completions.gather(fanout, order, reply_type(model, order))


async def _read(core: Core, http_request: HttpRequest, *, is_form: bool) -> tuple[Body, int]:
    # Only the body says whose share of the memory it belongs to.
    claim = Claim("(not yet known)")
    try:
        content = await read_body(core, http_request, claim, is_json=not is_form)
    finally:
        core.budget.release(claim)
    if is_form:
        content_type = http_request.head.headers.get("content-type", "")
        return await read_json(transcriptions.read_fields, content, content_type), len(content)
    return await read_json(load_object, content, core.settings.limits), len(content)


def _parameters(body: Body, headers: dict[str, str]) -> Parameters:
    timeout = headers.get(TIMEOUT_HEADER)
    given = {"priority": whole(body, "priority", 0), "timeout": None if timeout is None else parse_timeout(timeout)}
    return {name: value for name, value in given.items() if value}

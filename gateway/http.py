"""KServe v2 over HTTP, as an RSGI application."""

import contextlib
import functools
import re
import time
from importlib.metadata import version as installed_version
from typing import Any, NamedTuple

from ..runtime.logs import Throttle, log
from ..runtime.settings import Settings
from ..schemas.errors import Code, InferenceError, quoted
from ..schemas.messages import Request, dump_json
from . import compression, http_codec
from .budget import BYTES_EACH, Claim
from .compression import BodyTooLarge
from .core import Core
from .departures import Departures
from .http_codec import JSON_LENGTH_HEADER, JSON_TYPE, TIMEOUT_HEADER, BinaryOutputs, Headers

_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([0-9]{1,18}))?(?:/(infer|ready|config))?/?")
_SERVER_PATHS = {
    "/v2": "server",
    "/v2/health/live": "live",
    "/v2/health/ready": "server_ready",
    "/v2/repository/index": "index",
    "/v2/fleet/queues": "queues",
}
_STATUSES = {
    Code.INVALID_ARGUMENT: 400,
    Code.ALREADY_EXISTS: 400,
    Code.NOT_FOUND: 404,
    Code.ABORTED: 409,
    Code.CANCELLED: 499,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
    Code.RESOURCE_EXHAUSTED: 503,
    Code.DEADLINE_EXCEEDED: 504,
}
_READ_AT_ONCE_BYTES = 1 << 20

Response = tuple[int, Headers, bytes]


class Route(NamedTuple):
    action: str
    model: str = ""
    version: int | None = None

    @property
    def methods(self) -> tuple[str, ...]:
        return ("POST",) if self.action in ("infer", "index") else ("GET", "HEAD")


@functools.lru_cache(maxsize=1024)
def _find_route(path: str) -> Route | None:
    if match := _MODEL_PATH.fullmatch(path):
        return Route(match[3] or "metadata", match[1], None if match[2] is None else int(match[2]))
    action = _SERVER_PATHS.get(path.rstrip("/"))
    return Route(action) if action else None


def _failure(status: int, message: str, headers: Headers | None = None) -> Response:
    return status, [JSON_TYPE, *(headers or ())], dump_json({"error": message})


def _cut_short() -> InferenceError:
    return InferenceError(Code.CANCELLED, "the connection closed before the body ended")


async def _discard_body(protocol: Any) -> None:
    """A caller who is still sending would otherwise see a reset connection, and not the cause."""
    with contextlib.suppress(RuntimeError):
        async for _ in protocol:
            pass


class HttpApp:
    def __init__(self, core: Core, settings: Settings) -> None:
        self.in_flight = 0
        self._core = core
        self._limit = settings.max_request_bytes
        self._logs_requests = settings.log_level == "debug"
        self._departures = Departures(core.producer)
        self._throttle = Throttle()

    async def __rsgi__(self, scope: Any, protocol: Any) -> None:
        self.in_flight += 1
        try:
            route = _find_route(scope.path)
            if route is None:
                response = _failure(404, f"Not Found: {quoted(scope.path)}")
            elif route.action == "infer" and scope.method == "POST":
                response = await self._infer(route, scope.headers, protocol)
            elif scope.method in route.methods:
                response = await self._describe(route)
            else:
                response = _failure(405, "Method Not Allowed", [("allow", ", ".join(route.methods))])
        except InferenceError as error:
            headers = http_codec.served_headers(error.served, error.served.get("queue_us", 0))
            if (status := _STATUSES.get(error.code, 500)) == 503:
                headers.append(("retry-after", str(max(1, round(error.retry_after)))))
            response = _failure(status, error.message, headers)
        except BodyTooLarge:
            response = _failure(413, f"the body is over the limit of {self._limit} bytes (--max-request-bytes)")
        except Exception as error:
            if self._throttle.allows(type(error)):
                log.error("cannot serve a request", path=scope.path, exc_info=error)
            response = _failure(500, "the gateway failed; its log has the cause")
        finally:
            self.in_flight -= 1
        protocol.response_bytes(*response)

    async def _infer(self, route: Route, headers: Any, protocol: Any) -> Response:
        core, length = self._core, headers.get("content-length")
        size = 0 if length is None else int(length)
        if size > self._limit:
            raise BodyTooLarge
        try:
            target = core.target(route.model, route.version)
        except InferenceError:
            await _discard_body(protocol)
            raise
        claim, call, level = Claim(route.model), None, 0
        try:
            if length is None or size > _READ_AT_ONCE_BYTES:
                content = await self._read_chunks(protocol, claim)
            else:
                try:
                    content = await protocol()
                except RuntimeError:
                    raise _cut_short() from None
                core.budget.grow(claim, BYTES_EACH + size)
            if encoding := headers.get("content-encoding"):
                content = await compression.decompress(content, encoding, self._limit)
                core.budget.grow(claim, len(content))
            started = time.monotonic()
            request, binary = self._decode(route, headers, content)
            call, level = core.submit(target, request)
            # A large body has been copied into its ticket by now.
            del content
            self._departures.watch(call, protocol)
            answer = await call.answer
        except InferenceError as error:
            if call is None:
                target.stats.count_failure(error.code)
            raise core.explain(target, error) from None
        finally:
            core.budget.release(claim)
            if call is not None:
                self._departures.forget(call)
                target.door.own[level] -= 1
        response_headers, content = http_codec.encode_answer(route.model, request.id, answer, binary)
        if (accepted := headers.get("accept-encoding")) and (encoding := compression.choose_encoding(accepted)):
            content = await compression.compress(content, encoding)
            response_headers.append(("content-encoding", encoding))
        core.note_answer(target, answer, started)
        if self._logs_requests:
            log.debug("answered", model=route.model, request_id=request.id, instance=answer.served["instance"])
        return 200, response_headers, content

    def _decode(self, route: Route, headers: Any, content: bytes) -> tuple[Request, BinaryOutputs]:
        json_length = headers.get(JSON_LENGTH_HEADER)
        if json_length == "0":
            request, binary = http_codec.decode_raw_request(content, self._core.config(route.model, route.version))
        else:
            request, binary = http_codec.decode_request(content, json_length)
        if (timeout := headers.get(TIMEOUT_HEADER)) is not None and not request.parameters.get("timeout"):
            request.parameters["timeout"] = http_codec.parse_timeout(timeout)
        return request, binary

    async def _read_chunks(self, protocol: Any, claim: Claim) -> bytes:
        """Only what has arrived is claimed, so a caller who stalls keeps nobody out."""
        chunks, budget = [], self._core.budget
        try:
            budget.grow(claim, BYTES_EACH)
            async for chunk in protocol:
                budget.grow(claim, len(chunk))
                chunks.append(chunk)
                if claim.size - BYTES_EACH > self._limit:
                    raise BodyTooLarge
        except RuntimeError:
            raise _cut_short() from None
        except InferenceError:
            chunks.clear()
            budget.release(claim)
            await _discard_body(protocol)
            raise
        return b"".join(chunks)

    async def _describe(self, route: Route) -> Response:
        core = self._core
        match route.action:
            case "server":
                extensions = ["model_configuration", "binary_tensor_data", "parameters", "sequence"]
                found = {"name": "inferfleet", "version": installed_version("inferfleet"), "extensions": extensions}
            case "metadata":
                found = core.metadata(route.model, route.version)
            case "config":
                found = core.config(route.model, route.version)
            case "index":
                found = core.index()
            case "queues":
                found = await core.queues()
            case _:
                return self._health(route)
        return 200, [JSON_TYPE], dump_json(found)

    def _health(self, route: Route) -> Response:
        try:
            if route.action == "server_ready":
                self._core.require_ready()
            elif route.action == "ready":
                self._core.require_model_ready(route.model, route.version)
        except InferenceError as error:
            # The protocol says "no" with a 4xx.
            return _failure(400, error.message)
        return 200, [], b""

"""Hands each HTTP request to its route: KServe v2, or under /v1/ OpenAI's API."""

from collections.abc import Awaitable

from ...runtime.process import spawn
from ...schemas.errors import quoted
from ..budget import Claim
from ..control import Control
from ..core import Core
from ..grants import KEYLESS, Grant
from ..jobs.routes import JobRoutes
from ..jobs.submission import submit_for_route, wants_job
from ..keys import right_of_action
from . import codec
from .bodies import read_body, response_to
from .codec import failure
from .control import answer_control
from .generate import answer_generate
from .infer import HttpInference, InferHead
from .large_json import read_json
from .origins import Hosts, refuse_other_sites
from .predict import answer_predict
from .prefer import as_preferred
from .routes import Route, find_route
from .server.heads import REMEMBERED_BYTES, REMEMBERED_HEADS, Head, Headers
from .server.request import HttpRequest, Response

_ANSWERS = {"generate": answer_generate, "predict": answer_predict}
# Other servers' routes that are served with OpenAI's.
_BESIDE_V1 = ("/v2/rerank", "/tokenize", "/detokenize")


class HttpApp:
    def __init__(self, core: Core, control: Control) -> None:
        self._core, self._control = core, control
        self.job_routes = JobRoutes(core)
        hosts = Hosts(core.settings.host, core.options.allowed_hosts)
        self._hosts = hosts if hosts.are_checked and not core.keys.is_on else None
        # Heads that have passed every check.
        self._infer_heads: dict[Head, InferHead] = {}
        core.keys.on_change.append(self._infer_heads.clear)

    def serve(self, http_request: HttpRequest) -> None:
        core, head = self._core, http_request.head
        try:
            if known := self._infer_heads.get(head):
                HttpInference(core, known, http_request)
                return
            if self._hosts:
                self._hosts.require(head.headers.get("host", ""))
            route = find_route(head.path)
            # A mistyped action reads as the second half of a model's name.
            if route is None or (route.action == "metadata" and "/" in route.name and head.method == "POST"):
                self._serve_other(http_request)
                return
            grant = KEYLESS
            if core.keys.is_on:
                grant = core.keys.require(head.headers.get("authorization"), right_of_action(route.action))
                if route.model:
                    grant.require_model(route.model)
            grant = as_preferred(grant, head.headers)
            if head.method not in route.methods:
                http_request.respond(*failure(405, "Method Not Allowed", [("allow", ", ".join(route.methods))]))
            elif route.action == "jobs":
                spawn(self._respond(http_request, self.job_routes.answer(route, http_request, grant)), is_vital=False)
            elif (route.action == "infer" or route.action in _ANSWERS) and wants_job(head.headers):
                spawn(self._respond(http_request, submit_for_route(core, route, http_request, grant)), is_vital=False)
            elif route.action == "infer":
                if len(self._infer_heads) >= REMEMBERED_HEADS:
                    self._infer_heads.clear()
                known = InferHead.of(core, route, head, grant)
                if len(head.data) <= REMEMBERED_BYTES:
                    self._infer_heads[head] = known
                HttpInference(core, known, http_request)
            elif answer := _ANSWERS.get(route.action):
                spawn(self._respond(http_request, answer(core, route, http_request, grant)), is_vital=False)
            else:
                spawn(self._respond(http_request, self._manage(route, http_request, grant)), is_vital=False)
        except Exception as error:
            http_request.respond(*response_to(core, http_request, error))

    def replay(self, http_request: HttpRequest, grant: Grant) -> None:
        """Serves a job's request, which was let in when it was stored."""
        core, head = self._core, http_request.head
        try:
            if (route := find_route(head.path)) is None:
                self._serve_other(http_request, grant)
            elif route.action == "infer":
                HttpInference(core, InferHead.of(core, route, head, grant), http_request)
            else:
                answering = _ANSWERS[route.action](core, route, http_request, grant)
                spawn(self._respond(http_request, answering), is_vital=False)
        except Exception as error:
            http_request.respond(*response_to(core, http_request, error))

    @staticmethod
    def describe_refusal(reason: str) -> tuple[Headers, bytes]:
        return failure(400, reason)[1:]

    def _serve_other(self, http_request: HttpRequest, job_grant: Grant | None = None) -> None:
        if http_request.head.path.startswith("/v1/") or http_request.head.path.removesuffix("/") in _BESIDE_V1:
            from ..openai.app import answer_openai  # A gateway that is never asked saves the time and the memory.

            spawn(self._respond(http_request, answer_openai(self._core, http_request, job_grant)), is_vital=False)
        else:
            http_request.respond(*failure(404, f"Not Found: {quoted(http_request.head.path)}"))

    async def _respond(self, http_request: HttpRequest, answering: Awaitable[Response | None]) -> None:
        """A route gives None once it has streamed its response."""
        try:
            response = await answering
        except Exception as error:
            response = response_to(self._core, http_request, error)
        if response and not http_request.is_streaming:
            http_request.respond(*response)
        else:
            http_request.end_stream(is_whole=response is None)

    async def _manage(self, route: Route, http_request: HttpRequest, grant: Grant) -> Response:
        if http_request.head.method == "POST":
            refuse_other_sites(http_request.head.headers)
        core, claim = self._core, Claim("", grant.tenant)
        try:
            content = await read_body(core, http_request, claim) if http_request.head.method == "POST" else b""
            # Go and Java write an absent body as null.
            is_empty = content.strip() in (b"", b"null")
            body = {} if is_empty else await read_json(codec.load_object, content, core.settings.limits)
            return await answer_control(core, self._control, route, body, grant, http_request.head)
        finally:
            core.budget.release(claim)

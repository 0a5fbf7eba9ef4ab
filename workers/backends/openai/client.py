"""HTTP to an engine. It uses no proxy and follows no redirect, so the key and the prompts go nowhere else."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from ....schemas.errors import Code, InferenceError, LoadError, missing_extra
from ....schemas.wire.messages import Body, dump_json, load_json
from .address import Address
from .answer import Events, refusal
from .figures import Figures, parse_figures
from .served import Dialect, Served, choose_served

try:
    import aiohttp
except ImportError:
    raise missing_extra("aiohttp", "openai") from None

_PATIENCE_SECONDS = 5.0
# A long prompt's logprobs come in one body.
_LONGEST_BODY = 64 << 20


class EngineClient:
    """An HTTP client for one engine. Make it on the loop that uses it."""

    def __init__(self, address: Address) -> None:
        self._address, self._root = address, address.base_url.removesuffix("/v1")
        # A connection for each request: closing it is the cancellation, and none can have gone stale.
        if address.socket_path:
            connector = aiohttp.UnixConnector(address.socket_path, limit=0, force_close=True)
        else:
            connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar(), trust_env=False)

    async def close(self) -> None:
        await self._session.close()

    async def served(self, wanted: str | None) -> Served:
        """Asks what the engine serves.

        Raises InferenceError for what may pass, and LoadError for what needs a person.
        """
        status, body = await self._get(f"{self._address.base_url}/models")
        if status == 200:
            served = choose_served(_parse(body), wanted)
            if served.dialect is not Dialect.LLAMA_CPP:
                return served
            # It lists its model for anyone, so a wrong key shows only on another route.
            status, body = await self._get(f"{self._root}/props")
            if status != 401:
                return served
        error = refusal(status, _parse(body))
        raise error if status >= 500 or status == 429 else LoadError(error.message)

    async def check_health(self) -> None:
        """Asks the health route, if any. An engine can list its model while it warms up, or after its core has died."""
        status, body = await self._get(f"{self._root}/health")
        if status == 503:
            raise refusal(status, _parse(body))

    async def figures(self, dialect: Dialect) -> Figures:
        url = self._address.metrics_url
        if url is None:
            url = self._address.origin + ("/prometheus/metrics" if dialect is Dialect.TENSORRT_LLM else "/metrics")
        if url:
            with contextlib.suppress(InferenceError):
                status, body = await self._get(url)
                return parse_figures(body.decode(errors="replace")) if status == 200 else {}
        return {}

    async def ask(self, route: str, body: Body | None) -> tuple[int, Any]:
        """The status and JSON of a route outside /v1, for a request whose own deadline bounds it."""
        timeout = aiohttp.ClientTimeout(connect=_PATIENCE_SECONDS)
        async with self._open(self._root + route, dump_json(body) if body else None, timeout) as response:
            return response.status, _parse(await _read(response))

    async def ask_if_there(self, route: str, body: Body | None = None) -> Body:
        """The JSON of a route outside /v1. Empty where it fails, as when a proxy hides the route."""
        status, answer = await self.ask(route, body)
        return answer if status == 200 and type(answer) is dict else {}

    async def answer(self, route: str, body: Body) -> AsyncGenerator[bytes, None]:
        """Yields the data of each event of a streamed answer, or all of another. The request's deadline bounds it."""
        timeout = aiohttp.ClientTimeout(connect=_PATIENCE_SECONDS)
        async with self._open(self._address.base_url + route, dump_json(body), timeout) as response:
            if response.status != 200:
                raise refusal(response.status, _parse(await _read(response)))
            if not body["stream"]:
                yield await _read(response)
                return
            if response.content_type != "text/event-stream":
                raise InferenceError(Code.INTERNAL, f"the engine answered with {response.content_type}, not a stream")
            events = Events()
            async for piece in response.content.iter_any():
                for event in events.feed(piece):
                    if event == b"[DONE]":
                        return
                    yield event

    async def _get(self, url: str) -> tuple[int, bytes]:
        async with self._open(url, None, aiohttp.ClientTimeout(total=_PATIENCE_SECONDS)) as response:
            return response.status, await _read(response)

    @contextlib.asynccontextmanager
    async def _open(
        self, url: str, body: bytes | None, timeout: aiohttp.ClientTimeout
    ) -> AsyncGenerator[aiohttp.ClientResponse, None]:
        headers = self._address.headers_for(url) | ({"Content-Type": "application/json"} if body else {})
        try:
            response = await self._session.request(
                "POST" if body else "GET", url, data=body, headers=headers, timeout=timeout, allow_redirects=False
            )
            with contextlib.closing(response):
                yield response
        except (aiohttp.ClientError, OSError) as error:
            reason = "it did not answer in time" if isinstance(error, TimeoutError) else str(error)[:300]
            if isinstance(error, aiohttp.ClientPayloadError):
                reason = "it closed in the middle of its answer"
            raise InferenceError(Code.UNAVAILABLE, f"the connection to the engine failed: {reason}") from None


def _parse(body: bytes) -> Any:
    try:
        return load_json(body)
    except InferenceError:
        return body.decode(errors="replace")


async def _read(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for piece in response.content.iter_any():
        body += piece
        if len(body) > _LONGEST_BODY:
            raise InferenceError(Code.INTERNAL, f"the engine's answer has over {_LONGEST_BODY >> 20} MiB")
    return bytes(body)

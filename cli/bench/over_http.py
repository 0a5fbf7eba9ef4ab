"""KServe v2 over HTTP/1.1. A general client would cost more for each request than the gateway does."""

import asyncio
from math import ceil
from typing import Any, cast
from urllib.parse import quote

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from ...runtime.process import StartError, host_and_port
from ...schemas.config.model_config import Config, datatype_of, is_decoupled
from ...schemas.errors import InferenceError
from ...schemas.wire.messages import Answer, Body, Request, dump_json, load_json, tensor_as_attached, tensor_as_list
from ...schemas.wire.tensor import make_tensor, parse_tensors
from .link import Failure, Served, served_in
from .target import Target

_Response = tuple[int, dict[bytes, bytes], list[bytes]]


class _Connection(asyncio.Protocol):
    """An HTTP/1.1 connection that carries one request at a time."""

    def __init__(self) -> None:
        self.is_open = True
        self._parser = HttpResponseParser(self)  # pyright: ignore[reportArgumentType]
        self._response: asyncio.Future[_Response] | None = None
        self._headers: dict[bytes, bytes] = {}
        self._body: list[bytes] = []

    def send(self, message: bytes) -> asyncio.Future[_Response]:
        self._response, self._headers, self._body = asyncio.Future(), {}, []
        self._transport.write(message)
        return self._response

    def close(self, why: str = "closed") -> None:
        self.is_open = False
        self._transport.abort()
        if self._response and not self._response.done():
            self._response.set_exception(Failure("connection", why))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(f"closed before the answer{f': {exc}' if exc else ''}")

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            self.close("the answer is not HTTP/1.1; is that port for gRPC, NATS or TLS?")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            return
        if self._response and not self._response.done():
            self._response.set_result((status, self._headers, self._body))
        if not self._parser.should_keep_alive():
            self.close()


class HttpLink:
    def __init__(self, target: Target, is_binary: bool = True) -> None:
        self._target, self._is_binary, self._tls = target, is_binary, target.tls_context()
        authority = host_and_port(target.host, target.port)
        self.address = f"{'https' if target.is_tls else 'http'}://{authority}{target.path}"
        self._name = quote(target.model, safe="", errors="surrogateescape")
        self._route = f"/v2/models/{self._name}" + ("" if target.version is None else f"/versions/{target.version}")
        self._headers = [f"Host: {authority}", *([f"Authorization: Bearer {target.api_key}"] if target.api_key else [])]
        self._headers += ["Prefer: background"] if target.is_background else []
        self._timeout = [f"Inferfleet-Timeout-Ms: {ceil(target.timeout * 1e3)}"] if target.timeout else []
        self._idle: list[_Connection] = []

    async def config(self) -> Config:
        return await self.ask("GET", f"{self._route}/config", "input")

    async def statistics(self) -> list[dict[str, Any]]:
        return (await self.ask("GET", f"{self._route}/stats", "model_stats"))["model_stats"]

    async def load_model(self) -> None:
        await self._exchange(self._message("POST", f"/v2/repository/models/{self._name}/load"))

    def encode(self, request: Request) -> bytes:
        parameters = request.parameters | ({"binary_data_output": True} if self._is_binary else {})
        try:
            body: Body = {
                "inputs": list(map(tensor_as_attached if self._is_binary else tensor_as_list, request.inputs))
            }
        except InferenceError:
            raise StartError("--http-body json cannot hold an input that is not UTF-8") from None
        body |= {"outputs": [{"name": name} for name in request.outputs]} if request.outputs else {}
        content = dump_json(body | ({"parameters": parameters} if parameters else {}))
        headers = [f"Content-Type: application/{'octet-stream' if self._is_binary else 'json'}", *self._timeout]
        if self._is_binary:
            headers.append(f"Inference-Header-Content-Length: {len(content)}")
            content = b"".join([content, *(tensor.data for tensor in request.inputs)])
        return self._message("POST", f"{self._route}/infer", content, *headers)

    async def call(self, encoded: bytes) -> Served:
        _, headers, _ = await self._exchange(encoded)
        return _served(headers)

    async def answers(self, request: Request, config: Config) -> list[Answer]:
        """Sends a request and reads its answer, or all of a decoupled model's."""
        if is_decoupled(config):
            return await self._generate(request, config)
        _, headers, pieces = await self._exchange(self.encode(request))
        content, (stages, rows, *_) = b"".join(pieces), _served(headers)
        length = int(headers.get(b"inference-header-content-length", len(content)))
        if "outputs" not in (body := _as_object([content[:length]])):
            raise Failure("HTTP 200", "the answer is not that of an inference server")
        served = {"batch_size": rows, "compute_infer_us": stages[2] * 1e6} if stages else {}
        outputs = parse_tensors(body["outputs"], content[length:])
        return [Answer(body.get("model_version", ""), outputs, body.get("parameters", {}), served, 0)]

    async def _generate(self, request: Request, config: Config) -> list[Answer]:
        """Only `generate_stream` serves decoupled models over HTTP. Its outputs are flat."""
        try:
            inputs = {tensor.name: _nested(tensor_as_list(tensor)["data"], tensor.shape) for tensor in request.inputs}
        except InferenceError:
            raise Failure("HTTP 400", "a decoupled model takes bytes that are not UTF-8 only over NATS") from None
        content = dump_json(inputs | {"parameters": request.parameters})
        route, datatypes = f"{self._route}/generate_stream", {t["name"]: t["data_type"] for t in config["output"]}
        _, _, pieces = await self._exchange(self._message("POST", route, content, *self._timeout))
        answers: list[Answer] = []
        for event in (load_json(line[6:]) for line in b"".join(pieces).split(b"\n") if line.startswith(b"data: ")):
            if not event.pop("model_name", None):
                # The status has been sent by then, so an instance's death looks like any other error.
                raise Failure("stream", str(event.get("error")), is_from_instance=True)
            given = {name: event.pop(name) for name in datatypes if name in event}
            lists = {name: value if type(value) is list else [value] for name, value in given.items()}
            outputs = [make_tensor(name, datatype_of(datatypes[name]), [len(v)], v) for name, v in lists.items()]
            answers.append(Answer(event.pop("model_version"), outputs, event, {}, 0))
        return answers

    async def stream(self, encoded: bytes) -> Served:
        raise StartError("the model is decoupled, and HTTP's infer gives one answer; use --protocol grpc or nats")

    async def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _message(self, method: str, route: str, body: bytes = b"", *headers: str) -> bytes:
        start = f"{method} {self._target.path}{route} HTTP/1.1"
        return "\r\n".join([start, *self._headers, *headers, f"Content-Length: {len(body)}", "", ""]).encode() + body

    async def ask(self, method: str, route: str, needed_field: str) -> Body:
        _, _, body = await self._exchange(self._message(method, route))
        if needed_field not in (answer := _as_object(body)):
            raise Failure("HTTP 200", f"the answer to {route} is not that of an inference server")
        return answer

    async def _exchange(self, message: bytes) -> _Response:
        while self._idle and not self._idle[-1].is_open:
            self._idle.pop()
        connection = self._idle.pop() if self._idle else await self._connect()
        try:
            status, headers, body = response = await connection.send(message)
        except asyncio.CancelledError:
            # That is how an HTTP caller cancels.
            connection.close()
            raise
        self._idle.append(connection)
        if status != 200:
            cause, wait = str(_as_object(body).get("error", "with no cause given")), headers.get(b"retry-after", b"")
            raise Failure(
                f"HTTP {status}", cause, float(wait) if wait.isdigit() else 0, b"inferfleet-instance" in headers
            )
        return response

    async def _connect(self) -> _Connection:
        try:
            loop = asyncio.get_running_loop()
            _, connection = await loop.create_connection(
                _Connection, self._target.host, self._target.port, ssl=self._tls
            )
        except ConnectionRefusedError:
            raise Failure("connection", "refused; is a server listening there?") from None
        except (OSError, UnicodeError) as error:
            raise Failure("connection", getattr(error, "strerror", None) or str(error) or "closed at once") from None
        if not connection.is_open:
            raise Failure("connection", "closed at once")
        return connection


def _served(headers: dict[bytes, bytes]) -> Served:
    timing, rows = headers.get(b"server-timing", b""), headers.get(b"inferfleet-batch-size", b"")
    return served_in(timing.decode("latin-1"), rows.decode("latin-1"))


def _nested(values: list[Any], shape: tuple[int, ...]) -> list[Any]:
    for size in reversed(shape[1:]):
        values = [values[start : start + size] for start in range(0, len(values), size or 1)]
    return values


def _as_object(body: list[bytes]) -> Body:
    try:
        value = load_json(b"".join(body))
    except InferenceError:
        return {}
    return value if type(value) is dict else {}

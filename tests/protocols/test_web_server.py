"""The HTTP server alone, with an application that echoes, over real sockets."""

import asyncio
import contextlib
import http.client
import io
import random
from email.utils import parsedate_to_datetime
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from inferfleet.gateway.http.server import heads
from inferfleet.gateway.http.server.listener import Server
from inferfleet.gateway.http.server.request import CutShort
from inferfleet.gateway.options import GatewayOptions
from inferfleet.runtime.process import spawn
from inferfleet.runtime.telemetry.exposition import serve_metrics
from support.ports import free_port
from support.waiting import until


class Echo:
    def __init__(self):
        self.held, self.streamed = [], 0

    def serve(self, http_request):
        if http_request.head.path == "/hold":
            self.held.append(http_request)
        elif http_request.head.path == "/refuse":
            http_request.respond(403, [], b"no")
        elif http_request.body is not None and http_request.head.path not in ("/later", "/stream"):
            http_request.respond(200, [("path", http_request.head.path)], http_request.body)
        else:
            spawn(self._answer(http_request))

    async def _answer(self, http_request):
        if http_request.head.path == "/stream":
            http_request.begin_stream(200, [])
            for _ in range(int(http_request.body)):
                self.streamed += 1
                if not await http_request.stream(bytes(1 << 14)):
                    break
            return http_request.end_stream()
        try:
            if http_request.head.path == "/room" and http_request.body is None:
                room = await http_request.read_into(memoryview(bytearray(http_request.head.length)), len)
                return http_request.respond(200, [], bytes(room))
            http_request.respond(
                200, [], await http_request.read(len) if http_request.body is None else http_request.body
            )
        except CutShort:
            http_request.respond(499, [], b"")


@contextlib.asynccontextmanager
async def serving(**limits):
    app, port, writers = Echo(), free_port(), []
    server = Server(GatewayOptions(http_port=port, **limits), 1 << 24, app.serve, lambda why: ([], why.encode()))

    async def send(data=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writers.append(writer)
        writer.write(data)
        return reader, writer

    async def exchange(data):
        return responses_in(await (await send(data))[0].read())

    await server.start("127.0.0.1", 30)
    try:
        yield SimpleNamespace(app=app, server=server, send=send, exchange=exchange, port=port)
    finally:
        for writer in writers:
            writer.transport.abort()
        await server.stop(1)
    await until(lambda: server.in_flight == len(app.held) and not server.due)


def responses_in(data):
    class Kept(io.BytesIO):
        def close(self):
            pass

    stream, found = Kept(data), []
    while stream.tell() < len(data):
        response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: stream))
        response.begin()
        found.append((response.status, response.read()))
    return found


def post(path, body, *lines):
    return "\r\n".join([f"POST {path} HTTP/1.1", f"Content-Length: {len(body)}", *lines, "", ""]).encode() + body


LAST = post("/", b"last", "Connection: close")
CHUNKED = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize("seed", range(12))
async def test_pipelined_requests_are_answered_in_order_however_their_bytes_are_cut(seed):
    chance = random.Random(seed)
    paths = chance.choices(["/", "/later", "/refuse", "/room"], k=20)
    bodies = [chance.randbytes(chance.choice([0, 5, 3000, 100_000, 700_000])) for _ in paths]
    data = b"".join(chance.choice([b"", b"\r\n"]) + post(*one) for one in zip(paths, bodies, strict=True)) + LAST
    async with serving() as web:
        reader, writer = await web.send()
        reading = spawn(reader.read())
        while data:
            size = chance.choice([1, 2, 7, 40, 5000, 200_000, 1_000_000])
            writer.write(data[:size])
            data = data[size:]
            await asyncio.sleep(0)
        wanted = [(403, b"no") if path == "/refuse" else (200, body) for path, body in zip(paths, bodies, strict=True)]
        assert responses_in(await reading) == [*wanted, (200, b"last")]


@pytest.mark.parametrize(
    ("data", "status", "cause"),
    [
        (b"\x16\x03\x01\x02\x00", 400, "--tls-cert"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400, "not an HTTP/1.1 request"),
        (b"GET / HTTP/1.1\n\n", 400, "CR LF"),
        (post("/", b"x", "Content-Length: 2"), 400, "Content-Length"),
        (post("/", b"x", "Transfer-Encoding: chunked"), 400, "Content-Length"),
        (b"POST / HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400, "Content-Length"),
        (b"POST / HTTP/1.1\r\nContent-Length: " + b"9" * 30 + b"\r\n\r\n", 400, "Content-Length"),
        (CHUNKED.replace(b"chunked", b"gzip, chunked"), 400, "only Transfer-Encoding"),
        (CHUNKED.replace(b"chunked", b"\xa0chunked\r\nConnection: upgrade\r\nUpgrade: h2c"), 400, "only Transfer"),
        (CHUNKED + b"zz\r\n", 400, "chunks are broken"),
        (CHUNKED + b"1;" + b"a" * 1_000_000, 400, "extensions or trailers"),
        (CHUNKED + b"0\r\n" + b"T: t\r\n" * 200_000, 400, "extensions or trailers"),
        (post("/", b"", "X: " + "x" * 2000), 431, "--max-header-bytes"),
        (b"GET /" + b"x" * 1_000_000, 431, "--max-header-bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_cannot_be_framed_is_refused_with_the_cause_and_ends_the_connection(data, status, cause):
    async with serving(max_header_bytes=1024) as web:
        [(found, body)] = await web.exchange(data)
        assert (found, cause in body.decode()) == (status, True), body


async def test_older_and_odder_callers_are_served():
    async with serving() as web:
        assert await web.exchange(b"POST / HTTP/1.0\r\nContent-Length: 002\r\n\r\nhi") == [(200, b"hi")]
        kept = b"POST / HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n"
        upgrade = post("/", b"h2c", "Connection: Upgrade", "Upgrade: h2c")
        assert await web.exchange(kept + upgrade + LAST) == [(200, b""), (200, b"h2c"), (200, b"last")]
        # What follows a body in chunks at once is left for the caller to send again.
        assert await web.exchange(CHUNKED + b"1;a=b\r\nx\r\n1\r\ny\r\n0\r\nT: t\r\n\r\n" + LAST) == [(200, b"xy")]
        head = await (await web.send(b"HEAD /refuse HTTP/1.1\r\nConnection: close\r\n\r\n"))[0].read()
        assert head.endswith(b"content-length: 2\r\n\r\n")


async def test_every_response_has_the_date_at_which_it_was_sent(monkeypatch):
    requests = [post(path, b"1", "Connection: close") for path in ("/", "/later", "/refuse", "/stream")]
    requests += [b"HEAD / HTTP/1.0\r\n\r\n", b"\x16 is no request"]
    async with serving() as web:
        for second, request in enumerate(requests):
            monkeypatch.setattr(heads, "time", SimpleNamespace(time=lambda now=86_400.9 + second: now))
            head = (await (await web.send(request))[0].read()).partition(b"\r\n\r\n")[0]
            dates = [line for line in head.split(b"\r\n") if line.startswith(b"date:")]
            assert dates == [b"date: Fri, 02 Jan 1970 00:00:0%d GMT" % second]


@pytest.mark.parametrize(("method", "status"), [("GET", 200), ("POST", 501)])
def test_the_metrics_port_gives_the_date(method, status):
    serve_metrics("127.0.0.1", port := free_port(), CollectorRegistry())
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, "/metrics")
        response = connection.getresponse()
        assert (response.status, parsedate_to_datetime(response.headers["date"]).tzname()) == (status, "UTC")


async def test_a_callers_text_cannot_add_a_header():
    async with serving() as web:
        response = await (await web.send(post("/a%0d%0aevil:%20%C3%A9", b"", "Connection: close")))[0].read()
        assert b"path: /a%0D%0Aevil: %C3%A9\r\n" in response


async def test_a_body_is_asked_for_only_if_it_is_wanted():
    async with serving() as web:
        reader, writer = await web.send(post("/", b"body", "Expect: 100-continue")[:-4])
        assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        writer.write(b"body" + post("/refuse", b"body", "Expect: 100-continue")[:-4])
        assert responses_in(await reader.read()) == [(200, b"body"), (403, b"no")]


@pytest.mark.parametrize("data", [b"POST / HT", post("/", b"body")[:-1], post("/", bytes(99_999))[:-1], CHUNKED])
async def test_a_request_that_stalls_is_given_up(data):
    async with serving(body_timeout=0.1) as web:
        [(status, body)] = await web.exchange(data)
        assert status == 408 and b"--body-timeout" in body


async def test_a_drip_does_not_keep_a_request_alive():
    async with serving(body_timeout=0.2) as web:
        reader, writer = await web.send(post("/", bytes(1 << 20))[: -1 << 20])
        reading = spawn(reader.read())
        while not (await asyncio.wait([reading], timeout=0.01))[0]:
            writer.write(b"x")
        assert responses_in(reading.result())[0][0] == 408


async def test_connections_past_the_limit_are_told_so_until_an_idle_one_can_make_room():
    async with serving(max_connections=2, body_timeout=3600) as web:
        await web.send(post("/hold", b""))
        idle, _ = await web.send()
        [(status, body)] = await web.exchange(LAST)
        assert status == 503 and b"--max-connections" in body
        web.server.patience = 0.01
        while await web.exchange(LAST) != [(200, b"last")]:
            await asyncio.sleep(0.02)
        assert await idle.read() == b"" and not web.app.held[0].has_left


async def test_a_departure_shows_at_once():
    async with serving() as web:
        _, writer = await web.send(post("/hold", b""))
        await until(lambda: web.app.held)
        web.app.held[0].when_left((left := asyncio.Event()).set)
        writer.close()
        await left.wait()


async def test_a_stream_waits_for_its_reader_and_arrives_whole():
    async with serving() as web:
        reader, _ = await web.send(post("/stream", b"2000", "Connection: close"))
        await until(lambda: web.app.streamed)
        assert web.app.streamed < 2000
        assert responses_in(await reader.read()) == [(200, bytes(2000 << 14))]

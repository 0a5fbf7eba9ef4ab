"""Why the gateway has its own HTTP server: echo servers that report disconnects and can stream, run in turn."""

import asyncio
import contextlib
import sys

import servers
from load import describe, requests_per_second

from inferfleet.cli.up.fleet import free_port
from inferfleet.gateway.http.server.listener import Server as OurServer
from inferfleet.gateway.options import GatewayOptions
from inferfleet.runtime.process import keep_freed_memory

ROUNDS = 5
OTHERS = ("granian", "aiohttp", "uvicorn")
WORK = {"small, 64 connections": (150, 64), "small, one caller": (150, 1), "602 KB, 16 connections": (602_112, 16)}


async def rsgi(scope, protocol):
    protocol.response_bytes(200, [], (await protocol())[:150])


async def asgi(scope, receive, send):
    messages = [await receive()]
    while messages[-1].get("more_body"):
        messages.append(await receive())
    body = b"".join(message.get("body", b"") for message in messages)[:150]
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
    await send({"type": "http.response.body", "body": body})


def ours(http_request):
    if http_request.body is None:
        http_request.read(len).add_done_callback(
            lambda body: body.exception() or http_request.respond(200, [], body.result()[:150])
        )
    else:
        http_request.respond(200, [], http_request.body[:150])


async def serve(name, port):
    keep_freed_memory(32 << 20)
    if name == "ours":
        await OurServer(GatewayOptions(http_port=port), 1 << 30, ours, lambda _: ([], b"")).start("127.0.0.1", 30)
        await asyncio.Event().wait()
    elif name == "granian":
        from granian.server.embed import Server

        await Server(rsgi, port=port, http="1", websockets=False, backpressure=1024).serve()
    elif name == "uvicorn":
        import uvicorn

        await uvicorn.Server(uvicorn.Config(asgi, port=port, lifespan="off", access_log=False)).serve()
    else:
        from aiohttp import web

        async def handle(request):
            return web.Response(body=(await request.content.read())[:150])

        server = web.Server(handle, access_log=None, handler_cancellation=True)
        await (await asyncio.get_running_loop().create_server(server, "127.0.0.1", port)).serve_forever()


def main():
    with contextlib.ExitStack() as stack:
        ports = {name: free_port() for name in ("ours", *OTHERS)}
        urls = {
            n: stack.enter_context(servers.running([sys.executable, __file__, n, p], p)).url for n, p in ports.items()
        }
        for work, (size, connections) in WORK.items():
            runs = [
                {name: requests_per_second(url, bytes(size), connections, 1) for name, url in urls.items()}
                for _ in range(ROUNDS)
            ]
            for name in OTHERS:
                print(f"{work:24} {name} {describe([run[name] / run['ours'] for run in runs])} of ours")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        import uvloop

        uvloop.run(serve(sys.argv[1], int(sys.argv[2])))
    else:
        main()

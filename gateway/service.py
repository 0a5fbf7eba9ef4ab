"""The gateway: an HTTP server and a forwarder of NATS calls, on one connection to the fleet."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
import time
from dataclasses import dataclass

from granian.constants import HTTPModes, Interfaces
from granian.log import LogLevels
from granian.server.embed import Server
from nats.aio.msg import Msg

from ..runtime.logs import log
from ..runtime.process import require_free_port, spawn
from ..runtime.role import Role
from ..runtime.settings import Settings
from ..schemas.errors import Code, InferenceError
from ..schemas.messages import dump_json, failure_body
from ..schemas.names import is_reply_subject
from .calls import CallForwarder
from .core import Core
from .http import HttpApp

_MOST_CONNECTIONS = 32_768


def _listener_on(port: int) -> socket.socket | None:
    """A copy of this process's own."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                found = socket.socket(fileno=os.dup(int(name)))
                if found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) and found.getsockname()[1:2] == (port,):
                    return found
                found.close()
    return None


@dataclass(frozen=True)
class GatewayOptions:
    http_port: int
    # 0 serves no gRPC.
    grpc_port: int
    allow_client_shm: bool
    strict_readiness: bool
    drain_timeout: float


class Gateway:
    def __init__(self, settings: Settings, options: GatewayOptions) -> None:
        http_port = options.http_port
        # Granian shares a port with whoever else allows it, which would mix two fleets without a word.
        require_free_port(settings.host, http_port, "--http-port")
        self._role = Role(settings, "gateway")
        self._core = Core(self._role, options.strict_readiness)
        self._calls = CallForwarder(self._role)
        self._app = HttpApp(self._core, settings)
        self._server = Server(
            self._app,
            address=settings.host if ":" in settings.host else socket.gethostbyname(settings.host),
            port=http_port,
            interface=Interfaces.RSGI,
            http=HTTPModes.http1,
            websockets=False,
            backlog=4096,
            backpressure=_MOST_CONNECTIONS,
            log_dictconfig={"loggers": {"_granian": {"level": logging.ERROR, "propagate": True}}},
            log_level=LogLevels.error,
        )
        self._serving: asyncio.Task[None] | None = None
        self._drain_seconds, self._stall_seconds = options.drain_timeout, settings.stall_timeout
        self._port, self._address = http_port, f"{settings.host}:{http_port}"

    async def run(self) -> None:
        # Listening comes first, so that health checks can say what the gateway is waiting for.
        self._serving = asyncio.ensure_future(self._server.serve())
        if sys.platform == "linux":
            spawn(self._drop_stalled_readers())
        await self._role.join()
        await self._core.producer.start()
        await self._core.doors.start(self._role.bus)
        await self._calls.start()
        await self._role.bus.subscribe(self._role.bus.names.queues, self._hear_question, queue="gateways")
        self._core.refusal = None
        log.info("gateway is ready", http=self._address)
        await asyncio.shield(self._serving)
        raise RuntimeError("the HTTP server stopped")

    async def _drop_stalled_readers(self) -> None:
        """A response stays in memory until it is read. Granian has no setting for this, nor shows its socket."""
        while not (listener := _listener_on(self._port)):
            await asyncio.sleep(0.01)
        with listener:
            # Connections inherit it.
            listener.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(int(self._stall_seconds * 1000), 1 << 30)
            )

    def _hear_question(self, message: Msg) -> None:
        async def answer() -> None:
            try:
                body = await self._core.queues()
            except InferenceError as error:
                body = failure_body("", error)
            self._role.bus.send(message.reply, dump_json(body))

        if is_reply_subject(message.reply, self._role.settings.reply_prefix):
            spawn(answer())

    async def stop(self) -> None:
        self._core.refusal = "the gateway is stopping"
        await self._calls.stop()
        deadline = time.monotonic() + self._drain_seconds
        while self._app.in_flight and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        self._core.producer.cancel_all(InferenceError(Code.UNAVAILABLE, "the gateway stopped before the answer came"))
        self._server.stop()
        if self._serving:
            await asyncio.wait([self._serving], timeout=2)
        await self._role.leave()

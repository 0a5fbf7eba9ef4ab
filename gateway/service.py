"""The gateway: an HTTP server and a forwarder of NATS calls, on one connection to the fleet."""

import asyncio
import logging
import socket
import time

from granian.constants import HTTPModes, Interfaces
from granian.log import LogLevels
from granian.server.embed import Server

from ..runtime.logs import log
from ..runtime.process import require_free_port
from ..runtime.role import Role
from ..runtime.settings import Settings
from .calls import CallForwarder
from .core import Core
from .http import HttpApp

_MOST_CONNECTIONS = 16_384


class Gateway:
    def __init__(self, settings: Settings, http_port: int, strict_readiness: bool, drain_seconds: float) -> None:
        # Granian shares a port with whoever else allows it, which would mix two fleets without a word.
        require_free_port(settings.host, http_port, "--http-port")
        self._role = Role(settings, "gateway")
        self._core = Core(self._role, strict_readiness)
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
        self._drain_seconds = drain_seconds
        self._address = f"{settings.host}:{http_port}"

    async def run(self) -> None:
        # Listening comes first, so that health checks can say what the gateway is waiting for.
        self._serving = asyncio.ensure_future(self._server.serve())
        await self._role.join()
        await self._core.producer.start()
        await CallForwarder(self._role).start()
        self._core.is_accepting = True
        log.info("gateway is ready", http=self._address)
        await asyncio.shield(self._serving)
        raise RuntimeError("the HTTP server stopped")

    async def stop(self) -> None:
        self._core.is_accepting = False
        deadline = time.monotonic() + self._drain_seconds
        while self._app.in_flight and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        self._core.producer.cancel_all()
        self._server.stop()
        if self._serving:
            await asyncio.wait([self._serving], timeout=2)
        await self._role.leave()

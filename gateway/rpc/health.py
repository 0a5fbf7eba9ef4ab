"""The standard health service. As in Triton, every service name stands for the server's readiness."""

import asyncio
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from ..core import Core
from .methods import passes


class Health:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._watchers: set[asyncio.Event] = set()
        self._is_stopping = False

    def handler(self) -> Any:
        coding = (HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString)
        methods = {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *coding),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *coding),
        }
        return grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)

    def look_again(self) -> None:
        for watcher in self._watchers:
            watcher.set()

    def stop(self) -> None:
        self._is_stopping = True
        self.look_again()

    def _status(self) -> HealthCheckResponse:
        return HealthCheckResponse(status="SERVING" if passes(self._core.require_ready) else "NOT_SERVING")

    async def _check(self, _request: Any, _context: Any) -> HealthCheckResponse:
        return self._status()

    async def _watch(self, _request: Any, context: Any) -> None:
        changed, told = asyncio.Event(), None
        self._watchers.add(changed)
        try:
            while True:
                changed.clear()
                is_last = self._is_stopping
                if (status := self._status()) != told:
                    await context.write(told := status)
                if is_last:
                    return
                await changed.wait()
        finally:
            self._watchers.discard(changed)

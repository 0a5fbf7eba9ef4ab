"""The standard health service. As in Triton, every service name stands for the server's readiness."""

import asyncio

from ...schemas.wire.tensor import Buffer
from ..core import Core
from .call import Call, Method
from .methods import passes

# Each is a whole HealthCheckResponse.
_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"


class Health:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._watchers: set[asyncio.Event] = set()
        self._is_stopping = False

    def methods(self) -> dict[str, Method]:
        service = "/grpc.health.v1.Health"
        return {f"{service}/Check": Method(self._check), f"{service}/Watch": Method(self._watch)}

    def look_again(self) -> None:
        for watcher in self._watchers:
            watcher.set()

    def stop(self) -> None:
        self._is_stopping = True
        self.look_again()

    def _status(self) -> bytes:
        return _SERVING if passes(self._core.require_ready) else _NOT_SERVING

    def _check(self, call: Call, _request: Buffer) -> None:
        call.answer([self._status()])

    def _watch(self, call: Call, _request: Buffer) -> None:
        # Waiting for a change is no work, so its caller is not pinged.
        call.is_working = False
        call.run(self._tell_changes)

    async def _tell_changes(self, call: Call) -> None:
        changed, told = asyncio.Event(), None
        self._watchers.add(changed)
        try:
            while True:
                changed.clear()
                is_last = self._is_stopping
                if (status := self._status()) != told:
                    await call.write([told := status])
                if is_last:
                    call.finish()
                    return
                await changed.wait()
        finally:
            self._watchers.discard(changed)

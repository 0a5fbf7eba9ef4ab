"""The gRPC server's methods, on the gateway's event loop."""

import functools
from typing import Any

from google.protobuf import json_format

from ...runtime.role import Role
from ...schemas.errors import Code, InferenceError
from ...schemas.wire.tensor import Buffer
from ..budget import Claim
from ..control import Control
from ..core import Core
from . import codec, methods
from .call import Call, Method
from .health import Health
from .incoming import Forms
from .listener import Listener
from .messages import pb
from .stream import InferStream
from .unary import Unary

_SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_REFLECTION = "ServerReflection/ServerReflectionInfo"
# A task, and the message once it is parsed.
_BYTES_EACH = 16 << 10


class RpcServer:
    def __init__(self, role: Role, core: Core, control: Control, port: int) -> None:
        self._core, self._control = core, control
        self._host, self._port = role.settings.host, port
        self._streams: set[InferStream] = set()
        self._reflections: set[Call] = set()
        self._forms: Forms = {}
        self._is_draining = False
        self._health = Health(core)
        role.catalog.on_change.append(self._health.look_again)
        role.catalog.on_heartbeat.append(self._health.look_again)
        by_name = {method.name: Method(functools.partial(self._manage, method)) for method in _SERVICE.methods}
        by_name["ModelInfer"] = Method(functools.partial(Unary, core, self._forms))
        by_name["ModelStreamInfer"] = Method(converse=self._stream)
        by_path = {f"/{_SERVICE.full_name}/{name}": method for name, method in by_name.items()}
        for version in "v1", "v1alpha":
            by_path[f"/grpc.reflection.{version}.{_REFLECTION}"] = Method(converse=self._reflect)
        self.listener = Listener(core, by_path | self._health.methods())

    @property
    def in_flight(self) -> int:
        return sum(len(channel.calls) for channel in self.listener.connections)

    async def start(self) -> None:
        await self.listener.start(self._host, self._port)

    def note_readiness(self) -> None:
        self._health.look_again()

    def drain(self) -> None:
        """Starts to shut down. Streams end once they have answered what they have read."""
        self._is_draining = True
        self.listener.drain()
        self._health.stop()
        for stream in self._streams:
            stream.drain()
        # Clients keep these open for as long as they run.
        for call in list(self._reflections):
            call.fail(InferenceError(Code.UNAVAILABLE, "the gateway is stopping"))

    async def stop(self, seconds: float) -> None:
        await self.listener.stop(seconds)

    async def _stream(self, call: Call) -> None:
        self._streams.add(stream := InferStream(self._core, self._forms, call))
        if self._is_draining:
            stream.drain()
        try:
            error = await stream.run()
        finally:
            self._streams.discard(stream)
        call.fail(error) if error else call.finish()

    async def _reflect(self, call: Call) -> None:
        from .reflection import reflect  # A gateway that is never asked saves the time and the memory.

        self._reflections.add(call)
        try:
            await reflect(call, self._core.settings.limits)
        finally:
            self._reflections.discard(call)

    def _manage(self, method: Any, call: Call, data: Buffer) -> None:
        async def answer(_: Call) -> None:
            claim = Claim("", call.metadata.grant.tenant)
            try:
                self._core.budget.grow(claim, _BYTES_EACH + len(data))
                request = codec.parse(getattr(pb, method.input_type.name), data, self._core.settings.limits)
                fields = await methods.answer(self._core, self._control, method.name, request, call.metadata.grant)
            finally:
                self._core.budget.release(claim)
            response = json_format.ParseDict(fields, getattr(pb, method.output_type.name)(), ignore_unknown_fields=True)
            call.answer([response.SerializeToString()])

        call.run(answer)

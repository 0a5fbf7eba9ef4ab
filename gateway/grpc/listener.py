"""Listens, decides from its headers whether a call may start, and keeps what spans connections."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Mapping

from ...runtime.alarm import Alarm
from ...runtime.logs import Throttle, log
from ...schemas.errors import Code, InferenceError, invalid, quoted
from ..core import Core
from ..forwarding import Forwarding
from ..grants import KEYLESS
from ..http.server.listening import Listening, listening_socket
from ..keys import invalid_key, right_of_method
from .call import Method
from .channel import LOOK_SECONDS, Channel
from .http2.frames import LARGEST, Reason
from .metadata import Metadata, custom_metadata, refusal, seconds_in

_CONTENT_TYPES = (b"application/grpc", b"application/grpc+proto")
_INFERENCE = ("/ModelInfer", "/ModelStreamInfer")
# Of a message to a method that needs no key, which must not be a way to fill the gateway's memory.
_MOST_OPEN_BYTES = 1024


class Listener(Listening[Channel]):
    def __init__(self, core: Core, methods: Mapping[str, Method]) -> None:
        """`methods` are by path, as in /package.Service/Method."""
        super().__init__(core.options, "h2", lambda: Channel(self))
        self.core, self.methods = core, methods
        self._most_message_bytes = min(core.settings.max_request_bytes, LARGEST)
        self._watched: set[Channel] = set()
        self._is_looking = False
        self._throttle = Throttle()
        self._rights = {path.encode(): (path, right_of_method(path.rpartition("/")[2])) for path in methods}
        pattern = core.options.grpc_header_forward_pattern
        self._forwarding = Forwarding(pattern, "grpc", core.keys) if pattern else None
        self._next_look, self._may_evict_at = Alarm(self._look), 0.0
        core.keys.on_change.append(self._follow_keys)

    async def start(self, host: str, port: int) -> None:
        await self._listen(listening_socket(host, port, self.core.settings.stall_timeout, keeps_alive=True))

    def drain(self) -> None:
        """Asks every caller to leave. New connections are still taken, so that health checks can say why."""
        for channel in self.connections:
            channel.ask_to_leave()

    async def stop(self, seconds: float) -> None:
        """Stops listening, and gives calls `seconds` to end and their responses to leave."""
        if self._server:
            self._server.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.connections:
                    for channel in [channel for channel in self.connections if not channel.calls]:
                        channel.close(Reason.NO_ERROR, "the gateway is stopping")
                    await asyncio.sleep(0.005)

    def interpret(self, fields: dict[bytes, bytes] | None) -> Metadata:
        if fields is None:
            message = f"the metadata is over the limit of {self.core.options.max_header_bytes} bytes"
            return refusal(InferenceError(Code.RESOURCE_EXHAUSTED, f"{message} (--max-header-bytes)"))
        if fields[b":method"] != b"POST":
            return refusal(invalid("this port speaks gRPC, whose calls are POSTs"), 405)
        if fields.get(b"content-type", b"").partition(b";")[0] not in _CONTENT_TYPES:
            return refusal(invalid("this port speaks gRPC, whose content-type is application/grpc"), 415)
        if (known := self._rights.get(fields[b":path"])) is None:
            name = quoted(fields[b":path"].decode("latin-1"))
            return refusal(InferenceError(Code.UNIMPLEMENTED, f"there is no method {name}"))
        metadata = Metadata(known[0], self._most_message_bytes if known[1] else _MOST_OPEN_BYTES)
        try:
            authorization = ""
            if self.core.keys.is_on:
                authorization = fields.get(b"authorization", b"").decode("latin-1")
                metadata.grant = self.core.keys.require(authorization, known[1])
            if self._forwarding and metadata.method.endswith(_INFERENCE):
                given = metadata.forwarded = self._forwarding.parameters(custom_metadata(fields), authorization)
                metadata.forwarded_bytes = sum(map(sys.getsizeof, (given, *given, *given.values())))
        except InferenceError as error:
            return refusal(error)
        if (timeout := fields.get(b"grpc-timeout")) is not None:
            metadata.timeout = seconds_in(timeout)
            if metadata.timeout is None:
                return refusal(invalid(f"grpc-timeout must be a number and a unit, not {quoted(timeout)}"))
        # A call keeps these, so they are kept short.
        if encoding := fields.get(b"grpc-encoding"):
            metadata.encoding = encoding[:32].decode("latin-1")
        if traceparent := fields.get(b"traceparent"):
            state = fields.get(b"tracestate", b"")[:1024].decode("latin-1")
            metadata.trace = {"traceparent": traceparent[:128].decode("latin-1"), "tracestate": state}
        metadata.has_triton_grpc_error = fields.get(b"triton_grpc_error") == b"true"
        return metadata

    def _follow_keys(self) -> None:
        """Gives open streams their keys' new limits, and ends those whose key is gone or is now another tenant's."""
        for channel in list(self.connections):
            channel.connection.forget_heads()
            for call in channel.calls:
                metadata = call.metadata
                if metadata.grant is KEYLESS or not self.methods[metadata.method].converse:
                    continue
                if (grant := self.core.keys.by_id.get(metadata.grant.id)) and grant.tenant == metadata.grant.tenant:
                    metadata.grant = grant
                else:
                    call.fail(invalid_key())

    def admit(self, channel: Channel) -> None:
        if self._admit_if_room(channel):
            return
        # A client that is greeted and then told why connects again at once. One that is not backs off.
        channel.transport.abort()
        if self._throttle.allows("full"):
            most = self._most_connections
            log.warning("gRPC connections are refused: the gateway is at --max-connections", connections=most)

    def forget(self, channel: Channel) -> None:
        self.connections.discard(channel)
        self._watched.discard(channel)

    def watch(self, channel: Channel) -> None:
        self._watched.add(channel)
        if not self._is_looking:
            self._is_looking = True
            self._next_look.set(time.monotonic() + LOOK_SECONDS)

    def evict_the_idle(self) -> None:
        if (now := time.monotonic()) < self._may_evict_at:
            return
        self._may_evict_at, idle_before = now + LOOK_SECONDS, now - self.core.options.body_timeout
        for channel in [
            channel for channel in self.connections if channel.heard_at < idle_before and not channel.calls
        ]:
            self.connections.discard(channel)
            channel.close(Reason.NO_ERROR, "the connection is idle, and the gateway is at --max-connections")

    def _look(self) -> None:
        now, channels = time.monotonic(), list(self._watched)
        self._watched.clear()
        self._is_looking = False
        for channel in channels:
            if channel.needs_watching(now):
                self.watch(channel)

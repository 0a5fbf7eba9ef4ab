"""The gateway's gRPC transport with small methods of its own and no fleet, and a caller that writes bare frames."""

import asyncio
import struct
from types import SimpleNamespace
from typing import NamedTuple
from urllib.parse import unquote

import hpack

from inferfleet.gateway.budget import Budget
from inferfleet.gateway.grpc.call import Method
from inferfleet.gateway.grpc.channel import Channel
from inferfleet.gateway.grpc.http2 import frames
from inferfleet.gateway.grpc.http2.frames import DATA, END_HEADERS, END_STREAM, HEADERS, frame
from inferfleet.gateway.grpc.listener import Listener
from inferfleet.gateway.keys import Keys
from inferfleet.gateway.options import GatewayOptions
from inferfleet.runtime.settings import Settings
from inferfleet.schemas.errors import Code, InferenceError

GREETING = frames.PREFACE + frame(frames.SETTINGS, 0, 0)


def headers_for(method="Echo", **metadata):
    fields = [(":method", "POST"), (":scheme", "http"), (":path", f"/test/{method}"), (":authority", "here")]
    fields += [("content-type", "application/grpc"), ("te", "trailers")]
    return fields + [(name.replace("_", "-"), value) for name, value in metadata.items()]


def message(content=b"", is_compressed=False, size=None):
    return struct.pack(">BI", is_compressed, len(content) if size is None else size) + content


def opening(stream_id=1, fields=None, flags=END_HEADERS):
    """Its block refers to no earlier one."""
    return frame(HEADERS, flags, stream_id, hpack.Encoder().encode(fields or headers_for()))


def whole_call(stream_id=1, content=b"hello", method="Echo"):
    return opening(stream_id, headers_for(method)) + frame(DATA, END_STREAM, stream_id, message(content))


def setting(name, value):
    return frame(frames.SETTINGS, 0, 0, frames.SETTING.pack(frames.Setting[name], value))


def number(kind, stream_id, value):
    return frame(kind, 0, stream_id, frames.WORD.pack(value))


class Service:
    """`Echo` and `EchoAll` answer with what they are sent, `Fill` with that many zeros, and `Wait` never."""

    def __init__(self, keys=None, settings=None, **options):
        self.waiting, self.cancelled, self.faults = set(), 0, []
        settings = Settings(**settings or {})
        self.core = SimpleNamespace(
            settings=settings,
            options=GatewayOptions(**options),
            keys=Keys(keys or {}),
            budget=Budget(settings.max_buffered_bytes),
            unexpected=self._note_fault,
        )
        methods = {
            "Echo": Method(lambda call, data: call.answer([data])),
            "Fill": Method(lambda call, data: call.answer([bytes(int(data))])),
            "Wait": Method(self._wait),
            "EchoAll": Method(converse=self._echo_all),
        }
        # The rights that these names need are those of the real methods.
        methods |= dict.fromkeys(("ModelInfer", "ServerLive"), methods["Echo"])
        self.listener = Listener(self.core, {f"/test/{name}": method for name, method in methods.items()})

    @property
    def claimed_bytes(self):
        return self.core.settings.max_buffered_bytes - self.core.budget._free

    def _note_fault(self, error, _path):
        self.faults.append(error)
        return InferenceError(Code.INTERNAL, repr(error))

    def _wait(self, call, _data):
        def cancel():
            self.waiting.remove(call)
            self.cancelled += 1

        self.waiting.add(call)
        call.cancel = cancel

    async def _echo_all(self, call):
        while (data := await call.read()) is not None:
            await call.write([data])
        call.finish()


class Wire(asyncio.Transport):
    """A connection in memory."""

    def __init__(self, service):
        super().__init__()
        self.written, self.is_ended, self.is_read = bytearray(), False, True
        self.link = Channel(service.listener)
        self.link.connection_made(self)

    async def send(self, *reads):
        """Returns what has been written once nothing more is."""
        for data in reads:
            self.link.data_received(data)
        quiet_iterations = 0
        while quiet_iterations < 5:
            before = len(self.written)
            await asyncio.sleep(0)
            quiet_iterations = (quiet_iterations + 1) * (len(self.written) == before)
        written, self.written = bytes(self.written), bytearray()
        return written

    def write(self, data):
        assert not self.is_ended
        self.written += data

    def is_closing(self):
        return False

    def can_write_eof(self):
        return True

    def write_eof(self):
        self.is_ended = True

    def pause_reading(self):
        self.is_read = False

    def resume_reading(self):
        self.is_read = True

    def abort(self):
        self.is_ended = True


class Frame(NamedTuple):
    kind: int
    flags: int
    stream_id: int
    payload: bytes


def frames_in(data):
    """Those that are whole."""
    at = 0
    while at + 9 <= len(data):
        word, flags, stream_id = frames.HEAD.unpack_from(data, at)
        start, at = at + 9, at + 9 + (word >> 8)
        if at <= len(data):
            yield Frame(word & 0xFF, flags, stream_id, bytes(data[start:at]))


def endings_in(data):
    """How each stream first ended, with the connection as 0: a status and its message, or a reset's reason."""
    endings = {}
    for kind, flags, stream_id, payload in frames_in(data):
        if kind == frames.GOAWAY:
            endings[0] = f"{frames.Reason(payload[7]).name} {payload[8:].decode()}"
        elif kind == frames.RST_STREAM:
            endings.setdefault(stream_id, frames.Reason(payload[3]).name)
        elif kind == HEADERS and flags & END_STREAM:
            fields = dict(hpack.Decoder().decode(payload))
            endings[stream_id] = f"{fields['grpc-status']} {unquote(fields.get('grpc-message', ''))}".strip()
    return endings

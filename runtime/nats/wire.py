"""Subclasses nats-py's client with a fast path for messages.

Its own way takes two tasks and a queue for each message in, and a task for each one out, which costs more than a
small model does. Here they are handled as their bytes arrive, and written once per iteration of the loop. All else
is still nats-py's: connecting, TLS, pings, clusters, requests and websockets.
"""

import asyncio
import contextlib
import re
import secrets
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct
from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.aio.transport import TcpTransport

from ..process import spawn

# Where the broker says who sent a message from another account.
SENDER_HEADER = "Nats-Request-Info"
T = TypeVar("T")

# Subject, subscription, reply, the size of the headers, and the size in all. A subject may hold any other byte.
_match_plain = re.compile(rb"MSG ([^ ]+) (\d+) +(?:([^ \r]+) )?()(\d+)\r\n").match
_match_with_headers = re.compile(rb"HMSG ([^ ]+) (\d+) +(?:([^ \r]+) )?(\d+) (\d+)\r\n").match
_match_status = re.compile(rb"NATS/1\.0 (4\d\d) ([ -~]*)").match
# A connection that has just broken is reported by its reader.
_unless_broken = contextlib.suppress(RuntimeError, OSError)


class Message(Struct, gc=False):
    subject: str
    reply: str
    data: bytes
    headers: dict[str, str] | None


def as_message(theirs: Msg) -> Message:
    return Message(theirs.subject, theirs.reply, theirs.data, theirs.headers)


def handle_each(handle: Callable[[T], object], messages: Iterable[T]) -> None:
    """Handles messages one by one. An exception costs only its own message, and is raised after the last."""
    failure = None
    for message in messages:
        try:
            handle(message)
        except Exception as error:
            failure = error
    if failure:
        raise failure


def _at_once(work: Any) -> Any:
    """Runs a coroutine that never waits, and returns its result."""
    try:
        work.send(None)
    except StopIteration as end:
        return end.value
    raise RuntimeError("nats-py waited where it does not with pending_size=0")


class _Unguessable:
    """Names the replies to requests. nats-py's own names count up, and a ticket's holder sees some of them."""

    def next(self) -> bytearray:
        # It counts on their having 22 characters.
        return bytearray(secrets.token_hex(11), "ascii")


def _tell_stream_of_tls(transport: Any) -> None:
    """Marks the stream as TLS. nats-py upgrades it without saying so, and asyncio would log a warning at its end."""

    async def connect_tls(*arguments: Any, **named: Any) -> None:
        await TcpTransport.connect_tls(transport, *arguments, **named)
        transport._io_writer._protocol._over_ssl = True

    transport.connect_tls = connect_tls


def _write_unless_broken(write: Callable[[Any, Any], object], transport: Any, payload: Any) -> None:
    with _unless_broken:
        write(transport, payload)


class Wire(Client):
    def __init__(self) -> None:
        super().__init__()
        self._nuid = _Unguessable()  # pyright: ignore[reportAttributeAccessIssue]
        self._is_direct = self._write_is_due = False
        # By their numbers: a handler, and whether it hears only one message.
        self._taps: dict[int, tuple[Callable[[Message], None], bool]] = {}

    def hand_over(self, subscription: Subscription, handle: Callable[[list[Message]], None]) -> None:
        """Has `handle` called straight from the socket's reads, with the messages that came one after another.

        The callback stays, for connections with no fast path.
        """
        subscription.handle = handle  # pyright: ignore[reportAttributeAccessIssue]

    def tap(self, subject: str, handle: Callable[[Message], None], *, once: bool = False) -> int:
        """Subscribes until the connection ends, and returns the number for `untap`.

        It has no task and no queue, so a role can have tens of thousands.
        """
        self._sid += 1
        if self.is_connected:
            self._taps[self._sid] = handle, once
            self._command(b"SUB %b %d\r\n" % (subject.encode(), self._sid) + b"UNSUB %d 1\r\n" % self._sid * once)
        return self._sid

    def untap(self, number: int) -> None:
        """What is on its way is dropped."""
        if self._taps.pop(number, None) and self.is_connected:
            self._command(b"UNSUB %d\r\n" % number)

    def _command(self, command: bytes) -> None:
        _at_once(self._send_command(command))
        if self._flush_queue and self._flush_queue.empty():
            _at_once(self._flush_pending())

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        if sid not in self._taps:
            return await super()._process_msg(sid, subject, reply, data, headers)
        handle, once = self._taps[sid]
        if once:
            del self._taps[sid]
        try:
            handle(as_message(self._build_message(sid, subject, reply, data, await self._process_headers(headers))))
        except Exception as error:
            await self._error_cb(error)

    def send(self, subject: str, data: bytes = b"", reply: str = "", headers: dict[str, str] | None = None) -> bool:
        if headers or not self._is_direct or self._status != Client.CONNECTED or len(data) > self._max_payload:
            try:
                _at_once(self.publish(subject, data, reply, headers))
            except (errors.OutboundBufferLimitError, errors.ConnectionClosedError):
                return False
            return True
        self._write_soon(b"PUB %b %b %d\r\n%b\r\n" % (subject.encode(), reply.encode(), len(data), data))
        return True

    def send_all(self, messages: list[tuple[str, bytes]]) -> None:
        """Sends each subject its data, which must be within `max_payload`."""
        if messages and self._is_direct and self._status == Client.CONNECTED:
            self._write_soon(b"".join([b"PUB %b %d\r\n%b\r\n" % (to.encode(), len(d), d) for to, d in messages]))
        else:
            for subject, data in messages:
                self.send(subject, data)

    def _write_soon(self, commands: bytes) -> None:
        # nats-py's own buffer, so that subscriptions and messages keep their order.
        self._pending.append(commands)
        self._pending_data_size += len(commands)
        if not self._write_is_due:
            self._write_is_due = True
            self._call_soon(self.write_pending)

    def write_pending(self) -> None:
        self._write_is_due = False
        if self._pending and self._is_direct and self._status == Client.CONNECTED:
            pending, self._pending, self._pending_data_size = self._pending, [], 0
            with _unless_broken:
                self._write(b"".join(pending))

    async def _send_ping(self, future: Any = None) -> None:
        """Writes what is pending before the ping. If the ping overtook it, a flush would prove nothing."""
        self.write_pending()
        await super()._send_ping(future)

    async def _process_connect_init(self) -> None:
        self._taps.clear()
        transport: Any = self._transport
        if is_tcp := isinstance(self._transport, TcpTransport):
            _tell_stream_of_tls(transport)
            # uvloop raises on a write to a connection that has closed, where nats-py counts on asyncio's silence.
            for write in (TcpTransport.write, TcpTransport.writelines):
                setattr(transport, write.__name__, partial(_write_unless_broken, write, transport))
        await super()._process_connect_init()
        self._is_direct = is_tcp
        if self._is_direct:
            self._call_soon, self._write = asyncio.get_running_loop().call_soon, transport._io_writer.transport.write
            reader = transport._io_reader
            early = bytes(reader._buffer)
            reader._buffer.clear()
            reader.feed_data = _Sorter(self, reader.feed_data).feed
            reader.feed_data(early)

    async def _process_err(self, err_msg: str) -> None:
        """Reconnects when the broker revokes the credentials, which may be good again soon. nats-py would close."""
        if "authorization violation" in err_msg or "authentication" in err_msg:
            await self._process_op_err(errors.AuthorizationError())
        else:
            await super()._process_err(err_msg)

    def _build_message(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: Any) -> Msg:
        """Builds a message even if its subject is not UTF-8. Producers can send one, and nats-py would stop reading."""
        return Msg(self, subject.decode(errors="replace"), reply.decode(errors="replace"), data, headers)

    async def _process_headers(self, headers: bytes) -> dict[str, str] | None:
        """Parses headers, where nats-py would stop reading at one that is cut off. A pull's status is read here."""
        if status := _match_status(headers or b""):
            return {"Status": status[1].decode(), "Description": status[2].decode()}
        try:
            parsed = await super()._process_headers(headers) if headers else None
        except (IndexError, UnicodeDecodeError):
            return None
        # The broker appends its header to whatever was sent: perhaps a forged one, and then a line with no end.
        _, is_named, sender = (headers or b"").rpartition(f"{SENDER_HEADER}: ".encode())
        return {**(parsed or {}), SENDER_HEADER: sender.decode(errors="replace").strip()} if is_named else parsed


class _Sorter:
    """Parses one connection's bytes: delivers the messages that have a handler, and passes the rest to nats-py."""

    def __init__(self, wire: Wire, pass_on: Callable[[bytes], None]) -> None:
        self._wire, self._pass_on = wire, pass_on
        self._parts: list[bytes] = []
        self._missing = 0

    def feed(self, data: bytes) -> None:
        if self._parts:
            self._parts.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return
            data, self._parts = b"".join(self._parts), []
        position, size, run, run_of = 0, len(data), [], b""
        handle = None
        while position < size:
            line = _match_plain(data, position) or _match_with_headers(data, position)
            if line:
                subject, sid, reply, header_size, whole_size = line.groups(b"")
                start = line.end()
                end = start + int(whole_size) + 2
            else:
                subject = sid = reply = header_size = b""
                start = end = data.find(b"\n", position) + 1 or size + 1
            if end > size:
                self._parts, self._missing = [data[position:]], end - size
                break
            if sid != run_of:
                self._deliver(handle, run)
                run, run_of, handle = [], sid, getattr(self._wire._subs.get(int(sid or 0)), "handle", None)
            if handle:
                headers = None
                if header_size:
                    headers = _at_once(self._wire._process_headers(data[start : (start := start + int(header_size))]))
                subject, reply = subject.decode("utf-8", "replace"), reply.decode("utf-8", "replace")
                run.append(Message(subject, reply, data[start : end - 2], headers))
            else:
                self._pass_on(data[position:end])
            position = end
        self._deliver(handle, run)

    def _deliver(self, handle: Callable[[list[Message]], None] | None, run: list[Message]) -> None:
        try:
            if handle:
                handle(run)
        except Exception as error:
            spawn(self._wire._error_cb(error))  # pyright: ignore[reportArgumentType]

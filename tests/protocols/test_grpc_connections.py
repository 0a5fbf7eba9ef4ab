"""gRPC's connections on real sockets, with no fleet behind them: keys, TLS, and callers who stall, vanish or crowd."""

import asyncio
import contextlib
import socket
import ssl
import sys
import threading

import grpc
import pytest
import trustme
import uvloop

from inferfleet.gateway.grants import Grant, Right
from inferfleet.gateway.grpc.http2.frames import DATA, LARGEST, PING, WINDOW_UPDATE, frame
from support.http2 import GREETING, Service, endings_in, headers_for, message, number, opening, setting, whole_call
from support.llm.orphan_callers import fall_silent
from support.ports import free_port
from support.waiting import PATIENCE, wait_until

OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
]


class Running(Service):
    """On an event loop and a thread of its own."""

    def __enter__(self):
        self.port, self._loop, self._stack = free_port(), uvloop.new_event_loop(), contextlib.ExitStack()
        self._loop.set_exception_handler(lambda _, context: self.faults.append(context))
        self._loop.run_until_complete(self.listener.start("127.0.0.1", self.port))
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stack.close()
        asyncio.run_coroutine_threadsafe(self.listener.stop(PATIENCE), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        assert (self.faults, self.claimed_bytes, self.listener.connections) == ([], 0, set())

    def connect(self, data=b""):
        link = self._stack.enter_context(socket.create_connection(("127.0.0.1", self.port), PATIENCE))
        link.sendall(data)
        return link

    def channel(self, credentials=None):
        address = f"127.0.0.1:{self.port}"
        return self._stack.enter_context(
            grpc.secure_channel(address, credentials, OPTIONS)
            if credentials
            else grpc.insecure_channel(address, OPTIONS)
        )


def ending(link, stream_id):
    heard = b""
    while stream_id not in endings_in(heard):
        heard += (data := link.recv(1 << 16))
        assert data, endings_in(heard)
    return endings_in(heard)[stream_id]


def status_of(channel, method="Echo", key=None):
    try:
        metadata = [("authorization", f"Bearer {key}")] if key else []
        assert channel.unary_unary(f"/test/{method}")(b"hello", PATIENCE, metadata) == b"hello"
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def test_each_call_on_a_connection_needs_a_key_with_its_right():
    with Running(keys={"low": Grant(Right.INFER, "low"), "high": Grant(Right.MANAGE, "high")}) as service:
        channel = service.channel()
        # Twice, so that header blocks repeat.
        for key, expected in 2 * [
            ("high", ["OK", "OK", "OK"]),
            (None, ["OK", "UNAUTHENTICATED", "UNAUTHENTICATED"]),
            ("low", ["OK", "OK", "PERMISSION_DENIED"]),
            ("wrong", ["OK", "UNAUTHENTICATED", "UNAUTHENTICATED"]),
        ]:
            assert [status_of(channel, method, key) for method in ("ServerLive", "ModelInfer", "Echo")] == expected


def test_tls_offers_h2_checks_callers_certificates_and_carries_large_messages(tmp_path):
    authority = trustme.CA()
    ours, theirs = authority.issue_cert("127.0.0.1"), authority.issue_cert("caller")
    files = {"tls_cert": ours.cert_chain_pems[0], "tls_key": ours.private_key_pem, "tls_client_ca": authority.cert_pem}
    for name, pem in files.items():
        pem.write_to_path(tmp_path / name)
    root, identity = authority.cert_pem.bytes(), (theirs.private_key_pem.bytes(), theirs.cert_chain_pems[0].bytes())
    with Running(**{name: tmp_path / name for name in files}) as service:
        large = bytes(range(256)) * 40_000
        echo = service.channel(grpc.ssl_channel_credentials(root, *identity)).unary_unary("/test/Echo")
        assert echo(large, PATIENCE) == large
        assert status_of(service.channel(grpc.ssl_channel_credentials(root))) == "UNAVAILABLE"
        assert status_of(service.channel()) == "UNAVAILABLE"
        context = ssl.create_default_context(cadata=root.decode())
        theirs.configure_cert(context)
        context.set_alpn_protocols(["http/1.1", "h2"])
        with context.wrap_socket(service.connect(), server_hostname="127.0.0.1") as link:
            link.sendall(GREETING + frame(PING, 0, 0))
            assert (link.selected_alpn_protocol(), ending(link, 0).split()[0]) == ("h2", "FRAME_SIZE_ERROR")


def test_callers_who_stop_sending_or_reading_are_given_up_and_an_idle_stream_is_not():
    with Running(settings={"stall_timeout": 0.3}, body_timeout=0.3) as service:
        half = frame(DATA, 0, 1, message(b"x", size=9))
        idle = service.connect(GREETING + opening(1, headers_for("EchoAll")))
        starts = (b"", GREETING[:9], GREETING + opening()[:12], GREETING + opening(flags=0))
        unfinished = [service.connect(start) for start in starts]
        bodies = [opening(), opening() + half, opening(1, headers_for("EchoAll")) + half]
        stalled = [service.connect(GREETING + body) for body in bodies]
        shut = service.connect(GREETING + setting("INITIAL_WINDOW_SIZE", 0) + whole_call())
        frozen = service.connect(GREETING + whole_call(method="Wait"))
        assert all("--body-timeout" in ending(link, 0) for link in unfinished)
        assert all(ending(link, 1) == "4 the message stopped arriving (--body-timeout)" for link in stalled)
        assert ending(shut, 1) == "CANCEL"
        assert "a ping was not answered" in ending(frozen, 0) and service.cancelled == 1
        idle.sendall(frame(DATA, 1, 1, message()))
        assert ending(idle, 1) == "0"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's TCP_USER_TIMEOUT")
def test_a_caller_who_has_finished_sending_and_never_reads_loses_the_connection():
    with Running(settings={"stall_timeout": 0.5}) as service, socket.socket() as caller:
        # More than the kernel takes, and too little for the transport to say that it is full.
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        caller.connect(("127.0.0.1", service.port))
        [link] = wait_until(lambda: list(service.listener.connections))
        link.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        caller.sendall(GREETING + whole_call(1, b"50000", "Fill"))
        wait_until(lambda: link.transport.get_write_buffer_size() or not service.listener.connections)
        with contextlib.suppress(OSError):
            caller.shutdown(socket.SHUT_WR)
        wait_until(lambda: not service.listener.connections)


def test_a_caller_whose_socket_is_full_loses_the_connection():
    with Running(settings={"stall_timeout": 0.3}) as service:
        wide = setting("INITIAL_WINDOW_SIZE", LARGEST) + number(WINDOW_UPDATE, 0, 1 << 30)
        service.connect(GREETING + wide + whole_call(1, method="Wait") + whole_call(3, b"50000000", "Fill"))
        wait_until(lambda: service.cancelled and not service.listener.connections)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's TCP_INFO")
def test_a_vanished_hosts_call_is_cancelled_and_a_busy_callers_is_not():
    with Running(settings={"stall_timeout": 10 * PATIENCE}) as service:
        service.connect(GREETING + whole_call(method="Wait"))
        [busy] = wait_until(lambda: list(service.waiting))
        vanishing = service.connect(GREETING + whole_call(method="Wait"))
        wait_until(lambda: len(service.waiting) == 2)
        fall_silent(vanishing)
        wait_until(lambda: service.cancelled)
        assert service.waiting == {busy}


def test_a_connection_past_the_limit_is_closed_unless_an_idle_one_can_make_room():
    def is_greeted():
        with contextlib.suppress(ConnectionError):
            return service.connect().recv(1)

    with Running(max_connections=1, body_timeout=10 * PATIENCE) as service:
        first = service.connect(GREETING + whole_call())
        assert ending(first, 1) == "0" and not is_greeted()
        [link] = service.listener.connections
        link.heard_at -= service.core.options.body_timeout
        wait_until(is_greeted)
        assert "the connection is idle" in ending(first, 0)

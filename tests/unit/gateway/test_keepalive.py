import asyncio
import contextlib
import socket
import time

from inferfleet.gateway.http.server.keepalive import Keepalives
from support.llm.orphan_callers import fall_silent
from support.waiting import PATIENCE


async def test_a_vanished_host_is_cut_off_and_a_quiet_or_stalled_one_is_not():
    keepalives, loop, ours = Keepalives(), asyncio.get_running_loop(), {}
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        with contextlib.ExitStack() as watches:
            for name in ("stalled", "quiet", "vanished", "vanished mid-stream"):
                theirs = stack.enter_context(socket.create_connection(listener.getsockname()))
                ours[name] = stack.enter_context(listener.accept()[0])
                ours[name].setblocking(False)
                watches.enter_context(keepalives.watch(ours[name]))
                if "vanished" in name:
                    fall_silent(theirs)
            vanished_at = time.monotonic()
            ours["vanished mid-stream"].send(b"token")
            with contextlib.suppress(BlockingIOError):
                while True:
                    ours["stalled"].send(bytes(1 << 16))
            reads = {name: asyncio.ensure_future(loop.sock_recv(link, 1)) for name, link in ours.items()}
            ends = await asyncio.wait_for(asyncio.gather(reads["vanished"], reads["vanished mid-stream"]), PATIENCE)
            assert ends == [b"", b""] and time.monotonic() - vanished_at < 5
            assert reads["quiet"].cancel() and reads["stalled"].cancel()
            assert ours["quiet"].getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert not ours["quiet"].getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        await asyncio.wait_for(keepalives._looking, PATIENCE)

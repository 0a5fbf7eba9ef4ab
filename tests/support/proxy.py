"""A loopback TCP proxy that can be slow, or fall silent as a cut cable does: nothing passes and nothing closes."""

import asyncio
import contextlib


class Proxy:
    def __init__(self, target_port):
        self._target_port = target_port
        # Seconds that it holds what it has read, in each direction.
        self.delay = 0
        self._is_whole = asyncio.Event()
        self._links = set()

    async def __aenter__(self):
        self.mend()
        self._server = await asyncio.start_server(self._link, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.close_connections()
        await asyncio.gather(*self._links, return_exceptions=True)

    def close_connections(self):
        for link in self._links:
            link.cancel()

    def cut(self):
        self._is_whole.clear()

    def mend(self):
        self._is_whole.set()

    async def _link(self, reader, writer):
        self._links.add(asyncio.current_task())
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            await self._is_whole.wait()
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target_port)
            await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))

    async def _pump(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while True:
                data = await reader.read(1 << 16)
                if self.delay:
                    await asyncio.sleep(self.delay)
                await self._is_whole.wait()
                if not data:
                    return
                writer.write(data)
                await writer.drain()

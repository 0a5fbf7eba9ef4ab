"""Bytes of any size, in chunks. A chunk's subject names the record that is to own it, so that orphans can be found."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, Callable

from ...schemas.errors import Code, InferenceError
from ...schemas.jobs import Blob
from .calls import StoreAway
from .streams import TenantStream

# A blob that no record names is removed once it has not grown for this long. Its writer gives up well before.
ABANDONED_SECONDS, _LONGEST_PAUSE_SECONDS = 90.0, 60.0
_CHUNK_BYTES = 512 << 10
# Live requests share the connection, and must not wait behind many.
_CHUNKS_AT_ONCE = 8


class BlobGone(InferenceError):
    def __init__(self) -> None:
        super().__init__(Code.NOT_FOUND, "the stored content has been deleted")


class Blobs:
    def __init__(self, stream_of: Callable[[str], TenantStream], on_write: Callable[[], None]) -> None:
        self.stream_of, self.on_write = stream_of, on_write
        self.turns = asyncio.Semaphore(_CHUNKS_AT_ONCE)

    async def write(self, tenant: str, owner: str, content: bytes, is_result: bool = False) -> Blob:
        await self.stream_of(tenant).require_room(len(content), is_result)
        writer = BlobWriter(self, tenant, owner, is_result)
        try:
            await writer.write(content)
            return await writer.close()
        except InferenceError:
            await writer.discard()
            raise

    async def read(self, tenant: str, blob: Blob) -> AsyncGenerator[bytes, None]:
        stream = self.stream_of(tenant)
        for sequence in blob.sequences:
            async with self.turns:
                is_found, chunk = await stream.calls.get(stream.name, seq=sequence)
            if not is_found:
                raise BlobGone
            yield chunk

    async def read_whole(self, tenant: str, blob: Blob) -> bytes:
        return b"".join([chunk async for chunk in self.read(tenant, blob)])

    async def delete(self, tenant: str, blob: Blob | None) -> None:
        if blob:
            await asyncio.gather(*map(self.stream_of(tenant).delete, blob.sequences))


class BlobWriter:
    """Writes a blob piece by piece. The record under the key `owner` must name it as soon as it is closed."""

    def __init__(self, blobs: Blobs, tenant: str, owner: str, is_result: bool) -> None:
        self._blobs, self._tenant, self._owner, self._is_result = blobs, tenant, owner, is_result
        self._stream, self._token = blobs.stream_of(tenant), secrets.token_hex(8)
        self._chunk_bytes = min(_CHUNK_BYTES, self._stream.bus.max_payload)
        self._sequences, self._unwritten = list[int](), bytearray()
        self._written_at = 0.0
        self.size = 0

    async def write(self, piece: bytes) -> None:
        rest = memoryview(piece)
        self.size += len(rest)
        while rest:
            room = self._chunk_bytes - len(self._unwritten)
            self._unwritten += rest[:room]
            if len(self._unwritten) == self._chunk_bytes:
                await self._store_chunk()
            rest = rest[room:]

    async def keep(self) -> None:
        """Keeps a blob that has nothing to add for a while from being taken for abandoned. Call it often."""
        if self._written_at and time.monotonic() - self._written_at > _LONGEST_PAUSE_SECONDS / 3:
            await self._store_chunk()

    async def close(self) -> Blob:
        if self._unwritten:
            await self._store_chunk()
        self._refuse_if_abandoned()
        return Blob(self._token, self.size, self._sequences)

    async def discard(self) -> None:
        with contextlib.suppress(StoreAway):
            await self._blobs.delete(self._tenant, Blob(self._token, self.size, self._sequences))

    async def _store_chunk(self) -> None:
        chunk, self._unwritten = bytes(self._unwritten), bytearray()
        async with self._blobs.turns:
            await self._stream.require_room(len(chunk), self._is_result)
            self._blobs.on_write()
            key = f"chunk.{self._owner}.{self._token}.{len(self._sequences)}"
            self._sequences.append(await self._stream.put(key, chunk))
        self._refuse_if_abandoned()
        self._written_at = time.monotonic()

    def _refuse_if_abandoned(self) -> None:
        if self._written_at and time.monotonic() - self._written_at > _LONGEST_PAUSE_SECONDS:
            raise StoreAway(f"storing {self._chunk_bytes} bytes took more than {_LONGEST_PAUSE_SECONDS:g} s")

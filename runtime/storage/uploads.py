"""The files that a load request brings along. They are kept in a stream, for every worker to fetch."""

import asyncio
import secrets
from collections.abc import Iterator, Mapping

from ...schemas.errors import LoadError
from ...schemas.fleet.listing import FOLDER, File, Listing
from ...schemas.wire.names import Names
from ..nats import jetstream
from ..nats.bus import BROKER_ERRORS, Bus
from ..nats.stream_setup import Storage, ensure_stream
from .stores import StoreError

# By path: the size, and the last tokens of the subject whose messages, joined, are the file.
Manifest = dict[str, tuple[int, str]]

_CHUNK_BYTES = 512 << 10
# The stream's size, in queues.
_QUEUES = 4


async def ensure(bus: Bus, storage: Storage, queue_bytes: int) -> None:
    config = {"name": bus.names.upload_stream, "subjects": [bus.names.upload(">")], "discard": "new"}
    await ensure_stream(bus, storage, config, _QUEUES * queue_bytes)


async def upload(bus: Bus, storage: Storage, files: Mapping[str, bytes]) -> Manifest:
    if not await jetstream.find(bus, f"STREAM.INFO.{bus.names.upload_stream}"):
        await ensure(bus, storage, storage.queue_bytes)
    token, size = secrets.token_hex(8), min(_CHUNK_BYTES, bus.max_payload)
    manifest = {path: (len(content), f"{token}.{index}") for index, (path, content) in enumerate(files.items())}
    try:
        for path, (_, key) in manifest.items():
            for start in range(0, len(files[path]), size):
                await jetstream.store(bus, bus.names.upload(key), files[path][start : start + size])
    except jetstream.JetStreamError as error:
        await discard(bus, bus.names.upload(f"{token}.*"))
        if error.is_full_stream:
            reason = f"all uploaded files together may take {_QUEUES} times the scheduler's --max-queue-bytes at most"
            raise jetstream.JetStreamError({"description": reason}) from None
        raise
    return manifest


async def discard(bus: Bus, subject: str) -> None:
    await jetstream.find(bus, f"STREAM.PURGE.{bus.names.upload_stream}", {"filter": subject})


def subjects_of(names: Names, manifest: Manifest) -> set[str]:
    return {names.upload(key) for _, key in manifest.values()}


class Uploaded:
    """A store that holds one model. Make it on the event loop, and use it from another thread."""

    place = "uploaded"

    def __init__(self, bus: Bus, manifest: Manifest) -> None:
        self._bus, self._manifest, self._loop = bus, manifest, asyncio.get_running_loop()

    def folders(self) -> list[str]:
        return []

    def files(self, model: str) -> Listing:
        folders = {path.partition("/")[0] + "/": FOLDER for path in self._manifest if "/" in path}
        return folders | {path: File(size, f"object:{key}") for path, (size, key) in self._manifest.items()}

    def read(self, model: str, path: str, file: File) -> Iterator[bytes]:
        names, number, left = self._bus.names, 1, file.size
        subject = names.upload(self._manifest[path][1])
        while left > 0:
            reading = jetstream.read(self._bus, names.upload_stream, seq=number, next_by_subj=subject)
            try:
                stored = asyncio.run_coroutine_threadsafe(reading, self._loop).result()
            except BROKER_ERRORS as error:
                raise StoreError(f"cannot read an uploaded file from NATS: {error}") from None
            if stored is None:
                raise LoadError(f"NATS no longer holds the uploaded file {path}; load the model again")
            number, left = stored.sequence + 1, left - len(stored.data)
            yield stored.data

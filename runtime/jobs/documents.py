"""The objects of other APIs that lie beside a tenant's jobs and count against its room, such as uploaded files."""

from msgspec.structs import replace

from ...schemas.errors import QuotaExceeded
from ...schemas.jobs import GROUP, Document, decode
from .blobs import BlobWriter
from .groups import Groups
from .store import JobStore
from .streams import RETRY_AFTER_SECONDS, as_token


def _key(kind: str, document_id: str) -> str:
    return f"document.{as_token(kind)}.{as_token(document_id)}"


class Documents:
    def __init__(self, store: JobStore, groups: Groups) -> None:
        self._store, self._groups = store, groups

    def writer(self, tenant: str, kind: str, document_id: str, is_result: bool = False) -> BlobWriter:
        """Writes the blob of a document that is put once it is closed. A result may use the room kept for results."""
        return BlobWriter(self._store.blobs, tenant, _key(kind, document_id), is_result)

    async def put(self, tenant: str, document: Document, is_result: bool = False) -> bool:
        """Stores a document, and gives it its new revision. False if the stored one is not the one that was read."""
        stream = self._store.stream_of(tenant)
        if not document.revision:
            await stream.require_room(len(document.data), is_result)
        revision = await stream.replace(_key(document.kind, document.id), document.revision, document)
        document.revision = revision or document.revision
        self._store.queue.announce()
        return bool(revision)

    async def require_fewer(self, tenant: str, kind: str, most: int) -> None:
        """Raises QuotaExceeded if a tenant has this many of a kind. Lists and the janitor read them all at once."""
        parts = self._store.stream_of(tenant).scan(f"document.{as_token(kind)}.*", headers_only=True)
        if len({stored.subject async for part in parts for stored in part}) >= most:
            raise QuotaExceeded(f"a tenant may have {most} objects of the kind '{kind}' stored", RETRY_AFTER_SECONDS)

    async def get(self, tenant: str, kind: str, document_id: str) -> Document | None:
        revision, document = await self._store.stream_of(tenant).read(_key(kind, document_id), Document)
        return document and replace(document, revision=revision)

    async def all(self, tenant: str, kind: str = "") -> list[Document]:
        """A tenant's documents of one kind, or of every kind."""
        parts = self._store.stream_of(tenant).scan(f"document.{as_token(kind) if kind else '*'}.*")
        # One that is written meanwhile comes twice, as may one that was written at a fault.
        latest = {stored.subject: stored async for part in parts for stored in part}
        return [replace(decode(stored.data, Document), revision=stored.sequence) for stored in latest.values()]

    async def delete(self, tenant: str, document: Document) -> None:
        """Removes a document with its blob, and a group's with its jobs. One that has been written since stays."""
        if document.kind == GROUP:
            await self._groups.delete(tenant, document.id)
        await self._store.blobs.delete(tenant, document.blob)
        stream = self._store.stream_of(tenant)
        # Earlier revisions that a fault has left go first, or one of them would take its place.
        parts = stream.scan(_key(document.kind, document.id), headers_only=True)
        earlier = [stored.sequence async for part in parts for stored in part if stored.sequence < document.revision]
        for revision in *earlier, document.revision:
            await stream.delete(revision)

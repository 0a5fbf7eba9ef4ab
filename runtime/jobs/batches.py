"""Reads and changes the stored batches of OpenAI's API. A gateway runs them."""

import secrets
import time
from collections.abc import Callable

from ...schemas.batches import BATCH, FILE, GRACE_SECONDS, BatchRecord, BatchStatus, FileRecord
from ...schemas.errors import Code, InferenceError, quoted
from ...schemas.jobs import Document, decode, encode
from .service import Jobs

# Those that a caller's key may use, or None for all. It is shown nothing that may be of others.
Models = frozenset[str] | None


def new_id(prefix: str) -> str:
    """Ids sort by their age, so a list can go on after one that has been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(6)}"


def _is_shown(document: Document, models: Models) -> bool:
    """One whose time is over is gone for callers at once, whenever its bytes are removed."""
    if document.kind == FILE:
        return time.time() < (file := decode(document.data, FileRecord)).expires_at and file.is_within(models)
    return time.time() < document.kept_until and (
        models is None or decode(document.data, BatchRecord).is_within(models)
    )


async def require_document(jobs: Jobs, tenant: str, kind: str, document_id: str, models: Models = None) -> Document:
    is_an_id = len(document_id) <= 64 and document_id.isascii()
    document = await jobs.documents.get(tenant, kind, document_id) if is_an_id else None
    if document is None or not _is_shown(document, models):
        why = f"there is no {kind} {quoted(document_id)}; it may have been deleted, or be too old"
        raise InferenceError(Code.NOT_FOUND, why)
    return document


async def newest_documents(jobs: Jobs, tenant: str, kind: str, models: Models = None) -> list[Document]:
    shown = [document for document in await jobs.documents.all(tenant, kind) if _is_shown(document, models)]
    return sorted(shown, key=lambda one: one.id, reverse=True)


async def batches_of(jobs: Jobs, tenant: str, models: Models = None) -> list[BatchRecord]:
    return [decode(document.data, BatchRecord) for document in await newest_documents(jobs, tenant, BATCH, models)]


async def readers_of(jobs: Jobs, tenant: str, file_id: str) -> list[BatchRecord]:
    return [batch for batch in await batches_of(jobs, tenant) if batch.reads_input and batch.input_file_id == file_id]


async def keep_for_readers(jobs: Jobs, tenant: str, file_id: str) -> None:
    """Keeps a file's bytes past its own time for as long as a batch may still read them, and no longer."""
    while file := await jobs.documents.get(tenant, FILE, file_id):
        needs = [batch.expires_at + GRACE_SECONDS for batch in await readers_of(jobs, tenant, file_id)]
        before, file.kept_until = file.kept_until, max([decode(file.data, FileRecord).expires_at, *needs])
        # With a reader it is written in any case, so that nobody who has missed that reader can write after this.
        if (before == file.kept_until and not needs) or await jobs.documents.put(tenant, file):
            return


async def change_batch(jobs: Jobs, tenant: str, batch_id: str, change: Callable[[BatchRecord], None]) -> BatchRecord:
    """Applies a change to a batch as it is stored now, and returns the result. One that has ended stays as it is."""
    while True:
        document = await require_document(jobs, tenant, BATCH, batch_id)
        if (batch := decode(document.data, BatchRecord)).status.has_ended:
            return batch
        status = batch.status
        change(batch)
        if batch.status is not status:
            batch.times[batch.status] = int(time.time())
        if (data := encode(batch)) == document.data:
            return batch
        document.data = data
        if batch.status.has_ended:
            document.kept_until = time.time() + max(jobs.limits.job_retention, batch.output_seconds)
        if await jobs.documents.put(tenant, document):
            return batch


async def cancel_batch(jobs: Jobs, tenant: str, batch_id: str) -> BatchRecord:
    """Asks a batch to stop. One whose lines have all ended is left to finish."""

    def cancel(batch: BatchRecord) -> None:
        if batch.status in (BatchStatus.VALIDATING, BatchStatus.IN_PROGRESS):
            batch.status = BatchStatus.CANCELLING

    return await change_batch(jobs, tenant, batch_id, cancel)

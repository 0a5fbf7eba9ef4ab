"""The routes under /v1/files. A file passes through a gateway in parts, and is never held whole."""

import time

from ....runtime.jobs.batches import new_id, newest_documents, readers_of, require_document
from ....runtime.jobs.blobs import BlobWriter
from ....schemas.batches import FILE, FileRecord, describe_file
from ....schemas.errors import Code, InferenceError, cancelled, invalid, quoted
from ....schemas.jobs import Document, encode
from ....schemas.wire.messages import Body
from ...budget import BYTES_EACH, Claim
from ...core import Core
from ...grants import Grant
from ...http.forms import FormReader
from ...http.server.request import CutShort, HttpRequest
from .fields import kept_seconds, page_of, query_of

LARGEST_FILE, MOST_LISTED = 200 << 20, 10_000
_PART_BYTES, _HELD_BYTES = 256 << 10, BYTES_EACH + (2 << 20)
# All that a form has besides the file.
_OTHER_BYTES, _LONGEST_NAME = 16 << 10, 512
_FIELDS = ("file", "purpose", "expires_after[anchor]", "expires_after[seconds]")


class FileTooLarge(Exception):
    def __init__(self, limit: int) -> None:
        flag = " (--max-request-bytes)" if limit < LARGEST_FILE else ""
        super().__init__(f"the file is over the limit of {limit} bytes{flag}")


async def create(core: Core, http_request: HttpRequest, grant: Grant, _: str) -> Body:
    head, file_id = http_request.head, new_id("file-")
    limit = min(LARGEST_FILE, core.settings.max_request_bytes)
    if (head.length or 0) > limit + _OTHER_BYTES:
        raise FileTooLarge(limit)
    if head.headers.get("content-encoding", "identity").lower() != "identity":
        raise invalid("a file must be sent without Content-Encoding")
    form = FormReader(head.headers.get("content-type", ""))
    await core.jobs.documents.require_fewer(grant.tenant, FILE, MOST_LISTED)
    await core.jobs.stream_of(grant.tenant).require_room(head.length or 0)
    writer = core.jobs.documents.writer(grant.tenant, FILE, file_id)
    core.budget.grow(claim := Claim("(files)", grant.tenant), _HELD_BYTES)
    try:
        await _receive(http_request, form, writer, limit)
        now, seconds = time.time(), _seconds_in(form) or core.jobs.limits.job_retention
        file = FileRecord(form.filenames["file"][:_LONGEST_NAME], "batch", int(now), now + seconds, grant.models)
        document = Document(FILE, file_id, encode(file), file.expires_at, blob=await writer.close())
    except Exception:
        await writer.discard()
        raise
    finally:
        core.budget.release(claim)
    # Its room has been checked chunk by chunk.
    await core.jobs.documents.put(grant.tenant, document, is_result=True)
    return describe_file(document)


async def _receive(http_request: HttpRequest, form: FormReader, writer: BlobWriter, limit: int) -> None:
    received = 0
    try:
        async for part in http_request.read_in_parts(_PART_BYTES):
            form.feed(part)
            content, received = form.fields.get("file", bytearray()), received + len(part)
            if writer.size + len(content) > limit:
                raise FileTooLarge(limit)
            if received - writer.size - len(content) > _OTHER_BYTES:
                raise invalid(f"apart from 'file', the form is over the limit of {_OTHER_BYTES} bytes")
            await writer.write(bytes(content))
            content.clear()
    except CutShort:
        raise cancelled() from None
    form.require_end()


def _seconds_in(form: FormReader) -> int | None:
    """Checks a form's fields, and returns for how long it asks to keep the file."""
    fields = {name: value.decode(errors="replace") for name, value in form.fields.items()}
    if unknown := [name for name in fields if name not in _FIELDS]:
        raise invalid(f"{quoted(unknown[0])} is not supported")
    if "file" not in fields:
        raise invalid("'file' is missing")
    if fields.get("purpose") != "batch":
        raise invalid(f"'purpose' must be 'batch', not {quoted(fields.get('purpose'))}")
    policy = {name: fields[key] for name in ("anchor", "seconds") if (key := f"expires_after[{name}]") in fields}
    return kept_seconds(policy or None, "expires_after")


async def list_all(core: Core, http_request: HttpRequest, grant: Grant, _: str) -> Body:
    query = query_of(http_request)
    if (order := query.get("order", "desc")) not in ("asc", "desc"):
        raise invalid(f"'order' must be 'asc' or 'desc', not {quoted(order)}")
    files = map(describe_file, await newest_documents(core.jobs, grant.tenant, FILE, grant.models))
    chosen = [file for file in files if query.get("purpose") in (None, file["purpose"])]
    return page_of(chosen, query, MOST_LISTED, MOST_LISTED, is_ascending=order == "asc")


async def retrieve(core: Core, _: HttpRequest, grant: Grant, file_id: str) -> Body:
    return describe_file(await require_document(core.jobs, grant.tenant, FILE, file_id, grant.models))


async def send_content(core: Core, http_request: HttpRequest, grant: Grant, file_id: str) -> None:
    file = await require_document(core.jobs, grant.tenant, FILE, file_id, grant.models)
    assert file.blob
    core.budget.grow(claim := Claim("(files)", grant.tenant), _HELD_BYTES)
    try:
        # A browser must not take what a caller has uploaded for a page.
        headers = [("content-type", "application/octet-stream"), ("x-content-type-options", "nosniff")]
        http_request.begin_stream(200, headers)
        async for chunk in core.jobs.blobs.read(grant.tenant, file.blob):
            if not await http_request.stream(chunk):
                break
    finally:
        core.budget.release(claim)


async def delete(core: Core, _: HttpRequest, grant: Grant, file_id: str) -> Body:
    file = await require_document(core.jobs, grant.tenant, FILE, file_id, grant.models)
    if readers := await readers_of(core.jobs, grant.tenant, file_id):
        raise InferenceError(Code.ABORTED, f"the batch {readers[0].id} is still reading this file; try again soon")
    # A batch that ends just now writes its record again.
    while file:
        await core.jobs.documents.delete(grant.tenant, file)
        file = await core.jobs.documents.get(grant.tenant, FILE, file_id)
    return {"id": file_id, "object": "file", "deleted": True}

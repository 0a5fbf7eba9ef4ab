"""OpenAI's Files and Batch APIs."""

from ...schemas.batches import ENDPOINTS, BatchStatus
from ...schemas.wire.messages import Body
from ..openai.batches import files, routes
from ..openai.batches.fields import LONGEST_KEPT, SHORTEST_KEPT
from .notation import (
    BINARY,
    COUNT,
    FLAG,
    JSON,
    TEXT,
    Operation,
    list_of,
    map_of,
    one_of,
    or_null,
    record,
    ref,
    said,
    whole,
)

_KEPT = {"anchor": one_of("created_at"), "seconds": whole(SHORTEST_KEPT, LONGEST_KEPT)}
_METADATA = or_null(map_of(TEXT | {"maxLength": routes.LONGEST_VALUE}) | {"maxProperties": routes.MOST_PAIRS})
_PROBLEM = record({"code": TEXT, "message": TEXT, "param": or_null(TEXT), "line": or_null(COUNT)})
_TOKENS = {
    **dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), COUNT),
    "input_tokens_details": record({"cached_tokens": COUNT}),
    "output_tokens_details": record({"reasoning_tokens": COUNT}),
}

SCHEMAS = {
    "FileRequest": record(
        {"file": TEXT | {"contentMediaType": BINARY}, "purpose": one_of("batch")},
        {f"expires_after[{name}]": schema for name, schema in _KEPT.items()},
    ),
    "File": record(
        {
            **dict.fromkeys(("id", "filename"), TEXT),
            **dict.fromkeys(("bytes", "created_at", "expires_at"), COUNT),
            "object": one_of("file"),
            "purpose": one_of("batch", "batch_output"),
            "status": one_of("processed"),
        }
    ),
    "BatchRequest": record(
        {
            "input_file_id": TEXT,
            "endpoint": one_of(*ENDPOINTS),
            "completion_window": TEXT | {"pattern": f"^{routes.WINDOW}$"},
        },
        {"metadata": _METADATA, "output_expires_after": record(_KEPT)},
    ),
    "Batch": record(
        {
            **dict.fromkeys(("id", "endpoint", "input_file_id", "completion_window"), TEXT),
            **dict.fromkeys(("model", "output_file_id", "error_file_id"), or_null(TEXT)),
            **dict.fromkeys(("created_at", "expires_at"), COUNT),
            **{f"{status}_at": or_null(COUNT) for status in BatchStatus if status != BatchStatus.VALIDATING},
            "object": one_of("batch"),
            "status": one_of(*(status.value for status in BatchStatus)),
            "errors": or_null(record({"object": one_of("list"), "data": list_of(_PROBLEM)})),
            "request_counts": record(dict.fromkeys(("total", "completed", "failed"), COUNT)),
            "usage": said("Null until its files have been written.", or_null(record(_TOKENS))),
            "metadata": _METADATA,
        }
    ),
}


def _page(kind: str) -> dict[str, Body]:
    ends = {"first_id": or_null(TEXT), "last_id": or_null(TEXT), "has_more": FLAG}
    return {JSON: record({"object": one_of("list"), "data": list_of(ref(kind)), **ends})}


_AFTER = {"after": said("The last id of the page before.", TEXT)}
_FILES_QUERY = _AFTER | {
    "limit": said("By default the most.", whole(1, files.MOST_LISTED)),
    "order": said("By age; by default the newest come first.", one_of("asc", "desc")),
    "purpose": said("Only files with this purpose.", TEXT),
}
_BATCHES_QUERY = _AFTER | {"limit": said(f"By default {routes.USUALLY_LISTED}.", whole(1, routes.MOST_LISTED))}
_WHOSE = {"tenant": said("Naming another than the key's own needs the right 'manage'.", TEXT)}
_FILE, _BATCH = {JSON: ref("File")}, {JSON: ref("Batch")}
_DELETED = {JSON: record({"id": TEXT, "object": one_of("file"), "deleted": FLAG})}
OPERATIONS = (
    Operation(
        "post", "/v1/files", "createFile", "Stores a batch's input", _FILE, {"multipart/form-data": ref("FileRequest")}
    ),
    Operation("get", "/v1/files", "listFiles", "The tenant's files", _page("File"), query=_FILES_QUERY),
    Operation("get", "/v1/files/{file}", "getFile", "One of them", _FILE),
    Operation("get", "/v1/files/{file}/content", "getFileContent", "Its bytes", {BINARY: TEXT}),
    Operation("delete", "/v1/files/{file}", "deleteFile", "Deletes it; 409 while a batch is reading it", _DELETED),
    Operation(
        "post",
        "/v1/batches",
        "createBatch",
        "Runs a file's lines as jobs",
        _BATCH,
        {JSON: ref("BatchRequest")},
        headers=("idempotencyKey", "webhook"),
    ),
    Operation("get", "/v1/batches", "listBatches", "The tenant's batches", _page("Batch"), query=_BATCHES_QUERY),
    Operation("get", "/v1/batches/{batch}", "getBatch", "One of them, with its progress", _BATCH),
    Operation(
        "post", "/v1/batches/{batch}/cancel", "cancelBatch", "Stops it, and keeps what has ended", _BATCH, query=_WHOSE
    ),
)

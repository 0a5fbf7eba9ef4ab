"""Puts the description together. Each route's right is read from the table that enforces it."""

import functools
import re
from collections.abc import Mapping
from importlib.metadata import version

from ...schemas.wire.messages import Body
from ..grants import Right
from ..http.routes import find_route
from ..keys import right_of_action
from . import batches, extensions, fleet, inference, jobs, openai
from .notation import COUNT, EVENTS, JSON, TEXT, Operation, either, one_of, ref, whole

_PARTS = {
    "Inference": inference,
    "Extensions": extensions,
    "OpenAI": openai,
    "Jobs": jobs,
    "Batches": batches,
    "Fleet": fleet,
}
_ABOUT = (
    "KServe v2 with Triton's extensions, and OpenAI's API. Keys are needed only where the gateway has any; "
    "a key with the right 'manage' also has 'infer'. The schema of a stream of events is that of each event's data."
)
_FAILURES = (
    "400: a wrong request. 404: no such model, version, region or job. 409: its sequence has ended. 413: too large. "
    "500: the model failed. 501: not supported. 503: overloaded or unavailable, with Retry-After. 504: timed out."
)
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer", "description": "An API key."},
    "basic": {"type": "http", "scheme": "basic", "description": "An API key as the password, with any user name."},
}
_RETRY_AFTER = {"Retry-After": {"description": "Seconds to wait.", "schema": COUNT}}
_SERVED = {
    "Inferfleet-Instance": {"description": "Which instance served the request.", "schema": TEXT},
    "Inferfleet-Batch-Size": {"description": "The rows in its batch.", "schema": COUNT},
    "Server-Timing": {"description": "Milliseconds in each stage.", "schema": TEXT},
}


def _parameter(name: str, place: str, description: str, schema: Body) -> Body:
    return {"name": name, "in": place, "required": place == "path", "description": description, "schema": schema}


_NAME = TEXT | {"pattern": "^[^/]+$"}
_MODEL_NAME = TEXT | {"pattern": "^[^/]+(/[^/]+)?$"}
_PARAMETERS = {
    "model": _parameter("model", "path", "Its folder's name, or its name on the hub.", _MODEL_NAME),
    "version": _parameter("version", "path", "Without one, the newest serves.", whole(0, 10**18 - 1)),
    "region": _parameter("region", "path", "A shared-memory region's name.", _NAME),
    "repository": _parameter("repository", "path", "Ignored by the index, and refused by load and unload.", _NAME),
    "job": _parameter("job", "path", "A job's id.", _NAME),
    "file": _parameter("file", "path", "A file's id.", _NAME),
    "batch": _parameter("batch", "path", "A batch's id.", _NAME),
    "webhook": _parameter("Inferfleet-Webhook", "header", "A URL to call when the job or the batch ends.", TEXT),
    "prefer": _parameter(
        "Prefer", "header", "'respond-async' makes it a job, and 'background' yields to others.", TEXT
    ),
    "idempotencyKey": _parameter("Idempotency-Key", "header", "Requests with the same key make one job.", TEXT),
    "wait": _parameter("Prefer", "header", "'wait=N' waits up to N seconds for the job's end.", TEXT),
    "timeout": _parameter("Inferfleet-Timeout-Ms", "header", "The deadline.", TEXT | {"pattern": r"^\d+(\.\d+)?$"}),
    "encoding": _parameter("Content-Encoding", "header", "Of the body.", one_of("gzip", "deflate")),
    "jsonLength": _parameter(
        "Inference-Header-Content-Length",
        "header",
        "The JSON's length, where binary tensors follow it. With 0, the body is one row of the only input.",
        COUNT,
    ),
}


@functools.cache
def describe_api() -> Body:
    paths: dict[str, Body] = {}
    for tag, part in _PARTS.items():
        for operation in part.OPERATIONS:
            for path in operation.paths():
                paths.setdefault(path, {})[operation.method] = {"tags": [tag], **describe_operation(operation, path)}
    schemas = {name: schema for part in _PARTS.values() for name, schema in part.SCHEMAS.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "inferfleet", "version": version("inferfleet"), "description": _ABOUT},
        "paths": paths,
        "components": {"schemas": schemas, "parameters": _PARAMETERS, "securitySchemes": _KEYS},
    }


def describe_operation(operation: Operation, path: str) -> Body:
    in_path = re.findall(r"\{(\w+)\}", path)
    route = find_route(re.sub(r"\{\w+\}", "1", path))
    right = right_of_action(route.action if route else "openai")
    headers = ["timeout", "encoding"] * operation.infers + ["jsonLength"] * (operation.name == "infer")
    headers += [*operation.headers, *["prefer", "idempotencyKey", "webhook"] * _may_be_job(operation)]
    # One of its paths has a name of its own for each part that the others leave out.
    variant = "".join(f"By{name.title()}" for name in in_path if name in ("version", "region", "repository"))
    error = "Error" if route else "CohereError" if path.endswith("/rerank") else "OpenAiError"
    described = {
        "operationId": operation.name + variant,
        "summary": operation.summary,
        "parameters": [{"$ref": f"#/components/parameters/{name}"} for name in (*in_path, *headers)]
        + [_parameter(name, "query", schema["description"], schema) for name, schema in operation.query.items()],
        "security": [{scheme: [right.name.lower()]} for scheme in _KEYS if right],
        "responses": _responses(operation, right, ref(error)),
    }
    if operation.takes:
        described["requestBody"] = {"required": operation.needs_body, "content": _content(operation.takes)}
    return described


def _may_be_job(operation: Operation) -> bool:
    return operation.infers and JSON in operation.gives and not operation.path.endswith("tokenize")


def _responses(operation: Operation, right: Right, error: Body) -> Body:
    def failure(description: str) -> Body:
        # A stream's first event sets its status.
        as_event = {EVENTS: either(error, one_of("[DONE]"))} if EVENTS in operation.gives else {}
        return {"description": description, "content": _content({JSON: error, **as_event})}

    success = {"description": "Success.", "content": _content(operation.gives)}
    status = "204" if operation.name == "deleteJob" else "200"
    responses = {status: success | {"headers": _SERVED} if operation.infers else success}
    if _may_be_job(operation) or operation.name == "getJobResult":
        responses["202"] = {"description": "The job is stored, and has not ended.", "content": _content(jobs.JOB)}
    if right >= Right.INFER:
        responses["401"] = failure("The key is missing or not valid.")
        lack = "lacks the right 'manage', or " if right >= Right.MANAGE else ""
        responses["403"] = failure(f"The key {lack}may not use the model.")
    if operation.infers:
        responses["429"] = failure("The key, or its tenant's jobs, are over a limit.") | {"headers": _RETRY_AFTER}
    return responses | {"default": failure(_FAILURES)}


def _content(schemas: Mapping[str, Body]) -> Body:
    return {media_type: {"schema": schema} for media_type, schema in schemas.items()}

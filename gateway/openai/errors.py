"""Errors as OpenAI's API writes them."""

import re

import orjson

from ...schemas.errors import Code, InferenceError, QuotaExceeded
from ...schemas.wire.messages import Body
from ..http.codec import JSON_TYPE, Headers, Response, error_response
from .fields import LEADING_FIELD

# In our words, in llama.cpp's, and in vLLM's and SGLang's.
_TOO_LONG = re.compile(
    r"^the prompt has (more than )?\d+ tokens|the model's limit is \d+ tokens"
    r"|exceeds the available context size|context length"
)


def failure(status: int, message: str, code: str | None = None, headers: Headers | None = None) -> Response:
    field = LEADING_FIELD.match(message) if status == 400 else None
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    error = {"message": message, "type": kind, "param": field and field[1], "code": code}
    return status, headers or [JSON_TYPE], orjson.dumps({"error": error})


def failure_of(error: InferenceError) -> Response:
    status, headers, _ = error_response(error)
    return failure(status, error.message, _code_of(error), headers)


def error_in(response: Response) -> Body:
    return orjson.loads(response[2])["error"]


def as_cohere_failure(response: Response) -> Response:
    status, headers, _ = response
    return status, headers, orjson.dumps({"message": error_in(response)["message"]})


def _code_of(error: InferenceError) -> str:
    if isinstance(error, QuotaExceeded):
        return "rate_limit_exceeded"
    if error.code is Code.NOT_FOUND:
        return "model_not_found"
    if error.code is Code.UNAUTHENTICATED:
        return "invalid_api_key"
    # It may have come from an instance, and only a status and a message travel.
    if error.code is Code.INVALID_ARGUMENT and _TOO_LONG.search(error.message):
        return "context_length_exceeded"
    return error.code.lower()

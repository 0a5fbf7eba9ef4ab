"""Reads the bodies and forwarded headers of HTTP requests, within the gateway's limits, and words what goes wrong."""

import functools

from ...schemas.errors import Code, InferenceError
from ...schemas.wire.messages import Parameters
from ..budget import BYTES_EACH, Claim
from ..core import Core
from . import compression
from .codec import error_response, failure, json_length_in
from .compression import BodyTooLarge
from .inspection import Inspection
from .server.heads import Head
from .server.request import CutShort, HttpRequest, Response


def too_large(core: Core) -> str:
    return f"the body is over the limit of {core.settings.max_request_bytes} bytes (--max-request-bytes)"


def cut_short() -> InferenceError:
    return InferenceError(Code.CANCELLED, "the connection closed before the body ended")


def response_to(core: Core, http_request: HttpRequest, error: BaseException) -> Response:
    if isinstance(error, BodyTooLarge):
        return failure(413, too_large(core))
    if isinstance(error, InferenceError):
        # Its traceback would keep the request in memory until a collection.
        return error_response(error.with_traceback(None))
    return error_response(core.unexpected(error, http_request.head.path))


def forwarded_headers(core: Core, head: Head) -> Parameters:
    if not core.http_forwarding:
        return {}
    return core.http_forwarding.parameters(head.headers_as_sent(), head.headers.get("authorization", ""))


async def read_body(
    core: Core, http_request: HttpRequest, claim: Claim, *, is_json: bool = True, limit: int = 0
) -> bytes:
    """Reads and inflates a body. A `limit` can only lower that of every request."""
    headers, most = http_request.head.headers, core.settings.max_request_bytes
    limit = min(limit or most, most)
    if (http_request.head.length or 0) > limit:
        raise BodyTooLarge
    core.budget.grow(claim, BYTES_EACH + len(http_request.body or b""))
    inspection = Inspection(core.settings.limits, json_length_in(headers) if is_json else 0)
    encoding = headers.get("content-encoding")

    def allow(piece: bytes) -> None:
        """Charges a piece to the budget. Only what has arrived is claimed, so a caller who stalls keeps nobody out."""
        core.budget.grow(claim, len(piece))
        if claim.size - BYTES_EACH > limit:
            raise BodyTooLarge
        if not encoding:
            inspection.feed(piece)

    try:
        content = await http_request.read(allow) if http_request.body is None else http_request.body
    except CutShort:
        raise cut_short() from None
    if encoding:
        reserve = functools.partial(core.budget.grow, claim)
        return await compression.decompress(content, encoding, limit, inspection.feed, reserve)
    return content

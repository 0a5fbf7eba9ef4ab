"""What the routes of files and of batches share: paging, and how long a file is kept."""

from typing import Any
from urllib.parse import parse_qsl

from ....schemas.errors import invalid, quoted
from ....schemas.wire.messages import Body
from ...http.server.request import HttpRequest

SHORTEST_KEPT, LONGEST_KEPT = 3600, 30 * 86_400


def _number_in(value: Any, name: str, least: int, most: int) -> int:
    """A whole number, which a form or a query has as text."""
    number = int(value) if type(value) is str and value.isdecimal() and len(value) < 20 else value
    if type(number) is not int or not least <= number <= most:
        raise invalid(f"'{name}' must be a whole number from {least} to {most}, not {quoted(value)}")
    return number


def kept_seconds(policy: Any, name: str) -> int | None:
    if policy is None:
        return None
    if type(policy) is not dict or policy.get("anchor") != "created_at":
        raise invalid(f"'{name}.anchor' must be 'created_at'")
    return _number_in(policy.get("seconds"), f"{name}.seconds", SHORTEST_KEPT, LONGEST_KEPT)


def query_of(http_request: HttpRequest) -> dict[str, str]:
    return dict(parse_qsl(http_request.head.query))


def page_of(newest: list[Body], query: dict[str, str], usual: int, most: int, *, is_ascending: bool = False) -> Body:
    """The part of a list that a query's `after` and `limit` ask for."""
    limit, items = _number_in(query.get("limit", usual), "limit", 1, most), newest[::-1] if is_ascending else newest
    if after := query.get("after"):
        items = [item for item in items if (item["id"] > after if is_ascending else item["id"] < after)]
    ids = [item["id"] for item in items[:limit]] or [None]
    ends = {"first_id": ids[0], "last_id": ids[-1], "has_more": len(items) > limit}
    return {"object": "list", "data": items[:limit], **ends}

"""The pieces of a tool call, as `Progress.tool_calls` holds them."""

import secrets

from ...schemas.wire.messages import Body


def call_start(index: int, name: str, arguments: str = "", call_id: str = "") -> Body:
    """The first piece of a tool call."""
    function = {"name": name, "arguments": arguments}
    return {"index": index, "id": call_id or f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def call_piece(index: int, arguments: str) -> Body:
    return {"index": index, "function": {"arguments": arguments}}

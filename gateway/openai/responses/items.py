"""Reads the `input` of a request for a response as the messages of a chat."""

from typing import Any

from ....schemas.errors import invalid, quoted
from ....schemas.wire.messages import Body
from ....schemas.wire.rules import LIST, MAP, TEXT, require, text
from ..orders import ROLES

_CALL_ID = text(0, 1024)
_ROLES = tuple(role for role in ROLES if role != "tool")
# The field that holds the text, for each type of part that has one.
_TEXT_FIELDS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}


def as_messages(given: Any) -> list[Body]:
    """Converts items to messages. The reasoning, text and calls of one answer become one message of the assistant."""
    if type(given) is str:
        return [{"role": "user", "content": given}]
    if type(given) is not list:
        raise invalid(f"'input' must be a string or a list of items, not {quoted(given)}")
    messages: list[Body] = []
    for index, item in enumerate(given):
        path = f"input[{index}]"
        # The short form of a message has no type, and nor need a reference to a stored item have one.
        kind = require(item, MAP, path).get("type") or ("item_reference" if item.keys() == {"id"} else "message")
        if type(kind) is not str or kind not in _READERS:
            raise invalid(f"'{path}.type' must be one of {', '.join(_READERS)}; {quoted(kind)} is not supported")
        _READERS[kind](messages, item, path)
    return messages


def _add_message(messages: list[Body], item: Body, path: str) -> None:
    if (role := item.get("role")) not in _ROLES:
        raise invalid(f"'{path}.role' must be one of {', '.join(_ROLES)}, not {quoted(role)}")
    parts, last = _parts(item.get("content"), f"{path}.content"), _last_answer(messages)
    # Text after a call joins it too, so that the call's output still comes right after the call.
    if role == "assistant" and last and (last["content"] is None or "tool_calls" in last):
        last["content"] = last["content"] or []
        last["content"] += parts
    else:
        messages.append({"role": ROLES[role], "content": parts})


def _add_reasoning(messages: list[Body], item: Body, path: str) -> None:
    name = "content" if item.get("content") else "summary"
    texts = []
    for index, part in enumerate(require(item.get(name) or [], LIST, f"{path}.{name}")):
        where = f"{path}.{name}[{index}]"
        texts.append(require(require(part, MAP, where).get("text"), TEXT, f"{where}.text"))
    if not any(texts):
        return
    last = _last_answer(messages)
    if not last or (last["content"] is not None and "tool_calls" not in last):
        messages.append(last := {"role": "assistant", "content": None})
    last["reasoning_content"] = "\n".join(filter(None, (last.get("reasoning_content"), *texts)))


def _add_call(messages: list[Body], item: Body, path: str) -> None:
    function = {name: require(item.get(name), TEXT, f"{path}.{name}") for name in ("name", "arguments")}
    call = {"id": require(item.get("call_id"), _CALL_ID, f"{path}.call_id"), "type": "function", "function": function}
    if not (last := _last_answer(messages)):
        messages.append(last := {"role": "assistant", "content": None})
    last.setdefault("tool_calls", []).append(call)


def _add_call_output(messages: list[Body], item: Body, path: str) -> None:
    call_id = require(item.get("call_id"), _CALL_ID, f"{path}.call_id")
    messages.append({"role": "tool", "tool_call_id": call_id, "content": _parts(item.get("output"), f"{path}.output")})


_READERS = {
    "message": _add_message,
    "reasoning": _add_reasoning,
    "function_call": _add_call,
    "function_call_output": _add_call_output,
}


def _last_answer(messages: list[Body]) -> Body | None:
    return messages[-1] if messages and messages[-1]["role"] == "assistant" else None


def _parts(content: Any, path: str) -> list[Body]:
    if type(content) is str:
        return [{"type": "text", "text": content}]
    if type(content) is not list:
        raise invalid(f"'{path}' must be a string or a list of parts, not {quoted(content)}")
    return [_part(part, f"{path}[{index}]") for index, part in enumerate(content)]


def _part(part: Any, path: str) -> Body:
    kind = require(require(part, MAP, path).get("type"), TEXT, f"{path}.type")
    if name := _TEXT_FIELDS.get(kind):
        return {"type": "text", "text": require(part.get(name), TEXT, f"{path}.{name}")}
    if kind != "input_image":
        raise invalid(f"'{path}' has the type {quoted(kind)}, and only text and images are supported")
    if part.get("file_id") is not None:
        raise invalid(f"'{path}.file_id' is not supported: no files are stored; give 'image_url'")
    image = {"url": require(part.get("image_url"), TEXT, f"{path}.image_url")}
    if part.get("detail") is not None:
        image["detail"] = require(part["detail"], TEXT, f"{path}.detail")
    return {"type": "image_url", "image_url": image}

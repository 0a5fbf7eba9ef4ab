"""A chat's messages and options, in the form of OpenAI's chat API with vLLM's additions."""

import re
from dataclasses import dataclass, fields
from typing import Any

from ..errors import invalid, quoted
from .messages import Body
from .rules import FLAG, LIST, MAP, TEXT, Rule, checked, list_of, require, text
from .sampling import check_size

MOST_TOOLS = 512
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_MODES = ("auto", "none", "required")
_NAME = Rule(
    lambda value: type(value) is str and bool(re.fullmatch(r"[\w.:/-]{1,128}", value)),
    "1 to 128 letters, digits, or any of _ - . : /",
)
# A template gets these from the request or the model. The rest are options of transformers' own call, here or in an
# engine behind the queue, and `chat_template` would run the caller's code.
_RESERVED = {
    *("messages", "conversation", "conversations", "tools", "documents", "chat_template", "self", "tokenize"),
    *("add_generation_prompt", "continue_final_message", "padding", "truncation", "max_length", "return_tensors"),
    *("return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs"),
}


@dataclass(frozen=True)
class Chat:
    """What a chat asks for beside its messages."""

    # Each is {"type": "function", "function": {"name", "description", "parameters", "strict"}}, of which only the
    # name is sure to be there.
    tools: tuple[Body, ...] = ()
    # "auto", "none", "required", or a map that names one function or the allowed ones.
    tool_choice: str | Body = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Body | None = None
    documents: tuple[Body, ...] = ()
    # None adds it, unless the final message is continued.
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    include_reasoning: bool = True

    @property
    def callable_functions(self) -> list[Body]:
        """The functions that the answer may call."""
        mode, names = _read_choice(self.tool_choice)
        functions = [tool["function"] for tool in self.tools] if mode != "none" else []
        return [function for function in functions if names is None or function["name"] in names]

    @property
    def must_call(self) -> bool:
        return _read_choice(self.tool_choice)[0] in ("required", "function")

    @property
    def may_call_several(self) -> bool:
        return self.parallel_tool_calls and _read_choice(self.tool_choice)[0] != "function"


CHAT_RULES = {
    "tools": list_of(MAP, MOST_TOOLS),
    "tool_choice": Rule(lambda v: type(v) is dict or v in _MODES, "auto, none, required, or a map", dict),
    "parallel_tool_calls": FLAG,
    "chat_template_kwargs": MAP,
    "documents": list_of(MAP, 1024),
    "add_generation_prompt": FLAG,
    "continue_final_message": FLAG,
    "reasoning_effort": Rule(lambda value: value in EFFORTS, f"one of {', '.join(EFFORTS)}"),
    "include_reasoning": FLAG,
}
assert CHAT_RULES.keys() == {entry.name for entry in fields(Chat)}


def parse_chat_options(given: Body) -> Chat:
    values = checked(given, CHAT_RULES, "chat parameter")
    tools = check_size(values.get("tools", ()), "tools")
    names = [_check_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools)]
    if len(set(names)) < len(names):
        raise invalid(f"'tools' has two functions named {quoted(max(names, key=names.count))}")
    if unknown := (_read_choice(values.get("tool_choice", "auto"))[1] or set()) - set(names):
        raise invalid(f"'tool_choice' names the function {quoted(min(unknown))}, which is not in 'tools'")
    if reserved := values.get("chat_template_kwargs", {}).keys() & _RESERVED:
        raise invalid(f"'chat_template_kwargs' cannot set '{min(reserved)}'")
    chat = Chat(**values)
    if chat.must_call and not chat.callable_functions:
        raise invalid("'tool_choice' requires a call, and there are no 'tools' to call")
    if chat.continue_final_message and chat.add_generation_prompt:
        raise invalid("'continue_final_message' and 'add_generation_prompt' cannot both be true")
    return chat


def _function_of(entry: Any, path: str) -> Body:
    """The function of a tool, of a call, or of a choice of one."""
    if (kind := require(entry, MAP, path).get("type") or "function") != "function":
        raise invalid(f"'{path}.type' must be 'function'; {quoted(kind)} is not supported")
    return require(entry.get("function"), MAP, f"{path}.function")


def _check_tool(tool: Body, path: str) -> str:
    function = _function_of(tool, path)
    misnamed = [name for name, value in function.items() if type(value) is dict]
    if misnamed and function.get("parameters") is None:
        raise invalid(f"'{path}.function' has {quoted(misnamed[0])}, and its schema must be named 'parameters'")
    for name, rule in (("description", TEXT), ("parameters", MAP), ("strict", FLAG)):
        if function.get(name) is not None:
            require(function[name], rule, f"{path}.function.{name}")
    return require(function.get("name"), _NAME, f"{path}.function.name")


def _read_choice(choice: str | Body) -> tuple[str, set[str] | None]:
    """The mode of a `tool_choice`, which is "function" where it names one, and the names that it allows."""
    if isinstance(choice, str):
        return choice, None
    if choice.get("type") != "allowed_tools":
        name = _function_of(choice, "tool_choice").get("name")
        return "function", {require(name, _NAME, "tool_choice.function.name")}
    path = "tool_choice.allowed_tools"
    allowed = require(choice.get("allowed_tools"), MAP, path)
    if allowed.get("mode") not in ("auto", "required"):
        raise invalid(f"'{path}.mode' must be auto or required, not {quoted(allowed.get('mode'))}")
    tools = require(allowed.get("tools"), list_of(MAP, MOST_TOOLS), f"{path}.tools")
    return allowed["mode"], {_check_tool(tool, f"{path}.tools[{index}]") for index, tool in enumerate(tools)}


def parse_messages(messages: Any) -> list[Body]:
    """Reads and checks messages. A `content` is then text, unless it has other parts or is null beside tool calls."""
    if type(messages) is not list or not messages:
        raise invalid("'messages' must be a list with at least one message")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _message(given: Any, path: str) -> Body:
    message = {"role": require(require(given, MAP, path).get("role"), TEXT, f"{path}.role")}
    for name in ("function_call", "audio"):
        if given.get(name):
            raise invalid(f"'{path}.{name}' is not supported")
    given = given | {"reasoning_content": given.get("reasoning_content") or given.get("reasoning") or None}
    for name in ("name", "tool_call_id", "reasoning_content"):
        if given.get(name) is not None:
            message[name] = require(given[name], TEXT, f"{path}.{name}")
    if calls := given.get("tool_calls"):
        calls = require(calls, LIST, f"{path}.tool_calls")
        message["tool_calls"] = [_call(call, f"{path}.tool_calls[{index}]") for index, call in enumerate(calls)]
    may_be_empty = calls or "reasoning_content" in message
    content = given.get("content")
    message["content"] = None if content is None and may_be_empty else _content(content, f"{path}.content")
    return message


def _call(call: Any, path: str) -> Body:
    function = _function_of(call, path)
    name = require(function.get("name"), TEXT, f"{path}.function.name")
    arguments = require(function.get("arguments"), TEXT, f"{path}.function.arguments")
    call_id = require(call.get("id"), text(0, 1024), f"{path}.id")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _content(content: Any, path: str) -> str | list[Body]:
    if type(content) is str:
        return content
    if type(content) is not list:
        raise invalid(f"'{path}' must be a string or a list of parts, not {quoted(content)}")
    parts = [_part(part, f"{path}[{index}]") for index, part in enumerate(content)]
    return parts if any(part["type"] != "text" for part in parts) else "\n".join(part["text"] for part in parts)


def _part(part: Any, path: str) -> Body:
    if (kind := require(part, MAP, path).get("type")) == "text":
        return {"type": kind, "text": require(part.get("text"), TEXT, f"{path}.text")}
    if kind != "image_url":
        raise invalid(f"'{path}' has the type {quoted(kind)}, and only 'text' and 'image_url' are supported")
    given = require(part.get(kind), MAP, f"{path}.image_url")
    names = ("url", "detail") if given.get("detail") is not None else ("url",)
    return {"type": kind, kind: {name: require(given.get(name), TEXT, f"{path}.image_url.{name}") for name in names}}

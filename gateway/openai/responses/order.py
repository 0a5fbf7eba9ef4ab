"""What a request for a response asks for."""

from typing import Any

from ....schemas.errors import invalid, quoted
from ....schemas.wire.chat import CHAT_RULES, MOST_TOOLS, Chat, parse_chat_options, parse_messages
from ....schemas.wire.generation import Generation
from ....schemas.wire.messages import Body
from ....schemas.wire.rules import LIST, MAP, TEXT, list_of, require
from ....schemas.wire.sampling import MOST_LOGPROBS, SAMPLING_RULES, Sampling, parse_sampling
from ..fields import flag, mapping, picked, refuse_others, renaming, whole
from ..orders import Order
from .items import as_messages

# The options of a generation that keep their names here. The rest have other names, or no place in the reply.
SAMPLING_FIELDS = SAMPLING_RULES.keys() - {
    *("max_tokens", "response_format", "logprobs", "prompt_logprobs", "return_token_ids")
}
CHAT_FIELDS = CHAT_RULES.keys() - {"tools", "tool_choice", "reasoning_effort"}

# What a response says of each field that its request leaves out.
_REPEATED: Body = {
    **dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p", "top_logprobs", "reasoning")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}
# `max_tool_calls` limits only built-in tools, and `stream_options` only turns padding off.
_KNOWN = {*SAMPLING_FIELDS, *CHAT_FIELDS, *_REPEATED, "input", "include", "stream", "stream_options", "max_tool_calls"}
_STORED = ("previous_response_id", "conversation", "prompt")
_FIELD_NAMES = {
    "response_format.json_schema": "text.format",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "max_tokens": "max_output_tokens",
    ".allowed_tools": "",
    ".function": "",
}
_LOGPROBS = "message.output_text.logprobs"


def parse_response(body: Body) -> Order:
    if body.get("background"):
        raise invalid("'background' is not supported; make the request a job, with the header 'Prefer: respond-async'")
    for name in _STORED:
        if body.get(name):
            raise invalid(f"'{name}' is not supported, since nothing is stored; send the whole conversation as 'input'")
    refuse_others(body, _KNOWN)
    with renaming(_FIELD_NAMES):
        sampling, chat = _sampling(body), _chat(body)
    generation = Generation(_messages(body), sampling, flag(body, "stream"), chat=chat)
    return Order([generation], field_names=_FIELD_NAMES, repeated=_repeated(body))


def _messages(body: Body) -> list[Body]:
    messages = []
    if body.get("instructions") is not None and require(body["instructions"], TEXT, "instructions"):
        messages.append({"role": "system", "content": body["instructions"]})
    if body.get("input") is not None:
        messages += as_messages(body["input"])
    if not messages:
        raise invalid("'input' must be a string, or a list with at least one message")
    return parse_messages(messages)


def _sampling(body: Body) -> Sampling:
    given = picked(body, SAMPLING_FIELDS) | {"max_tokens": whole(body, "max_output_tokens", 1)}
    text = _options(body, "text", ("format",), {"verbosity": "medium"})
    if (form := text.get("format")) is not None:
        has_schema = require(form, MAP, "text.format").get("type") == "json_schema"
        inner = {name: value for name, value in form.items() if name != "type"}
        given["response_format"] = {"type": "json_schema", "json_schema": inner} if has_schema else form
    # Whatever else can be included belongs to items that are never given.
    included, alternatives = body.get("include"), whole(body, "top_logprobs", 0, MOST_LOGPROBS)
    if (included is not None and _LOGPROBS in require(included, LIST, "include")) or alternatives:
        given["logprobs"] = alternatives or 0
    if (truncation := body.get("truncation")) == "auto":
        given.setdefault("truncate_prompt_tokens", -1)
    elif truncation not in (None, "disabled"):
        raise invalid(f"'truncation' must be auto or disabled, not {quoted(truncation)}")
    return parse_sampling(given)


def _chat(body: Body) -> Chat:
    # A summary is a wish: OpenAI's models do not always write one either.
    known, neutral = ("effort", "summary", "generate_summary"), {"context": "auto", "mode": "standard"}
    given = picked(body, CHAT_FIELDS) | {"reasoning_effort": _options(body, "reasoning", known, neutral).get("effort")}
    if body.get("tools") is not None:
        given["tools"] = _tools(body["tools"], "tools")
    if type(choice := body.get("tool_choice")) is dict and choice.get("type") == "allowed_tools":
        allowed = {"mode": choice.get("mode"), "tools": _tools(choice.get("tools"), "tool_choice.tools")}
        given["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
    else:
        given["tool_choice"] = _tool(choice) if type(choice) is dict else choice
    return parse_chat_options(given)


def _tools(given: Any, path: str) -> list[Body]:
    return [_tool(tool) for tool in require(given, list_of(MAP, MOST_TOOLS), path)]


def _tool(given: Body) -> Body:
    """A tool, or the choice of one, in the form that it has in a chat. Only a function passes the checks there."""
    return {"type": given.get("type"), "function": picked(given, ("name", "description", "parameters", "strict"))}


def _options(body: Body, name: str, known: tuple[str, ...], neutral: Body) -> Body:
    """A map of options, in which any but the known ones must be null or have their neutral values."""
    for key, value in (options := mapping(body, name)).items():
        if key not in known and value not in (None, neutral.get(key)):
            raise invalid(f"{quoted(f'{name}.{key}')} is not supported")
    return options


def _repeated(body: Body) -> Body:
    mapping(body, "metadata")
    return _REPEATED | picked(body, _REPEATED)

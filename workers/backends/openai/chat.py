"""A chat's messages, template options and tools, in each engine's form."""

from typing import Any

from ....schemas.wire.chat import Chat
from ....schemas.wire.generation import Generation
from ....schemas.wire.messages import Body
from ....schemas.wire.rules import given_fields
from .served import Dialect, unsupported

_OF_TEMPLATE = (
    "chat_template_kwargs",
    "documents",
    "add_generation_prompt",
    "continue_final_message",
    "reasoning_effort",
)
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def chat_fields(generation: Generation, dialect: Dialect) -> Body:
    """The fields that decide a chat's prompt, and which calls may answer it."""
    messages: Any = generation.prompt
    if dialect is Dialect.VLLM:
        # Its name for the field has changed.
        messages = [m | {"reasoning": m["reasoning_content"]} if "reasoning_content" in m else m for m in messages]
    return {"messages": messages} | _template_fields(generation.chat, dialect) | _tool_fields(generation.chat, dialect)


def function_by_schema(chat: Chat, dialect: Dialect) -> Body | None:
    """The function whose arguments the engine is asked for as plain JSON, in place of a call.

    llama.cpp ignores a named choice, and its `required` lets a model write any amount of text before the call.
    """
    if dialect is Dialect.LLAMA_CPP and chat.must_call and not chat.may_call_several:
        return functions[0] if len(functions := chat.callable_functions) == 1 else None
    return None


def _template_fields(chat: Chat, dialect: Dialect) -> Body:
    given = given_fields(chat)
    fields = {name: given[name] for name in _OF_TEMPLATE if name in given}
    if dialect is Dialect.SGLANG:
        if fields.pop("add_generation_prompt", None) is False and not chat.continue_final_message:
            raise unsupported(dialect, "'add_generation_prompt'")
    elif chat.continue_final_message:
        fields["add_generation_prompt"] = False
    # What an engine has no field for goes straight to the template.
    variables: Body = {}
    if chat.documents and dialect in (Dialect.SGLANG, Dialect.LLAMA_CPP):
        variables["documents"] = fields.pop("documents")
    if chat.reasoning_effort and dialect is Dialect.LLAMA_CPP:
        variables["enable_thinking"] = chat.reasoning_effort != "none"
        variables["reasoning_effort"] = fields.pop("reasoning_effort")
    return fields | ({"chat_template_kwargs": variables | (chat.chat_template_kwargs or {})} if variables else {})


def _tool_fields(chat: Chat, dialect: Dialect) -> Body:
    if not chat.tools:
        return {}
    functions, choice = chat.callable_functions, chat.tool_choice
    if isinstance(choice, dict) and choice.get("type") != "allowed_tools":
        choice = {"type": "function", "function": {"name": functions[0]["name"]}}
    elif isinstance(choice, dict):
        # Few engines know this choice, so they are shown only the tools that it allows.
        choice = choice["allowed_tools"]["mode"] if functions else "none"
    shown = functions if choice in ("auto", "required") else [tool["function"] for tool in chat.tools]
    fields: Body = {"tools": list(map(_as_tool, shown)), "tool_choice": choice}
    if function := function_by_schema(chat, dialect):
        return fields | {"tool_choice": "none", "json_schema": function.get("parameters") or _NO_PARAMETERS}
    # llama.cpp's default depends on its version and the template.
    if not chat.parallel_tool_calls or dialect is Dialect.LLAMA_CPP:
        fields["parallel_tool_calls"] = chat.parallel_tool_calls
    return fields


def _as_tool(function: Body) -> Body:
    return {"type": "function", "function": {name: value for name, value in function.items() if value is not None}}

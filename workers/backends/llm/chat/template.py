"""A model's chat template: the prompt that it writes, and what it shows of the model's way to answer."""

import hashlib
from typing import Any, NamedTuple

from .....schemas.errors import InferenceError, invalid
from .....schemas.wire.generation import Generation
from .....schemas.wire.limits import DEFAULT_LIMITS
from .....schemas.wire.messages import Body, load_json
from .calls import CallFormat, learn_format
from .plain_tools import PLAIN_FORMAT, as_plain_messages

_LLAMA_LEAD = "<|python_tag|>"


class ThinkingTags(NamedTuple):
    opening: str
    closing: str


_THINKING_TAGS = (ThinkingTags("<think>", "</think>"), ThinkingTags("[THINK]", "[/THINK]"))


class ChatTemplate:
    def __init__(self, model: str, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        source = str(tokenizer.chat_template)
        self.thinking = next((tags for tags in _THINKING_TAGS if any(tag in source for tag in tags)), None)
        lead = _LLAMA_LEAD if tokenizer.backend_tokenizer.token_to_id(_LLAMA_LEAD) is not None else ""
        self.own_format = learn_format(lambda messages, tools: self._apply(messages, tools=tools), lead)
        try:
            trial = [{"role": "system", "content": "probe_text"}, {"role": "user", "content": "Hello"}]
            self._has_system_role = "probe_text" in self._apply(trial)
        except Exception:
            self._has_system_role = False

    def call_format(self, generation: Generation) -> CallFormat:
        """The format in which this chat's calls are written and read."""
        own, may_give_json = self.own_format, generation.sampling.structure and not generation.chat.must_call
        # Without a tag, a call could not be told from an answer in JSON.
        is_ambiguous = own and not own.tag and may_give_json and generation.chat.callable_functions
        return PLAIN_FORMAT if own is None or is_ambiguous else own

    def render(self, generation: Generation) -> str:
        if not self._tokenizer.chat_template:
            raise invalid(f"model '{self._model}' has no chat template, so it takes text or token ids, not messages")
        chat, given = generation.chat, generation.prompt
        messages = [self._message(message, f"messages[{index}]") for index, message in enumerate(given)]
        # A model that is shown tools tries to call them, whatever the choice.
        tools = [_tool(tool["function"]) for tool in chat.tools] if chat.callable_functions else []
        if self.call_format(generation) is PLAIN_FORMAT:
            messages, tools = as_plain_messages(messages, tools, self._has_system_role), []
        effort = chat.reasoning_effort
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        try:
            return self._apply(
                messages,
                tools=tools or None,
                documents=list(chat.documents) or None,
                add_generation_prompt=chat.add_generation_prompt is not False and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                **variables | (chat.chat_template_kwargs or {}),
            )
        except Exception as error:
            why = str(error)[:300]
            raise invalid(f"the chat template of model '{self._model}' refused the messages: {why}") from None

    def _apply(self, messages: list[Body], **options: Any) -> str:
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def _message(self, given: Any, path: str) -> Body:
        """A message as templates expect it."""
        if type(given["content"]) is list:
            raise invalid(f"'{path}.content' has an image, and model '{self._model}' takes only text")
        message = given | {"content": given["content"] or ""}
        if "tool_call_id" in given:
            message["tool_call_id"] = _short_id(given["tool_call_id"])
        if calls := given.get("tool_calls"):
            message["tool_calls"] = [_call(call, f"{path}.tool_calls[{index}]") for index, call in enumerate(calls)]
        return message


def _tool(function: Body) -> Body:
    """A tool with all three fields, since templates seldom allow for a missing one."""
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    full = {"name": function["name"], "description": function.get("description") or "", "parameters": parameters}
    return {"type": "function", "function": full}


def _call(call: Body, path: str) -> Body:
    try:
        arguments = load_json(call["function"]["arguments"].strip().encode() or b"{}", DEFAULT_LIMITS)
    except InferenceError:
        arguments = None
    if type(arguments) is not dict:
        raise invalid(f"'{path}.function.arguments' must be the text of a JSON object")
    return call | {"id": _short_id(call["id"]), "function": call["function"] | {"arguments": arguments}}


def _short_id(call_id: str) -> str:
    """An id of nine letters and digits, as Mistral's templates demand."""
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]

"""Puts tools, calls and results into ordinary messages, for a chat template that has no usable form for them."""

import json

from .....schemas.wire.messages import Body
from .calls import CallFormat, write_calls

PLAIN_FORMAT = CallFormat(
    opening='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    closing="}\n</tool_call>",
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
)
_INSTRUCTION = """You can use these functions, each described in JSON:
{functions}

To use one, write this, with its name and its arguments filled in:
{example}
You will then be told its result. If you need no function, just answer."""
# Without it a small model calls again, or repeats the result.
_AFTER_RESULTS = "\nIf that is enough, answer my question in plain words."


def as_plain_messages(messages: list[Body], tools: list[Body], has_system_role: bool) -> list[Body]:
    plain: list[Body] = []
    # By id, since results need not come in the order of their calls.
    names: dict[str, str] = {}
    follows_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        if calls := message.get("tool_calls"):
            names |= {call["id"]: call["function"]["name"] for call in calls}
            content = "\n".join(filter(None, (content, write_calls(calls, PLAIN_FORMAT))))
        if role == "tool":
            role, content = (
                "user",
                f"The result of {names.get(message.get('tool_call_id', ''), 'the call')} is: {content}",
            )
        # Many templates insist that the user and the assistant take turns.
        if follows_result and role == "user":
            plain[-1]["content"] = f"{plain[-1]['content'].removesuffix(_AFTER_RESULTS)}\n{content}"
        else:
            rest = {name: value for name, value in message.items() if name not in ("tool_calls", "tool_call_id")}
            plain.append(rest | {"role": role, "content": content})
        if follows_result := message["role"] == "tool":
            plain[-1]["content"] += _AFTER_RESULTS
    return _with_instruction(plain, tools, has_system_role) if tools else plain


def _with_instruction(messages: list[Body], tools: list[Body], has_system_role: bool) -> list[Body]:
    functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = write_calls([{"function": {"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}}], PLAIN_FORMAT)
    instruction, first = _INSTRUCTION.format(functions=functions, example=example), messages[0]
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instruction}"}, *messages[1:]]
    if has_system_role:
        return [{"role": "system", "content": instruction}, *messages]
    return [first | {"content": f"{instruction}\n\n{first['content']}"}, *messages[1:]]

"""How a model writes tool calls, as learned from the way its chat template writes some."""

import json
import re
from collections.abc import Callable
from os.path import commonprefix
from typing import NamedTuple

from .....schemas.wire.messages import Body

_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
# Templates write a call's id where models do not.
_PROBE_ID = re.compile(r', ?"id": ?"probe000\d"|\[CALL_ID\]probe000\d')
_PROBE_CALL = re.compile(r'probe_\d(.*?)\{"probe_key": ?"probe_value"\}', re.DOTALL)


class CallFormat(NamedTuple):
    """Two calls are: opening, name, middle, JSON arguments, between, name, middle, JSON arguments, closing."""

    opening: str
    middle: str
    closing: str
    # None where an answer has at most one call.
    between: str | None
    # A token that the model may write before the opening, and that its template does not.
    lead: str = ""

    @property
    def tag(self) -> str:
        """The tag that begins the opening, such as <tool_call>. Llama's calls are bare JSON, and have none."""
        return found[0] if (found := _TAG.match(self.opening)) else ""

    def triggers(self, names: list[str]) -> list[str]:
        """The texts that end an answer's free text and begin its calls."""
        own = [self.tag] if self.tag else [self.opening + name + self.middle for name in names]
        return [self.lead, *own] if self.lead else own


def learn_format(render: Callable[[list[Body], list[Body]], str], lead: str) -> CallFormat | None:
    """Reads the format from trial chats. None if the template drops tools or results, or its arguments are not JSON.

    `render` takes messages and tools. `lead` is used where calls have no tag.
    """
    schema = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key"}}}
    functions = [{"name": f"probe_{n}", "description": "A probe", "parameters": schema} for n in (1, 2)]
    tools = [{"type": "function", "function": function} for function in functions]
    called = [{"name": f"probe_{n}", "arguments": {"probe_key": "probe_value"}} for n in (1, 2)]
    calls = [{"id": f"probe000{n}", "type": "function", "function": one} for n, one in enumerate(called)]

    def after_question(*messages: Body) -> str:
        try:
            return render([{"role": "user", "content": "Hello"}, *messages], tools)
        except Exception:
            return ""

    def turn(count: int) -> Body:
        return {"role": "assistant", "content": "", "tool_calls": calls[:count]}

    result = {"role": "tool", "name": "probe_1", "tool_call_id": "probe0000", "content": "probe_result"}
    before, found, end = after_question({"role": "assistant", "content": "probe_text"}).partition("probe_text")
    if not (found and "probe_2" in before and "probe_result" in after_question(turn(1), result)):
        return None
    one, two = (_pieces(after_question(turn(count)), before, end) for count in (1, 2))
    if len(one) != 3 or not one[0].strip():
        return None
    learned = CallFormat(one[0].lstrip(), one[1], one[2].rstrip(), two[2] if len(two) == 5 else None)
    return learned if learned.tag else learned._replace(lead=lead)


def _pieces(chat: str, before: str, end: str) -> list[str]:
    """The texts around the names and arguments in a chat's last turn. `before` and `end` stand around a plain one."""
    if not chat.endswith(end):
        return []
    start = len(commonprefix([chat, before]))  # noqa: RUF071
    return _PROBE_CALL.split(_PROBE_ID.sub("", chat[start : len(chat) - len(end)]))


def write_calls(calls: list[Body], form: CallFormat) -> str:
    """Calls whose arguments are maps, as text."""
    functions = [call["function"] for call in calls]
    written = [one["name"] + form.middle + json.dumps(one["arguments"], ensure_ascii=False) for one in functions]
    return form.opening + (form.between or "").join(written) + form.closing

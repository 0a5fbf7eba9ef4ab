"""The body and the events of a response."""

import secrets
import time
from dataclasses import dataclass, field

from ....schemas.wire.generation import Finish, Progress, Usage
from ....schemas.wire.messages import Body
from ..logprobs import bytes_of
from ..orders import Order
from ..replies import Reply

_REASONING, _MESSAGE, _CALL = "reasoning", "message", "function_call"
_ID_PREFIXES = {_REASONING: "rs", _MESSAGE: "msg", _CALL: "fc"}
# How the types of the events that fill an item begin.
_STEMS = {_REASONING: "reasoning_text", _MESSAGE: "output_text", _CALL: "function_call_arguments"}
_INCOMPLETE = {Finish.LENGTH: "max_output_tokens", Finish.DEGENERATE: "degenerate"}


@dataclass
class _OutputItem:
    kind: str
    index: int
    id: str
    # A call's `call_id` and `name`.
    call: Body
    status: str = "in_progress"
    # Of its text, or of a call's arguments.
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Body] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def address(self) -> Body:
        """The fields by which an event says where its content belongs."""
        address = {"item_id": self.id, "output_index": self.index}
        return address if self.kind == _CALL else address | {"content_index": 0}

    def part(self) -> Body:
        part = {"type": _STEMS[self.kind], "text": self.text}
        return part | {"annotations": [], "logprobs": list(self.logprobs)} if self.kind == _MESSAGE else part

    def body(self, *, has_part: bool = True) -> Body:
        head = {"id": self.id, "type": self.kind, "status": self.status}
        if self.kind == _CALL:
            return head | self.call | {"arguments": self.text}
        rest = {"role": "assistant"} if self.kind == _MESSAGE else {"summary": []}
        return head | rest | {"content": [self.part()] if has_part else []}


class ResponseReply(Reply):
    """Builds a response's output. Only its last item is open: an item is done when the next begins."""

    NAMES_EVENTS = True

    def __init__(self, model: str, order: Order) -> None:
        head = {"id": f"resp_{secrets.token_hex(16)}", "object": "response", "created_at": int(time.time())}
        unset = dict.fromkeys(("completed_at", "error", "incomplete_details", "previous_response_id", "usage"))
        self._response = {**head, "model": model, "status": "in_progress", "store": False, **unset, **order.repeated}
        self._items: list[_OutputItem] = []
        # By the `index` that a call has among the calls.
        self._calls: dict[int, _OutputItem] = {}
        # Those of tokens whose text has not come yet.
        self._logprobs: list[Body] = []
        self._events: list[Body] = []
        self._event_count = 0

    def body(self, wholes: list[Progress]) -> Body:
        return self.events(0, wholes[0])[-1]["response"]

    def events(self, index: int, progress: Progress) -> list[Body]:
        if not self._event_count:
            self._emit("created", response=self._snapshot())
            self._emit("in_progress", response=self._snapshot())
        self._logprobs += map(_with_bytes, progress.logprobs)
        for kind, text in ((_REASONING, progress.reasoning), (_MESSAGE, progress.text)):
            if text:
                is_open = self._items and self._items[-1].kind == kind
                self._extend(self._items[-1] if is_open else self._begin(kind), text)
        for piece in progress.tool_calls:
            if piece["index"] not in self._calls:
                self._calls[piece["index"]] = self._begin(_CALL, call_id=piece["id"], name=piece["function"]["name"])
            if arguments := piece["function"]["arguments"]:
                self._extend(self._calls[piece["index"]], arguments)
        if progress.finish and progress.usage:
            self._finish(progress.finish, progress.usage)
        return self._take_events()

    def failure_events(self, error: Body) -> list[Body]:
        # OpenAI's reference has the error's fields in the event itself, and its package raises only for `error`.
        self._emit("error", **{name: error[name] for name in ("code", "message", "param")}, error=error)
        if self._items:
            self._items[-1].status = "incomplete"
        code = "server_error" if error["type"] == "server_error" else "invalid_prompt"
        self._response |= {"status": "failed", "error": {"code": code, "message": error["message"]}}
        self._emit("failed", response=self._snapshot())
        return self._take_events()

    def _begin(self, kind: str, **call: str) -> _OutputItem:
        self._end_item("completed")
        item = _OutputItem(kind, len(self._items), f"{_ID_PREFIXES[kind]}_{secrets.token_hex(16)}", call)
        self._items.append(item)
        self._emit("output_item.added", output_index=item.index, item=item.body(has_part=False))
        if kind != _CALL:
            self._emit("content_part.added", **item.address, part=item.part())
        return item

    def _extend(self, item: _OutputItem, text: str) -> None:
        item.pieces.append(text)
        more = {"logprobs": self._move_logprobs(item)} if item.kind == _MESSAGE else {}
        self._emit(f"{_STEMS[item.kind]}.delta", **item.address, delta=text, **more)

    def _move_logprobs(self, item: _OutputItem) -> list[Body]:
        moved, self._logprobs = self._logprobs, []
        item.logprobs += moved
        return moved

    def _end_item(self, status: str) -> None:
        if not self._items:
            return
        item = self._items[-1]
        item.status = status
        if item.kind == _CALL:
            self._emit(f"{_STEMS[_CALL]}.done", **item.address, name=item.call["name"], arguments=item.text)
        else:
            more = {"logprobs": item.logprobs} if item.kind == _MESSAGE else {}
            self._emit(f"{_STEMS[item.kind]}.done", **item.address, text=item.text, **more)
            self._emit("content_part.done", **item.address, part=item.part())
        self._emit("output_item.done", output_index=item.index, item=item.body())

    def _finish(self, finish: Finish, usage: Usage) -> None:
        reason = _INCOMPLETE.get(finish)
        # Agents take a completed response with neither a message nor a call as a reason to ask again.
        if not reason and all(item.kind == _REASONING for item in self._items):
            self._begin(_MESSAGE)
        if self._items and self._items[-1].kind == _MESSAGE:
            self._move_logprobs(self._items[-1])
        self._end_item(status := "incomplete" if reason else "completed")
        ending = {"incomplete_details": {"reason": reason}} if reason else {"completed_at": int(time.time())}
        self._response |= {"status": status, "usage": _usage_body(usage), **ending}
        self._emit(status, response=self._snapshot())

    def _snapshot(self) -> Body:
        return self._response | {"output": [item.body() for item in self._items]}

    def _emit(self, kind: str, **fields: object) -> None:
        name = kind if kind == "error" else f"response.{kind}"
        self._events.append({"type": name, "sequence_number": self._event_count, **fields})
        self._event_count += 1

    def _take_events(self) -> list[Body]:
        events, self._events = self._events, []
        return events


def _with_bytes(entry: Body) -> Body:
    """A token's logprobs. Unlike a chat's, they cannot have null for `bytes`."""
    others = {"top_logprobs": list(map(_with_bytes, entry["top_logprobs"]))} if "top_logprobs" in entry else {}
    return {"token": entry["token"], "bytes": list(bytes_of(entry)), "logprob": entry["logprob"], **others}


def _usage_body(usage: Usage) -> Body:
    # Clients require the two counts that are 0 here, and a generation's usage has neither.
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }

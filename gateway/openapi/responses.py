"""OpenAI's Responses API, as far as it needs no stored state."""

from ...schemas.wire.chat import EFFORTS, MOST_TOOLS
from ...schemas.wire.sampling import MOST_LOGPROBS
from ..openai.responses.order import CHAT_FIELDS, SAMPLING_FIELDS
from .generation import CHAT_OPTIONS, FUNCTION_DETAILS, SAMPLING, SCHEMA_DETAILS, TOOL_MODE
from .notation import (
    COUNT,
    EVENTS,
    FLAG,
    JSON,
    TEXT,
    Body,
    Operation,
    either,
    list_of,
    map_of,
    one_of,
    or_null,
    record,
    ref,
    said,
    whole,
)

_LOGPROBS, _STATUSES = list_of(ref("TokenLogprobs")), ("in_progress", "completed", "incomplete")
_ITEM = {"id": TEXT, "status": one_of(*_STATUSES)}
_CONTENT = either(TEXT, list_of(ref("ResponsePart")))
_FORMAT = record({"type": one_of("text", "json_object", "json_schema")}, {"schema": map_of({}), **SCHEMA_DETAILS})
_ALLOWED = {"type": one_of("allowed_tools"), "mode": one_of("auto", "required"), "tools": list_of(ref("ResponseTool"))}
# A response repeats these.
_OPTIONS = {
    "instructions": or_null(TEXT),
    "max_output_tokens": or_null(whole(1)),
    "temperature": or_null(SAMPLING["temperature"]),
    "top_p": or_null(SAMPLING["top_p"]),
    "top_logprobs": or_null(whole(0, MOST_LOGPROBS)),
    "reasoning": or_null(record({}, {"effort": or_null(one_of(*EFFORTS)), "summary": said("Ignored.", or_null(TEXT))})),
    "metadata": map_of({}),
    "parallel_tool_calls": FLAG,
    "text": record({}, {"format": _FORMAT}),
    "tool_choice": either(TOOL_MODE, ref("ResponseTool"), record(_ALLOWED)),
    "tools": list_of(ref("ResponseTool"), maxItems=MOST_TOOLS),
    "truncation": one_of("auto", "disabled"),
}
_IN_ITEM = {"item_id": TEXT, "output_index": COUNT}
_IN_PART = _IN_ITEM | {"content_index": COUNT}
_FAILURE = {"code": or_null(TEXT), "message": TEXT, "param": or_null(TEXT)}


def _event(kinds: str, fields: Body) -> Body:
    names = [kind if kind == "error" else f"response.{kind}" for kind in kinds.split()]
    return record({"type": one_of(*names), "sequence_number": COUNT, **fields})


SCHEMAS = {
    "ResponseTool": record({"type": one_of("function"), "name": TEXT}, FUNCTION_DETAILS),
    "ResponsePart": either(
        record({"type": one_of("input_text", "reasoning_text", "summary_text"), "text": TEXT}),
        record({"type": one_of("output_text"), "text": TEXT}, {"annotations": list_of({}), "logprobs": _LOGPROBS}),
        record({"type": one_of("input_image"), "image_url": TEXT}, {"detail": TEXT}),
    ),
    "ResponseItem": either(
        record(
            {"role": one_of("system", "developer", "user", "assistant"), "content": _CONTENT},
            {"type": one_of("message"), **_ITEM},
        ),
        record(
            {"type": one_of("reasoning")},
            {**dict.fromkeys(("content", "summary"), list_of(ref("ResponsePart"))), **_ITEM},
        ),
        record({"type": one_of("function_call"), "call_id": TEXT, "name": TEXT, "arguments": TEXT}, _ITEM),
        record({"type": one_of("function_call_output"), "call_id": TEXT, "output": _CONTENT}, _ITEM),
    ),
    "ResponseRequest": record(
        {"model": TEXT},
        {
            "input": either(TEXT, list_of(ref("ResponseItem"))),
            **{name: one for name, one in (SAMPLING | CHAT_OPTIONS).items() if name in SAMPLING_FIELDS | CHAT_FIELDS},
            **_OPTIONS,
            "include": said("Only message.output_text.logprobs adds anything.", list_of(TEXT)),
            "stream": FLAG,
            "priority": whole(0),
        },
    ),
    "Response": record(
        {
            "id": TEXT,
            "object": one_of("response"),
            "created_at": COUNT,
            "completed_at": or_null(COUNT),
            "model": TEXT,
            "status": one_of(*_STATUSES, "failed"),
            "error": or_null(record({"code": TEXT, "message": TEXT})),
            "incomplete_details": or_null(record({"reason": one_of("max_output_tokens", "degenerate")})),
            "output": list_of(ref("ResponseItem")),
            "usage": or_null(ref("ResponseUsage")),
            "store": said("Always false.", FLAG),
            "previous_response_id": {"type": "null"},
            **_OPTIONS,
        }
    ),
    "ResponseUsage": record(
        {
            **dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), COUNT),
            "input_tokens_details": record({"cached_tokens": COUNT, "cache_write_tokens": said("Always 0.", COUNT)}),
            "output_tokens_details": record({"reasoning_tokens": said("Always 0.", COUNT)}),
        }
    ),
    "ResponseEvent": either(
        _event("created in_progress completed incomplete failed", {"response": ref("Response")}),
        _event("output_item.added output_item.done", {"output_index": COUNT, "item": ref("ResponseItem")}),
        _event("content_part.added content_part.done", {**_IN_PART, "part": ref("ResponsePart")}),
        _event("reasoning_text.delta", {**_IN_PART, "delta": TEXT}),
        _event("reasoning_text.done", {**_IN_PART, "text": TEXT}),
        _event("output_text.delta", {**_IN_PART, "delta": TEXT, "logprobs": _LOGPROBS}),
        _event("output_text.done", {**_IN_PART, "text": TEXT, "logprobs": _LOGPROBS}),
        _event("function_call_arguments.delta", {**_IN_ITEM, "delta": TEXT}),
        _event("function_call_arguments.done", {**_IN_ITEM, "name": TEXT, "arguments": TEXT}),
        _event("error", {**_FAILURE, "error": record({**_FAILURE, "type": TEXT})}),
    ),
}

OPERATIONS = (
    Operation(
        "post",
        "/v1/responses",
        "respond",
        "Answers a conversation that is given as items",
        {JSON: ref("Response"), EVENTS: ref("ResponseEvent")},
        {JSON: ref("ResponseRequest")},
        infers=True,
    ),
)

"""How a request for a response becomes a chat, and how the answer becomes items and events."""

import pytest
from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from inferfleet.gateway.openai.orders import parse_chat
from inferfleet.gateway.openai.responses.order import parse_response
from inferfleet.gateway.openai.responses.reply import ResponseReply
from inferfleet.schemas.wire.generation import Finish, Progress, Usage
from inferfleet.workers.generation.tool_calls import call_piece, call_start

from .test_openai_bodies import joined, refusal, token

SCHEMA = {"type": "object", "properties": {}}
FUNCTION = {"name": "f", "description": "Does it.", "parameters": SCHEMA, "strict": True}
TOOL, NAMED = {"type": "function", **FUNCTION}, {"type": "function", "name": "f"}
CALL = {"type": "function_call", "call_id": "c1", "name": "f", "arguments": "{}"}
USAGE = Usage(20, 5, 16)
PIECES = [
    Progress(reasoning="Let me "),
    Progress("I'll ", reasoning="see."),
    Progress("ask.", tool_calls=[call_start(0, "f", "{", "c1")]),
    Progress(tool_calls=[call_piece(0, "}"), call_start(1, "f", "", "c2")]),
    Progress(tool_calls=[call_piece(1, "{}")], finish=Finish.TOOL_CALLS, usage=USAGE),
]


@pytest.fixture(scope="module")
def as_event():
    """Reads an event with every check that the `openai` package can make."""
    return TypeAdapter(ResponseStreamEvent).validate_python


def new_reply(**fields):
    return ResponseReply("m", parse_response({"input": "hi", "tools": [TOOL], **fields}))


def test_a_request_is_the_chat_that_says_the_same():
    parts = [{"type": "input_text", "text": "See"}, {"type": "input_image", "image_url": "data:,", "detail": "low"}]
    response = {
        "instructions": "Be brief.",
        "input": [{"role": "developer", "content": "Really."}, {"type": "message", "role": "user", "content": parts}],
        "tools": [TOOL],
        "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [NAMED]},
        "text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}, "verbosity": "medium"},
        "reasoning": {"effort": "low", "summary": "auto"},
        "include": ["reasoning.encrypted_content", "message.output_text.logprobs"],
        "max_output_tokens": 9,
        "truncation": "auto",
        "background": False,
    }
    image = {"type": "image_url", "image_url": {"url": "data:,", "detail": "low"}}
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "f"}}]}
    chat = {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "system", "content": "Really."},
            {"role": "user", "content": [{"type": "text", "text": "See"}, image]},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}},
        "reasoning_effort": "low",
        "logprobs": True,
        "max_tokens": 9,
        "truncate_prompt_tokens": -1,
    }
    shared = {"parallel_tool_calls": False, "temperature": 0, "top_k": 3, "stream": True, "store": True}
    assert parse_response(response | shared).generations == parse_chat(chat | shared).generations


def test_output_that_is_sent_back_is_one_message_of_the_assistant():
    output = [item.model_dump() for item in Response(**new_reply().body([joined(PIECES)])).output]
    late = {"role": "assistant", "content": "Wait."}
    result = {"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_text", "text": "4"}]}
    hidden = {"type": "reasoning", "summary": [], "encrypted_content": "x"}
    calls = [{"id": one, "type": "function", "function": {"name": "f", "arguments": "{}"}} for one in ("c1", "c2")]
    assert parse_response({"input": [*output, late, result, hidden, CALL]}).generations[0].prompt == [
        {"role": "assistant", "reasoning_content": "Let me see.", "content": "I'll ask.\nWait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c1", "content": "4"},
        {"role": "assistant", "content": None, "tool_calls": calls[:1]},
    ]


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": {"id": "c"}}, "conversation"),
        ({"background": True}, "background"),
        ({"n": 2}, "n"),
        ({"max_tokens": 2}, "max_tokens"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"instructions": []}, "instructions"),
        ({"tools": [TOOL, {"type": "web_search"}]}, "tools[1].type"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type"),
        ({"tool_choice": NAMED}, "tool_choice"),
        ({"tool_choice": {"type": "allowed_tools", "tools": []}}, "tool_choice.mode"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format.type"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
        ({"input": []}, "input"),
        ({"input": [{"id": "msg_1"}]}, "input[0].type"),
        ({"input": [{"role": "tool", "content": ""}]}, "input[0].role"),
        ({"input": [CALL | {"call_id": None}]}, "input[0].call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]},
            "input[0].content[0].file_id",
        ),
    ],
)
def test_a_request_that_cannot_be_served_names_the_field_as_it_was_written(change, field):
    assert refusal(parse_response, {"input": "hi"} | change)["param"] == field


def test_events_fill_one_item_after_another_and_end_in_the_unstreamed_response(as_event):
    reply, state = new_reply(stream=True), ResponseStreamState(input_tools=omit, text_format=omit)
    events = [event for piece in PIECES for event in reply.events(0, piece)] + reply.last_events()
    seen = [one for event in events for one in state.handle_event(as_event(event))]

    def filling(stem, deltas, has_part=True):
        inner = [*[f"{stem}.delta"] * deltas, f"{stem}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    calls = [*filling("function_call_arguments", 2, False), *filling("function_call_arguments", 1, False)]
    expected = [
        "created",
        "in_progress",
        *filling("reasoning_text", 2),
        *filling("output_text", 2),
        *calls,
        "completed",
    ]
    assert [(one.sequence_number, one.type) for one in seen] == [(n, f"response.{k}") for n, k in enumerate(expected)]
    assert [one.snapshot for one in seen if hasattr(one, "snapshot")] == ["I'll ", "I'll ask.", "{", "{}", "{}"]
    streamed, whole = events[-1]["response"], new_reply().body([joined(PIECES)])
    assert [item | {"id": ""} for item in streamed["output"]] == [item | {"id": ""} for item in whole["output"]]
    assert (whole["usage"]["total_tokens"], whole["usage"]["input_tokens_details"]["cached_tokens"]) == (25, 16)


@pytest.mark.parametrize(
    ("progress", "status", "items"),
    [
        (Progress(finish=Finish.STOP), "completed", [("message", "completed")]),
        (Progress(reasoning="Hm", finish=Finish.LENGTH), "incomplete", [("reasoning", "incomplete")]),
        (
            Progress("a", tool_calls=[call_start(0, "f", "{")], finish=Finish.LENGTH),
            "incomplete",
            [("message", "completed"), ("function_call", "incomplete")],
        ),
    ],
)
def test_only_the_item_that_was_cut_is_incomplete(progress, status, items):
    progress.usage = USAGE
    response = Response(**new_reply().body([progress]))
    assert (response.status, [(item.type, item.status) for item in response.output]) == (status, items)
    assert status == "completed" or response.incomplete_details.reason == "max_output_tokens"


def test_logprobs_wait_for_their_text():
    reply, entries = new_reply(top_logprobs=1), [token(b"\xc3", -1), token(b"\xa9", -2), token(b"<end>", -3)]
    pieces = [Progress("", [1], entries[:1]), Progress("é", [2], entries[1:2])]
    pieces.append(Progress("", [3], entries[2:], Finish.STOP, USAGE))
    events = [event for piece in pieces for event in reply.events(0, piece)]
    assert [event["logprobs"] for event in events if "logprobs" in event] == [entries[:2], entries]


def test_an_error_ends_the_stream_with_a_failed_response(as_event):
    reply = new_reply(stream=True)
    count = len(reply.events(0, Progress("So far")))
    error = {"message": "it was cut", "type": "server_error", "param": None, "code": "unavailable"}
    first, last = map(as_event, reply.failure_events(error))
    assert (first.type, first.code, first.error, first.sequence_number) == ("error", "unavailable", error, count)
    assert (last.type, last.response.error.message, last.response.output_text) == (
        "response.failed",
        "it was cut",
        "So far",
    )

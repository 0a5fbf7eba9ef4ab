"""OpenAI's completions and chat, and vLLM's routes for tokens."""

from ...schemas.wire.chat import CHAT_RULES, EFFORTS, MOST_TOOLS
from ...schemas.wire.generation import Finish
from ...schemas.wire.sampling import MOST_LOGPROBS, SAMPLING_RULES
from ..openai.orders import GUIDED, MOST_CHOICES_EACH, ROLES
from .notation import (
    COUNT,
    EVENTS,
    FLAG,
    JSON,
    NUMBER,
    SOME_TEXT,
    TEXT,
    Body,
    Operation,
    between,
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

_ANY_MAP, _IDS = map_of({}), list_of(whole(0))
_PROMPT = either(SOME_TEXT, _IDS | {"minItems": 1})
_MESSAGES = list_of(ref("Message"), minItems=1)
_STRUCTURES = {
    "json": either(_ANY_MAP, TEXT),
    "json_object": FLAG,
    "regex": SOME_TEXT,
    "choice": list_of(SOME_TEXT, minItems=1),
    "grammar": SOME_TEXT,
}
TOOL_MODE = one_of("auto", "none", "required")
FUNCTION_DETAILS = {"description": or_null(TEXT), "parameters": or_null(_ANY_MAP), "strict": or_null(FLAG)}
SCHEMA_DETAILS = {"name": TEXT, "description": TEXT, "strict": or_null(FLAG)}
# What the rules say, and then what they cannot. Each route has a `logprobs` of its own.
SAMPLING = {
    **{name: rule.schema for name, rule in SAMPLING_RULES.items() if rule.schema and name != "logprobs"},
    "max_tokens": said("0 only with `echo` or `prompt_logprobs`.", whole(0)),
    "logit_bias": said("By token id.", map_of(between(-100, 100))),
    "response_format": record(
        {"type": one_of("text", "json_object", "json_schema")},
        {"json_schema": record({"schema": _ANY_MAP}, SCHEMA_DETAILS)},
    ),
    "structured_outputs": said("Exactly one of these.", record({}, _STRUCTURES)),
    "truncate_prompt_tokens": said("How many of the prompt's last tokens to keep. -1 keeps what fits.", whole(-1)),
}
CHAT_OPTIONS = {
    **{name: rule.schema for name, rule in CHAT_RULES.items() if rule.schema},
    "tools": list_of(ref("Tool"), maxItems=MOST_TOOLS),
    "tool_choice": either(
        TOOL_MODE,
        ref("Tool"),
        record(
            {
                "type": one_of("allowed_tools"),
                "allowed_tools": record({"mode": one_of("auto", "required"), "tools": list_of(ref("Tool"))}),
            }
        ),
    ),
    "reasoning_effort": one_of(*EFFORTS),
}
_GENERATING = {
    **SAMPLING,
    **{name: _STRUCTURES[kind] | {"deprecated": True} for name, kind in GUIDED.items()},
    "max_completion_tokens": whole(1),
    "n": whole(1, MOST_CHOICES_EACH),
    "echo": FLAG,
    "stream": FLAG,
    "stream_options": record({}, {"include_usage": FLAG}),
    "priority": whole(0),
}
_TOKEN = {"token": TEXT, "bytes": or_null(list_of(whole(0, 255))), "logprob": NUMBER}
_RANKED = record({"logprob": NUMBER, "rank": or_null(COUNT), "decoded_token": TEXT})
_ABOUT_PROMPT = {"prompt_token_ids": _IDS, "prompt_logprobs": list_of(or_null(said("By token id.", map_of(_RANKED))))}
_REASONING = dict.fromkeys(("reasoning", "reasoning_content"), TEXT)
_CALL_PIECE = record(
    {"index": COUNT, "function": record({"arguments": TEXT}, {"name": TEXT})}, {"id": TEXT, "type": one_of("function")}
)


def _reply(kind: str, content: Body, logprobs: Body) -> Body:
    """A completion tells of its prompt in each choice, and a chat beside its choices."""
    in_choice, beside = (_ABOUT_PROMPT, {}) if kind == "text_completion" else ({}, _ABOUT_PROMPT)
    choice = {"index": COUNT, **content, "logprobs": or_null(logprobs), "finish_reason": or_null(one_of(*Finish))}
    head = {"id": TEXT, "object": one_of(kind), "created": COUNT, "model": TEXT}
    choices = list_of(record(choice, {"token_ids": _IDS, **in_choice}))
    return record({**head, "choices": choices}, {"usage": or_null(ref("Usage")), **beside})


def _events(chunk: str) -> Body:
    return either(ref(chunk), ref("OpenAiError"), one_of("[DONE]"))


SCHEMAS = {
    "CompletionRequest": record(
        {"model": TEXT, "prompt": either(_PROMPT, list_of(_PROMPT, minItems=1))},
        {**_GENERATING, "logprobs": whole(0, MOST_LOGPROBS)},
    ),
    "Completion": _reply(
        "text_completion",
        {"text": TEXT},
        record(
            {
                "tokens": list_of(TEXT),
                "token_logprobs": list_of(or_null(NUMBER)),
                "top_logprobs": list_of(or_null(map_of(NUMBER))),
                "text_offset": list_of(COUNT),
            }
        ),
    ),
    "Tool": record({"type": one_of("function"), "function": record({"name": TEXT}, FUNCTION_DETAILS)}),
    "ToolCall": record({"id": TEXT, "type": one_of("function"), "function": record({"name": TEXT, "arguments": TEXT})}),
    "MessagePart": either(
        record({"type": one_of("text"), "text": TEXT}),
        record({"type": one_of("image_url"), "image_url": record({"url": TEXT}, {"detail": TEXT})}),
    ),
    "Message": record(
        {"role": one_of(*ROLES)},
        {
            "content": said("Null only beside calls or reasoning.", or_null(either(TEXT, list_of(ref("MessagePart"))))),
            "name": TEXT,
            "tool_calls": list_of(ref("ToolCall")),
            "tool_call_id": TEXT,
            **_REASONING,
        },
    ),
    "ChatRequest": record(
        {"model": TEXT, "messages": _MESSAGES},
        {**_GENERATING, **CHAT_OPTIONS, "logprobs": FLAG, "top_logprobs": whole(0, MOST_LOGPROBS)},
    ),
    "TokenLogprobs": record({**_TOKEN, "top_logprobs": list_of(record(_TOKEN))}),
    "ChatLogprobs": record({"content": list_of(ref("TokenLogprobs")), "refusal": or_null(TEXT)}),
    "ChatCompletion": _reply(
        "chat.completion",
        {
            "message": record(
                {"role": one_of("assistant"), "content": or_null(TEXT), "refusal": or_null(TEXT)},
                {"tool_calls": list_of(ref("ToolCall")), **_REASONING},
            )
        },
        ref("ChatLogprobs"),
    ),
    "ChatChunk": _reply(
        "chat.completion.chunk",
        {
            "delta": record(
                {},
                {"role": one_of("assistant"), "content": or_null(TEXT), "tool_calls": list_of(_CALL_PIECE)}
                | _REASONING,
            )
        },
        ref("ChatLogprobs"),
    ),
    "TokenizeRequest": said(
        "Exactly one of `prompt`, `messages` and `content`.",
        record(
            {},
            {
                **dict.fromkeys(("model", "prompt", "content"), TEXT),
                "messages": _MESSAGES,
                **CHAT_OPTIONS,
                **dict.fromkeys(("add_special_tokens", "add_special"), FLAG),
                "priority": whole(0),
            },
        ),
    ),
    "Tokens": record({"count": COUNT, "max_model_len": or_null(COUNT), "tokens": _IDS}),
    "DetokenizeRequest": record({"tokens": _IDS}, {"model": TEXT, "priority": whole(0)}),
    "Detokenized": record({"prompt": TEXT, "content": said("The same, for llama.cpp's clients.", TEXT)}),
}

OPERATIONS = (
    Operation(
        "post",
        "/v1/completions",
        "complete",
        "Continues a prompt",
        {JSON: ref("Completion"), EVENTS: _events("Completion")},
        {JSON: ref("CompletionRequest")},
        infers=True,
    ),
    Operation(
        "post",
        "/v1/chat/completions",
        "chat",
        "Answers a conversation",
        {JSON: ref("ChatCompletion"), EVENTS: _events("ChatChunk")},
        {JSON: ref("ChatRequest")},
        infers=True,
    ),
    Operation(
        "post",
        "/tokenize",
        "tokenize",
        "Gives the tokens of a text or a conversation",
        {JSON: ref("Tokens")},
        {JSON: ref("TokenizeRequest")},
        infers=True,
    ),
    Operation(
        "post",
        "/detokenize",
        "detokenize",
        "Gives the text of tokens",
        {JSON: ref("Detokenized")},
        {JSON: ref("DetokenizeRequest")},
        infers=True,
    ),
)

"""The bodies of OpenAI's routes, and of those beside them."""

import asyncio
import json

import orjson

from fuzz.targets.base import (
    LIMITS,
    MODEL,
    as_json,
    config_of,
    form_of,
    refusals,
    target,
    use,
)
from inferfleet.gateway.extensions import generate
from inferfleet.gateway.http import codec as http_codec
from inferfleet.gateway.openai import embeddings, orders, replies, rerank, tokens, transcriptions
from inferfleet.gateway.openai.responses.order import parse_response
from inferfleet.gateway.openai.responses.reply import ResponseReply
from inferfleet.schemas.config.pbtxt import parse_config
from inferfleet.schemas.errors import InferenceError
from inferfleet.schemas.wire import messages
from inferfleet.schemas.wire.generation import Finish, Progress, Usage, as_inputs, describe_tensors, parse_generation
from inferfleet.schemas.wire.requests import parse_request
from inferfleet.schemas.wire.tensor import make_tensor

GENERATOR = parse_config(b'backend: "llm"', "")[0]
describe_tensors(GENERATOR)
_STRING = 'input {{ name: "{}" data_type: TYPE_STRING dims: 1 }} '
_SCORE = 'name: "m" backend: "python" max_batch_size: 2 output { name: "score" data_type: TYPE_FP32 dims: 1 } '
EMBEDDER = config_of(_SCORE + _STRING.format("text"))
RERANKER = config_of(_SCORE + _STRING.format("query") + _STRING.format("document"))
_TEXTS = (_STRING.format("text") + _STRING.format("segments")).replace("input", "output")
TRANSCRIBER = config_of(_SCORE + _STRING.format("audio") + _TEXTS)
FORM = "multipart/form-data; boundary=b"
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object"}, "strict": True}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,", "detail": "low"}}]},
        {"role": "assistant", "content": None, "reasoning": "r", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "4"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "chat_template_kwargs": {"enable_thinking": False},
}


@target(
    as_json({"x": [[1, 2]], "id": "r", "parameters": {"k": 1}}),
    as_json({"prompt": ["a", [1, 2]], "n": 2, "seed": 1, "stop": ["x"], "logprobs": 1, "echo": True, "max_tokens": 3}),
    as_json({"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}], "top_p": 0.5, "stream": True}),
    as_json({"prompt": "a", "temperature": 1, "stream": True, "stream_options": {"include_usage": True}}),
)
def generation_body(data):
    with refusals():
        body = http_codec.load_object(data, LIMITS)
        with refusals():
            use(parse_request(generate.as_inference(body, MODEL), None, LIMITS))
        for parse, reply in (
            (orders.parse_completion, replies.CompletionReply),
            (orders.parse_chat, replies.ChatReply),
        ):
            with refusals():
                answer(parse(body), reply)


def assert_travels(generation):
    """An instance reads what a gateway has accepted, and reads it alike."""
    try:
        read = parse_generation(messages.Request(inputs := as_inputs(generation)))
    except InferenceError as error:
        raise AssertionError("only the instance refuses it") from error
    assert as_inputs(read) == inputs, (inputs, as_inputs(read))


def answer(order, reply_type):
    for generation in order.generations:
        assert_travels(generation)
    whole = Progress("a", finish=Finish.STOP, usage=Usage(1, 1, 0))
    orjson.dumps([reply_type("m", order).body([whole]), reply_type("m", order).events(0, whole)])


@target(
    as_json(CHAT),
    as_json({"messages": [{"role": "assistant", "content": "a"}], "continue_final_message": True, "echo": True}),
    as_json(CHAT | {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CALL]}}}),
    as_json(CHAT | {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}, "logit_bias": {"1": 2}}),
    as_json(CHAT | {"guided_choice": ["a"], "bad_words": ["b"], "prompt_logprobs": 1, "return_token_ids": True}),
)
def chat_body(data):
    with refusals():
        answer(orders.parse_chat(http_codec.load_object(data, LIMITS)), replies.ChatReply)


@target(
    as_json({"input": "a", "instructions": "b", "reasoning": {"effort": "low"}, "include": [], "truncation": "auto"}),
    as_json({"input": "a", "text": {"format": {"type": "json_schema", "schema": {}}}, "max_output_tokens": 5}),
    as_json(
        {
            "input": [
                {"role": "user", "content": [{"type": "input_image", "image_url": "data:,", "detail": "low"}]},
                {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "r"}]},
                {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
                {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
                {"type": "function_call_output", "call_id": "c", "output": "4"},
            ],
            "tools": [{"type": "function", **FUNCTION}],
            "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
        }
    ),
)
def response_body(data):
    with refusals():
        answer(parse_response(http_codec.load_object(data, LIMITS)), ResponseReply)


@target(*map(as_json, (CHAT, {"prompt": "a"}, {"content": "a", "add_special": True}, {"tokens": [1, 2]})))
def tokens_body(data):
    for parse in (tokens.parse_tokenize, tokens.parse_detokenize):
        with refusals():
            assert_travels(parse(http_codec.load_object(data, LIMITS)))


@target(
    as_json(CHAT | {"parameters": {"stop": ["a"], "seed": 1, "stream": True}}),
    as_json({"text_input": "a", "sampling_parameters": '{"seed": 1}', "structured_outputs": {"regex": "a"}}),
    as_json({"messages": [json.dumps(CHAT["messages"])], "chat_parameters": {"tools": []}, "task": "tokenize"}),
)
def generate_options(data):
    with refusals():
        body = generate.as_inference(http_codec.load_object(data, LIMITS), GENERATOR)
        parse_generation(parse_request(body, None, LIMITS))


class Answering:
    """In place of a Fanout and its model."""

    def __init__(self):
        self.parameters, self._requests = {}, []

    def hold(self, size):
        assert size >= 0

    def submit(self, request):
        body = {"inputs": messages.tensors_as_bytes(request.inputs), "parameters": self.parameters}
        self._requests.append((parse_request(messages.decode(messages.pack(body))[0]), request.outputs))

    async def answers(self):
        for number, (request, wanted) in enumerate(self._requests):
            rows = request.inputs[0].shape[0]
            outputs = [
                make_tensor("score", "FP32", [rows, 1], [0.5] * rows),
                make_tensor("text", "BYTES", [1], ["a"]),
                make_tensor("segments", "BYTES", [1], ['[{"start": 0, "end": 1, "text": "a"}]']),
            ]
            yield number, messages.Answer("1", [one for one in outputs if one.name in wanted], {}, {}, 0)


@target(
    as_json({"input": ["a", "b", "c"], "encoding_format": "base64", "dimensions": 1, "truncate": True}),
    as_json({"input": "a", "prompt_name": "query", "user": "u"}),
)
def embeddings_body(data):
    with refusals():
        asyncio.run(embeddings.embed(Answering(), EMBEDDER, http_codec.load_object(data, LIMITS), len(data)))


@target(
    as_json({"query": "q", "documents": ["a", "b", "c"], "top_n": 1, "max_tokens_per_doc": 5, "truncate": True}),
    as_json({"query": "q", "documents": [{"text": "a", "id": 1}, "b"], "return_documents": True}),
)
def rerank_body(data):
    with refusals():
        asyncio.run(rerank.rerank(Answering(), RERANKER, http_codec.load_object(data, LIMITS), len(data)))


@target(
    form_of(model="m", file="RIFF\0\r\n--", temperature=0.5),
    form_of(file="a", stream="false", response_format="vtt", language="en"),
)
def transcription_form(data):
    with refusals():
        body = transcriptions.read_fields(data, FORM)
        asyncio.run(transcriptions.transcribe(Answering(), TRANSCRIBER, body, len(data)))

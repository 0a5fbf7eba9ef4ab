"""How a generate body's messages and options reach a text generator."""

import json

import pytest

from inferfleet.gateway.extensions.generate import as_inference
from inferfleet.schemas.config.pbtxt import parse_config
from inferfleet.schemas.errors import InferenceError
from inferfleet.schemas.wire.generation import describe_tensors, parse_generation
from inferfleet.schemas.wire.requests import parse_request
from inferfleet.schemas.wire.sampling import Sampling

CONFIG = parse_config(b'backend: "llm"', "")[0]
describe_tensors(CONFIG)
HI = [{"role": "user", "content": "hi"}]
SAMPLING = {"stop": ["a", "b"], "temperature": 0.5, "response_format": {"type": "json_object"}}
CHAT = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"}


def read(**body):
    return parse_generation(parse_request(as_inference(body, CONFIG)))


def test_every_way_to_give_messages_and_options_means_the_same():
    as_text = {"messages": HI, "sampling_parameters": SAMPLING, "chat_parameters": CHAT}
    expected = read(**{name: json.dumps(value) for name, value in as_text.items()})
    assert (expected.sampling.stop, expected.chat.must_call) == (("a", "b"), True)
    for body in (
        as_text,
        {name: [json.dumps(value)] for name, value in as_text.items()},
        {"parameters": as_text},
        {"messages": HI, **SAMPLING, **CHAT, "seed": None},
        {"messages": HI, "temperature": "0.5", "parameters": {**SAMPLING, **CHAT}},
        {**as_text, "sampling_parameters": json.dumps(SAMPLING | {"temperature": None}), "temperature": 0.5},
        {**as_text, "chat_parameters": {"tool_choice": "required"}, "tools": CHAT["tools"], "stop": ["a", "b"]},
    ):
        assert read(**body) == expected


def test_other_parameters_stay_parameters_and_a_single_value_in_the_input_wins():
    body = {"text_input": "a", "sampling_parameters": '{"seed": 1}', "seed": 2, "top_k": 3, "priority": 1}
    assert (read(**body).sampling, as_inference(body, CONFIG)["parameters"]) == (
        Sampling(seed=1, top_k=3),
        {"priority": 1},
    )


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"sampling_parameters": {"stop": ["a"]}, "stop": ["b"]}, "'stop' is also in 'sampling_parameters'"),
        ({"sampling_parameters": [1], "seed": 1}, "'sampling_parameters' must be a JSON object"),
        ({"chat_parameters": 5}, "'chat_parameters' must be a JSON object"),
        ({"guided_choice": ["a"]}, "'guided_choice' has invalid type"),
        (CHAT, "'tool_choice' needs 'messages'"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(body, cause):
    with pytest.raises(InferenceError, match=cause):
        read(text_input="a", **body)

"""What OpenAI's requests are read as, and what their answers are written as."""

import struct

import orjson
import pytest

from inferfleet.gateway.openai.embeddings import Embedder
from inferfleet.gateway.openai.errors import failure_of
from inferfleet.gateway.openai.orders import parse_chat, parse_completion
from inferfleet.gateway.openai.replies import ChatReply, CompletionReply
from inferfleet.gateway.openai.strings import string_rows
from inferfleet.schemas.errors import Code, InferenceError
from inferfleet.schemas.wire.generation import Finish, Progress, Usage
from inferfleet.schemas.wire.messages import Answer
from inferfleet.schemas.wire.sampling import Sampling
from inferfleet.schemas.wire.tensor import Tensor

HI = [{"role": "user", "content": "hi"}]


def refusal(parse, body):
    with pytest.raises(InferenceError) as caught:
        parse(body)
    status, _, content = failure_of(caught.value)
    assert status == 400
    return orjson.loads(content)["error"]


@pytest.mark.parametrize(
    "change",
    [
        *({"prompt": prompt} for prompt in (None, "", [], [[]], ["a", ""], [1, "a"], [True], [-1], [2**31], [[[1]]])),
        *({"n": n} for n in (0, 129, 1.5, "2", True)),
        {"prompt": ["a"] * 9, "n": 128},
        {"echo": True, "logprobs": 0},
        {"echo": True, "prompt": [1]},
        {"logprobs": True},
        {"max_tokens": 0},
        {"max_completion_tokens": 0},
        {"stream": "yes"},
        {"stream_options": []},
        {"best_of": 2},
        {"suffix": "end"},
        {"logit_bias": {"1": 1}},
        {"typical_p": 0.1},
        {"messages": HI},
    ],
)
def test_a_completion_that_cannot_be_served_names_the_field(change):
    assert refusal(parse_completion, {"prompt": "hi"} | change)["param"] == next(iter(change))


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": 2}, "logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": ["hi"]}, "messages[0]"),
        ({"messages": [*HI, {"role": "tool", "content": "4"}]}, "messages[1].role"),
        ({"messages": [{"role": [], "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
    ],
)
def test_a_chat_that_cannot_be_served_names_the_field(change, field):
    assert refusal(parse_chat, {"messages": HI} | change)["param"] == field


def test_fields_that_ask_for_nothing_are_ignored():
    idle = {"user": "me", "metadata": {"a": "b"}, "store": True, "audio": None, "logit_bias": {}, "stop": None}
    idle |= {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "logprobs": False}
    assert parse_chat({"messages": HI} | idle).generations[0].sampling == Sampling()


def test_the_choices_of_a_prompt_have_seeds_of_their_own_within_64_bits():
    choices = parse_completion({"prompt": ["a", [1]], "n": 2, "seed": 2**63 - 1}).choices()
    assert [(c.prompt, c.sampling.seed) for c in choices] == [(p, s) for p in ("a", [1]) for s in (2**63 - 1, -(2**63))]


def test_usage_counts_a_prompt_once_and_finish_reasons_pass_unchanged():
    reply = CompletionReply("m", parse_completion({"prompt": ["a", "b"], "n": 2}))
    usages = [Usage(40, 1, 32), Usage(40, 2, 16), Usage(20, 3, 0), Usage(20, 4, 16)]
    body = orjson.loads(orjson.dumps(reply.body([Progress(finish=Finish.DEGENERATE, usage=one) for one in usages])))
    details = {"prompt_tokens_details": {"cached_tokens": 16}}
    assert body["usage"] == {"prompt_tokens": 60, "completion_tokens": 10, "total_tokens": 70} | details
    assert body["choices"][0]["finish_reason"] == "degenerate"


def token(data, logprob, *others):
    entry = {"token": data.decode(errors="replace"), "bytes": list(data), "logprob": logprob}
    return entry | {"top_logprobs": list(others)}


def test_parts_of_a_character_stay_apart_in_logprobs_and_share_an_offset():
    entries = [token(b"ab", -1), token(b"\xc3", -2, token(b"\xc4", -1)), token(b"\xa9", -3), token(b"c", -4)]
    reply = CompletionReply("m", parse_completion({"prompt": "a", "logprobs": 1}))
    logprobs = reply.body([Progress("abéc", [], entries, Finish.STOP, Usage(1, 4, 0))])["choices"][0]["logprobs"]
    assert logprobs["tokens"] == ["ab", r"bytes:\xc3", r"bytes:\xa9", "c"]
    assert logprobs["top_logprobs"][1] == {r"bytes:\xc4": -1, r"bytes:\xc3": -2}
    assert logprobs["text_offset"] == [0, 2, 2, 3]


def test_a_token_without_text_or_logprobs_gives_no_event():
    reply = ChatReply("m", parse_chat({"messages": HI, "logprobs": True, "stream": True}))
    event = reply.event(0, Progress("a", [1], [token(b"a", 0, token(b"b", -9999))]))
    assert event["choices"][0]["logprobs"]["content"][0]["top_logprobs"][0]["logprob"] == -9999
    assert reply.event(0, Progress("", [2])) is None


def config_of(dims=(1,), kind="TYPE_STRING", outputs=("y",), max_batch_size=4):
    inputs = [{"name": "x", "data_type": kind, "dims": list(dims)}]
    floats = [{"name": name, "data_type": "TYPE_FP32"} for name in outputs]
    return {"name": "m", "max_batch_size": max_batch_size, "input": inputs, "output": floats}


def embedder(**changes):
    return Embedder.of(config_of(**changes))


def test_which_models_embed_and_how_they_are_called():
    assert string_rows(config_of(), "x", ["a", "b"]).shape == (2, 1)
    unbatched = config_of(dims=[-1], max_batch_size=0)
    assert (Embedder.of(unbatched).most_texts, string_rows(unbatched, "x", ["a"]).shape) == (1, (1,))
    assert embedder(outputs=["states", "sentence_embedding"]).outputs == ("sentence_embedding",)
    assert [embedder(dims=[2]), embedder(kind="TYPE_INT32"), embedder(outputs=["a", "b"])] == [None] * 3


def test_an_output_must_be_one_vector_for_each_text():
    def vectors(shape, count):
        answer = Answer("1", [Tensor("y", "FP32", shape, struct.pack("<4f", 1, 2, 3, 4))], {}, {}, 0)
        return [vector.cast("f").tolist() for vector in embedder().vectors(answer, count)]

    assert (vectors((4,), 1), vectors((2, 1, 2), 2)) == ([[1, 2, 3, 4]], [[1, 2], [3, 4]])
    with pytest.raises(InferenceError, match=r"shape \[1, 2, 2\]"):
        vectors((1, 2, 2), 1)


def test_overload_says_when_to_try_again():
    status, headers, content = failure_of(InferenceError(Code.RESOURCE_EXHAUSTED, "full", retry_after=3))
    assert (status, dict(headers)["retry-after"], orjson.loads(content)["error"]["type"]) == (503, "3", "server_error")

"""What OpenAI's requests are read as, and what their answers are written as."""

import struct

import orjson
import pytest

from inferfleet.gateway.openai.embeddings import Embedder
from inferfleet.gateway.openai.errors import failure_of
from inferfleet.gateway.openai.orders import parse_chat, parse_completion
from inferfleet.gateway.openai.replies import ChatReply, CompletionReply
from inferfleet.gateway.openai.strings import string_rows
from inferfleet.gateway.openai.tokens import parse_detokenize, parse_tokenize
from inferfleet.schemas.errors import Code, InferenceError
from inferfleet.schemas.wire.generation import Finish, Generation, Progress, Usage
from inferfleet.schemas.wire.messages import Answer
from inferfleet.schemas.wire.tensor import Tensor
from inferfleet.workers.generation.tool_calls import call_piece, call_start

HI = [{"role": "user", "content": "hi"}]
TOOL = {"type": "function", "function": {"name": "f", "strict": True}}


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
        {"echo": 1},
        {"prompt_logprobs": -1, "echo": True, "logprobs": 1},
        {"guided_regex": 5},
        {"guided_choice": ["a"], "structured_outputs": {"regex": "a"}},
        {"guided_json": {"type": "object"}, "response_format": {"type": "json_object"}},
        {"use_beam_search": True},
        {"truncation_side": "right"},
        {"tools": [TOOL]},
        {"logprobs": True},
        {"max_tokens": 0},
        {"max_completion_tokens": 0},
        {"stream": "yes"},
        {"stream_options": []},
        {"best_of": 2},
        {"suffix": "end"},
        {"logit_bias": {"one": 1}},
        {"typical_p": 0.1},
        {"messages": HI},
    ],
)
def test_a_completion_that_cannot_be_served_names_the_field(change):
    assert refusal(parse_completion, {"prompt": "hi"} | change)["param"] == next(iter(change))


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": 2}, "logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": ["hi"]}, "messages[0]"),
        ({"messages": [*HI, {"role": "function", "content": "4"}]}, "messages[1].role"),
        ({"messages": [{"role": [], "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].function"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
    ],
)
def test_a_chat_that_cannot_be_served_names_the_field(change, field):
    assert refusal(parse_chat, {"messages": HI} | change)["param"] == field


def test_fields_that_ask_for_nothing_are_ignored():
    idle = {"user": "me", "metadata": {"a": "b"}, "store": True, "audio": None, "logit_bias": {}, "stop": None}
    idle |= {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "logprobs": False}
    idle |= {"use_beam_search": False, "length_penalty": 1.0, "vllm_xargs": {}, "request_id": "r", "echo": False}
    assert parse_chat({"messages": HI} | idle).generations == [Generation(HI)]
    assert parse_completion({"prompt": "hi"} | idle | {"logprobs": None}).generations == [Generation("hi")]


@pytest.mark.parametrize(("kind", "value"), [("json", {}), ("regex", "a+"), ("choice", ["a"]), ("grammar", "a: b")])
def test_vllms_older_fields_give_a_structure(kind, value):
    assert parse_chat({"messages": HI, f"guided_{kind}": value}).generations[0].sampling.structure[:2] == (kind, value)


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
    _, event = reply.events(0, Progress("a", [1], [token(b"a", 0, token(b"b", -9999))]))
    assert event["choices"][0]["logprobs"]["content"][0]["top_logprobs"][0]["logprob"] == -9999
    assert reply.events(0, Progress("", [2])) == []


def joined(pieces):
    whole = Progress()
    for piece in pieces:
        whole.add(piece)
    return whole


def scored(*spellings):
    """Prompt logprobs, in which token n has the id n and two likelier alternatives."""
    likelier = [token(b"x", -0.25) | {"id": 90, "rank": 1}, token(b"y", -0.5) | {"id": 91, "rank": 2}]
    first, *rest = [token(data, -n, *likelier) | {"id": n, "rank": 5} for n, data in enumerate(spellings)]
    return [first | {"logprob": None, "rank": None, "top_logprobs": []}, *rest]


@pytest.mark.parametrize(
    ("prompt", "spellings", "text", "offsets"),
    [
        ("aé!", [b"a", b"\xc3", b"\xa9", b"!"], "aé!", [0, 1, 1, 2]),
        # The tokenizer adds a token and a space.
        ("s t", [b"<s>", b" s", b" t"], "s t", [0, 0, 1]),
        ("s", [b"<s>", b"s"], "s", [0, 0]),
        # Truncated.
        ("one two", [b" t", b"wo"], "one two", [3, 5]),
        ([0, 1, 2], [b"<s>", b"\xc3", b"\xa9"], "<s>é", [0, 3, 3]),
    ],
)
def test_an_echo_puts_the_prompts_tokens_where_they_are_in_the_text(prompt, spellings, text, offsets):
    order = parse_completion({"prompt": prompt, "echo": True, "logprobs": 1})
    pieces = [Progress(prompt_logprobs=scored(*spellings)), Progress("z", [9], [token(b"z", -9)])]
    pieces.append(Progress(finish=Finish.LENGTH, usage=Usage(len(spellings), 1, 0)))
    (choice,) = CompletionReply("m", order).body([joined(pieces)])["choices"]
    logprobs = choice["logprobs"]
    assert (choice["text"], logprobs["text_offset"]) == (text + "z", [*offsets, len(text)])
    assert logprobs["token_logprobs"] == [None, *range(-1, -len(spellings), -1), -9]
    assert logprobs["top_logprobs"][:2] == [None, {"x": -0.25, logprobs["tokens"][1]: -1}]
    reply = CompletionReply("m", order)
    first, _ = (event for piece in pieces for event in reply.events(0, piece))
    assert first["choices"] == [choice | {"finish_reason": None}] and "prompt_logprobs" not in choice


def test_an_echo_asks_for_the_prompts_logprobs_only_where_it_needs_them():
    def asked(**fields):
        return parse_completion({"prompt": "a", "echo": True} | fields).generations[0].sampling.prompt_logprobs

    assert [asked(), asked(max_tokens=0), asked(prompt=[1]), asked(logprobs=3, prompt_logprobs=1)] == [None, 0, 0, 3]


def test_vllms_fields_stand_in_a_completions_choice_and_beside_a_chats():
    wishes, ending = {"prompt_logprobs": 1, "return_token_ids": True}, {"finish": Finish.STOP, "usage": Usage(2, 1, 0)}
    whole = Progress("c", [7], prompt_logprobs=scored(b"a", b"b"), prompt_token_ids=[0, 1], **ending)
    second = {"1": {"logprob": -1, "rank": 5, "decoded_token": "b"}}
    second["90"] = {"logprob": -0.25, "rank": 1, "decoded_token": "x"}
    about = {"prompt_logprobs": [None, second], "prompt_token_ids": [0, 1]}
    (choice,) = CompletionReply("m", parse_completion({"prompt": "ab"} | wishes)).body([whole])["choices"]
    chat = ChatReply("m", parse_chat({"messages": HI} | wishes)).body([whole])
    opening, last = ChatReply("m", parse_chat({"messages": HI, "stream": True} | wishes)).events(0, whole)
    assert [{name: place[name] for name in about} for place in (choice, chat, opening)] == [about] * 3
    assert choice["token_ids"] == chat["choices"][0]["token_ids"] == last["choices"][0]["token_ids"] == [7]


def test_the_openai_package_adds_chunks_up_to_the_whole_messages_and_they_can_be_sent_back():
    from openai.lib.streaming.chat import ChatCompletionStreamState
    from openai.types.chat import ChatCompletion, ChatCompletionChunk

    calls = [call_piece(0, "1}"), call_start(1, "f", "{}", "c2")]
    pieces = [
        [Progress(reasoning="H"), Progress(reasoning="m"), Progress(finish=Finish.LENGTH, usage=Usage(1, 2, 0))],
        [
            Progress(tool_calls=[call_start(0, "f", '{"a": ', "c1")]),
            Progress(tool_calls=calls, finish=Finish.TOOL_CALLS, usage=Usage(1, 2, 0)),
        ],
    ]
    order = parse_chat({"messages": HI, "tools": [TOOL], "n": 2, "stream": True})
    reply, state, seen = ChatReply("m", order), ChatCompletionStreamState(), []
    # The second choice is the first to be heard of.
    for index in (1, 0):
        for event in (event for piece in pieces[index] for event in reply.events(index, piece)):
            seen += state.handle_chunk(ChatCompletionChunk(**event))
    assert [one.arguments for one in seen if one.type.endswith("arguments.done")] == ['{"a": 1}', "{}"]
    whole = ChatCompletion(**ChatReply("m", order).body(list(map(joined, pieces))))
    sent_back = [
        parse_chat({"messages": [choice.message.model_dump() for choice in completion.choices]}).generations[0].prompt
        for completion in (whole, state.current_completion_snapshot)
    ]
    assert sent_back[0] == sent_back[1]
    assert [(one["content"], len(one.get("tool_calls", ()))) for one in sent_back[0]] == [("", 0), (None, 2)]
    assert whole.choices[0].message.reasoning == whole.choices[0].message.reasoning_content == "Hm"


def test_a_chat_echoes_only_the_assistants_own_last_message():
    def content(role):
        reply = ChatReply("m", parse_chat({"messages": [{"role": role, "content": "a"}], "echo": True}))
        return reply.body([Progress("b")])["choices"][0]["message"]["content"]

    assert (content("assistant"), content("user")) == ("ab", "b")


def test_what_is_tokenized_and_with_which_special_tokens():
    bodies = [
        {"prompt": ""},
        {"content": "a"},
        {"content": "a", "add_special": True},
        {"messages": HI, "tools": [TOOL]},
    ]
    assert [parse_tokenize(body).sampling.add_special_tokens for body in bodies] == [None, False, True, None]
    assert parse_tokenize(bodies[-1]).chat.tools == (TOOL,)
    for change in ({"prompt": [1]}, {"prompt": "a", "messages": HI}, {"tools": [TOOL]}, {"return_token_strs": True}):
        assert refusal(parse_tokenize, {"prompt": "a"} | change)["param"] == next(iter(change))
    assert refusal(parse_detokenize, {"tokens": [-1]})["param"] == "tokens"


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

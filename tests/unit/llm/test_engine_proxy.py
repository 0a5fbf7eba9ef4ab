"""What is sent to OpenAI-compatible engines and read from them, in the shapes of those that cannot run here."""

import asyncio
import contextlib
import json
import re
from dataclasses import replace

import pytest
from aiohttp import web

from inferfleet.schemas.config.engine_urls import check_engine_urls
from inferfleet.schemas.errors import Code, ConfigError, InferenceError, LoadError
from inferfleet.schemas.wire.chat import parse_chat_options
from inferfleet.schemas.wire.generation import Finish, Generation, Progress, Task, Usage
from inferfleet.schemas.wire.sampling import Sampling
from inferfleet.workers.backends.openai.address import Address, read_address
from inferfleet.workers.backends.openai.answer import AnswerReader, Events, refusal
from inferfleet.workers.backends.openai.figures import Tally, parse_figures
from inferfleet.workers.backends.openai.images import check_images, read_image_hosts
from inferfleet.workers.backends.openai.request import as_request
from inferfleet.workers.backends.openai.served import Dialect, Served, choose_served
from inferfleet.workers.backends.openai.special_stops import with_special_stops
from inferfleet.workers.backends.openai.vllm_arguments import (
    as_flags,
    device_variables,
    read_arguments,
    secret_variables,
    served_name,
)
from inferfleet.workers.generation.generator import Load, Run
from inferfleet.workers.generation.tool_calls import call_piece, call_start
from inferfleet.workers.placement import Slot
from support.backends.loading import Loaded
from support.models import write_model
from support.waiting import PATIENCE

HI = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"title": name}}} for name in "fg"]
NAMED = {"type": "function", "function": {"name": "g"}}


def config_of(**parameters):
    return {"backend": "openai", "parameters": {name: {"string_value": text} for name, text in parameters.items()}}


def body_for(dialect, prompt="hi", tenant="", chat=None, **sampling):
    generation = Generation(
        prompt, Sampling(max_tokens=5, **sampling), tenant=tenant, chat=parse_chat_options(chat or {})
    )
    return as_request(generation, Served("m", "m", 0, dialect))[1]


def added(dialect, chat=None, **sampling):
    """The fields that some options add to a chat's request."""
    plain = body_for(dialect, HI)
    return {name: value for name, value in body_for(dialect, HI, "", chat, **sampling).items() if name not in plain}


def reader(tenant="", **sampling):
    return AnswerReader(Generation("hi", Sampling(**sampling), tenant=tenant), Dialect.OTHER)


def read(answer, **chunk):
    return answer.read(json.dumps(chunk).encode())


def test_values_are_sent_only_when_set():
    plain = body_for(Dialect.TENSORRT_LLM)
    assert plain.keys() == {"model", "prompt", "stream", "stream_options", "max_tokens"}
    given = {"top_k": 3, "repetition_penalty": 1.2, "seed": 0, "ignore_eos": True, "min_p": 0.1, "stop": ("x",)}
    assert body_for(Dialect.SGLANG, **given) == plain | given
    assert body_for(Dialect.VLLM, logprobs=0) == plain | {"logprobs": 1, "return_token_ids": True}
    chat = body_for(Dialect.OTHER, [{"role": "user", "content": "hi"}], logprobs=3)
    assert (chat["logprobs"], chat["top_logprobs"], "prompt" in chat) == (True, 3, False)


def test_a_value_that_asks_for_nothing_overrides_the_engines_default():
    usual = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
    given = usual | {"top_k": 0, "min_p": 0, "repetition_penalty": 1}
    assert body_for(Dialect.TENSORRT_LLM, **given) == body_for(Dialect.TENSORRT_LLM) | given
    assert body_for(Dialect.VLLM, **given) == body_for(Dialect.VLLM) | given | {"top_k": -1}
    assert body_for(Dialect.OTHER, **given) == body_for(Dialect.OTHER) | usual


def test_the_salt_is_made_of_the_tenant_and_the_callers_salt():
    callers = [("a", ""), ("b", ""), ("", "a"), ("a", "a/@" * 80)]
    salts = {body_for(Dialect.VLLM, tenant=tenant, cache_salt=salt)["cache_salt"] for tenant, salt in callers * 2}
    # vLLM refuses a longer one, and some punctuation.
    assert len(salts) == 4 and all(salt.isalnum() and len(salt) <= 128 for salt in salts)
    assert body_for(Dialect.LLAMA_CPP, tenant="a") == body_for(Dialect.LLAMA_CPP) | {"cache_prompt": False}
    read(answer := reader(tenant="a"), usage={"prompt_tokens_details": {"cached_tokens": 16}})
    assert answer.usage.cached_tokens == 0


@pytest.mark.parametrize(
    ("stops", "fields"),
    [
        (("</answer>", "."), {}),
        (("<|turn|>", "."), {"stop_token_ids": [3, 7]}),
        (("b<|turn|>",), {"skip_special_tokens": False, "spaces_between_special_tokens": False}),
    ],
)
async def test_vllm_is_told_of_the_special_tokens_in_stops(stops, fields):
    class Client:
        async def ask_if_there(self, route, question):
            assert route == "/tokenize" and question["return_token_strs"]
            pieces = re.findall(r"<\|turn\|>|.", question["prompt"])
            return {"token_strs": pieces, "tokens": [7 if len(piece) > 1 else ord(piece) for piece in pieces]}

    body = body_for(Dialect.VLLM, stop=stops, stop_token_ids=(3,))
    changed = await with_special_stops(Client(), Dialect.VLLM, Generation("hi"), "/completions", body)
    assert changed == ("/completions", body | fields)


def test_llama_cpp_has_its_own_names_and_no_salt():
    body = body_for(Dialect.LLAMA_CPP, repetition_penalty=1.2, seed=-1)
    assert body == body_for(Dialect.OTHER) | {"repeat_penalty": 1.2, "seed": 2**32 - 2}
    with pytest.raises(InferenceError, match="cache_salt"):
        body_for(Dialect.LLAMA_CPP, cache_salt="s")


def test_vllms_sampling_fields_reach_the_engines_that_have_them():
    shared = {"min_tokens": 2, "stop_token_ids": (3,), "skip_special_tokens": False, "logit_bias": {"4": 1}}
    given = shared | {"allowed_token_ids": (4,), "bad_words": ("x",), "add_special_tokens": True}
    assert added(Dialect.VLLM, **given) == given
    assert added(Dialect.VLLM, truncate_prompt_tokens=9) == {"truncate_prompt_tokens": 9, "truncation_side": "left"}
    assert added(Dialect.SGLANG, include_stop_str_in_output=True, **shared) == shared | {"no_stop_trim": True}
    assert body_for(Dialect.LLAMA_CPP, add_special_tokens=True) == body_for(Dialect.LLAMA_CPP)


@pytest.mark.parametrize(
    ("dialect", "options", "words"),
    [
        (Dialect.LLAMA_CPP, {"bad_words": ("x",)}, "llama.cpp.*'bad_words'"),
        (Dialect.LLAMA_CPP, {"prompt_logprobs": 0}, "'prompt_logprobs'"),
        (Dialect.LLAMA_CPP, {"structured_outputs": {"regex": "a"}}, "'structured_outputs.regex'"),
        (Dialect.LLAMA_CPP, {"response_format": {"type": "json_object"}, "chat": {"tools": TOOLS}}, "with 'tools'"),
        (Dialect.SGLANG, {"allowed_token_ids": (1,)}, "SGLang.*'allowed_token_ids'"),
        (Dialect.SGLANG, {"return_token_ids": True}, "'return_token_ids'"),
        (Dialect.SGLANG, {"chat": {"add_generation_prompt": False}}, "'add_generation_prompt'"),
        (Dialect.OTHER, {"prompt_logprobs": 1}, "unknown kind.*'prompt_logprobs'"),
    ],
)
def test_a_field_that_the_engine_would_ignore_is_refused(dialect, options, words):
    with pytest.raises(InferenceError, match=words) as raised:
        added(dialect, **options)
    assert raised.value.code == Code.INVALID_ARGUMENT


def test_a_structure_is_given_in_each_engines_form():
    schema, choice = {"json": {"type": "null"}}, {"choice": ["a.", "b"]}
    described = {"name": "answer", "schema": {"type": "null"}}
    assert added(Dialect.VLLM, structured_outputs=schema)["response_format"]["json_schema"] == described
    assert added(Dialect.SGLANG, structured_outputs=schema)["response_format"]["json_schema"]["strict"]
    assert added(Dialect.VLLM, structured_outputs=choice) == {"structured_outputs": choice}
    assert added(Dialect.SGLANG, structured_outputs=choice) == {"regex": r"(a\.|b)"}
    assert added(Dialect.SGLANG, structured_outputs={"grammar": "g"}) == {"ebnf": "g"}
    for given in ({"type": "json_object"}, {"type": "json_schema", "json_schema": described | {"strict": False}}):
        assert added(Dialect.OTHER, response_format=given) == {"response_format": given}


def test_tools_and_template_options_are_given_in_each_engines_form():
    named = {"tools": TOOLS, "tool_choice": NAMED, "parallel_tool_calls": False}
    assert added(Dialect.VLLM, named) == named
    assert added(Dialect.LLAMA_CPP, named) == {"tools": TOOLS, "tool_choice": "none", "json_schema": {"title": "g"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}}
    fields = added(Dialect.SGLANG, {"tools": TOOLS, "tool_choice": allowed})
    assert fields == {"tools": TOOLS[1:], "tool_choice": "required"}
    chat = {"documents": ({"text": "t"},), "reasoning_effort": "none", "chat_template_kwargs": {"x": 1}}
    assert added(Dialect.VLLM, chat | {"include_reasoning": False}) == chat
    variables = {"documents": chat["documents"], "reasoning_effort": "none", "enable_thinking": False, "x": 1}
    assert added(Dialect.LLAMA_CPP, chat) == {"chat_template_kwargs": variables}
    assert added(Dialect.VLLM, {"continue_final_message": True})["add_generation_prompt"] is False
    (sent,) = body_for(Dialect.VLLM, [{"role": "assistant", "content": "", "reasoning_content": "r"}])["messages"]
    assert sent["reasoning"] == sent["reasoning_content"] == "r"


def delta(index=None, call_id=None, name=None, arguments=None):
    return {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    "deltas",
    [
        [delta(0, "a", "get", ""), delta(0, None, None, '{"x"'), delta(0, None, None, ":1}"), delta(1, "b", "put")],
        [delta(3, "a"), delta(3, None, "g"), delta(3, None, "et", '{"x":1}'), delta(5, "b", "put", "{}")],
        [delta(0, "a", "g"), delta(0, "a", "get", '{"x"'), delta(0, "a", "get", ":1}"), delta(0, "b", "put", {})],
        [delta(0, "a", "get"), delta(0, "other", None, '{"x":1}'), delta(1, "b", "put")],
        [delta(None, "a", "get", {"x": 1}), delta(None, "b", "put")],
        [delta(0, "a", "get"), delta(1, "b", "put", "{}"), delta(0, None, None, '{"x":1}')],
    ],
)
def test_calls_do_not_depend_on_how_the_engine_cuts_them(deltas):
    answer, whole = reader(), Progress()
    choices = [*({"delta": {"tool_calls": [one]}} for one in deltas), {"finish_reason": "stop"}]
    for choice in choices:
        whole.add(read(answer, choices=[choice]) or Progress())
    assert whole.tool_calls == [call_start(0, "get", '{"x":1}', "a"), call_start(1, "put", "{}", "b")]
    assert answer.finish == Finish.TOOL_CALLS


def test_a_call_that_is_cut_short_ends_with_length():
    answer = reader()
    first = read(answer, choices=[{"delta": {"reasoning": "hm", "tool_calls": [delta(0, "a", "f", "{")]}}])
    assert first == Progress(reasoning="hm", tool_calls=[call_start(0, "f", "{", "a")])
    last = read(answer, choices=[{"delta": {"tool_calls": [delta(0, "a", "f", '"')]}, "finish_reason": "length"}])
    assert (last.tool_calls, answer.finish) == ([call_piece(0, '"')], Finish.LENGTH)


def showing(url):
    return Generation([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}])


def test_an_image_passes_as_data_or_from_a_listed_host():
    hosts = read_image_hosts(config_of(image_hosts="A.test, b.test:9000"))
    for url in ("data:image/svg+xml;base64,AA+/AA==", "https://a.TEST/x%40.png?s=1&t=2", "http://b.test:9000/"):
        check_images(showing(url), hosts)
    for url in (
        *("file:///a.png", "/a.png", "data:text/plain;base64,AAAA", "data:image/png;base64,/../a.png", "//a.test/"),
        *("http://c.test/", "http://a.test.c.test/", "http://a.test:9000/", "http://b.test/", "ftp://a.test/"),
        *("http://a.test@c.test/", "http://a.test/@c.test/", "http://a.test\\.c.test/", "http://a.test#.c.test/"),
        *("http://a.test?.c.test/", "http://a.test/\n", " http://a.test/", "http://a\u3002test/", "http://a%2etest/"),
    ):
        with pytest.raises(InferenceError, match=r"content\[0\].*data:image/png.*'image_hosts'"):
            check_images(showing(url), hosts)


@contextlib.asynccontextmanager
async def proxy_for(folder, dialect, answers, **parameters):
    """A backend in front of a mock that has one answer for each route, and the bodies that the mock was sent."""
    answers, bodies = answers | {"/v1/models": {"data": [{"id": "m", "owned_by": dialect}]}}, {}

    async def handle(request):
        bodies[request.path] = await request.json() if request.can_read_body else None
        return web.json_response(answers.get(request.path), status=200 if request.path in answers else 404)

    await (runner := web.ServerRunner(web.Server(handle))).setup()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        parameters |= {"base_url": f"http://127.0.0.1:{runner.addresses[0][1]}", "metrics_url": "none"}
        lines = [
            f'parameters {{ key: "{key}" value {{ string_value: "{text}" }} }}' for key, text in parameters.items()
        ]
        config = "\n".join(['backend: "openai"', *lines])
        proxy = (await asyncio.to_thread(Loaded, write_model(folder, "model", config, {}), "MODEL")).model.backend
        await proxy.begin(None)
        stack.push_async_callback(proxy._watch.client.close)
        yield proxy, bodies


@pytest.mark.parametrize(("prompt", "max_tokens"), [("ab", 0), (HI, 1)])
async def test_vllm_scores_a_prompt_in_an_unstreamed_answer(tmp_path, prompt, max_tokens):
    scores = {
        "8": {"logprob": -3, "rank": 5, "decoded_token": "b"},
        "9": {"logprob": -1, "rank": 1, "decoded_token": "c"},
    }
    of_prompt = {"prompt_token_ids": [7, 8], "prompt_logprobs": [None, scores]}
    choice, usage = {"token_ids": [9], "finish_reason": "length"}, {"prompt_tokens": 2, "completion_tokens": 1}
    answers = {
        "/v1/completions": {"choices": [choice | of_prompt | {"text": "c"}], "usage": usage},
        "/v1/chat/completions": of_prompt | {"choices": [choice | {"message": {"content": "c"}}], "usage": usage},
        "/detokenize": {"prompt": "a"},
    }
    sampling, pieces = Sampling(max_tokens=max_tokens, prompt_logprobs=1, return_token_ids=True), asyncio.Queue()
    async with proxy_for(tmp_path, Dialect.VLLM, answers) as (proxy, bodies):
        proxy.start(Run(Generation(prompt, sampling), None, pieces.put_nowait))
        first, last = [await asyncio.wait_for(pieces.get(), PATIENCE) for _ in range(2)]
    sent = bodies["/v1/chat/completions" if max_tokens else "/v1/completions"]
    assert (sent["stream"], sent["max_tokens"], sent.keys() & {"echo", "stream_options"}) == (False, 1, set())
    best = {"token": "c", "bytes": [99], "logprob": -1, "id": 9, "rank": 1}
    assert first.prompt_logprobs == [
        {"token": "a", "bytes": [97], "logprob": None, "id": 7, "rank": None, "top_logprobs": []},
        {"token": "b", "bytes": [98], "logprob": -3, "id": 8, "rank": 5, "top_logprobs": [best]},
    ]
    assert (first.text, first.prompt_token_ids) == ("c" * max_tokens, [7, 8])
    assert (last.finish, last.usage) == (Finish.LENGTH, Usage(2, max_tokens, 0))


async def test_only_an_image_from_a_listed_host_reaches_the_engine(tmp_path):
    answers = {"/tokenize": {"tokens": [4]}}
    async with proxy_for(tmp_path, Dialect.VLLM, answers, image_hosts="a.test") as (proxy, bodies):
        with pytest.raises(InferenceError, match="image_hosts"):
            await proxy.convert(replace(showing("http://b.test/x.png"), task=Task.TOKENIZE))
        assert "/tokenize" not in bodies
        listed = replace(showing("http://a.test/x.png"), task=Task.TOKENIZE)
        assert (await proxy.convert(listed)).token_ids == [4]
    assert bodies["/tokenize"]["messages"] == body_for(Dialect.VLLM, listed.prompt)["messages"] == listed.prompt


async def test_an_engine_that_cannot_tokenize_says_so_and_stays_in_use(tmp_path):
    async with proxy_for(tmp_path, Dialect.SGLANG, {"/detokenize": {"text": "<s>"}}) as (proxy, bodies):
        assert await proxy.convert(Generation([1], task=Task.DETOKENIZE)) == Progress("<s>")
        assert bodies["/detokenize"] == {"model": "m", "tokens": [1], "skip_special_tokens": False}
        with pytest.raises(InferenceError, match="does not offer /tokenize") as raised:
            await proxy.convert(Generation(HI, task=Task.TOKENIZE))
        assert raised.value.code == Code.UNIMPLEMENTED and proxy.has_room(None)
    async with proxy_for(tmp_path, Dialect.TENSORRT_LLM, {}) as (proxy, _):
        with pytest.raises(InferenceError, match="TensorRT-LLM, does not support the task 'tokenize'"):
            await proxy.convert(Generation("hi", task=Task.TOKENIZE))


@pytest.mark.parametrize("size", [1, 3, 100])
def test_events_do_not_depend_on_how_the_stream_is_cut(size):
    stream, events = ': ping\n\ndata: "語"\r\n\r\nevent: x\ndata:[1,\ndata:2]\n\ndata: cut'.encode(), Events()
    found = [event for start in range(0, len(stream), size) for event in events.feed(stream[start : start + size])]
    assert list(map(json.loads, found)) == ["語", [1, 2]]


def test_a_completions_logprobs_become_entries_and_the_usage_may_come_last():
    answer = reader(logprobs=1)
    logprobs = {"tokens": ["é"], "token_logprobs": [-2.0], "top_logprobs": [{"é": -2.0, "a": -0.5}]}
    progress = read(answer, choices=[{"text": "é", "token_ids": [9], "logprobs": logprobs, "finish_reason": "length"}])
    best = {"token": "a", "bytes": [97], "logprob": -0.5}
    assert progress == Progress(
        "é", [9], [{"token": "é", "bytes": [195, 169], "logprob": -2.0, "top_logprobs": [best]}]
    )
    assert (answer.finish, answer.usage) == (Finish.LENGTH, Usage(0, 1, 0))
    usage = {"prompt_tokens": 20, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 16}}
    assert read(answer, choices=[], usage=usage) is None and answer.usage == Usage(20, 1, 16)


@pytest.mark.parametrize(
    ("event", "code", "words"),
    [
        (b'{"error": {"message": "too long", "code": 400}}', Code.INVALID_ARGUMENT, "too long"),
        (b'{"object": "error", "message": "too long", "code": 400}', Code.INVALID_ARGUMENT, "too long"),
        (b'{"error": "out of memory"}', Code.INTERNAL, "out of memory"),
        (b'{"choices": [{"finish_reason": "abort"}]}', Code.ABORTED, "'abort'"),
        (b'{"choices": [{"text": 5}]}', Code.INTERNAL, "not a chunk"),
        (b"[]", Code.INTERNAL, "not a chunk"),
        (b"<html>", Code.INTERNAL, "not JSON"),
    ],
)
def test_a_fault_in_a_stream_is_named(event, code, words):
    with pytest.raises(InferenceError, match=words) as raised:
        reader().read(event)
    assert raised.value.code == code


def test_only_a_refusal_of_the_request_is_the_callers_fault():
    codes = {status: refusal(status, {"detail": "why"}).code for status in (400, 422, 429, 500)}
    assert list(codes.values()) == [Code.INVALID_ARGUMENT] * 2 + [Code.RESOURCE_EXHAUSTED, Code.INTERNAL]
    assert {refusal(status, "").code for status in (307, 401, 403, 404, 503)} == {Code.UNAVAILABLE}
    assert refusal(422, {"detail": "why"}).message == "why" and "sk-" not in refusal(401, "bad key sk-12").message


def test_the_identity_tells_weights_apart_under_one_name():
    def served(root, created):
        card = {"id": "chat", "root": root, "created": created, "owned_by": "vllm", "max_model_len": 4096}
        return choose_served({"data": [card]}, None)

    assert served("org/a", 1) == served("org/a", 2) == Served("chat", "chat root=org/a", 4096, Dialect.VLLM)
    assert served("org/a", 1).identity != served("org/b", 1).identity
    two = {"data": [{"id": "a"}, {"id": "b"}]}
    assert choose_served(two, "b") == Served("b", "b", 0, Dialect.OTHER)
    for listing, words in ((two, "lists 'a', 'b', so the parameter 'model'"), ("<html>", "not a list of models")):
        with pytest.raises(LoadError, match=words):
            choose_served(listing, None)


def test_each_engines_metrics_are_read():
    vllm = """# HELP vllm:num_requests_running 99
vllm:num_requests_running{engine="0",model_name="a b}"} 3.0
vllm:num_requests_running{engine="1",model_name="a b}"} 1.0
vllm:num_requests_waiting{engine="0"} 2.0 1700000000
vllm:num_requests_waiting_by_reason{reason="capacity"} 9.0
vllm:gpu_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="1"} 0.75
vllm:prompt_tokens_total{engine="0"} 1.5e+06
vllm:generation_tokens_total{engine="0"} NaN
"""
    assert parse_figures(vllm) == {"running": 4, "waiting": 2, "kv_use": 0.5, "prompt_tokens": 1_500_000}
    sglang = """sglang:num_running_reqs{priority="",tp_rank="0"} 3
sglang:num_running_reqs{priority="",tp_rank="1"} 3
sglang:num_running_reqs{priority="10",tp_rank="0"} 2
sglang:token_usage{tp_rank="0"} 0.4
"""
    assert parse_figures(sglang) == {"running": 3, "kv_use": 0.4}
    trtllm = 'trtllm_num_requests_waiting{dp_rank="0"} 1\r\ntrtllm_kv_cache_utilization 0.1\r\n'
    assert parse_figures(trtllm) == {"waiting": 1, "kv_use": 0.1}
    assert parse_figures('[{"iter": 1}]') == {}


def test_the_counters_outlast_a_restart_and_missing_metrics():
    tally = Tally()
    for total in (1000, 1010, 5):
        tally.hear({"running": 3, "generated_tokens": total})
        tally.count_own(2, 100)
    assert tally.load(1) == Load(running=3, prompt_tokens=6, generated_tokens=15)
    tally.hear({})
    tally.count_own(0, 4)
    assert tally.load(1) == Load(running=1, prompt_tokens=6, generated_tokens=19)


@pytest.mark.parametrize(
    "parameters",
    [
        {"base_url": "http://me:secret@engine/v1"},
        {"base_url": "http://engine:secret/v1"},
        {"base_url": "engine/secret"},
        {"metrics_url": "http://engine/metrics?token=secret"},
        {"api_key": "secret"},
        {"api_key_variable": "sk-secret"},
    ],
)
def test_a_secret_in_the_configuration_is_refused_and_not_repeated(parameters):
    with pytest.raises(ConfigError, match=next(iter(parameters))) as raised:
        check_engine_urls(config_of(**parameters))
    assert "secret" not in str(raised.value)


def test_the_key_goes_to_the_engine_alone(monkeypatch):
    monkeypatch.setenv("ENGINE_KEY", "secret\n")
    address = read_address(config_of(base_url="http://engine:80/", api_key_variable="ENGINE_KEY"))
    assert address.base_url == "http://engine:80/v1" and "secret" not in repr(address)
    assert address.headers_for("http://engine:80/metrics") == {"Authorization": "Bearer secret"}
    assert address.headers_for("http://engine:8002/metrics") == {}


async def test_metrics_are_read_until_the_engine_is_idle_and_no_redirect_is_followed(monkeypatch):
    from inferfleet.workers.backends.openai import watch

    asked, running = [], [2, 1, 0]

    async def answer(reader, writer):
        asked.append((await reader.readuntil(b"\r\n\r\n")).split()[1].decode())
        if asked[-1] == "/metrics":
            writer.write(b"HTTP/1.0 200 OK\r\n\r\nvllm:num_requests_running %d\n" % running.pop(0))
        else:
            writer.write(b"HTTP/1.0 307 Moved\r\nLocation: /elsewhere\r\n\r\n")
        writer.close()

    monkeypatch.setattr(watch, "_READING_SECONDS", 0)
    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        address, tally, seen = Address(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"), Tally(), []
        served = Served("m", "m", 0, Dialect.VLLM)
        watcher = watch.Watch(address, served, tally, lambda: False, lambda: seen.append(tally.load(0).running))
        before = asyncio.all_tasks()
        watcher.follow_load()
        await asyncio.gather(*asyncio.all_tasks() - before)
        with pytest.raises(LoadError, match="redirects are not followed"):
            await watcher.client.served(None)
        await watcher.client.close()
    assert seen == [2, 1, 0] and asked == ["/metrics"] * 3 + ["/v1/models"]


def test_engine_arguments_become_flags(tmp_path):
    given = {"model": "m", "enforce_eager": "true", "enable_prefix_caching": False, "seed": None, "dtype": "half"}
    given |= {"served-model-name": ["a", "b"], "speculative_config": {"method": "ngram"}, "disable_log_stats": True}
    (file := tmp_path / "model.json").write_text(json.dumps(given))
    arguments = read_arguments(file)
    flags = ["--enforce-eager", "--no-enable-prefix-caching", "--dtype", "half", "--served-model-name", "a", "b"]
    assert as_flags(arguments) == [*flags, "--speculative-config", '{"method": "ngram"}']
    assert served_name(arguments) == "a"
    assert as_flags({"hf_token": "t"}) == [] and secret_variables({"hf_token": "t"}) == {"HF_TOKEN": "t"}
    for text, words in (("{", "not valid JSON"), ("[]", "with a 'model'"), ('{"model": "m", "host": "::"}', "'host'")):
        file.write_text(text)
        with pytest.raises(LoadError, match=words):
            read_arguments(file)


def test_vllm_is_given_its_gpus_within_the_workers():
    def devices(slot, visible=None, arguments=None, **parameters):
        environment = {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
        return device_variables(config_of(**parameters), slot, arguments or {}, environment).get("CUDA_VISIBLE_DEVICES")

    gpu, model = Slot("s", "GPU", 1), Slot("s", "MODEL")
    assert (devices(gpu), devices(gpu, "4,6"), devices(model, "4,6")) == ("1", "6", None)
    assert devices(model, "4,5,6", GPU_DEVICE_IDS="0, 2") == "4,6"
    with pytest.raises(ConfigError, match="needs KIND_MODEL"):
        devices(gpu, arguments={"tensor_parallel_size": 2})
    with pytest.raises(LoadError, match="asks for GPU 2"):
        devices(model, "4,6", GPU_DEVICE_IDS="2")

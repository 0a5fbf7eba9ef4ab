"""OpenAI's API and Triton's generate routes on a real fleet, called with the `openai` package."""

import asyncio
import base64
import contextlib
import http.client
import json
import os
import queue
import select
import signal

import numpy as np
import pytest
import tritonclient.grpc

from inferfleet.schemas.wire.names import escape
from support.batch import scored
from support.batch_files import line_for, outcome_of, start_batch
from support.jobs import JobCaller
from support.llm.llm_models import byte_tokenizer, tiny_model
from support.models import Puppet, python_model, write_model
from support.observability.monitoring import OF_GENERATION, unserved
from support.observability.openapi import Described
from support.waiting import PATIENCE, wait_until

# The package says this of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MODEL, CONTEXT, BLOCK, SEQUENCES = "tiny.v1", 16384, 16, 4
GREEDY = {"model": MODEL, "temperature": 0, "max_tokens": 24, "extra_body": {"ignore_eos": True}}
# It lasts far longer than a test.
ENDLESS = {"model": MODEL, "prompt": "on and on", "max_tokens": CONTEXT, "ignore_eos": True}
HELLO = [{"role": "user", "content": "héllo"}]
NO_PROXY = [("grpc.enable_http_proxy", 0)]
EMBEDDER = """
    class TritonPythonModel:
        def execute(self, requests):
            return [self.embed(request.inputs()[0].as_numpy()[:, 0]) for request in requests]

        def embed(self, texts):
            if b"fail" in list(texts):
                return pb_utils.InferenceResponse(error=pb_utils.TritonError("no vector for that"))
            vectors = np.float16([[len(text), text[0], len(texts)] for text in texts])
            counts = np.int32([[len(text.split())] for text in texts])
            tensors = [pb_utils.Tensor("vector", vectors), pb_utils.Tensor("prompt_tokens", counts)]
            return pb_utils.InferenceResponse(tensors)
"""
EMBEDDER_CONFIG = """
    max_batch_size: 2
    input { name: "text" data_type: TYPE_STRING dims: [ 1 ] }
    output { name: "vector" data_type: TYPE_FP16 dims: [ 3 ] }
"""
ENSEMBLE_STEP = """
    platform: "ensemble"
    ensemble_scheduling { step {
        model_name: "embedder" model_version: -1
        input_map { key: "text" value: "text" } output_map { key: "vector" value: "vector" }
    } }
"""


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    repository = shared_cluster.repository
    settings = {"max_sequences": SEQUENCES, "kv_cache_tokens": 2 * SEQUENCES * CONTEXT, "max_tokens_limit": CONTEXT}
    parameters = (f'parameters {{ key: "{key}" value {{ string_value: "{n}" }} }}\n' for key, n in settings.items())
    folder = write_model(repository, MODEL, 'backend: "llm"\n' + "".join(parameters), {})
    tiny_model(folder / "1", max_position_embeddings=CONTEXT, num_hidden_layers=1)
    (folder / "1/generation_config.json").write_text('{"repetition_penalty": 1.5, "max_new_tokens": 30}')
    counts = 'output { name: "prompt_tokens" data_type: TYPE_INT32 dims: [ 1 ] }'
    python_model(repository, "embedder", EMBEDDER_CONFIG + counts, EMBEDDER)
    write_model(repository, "ensemble", EMBEDDER_CONFIG + ENSEMBLE_STEP, {})
    Puppet(repository)
    shared_cluster.process = shared_cluster.up("--max-request-bytes", 4 << 20, "--grpc-port", shared_cluster.grpc_port)
    return shared_cluster


@pytest.fixture(scope="module")
def openai():
    import openai

    return openai


@pytest.fixture(scope="module")
def client(fleet, openai):
    url, direct = f"http://127.0.0.1:{fleet.http_port}/v1", openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=PATIENCE, http_client=direct) as client:
        yield client


@contextlib.contextmanager
def posted(fleet, path, body):
    """Its caller leaves with the `with`."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", fleet.http_port, PATIENCE)) as link:
        link.request("POST", path, json.dumps(body))
        yield link


def events_in(response):
    return [event.removeprefix("data: ") for event in response.content.decode().split("\n\n")[:-1]]


def generate(fleet, verb="generate", **body):
    return fleet.request("POST", f"/v2/models/{MODEL}/{verb}", body)


def wait_for_load(fleet, running, waiting=0):
    def load():
        return fleet.metric("inferfleet_llm_requests_running", MODEL), fleet.depth(MODEL)

    wait_until(lambda: load() == (running, waiting))


def test_models_lists_those_that_these_routes_serve(client, openai):
    assert [model.id for model in client.models.list()] == ["embedder", "ensemble", MODEL]
    assert client.models.retrieve(MODEL).max_model_len == CONTEXT
    for name in ("puppet", "some/model"):
        with pytest.raises(openai.NotFoundError, match=name) as caught:
            client.models.retrieve(name)
        assert caught.value.code == "model_not_found"


def test_text_and_its_token_ids_give_the_same_completion(client):
    prompts = ["héllo", "another one"]
    ids = [byte_tokenizer().encode(prompt) for prompt in prompts]
    alone = [client.completions.create(prompt=prompt, **GREEDY) for prompt in prompts]
    texts = [completion.choices[0].text for completion in alone]
    assert texts[0] != texts[1]
    assert (alone[0].object, alone[0].model, alone[0].choices[0].finish_reason) == ("text_completion", MODEL, "length")
    assert (alone[0].usage.prompt_tokens, alone[0].usage.completion_tokens, alone[0].usage.total_tokens) == (6, 24, 30)
    assert client.completions.create(prompt=ids[0], **GREEDY).choices[0].text == texts[0]
    for prompt in (prompts, ids):
        together = client.completions.create(prompt=prompt, n=2, **GREEDY)
        assert [(c.index, c.text) for c in together.choices] == [(n, texts[n // 2]) for n in range(4)]
        assert (together.usage.prompt_tokens, together.usage.completion_tokens) == (6 + 11, 4 * 24)


@pytest.mark.parametrize("options", [{"echo": True}, {"logprobs": 2}, {"stop": ["a", "é", "xyz"], "max_tokens": 100}])
def test_the_joined_chunks_of_each_choice_equal_its_unstreamed_text(client, options):
    request = GREEDY | {"prompt": ["one", "twö"], "n": 2, "temperature": 1, "seed": 7} | options
    whole = client.completions.create(**request)
    *chunks, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert len({choice.text for choice in whole.choices}) == 4 < len(chunks)
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]
        assert choice.text.startswith(request["prompt"][choice.index // 2]) == ("echo" in options)
        for field in ("tokens", "text_offset") if "logprobs" in options else ():
            assert [x for piece in pieces for x in getattr(piece.logprobs, field)] == getattr(choice.logprobs, field)
    assert ("stop" in {choice.finish_reason for choice in whole.choices}) == ("stop" in options)


def test_chat_is_the_completion_of_its_template(client):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    plain = client.completions.create(prompt="system: Be brief.\nuser: one\ntwo\nassistant: ", **GREEDY)
    request = GREEDY | {"max_tokens": None, "max_completion_tokens": 24, "user": "me", "store": False, "tools": []}
    chat = client.chat.completions.create(messages=messages, **request)
    assert (chat.choices[0].message.role, chat.choices[0].message.content) == ("assistant", plain.choices[0].text)
    assert (chat.object, chat.usage.total_tokens) == ("chat.completion", plain.usage.total_tokens)
    deltas = [c.choices[0].delta for c in client.chat.completions.create(messages=messages, stream=True, **request)]
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert "".join(delta.content for delta in deltas) == plain.choices[0].text


def test_both_formats_of_logprobs_tell_the_same(client):
    options = GREEDY | {"extra_body": {"ignore_eos": True, "repetition_penalty": 1}}
    chat = client.chat.completions.create(messages=HELLO, logprobs=True, top_logprobs=3, **options).choices[0]
    plain = client.completions.create(prompt="user: héllo\nassistant: ", logprobs=3, **options).choices[0].logprobs
    entries = chat.logprobs.content
    assert len(entries) == 24
    assert bytes(b for entry in entries for b in entry.bytes).decode(errors="replace").startswith(chat.message.content)
    assert plain.token_logprobs == pytest.approx([entry.logprob for entry in entries], abs=1e-4)
    for entry, token, top in zip(entries, plain.tokens, plain.top_logprobs, strict=True):
        assert (len(top), max(top, key=top.get), entry.top_logprobs[0].bytes) == (3, token, entry.bytes)
        assert list(top.values()) == pytest.approx([other.logprob for other in entry.top_logprobs], abs=1e-4)


def test_an_echo_scores_a_text_as_it_was_scored_when_it_was_generated(client):
    options = {"model": MODEL, "logprobs": 1, "temperature": 0}
    letters = byte_tokenizer().encode("abcdefgh")
    plain = {"allowed_token_ids": letters, "repetition_penalty": 1}
    made = client.completions.create(prompt="héllo", max_tokens=20, echo=True, extra_body=plain, **options).choices[0]
    assert made.logprobs.text_offset == [0, 1, 1, *range(2, 25)] and made.text.startswith("héllo")
    prompts = [made.text, byte_tokenizer().encode(made.text)]
    scored = client.completions.create(prompt=prompts, max_tokens=0, echo=True, **options)
    assert (scored.usage.completion_tokens, len(scored.choices)) == (0, 2)
    for choice in scored.choices:
        logprobs = choice.logprobs
        assert (choice.text, choice.finish_reason, logprobs.tokens) == (made.text, "length", made.logprobs.tokens)
        assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
        assert logprobs.token_logprobs[1:] == pytest.approx(made.logprobs.token_logprobs[1:], abs=1e-4)
    for prompt in prompts:
        (only,) = client.completions.create(model=MODEL, prompt=prompt, max_tokens=0, echo=True, stream=True)
        assert (only.choices[0].text, only.choices[0].logprobs) == (made.text, None)


def test_tokenize_gives_the_tokens_that_a_chat_is_answered_from_however_many(fleet, client):
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    wishes = {"return_token_ids": True, "prompt_logprobs": 0}
    chat = client.chat.completions.create(model=MODEL, messages=HELLO, tools=tools, max_tokens=2, extra_body=wishes)
    ids = chat.prompt_token_ids
    assert [list(entry) for entry in chat.prompt_logprobs[1:]] == [[str(token)] for token in ids[1:]]
    assert len(chat.choices[0].token_ids) == chat.usage.completion_tokens
    tokens = fleet.request("POST", "/tokenize", {"model": MODEL, "messages": HELLO, "tools": tools}).json
    assert tokens == {"count": chat.usage.prompt_tokens, "max_model_len": CONTEXT, "tokens": ids}
    # It is the only model that generates text, so it need not be named.
    for text in ("", "é" * CONTEXT + "<|end|>"):
        ids = fleet.request("POST", "/tokenize", {"prompt": text}).json["tokens"]
        assert ids == byte_tokenizer().encode(text)
        assert fleet.request("POST", "/detokenize", {"tokens": ids}).json == {"prompt": text, "content": text}


def test_a_prompt_that_is_too_long_can_be_truncated(client):
    def text(prompt, **extra):
        return client.completions.create(prompt=prompt, **GREEDY | {"extra_body": extra}).choices[0].text

    assert text("x" * CONTEXT + "hello", truncate_prompt_tokens=5) == text("hello")


def test_cached_tokens_are_the_whole_blocks_shared_under_one_salt(client):
    def cached(prompt, **extra):
        usage = client.completions.create(model=MODEL, prompt=prompt, max_tokens=1, extra_body=extra).usage
        return usage.prompt_tokens_details.cached_tokens

    prompt = list(range(100, 100 + 3 * BLOCK + 5))
    assert [cached(prompt), cached(prompt), cached([*prompt[: 2 * BLOCK + 3], 0])] == [0, 3 * BLOCK, 2 * BLOCK]
    retained = {"cache_salt": "mine", "cache_priority": 90, "cache_seconds": 60}
    assert [cached(prompt, **retained), cached(prompt, **retained)] == [0, 3 * BLOCK]


def test_sampling_extensions_reach_the_model(client):
    def text(**extra):
        return client.completions.create(prompt="hi", **GREEDY | {"extra_body": {"ignore_eos": True, **extra}})

    assert text(temperature=5, top_k=1).choices == text().choices != text(repetition_penalty=0.01).choices


def test_a_stream_is_server_sent_events_that_end_in_done(fleet):
    response = fleet.request("POST", "/v1/completions", ENDLESS | {"max_tokens": 2, "stream": True})
    *chunks, last = events_in(response)
    assert response.headers["content-type"].startswith("text/event-stream") and response.headers["inferfleet-instance"]
    assert last == "[DONE]" and chunks and not any("usage" in json.loads(chunk) for chunk in chunks)


@pytest.mark.parametrize("stream", [False, True])
def test_an_error_before_the_first_token_sets_the_status(client, openai, stream):
    with pytest.raises(openai.BadRequestError, match="token id 999"):
        client.completions.create(model=MODEL, prompt=[1, 999], stream=stream)
    with pytest.raises(openai.NotFoundError, match="nobody"):
        client.chat.completions.create(model="nobody", messages=HELLO, stream=stream)
    with pytest.raises(openai.BadRequestError, match="'embedder' does not"):
        client.chat.completions.create(model="embedder", messages=HELLO, stream=stream)
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model=MODEL, messages=HELLO, stream=stream, logit_bias={"1": 500})
    assert (caught.value.param, caught.value.type) == ("logit_bias", "invalid_request_error")


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("POST", "/v1/completions", "{", 400, "not valid JSON"),
        ("POST", "/v1/completions", {"prompt": "hi"}, 400, "'model'"),
        ("POST", "/v1/completions", {"model": MODEL, "prompt": "x" * 50_000, "n": 100}, 400, "--max-request-bytes"),
        ("GET", "/v1/chat/completions", None, 405, "Method"),
        ("GET", "/v1/responses/resp_1", None, 404, "/v1/responses"),
        ("GET", "/tokenize", None, 405, "Method"),
        ("POST", "/tokenize", {"model": "embedder", "prompt": "hi"}, 400, "'embedder' does not"),
    ],
)
def test_every_refusal_has_openais_body(fleet, method, path, body, status, cause):
    response = fleet.request(method, path, body)
    assert (response.status, response.json["error"].keys()) == (status, {"message", "type", "param", "code"})
    assert cause in response.json["error"]["message"]


def test_a_prompt_that_is_too_long_is_refused_while_others_must_wait(fleet, client, openai):
    with posted(fleet, "/v1/completions", ENDLESS | {"n": SEQUENCES + 3}):
        wait_for_load(fleet, SEQUENCES, 3)
        long = "é" * (CONTEXT // 2)
        for prompt in (long, [1] * CONTEXT, ["short", long], long * 20):
            with pytest.raises(openai.BadRequestError, match=f"has room for {CONTEXT}") as caught:
                client.completions.create(model=MODEL, prompt=prompt, stream=True)
            assert caught.value.code == "context_length_exceeded"
        # Only its template makes this one too long.
        with pytest.raises(openai.BadRequestError, match=f"has {CONTEXT + 16} tokens"):
            client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": long[1:]}])
        for response in (generate(fleet, text_input=long), generate(fleet, "generate_stream", input_ids=[1] * CONTEXT)):
            assert response.status == 400 and f"the prompt has {CONTEXT} tokens" in response.json["error"]
        late = fleet.request("POST", "/v1/completions", ENDLESS | {"stream": True}, {"Inferfleet-Timeout-Ms": "50"})
        assert (late.status, late.json["error"]["code"]) == (504, "deadline_exceeded")
        wait_for_load(fleet, SEQUENCES, 3)
    wait_for_load(fleet, 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_who_leaves_cancels_every_choice(fleet, stream):
    before = fleet.metric("inferfleet_llm_generated_tokens_total", MODEL)
    with posted(fleet, "/v1/completions", ENDLESS | {"prompt": ["a", "b"], "n": SEQUENCES, "stream": stream}):
        wait_for_load(fleet, SEQUENCES, SEQUENCES)
    wait_for_load(fleet, 0)
    assert fleet.metric("inferfleet_llm_generated_tokens_total", MODEL) - before < SEQUENCES * (CONTEXT - 1)


async def test_a_choice_that_fails_cancels_the_others(fleet, client, openai):
    before = fleet.metric("inferfleet_llm_generated_tokens_total", MODEL)
    with pytest.raises(openai.BadRequestError, match="token id 999"):
        client.completions.create(**GREEDY | {"prompt": [[1], [999], [2]], "max_tokens": CONTEXT})
    async with fleet.producer() as producer, asyncio.timeout(PATIENCE):
        while await producer.stored(escape(MODEL)):
            await asyncio.sleep(0.01)
    assert fleet.metric("inferfleet_llm_generated_tokens_total", MODEL) - before < CONTEXT // 2


def test_generate_works_as_with_tritons_vllm_backend(fleet, client):
    text = client.completions.create(prompt="hello", **GREEDY).choices[0].text
    sampling = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}
    whole = generate(fleet, text_input="hello", parameters={"stream": False, **sampling}).json
    assert (whole["text_output"], whole["finish_reason"], len(whole["token_ids"])) == ("hello" + text, "length", 24)
    as_json = {"text_input": "hello", "exclude_input_in_output": True, "sampling_parameters": json.dumps(sampling)}
    assert generate(fleet, **as_json).json["text_output"] == text
    streamed = generate(fleet, "generate_stream", text_input="hello", parameters={"stream": True, **sampling})
    chunks = [json.loads(event) for event in events_in(streamed)]
    assert "".join(chunk["text_output"] for chunk in chunks) == text
    assert [chunk["token_ids"] for chunk in chunks] == [[token] for token in whole["token_ids"]]
    refused = generate(fleet, text_input="hello", parameters={"temperature": -1})
    assert refused.status == 400 and "'temperature'" in refused.json["error"]
    refused = generate(fleet, text_input="hello", stream=True)
    assert refused.status == 400 and "use generate_stream" in refused.json["error"]


@pytest.mark.parametrize("route", ["completions", "chat", "generate", "grpc", "nats"])
async def test_what_a_request_leaves_out_comes_from_the_checkpoint_on_every_route(fleet, route):
    async def answer(**given):
        given |= {"temperature": 0, "ignore_eos": True}
        if route in ("completions", "chat"):
            path, prompt = ("chat/", {"messages": HELLO}) if route == "chat" else ("", {"prompt": "hello"})
            return fleet.request("POST", f"/v1/{path}completions", {"model": MODEL, **prompt, **given}).json["choices"]
        if route == "generate":
            return generate(fleet, text_input="hello", parameters=given).json["token_ids"]
        if route == "grpc":
            text, results = tritonclient.grpc.InferInput("text_input", [1], "BYTES"), queue.Queue()
            text.set_data_from_numpy(np.array([b"hello"], object))
            with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{fleet.grpc_port}", channel_args=NO_PROXY) as link:
                link.start_stream(lambda result, error: results.put(result or error))
                link.async_stream_infer(MODEL, [text], parameters=given)
                return results.get(timeout=PATIENCE).as_numpy("token_ids").tolist()
        async with fleet.client() as client:
            (whole,) = [one async for one in client.stream(MODEL, {"text_input": ["hello"]}, parameters=given)]
            return whole["token_ids"].tolist()

    left_out = await answer()
    assert left_out == await answer(repetition_penalty=1.5, max_tokens=30)
    assert left_out != await answer(repetition_penalty=1, max_tokens=30)


def test_embeddings_come_in_order_from_batches_that_the_model_allows(client):
    texts, vectors = ["a", "b b", "c", "dd", "e e e"], [[1, 97, 2], [3, 98, 2], [1, 99, 2], [2, 100, 2], [5, 101, 1]]
    # Left to itself, the package asks for base64 and decodes it.
    for options in ({}, {"encoding_format": "float", "dimensions": 3}):
        result = client.embeddings.create(model="embedder", input=texts, **options)
        assert [(item.index, item.embedding) for item in result.data] == list(enumerate(vectors))
        assert (result.usage.prompt_tokens, result.usage.total_tokens) == (8, 8)
    result = client.embeddings.create(model="ensemble", input="a", encoding_format="base64")
    assert np.frombuffer(base64.b64decode(result.data[0].embedding), "<f4").tolist() == [1, 97, 1]
    assert result.usage is None


def test_embeddings_that_cannot_be_given_name_the_cause(client, openai):
    for change in ({"dimensions": 2}, {"input": [1, 2]}, {"input": []}, {"encoding_format": "hex"}, {"model": MODEL}):
        with pytest.raises(openai.BadRequestError) as caught:
            client.embeddings.create(**{"model": "embedder", "input": "a"} | change)
        assert caught.value.param in change
    with pytest.raises(openai.InternalServerError, match="no vector for that"):
        client.embeddings.create(model="embedder", input=["a", "b", "fail"])


def test_an_instances_death_is_an_error_event_in_a_stream_and_an_unstreamed_request_starts_over(fleet, client, openai):
    (pid,) = [event["pid"] for event in fleet.process.events("instance is ready") if event["model"] == MODEL]
    with posted(fleet, "/v1/completions", ENDLESS | {"max_tokens": 600}) as unstreamed:
        chunks = client.completions.create(**GREEDY | {"prompt": "hi", "max_tokens": CONTEXT}, stream=True)
        endless = {"max_output_tokens": CONTEXT, "extra_body": {"ignore_eos": True}}
        events = client.responses.create(model=MODEL, input="hi", stream=True, **endless)
        for _ in range(10):
            next(chunks), next(events)
        os.kill(pid, signal.SIGKILL)
        assert not select.select([unstreamed.sock], [], [], 0)[0]
        for stream in (chunks, events):
            with pytest.raises(openai.APIError, match="was cut") as caught:
                list(stream)
            assert caught.value.code == "unavailable"
        assert json.load(unstreamed.getresponse())["usage"]["completion_tokens"] == 600
    assert "cannot serve a request" not in fleet.process.log and "never retrieved" not in fleet.process.log


@pytest.mark.parametrize(
    ("url", "body", "text_in"),
    [
        ("/v1/completions", {"prompt": "ab", "max_tokens": 5}, lambda body: body["choices"][0]["text"]),
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 5}, lambda body: body["choices"][0]["message"]),
        ("/v1/responses", {"input": HELLO, "max_output_tokens": 5}, lambda body: body["output"][0]["content"]),
    ],
)
def test_a_job_and_a_batch_give_what_direct_calls_do_and_count_their_tokens(fleet, client, url, body, text_in):
    body = {"model": MODEL, "temperature": 0, "ignore_eos": True, **body}
    direct, caller = fleet.request("POST", url, body).json, JobCaller(fleet)
    result = caller.result(caller.post(url, body).json["id"]).json
    assert (text_in(result), result.keys()) == (text_in(direct), direct.keys())
    assert result["usage"]["total_tokens"] == direct["usage"]["total_tokens"]
    batch, output, _ = outcome_of(client, start_batch(client, [line_for(name, body, url) for name in "ab"], url))
    assert [text_in(line["response"]["body"]) for line in output] == [text_in(direct)] * 2
    assert (batch.usage.output_tokens, batch.usage.total_tokens) == (10, 2 * direct["usage"]["total_tokens"])


def test_answers_are_as_the_openapi_description_says(fleet):
    api, shared = Described(fleet), {"model": MODEL, "max_tokens": 3, "stream_options": {"include_usage": True}}
    calls = [("get", "/v1/models", None), ("get", "/v1/models/{model}", None)]
    vllms, named = {"echo": True, "prompt_logprobs": 1, "return_token_ids": True}, {"type": "function", "name": "f"}
    calling = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required", "max_tokens": 80}
    response = {"model": MODEL, "input": HELLO, "max_output_tokens": 20}
    for stream in (False, True):
        calls += [
            ("post", "/v1/completions", {**shared, "stream": stream, "prompt": ["a", [5]], "logprobs": 1}),
            ("post", "/v1/chat/completions", {**shared, "stream": stream, "messages": HELLO, "logprobs": True}),
            ("post", "/v1/completions", {**shared, **vllms, "stream": stream, "prompt": "ab", "logprobs": 1}),
            ("post", "/v1/chat/completions", {**shared, **vllms, **calling, "stream": stream, "messages": HELLO}),
            ("post", "/v1/responses", {**response, "stream": stream, "top_logprobs": 1}),
            ("post", "/v1/responses", {**response, "stream": stream, "tools": [named], "tool_choice": named}),
        ]
    calls += [("post", "/tokenize", {"messages": HELLO}), ("post", "/detokenize", {"model": MODEL, "tokens": [1]})]
    for encoding in ("float", "base64"):
        calls.append(("post", "/v1/embeddings", {"model": "embedder", "input": "a", "encoding_format": encoding}))
    assert [api.call(*call, model=MODEL).status for call in calls] == [200] * len(calls)


def test_the_dashboard_finds_the_metrics_of_generation(fleet):
    assert generate(fleet, text_input="a", max_tokens=3, ignore_eos=True).status == 200
    wait_until(lambda: not unserved(fleet.samples(OF_GENERATION), lambda name: name.startswith(OF_GENERATION)))


def test_the_fleets_status_has_the_use_of_the_kv_cache(fleet):
    def use():
        (model,) = (model for model in fleet.get("/v2/fleet/status").json["models"] if model["name"] == MODEL)
        return model["instances"][0]["kv_use"]

    with posted(fleet, "/v1/completions", ENDLESS):
        assert 0 < wait_until(use) < 1
    wait_for_load(fleet, 0)


def test_batch_takes_a_prompt_or_messages_and_samples_the_same_in_each_run(fleet, client, tmp_path):
    messages = [{"role": "user", "content": "Hello"}]
    rows = [{"prompt": "Once", "temperature": 0}, {"messages": messages, "temperature": 0}, {}, {"prompt": "Once"}]
    over_http, over_nats = (
        scored(fleet, tmp_path, MODEL, rows, "--value=max_tokens=24", "--value=ignore_eos=true", protocol=protocol)
        for protocol in ("http", "nats")
    )
    completed, chatted, empty, sampled = over_http
    assert completed["text"] == client.completions.create(prompt="Once", **GREEDY).choices[0].text != sampled["text"]
    assert chatted["text"] == client.chat.completions.create(messages=messages, **GREEDY).choices[0].message.content
    assert (sampled["finish_reason"], sampled["completion_tokens"]) == ("length", 24)
    assert "exactly one of" in empty["error"] and over_nats == over_http

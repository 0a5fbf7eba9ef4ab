"""The openai and vllm backends, in front of real llama.cpp servers."""

import asyncio
import contextlib
import json
import os
import re
import shlex
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from inferfleet.schemas.errors import Code, InferenceError
from inferfleet.schemas.wire.generation import Finish, Generation, Progress
from inferfleet.schemas.wire.sampling import Sampling
from inferfleet.workers.generation.generator import Run
from support.backends.loading import Loaded, load_error
from support.llm.llama_cpp import CALL_START, CONTEXT, SPECIAL, TOOLS_TEMPLATE, llama_server, tiny_gguf
from support.models import write_model
from support.ports import free_port
from support.processes import is_alive
from support.waiting import PATIENCE, until, wait_until

KEY = "a-key-for-this-test"
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}
HI = [{"role": "user", "content": "hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["語é"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("time", "weather")]
NAMED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
# Like vLLM, it has a child of its own that does the work.
VLLM = """#!{python} -S
import json, os, subprocess, sys
with open("{record}", "w") as record:
    json.dump({{"arguments": sys.argv[1:], "variables": dict(os.environ)}}, record)
path = sys.argv[sys.argv.index("--uds") + 1]
variables = dict(os.environ, LLAMA_API_KEY=os.environ["VLLM_API_KEY"])
sys.exit(subprocess.call([*{command}, "--host", path, "--alias", sys.argv[2]], env=variables))
"""


def config_of(backend="openai", **parameters):
    lines = [f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}' for key, value in parameters.items()]
    return "\n".join([f'backend: "{backend}"', "instance_group { count: 1 kind: KIND_MODEL }", *lines])


def write_program(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "vllm").write_text(text)
    (folder / "vllm").chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


class Engine:
    def __init__(self, cluster, name="tiny", **options):
        self._cluster, self.port = cluster, free_port()
        self.url, self.file = f"http://127.0.0.1:{self.port}/v1", tiny_gguf(cluster.folder / f"{name}.gguf", **options)
        self.command = llama_server(self.file)
        self.process = cluster.run([*self.command, "--port", self.port], {"LLAMA_API_KEY": KEY}, self.port)

    def ask(self, path, body=None):
        headers = {"Authorization": f"Bearer {KEY}"}
        return self._cluster.request("POST" if body else "GET", path, body, headers, self.port)

    def figure(self, name):
        return float(re.search(rf"^llamacpp:{name} (\S+)", self.ask("/metrics").content.decode(), re.MULTILINE)[1])


@pytest.fixture(scope="module")
def engine(shared_cluster):
    return Engine(shared_cluster)


@pytest.fixture(scope="module")
def fleet(shared_cluster, engine):
    folder, limits = shared_cluster.folder, {"max_concurrency": 2, "max_tokens_limit": CONTEXT}
    config = config_of(base_url=engine.url, api_key_variable="ENGINE_KEY", **limits)
    write_model(shared_cluster.repository, "large", config, {})
    with_tools = Engine(shared_cluster, "tools", template=TOOLS_TEMPLATE)
    config = config_of(base_url=with_tools.url, api_key_variable="ENGINE_KEY", metrics_url="none")
    write_model(shared_cluster.repository, "tools", config, {})
    arguments = {"model": "org/tiny", "disable_log_requests": True, "gpu_memory_utilization": 0.5}
    written = b"\xef\xbb\xbf" + json.dumps(arguments, indent=1).replace("\n", "\r\n").encode()
    write_model(shared_cluster.repository, "own", config_of("vllm", guard=True, **limits), {"model.json": written})
    script = VLLM.format(python=sys.executable, record=folder / "vllm.json", command=engine.command)
    # Nothing listens at the proxy.
    variables = {"ENGINE_KEY": KEY, "http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": "", "NO_PROXY": ""}
    path = write_program(folder / "bin", script)
    shared_cluster.process = shared_cluster.up(environment={**variables, "PATH": path})
    return shared_cluster


def inputs_of(is_streamed=False, **sampling):
    return {
        "text_input": np.array(["hello"], object),
        "sampling_parameters": np.array([json.dumps(sampling)], object),
        "stream": np.array([is_streamed]),
    }


async def generate(client, **sampling):
    return [result async for result in client.stream("large", inputs_of(**sampling))][-1]


def complete(fleet, model="large", **body):
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return fleet.request("POST", route, {"model": model, **body})


def test_the_fleets_usage_has_the_engines_tokens(fleet):
    def used():
        return (fleet.get("/v2/fleet/usage?model=large").json["usage"] or [{}])[0]

    # It is the first test to call this model.
    said = complete(fleet, prompt="hello", max_tokens=5, ignore_eos=True).json["usage"]
    entry = wait_until(lambda: (entry := used()).get("requests") and entry)
    assert (entry["prompt_tokens"], entry["completion_tokens"]) == (said["prompt_tokens"], 5)
    assert entry["model_seconds"] > 0


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "hello", "temperature": 0},
        {"prompt": [1, 270, 271], "temperature": 0, "presence_penalty": 1.5, "frequency_penalty": 0.5},
        {"prompt": "hello", "temperature": 0, "stop": ["zzz"]},
        {"prompt": "hello", "temperature": 1.5, "top_p": 0.9, "top_k": 5, "seed": 7},
        {"prompt": "hello", "seed": 7},
        {"prompt": "hello", "seed": 7, "temperature": 5, "top_k": 0, "top_p": 1, "min_p": 0},
        {"messages": [{"role": "user", "content": "hi"}], "temperature": 0, "logprobs": True, "top_logprobs": 2},
    ],
)
def test_answers_equal_the_engines_own(fleet, engine, body):
    body = {**body, "max_tokens": 24}
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    # The first call fills the engine's cache, so that the next two are alike.
    _, direct = [engine.ask(route, body).json for _ in range(2)]
    ours = complete(fleet, **body).json
    (got,), (wanted,) = ours["choices"], direct["choices"]
    assert got["finish_reason"] == wanted["finish_reason"] == ("stop" if "stop" in body else "length")
    assert ours["usage"] == direct["usage"] and ours["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    if "prompt" in body:
        assert got["text"] == wanted["text"] != ""
        return
    assert got["message"]["content"] == wanted["message"]["content"]
    # The engine streams nothing for a special token.
    with_text = [entry for entry in wanted["logprobs"]["content"] if entry["bytes"]]
    for entry, theirs in zip(got["logprobs"]["content"], with_text, strict=True):
        assert (entry["bytes"], entry["logprob"]) == (theirs["bytes"], pytest.approx(theirs["logprob"], abs=1e-3))
        assert [top["token"] for top in entry["top_logprobs"]] == [top["token"] for top in theirs["top_logprobs"]]


@pytest.mark.parametrize("stop", [SPECIAL, f"d{SPECIAL}r"])
@pytest.mark.parametrize("is_chat", [False, True])
def test_a_stop_that_spells_a_special_token_stops(fleet, engine, stop, is_chat):
    body, prompt = {"temperature": 0, "max_tokens": 60}, "user: hi\nassistant:"
    spelled = engine.ask("/v1/completions", body | {"prompt": prompt, "preserved_tokens": [SPECIAL]}).json
    before, found, _ = spelled["choices"][0]["text"].partition(stop)
    body |= {"messages": [{"role": "user", "content": "hi"}]} if is_chat else {"prompt": prompt}
    (choice,) = complete(fleet, stop=[stop, "</s>"], **body).json["choices"]
    text = choice["message"]["content"] if is_chat else choice["text"]
    assert found and (text, choice["finish_reason"]) == (before, "stop")


async def ask(fleet, model, prompt=HI, chat=None, is_streamed=False, task="generate", **sampling):
    """The whole answer, and how many chunks it came in."""
    sampling = {"temperature": 0, "max_tokens": 500} | sampling
    texts = {"sampling_parameters": json.dumps(sampling), "chat_parameters": json.dumps(chat or {}), "task": task}
    inputs = {"stream": np.array([is_streamed]), "exclude_input_in_output": np.array([True])}
    if isinstance(prompt, str):
        texts["text_input"] = prompt
    elif isinstance(prompt[0], dict):
        texts["messages"] = json.dumps(prompt)
    else:
        inputs["input_ids"] = np.array(prompt, np.int32)
    inputs |= {name: np.array([text], object) for name, text in texts.items()}
    async with fleet.client() as client:
        results = [result async for result in client.stream(model, inputs)]
    whole = Progress()
    for result in results:
        given = {name: values.tolist() for name, values in result.outputs.items()}
        reasoning, calls = given.get("reasoning", [b""])[0].decode(), json.loads(given.get("tool_calls", ["[]"])[0])
        whole.add(Progress(given["text_output"][0].decode(), given["token_ids"], reasoning=reasoning, tool_calls=calls))
    whole.finish = results[-1].parameters["finish_reason"]
    return whole, len(results)


@pytest.mark.parametrize("prompt", ["hello", HI])
async def test_an_answer_has_the_form_that_was_asked_for(fleet, prompt):
    answer, _ = await ask(
        fleet, "large", prompt, response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    )
    assert (json.loads(answer.text), answer.finish) == ({"city": "語é"}, Finish.STOP)
    choice, chat = 'a "b" \\ é\n😀.', {"reasoning_effort": "high"} if prompt == HI else {}
    answer, _ = await ask(fleet, "tools", prompt, chat, structured_outputs={"choice": [choice]})
    assert (answer.text, answer.reasoning, answer.finish) == (choice, "", Finish.STOP)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("is_named", [False, True])
async def test_a_call_comes_back_whole(fleet, engine, is_named, is_streamed):
    if is_named:
        # Its template knows nothing of tools.
        answer, chunks = await ask(fleet, "large", HI, NAMED, is_streamed)
    else:
        start = engine.ask("/tokenize", {"content": CALL_START}).json["tokens"][-1]
        chat = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        answer, chunks = await ask(fleet, "tools", HI, chat, is_streamed, logit_bias={start: 100})
    (call,) = answer.tool_calls
    assert (answer.text, answer.finish, chunks > 2) == ("", Finish.TOOL_CALLS, is_streamed)
    assert call["id"] and call["function"]["name"] in (("weather",) if is_named else ("time", "weather"))
    assert json.loads(call["function"]["arguments"]) == {"city": "語é"}


async def test_reasoning_is_kept_apart_from_the_text(fleet):
    answer, chunks = await ask(fleet, "tools", HI, {"reasoning_effort": "high"}, True, max_tokens=12)
    assert answer.reasoning and (answer.text, answer.finish) == ("", Finish.LENGTH) and chunks > 2


async def test_the_engine_tokenizes_a_conversation_with_its_calls(fleet, engine):
    async def convert(prompt, task="tokenize", chat=None, **sampling):
        return (await ask(fleet, "tools", prompt, chat, task=task, **sampling))[0]

    plain = engine.ask("/tokenize", {"content": "é語"}).json["tokens"]
    assert (await convert("é語", add_special_tokens=False)).token_ids == plain
    assert (await convert("é語")).token_ids == [1, *plain]
    call = {"id": "1", "function": {"name": "time", "arguments": '{"city": "Rome"}'}}
    said = {"role": "assistant", "reasoning": "hm", "tool_calls": [call]}
    messages = [*HI, said, {"role": "tool", "tool_call_id": "1", "content": "noon"}]
    ids = (await convert(messages, chat={"tools": TOOLS})).token_ids
    text = (await convert(ids, "detokenize")).text
    assert all(part in text for part in ('"weather"', "<think>hm</think>", '{"city": "Rome"}', "noon</s>"))
    with pytest.raises(InferenceError, match="99999 is not in the model's vocabulary"):
        await convert([99_999], "detokenize")


def showing(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


async def test_what_the_engine_would_drop_is_refused(fleet):
    for options, words in (
        ({"chat": {"tools": TOOLS}}, "llama.cpp, does not support 'tools'"),
        ({"chat": NAMED, "stop": SPECIAL}, "'stop' with the special token"),
        ({"min_tokens": 3}, "llama.cpp, does not support 'min_tokens'"),
        ({"prompt": showing("data:image/png;base64,AAAA")}, "'image_url' with this model"),
        ({"prompt": showing(f"http://127.0.0.1:{free_port()}/a.png")}, "'image_hosts'"),
        ({"prompt": showing(f"http://127.0.0.1:{free_port()}/a.png"), "task": "tokenize"}, "'image_hosts'"),
    ):
        with pytest.raises(InferenceError, match=words) as raised:
            await ask(fleet, "large", **options)
        assert raised.value.code == Code.INVALID_ARGUMENT


@pytest.mark.parametrize("shares", [False, True])
async def test_a_tenant_does_not_read_the_engines_cache_unless_the_model_says_so(engine, tmp_path, monkeypatch, shares):
    monkeypatch.setenv("ENGINE_KEY", KEY)
    config = config_of(
        base_url=engine.url, api_key_variable="ENGINE_KEY", metrics_url="none", tenants_share_cache=shares
    )
    loaded = await asyncio.to_thread(Loaded, write_model(tmp_path, "model", config, {}), "MODEL")
    await (proxy := loaded.model.backend).begin(None)
    cached = []
    for tenant in ("a", "b", ""):
        pieces = asyncio.Queue()
        proxy.start(Run(Generation("a secret", Sampling(max_tokens=1), tenant=tenant), None, pieces.put_nowait))
        while not (last := await asyncio.wait_for(pieces.get(), PATIENCE)).finish:
            pass
        cached.append(last.usage.cached_tokens)
    await proxy._watch.client.close()
    assert cached[1:] == [last.usage.prompt_tokens - 1 if shares else 0] * 2


def test_a_refusal_is_the_callers_and_the_key_shows_nowhere(fleet):
    for prompt, reason in (([1, 99_999], "invalid tokens"), ("a" * CONTEXT, "context size"), ([5] * CONTEXT, "room")):
        response = complete(fleet, prompt=prompt)
        assert response.status == 400 and reason in response.json["error"]["message"]
    config = fleet.get("/v2/models/large/config")
    assert config.json["parameters"]["max_model_len"]["string_value"] == str(CONTEXT)
    assert fleet.is_ready("large") and KEY not in config.content.decode() + fleet.process.log


async def test_the_rest_wait_in_the_queue_and_callers_who_leave_free_the_engine(fleet, engine):
    before = engine.figure("n_decode_total")
    async with fleet.client() as client:
        endless = [asyncio.ensure_future(generate(client, is_streamed=flag, **ENDLESS)) for flag in (False, True)]
        await until(lambda: engine.figure("requests_processing") == 2)
        short = [asyncio.ensure_future(generate(client, max_tokens=3)) for _ in range(3)]
        await until(lambda: fleet.depth("large") == 3)
        assert (engine.figure("requests_processing"), engine.figure("requests_deferred")) == (2, 0)
        assert not any(task.done() for task in (*endless, *short))
        for task in endless:
            task.cancel()
        assert [result.parameters["completion_tokens"] for result in await asyncio.gather(*short)] == [3] * 3
    await until(lambda: engine.figure("requests_processing") == 0)
    assert engine.figure("n_decode_total") - before < ENDLESS["max_tokens"]


async def test_background_requests_leave_the_engine_a_place_for_live_ones(fleet, engine):
    async with fleet.client() as client:
        streams = [client.stream("large", inputs_of(**ENDLESS), background=True) for _ in range(3)]
        endless = [asyncio.ensure_future(anext(stream)) for stream in streams]
        await until(lambda: engine.figure("requests_processing") == 1)
        assert (await generate(client, max_tokens=3)).parameters["completion_tokens"] == 3
        await until(lambda: fleet.metric("inferfleet_queue_background_depth", "large") == 2)
        for task in endless:
            task.cancel()
    await until(lambda: engine.figure("requests_processing") == 0)


async def test_the_load_is_the_engines_own(fleet, engine):
    """A request that goes round the fleet is what an orphan looks like from here."""
    await until(lambda: fleet.metric("inferfleet_llm_requests_running", "large") == 0)
    body = json.dumps({"prompt": "hello", "stream": True, **ENDLESS})
    _, writer = await asyncio.open_connection("127.0.0.1", engine.port)
    with contextlib.closing(writer):
        head = f"Host: engine\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
        writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        await until(lambda: engine.figure("requests_processing") == 1)
        assert complete(fleet, prompt="hello", max_tokens=1).status == 200
        await until(lambda: fleet.metric("inferfleet_llm_requests_running", "large") == 1)
    await until(lambda: fleet.metric("inferfleet_llm_requests_running", "large") == 0)


async def test_requests_wait_while_the_engine_is_away_or_serves_another_model(fleet, engine):
    async with fleet.client() as client:
        stream = client.stream("large", inputs_of(True, **ENDLESS))
        await anext(stream)
        engine.process.kill()
        with pytest.raises(InferenceError, match=r"model 'large': the .*engine") as raised:
            async for _ in stream:
                pass
        assert raised.value.code == Code.UNAVAILABLE and not fleet.is_ready("large")
        waiting = [asyncio.ensure_future(generate(client, max_tokens=3)) for _ in range(4)]

        tiny_gguf(engine.file, width=64)
        engine.process.start()
        await until(lambda: "it serves another model" in fleet.process.log)
        await until(lambda: fleet.depth("large") == 4)
        assert not fleet.is_ready("large") and not any(task.done() for task in waiting)

        engine.process.kill()
        tiny_gguf(engine.file)
        engine.process.start()
        results = await asyncio.wait_for(asyncio.gather(*waiting), PATIENCE)
    assert [result.parameters["finish_reason"] for result in results] == ["length"] * 4 and fleet.is_ready("large")


def test_a_vllm_model_starts_its_own_engine(fleet):
    record = json.loads((fleet.folder / "vllm.json").read_text())
    assert shlex.join(record["arguments"]).startswith("serve org/tiny --gpu-memory-utilization 0.5 --uds /")
    assert record["variables"]["VLLM_MEDIA_URL_ALLOW_REDIRECTS"] == "0"
    assert record["variables"]["VLLM_NO_USAGE_STATS"] == record["variables"]["DO_NOT_TRACK"] == "1"
    body = {"text_input": "hello", "parameters": {"temperature": 0, "max_tokens": 8}}
    text = complete(fleet, prompt="hello", temperature=0, max_tokens=8).json["choices"][0]["text"]
    assert fleet.request("POST", "/v2/models/own/generate", body).json["text_output"] == f"hello{text}"


def socket_of_vllm(fleet):
    arguments = json.loads((fleet.folder / "vllm.json").read_text())["arguments"]
    return Path(arguments[arguments.index("--uds") + 1])


def test_its_engine_listens_in_a_private_folder_with_a_key_that_shows_nowhere(fleet):
    path, record = socket_of_vllm(fleet), json.loads((fleet.folder / "vllm.json").read_text())
    assert path.is_socket() and path.parent.stat().st_mode & 0o777 == 0o700
    assert record["variables"]["VLLM_RPC_BASE_PATH"] == str(path.parent)
    assert not {"--host", "--port"} & set(record["arguments"])
    key = record["variables"]["VLLM_API_KEY"]
    assert len(key) >= 32 and key not in shlex.join(record["arguments"]) + fleet.process.log


def test_the_guard_ends_a_repetition(fleet):
    # A penalty below 1 is a reward.
    answer = complete(
        fleet,
        "own",
        prompt="hello",
        temperature=0,
        repetition_penalty=0.01,
        presence_penalty=-2,
        frequency_penalty=-2,
        **ENDLESS,
    ).json
    assert answer["choices"][0]["finish_reason"] == "degenerate"
    assert answer["usage"]["prompt_tokens"] == 7
    assert answer["usage"]["completion_tokens"] == len(answer["choices"][0]["text"]) < 2000


@pytest.mark.parametrize("victim", ["instance", "vllm"])
def test_the_engine_and_its_instance_die_together_and_come_back(fleet, victim):
    def is_vllm(process):
        with contextlib.suppress(psutil.Error):
            return process.cmdline()[3:5] == ["serve", "org/tiny"]

    (vllm,) = filter(is_vllm, fleet.process.descendants())
    instance, private = vllm.parent(), socket_of_vllm(fleet).parent
    family = [instance, *instance.children(recursive=True)]
    assert "llama-server" in [process.name() for process in family]
    {"instance": instance, "vllm": vllm}[victim].send_signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, family)))
    wait_until(lambda: not private.exists())
    wait_until(lambda: fleet.is_ready("own"))
    assert complete(fleet, "own", prompt="hello", max_tokens=2).status == 200


def test_a_model_that_cannot_load_says_why(engine, tmp_path, monkeypatch):
    def why(backend="openai", files=None, **parameters):
        folder = write_model(tmp_path, "model", config_of(backend, **parameters), files or {})
        return load_error(folder, kind="MODEL")

    wait_until(lambda: engine.ask("/health").status == 200)
    assert "needs base_url" in why()
    assert "max_concurrency: must be from 1" in why(base_url=engine.url, max_concurrency=0)
    assert "image_hosts: must list hosts" in why(base_url=engine.url, image_hosts="https://images.test/")
    assert "answered 401; check api_key_variable" in why(base_url=engine.url)
    assert "not set in the worker" in why(base_url=engine.url, api_key_variable="NO_SUCH_VARIABLE")
    assert "does not serve 'other'; it lists 'tiny.gguf'" in why("vllm", base_url=engine.url, model="other")
    assert "not ready within startup_timeout" in why(base_url=f"http://127.0.0.1:{free_port()}", startup_timeout=0)
    assert "model.json does not exist" in why("vllm")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs the command vllm" in why("vllm", {"model.json": '{"model": "m"}'})
    monkeypatch.setenv("PATH", write_program(tmp_path / "bin", "#!/bin/sh\necho no such flag >&2\nexit 2\n"))
    assert "vllm ended with status 2 while starting: no such flag" in why("vllm")

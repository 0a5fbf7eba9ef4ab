"""An `up` and a second gateway that share a file of keys: each key's limits, and changes to the file."""

import asyncio
import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import msgpack
import nats
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from inferfleet.client import InferenceError
from inferfleet.schemas.wire.tenants import key_id
from support.callers import body_of, floats_in
from support.models import Puppet, python_model, write_model
from support.pipelines import Streamer, ensemble_config, read, read_all, stream_body
from support.processes import INFERFLEET
from support.rpc import ExtraGateway, OpenStream, message_of, stub_for
from support.sequences import PATIENT, STATE, Tally, output, step
from support.waiting import PATIENCE, until, wait_until

# No token comes back while a test runs.
SLOW = "rate=0.0001"
LIMITS = {
    "free": "tenant=free weight=3",
    "narrow": "models=puppet,nowhere",
    "meek": "max_priority=2",
    **dict.fromkeys(("single", "single-nats", "single-steps", "single-dying"), "max_concurrent=1"),
    **dict.fromkeys(("rare", "rare-nats", "rare-steps", "rare-openai"), SLOW),
    **dict.fromkeys(("leaving", "changing"), "tenant=moving"),
}
KEYS = "manage s3cret-boss\nmanage s3cret-deputy models=puppet\n"
KEYS += "".join(f"infer s3cret-{name} {options}\n" for name, options in LIMITS.items())
PASSWORD = "s3cret0fleet"
LEVELS = "max_batch_size: 1 dynamic_batching { priority_levels: 3 default_priority_level: 1 }"
TEXT_TO_VECTOR = """max_batch_size: 1 input { name: "text" data_type: TYPE_STRING dims: [ 1 ] }
    output { name: "vector" data_type: TYPE_FP32 dims: [ 2 ] }"""
EMBEDDER = """
    class TritonPythonModel:
        def execute(self, requests):
            return [pb_utils.InferenceResponse([pb_utils.Tensor("vector", np.float32([[1, 0]]))]) for _ in requests]
"""
X = {"x": np.float32([[1]])}


def bearer(name):
    return {"authorization": f"Bearer s3cret-{name}"}


def metadata(name):
    return list(bearer(name).items())


def producer_with(fleet, name, **options):
    user = key_id(key := f"s3cret-{name}")
    return fleet.producer(user=user, password=key, inbox_prefix=f"_INBOX.producer.{user}", **options)


def as_fleet(fleet):
    return fleet.producer(user="fleet", password=PASSWORD, inbox_prefix="_INBOX.fleet")


async def call(producer, model, body):
    answer = await producer.connection.request(f"inferfleet.call.{model}", msgpack.packb(body), PATIENCE)
    return msgpack.unpackb(answer.data)


def code_in(answer):
    return answer.get("error", {}).get("code")


def statuses(fleet, name, model="puppet"):
    return [gateway.infer(model, body_of(), bearer(name)).status for gateway in (fleet, fleet.second)]


def refuses(gateway, name):
    """Asks in a way that takes no slot from the puppet, which may be held."""
    return gateway.infer("spare", body_of(), bearer(name)).status == 429


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet = shared_cluster
    fleet.puppet, fleet.streamer = Puppet(fleet.repository), Streamer(fleet.repository)
    Puppet(fleet.repository, "spare", LEVELS)
    outer = ensemble_config([("spare", {"x": "x"}, {"y": "y"})], max_batch_size=1)
    write_model(fleet.repository, "outer", outer, {})
    Tally(fleet.repository, "tally", f"{PATIENT} oldest {{ max_candidate_sequences: 8 }} {STATE}")
    python_model(fleet.repository, "embedder", TEXT_TO_VECTOR, EMBEDDER)
    fleet.keys = fleet.folder / "keys"
    fleet.keys.write_text(KEYS)
    (password := fleet.folder / "password").write_text(PASSWORD)
    flags = ["--api-keys", fleet.keys, "--nats-user=fleet", "--nats-password-file", password]
    fleet.process = fleet.up(*flags, "--grpc-port", fleet.grpc_port)
    fleet.second = ExtraGateway(fleet, *flags)
    return fleet


async def test_gateways_tell_the_leader_the_weights_that_are_not_1(fleet):
    async with as_fleet(fleet) as leader:
        answer = await leader.connection.request("inferfleet.fleet.weights", msgpack.packb(["free", "moving", "x"]), 10)
    assert msgpack.unpackb(answer.data) == {"free": 3}


def test_over_http_other_models_are_refused_alike_whether_or_not_they_exist_and_are_not_listed(fleet):
    def ask(method, path, name="narrow", body=None):
        return fleet.request(method, path, body, bearer(name))

    assert statuses(fleet, "narrow") == [200, 200] and statuses(fleet, "narrow", "nowhere") == [404, 404]
    for model in "spare", "unknown":
        paths = [f"/v2/models/{model}{rest}" for rest in ("", "/ready", "/config", "/stats", "/versions/1")]
        responses = [ask("GET", path) for path in (*paths, f"/v1/models/{model}")]
        responses += [ask("POST", f"/v2/models/{model}/{verb}") for verb in ("infer", "generate", "predict")]
        responses += [ask("POST", "/v1/completions", body={"model": model, "prompt": "a"})]
        responses += [ask("POST", f"/v2/repository/models/{model}/unload", "deputy")]
        assert {response.status for response in responses} == {403}
        assert all(f"may not use model '{model}'".encode() in response.content for response in responses)
    for method, path in ("GET", "/v2/models/stats"), ("GET", "/v2/fleet/queues"), ("POST", "/v2/repository/index"):
        assert b'"spare"' in ask(method, path, "boss").content
        assert b'"puppet"' in (listed := ask(method, path, "deputy").content) and b'"spare"' not in listed
    for path in "/v2/fleet/status", "/v2/fleet/usage":
        assert all(b'"spare"' not in ask("GET", path, name).content for name in ("deputy", "narrow"))


async def test_over_grpc_and_nats_other_models_are_refused_and_are_not_listed(fleet):
    with stub_for(fleet) as stub:
        named = [(stub.ModelInfer, message_of("spare"))]
        for method in "ModelReady", "ModelMetadata", "ModelConfig", "ModelStatistics":
            named.append((getattr(stub, method), getattr(service_pb2, f"{method}Request")(name="spare")))
        for method, request in named:
            with pytest.raises(grpc.RpcError) as refusal:
                method(request, metadata=metadata("narrow"))
            assert refusal.value.code() is grpc.StatusCode.PERMISSION_DENIED
        listed = stub.ModelStatistics(service_pb2.ModelStatisticsRequest(), metadata=metadata("narrow")).model_stats
        index = stub.RepositoryIndex(service_pb2.RepositoryIndexRequest(), metadata=metadata("deputy")).models
        assert [entry.name for entry in (*listed, *index)] == ["puppet", "puppet"]
        with OpenStream(stub, metadata=metadata("narrow")) as stream:
            stream.send(message_of("spare"), message_of())
            assert ["may not use" in response.error_message for response in stream.finish()] == [True, False]
    async with producer_with(fleet, "narrow") as producer:
        for model in "spare", "unknown":
            assert code_in(await (await producer.send_refused(model, body_of()))) == "PERMISSION_DENIED"
            assert code_in(await call(producer, model, body_of())) == "PERMISSION_DENIED"
        queues = json.loads((await producer.connection.request("inferfleet.queues", b"", PATIENCE)).data)["queues"]
        assert [queue["model"] for queue in queues] == ["puppet"]
    async with fleet.client(api_key="s3cret-narrow") as client:
        with pytest.raises(InferenceError, match="PERMISSION_DENIED"):
            await client.infer("spare", X)


async def test_a_request_is_lowered_to_its_keys_priority_on_every_way_to_a_model(fleet):
    async with as_fleet(fleet) as observer, producer_with(fleet, "meek") as producer:
        queued = await observer.connection.subscribe("inferfleet.infer.>")
        await observer.connection.flush()

        async def lane_after(answer):
            assert floats_in(answer) == [2]
            while not (subject := (await queued.next_msg(PATIENCE)).subject).startswith("inferfleet.infer.spare"):
                pass
            return subject.removeprefix("inferfleet.infer.spare")

        for model in "spare", "outer":
            for priority, lane in (0, ".p2"), (1, ".p2"), (3, ".p3"), (9, ".p2"):
                assert await lane_after(fleet.infer(model, body_of(priority=priority), bearer("meek")).json) == lane
            assert await lane_after(fleet.infer(model, body_of(), bearer("meek")).json) == ".p2"
            assert await lane_after(fleet.infer(model, body_of(priority=1), bearer("free")).json) == ".p1"
        for subject, lane in ("spare", ".p2"), ("spare.p1", ".p2"), ("spare.v1.p1", ".v1.p2"), ("spare.p3", ".p3"):
            assert await lane_after(await producer.ask(subject, body_of())) == lane
        assert await lane_after(await call(producer, "spare.p1", body_of(priority=1))) == ".p2"
        assert (
            await lane_after(await producer.ask("outer", body_of() | {"step_priority": 1, "max_priority": 1})) == ".p2"
        )


def test_requests_in_flight_at_one_gateway_count_at_the_other(fleet):
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(fleet.infer, "puppet", body_of(gate="one") | {"id": "one"}, bearer("single"))
        wait_until(lambda: "one" in fleet.puppet.started and refuses(fleet.second, "single"))
        refusal = fleet.infer("spare", body_of(), bearer("single"))
        assert (refusal.status, refusal.headers["retry-after"]) == (429, "1") and "max_concurrent=1" in refusal.json[
            "error"
        ]
        with stub_for(fleet.second) as stub, pytest.raises(grpc.RpcError) as over_grpc:
            stub.ModelInfer(message_of("spare"), metadata=metadata("single"))
        assert over_grpc.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert statuses(fleet, "free", "spare") == [200, 200]
        fleet.puppet.open("one")
        assert held.result().status == 200
    wait_until(lambda: statuses(fleet, "single") == [200, 200])


async def test_a_rate_is_the_fleets_and_an_idle_fleet_says_nothing_of_it(fleet):
    async with as_fleet(fleet) as observer:
        reports = await observer.connection.subscribe("inferfleet.fleet.quotas")
        await observer.connection.flush()
        assert fleet.infer("puppet", body_of(), bearer("rare")).status == 200
        while key_id("s3cret-rare").encode() not in (await reports.next_msg(PATIENCE)).data:
            pass
        # The second gateway has been sent that report, and answers this after it.
        fleet.second.request("GET", "/v2/fleet/queues", None, bearer("free"))
        refusal = fleet.second.infer("puppet", body_of(), bearer("rare"))
        assert refusal.status == 429 and 9000 < int(refusal.headers["retry-after"]) <= 10000
        with pytest.raises(nats.errors.TimeoutError):
            for _ in range(10):
                await reports.next_msg(1.2)


def test_an_openai_request_counts_once_and_is_refused_in_that_apis_form(fleet):
    body = {"model": "embedder", "input": ["a", "b", "c"]}
    first, second = (fleet.request("POST", "/v1/embeddings", body, bearer("rare-openai")) for _ in range(2))
    assert len(first.json["data"]) == 3 and second.status == 429 and 9000 < int(second.headers["retry-after"]) <= 10000
    assert (second.json["error"]["type"], second.json["error"]["code"]) == ("rate_limit_error", "rate_limit_exceeded")
    listed = [fleet.request("GET", "/v1/models", None, bearer(name)).json["data"] for name in ("free", "narrow")]
    assert list(map(len, listed)) == [1, 0]


async def test_a_producer_has_a_rate(fleet):
    async with fleet.client(api_key="s3cret-rare-nats") as client:
        # Each gateway may admit one before it hears of the other's.
        with pytest.raises(InferenceError, match=r"RESOURCE_EXHAUSTED.*rate=0\.0001"):
            for _ in range(3):
                await client.infer("puppet", X)


async def test_a_producers_request_counts_until_it_ends_in_any_way(fleet):
    gateways = fleet, fleet.second

    async def until_counted():
        await until(lambda: all(refuses(gateway, "single-nats") for gateway in gateways))

    async def until_free():
        await until(lambda: statuses(fleet, "single-nats", "spare") == [200, 200])

    async def admitted(start):
        """The other gateway may not have heard yet that the last request has ended."""
        while True:
            with contextlib.suppress(AssertionError):
                return await start()

    async with producer_with(fleet, "single-nats") as producer, asyncio.timeout(2 * PATIENCE):
        held = await producer.send("puppet", body_of(gate="nats"))
        await until_counted()
        assert code_in(await (await producer.send_refused("spare", body_of()))) == "RESOURCE_EXHAUSTED"
        assert code_in(await call(producer, "spare", body_of())) == "RESOURCE_EXHAUSTED"
        # A refusal on the first one's reply subject is not its answer.
        await producer.send_refused("spare", body_of() | {"reply": held.reply})
        assert code_in(await held) == "RESOURCE_EXHAUSTED" and statuses(fleet, "single-nats", "spare") == [429, 429]
        fleet.puppet.open("nats")
        assert floats_in(await held) == [2]
        await until_free()

        held = await admitted(lambda: producer.send("puppet", body_of(gate="never")))
        await until_counted()
        await producer.cancel("puppet", held)
        await until_free()

        while code_in(answer := await call(producer, "puppet", body_of())) == "RESOURCE_EXHAUSTED":
            pass
        assert floats_in(answer) == [2]
        await until_free()

        stream = await admitted(lambda: producer.send("streamer", stream_body(gate="on", gate_at=1)))
        assert (await read(stream))["chunk"] == 0
        await until_counted()
        fleet.streamer.open("on")
        assert (await read_all(stream))[-1]["final"]
        await until_free()

        stream = await admitted(lambda: producer.send("streamer", stream_body(count=10**6)))
        while not (chunk := await stream.subscription.next_msg(PATIENCE)).reply:
            pass
        await chunk.respond(b"stop")
        await until_free()

        # It is never stored.
        with contextlib.suppress(nats.errors.NoRespondersError, AssertionError):
            await producer.send("puppet.v9", body_of())
        await until_free()
    async with fleet.client(api_key="s3cret-single-nats") as client:
        large = await admitted_by(client, {"x": np.ones((1, 500_000), np.float32)})
        assert large["y"].sum() == 1_000_000
    await until_free()


async def admitted_by(client, inputs):
    while True:
        try:
            return await client.infer("puppet", inputs)
        except InferenceError as error:
            assert "max_concurrent" in error.message


async def test_only_the_start_of_a_sequence_is_refused(fleet):
    for name in "single-steps", "rare-steps":
        async with producer_with(fleet, name) as producer:
            answers = await producer.ask_all("tally", [step(1, start=True), *[step(1)] * 9])
            assert list(map(output, answers)) == list(range(1, 11))
            assert output(fleet.second.infer("tally", step(1), bearer(name)).json) == 11
            if name == "rare-steps":
                assert (
                    code_in(await (await producer.send_refused("tally", step(2, start=True)))) == "RESOURCE_EXHAUSTED"
                )
                assert fleet.infer("tally", step(2, start=True), bearer(name)).status == 429
                # A model without sequences has no steps.
                assert fleet.infer("puppet", body_of(sequence_id=1), bearer(name)).status == 429
    await until(lambda: statuses(fleet, "single-steps") == [200, 200])


async def test_keys_change_on_every_protocol_while_requests_run_and_a_broken_file_changes_nothing(fleet):
    def faults():
        event = "cannot use the changed API keys; the last good ones stay"
        return [len(process.events(event)) for process in (fleet.process, fleet.second.process)]

    async def ignore(_):
        pass

    assert statuses(fleet, "leaving") == statuses(fleet, "changing") == [200, 200]
    fleet.keys.write_text("")
    await until(lambda: faults() == [1, 1])
    assert statuses(fleet, "leaving") == [200, 200] and fleet.infer("puppet", body_of()).status == 401

    async with contextlib.AsyncExitStack() as stack:
        stub = stack.enter_context(stub_for(fleet))
        streams = [stack.enter_context(OpenStream(stub, metadata=metadata(name))) for name in ("leaving", "changing")]
        for stream in streams:
            stream.send(message_of())
            assert not stream.read().error_message
        for _ in range(3):
            stub.ModelInfer(message_of(), metadata=metadata("leaving"))
        leaving = await stack.enter_async_context(producer_with(fleet, "leaving", error_cb=ignore))
        staying = await stack.enter_async_context(producer_with(fleet, "free"))
        held = await staying.send("puppet", body_of(gate="changed"))
        called = asyncio.ensure_future(call(staying, "puppet", body_of()))

        text = KEYS.replace("infer s3cret-leaving", "#").replace("s3cret-changing", "s3cret-changing models=spare")
        (draft := fleet.folder / "draft").write_text(text)
        command = [*INFERFLEET, "keys", "new", "--file", draft, "tenant=new"]
        key = (await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)).stdout.strip()
        draft.replace(fleet.keys)
        await until(lambda: statuses(fleet, "leaving", "spare") == [401, 401])
        assert statuses(fleet, "changing") == [403, 403]
        for ask in streams[0].read, lambda: stub.ModelInfer(message_of(), metadata=metadata("leaving")):
            with pytest.raises(grpc.RpcError) as refusal:
                ask()
            assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED
        streams[1].send(message_of())
        assert "may not use" in streams[1].read().error_message
        await until(lambda: not leaving.connection.is_connected)

        fleet.puppet.open("changed")
        assert floats_in(await held) == floats_in(await called) == floats_in(await staying.ask("puppet", body_of()))
        async with fleet.client(api_key=key) as client:
            assert (await client.infer("puppet", X))["y"] == 2
        assert not held.has_answer
        # The fleet still sees who listens in the producers' account, or it would take them for dead.
        async with as_fleet(fleet) as observer:
            answers = await observer.connection.subscribe(inbox := observer.connection.new_inbox())
            question = json.dumps({"filter_subject": held.reply}).encode()
            await observer.connection.publish("$SYS.REQ.ACCOUNT.PING.CONNZ", question, inbox)
            while not json.loads((await answers.next_msg(PATIENCE)).data)["data"]["num_connections"]:
                pass
    assert faults() == [1, 1] and not fleet.process.events("nats-server ended; restarting it")
    assert "s3cret" not in fleet.process.log + fleet.second.process.log


def test_the_count_of_a_gateway_that_has_died_lapses(fleet):
    """It comes last, since it leaves one gateway."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fleet.second.infer, "puppet", body_of(gate="never") | {"id": "dying"}, bearer("single-dying"))
        wait_until(lambda: "dying" in fleet.puppet.started and refuses(fleet, "single-dying"))
        fleet.second.process.kill()
    wait_until(lambda: not refuses(fleet, "single-dying"))


@pytest.mark.parametrize("name", ["meek", "rare", "single"])
async def test_a_key_with_limits_queues_no_pack(fleet, name):
    async with producer_with(fleet, name) as producer:
        refused = await producer.send_refused("spare", body_of() | {"grouped": True, "pack": ["1", [""], [bytes(4)]]})
        assert "'pack' is reserved" in (await refused)["error"]["message"]

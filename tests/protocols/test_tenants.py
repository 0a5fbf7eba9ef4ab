"""One `up` with API keys: no tenant reaches another's work, by any protocol or through a broker."""

import asyncio
import contextlib
import json
import re
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack
import nats
import numpy as np
import pytest
import redis
import tritonclient.grpc

from inferfleet.client import InferenceError
from inferfleet.schemas.config.sequences import SequenceRule, key_of, split_key
from inferfleet.schemas.wire.tenants import key_id
from support.callers import body_of, floats_in
from support.models import Puppet, python_model, write_model
from support.ports import free_port
from support.processes import INFERFLEET, is_alive
from support.sequences import PATIENT, STATE, TENSORS, Tally, controls, output, step
from support.waiting import PATIENCE, until, wait_until

ANN, ANN_TOO, BEN, BOSS = (f"s3cret-{name}" for name in ("ann", "ann-too", "ben", "boss"))
KEYS = f"manage {ANN} tenant=ann\ninfer {ANN_TOO} tenant=ann\ninfer {BEN}\nmanage {BOSS}\n"
ENSEMBLE = """platform: "ensemble" max_batch_size: 8 ensemble_scheduling { step {
    model_name: "own" input_map { key: "x" value: "x" }
    output_map [{ key: "sum" value: "sum" }, { key: "pid" value: "pid" }] } }"""
RELAY = """
    class TritonPythonModel:
        def execute(self, requests):
            calls = [
                pb_utils.InferenceRequest("", r.correlation_id(), r.inputs(), ["sum", "pid"], "own", flags=r.flags())
                for r in requests
            ]
            return [call.exec() for call in calls]
"""
# A batch waits for a second request.
PAIRS = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 100000 }"


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet = shared_cluster
    Tally(fleet.repository, "saved", f"{PATIENT} oldest {{ max_candidate_sequences: 64 }} {STATE}")
    fleet.own = Tally(fleet.repository, "own", f"{PATIENT} oldest {{ max_candidate_sequences: 64 }} {controls()}")
    write_model(fleet.repository, "ensemble", TENSORS + ENSEMBLE, {})
    python_model(fleet.repository, "relay", TENSORS + PAIRS, RELAY)
    fleet.puppet = Puppet(fleet.repository, config="max_batch_size: 8 response_cache { enable: true }")
    (keys := fleet.folder / "keys").write_text(KEYS)
    fleet.process = fleet.up("--api-keys", keys, "--grpc-port", fleet.grpc_port, "--allow-client-shm")
    return fleet


def producer_with(fleet, key):
    """As the docs tell a producer in any language to log in."""
    return fleet.producer(user=key_id(key), password=key, inbox_prefix=f"_INBOX.producer.{key_id(key)}")


def total(fleet, key, model, *arguments, **marks):
    response = fleet.infer(model, step(*arguments, **marks), bearer(key))
    return output(response.json) if response.status == 200 else response.status


@pytest.mark.parametrize(("model", "name"), [("saved", 42), ("own", 42), ("ensemble", 43), ("relay", 44)])
def test_two_tenants_with_one_sequence_id_have_two_sequences(fleet, model, name):
    assert total(fleet, ANN, model, name, 1000, start=True) == 1000
    assert total(fleet, BEN, model, name, 0) in (400, 500)
    assert total(fleet, BEN, model, name, 7, start=True) == 7
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda key: total(fleet, key, model, name, 1), (ANN_TOO, BEN))) == [1001, 8]
    assert [total(fleet, BEN, model, name, 1, end=True), total(fleet, ANN, model, name, 1)] == [9, 1002]


async def test_a_job_from_nats_belongs_to_its_keys_tenant_over_http_too(fleet):
    async with fleet.client(api_key=ANN_TOO + "\n") as client:
        job = await client.jobs.submit("puppet", {"x": np.float32([[417]])})
        assert (await client.jobs.result(job.id, PATIENCE))["y"] == 418
    assert [fleet.request("GET", f"/v2/jobs/{job.id}", None, bearer(key)).status for key in (ANN, BEN)] == [200, 404]


async def test_a_key_is_the_same_tenant_on_every_protocol_whatever_its_caller_claims(fleet):
    assert total(fleet, ANN, "saved", "all", 1, start=True) == 1
    x = np.int32([[1]])
    with fleet.grpc_client() as client:
        given = [tritonclient.grpc.InferInput("x", [1, 1], "INT32").set_data_from_numpy(x)]
        assert client.infer("saved", given, sequence_id="all", headers=bearer(ANN)).as_numpy("sum") == 2
    async with fleet.client(api_key=ANN_TOO) as client:
        assert (await client.infer("saved", {"x": x}, sequence_id="all"))["sum"] == 3
    claim = {**step("all"), "tenant": "ann"}
    async with producer_with(fleet, ANN) as ann, producer_with(fleet, BEN) as ben:
        assert output(await ann.ask("saved", step("all"))) == 4
        called = await ann.connection.request("inferfleet.call.saved", msgpack.packb(step("all")), PATIENCE)
        assert output(msgpack.unpackb(called.data)) == 5
        forged = {"Nats-Request-Info": json.dumps({"acc": "PRODUCERS", "user": key_id(ANN)})}
        assert "START" in (await ben.ask("saved", claim, headers=forged))["error"]["message"]
        assert b"START" in (await ben.connection.request("inferfleet.call.saved", msgpack.packb(claim), PATIENCE)).data
    assert fleet.infer("saved", claim, bearer(BEN)).status == 400
    assert total(fleet, ANN, "saved", "all") == 6


async def test_a_producer_cannot_cancel_answer_or_displace_anothers_request(fleet):
    async with producer_with(fleet, ANN) as ann, producer_with(fleet, BEN) as ben:
        same_id = {"Nats-Msg-Id": "1"}
        held = await ann.send("puppet", {**body_of(gate="later"), "id": "held"}, headers=same_id)
        await until(lambda: "held" in fleet.puppet.started)
        await ben.cancel("puppet", held)
        await ben.send_refused("puppet", {**body_of(5.0), "reply": held.reply})
        behind = await ben.send("puppet", body_of(2.0), headers=same_id)
        fleet.puppet.open("later")
        assert [floats_in(await sent) for sent in (held, behind)] == [[2.0], [3.0]] and not held.has_answer
        with pytest.raises(nats.errors.NoRespondersError):
            await ann.send("absent", body_of())


async def test_steps_keep_their_order_through_several_gateways(fleet):
    login = json.loads((fleet.folder / "state/inferfleet/logins" / str(fleet.nats_port)).read_text())
    variables = {"INFERFLEET_NATS_PASSWORD": login["nats_password"]}
    flags = ["--nats-user=fleet", "--http-port", free_port(), "--api-keys", fleet.folder / "keys"]
    second = fleet.role("gateway", *flags, environment=variables)
    await until(lambda: second.events("gateway is ready"))
    async with producer_with(fleet, BEN) as ben:
        answers = await ben.connection.subscribe(f"{(inbox := ben.connection.new_inbox())}.*")
        for n in range(200):
            body = {**step("many", 1, start=n == 0), "id": n, "reply": f"{inbox}.{n}"}
            await ben.connection.publish("inferfleet.infer.saved", msgpack.packb(body))
        heard = [msgpack.unpackb((await answers.next_msg(PATIENCE)).data) for _ in range(200)]
    assert {answer["id"]: output(answer) for answer in heard} == {n: n + 1 for n in range(200)}
    assert second.stop() == 0


def test_a_cached_response_is_its_tenants_own(fleet):
    def is_hit(key):
        return fleet.infer("puppet", body_of(77.0), bearer(key)).headers["inferfleet-batch-size"] == "0"

    wait_until(lambda: is_hit(ANN))
    assert [is_hit(ANN_TOO), is_hit(BEN)] == [True, False]


def test_shared_memory_regions_are_their_tenants_own(fleet):
    def post(api_key, verb, name="in", **body):
        return fleet.request("POST", f"/v2/systemsharedmemory/region/{name}/{verb}", body, bearer(api_key)).status

    (file := Path("/dev/shm", f"inferfleet-test-{secrets.token_hex(8)}")).write_bytes(np.float32([5]).tobytes())
    try:
        assert post(ANN, "register", key=file.name, byte_size=4) == 200
        assert post(BOSS, "register", "mine", key=f"/{file.name}", byte_size=4) == 403
    finally:
        file.unlink()
    assert fleet.request("GET", "/v2/systemsharedmemory/status", None, bearer(BOSS)).json == []
    assert post(BOSS, "unregister") == 200
    place = {"shared_memory_region": "in", "shared_memory_byte_size": 4}
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "parameters": place}]}
    assert floats_in(fleet.infer("puppet", body, bearer(ANN_TOO)).json) == [6.0]
    assert fleet.infer("puppet", body, bearer(BEN)).status == 404


async def test_the_brokers_admit_nobody_without_credentials(fleet):
    with pytest.raises(InferenceError, match=r"UNAUTHENTICATED.*; give 'user' and its password, or .* api_key"):
        await fleet.client().infer("puppet", {"x": np.float32([[1]])})
    with pytest.raises(redis.AuthenticationError):
        redis.Redis.from_url(re.findall(r"redis://\S+", fleet.process.log)[0]).ping()
    (server,) = [process for process in fleet.process.descendants() if process.name() == "nats-server"]
    assert [c.laddr.port for c in server.net_connections() if c.status == "LISTEN"] == [fleet.nats_port]
    async with producer_with(fleet, BOSS) as boss:
        overheard = await boss.connection.subscribe("inferfleet.>")
        await boss.connection.flush()
        assert floats_in(fleet.infer("puppet", body_of(), bearer(ANN)).json) == [2.0]
        await boss.connection.flush()
        assert not overheard.pending_msgs


def test_a_sender_cannot_hide_the_brokers_header_behind_one_of_its_own(fleet):
    assert total(fleet, ANN, "saved", "raw", 1, start=True) == 1
    user, forged = key_id(BEN), json.dumps({"acc": "PRODUCERS", "user": key_id(ANN)})
    # Its last line has no end, so the header that the broker adds runs on from it.
    head = f"NATS/1.0\r\nNats-Request-Info: {forged}\r\nNats-Request-Info: {forged}\r\nOther: x\r\n"
    body = json.dumps({**step("raw"), "reply": f"_INBOX.producer.{key_id(ANN)}.x"})
    hello = json.dumps({"user": user, "pass": BEN, "headers": True, "verbose": False})
    inbox = f"_INBOX.producer.{user}.x"
    with socket.create_connection(("127.0.0.1", fleet.nats_port), PATIENCE) as link, link.makefile("rb") as lines:
        link.sendall(f"CONNECT {hello}\r\nSUB {inbox} 1\r\n".encode())
        link.sendall(f"HPUB inferfleet.infer.saved {inbox} {len(head)} {len(head + body)}\r\n{head}{body}\r\n".encode())
        assert b'"error"' in next(line for line in lines if line.startswith(b"{"))
    assert total(fleet, ANN, "saved", "raw") == 2


def test_this_users_commands_log_in_by_themselves_and_bench_also_with_a_key(fleet):
    def run(*arguments, **variables):
        process = fleet.run([*INFERFLEET, *arguments, "--nats-url", fleet.nats_url], variables)
        return process.popen.wait(PATIENCE), process.log

    assert total(fleet, ANN, "saved", "listed", start=True) == 1
    assert run("status")[0] == 0
    listed = json.loads(run("sequences", "saved", "--json", "--tenant=ann")[1])
    assert ("ann", "listed") in [(row["tenant"], row["id"]) for row in listed]
    assert "--tenant names one" in run("sequences", "saved", "--end=listed")[1]
    assert run("sequences", "saved", "--end=listed", "--tenant=ann")[0] == 0
    stranger = {"XDG_STATE_HOME": str(fleet.folder / "elsewhere")}
    assert "got none; give --nats-user and its password" in run("status", **stranger)[1]
    bench = ["bench", "puppet", "--protocol=nats", "--rate=50", "--seconds=0.2"]
    config = ["--config", fleet.puppet.folder / "config.pbtxt"]
    for _, said in (run(*bench), run(*bench, *config, **stranger, INFERFLEET_API_KEY=BEN)):
        assert ", 0 failed" in said, said
    # A key that is given counts, although this user could log in as the fleet.
    (rows := fleet.folder / "rows.csv").write_text("x\n1\n")
    batch = ["batch", "puppet", rows, fleet.folder / "scores.csv", "--protocol=nats", *config]
    assert "refused the credentials" in run(*batch, INFERFLEET_API_KEY="invented")[1]
    assert "1 row is in" in run(*batch, INFERFLEET_API_KEY=BEN)[1]


def test_a_sequence_of_format_1_goes_on_for_the_tenant_that_continues_it(cluster):
    Tally(cluster.repository, "saved", f"{PATIENT} oldest {{}} {STATE}")
    up = cluster.up()
    assert output(cluster.infer("saved", step(42, 100, start=True)).json) == 100

    async def stored():
        async with cluster.producer() as producer:
            return await producer.stored("saved")

    # The router has dealt with that step once it has left the stream.
    wait_until(lambda: asyncio.run(stored()) == 0)
    with contextlib.closing(redis.Redis.from_url(re.findall(r"redis://\S+", up.log)[0])) as store:
        # Nothing else differs for a sequence without a tenant.
        for key in ("inferfleet:sequences:saved:1", "inferfleet:sequences:saved:1:id:i42"):
            assert store.hset(key, "format", 1) == 0
    family = up.descendants()
    up.kill()
    wait_until(lambda: not any(map(is_alive, family)))
    (keys := cluster.folder / "keys").write_text(KEYS)
    up = cluster.up("--api-keys", keys)
    assert [total(cluster, key, "saved", 42) for key in (ANN, BEN)] == [101, 400]
    up.stop()
    cluster.up("--api-keys", keys)
    assert [total(cluster, key, "saved", 42) for key in (BEN, ANN)] == [400, 102]


def test_a_model_gets_ids_that_fit_it_and_that_no_two_sequences_share():
    rule = SequenceRule("m", 1, 1, 1, 1, False, "INT32")
    assert rule.id_for_model(key_of(42), ()) == 42
    ids = [rule.id_for_model(key_of(42, tenant), ()) for tenant in ("ann", "ben")]
    assert len({42, *ids}) == 3 and all(0 < number < 1 << 31 for number in ids)
    assert rule.id_for_model(key_of(42, "ann"), ids) not in ids and rule.id_for_model(key_of(42), [42]) != 42
    for tenant, name in (("a:i1", "s"), ("a", "i1:s"), ("", "tann:i7"), ("é ~3A", 7)):
        assert split_key(key_of(name, tenant)) == (tenant, name)

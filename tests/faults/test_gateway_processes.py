"""A gateway of several processes acts as one, whichever of them a caller's connections reach."""

import asyncio
import contextlib
import http.client
import json
import os
import secrets
import threading
from collections import Counter
from pathlib import Path

import msgpack
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from support.callers import Response, body_of, floats_in
from support.credentials import Certificates
from support.jobs import ASYNC, JobCaller
from support.models import Puppet
from support.ports import free_port
from support.processes import is_alive
from support.rpc import OpenStream, first_value, message_of, stub_for
from support.sequences import PATIENT, STATE, Tally, output, step
from support.waiting import PATIENCE, wait_until

PROCESSES, MOST_CONNECTIONS = 3, 12
KEYS = "manage s3cret-boss\ninfer s3cret-pair max_concurrent=2\ninfer s3cret-rare rate=0.0001\n"
KEYS += "infer s3cret-flood\ninfer s3cret-jobs\ninfer s3cret-leaving\n"
FLAGS = ["--allow-client-shm", "--max-connections", MOST_CONNECTIONS, "--body-timeout=3600", "--max-waiting-jobs=2"]
# Each request counts 128 KiB, and a tenant may take half for one model.
FLAGS += ["--max-buffered-bytes", 1100 << 10, "--drain-timeout=600"]


class Caller:
    """One kept connection."""

    def __init__(self, fleet):
        self.link = http.client.HTTPConnection("127.0.0.1", fleet.http_port, PATIENCE)
        self.greeting = self.ask("GET", "/v2/health/live")

    def send(self, method, path, body=None, key="boss", headers=None):
        headers = {"authorization": f"Bearer s3cret-{key}", **(headers or {})}
        self.link.request(method, path, body and json.dumps(body), headers)

    def read(self):
        response = self.link.getresponse()
        return Response(response.status, response.headers, response.read())

    def ask(self, *request, **options):
        self.send(*request, **options)
        return self.read()

    def infer(self, key="boss", model="spare", body=None, headers=None):
        return self.ask("POST", f"/v2/models/{model}/infer", body or body_of(), key, headers)

    def hold(self, fleet, gate, key="boss"):
        """Sends a request that waits in the puppet's queue, or at its gate, and returns once it is there."""
        before = held(fleet)
        self.send("POST", "/v2/models/puppet/infer", body_of(gate=gate), key)
        wait_until(lambda: held(fleet) > before)


def held(fleet):
    async def count():
        async with fleet.producer() as producer:
            return await producer.stored("puppet")

    return asyncio.run(count())


def spread(fleet, port):
    """How many connections to this port each process has."""
    return Counter(
        process.pid
        for process in fleet.parent.descendants()
        for link in process.net_connections()
        if link.laddr.port == port and link.raddr
    )


@contextlib.contextmanager
def connected(fleet, count=PROCESSES):
    """Callers, of whom each process has as many as any other."""
    wait_until(lambda: not spread(fleet, fleet.http_port) and not held(fleet))
    with contextlib.ExitStack() as stack:
        callers = [Caller(fleet) for _ in range(count)]
        for caller in callers:
            stack.callback(caller.link.close)
        yield callers


def until_all_serve(fleet):
    def is_even():
        with connected(fleet):
            return len(spread(fleet, fleet.http_port)) == PROCESSES

    wait_until(is_even)


@pytest.fixture(scope="module")
def running(shared_cluster):
    fleet = shared_cluster
    fleet.puppet, _ = Puppet(fleet.repository, config="max_batch_size: 1"), Puppet(fleet.repository, "spare")
    Puppet(fleet.repository, "late")
    Tally(fleet.repository, "tally", f"{PATIENT} oldest {{ max_candidate_sequences: 8 }} {STATE}")
    fleet.keys = fleet.folder / "keys"
    fleet.keys.write_text(KEYS)
    fleet.nats(), fleet.redis(), fleet.worker()
    fleet.scheduler("--model-control-mode=explicit", *(f"--load-model={name}" for name in ("puppet", "spare", "tally")))
    flags = ["--gateway-processes", PROCESSES, "--grpc-port", fleet.grpc_port, "--api-keys", fleet.keys]
    fleet.parent = fleet.gateway(*flags, *FLAGS)
    wait_until(fleet.is_ready, 120)
    wait_until(lambda: all(fleet.metric("inferfleet_instances_ready", name) for name in ("puppet", "spare", "tally")))
    return fleet


@pytest.fixture
def fleet(running):
    until_all_serve(running)
    return running


def test_even_a_few_connections_are_spread_evenly_and_the_gateway_counts_as_one(fleet):
    def is_even():
        with connected(fleet, 2 * PROCESSES) as callers, contextlib.ExitStack() as stack:
            assert [floats_in(caller.infer().json) for caller in callers] == [[2]] * len(callers)
            assert callers[0].ask("GET", "/v2/fleet/status").json["roles"]["gateway"] == 1
            for _ in range(PROCESSES):
                stub, key = stack.enter_context(stub_for(fleet)), [("authorization", "Bearer s3cret-boss")]
                assert first_value(stub.ModelInfer(message_of("spare"), PATIENCE, key)) == 2
            counts = [sorted(spread(fleet, port).values()) for port in (fleet.http_port, fleet.grpc_port)]
            return counts == [[2] * PROCESSES, [1] * PROCESSES]

    # A process that the machine holds up is passed over.
    wait_until(is_even)
    [ready] = fleet.parent.events("gateway is ready")
    assert ready["processes"] == PROCESSES


@pytest.mark.parametrize("processes", [1, 2])
def test_another_gateway_cannot_have_the_same_port(running, processes):
    other = running.role("gateway", "--http-port", running.http_port, "--gateway-processes", processes)
    assert other.popen.wait(PATIENCE) == 1
    assert f"cannot listen on 127.0.0.1:{running.http_port}: Address already in use" in other.log


def test_a_keys_limits_are_exact(fleet):
    with connected(fleet) as (first, second, third):
        assert [caller.infer("rare").status for caller in (first, second, third)] == [200, 429, 429]
        first.hold(fleet, "pair", "pair"), second.hold(fleet, "pair", "pair")
        assert third.infer("pair").status == 429
        fleet.puppet.open("pair")
        assert [first.read().status, second.read().status] == [200, 200]
        assert {caller.infer("pair").status for caller in (third, first, second) * 20} == {200}


def test_the_memory_budget_is_the_whole_gateways(fleet):
    with connected(fleet, 5) as (*holders, last):
        for caller in holders:
            caller.hold(fleet, "flood", "flood")
        refusal = last.infer("flood", "puppet")
        assert refusal.status == 503 and b"--max-buffered-bytes" in refusal.content
        assert last.infer().status == 200
        fleet.puppet.open("flood")
        assert {caller.read().status for caller in holders} == {200}
        assert last.infer("flood", "puppet").status == 200


def test_the_limit_on_connections_is_the_whole_gateways(fleet):
    with connected(fleet, MOST_CONNECTIONS + 1) as callers:
        assert [caller.greeting.status for caller in callers] == [200] * MOST_CONNECTIONS + [503]


def test_the_limit_on_waiting_jobs_is_the_whole_gateways_and_any_process_answers_for_a_job(fleet):
    with connected(fleet) as callers:
        taken = [caller.infer("jobs", "puppet", body_of(gate="jobs"), ASYNC) for caller in callers * 2]
        assert [response.status for response in taken] == [202] * 2 + [429] * 4
        fleet.puppet.open("jobs")
        for response in taken[:2]:
            assert floats_in(JobCaller(fleet, "s3cret-jobs").result(response.json["id"]).json) == [2]


def test_a_load_that_one_process_has_answered_is_known_to_all(fleet):
    with connected(fleet) as (first, *others):
        for verb, status in ("load", 200), ("unload", 404):
            assert first.ask("POST", f"/v2/repository/models/late/{verb}").status == 200
            assert [caller.infer(model="late").status for caller in others] == [status] * 2


async def test_steps_that_one_connection_to_nats_sends_as_calls_keep_their_order(running):
    async with running.producer() as producer:
        steps = [msgpack.packb(step(7, start=not n, end=n == 49)) for n in range(50)]
        answers = await asyncio.gather(
            *(producer.connection.request("inferfleet.call.tally", s, PATIENCE) for s in steps)
        )
    assert [output(msgpack.unpackb(answer.data)) for answer in answers] == list(range(1, 51))


def test_a_frozen_process_is_passed_over(fleet):
    frozen = fleet.parent.descendants()[-1]
    frozen.suspend()
    try:

        def all_are_served():
            with contextlib.suppress(TimeoutError):
                return all(fleet.request("GET", "/v2/health/live", patience=1).status for _ in range(3 * PROCESSES))

        wait_until(all_are_served)
    finally:
        frozen.resume()


def test_processes_that_die_are_replaced_and_regions_keys_limits_and_counters_outlive_them(fleet):
    memory = Path("/dev/shm", f"inferfleet-test-{secrets.token_hex(8)}")
    np.float32([41]).tofile(memory)
    region, place = "/v2/systemsharedmemory/region/in", {"key": memory.name, "byte_size": 4}
    where = {"shared_memory_region": "in", "shared_memory_byte_size": 4}
    shared = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "parameters": where}]}

    def refusals():
        return fleet.metric("nv_inference_request_failure", "spare")

    with connected(fleet) as callers:
        try:
            assert [caller.ask("POST", f"{region}/register", place).status for caller in callers] == [200, 400, 400]
        finally:
            memory.unlink()
        assert [floats_in(caller.infer(body=shared).json) for caller in callers] == [[42]] * PROCESSES
        fleet.keys.write_text(KEYS.replace("infer s3cret-leaving\n", ""))
        wait_until(lambda: {caller.infer("leaving").status for caller in callers} == {401})
        fleet.keys.write_text("broken\n")
        before = refusals()
        assert {caller.infer(body={"inputs": []}).status for caller in callers} == {400}
        assert wait_until(lambda: refusals() - before >= PROCESSES and refusals()) == before + PROCESSES
        callers[0].hold(fleet, "never", "pair"), callers[1].hold(fleet, "never", "pair")
        *victims, survivor = fleet.parent.descendants()
        for process in victims:
            process.kill()
        wait_until(lambda: len(fleet.parent.events("a gateway process ended; restarting it")) == len(victims))
        assert floats_in(Caller(fleet).infer().json) == [2]
        survivor.kill()
        wait_until(lambda: len(fleet.parent.events("a gateway process ended; restarting it")) == PROCESSES)
    fleet.puppet.open("never")
    wait_until(lambda: fleet.is_ready() and all(map(is_alive, fleet.parent.descendants())))
    until_all_serve(fleet)
    with connected(fleet) as callers:
        assert [floats_in(caller.infer(body=shared).json) for caller in callers] == [[42]] * PROCESSES
        assert [[one.infer(key).status for key in ("pair", "leaving")] for one in callers] == [[200, 401]] * PROCESSES
        assert refusals() == before + PROCESSES
        statistics = [caller.ask("GET", "/v2/models/spare/stats").json["model_stats"][0] for caller in callers]
        assert [one["inference_stats"]["fail"]["count"] for one in statistics] == [before + PROCESSES] * PROCESSES
        assert callers[0].ask("POST", f"{region}/unregister").status == 200
        assert {caller.infer(body=shared).status for caller in callers} == {404}
    # Another has become the primary.
    jobs = JobCaller(fleet, "s3cret-jobs")
    assert floats_in(jobs.result(jobs.submit("spare")).json) == [2]


def test_at_sigterm_every_process_finishes_its_requests_and_streams(fleet):
    family, key = fleet.parent.descendants(), [("authorization", "Bearer s3cret-flood")]
    with connected(fleet) as callers, stub_for(fleet) as stub, OpenStream(stub, metadata=key) as stream:
        for caller in callers:
            caller.hold(fleet, "drain")
        stream.send(message_of())
        wait_until(lambda: held(fleet) == PROCESSES + 1)
        fleet.parent.popen.terminate()
        wait_until(lambda: b"is stopping" in fleet.get("/v2/health/ready").content)
        with stub_for(fleet) as probe:
            wait_until(lambda: not probe.ServerReady(service_pb2.ServerReadyRequest(), PATIENCE).ready)
        fleet.puppet.open("drain")
        assert [floats_in(caller.read().json) for caller in callers] == [[2]] * PROCESSES
        assert first_value(stream.read().infer_response) == 2
    assert fleet.parent.popen.wait(PATIENCE) == 0
    assert not any(map(is_alive, family)) and "Traceback" not in fleet.parent.log


def test_tls_outlives_its_files_an_idle_connection_makes_room_and_no_process_outlives_its_parent(cluster):
    files, port = Certificates(cluster.folder / "tls"), free_port()
    # A pipe can be read only once.
    os.mkfifo(token := cluster.folder / "token")
    threading.Thread(target=token.write_text, args=["s3cret"], daemon=True).start()
    flags = ["--tls-cert", files.cert, "--tls-key", files.key, "--nats-token-file", token, "--max-connections=1"]
    cluster.nats("--auth", "s3cret")
    parent = cluster.role("gateway", "--http-port", port, "--gateway-processes=2", "--body-timeout=2", *flags)
    context, links = files.context(), []

    def is_admitted():
        links.append(http.client.HTTPSConnection("127.0.0.1", port, timeout=PATIENCE, context=context))
        with contextlib.suppress(OSError):
            links[-1].request("GET", "/v2/health/live")
            return links[-1].getresponse().status == 200

    wait_until(lambda: parent.events("gateway is ready"), 120)
    os.remove(files.key)
    for process in parent.descendants():
        process.kill()
    wait_until(is_admitted)
    wait_until(is_admitted)
    for link in links:
        link.close()
    family = wait_until(lambda: len(parent.descendants()) == 2 and parent.descendants())
    parent.kill()
    wait_until(lambda: not any(map(is_alive, family)))

"""Deadlines, queue policies, refusals and memory, through real queues."""

import asyncio
import json
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from support.callers import body_of, floats_in
from support.models import Puppet, echo_model
from support.ports import free_port
from support.waiting import until, wait_until

LEVELS = "priority_levels: 2 default_priority_level: 2"
CONFIGS = {
    "plain": "",
    "busy": "",
    "ranked": "priority_levels: 3 default_priority_level: 2",
    "bounded": "default_queue_policy { max_queue_size: 3 }",
    "tiered": LEVELS + " priority_queue_policy { key: 2 value { max_queue_size: 1 } }",
    "impatient": "default_queue_policy { default_timeout_microseconds: 100000 }",
    "lenient": "default_queue_policy { default_timeout_microseconds: 100000 timeout_action: DELAY "
    "allow_timeout_override: true }",
}


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    repository = shared_cluster.repository
    for name, batching in CONFIGS.items():
        setattr(shared_cluster, name, Puppet(repository, name, f"max_batch_size: 1 dynamic_batching {{ {batching} }}"))
    Puppet(repository, "windowed", "max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 3600000000 }")
    echo_model(repository)
    shared_cluster.process = shared_cluster.up(
        "--max-buffered-bytes", 40 << 20, "--stall-timeout", 1, "--max-queue-bytes", 8 << 20
    )
    return shared_cluster


@pytest.fixture
async def producer(fleet):
    async with fleet.producer() as producer:
        yield producer


async def occupy(fleet, producer, model):
    """Returns what frees the model's instance again."""
    gate, puppet = producer.connection.new_inbox(), getattr(fleet, model)
    sent = await producer.send(model, {**body_of(gate=gate), "id": gate})
    await until(lambda: gate in puppet.started)

    async def free():
        puppet.open(gate)
        assert floats_in(await sent) == [2]

    return free


def code_of(answer):
    return answer.get("error", {}).get("code", "OK")


async def test_a_header_sets_a_deadline_that_fires_behind_a_busy_instance(fleet, producer):
    free = await occupy(fleet, producer, "plain")
    assert fleet.infer("plain", {**body_of(), "id": "late"}, {"Inferfleet-Timeout-Ms": "20.5"}).status == 504
    assert "number of milliseconds" in fleet.infer("plain", body_of(), {"Inferfleet-Timeout-Ms": "1s"}).json["error"]
    await until(lambda: fleet.depth("plain") == 0)
    await free()
    assert "late" not in fleet.plain.started


async def test_a_caller_who_hangs_up_is_taken_out_of_the_queue(fleet, producer):
    free = await occupy(fleet, producer, "plain")
    body = json.dumps({**body_of(), "id": "left"}).encode()
    links = [socket.create_connection(("127.0.0.1", fleet.http_port)) for _ in range(100)]
    for link in links:
        link.sendall(
            b"POST /v2/models/plain/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
            % (len(body), body)
        )
    await until(lambda: fleet.depth("plain") == 100)
    for link in links:
        link.close()
    await until(lambda: fleet.depth("plain") == 0)
    await free()
    assert "left" not in fleet.plain.started


async def test_a_cancel_that_comes_before_its_request_holds(fleet, producer):
    reply = producer.connection.new_inbox()
    answers = await producer.connection.subscribe(reply)
    await producer.connection.publish("inferfleet.cancel.plain", json.dumps({"reply": reply}).encode())
    await producer.store("plain", json.dumps({**body_of(), "id": "early", "reply": reply}).encode())
    assert code_of(json.loads((await answers.next_msg(30)).data)) == "CANCELLED"
    assert "early" not in fleet.plain.started


async def test_a_window_closes_early_for_a_deadline(producer):
    assert floats_in(await producer.ask("windowed", body_of(timeout=2_000_000))) == [2]


async def test_max_queue_size_counts_what_waits_from_every_source(fleet, producer):
    free = await occupy(fleet, producer, "bounded")
    sent = [await producer.send("bounded", body_of(n)) for n in range(6)]
    for refused in sent[3:]:
        assert "Exceeds maximum queue size" in (await refused)["error"]["message"]
    response = fleet.infer("bounded", body_of())
    assert (response.status, response.headers["Retry-After"]) == (503, "1")
    await until(lambda: fleet.depth("bounded") == 3)
    await free()
    assert [floats_in(await kept) for kept in sent[:3]] == [[1], [2], [3]] and len(fleet.bounded.started) == 4


async def test_each_priority_level_has_its_own_policy_and_place(fleet, producer):
    free = await occupy(fleet, producer, "tiered")
    low, too_many = [await producer.send(lane, {**body_of(), "id": "low"}) for lane in ("tiered", "tiered.p2")]
    assert code_of(await too_many) == "RESOURCE_EXHAUSTED"
    with ThreadPoolExecutor(5) as threads:
        urgent = [threads.submit(fleet.infer, "tiered", {**body_of(priority=1), "id": "high"}) for _ in range(5)]
        await until(lambda: fleet.depth("tiered") == 6)
        await free()
    assert [future.result().status for future in urgent] == [200] * 5 and code_of(await low) == "OK"
    assert fleet.tiered.started[1:] == ["high"] * 5 + ["low"]


async def test_a_backlog_of_urgent_requests_all_runs_before_any_other(fleet, producer):
    free = await occupy(fleet, producer, "ranked")
    sent = [
        await producer.send(f"ranked.p{level}", {**body_of(), "id": level}) for level in (3, 2, 1) for _ in range(300)
    ]
    await free()
    await asyncio.gather(*sent)
    assert fleet.ranked.started[1:] == sorted(fleet.ranked.started[1:])


async def test_a_queue_timeout_ends_what_waits_and_spares_what_runs(fleet, producer):
    free = await occupy(fleet, producer, "impatient")
    answers = await producer.ask_all("impatient", [body_of()] * 5)
    assert set(map(code_of, answers)) == {"DEADLINE_EXCEEDED"} and fleet.infer("impatient", body_of()).status == 504
    await free()
    assert len(fleet.impatient.started) == 1


async def test_a_delayed_request_runs_after_those_that_are_still_in_time(fleet, producer):
    free = await occupy(fleet, producer, "lenient")
    delayed = await producer.send("lenient", {**body_of(7, timeout=1), "id": "delayed"})
    stream = producer.connection.jetstream()
    while "inferfleet.infer.lenient.late" not in (
        (await stream.stream_info("inferfleet_lenient", ">")).state.subjects or {}
    ):
        assert not delayed.has_answer
    fresh = await producer.send("lenient", {**body_of(), "id": "fresh"})
    await producer.until_newest_is_held(fleet.process, "lenient")
    await free()
    assert floats_in(await delayed) == [8] and code_of(await fresh) == "OK"
    assert fleet.lenient.started[1:] == ["fresh", "delayed"]


async def test_what_cannot_meet_its_deadline_is_refused_at_once_on_every_way_in(fleet, producer):
    await producer.ask_all("busy", [body_of(sleep=0.2)] * 2)
    await until(lambda: 0 < fleet.metric("inferfleet_queue_capacity_per_instance", "busy") < 6)
    free = await occupy(fleet, producer, "busy")
    # Twenty seconds of work, as far as the fleet knows.
    patient = [await producer.send("busy", body_of()) for _ in range(100)]
    assert "is overloaded" in (await producer.ask("busy", body_of(timeout=10_000_000)))["error"]["message"]
    response = fleet.infer("busy", body_of(timeout=10_000_000))
    assert response.status == 503 and int(response.headers["Retry-After"]) >= 20
    assert fleet.infer("plain", body_of(timeout=10_000_000)).status == 200
    await free()
    assert set(map(code_of, await asyncio.gather(*patient))) == {"OK"}


async def test_a_flood_of_one_model_is_bounded_in_the_gateway_and_leaves_room_for_another(fleet, producer):
    free = await occupy(fleet, producer, "plain")
    headers = {"Inference-Header-Content-Length": "0"}
    with ThreadPoolExecutor(40) as threads:
        flood = [threads.submit(fleet.infer, "plain", bytes(2 << 20), headers) for _ in range(40)]
        await until(lambda: sum(future.done() for future in flood) + fleet.depth("plain") == 40)
        assert fleet.infer("tiered", bytes(2 << 20), headers).status == 200
        await free()
    statuses = Counter(future.result().status for future in flood)
    assert statuses.keys() == {200, 503} and statuses[200] <= 10


async def test_a_flood_of_one_queue_is_bounded_in_the_broker_and_leaves_room_for_another(fleet, producer):
    free = await occupy(fleet, producer, "plain")
    data = json.dumps({**body_of(), "reply": "_INBOX.nobody", "padding": "x" * 900_000}).encode()
    acknowledgements = [await producer.connection.request("inferfleet.infer.plain", data, 10) for _ in range(12)]
    assert [b"maximum bytes" in message.data for message in acknowledgements] == [False] * 9 + [True] * 3
    assert code_of(await producer.ask("tiered", body_of())) == "OK"
    await free()


def test_a_caller_who_announces_a_huge_body_and_stalls_keeps_nobody_out(fleet):
    with socket.create_connection(("127.0.0.1", fleet.http_port)) as link:
        link.sendall(b"POST /v2/models/plain/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000000\r\n\r\n{")
        assert [fleet.infer("plain", body_of()).status for _ in range(5)] == [200] * 5


def test_a_caller_who_stops_reading_is_dropped(fleet):
    tensor = {
        "name": "UINT8",
        "datatype": "UINT8",
        "shape": [1, 16 << 20],
        "parameters": {"binary_data_size": 16 << 20},
    }
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    (gateway,) = [p for p in fleet.process.descendants() if p.cmdline()[-1] == "gateway"]
    with socket.create_connection(("127.0.0.1", fleet.http_port)) as link:
        lengths = b"Content-Length: %d\r\nInference-Header-Content-Length: %d" % (len(head) + (16 << 20), len(head))
        link.sendall(
            b"POST /v2/models/echo/infer HTTP/1.1\r\nHost: localhost\r\n%b\r\n\r\n%b%b"
            % (lengths, head, bytes(16 << 20))
        )
        assert link.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: link.getsockname() not in [c.raddr for c in psutil.Process(gateway.pid).net_connections()])


async def test_answers_that_nobody_fetches_are_bounded(fleet, producer):
    data = np.zeros(8 << 20, np.uint8).tobytes()

    async def serve(message):
        await message.respond(data[: 1 << 19])

    holder = producer.connection.new_inbox()
    await producer.connection.subscribe(holder, cb=serve)
    tensor = {
        "name": "UINT8",
        "datatype": "UINT8",
        "shape": [1, len(data)],
        "parameters": {"binary_data_size": len(data)},
    }
    for _ in range(8):
        assert "ticket" in await producer.ask(
            "echo", {"inputs": [tensor], "ticket": {"id": "a" * 16, "holder": holder, "size": len(data)}}
        )
    await until(lambda: fleet.metric("inferfleet_queue_in_flight", "echo") == 5, 10)


@pytest.mark.parametrize("skew", [-20, 20])
async def test_deadlines_hold_on_hosts_whose_clocks_are_wrong(cluster, skew):
    (cluster.folder / "sitecustomize.py").write_text(
        f"import time\nreal = time.time\ntime.time = lambda: real() + {skew}\n"
    )
    puppet, wrong = Puppet(cluster.repository), {"PYTHONPATH": str(cluster.folder)}
    cluster.nats(), cluster.worker(environment=wrong)
    cluster.role(
        "scheduler", "--model-repository", cluster.repository, "--metrics-port", free_port(), environment=wrong
    )
    cluster.gateway(), cluster.wait_for("puppet")
    async with cluster.producer() as producer:
        answer = await producer.ask("puppet", body_of(timeout=10_000_000))
        assert floats_in(answer) == [2] and 0 <= answer["served"]["queue_us"] < 10_000_000
        running = await producer.send("puppet", body_of(gate="go", timeout=15_000_000))
        await until(lambda: len(puppet.started) == 2)
        late = await producer.ask_all("puppet", [body_of(timeout=100_000)] * 300)
        puppet.open("go")
        assert "OK" not in set(map(code_of, late)) and floats_in(await running) == [2]

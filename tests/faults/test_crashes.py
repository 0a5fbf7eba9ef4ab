"""Instances and workers that die, freeze, hang or keep failing, and roles that are asked to stop."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import uvloop

from inferfleet.workers.supervisor.instance_process import tell
from support.callers import body_of, floats_in
from support.models import X_TO_Y, Puppet, python_model
from support.processes import INFERFLEET
from support.proxy import Proxy
from support.waiting import PATIENCE, until, wait_until

# Files in its folder say how it fails.
FRAGILE = """
    import os
    from pathlib import Path

    class TritonPythonModel:
        def initialize(self, args):
            self.folder = Path(args["model_repository"])
            if (self.folder / "cannot-load").exists():
                raise OSError("the weights are away")

        def execute(self, requests):
            inputs = [pb_utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
            if (self.folder / "dies").exists() and any(x.min() < 0 for x in inputs):
                os._exit(7)
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x + 1)]) for x in inputs]
"""


def fragile(cluster, name):
    return python_model(cluster.repository, name, X_TO_Y + "max_batch_size: 8", FRAGILE)


def start(cluster, *worker_flags):
    cluster.nats(), cluster.scheduler()
    cluster.front, worker = cluster.gateway(), cluster.worker(*worker_flags)
    for folder in cluster.repository.iterdir():
        cluster.wait_for(folder.name)
    return worker


def pids_of(worker, model):
    return [event["pid"] for event in worker.events("instance is ready") if event["model"] == model]


@contextlib.contextmanager
def http_load(cluster):
    """Every answer must be right. Yields a function that waits for more of them."""
    numbers, answered, stop = itertools.count(), [], threading.Event()

    def call():
        while not stop.is_set():
            number = next(numbers)
            assert floats_in(cluster.infer("puppet", body_of(number, sleep=0.003)).json) == [number + 1]
            answered.append(number)

    def go_on():
        target = len(answered) + 50
        wait_until(lambda: len(answered) > target or any(caller.done() for caller in callers))

    with ThreadPoolExecutor(8) as pool:
        callers = [pool.submit(call) for _ in range(8)]
        try:
            go_on()
            yield go_on
            go_on()
        finally:
            stop.set()
        for caller in callers:
            caller.result()


def test_under_load_no_caller_notices_a_killed_instance_or_a_stopping_worker(cluster):
    Puppet(cluster.repository)
    worker, _ = start(cluster), cluster.worker()
    cluster.wait_for("puppet", 2)
    with http_load(cluster) as go_on:
        for life in (1, 2):
            os.kill(pids_of(worker, "puppet")[-1], signal.SIGKILL)
            wait_until(lambda life=life: len(pids_of(worker, "puppet")) > life)
            go_on()
        assert worker.stop() == 0
    wait_until(lambda: cluster.depth("puppet") == 0)


async def test_a_frozen_or_cut_off_worker_has_its_requests_finished_elsewhere(cluster):
    puppet = Puppet(cluster.repository, config="max_batch_size: 1")
    frozen = start(cluster)
    async with Proxy(cluster.nats_port) as proxy, cluster.producer() as producer:
        sent = [await producer.send("puppet", body_of(1, gate="go"))]
        await until(lambda: puppet.started)
        family = [frozen.pid, *pids_of(frozen, "puppet")]
        cut_off = cluster.worker("--nats-url", f"nats://127.0.0.1:{proxy.port}")
        sent.append(await producer.send("puppet", body_of(2, gate="go")))
        await until(lambda: len(puppet.started) == 2 and pids_of(cut_off, "puppet"))
        proxy.cut()
        for pid in family:
            os.kill(pid, signal.SIGSTOP)
        try:
            spare = cluster.worker()
            puppet.open("go")
            answers = await asyncio.gather(*sent)
            await until(lambda: cluster.metric("inferfleet_instances_ready", "puppet") == 1)
        finally:
            for pid in reversed(family):
                os.kill(pid, signal.SIGCONT)
        assert list(map(floats_in, answers)) == [[2], [3]]
        assert {answer["parameters"]["pid"] for answer in answers} == set(pids_of(spare, "puppet"))
        proxy.mend()
        await asyncio.to_thread(cluster.wait_for, "puppet", 3)
        assert await producer.stored("puppet") == 0


async def test_a_hung_model_is_killed_and_a_slow_one_is_not(cluster):
    limit = 'max_batch_size: 1 parameters {{ key: "inferfleet_hang_microseconds" value {{ string_value: "{}" }} }}'
    hung = {
        "by_flag": Puppet(cluster.repository, "by_flag"),
        "by_config": Puppet(cluster.repository, "by_config", limit.format(500_000)),
    }
    slow = Puppet(cluster.repository, "slow", limit.format(60_000_000))
    worker = start(cluster, "--hang-timeout", 1)
    async with cluster.producer() as producer:
        sent = [await producer.send("slow", body_of(sleep=2.5))]
        sent += [await producer.send(name, body_of(gate="go")) for name in hung]
        for name, puppet in hung.items():
            await until(lambda name=name: any(e["model"] == name for e in worker.events("instance died")))
            puppet.open("go")
        assert list(map(floats_in, await asyncio.gather(*sent))) == [[2]] * 3
    deaths = {event["model"]: event["reason"] for event in worker.events("instance died")}
    assert deaths == {"by_flag": "a hang of over 1 s", "by_config": "a hang of over 0.5 s"}
    assert len(slow.started) == 1


def dead_letters(cluster, *arguments):
    command = [*INFERFLEET, "dead-letters", *map(str, arguments), "--nats-url", cluster.nats_url]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert "Traceback" not in ended.stderr, ended.stderr
    return ended


def letters(cluster, *arguments):
    return json.loads(dead_letters(cluster, "--json", *arguments).stdout)


async def test_requests_that_kill_are_kept_listed_and_replayed(cluster):
    widths = {"small": 1, "image": 3 * 224 * 224, "huge": 1 << 19}
    folders = [fragile(cluster, name) for name in widths]
    for folder in folders:
        (folder / "dies").touch()
    worker = start(cluster)
    assert dead_letters(cluster).stdout == "no dead letters\n"

    def poison(name):
        data = np.full(widths[name], -1, "<f4").tobytes()
        tensor = {"name": "x", "datatype": "FP32", "shape": [1, widths[name]]}
        head = json.dumps({"id": f"{name}-1", "inputs": [{**tensor, "parameters": {"binary_data_size": len(data)}}]})
        answer = cluster.infer(name, head.encode() + data, {"Inference-Header-Content-Length": str(len(head))})
        assert answer.status == 500 and "died 3 times" in answer.json["error"]
        assert floats_in(cluster.infer(name, body_of()).json) == [2]

    await asyncio.gather(*(asyncio.to_thread(poison, name) for name in widths))
    kept = {letter["id"]: letter for letter in letters(cluster)}
    assert {key: row["can_replay"] for key, row in kept.items()} == {"small-1": True, "image-1": True, "huge-1": False}
    head, row = dead_letters(cluster, "--model", "image").stdout.splitlines()
    assert head.split()[:4] == ["NUMBER", "TIME", "MODEL", "ID"] and "'image-1'" in row and "died 3 times" in row
    assert not worker.events("the model keeps failing, so its breaker is open")

    again = dead_letters(cluster, "replay")
    assert again.returncode and again.stdout.count("died 3 times") == 2 and "too large to keep" in again.stdout
    assert sorted(letter["id"] for letter in letters(cluster)) == sorted(kept)
    assert all(f"is now number {row['number']}" in again.stdout for row in letters(cluster) if row["can_replay"])
    assert "no dead letter 99" in dead_letters(cluster, "replay", 99).stderr

    for folder in folders:
        (folder / "dies").unlink()
    mended = dead_letters(cluster, "replay", *(row["number"] for row in letters(cluster) if row["can_replay"]))
    assert mended.returncode == 0 and "y FP32 [1, 150528]" in mended.stdout and "y FP32 [1, 1]" in mended.stdout
    assert letters(cluster) == [kept["huge-1"]]
    async with cluster.producer() as producer:
        assert [await producer.stored(name) for name in widths] == [0, 0, 0]
        config = (await producer.connection.jetstream().stream_info("inferfleet-dead-letters")).config
    assert (config.max_msgs, config.max_bytes, config.discard) == (1000, 64 << 20, "old")


def test_the_summary_says_why_one_instance_of_a_model_that_serves_is_down(cluster):
    folder = fragile(cluster, "fragile")
    with (folder / "config.pbtxt").open("a") as config:
        config.write("\ninstance_group { count: 2 }")
    worker = start(cluster)
    cluster.wait_for("fragile", 2)
    (folder / "cannot-load").touch()
    os.kill(pids_of(worker, "fragile")[0], signal.SIGKILL)

    def reasons():
        problems = cluster.get("/v2/fleet/status").json["problems"]
        return "".join(one["reason"] for one in problems if one["title"] == "1 of 2 instances down")

    wait_until(lambda: "the weights are away" in reasons())
    assert cluster.infer("fragile", body_of()).status == 200


def test_restarts_back_off_and_a_model_that_cannot_load_again_opens_its_breaker_and_recovers(cluster):
    folder = fragile(cluster, "fragile")
    worker = start(cluster)
    (folder / "cannot-load").touch()
    os.kill(pids_of(worker, "fragile")[0], signal.SIGKILL)

    def is_refused():
        answer = cluster.infer("fragile", body_of(timeout=200_000))
        return answer.status == 503 and "keeps failing" in (error := answer.json["error"]) and "weights are" in error

    wait_until(is_refused)
    assert not cluster.is_ready("fragile")
    (folder / "cannot-load").unlink()
    cluster.wait_for("fragile")
    assert cluster.infer("fragile", body_of()).status == 200
    pauses = [event["restart_in_seconds"] for event in worker.events("instance died")]
    assert pauses[:3] == pytest.approx([0.1, 0.2, 0.4])


async def test_a_stopping_gateway_is_unready_first_and_finishes_what_it_has(cluster):
    puppet = Puppet(cluster.repository)
    start(cluster)
    async with cluster.producer() as producer:
        over_http = asyncio.ensure_future(asyncio.to_thread(cluster.infer, "puppet", body_of(1, gate="go")))
        await until(lambda: puppet.started)
        call = producer.connection.request("inferfleet.call.puppet", json.dumps(body_of(2)).encode(), PATIENCE)
        over_nats = asyncio.ensure_future(call)
        await until(lambda: cluster.depth("puppet") == 1)
        cluster.front.popen.terminate()
        await until(lambda: cluster.get("/v2/health/ready").status != 200)
        assert cluster.get("/v2/health/live").status == 200 and cluster.infer("puppet", body_of()).status == 503
        puppet.open("go")
        assert floats_in((await over_http).json) == [2]
        assert floats_in(json.loads((await over_nats).data)) == [3]
    assert cluster.front.popen.wait(PATIENCE) == 0


async def test_a_gateway_that_runs_out_of_drain_time_tells_its_callers_to_retry(cluster):
    puppet = Puppet(cluster.repository)
    cluster.nats(), cluster.scheduler(), cluster.worker()
    gateway = cluster.gateway("--drain-timeout", 0.1)
    cluster.wait_for("puppet")
    waiting = asyncio.ensure_future(asyncio.to_thread(cluster.infer, "puppet", body_of(gate="never")))
    await until(lambda: puppet.started)
    assert gateway.stop() == 0
    answer = await waiting
    assert (answer.status, answer.json) == (503, {"error": "the gateway stopped before the answer came"})
    assert answer.headers["Retry-After"]


def test_a_worker_may_write_to_an_instance_that_has_just_died():
    async def write_after_its_death():
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours)
        tell(writer, {"unread": True})
        assert await asyncio.to_thread(theirs.recv, 1) == b"{"
        theirs.close()
        with pytest.raises(ConnectionResetError):
            await reader.readline()
        tell(writer, {})

    uvloop.run(write_after_its_death())


async def test_a_request_that_was_on_its_way_to_a_killed_instance_is_handed_back(cluster):
    Puppet(cluster.repository)
    cluster.nats(), cluster.scheduler(), cluster.gateway(), cluster.worker()
    cluster.wait_for("puppet")
    async with cluster.producer() as producer:
        pid = (await producer.ask("puppet", body_of()))["parameters"]["pid"]
        stream = producer.connection.jetstream()
        async with asyncio.timeout(PATIENCE):
            while (await stream.stream_info("inferfleet_puppet")).state.messages:
                await asyncio.sleep(0.005)
        os.kill(pid, signal.SIGSTOP)
        handed_back = await producer.connection.subscribe("$JS.EVENT.ADVISORY.CONSUMER.MSG_NAKED.>")
        sent = await producer.send("puppet", body_of())
        if not (await stream.consumer_info("inferfleet_puppet", "default")).num_ack_pending:
            # The instance's own pull has just run out, so this one stands in for it.
            await producer.connection.request("$JS.API.CONSUMER.MSG.NEXT.inferfleet_puppet.default", b"1", 10)
        os.kill(pid, signal.SIGKILL)
        assert json.loads((await handed_back.next_msg(30)).data)["stream_seq"] == 2
        assert floats_in(await sent) == [2]

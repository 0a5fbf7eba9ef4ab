"""Explicit mode: loading and unloading by request, and what it leaves behind."""

import asyncio
import hashlib
import json
import os
import shutil
import signal

import numpy as np
import psutil
import pytest
import redis
from tritonclient.utils import InferenceServerException

from inferfleet.runtime.nats import jetstream
from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.queue import queues
from inferfleet.runtime.settings import Settings
from inferfleet.schemas.wire.names import Lane
from support.callers import body_of, floats_in
from support.models import X_TO_Y
from support.ports import free_port
from support.processes import is_listening
from support.releases import CONFIG, Releases, traffic
from support.sequences import PATIENT, cause
from support.waiting import PATIENCE, until, wait_until

EXPLICIT = ("--model-control-mode", "explicit")
OVERRIDE = json.dumps(
    {"backend": "python", "max_batch_size": 3}
    | {
        side: [{"name": name, "data_type": "TYPE_FP32", "dims": [-1]}]
        for side, name in (("input", "x"), ("output", "y"))
    }
)


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet = shared_cluster
    fleet.monitor_port, fleet.cache = free_port(), fleet.folder / "cache"
    Releases(fleet, "never").publish(1, 10)
    fleet.nats("-m", fleet.monitor_port), fleet.redis()
    fleet.roles = [
        fleet.gateway(),
        fleet.scheduler(*EXPLICIT, "--repository-cache", fleet.cache),
        fleet.worker("--repository-cache", fleet.cache),
    ]
    wait_until(fleet.is_ready)
    return fleet


def test_a_model_loads_reloads_only_if_changed_and_unloads(fleet):
    assert fleet.index()[0] == {"name": "never"}
    model = Releases(fleet, "plain.one").publish(1, 10)
    assert "unknown model" in model.ask().json["error"]
    first = model.load().answer()
    assert first[0] == 10 and model.load().answer() == first
    assert model.publish(1, 11).load().answer()[0] == 11
    config = {**fleet.get("/v2/models/plain.one/config").json, "max_batch_size": 16}
    model.load(config=json.dumps(config))
    assert fleet.get("/v2/models/plain.one/config").json == config
    model.unload(), model.unload()
    assert "unknown model" in model.ask().json["error"]
    wait_until(lambda: model.entries == {"1": ("UNAVAILABLE", "unloaded")})


def counted(fleet, name, config=CONFIG):
    """A model that waits to load while `hold` exists, and then fails if `fail` does; and its running instances."""
    notes = fleet.folder / f"instances-{name}"
    notes.mkdir()
    (notes / "running").mkdir()
    source = f"""
    def initialize(self, args):
        self.seen, notes = {{}}, pathlib.Path({str(notes)!r})
        while (notes / "hold").exists() and not args["model_instance_name"].endswith("_0"):
            time.sleep(0.005)
        assert not (notes / "fail").exists() or args["model_instance_name"].endswith("_0"), "no room"
        self.note = notes / "running" / str(os.getpid())
        self.note.touch()

    def finalize(self):
        self.note.unlink()
"""
    model = Releases(fleet, name, config)
    model.write("1/model.py", model.source(10) + source)
    model.hold, model.fail = notes / "hold", notes / "fail"
    model.with_count = lambda count: model.configure(f"{config} instance_group {{ count: {count} }}")
    return model, lambda: {int(pid) for pid in os.listdir(notes / "running")}


async def test_a_load_waits_for_every_instance_and_a_new_count_changes_only_the_difference(fleet):
    model, running = counted(fleet, "resized")
    model.hold.touch()
    loading = asyncio.ensure_future(asyncio.to_thread(model.with_count(2).load))
    await until(lambda: model.release)
    assert not loading.done()
    model.hold.unlink()
    await loading
    first = running()
    assert len(first) == 2
    async with traffic(model) as seen:
        config = fleet.get("/v2/models/resized/config").json
        config["instance_group"][0] |= {"count": 3, "name": "renamed"}
        await asyncio.to_thread(model.load, config=json.dumps(config))
        assert len(running()) == 3 and running() > first
        assert fleet.get("/v2/models/resized/config").json == config
        await asyncio.to_thread(model.with_count(1).load)
        assert len(running()) == 1 and running() < first
        await seen.reaches(10)
    assert fleet.get("/v2/models/resized/config").json["instance_group"][0]["count"] == 1
    model.unload()
    await until(lambda: not running())


def test_an_instance_that_fails_to_load_fails_the_load_and_leaves_the_others_serving(fleet):
    model, running = counted(fleet, "crowded")
    model.fail.touch()
    error = model.with_count(2).control("load").json["error"]
    assert "the others serve" in error and "no room" in error
    first = running()
    model.with_count(1).load()
    assert "no room" in model.with_count(2).control("load").json["error"]
    assert fleet.get("/v2/models/crowded/config").json["instance_group"][0]["count"] == 1
    model.fail.unlink()
    model.load()
    assert len(running()) == 2 and running() > first
    model.unload()


def test_a_removed_instance_stays_until_its_sequences_end(fleet):
    model, running = counted(fleet, "shrunk", f"{X_TO_Y} max_batch_size: 1 sequence_batching {{ {PATIENT} }}")
    model.with_count(2).load()
    owners = {number: model.answer(sequence_id=number, sequence_start=True)[2] for number in (1, 2)}
    model.with_count(1).load()
    assert running() == set(owners.values()) and len(running()) == 2
    for number, pid in owners.items():
        assert model.answer(sequence_id=number, sequence_end=True) == (10, 2, pid)
    wait_until(lambda: len(running()) == 1)
    assert {model.answer(sequence_id=3, sequence_start=True)[2]} == running()
    model.unload()


def test_a_new_version_policy_keeps_the_versions_that_stay(fleet):
    model = Releases(fleet, "widened").publish(1, 10).publish(2, 20)
    newest = model.load().answer()
    model.configure(CONFIG + "version_policy { all {} }").load()
    assert model.answer(1)[0] == 10 and model.answer(2) == model.answer() == newest
    assert fleet.get("/v2/models/widened/config").json["version_policy"] == {"all": {}}
    model.unload()


def test_the_index_lists_a_model_that_has_just_been_added(fleet):
    Releases(fleet, "just-added").publish(1, 10)
    wait_until(lambda: {"name": "just-added"} in fleet.index())


def test_a_load_that_fails_says_why_and_leaves_the_old_serving_even_through_a_crash(fleet):
    marker = fleet.folder / "dependency"
    model = Releases(fleet, "fragile").publish(1, 10, on_load=f"open({str(marker)!r})")
    assert "FileNotFoundError" in model.control("load").json["error"]
    assert model.entries["1"][0] == "UNAVAILABLE"
    marker.touch()
    pid = model.load().answer()[2]
    model.publish(1, 11, on_load="raise ValueError('bad weights')")
    for parameters, reason in [
        ({}, "load failed for model 'fragile': "),
        ({}, "ValueError: bad weights"),
        ({"config": "{"}, "Invalid config override"),
        ({"config": '{"no_such_field": 1}'}, "no_such_field"),
        ({"config": '{"name": "other"}'}, "the config parameter:1: name: is 'other'"),
    ]:
        response = model.control("load", **parameters)
        assert response.status == 400 and reason in response.json["error"]
    assert model.answer() == (10, 1, pid)
    # The worker has its own copy of the files.
    os.kill(pid, signal.SIGKILL)
    assert model.answer()[0] == 10
    model.unload()


@pytest.mark.parametrize("name", ["absent", "..", "never%2F1", "%00", "x" * 300])
def test_a_name_that_no_repository_lists_is_refused(fleet, name):
    response = fleet.request("POST", f"/v2/repository/models/{name}/load")
    assert response.status >= 400 and response.json["error"]
    assert not any(entry["name"] == name for entry in fleet.index())


async def test_unload_lets_running_requests_finish_and_answers_queued_ones(fleet):
    model = Releases(fleet, "leaving", X_TO_Y + "max_batch_size: 1").publish(1, 10).load()
    async with fleet.producer() as producer:
        running = await producer.send("leaving", body_of(gate="go"))
        await until(lambda: model.is_at("go"))
        queued = [await producer.send("leaving", body_of()) for _ in range(3)]
        model.unload()
        assert all(cause(answer).startswith("NOT_FOUND") for answer in await asyncio.gather(*queued))
        assert model.entries == {"1": ("UNLOADING", "")}
        model.open("go")
        assert floats_in(await running)[0] == 10
        await until(lambda: model.entries == {"1": ("UNAVAILABLE", "unloaded")})
        assert not running.has_answer


def test_cycles_leave_nothing_behind(fleet):
    def monitor(path):
        return fleet.request("GET", path, port=fleet.monitor_port).json

    def holdings():
        jetstream = monitor("/jsz?streams=true")
        # A member stores its usage some seconds after its first request, in one record a day.
        streams = [stream for account in jetstream["account_details"] for stream in account["stream_detail"]]
        jetstream["messages"] = sum(one["state"]["messages"] for one in streams if one["name"] != "inferfleet-usage")
        with redis.Redis(port=fleet.redis_port) as store:
            return {
                **{kind: jetstream[kind] for kind in ("streams", "consumers", "messages")},
                "subscriptions": sum(link["subscriptions"] for link in monitor("/connz")["connections"]),
                "keys": store.dbsize(),
                "copies": len(list(fleet.cache.glob("*/*"))),
                "processes": sum(len(role.instances()) for role in fleet.roles),
                "descriptors": sum(psutil.Process(role.pid).num_fds() for role in fleet.roles),
                "threads": sum(psutil.Process(role.pid).num_threads() for role in fleet.roles),
            }

    def cycle(release):
        for model in models:
            model.publish(release, release).load()
            assert model.answer(sequence_id=release, sequence_start=True)[0] == release
        for model in models:
            model.unload()

    def is_bare():
        now = holdings()
        return (
            "inferfleet_cycled" not in str(monitor("/jsz?streams=true"))
            and not (now["consumers"] or now["keys"] or now["copies"] or now["processes"])
            and now
        )

    sequences = f"{X_TO_Y} max_batch_size: 4 sequence_batching {{ {PATIENT} }}"
    models = [Releases(fleet, "cycled"), Releases(fleet, "cycled-sequences", sequences)]
    cycle(1)
    before = wait_until(is_bare)
    memory = [psutil.Process(role.pid).memory_info().rss for role in fleet.roles]
    for release in range(2, 2 + int(os.environ.get("LOAD_CYCLES", 2))):
        cycle(release)

    def has_grown():
        now = holdings()
        return {kind: (before[kind], now[kind]) for kind in now if now[kind] > before[kind]}

    try:
        wait_until(lambda: not has_grown())
    except AssertionError:
        assert not has_grown()
    growth = [psutil.Process(role.pid).memory_info().rss - rss for role, rss in zip(fleet.roles, memory, strict=True)]
    print("growth in bytes", growth, before)
    assert max(growth) < 8 << 20


def test_what_was_loaded_outlives_schedulers_and_brokers(cluster):
    at_start, later = Releases(cluster, "at-start").publish(1, 10), Releases(cluster, "later").publish(1, 20)
    broker, first = cluster.nats(), cluster.scheduler(*EXPLICIT, "--load-model", "at-start")
    cluster.gateway(), cluster.worker()
    wait_until(lambda: at_start.release)
    serving = later.load(config=OVERRIDE).answer()
    later.publish(2, 21)

    second = cluster.scheduler(*EXPLICIT)
    wait_until(lambda: second.events("scheduler is ready"))
    at_start.unload()
    second.kill()
    at_start.load(), at_start.unload()
    first.kill()
    for verb in ("load", "unload"):
        assert "no scheduler is running" in later.control(verb).json["error"]
    assert later.answer() == serving

    broker.stop(), broker.start()
    wait_until(lambda: later.release)
    third = cluster.scheduler(*EXPLICIT)
    wait_until(lambda: third.events("scheduler is ready"))
    broker.kill(), shutil.rmtree(cluster.folder / f"nats-{cluster.nats_port}"), broker.start()
    wait_until(lambda: at_start.control("load").status == 200, 90)
    third.kill(), broker.kill(), shutil.rmtree(cluster.folder / f"nats-{cluster.nats_port}"), broker.start()
    fourth = cluster.scheduler(*EXPLICIT)
    wait_until(lambda: fourth.events("scheduler is ready") and later.release, 90)
    assert later.answer() == serving and cluster.get("/v2/models/later/config").json["max_batch_size"] == 3


def test_a_change_is_tried_while_the_model_sleeps_and_waits_while_no_worker_runs(cluster):
    model = Releases(cluster, "sleepy", CONFIG).publish(1, 10)
    cluster.nats(), cluster.scheduler(*EXPLICIT, "--load-model", "*"), cluster.gateway()
    wait_until(lambda: is_listening(cluster.http_port))
    wait_until(lambda: model.entries)
    assert "no worker runs this model" in model.publish(2, 20, on_load="1 / 0").control("load").json["error"]
    worker = cluster.worker("--max-instances", 2, "--scale-down-delay", 0.5)
    wait_until(lambda: "ZeroDivisionError" in model.entries["2"][1])
    assert model.release == 10
    wait_until(lambda: not worker.instances())
    model.publish(2, 21).load()
    wait_until(lambda: not worker.instances())
    assert model.release == 21
    # An update is tried as well, and one that fails leaves the model as it was.
    wait_until(lambda: not worker.instances())
    model.publish(2, 22, on_load="assert args['model_instance_kind'] == 'CPU'").load()
    assert (
        "AssertionError"
        in model.configure(CONFIG + "instance_group { kind: KIND_MODEL }").control("load").json["error"]
    )
    assert model.release == 22
    assert model.configure(CONFIG + "instance_group { count: 5 }").load().release == 22
    wait_until(lambda: not worker.instances())


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (("--load-model", "a"), "--load-model needs --model-control-mode explicit"),
        ((*EXPLICIT, "--load-model", "*", "--load-model", "a"), "must be the only"),
        ((*EXPLICIT, "--load-model", "absent", "--namespace", "other"), "no repository has a model 'absent'"),
    ],
)
def test_flags_that_do_not_fit_are_start_errors(fleet, flags, reason):
    scheduler = fleet.scheduler(*flags)
    assert scheduler.popen.wait(60) != 0 and reason in scheduler.log and "Traceback" not in scheduler.log


async def test_a_model_that_no_repository_has_loads_from_the_requests_files(fleet):
    model, triton = Releases(fleet, "draft"), fleet.triton_client()
    source = model.source(10, "assert len(pathlib.Path(__file__).with_name('weights').read_bytes()) == 5 << 20")
    files = {"file:4/model.py": source.encode(), "file:/4/weights": bytes(5 << 20)}

    def with_checksum(content):
        agent = {"name": "checksum", "parameters": {"MD5:4/weights": hashlib.md5(content).hexdigest()}}
        return json.dumps(json.loads(OVERRIDE) | {"model_repository_agents": {"agents": [agent]}})

    for name, config, more, reason in [
        ("sent", None, {}, "need the parameter config"),
        ("sent", "{", {}, "Invalid config override"),
        ("sent", OVERRIDE, {"file:../outside": b"x"}, "inside the model's folder"),
        ("x" * 300, OVERRIDE, {}, "cannot be a model's name"),
        ("sent", with_checksum(b"other"), {}, "Mismatched MD5 hash for file 4/weights"),
    ]:
        with pytest.raises(InferenceServerException, match=reason):
            triton.load_model(name, config=config, files=files | more)
    triton.load_model("sent", config=with_checksum(bytes(5 << 20)), files=files)
    answer = fleet.infer("sent", body_of()).json
    assert (answer["model_version"], floats_in(answer)[0]) == ("4", 10)
    triton.unload_model("sent")
    async with fleet.producer() as producer, asyncio.timeout(PATIENCE):
        while (await producer.connection.jetstream().stream_info("inferfleet-uploads")).state.messages:
            await asyncio.sleep(0.05)
    await until(lambda: not list(fleet.cache.glob("*/*")))


def ensemble(cluster, name, *steps):
    tensors = ["x", *(f"between{index}" for index in range(len(steps) - 1)), "y"]
    text = "".join(
        f'step {{ model_name: "{step}" model_version: -1 input_map {{ key: "x" value: "{source}" }} '
        f'output_map {{ key: "y" value: "{target}" }} }}'
        for step, source, target in zip(steps, tensors, tensors[1:], strict=False)
    )
    return Releases(cluster, name, f'{X_TO_Y} platform: "ensemble" max_batch_size: 8 ensemble_scheduling {{ {text} }}')


async def test_an_ensemble_brings_its_steps_follows_their_changes_and_takes_them_away(fleet):
    own, brought = Releases(fleet, "own").publish(1, 10).load(), Releases(fleet, "brought").publish(1, 20)
    inner, outer = ensemble(fleet, "inner", "brought"), ensemble(fleet, "outer", "own", "inner")
    assert outer.load().answer()[0] == 20
    brought.publish(2, 21)
    assert outer.load().answer()[0] == 21
    own.unload()
    assert not fleet.is_ready("outer") and "'own'" in outer.entries["1"][1] and "'own'" in outer.ask().json["error"]
    own.load()
    assert outer.answer()[0] == 21
    async with fleet.producer() as producer:
        running = await producer.send("outer", body_of(gate="go"))
        await until(lambda: own.is_at("go"))
        unloading = asyncio.ensure_future(asyncio.to_thread(outer.unload, unload_dependents=True))
        await until(lambda: outer.entries["1"][0] == "UNLOADING")
        own.open("go"), brought.open("go")
        assert floats_in(await running)[0] == 21
        await unloading
    assert [model.release for model in (outer, inner, brought, own)] == [None, None, None, 10]
    own.unload()

    broken = ensemble(fleet, "broken", "nowhere")
    assert "nowhere" in broken.control("load").json["error"]
    broken.unload()


@pytest.mark.parametrize("ending", ["replaced", "unloaded"])
async def test_a_stream_that_has_begun_runs_to_its_end(fleet, ending):
    sender = """
    def execute(self, requests):
        import threading
        for request in requests:
            threading.Thread(target=self.send, args=(request, request.get_response_sender())).start()

    def send(self, request, sender):
        sender.send(self.answer(request))
        self.wait("second")
        sender.send(self.answer(request), flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
    model = Releases(fleet, f"stream-{ending}", CONFIG + "model_transaction_policy { decoupled: true }")
    model.write("1/model.py", model.source(10) + sender).load()
    async with fleet.client() as client:
        answers = client.stream(model.name, {"x": np.ones((1, 1), np.float32)}, version=1)
        first = await anext(answers)
        await asyncio.to_thread(model.publish(2, 20).load if ending == "replaced" else model.unload)
        async with fleet.producer() as producer:
            assert cause(await producer.ask(f"{model.name}.v1", body_of())).startswith("NOT_FOUND")
        model.open("second")
        assert [answer["y"][0, 0] for answer in [first, *[later async for later in answers]]] == [10, 10]
    model.unload()


async def test_a_load_that_nats_will_not_make_a_queue_for_ends_and_holds_up_no_other(fleet):
    model = Releases(fleet, "blocked").publish(1, 10)
    async with fleet.producer() as producer:
        await producer.connection.jetstream().add_stream(name="foreign", subjects=["inferfleet.infer.blocked"])
        response = await asyncio.to_thread(model.control, "load")
        assert response.status == 503 and "overlap" in response.json["error"]
        model.unload()
        await producer.connection.jetstream().delete_stream("foreign")
    assert model.load().release == 10
    model.unload()


async def test_a_model_that_swallows_the_signal_while_it_loads_is_still_unloaded(fleet):
    on_load = "import signal; signal.signal(signal.SIGTERM, lambda *_: self.wait('load')); self.wait('signal')"
    model = Releases(fleet, "deaf").publish(1, 10, on_load)
    loading = asyncio.ensure_future(asyncio.to_thread(model.control, "load"))
    await until(lambda: model.is_at("signal"))
    model.unload()
    assert "unloaded meanwhile" in (await loading).json["error"]
    await until(lambda: model.is_at("load"))
    model.open("load"), model.open("signal")
    await until(lambda: not fleet.roles[2].instances())


async def test_a_consumer_that_is_being_deleted_reads_as_absent(fleet):
    async def look():
        while not is_over:
            found.append(await queues.consumer_of(buses[1], "m", Lane()))

    buses = [Bus(Settings(nats_url=fleet.nats_url, namespace="apart"), "test") for _ in range(2)]
    await asyncio.gather(*(bus.connect() for bus in buses))
    await jetstream.call(buses[0], "STREAM.CREATE.apart_m", {"name": "apart_m", "storage": "memory"})
    found, is_over, looking = [], False, asyncio.gather(*(look() for _ in range(12)))
    consumer = {"stream_name": "apart_m", "config": {"durable_name": "default", "ack_policy": "explicit"}}
    for _ in range(100):
        await jetstream.call(buses[0], "CONSUMER.DURABLE.CREATE.apart_m.default", consumer)
        await jetstream.call(buses[0], "CONSUMER.DELETE.apart_m.default")
    is_over = True
    await looking
    await jetstream.call(buses[0], "STREAM.DELETE.apart_m")
    await asyncio.gather(*(bus.close() for bus in buses))
    assert found and all("delivered" in info for info in found if info)

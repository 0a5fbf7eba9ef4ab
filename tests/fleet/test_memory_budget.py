"""Workers with more models than memory. The shared worker's budget holds one heavy model, and never two."""

import asyncio
import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from inferfleet.runtime.catalog import Catalog, new_member
from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.settings import Settings
from inferfleet.runtime.telemetry import stats
from inferfleet.runtime.telemetry.survey import Survey
from support.callers import body_of, floats_in
from support.gpu.placement import pretend_driver
from support.models import X_TO_Y, Puppet, onnx_model, parameters, python_model
from support.pipelines import DECOUPLED, Streamer, chain, ensemble, read, read_all, stream_body
from support.sequences import PATIENT, STATE, Tally, output, step
from support.waiting import until, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is measured only on Linux")

ADD_ONE = "g (float[N, 1] x) => (float[N, 1] y) { one = Constant <value = float {1}> ()\n y = Add(x, one) }"
# Notes each load, with the heavy models that were running then.
BALLAST = """
import json, os, pathlib, psutil
BALLAST = b"x" * ({mib} << 20)
_LOADS = pathlib.Path({loads!r})
_BESIDE = [load["model"] for load in map(json.loads, _LOADS.open()) if psutil.pid_exists(load["pid"])]
with _LOADS.open("a") as _file:
    _file.write(json.dumps(dict(model={name!r}, pid=os.getpid(), worker=os.getppid(), beside=_BESIDE)) + "\\n")
"""
CALLER = """
    class TritonPythonModel:
        def execute(self, requests):
            calls = [dict(model_name="a", requested_output_names=["y"], inputs=one.inputs()) for one in requests]
            return [pb_utils.InferenceRequest(**call).exec() for call in calls]
"""
IN_A_CHILD = """
import subprocess, sys
CODE = "x = b'x' * (230 << 20); print(flush=True); input()"
CHILD = subprocess.Popen([sys.executable, "-c", CODE], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
CHILD.stdout.readline()
"""
# A worker in a container of 330 MiB that holds nothing but its instances.
IN_A_CONTAINER = """
import psutil
from inferfleet.cli.main import main
from inferfleet.runtime.telemetry import kernel

def free():
    pids = [child.pid for child in psutil.Process().children()]
    instances = [pid for pid in pids if "instance" in kernel._read(f"/proc/{pid}/cmdline")]
    return (330 << 20) - sum(kernel.memory_of(pid)[0] for pid in instances)

kernel.memory_bytes, kernel.free_memory_bytes = lambda: 330 << 20, free
main()
"""


def add_code(folder, code, version=1):
    with (folder / str(version) / "model.py").open("a") as file:
        file.write(code)


def heavy(folder, mib=110, version=1):
    (loads := folder.parent.parent / "loads").touch()
    add_code(folder, BALLAST.format(mib=mib, loads=str(loads), name=folder.name), version)


def loads(cluster, *models):
    found = map(json.loads, (cluster.folder / "loads").read_text().split("\n")[:-1])
    return [load for load in found if load["model"] in models]


def value(cluster, model, **orders):
    return floats_in(cluster.infer(model, body_of(**orders)).json)[0]


def start(cluster, *flags):
    cluster.nats(), cluster.redis(), cluster.scheduler(*flags), cluster.gateway()


async def snapshot(cluster):
    bus = Bus(Settings(nats_url=cluster.nats_url), "test", quiet=True)
    await bus.connect()
    catalog = Catalog(bus, new_member("test"), only_watches=True)
    await catalog.start()
    while not any(member.role == "worker" for member in catalog.view.members.values()):
        await catalog.next_change(1)
    try:
        return await Survey(bus, catalog).take([])
    finally:
        await catalog.stop_watching()
        await bus.close()


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet, models = shared_cluster, shared_cluster.repository
    fleet.puppets = {name: Puppet(models, name) for name in ("a", "b", "c", "changing", "huge", "parent")}
    fleet.puppets["versions"] = Puppet(models, "versions", "max_batch_size: 8 version_policy { all {} }", (1, 2))
    for name in ("a", "b", "c", "changing", "versions"):
        heavy(models / name)
    heavy(models / "versions", version=2), heavy(models / "huge", 250), add_code(models / "parent", IN_A_CHILD)
    heavy(Puppet(models, "pinned", "max_batch_size: 8 " + parameters(pinned="true")).folder, 0)
    heavy(Tally(models, "own_state", PATIENT).folder), heavy(Tally(models, "saved", f"{PATIENT} {STATE}").folder)
    heavy(python_model(models, "caller", X_TO_Y + "max_batch_size: 8", CALLER)), heavy(Streamer(models).folder)
    python_model(models, "broken", "", "raise ValueError('no weights')")
    onnx_model(models, "bare", ADD_ONE), onnx_model(models, "bare_step", ADD_ONE)
    ensemble(models, "pipeline", chain("a", "bare_step", "b"), max_batch_size=4)
    heavy((after := Puppet(models, "after_stream", "max_batch_size: 0")).folder), after.open("later")
    ensemble(models, "streaming", chain("streamer", "after_stream"), extra=DECOUPLED)
    start(fleet, "--model-control-mode", "explicit", "--load-model", "*")
    fleet.main = fleet.worker("--memory-budget", "220MiB")
    wait_until(fleet.is_ready)
    return fleet


async def test_models_are_ready_asleep_and_each_load_has_room_made_for_it(fleet):
    assert {entry["state"] for entry in fleet.index()} == {"READY"} and len(fleet.main.instances()) == 1
    assert [value(fleet, model) for model in "abcab"] == [2.0] * 5
    # Until a model has been measured, its files do not show what it takes.
    assert [load["beside"] for load in loads(fleet, "a", "b", "c")][3:] == [["pinned"]] * 2
    assert len(loads(fleet, "pinned")) == 1 and all(fleet.is_ready(model) for model in "abc")
    seen = await snapshot(fleet)
    assert [seen.totals["a", 1].row[slot] for slot in (stats.COLD_STARTS, stats.EVICTIONS, stats.LOADS)] == [2, 2, 2]
    (worker,) = [member for member in seen.view.members.values() if member.role == "worker"]
    sizes = {report.model: report.memory["host"] >> 20 for report in worker.instances if report.memory}
    assert sizes.keys() == {"pinned", "b"} and 110 <= sizes["b"] < 170 and worker.memory["host"][0] == 220 << 20


async def test_backlogs_are_served_with_few_loads_and_a_busy_model_starves_nobody(fleet):
    async with fleet.producer() as producer:
        before = len(loads(fleet, *"abc"))
        sent = [await producer.send("abc"[n % 3], body_of(n)) for n in range(60)]
        assert [floats_in(await one) for one in sent] == [[n + 1] for n in range(60)]
        assert len(loads(fleet, *"abc")) - before <= 6

        await producer.ask("a", body_of())
        rare = await producer.send("b", body_of())
        ahead = await producer.send("a", body_of(sleep=0.02))
        while not rare.has_answer:
            ahead, last = await producer.send("a", body_of(sleep=0.02)), ahead
            assert floats_in(await last) == [2.0]
        assert floats_in(await rare) == floats_in(await ahead) == [2.0]


def test_a_model_larger_than_the_budget_fails_with_both_figures_and_its_children_count(fleet):
    for model in ("huge", "parent"):
        answer = fleet.infer(model, body_of())
        figures = re.search(
            r"needs at least ([\d.]+) MiB of memory, and the worker's budget has ([\d.]+) MiB", answer.json["error"]
        )
        assert answer.status == 503 and float(figures[1]) > 220 >= float(figures[2]) and not fleet.is_ready(model)
    assert value(fleet, "a") == 2.0


async def test_a_sequence_or_a_stream_keeps_its_model_and_saved_state_outlives_an_eviction(fleet):
    async with fleet.producer() as producer:
        for number, model in enumerate(["own_state", "streamer"]):
            if model == "streamer":
                stream = await producer.send(model, stream_body(gate="go", gate_at=1))
                await read(stream)
            else:
                assert output(await producer.ask(model, step(1, 5, start=True))) == 5
            waiting, late = await producer.send("a", body_of()), producer.ask("b", body_of(timeout=2_600_000))
            assert "error" in await late and not waiting.has_answer, number
            if model == "streamer":
                (fleet.repository / model / "go").touch()
                assert not any("error" in body for body in await read_all(stream))
            else:
                assert output(await producer.ask(model, step(1, 2, end=True))) == 7
            assert floats_in(await waiting) == [2.0] and len(loads(fleet, model)) == 1

        first = await producer.ask("saved", step(1, 5, start=True))
        assert floats_in(await producer.ask("a", body_of())) == [2.0]
        second = await producer.ask("saved", step(1, 2, end=True))
        assert output(second) == 7 and output(first, "pid") != output(second, "pid")


def test_an_ensemble_and_a_nested_call_are_answered_though_their_parts_do_not_fit_together(fleet):
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda model: value(fleet, model), ["pipeline", "caller"] * 3)) == [4.0, 2.0] * 3


async def test_a_step_loads_though_the_stream_that_feeds_it_cannot_be_evicted(fleet):
    async with fleet.producer() as producer:
        stream = await producer.send("streaming", stream_body(gate="later", gate_at=1, timeout=30_000_000))
        assert "error" not in await read(stream)
        (fleet.repository / "streamer/later").touch()
        assert not any("error" in body for body in await read_all(stream))


def test_a_sleeping_model_is_loaded_for_its_metadata_only_where_that_is_not_written(fleet):
    before = len(loads(fleet, "c"))
    assert fleet.get("/v2/models/c").status == 200 and len(loads(fleet, "c")) == before
    assert [tensor["name"] for tensor in fleet.triton_client().get_model_metadata("bare")["outputs"]] == ["y"]
    assert "no weights" in fleet.get("/v2/models/broken/config").json["error"] and not fleet.is_ready("broken")


def test_versions_wake_one_by_one_and_a_change_is_tried_though_it_does_not_fit_beside_the_old(fleet):
    path = "/v2/models/versions/versions/{}/infer"
    assert [floats_in(fleet.request("POST", path.format(v), body_of()).json) for v in (1, 2)] == [[2.0], [3.0]]
    assert len(loads(fleet, "versions")) == 2 and value(fleet, "changing") == 2.0

    def load(version, code=""):
        shutil.copytree(fleet.repository / "changing/1", fleet.repository / f"changing/{version}")
        add_code(fleet.repository / "changing", code, version)
        return fleet.request("POST", "/v2/repository/models/changing/load")

    assert load(2).status == 200 and value(fleet, "changing") == 3.0 and value(fleet, "a") == 2.0
    assert "no good" in load(3, "raise ValueError('no good')").json["error"] and value(fleet, "changing") == 3.0
    python_model(fleet.repository, "added", X_TO_Y, "raise ValueError('no good')")
    assert "no good" in fleet.request("POST", "/v2/repository/models/added/load").json["error"]


async def test_a_busy_version_does_not_starve_another(fleet):
    async with fleet.producer() as producer:
        await producer.ask("versions.v2", body_of())
        ahead = [await producer.send("versions.v2", body_of(sleep=0.6)) for _ in range(3)]
        before, rare = len(loads(fleet, "versions")), await producer.send("versions.v1", body_of())
        while not rare.has_answer and len(loads(fleet, "versions")) < before + 3:
            await ahead.pop(0)
            ahead.append(await producer.send("versions.v2", body_of(sleep=0.6)))
        assert rare.has_answer and floats_in(await rare) == [2.0]
        await asyncio.gather(*ahead)


async def test_background_work_wakes_a_model_but_evicts_none_that_live_callers_use(fleet):
    async with fleet.producer() as producer:
        assert floats_in(await producer.ask("a", body_of())) == [2.0]
        before, job = len(loads(fleet, "a")), await producer.send("b.background", body_of())
        assert floats_in(await producer.ask("bare.background", body_of())) == [2.0]
        for _ in range(10):
            assert floats_in(await producer.ask("a", body_of(sleep=0.1))) == [2.0]
        assert len(loads(fleet, "a")) == before and not job.has_answer
        assert floats_in(await producer.ask("b", body_of())) == floats_in(await job) == [2.0]


def test_sizes_are_remembered_so_that_the_next_worker_makes_room_before_its_first_loads(fleet):
    assert [value(fleet, model) for model in "abc"] == [2.0] * 3 and fleet.main.stop() == 0
    fleet.main = fleet.worker("--memory-budget", "220MiB")
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda model: value(fleet, model), "abc")) == [2.0] * 3
    assert all(set(load["beside"]) <= {"pinned"} for load in loads(fleet, *"abc")[-3:])


def test_without_a_budget_a_repository_larger_than_its_container_is_served_all_the_same(cluster):
    names = [f"m{number}" for number in range(7)]
    for name in names:
        heavy(Puppet(cluster.repository, name).folder, 50)
    # It loads only once each step has loaded, or has gone to sleep.
    ensemble(cluster.repository, "all", chain(*names), max_batch_size=4)
    start(cluster)
    flags = ["--nats-url", cluster.nats_url, "--model-repository", cluster.repository]
    worker = cluster.run([sys.executable, "-c", IN_A_CONTAINER, "worker", *flags])
    wait_until(lambda: cluster.is_ready() and all(map(cluster.is_ready, [*names, "all"])))
    assert 1 <= len(worker.instances()) <= 5
    assert [value(cluster, name) for name in names] == [2.0] * 7
    assert max(len(load["beside"]) for load in loads(cluster, *names)) <= 4


async def test_a_model_lives_on_one_worker_until_its_load_needs_two_or_that_one_dies(cluster):
    names = [f"m{number}" for number in range(4)]
    puppets = [Puppet(cluster.repository, name, "max_batch_size: 1") for name in names]
    for puppet in puppets:
        heavy(puppet.folder, 0)
    start(cluster)
    async with cluster.producer() as producer:
        announcements, heard = await producer.connection.subscribe("inferfleet.fleet.member.*"), []
        workers = [cluster.worker("--memory-budget", "1GiB", "--scale-down-delay", 0.5) for _ in range(2)]
        while len(heard) < 2 or len(set(heard[:-1])) < 2:
            message = await announcements.next_msg(30)
            heard += [message.subject] if b"on_demand\xc3" in message.data else []
        assert [floats_in(await producer.ask(name, body_of(sleep=0.3))) for name in names] == [[2.0]] * 4
        await until(lambda: sum(len(worker.instances()) for worker in workers) == 4)

        held = [await producer.send("m0", body_of(gate="go")) for _ in range(40)]
        await until(lambda: len({load["worker"] for load in loads(cluster, "m0")}) == 2)
        puppets[0].open("go")
        await asyncio.gather(*held)
        await until(lambda: sum(len(worker.instances()) for worker in workers) == 4)

        max(workers, key=lambda worker: len(worker.instances())).kill()
        sent = [await producer.send(name, body_of()) for name in names]
        assert [floats_in(await one) for one in sent] == [[2.0]] * 4


@pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")
def test_each_gpu_has_a_budget_of_its_own(cluster):
    (use := cluster.folder / "use").mkdir()
    for name, gib in {"a": 6, "b": 6, "huge": 11}.items():
        folder = Puppet(
            cluster.repository, name, "max_batch_size: 1 instance_group { kind: KIND_GPU gpus: [0] }"
        ).folder
        add_code(folder, f"Path({str(use)!r}, str(os.getpid())).write_text(str({gib} << 30))"), heavy(folder, 0)
    start(cluster)
    driver = {**pretend_driver(cluster.folder), "PRETEND_USE": str(use)}
    cluster.worker("--gpu-memory-budget", "10GiB", environment=driver)
    wait_until(cluster.is_ready)
    assert [value(cluster, model) for model in "abab"] == [2.0] * 4
    assert [load["beside"] for load in loads(cluster, "a", "b")][2:] == [[], []]
    assert (
        "11 GiB of the memory of gpu0, and the worker's budget has 10 GiB"
        in cluster.infer("huge", body_of()).json["error"]
    )

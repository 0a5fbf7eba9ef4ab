"""A fleet of CPU and GPU workers, on a pretend driver. The fleet's tests run in order, as GPU workers join it."""

import shutil
import sys

import pytest
from structlog.testing import capture_logs

from inferfleet.workers.supervisor.gpus import find_gpus
from support.callers import body_of
from support.gpu.placement import (
    MIG_SLICE,
    WHOLE_GPU,
    gpu_metrics,
    place_of_answer,
    places,
    pretend_driver,
    telling_model,
)
from support.models import X_TO_Y, write_model
from support.waiting import until, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")

NEEDS_GPU = "it needs a GPU, which no worker that may run it has"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return pretend_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet = shared_cluster
    groups = {"gpu": "kind: KIND_GPU", "far": "kind: KIND_GPU gpus: [ 2, 3 ]", "sleepy": "kind: KIND_GPU"}
    for name, group in {**groups, "moving": "kind: KIND_CPU"}.items():
        telling_model(fleet.repository, name, group)
    fleet.nats(), fleet.scheduler("--model-control-mode", "explicit", "--load-model", "*"), fleet.gateway()
    fleet.cpu = fleet.worker("--min-instances", 1, "--max-instances", 2, environment={"CUDA_VISIBLE_DEVICES": ""})
    fleet.wait_for("moving")
    return fleet


@pytest.fixture(scope="module")
def join_gpu_worker(fleet, driver):
    def join():
        if not hasattr(fleet, "gpu"):
            environment = {**driver, "PRETEND_HANG_WHILE": str(fleet.folder / "hang")}
            fleet.gpu = fleet.worker("--models", "gpu,far,moving", environment=environment)
        return fleet.gpu

    return join


def entry(fleet, model):
    return next((entry["state"], entry.get("reason")) for entry in fleet.index() if entry["name"] == model)


def load(fleet, model):
    return fleet.request("POST", f"/v2/repository/models/{model}/load")


@pytest.mark.parametrize(
    ("setting", "uuids", "reason"),
    [
        ({}, [WHOLE_GPU, MIG_SLICE], None),
        ({"CUDA_VISIBLE_DEVICES": "1"}, [MIG_SLICE], None),
        ({"CUDA_VISIBLE_DEVICES": "none"}, [], None),
        ({"PRETEND_FAULT": "mismatch"}, [], "cuInit failed with CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ({"PRETEND_FAULT": "crash"}, [], "the process that asked it ended with status 9"),
        ({"PRETEND_FAULT": "hang"}, [], "it did not answer in 0.2 s"),
    ],
)
def test_the_driver_says_which_gpus_there_are_and_a_broken_one_gets_one_line(
    driver, monkeypatch, setting, uuids, reason
):
    # This process's loader has already read LD_LIBRARY_PATH.
    monkeypatch.setattr("inferfleet.workers.supervisor.gpus.may_have_gpus", lambda: True)
    for name, value in {**driver, **setting}.items():
        monkeypatch.setenv(name, value)
    with capture_logs() as logs:
        assert [gpu.uuid for gpu in find_gpus(0.2 if "hang" in setting.values() else 30)] == uuids
    assert [line["reason"] for line in logs] == [reason] * bool(reason)


def test_without_gpu_workers_a_gpu_model_says_what_it_needs(fleet):
    assert entry(fleet, "gpu") == ("UNAVAILABLE", NEEDS_GPU)
    assert entry(fleet, "far") == ("UNAVAILABLE", NEEDS_GPU.replace("a GPU", "GPU 2 or 3"))
    assert NEEDS_GPU in fleet.infer("gpu", body_of(timeout=50_000)).json["error"]
    assert not fleet.is_ready("gpu") and gpu_metrics(fleet) == {}


async def test_requests_and_changes_wait_for_a_gpu_worker_and_then_go_only_there(fleet, join_gpu_worker):
    telling_model(fleet.repository, "moving", "kind: KIND_GPU gpus: 1")
    needs = NEEDS_GPU.replace("a GPU", "GPU 1")
    assert needs in load(fleet, "moving").json["error"]
    assert entry(fleet, "moving") == ("READY", f"a change is waiting: {needs}")
    assert place_of_answer(fleet, "moving") == {"on": "CPU0", "worker": fleet.cpu.pid}

    async with fleet.producer() as producer:
        queued = await producer.send("gpu", body_of())
        worker = join_gpu_worker()
        assert (await queued)["parameters"]["worker"] == worker.pid
    await until(lambda: not fleet.cpu.instances())
    assert place_of_answer(fleet, "moving") == {"on": "GPU1", "worker": worker.pid}
    fleet.wait_for("gpu", 2)
    assert sorted(place["on"] for place in places(fleet, "gpu")) == ["GPU0", "GPU1"]
    assert [entry(fleet, model)[0] for model in ("moving", "far")] == ["READY", "UNAVAILABLE"]
    warned = [event["model"] for event in fleet.cpu.events() if event["level"] == "warning"]
    assert sorted(warned) == ["far", "gpu", "moving", "sleepy"]


def test_gpu_metrics_have_tritons_names_and_units_and_are_read_only_for_a_scrape(fleet, join_gpu_worker):
    join_gpu_worker()
    found = wait_until(lambda: gpu_metrics(fleet))
    del found[WHOLE_GPU]["nv_energy_consumption"]
    assert found == {
        WHOLE_GPU: {
            "nv_gpu_utilization": 0.25,
            "nv_gpu_memory_total_bytes": 80 << 30,
            "nv_gpu_memory_used_bytes": 1 << 30,
            "nv_gpu_power_usage": 70.5,
            "nv_gpu_power_limit": 700,
        },
        MIG_SLICE: {"nv_gpu_memory_total_bytes": 10 << 30, "nv_gpu_memory_used_bytes": 1 << 30},
    }

    def only_a_scrape_reads():
        # The pretend driver's energy counts its readings.
        readings = gpu_metrics(fleet)[WHOLE_GPU]["nv_energy_consumption"]
        assert fleet.get("/v2/models/stats").status == 200
        text = fleet.request("GET", "/metrics", port=fleet.metrics_port).content.decode()
        sample = f'nv_energy_consumption{{gpu_uuid="{WHOLE_GPU}"}} {readings + 1}'
        return f"# TYPE nv_energy_consumption counter\n{sample}" in text

    # A worker that has lately had work also reads them for its announcements.
    wait_until(only_a_scrape_reads)


def test_a_gpu_worker_that_scales_takes_the_whole_load_and_shares_a_series(fleet, driver, join_gpu_worker):
    join_gpu_worker()
    environment = {**driver, "CUDA_VISIBLE_DEVICES": "1"}
    worker = fleet.worker("--models", "sleepy", "--max-instances", 1, environment=environment)
    wait_until(lambda: fleet.is_ready("sleepy"))
    assert places(fleet, "sleepy") == []
    assert place_of_answer(fleet, "sleepy") == {"on": "GPU0", "worker": worker.pid}
    assert gpu_metrics(fleet).keys() == {WHOLE_GPU, MIG_SLICE}


def test_a_hung_driver_costs_only_its_own_workers_gpu_metrics(fleet, join_gpu_worker):
    worker = join_gpu_worker()
    fleet.wait_for("gpu")
    (fleet.folder / "hang").touch()
    wait_until(lambda: WHOLE_GPU not in gpu_metrics(fleet) and worker.events("cannot read a GPU's metrics from NVML"))
    assert place_of_answer(fleet, "gpu")["worker"] == worker.pid
    (fleet.folder / "hang").unlink()
    wait_until(lambda: WHOLE_GPU in gpu_metrics(fleet))


def test_up_does_not_wait_for_a_gpu_and_counts_the_model_as_an_error(cluster):
    write_model(cluster.repository, "engine", X_TO_Y, {"model.plan": b"unread"})
    up = cluster.up(environment={"CUDA_VISIBLE_DEVICES": ""})
    assert f"engine  v1   UNAVAILABLE  {NEEDS_GPU}" in up.log
    assert [event["event"] for event in up.events() if event["level"] == "warning"] == [
        "model.plan needs a GPU, which is not here; not running it"
    ]
    up.popen.terminate()
    assert up.popen.wait(20) == 0, "with no instance to drain, it must not wait out --drain-timeout"
    strict = cluster.run([*up.command, "--exit-on-error", "true"], {"CUDA_VISIBLE_DEVICES": ""})
    assert strict.popen.wait(60) == 1 and f"engine: {NEEDS_GPU}" in strict.log

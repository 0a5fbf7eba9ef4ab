"""A GPU worker and a CPU worker on real hardware, checked against torch and nvidia-smi."""

import subprocess

import pytest

from inferfleet.workers.supervisor.gpus import find_gpus
from support.gpu.placement import gpu_metrics, place_of_answer, places, telling_model
from support.waiting import wait_until

pytestmark = pytest.mark.gpu

HELD_BYTES = 1 << 30
HOLD_MEMORY = (
    f"import torch; self.held = torch.ones({HELD_BYTES}, dtype=torch.uint8, device=device); "
    "self.place['uuid'] = str(torch.cuda.get_device_properties(device).uuid)"
)


def nvidia_smi(uuid, *fields):
    """None for what the device does not report."""
    command = ["nvidia-smi", f"--id={uuid}", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    cells = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split(",")
    return [None if "[" in cell or "N/A" in cell else float(cell) for cell in cells]


@pytest.fixture(scope="module")
def gpus():
    return find_gpus()


@pytest.fixture(scope="module")
def fleet(shared_cluster, gpus):
    """Its GPU worker sees only the last GPU, which it is given by UUID."""
    fleet = shared_cluster
    telling_model(fleet.repository, "gpu", "kind: KIND_GPU count: 2", HOLD_MEMORY)
    telling_model(fleet.repository, "second", "kind: KIND_GPU gpus: 1")
    for name in ("auto", "cpu", "model"):
        telling_model(fleet.repository, name, f"kind: KIND_{name.upper()}")
    fleet.nats(), fleet.scheduler(), fleet.gateway()
    fleet.cpu = fleet.worker(environment={"CUDA_VISIBLE_DEVICES": ""})
    fleet.gpu = fleet.worker(environment={"CUDA_VISIBLE_DEVICES": gpus[-1].uuid})
    # Importing torch from a cold disk is slow.
    wait_until(lambda: fleet.is_ready("gpu"), 150)
    for name in ("gpu", "auto", "cpu", "model"):
        fleet.wait_for(name, 2)
    return fleet


def test_the_gpus_are_those_that_nvidia_smi_lists(gpus, monkeypatch):
    listing = subprocess.run(["nvidia-smi", "-L"], check=True, capture_output=True, text=True).stdout
    assert gpus and all(gpu.uuid in listing and gpu.name for gpu in gpus)
    for visible, expected in [(gpus[-1].uuid, gpus[-1:]), ("", []), ("99", [])]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert find_gpus() == expected


def test_each_kind_runs_where_it_should(fleet):
    def placed(model):
        return sorted((place["worker"] == fleet.gpu.pid, place["on"]) for place in places(fleet, model))

    assert placed("gpu") == [(True, "GPU0")] * 2
    assert placed("auto") == [(False, "CPU0"), (True, "GPU0")]
    assert placed("cpu") == [(False, "CPU0"), (True, "CPU0")]
    assert placed("model") == [(False, "MODEL0"), (True, "MODEL0")]


def test_devices_are_numbered_within_cuda_visible_devices(fleet, gpus):
    assert gpus[-1].uuid.endswith(place_of_answer(fleet, "gpu")["uuid"])
    [second] = [entry for entry in fleet.index() if entry["name"] == "second"]
    assert second["state"] == "UNAVAILABLE" and "it needs GPU 1" in second["reason"]


def test_metrics_agree_with_nvidia_smi(fleet, gpus):
    uuid = gpus[-1].uuid
    [(found_uuid, found)] = wait_until(lambda: gpu_metrics(fleet)).items()
    assert found_uuid == uuid and found["nv_gpu_memory_used_bytes"] >= 2 * HELD_BYTES
    if uuid.startswith("MIG-"):
        pytest.skip("nvidia-smi cannot be queried for a slice")
    total, used, power, limit = nvidia_smi(uuid, "memory.total", "memory.used", "power.draw", "power.limit")
    assert found["nv_gpu_memory_total_bytes"] / 2**20 == pytest.approx(total, abs=2)
    assert found["nv_gpu_memory_used_bytes"] / 2**20 == pytest.approx(used, rel=0.1)
    assert found.get("nv_gpu_power_usage") == (power and pytest.approx(power, rel=0.5))
    assert found.get("nv_gpu_power_limit") == (limit and pytest.approx(limit, abs=1))
    assert 0 <= found["nv_gpu_utilization"] <= 1
    if energy := found.get("nv_energy_consumption"):
        wait_until(lambda: gpu_metrics(fleet)[uuid]["nv_energy_consumption"] > energy)

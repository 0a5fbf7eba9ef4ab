import pytest

from inferfleet.scheduler.policy import rollout
from inferfleet.schemas.config.pbtxt import parse_config
from inferfleet.schemas.config.rules import check_devices
from inferfleet.schemas.errors import ConfigError
from inferfleet.schemas.fleet.catalog import DesiredState, InstanceReport, Member, ModelSpec
from inferfleet.schemas.fleet.view import NO_GPU_WORKER, NO_WORKER, FleetView
from inferfleet.workers.placement import place, threads_beside, threads_each

PLAN = 'backend: "tensorrt" default_model_filename: "model.plan"'


def config_of(group, rest=""):
    return parse_config(f'instance_group {{ name: "g" count: 2 {group} }} {rest}'.encode(), "")[0]


def placed(group, gpus, cpu_fallback=False, rest=""):
    return place(config_of(group, rest), gpus, cpu_fallback)


@pytest.mark.parametrize(
    ("group", "gpus", "targets"),
    [
        ("", 0, ["CPU0", "CPU0"]),
        ("", 2, ["GPU0", "GPU1", "GPU0", "GPU1"]),
        ("kind: KIND_CPU", 2, ["CPU0", "CPU0"]),
        ("kind: KIND_MODEL", 2, ["MODEL0", "MODEL0"]),
        ("kind: KIND_GPU gpus: [ 1, 5 ]", 2, ["GPU1", "GPU1"]),
    ],
)
def test_count_is_for_each_device_that_is_present(group, gpus, targets):
    slots, warning, reason = placed(group, gpus)
    assert [f"{slot.kind}{slot.device}" for slot in slots] == targets
    assert [slot.name for slot in slots] == [f"g_{index}" for index in range(len(targets))]
    assert warning == ("KIND_GPU asks for GPU 5, which is not here; using the others" if "5" in group else "")
    assert not reason


@pytest.mark.parametrize(("cpu_fallback", "kinds"), [(True, ["CPU", "CPU"]), (False, [])])
def test_kind_gpu_without_its_gpu_runs_only_with_cpu_fallback(cpu_fallback, kinds):
    slots, warning, reason = placed("kind: KIND_GPU gpus: 1", 1, cpu_fallback)
    assert [slot.kind for slot in slots] == kinds
    assert warning.endswith("running it on the CPU" if cpu_fallback else "not running it without --cpu-fallback")
    assert reason == ("" if cpu_fallback else "it needs GPU 1, which no worker that may run it has")


def test_only_kind_gpu_insists_on_its_device():
    assert [placed(group, 1).slots[0].may_use_cpu for group in ("kind: KIND_GPU", "")] == [False, True]


def test_instances_share_the_cores_and_each_gets_a_thread():
    assert [threads_each(8, instances) for instances in (0, 1, 2, 3, 20)] == [8, 8, 4, 2, 1]
    assert [threads_beside(8, others) for others in (0, 0.2, 0.5, 1, 1.2, 3, 20)] == [8, 8, 4, 4, 4, 2, 1]


def test_a_worker_without_a_gpu_runs_a_models_other_groups():
    slots, warning, reason = placed("kind: KIND_GPU", 0, rest="instance_group { kind: KIND_CPU count: 1 }")
    assert ([slot.kind for slot in slots], reason) == (["CPU"], "") and "only its other instance groups" in warning


@pytest.mark.parametrize("backend", ["openvino", "fil"])
@pytest.mark.parametrize("group", ["", "kind: KIND_GPU gpus: [ 0, 7 ]", "kind: KIND_MODEL"])
@pytest.mark.parametrize("gpus", [0, 2])
def test_a_cpu_backend_runs_on_every_workers_cpu(backend, group, gpus):
    slots, warning, _ = placed(group, gpus, rest=f'backend: "{backend}"')
    assert ([slot.kind for slot in slots], warning) == (["CPU", "CPU"], "")


@pytest.mark.parametrize("group", ["", "kind: KIND_GPU"])
def test_a_plan_never_falls_back_to_the_cpu(group):
    assert [(slot.kind, slot.may_use_cpu) for slot in placed(group, 1, True, PLAN).slots] == [("GPU", False)] * 2
    slots, _, reason = placed(group, 0, True, PLAN)
    assert not slots and reason.startswith("it needs a GPU")
    assert placed(group, 0, True, PLAN.replace(".plan", ".onnx")).slots


@pytest.mark.parametrize("kind", ["KIND_CPU", "KIND_MODEL"])
def test_a_plan_cannot_be_configured_for_anything_but_a_gpu(kind):
    check_devices(config_of(f"kind: {kind}", PLAN.replace(".plan", ".onnx")))
    with pytest.raises(ConfigError, match=f"cannot be {kind}: model.plan runs only on a GPU"):
        check_devices(config_of(f"kind: {kind}", PLAN))


@pytest.mark.parametrize(
    ("group", "rest", "reason"),
    [
        ("kind: KIND_GPU", "", NO_GPU_WORKER),
        ("", PLAN, NO_GPU_WORKER),
        ("", "", NO_WORKER),
        ("kind: KIND_GPU", 'backend: "fil"', NO_WORKER),
    ],
)
def test_a_fleet_without_workers_says_whether_a_model_needs_a_gpu(group, rest, reason):
    assert FleetView({"m": ModelSpec("m", [1], config_of(group, rest))}).index()[0]["reason"] == reason


@pytest.mark.parametrize(("on_gpu", "switches"), [([], False), (["LOADING"], False), (["READY"], True)])
def test_a_move_to_the_gpu_waits_for_gpu_workers_and_not_for_the_others(on_gpu, switches):
    old, new = (ModelSpec("m", [1], config_of(f"kind: {kind}")) for kind in ("KIND_CPU", "KIND_GPU"))
    desired = DesiredState(wanted={"m": new}, serving={"m": old}, candidates={"m": new})
    serving = InstanceReport("", "m", 1, "READY", digest=old.digests[0])
    trying = [InstanceReport("", "m", 1, state, digest=new.digests[0]) for state in on_gpu]
    members = {
        "cpu": Member("cpu", "worker", instances=[serving], unplaced={new.digests[0]: "why"}),
        "gpu": Member("gpu", "worker", instances=trying),
    }
    view = FleetView(desired.serving, members=members, desired=desired)
    after = rollout.advance(desired, view, knows_workers=True)
    assert (after.serving["m"] is new, after.rejections) == (switches, {})
    assert view.index()[0].get("reason") == (None if on_gpu else "a change is waiting: why")

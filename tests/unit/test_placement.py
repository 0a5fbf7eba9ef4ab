import pytest

from inferfleet.schemas.pbtxt import parse_config
from inferfleet.workers.placement import count_visible, place, threads_each


def placed(group, gpus, cpu_fallback=False):
    config, _ = parse_config(f'instance_group {{ name: "g" count: 2 {group} }}'.encode(), "")
    return place(config, gpus, cpu_fallback)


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
    slots, lacks_gpu = placed(group, gpus)
    assert [f"{slot.kind}{slot.device}" for slot in slots] == targets
    assert [slot.name for slot in slots] == [f"g_{index}" for index in range(len(targets))]
    assert not lacks_gpu


@pytest.mark.parametrize(("cpu_fallback", "kinds"), [(True, ["CPU", "CPU"]), (False, [])])
def test_kind_gpu_without_its_gpu_runs_only_with_cpu_fallback(cpu_fallback, kinds):
    slots, lacks_gpu = placed("kind: KIND_GPU gpus: 1", 1, cpu_fallback)
    assert ([slot.kind for slot in slots], lacks_gpu) == (kinds, True)


def test_only_kind_gpu_insists_on_its_device():
    assert [placed(group, 1).slots[0].may_use_cpu for group in ("kind: KIND_GPU", "")] == [False, True]


def test_instances_share_the_cores_and_each_gets_a_thread():
    assert [threads_each(8, instances) for instances in (0, 1, 2, 3, 20)] == [8, 8, 4, 2, 1]


@pytest.mark.parametrize(
    ("visible", "count"),
    [("", 0), ("-1", 0), ("NoDevFiles", 0), ("1", 1), ("1, 0", 2), ("0,-1,1", 1), ("0,1,2,3", 2), ("GPU-8932f937", 1)],
)
def test_cuda_visible_devices_counts_up_to_the_first_entry_that_is_no_device(visible, count):
    assert count_visible(visible, present=2) == count

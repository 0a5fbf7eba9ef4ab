"""What Linux says about a process, from files as it writes them."""

import pytest

from inferfleet.runtime.telemetry import kernel


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"memory.max": "5000\n"}, 5000),
        ("0::/pod/box", {"pod/memory.max": "4000\n", "pod/box/memory.max": "max\n"}, 4000),
        ("5:cpu:/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": "3000\n"}, 3000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712\n"}, None),
    ],
)
def test_memory_is_the_least_of_the_hosts_and_the_control_groups(monkeypatch, membership, files, limit):
    def memory_with(files):
        monkeypatch.setattr(kernel, "_read", lambda path: files.get(path.replace("//", "/"), ""))
        return kernel.memory_bytes()

    files = {f"/sys/fs/cgroup/{name}": text for name, text in files.items()} | {"/proc/self/cgroup": membership}
    assert memory_with(files) == (limit or memory_with({}))


def quota_v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/pod/box", {"pod/cpu.max": "50000 100000\n", "pod/box/cpu.max": "max 100000\n"}, 1),
        ("5:cpu,cpuacct:/docker/a\n4:cpuset:/", quota_v1("cpu,cpuacct", 400000), 4),
        ("5:cpu:/a", quota_v1("cpu", -1) | quota_v1("cpu/a", 9900000), 64),
    ],
)
def test_cores_are_the_fewest_of_the_affinity_and_the_quotas(monkeypatch, membership, files, cores):
    files = {f"/sys/fs/cgroup/{name}": text for name, text in files.items()} | {"/proc/self/cgroup": membership}
    monkeypatch.setattr(kernel, "_read", lambda path: files.get(path.replace("//", "/"), ""))
    monkeypatch.setattr(kernel.os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert kernel.count_cores() == cores

"""Reading a budget, and what a machine or a container has left."""

import argparse

import pytest

from inferfleet.cli import values
from inferfleet.runtime.telemetry import kernel

MIB = 1 << 20
V1, V2 = "/sys/fs/cgroup/memory", "/sys/fs/cgroup/"
CONTAINERS = {
    "none": ("0::/\n", {}, 4096),
    "v1": (
        "4:memory:/pod\n1:cpu:/\n",
        {
            f"{V1}/memory.limit_in_bytes": 9223372036854771712,
            f"{V1}/pod/memory.limit_in_bytes": 1000 * MIB,
            f"{V1}/pod/memory.usage_in_bytes": 900 * MIB,
            f"{V1}/pod/memory.stat": f"active_file 1\ntotal_active_file {50 * MIB}\ntotal_inactive_file {200 * MIB}",
        },
        350,
    ),
    "v2, limited by its parent": (
        "0::/pod/worker\n",
        {
            f"{V2}/pod/memory.max": 1000 * MIB,
            f"{V2}/pod/memory.current": 900 * MIB,
            f"{V2}/pod/memory.stat": f"anon {600 * MIB}\nshmem {100 * MIB}\ninactive_file {200 * MIB}",
            f"{V2}/pod/worker/memory.max": "max",
            f"{V2}/pod/worker/memory.current": 500 * MIB,
        },
        300,
    ),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_free_memory_is_the_least_that_the_host_and_each_control_group_have(name, monkeypatch):
    membership, files, mebibytes = CONTAINERS[name]
    files = {**files, "/proc/self/cgroup": membership, "/proc/meminfo": f"MemFree: 1 kB\nMemAvailable: {4 * MIB} kB"}
    monkeypatch.setattr(kernel, "_read", lambda path: f"{files[path]}\n".replace("\n\n", "\n") if path in files else "")
    monkeypatch.setattr(kernel, "_limited_groups", kernel._limited_groups.__wrapped__)
    assert kernel.free_memory_bytes() == mebibytes * MIB


def test_a_size_has_binary_or_decimal_units():
    texts = {"8GiB": 8 << 30, "8Gi": 8 << 30, "8GB": 8 * 10**9, "1.5 gib": 3 << 29, "512M": 512e6, "1048576": MIB}
    assert {text: values.size(text) for text in texts} == texts
    for text in ("8", "0", "-1GiB", "8 gigs", "1.2.3GiB", "GiB", "50%", ""):
        with pytest.raises(argparse.ArgumentTypeError, match="such as 512MiB"):
            values.size(text)

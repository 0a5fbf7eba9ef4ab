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

"""Reading a budget, and what a machine or a container has left."""

import argparse
from types import SimpleNamespace

import pytest

from inferfleet.cli import values
from inferfleet.runtime.telemetry import kernel
from inferfleet.schemas.config.model_config import PINNED, is_pinned
from inferfleet.schemas.fleet.catalog import DesiredState, ModelSpec
from inferfleet.schemas.fleet.listing import File, version_fingerprint
from inferfleet.schemas.wire.names import Names
from inferfleet.workers.supervisor.memory import account
from inferfleet.workers.supervisor.model_files import Sources
from inferfleet.workers.supervisor.replaced_files import FilesReplaced, KnownFiles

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
            f"{V2}/pod/memory.stat": f"shmem {100 * MIB}\ninactive_file {200 * MIB}\nslab_reclaimable {20 * MIB}",
            f"{V2}/pod/worker/memory.max": "max",
            f"{V2}/pod/worker/memory.current": 500 * MIB,
        },
        320,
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


def test_an_estimate_counts_a_versions_files_and_not_a_functions_neighbours(tmp_path):
    for path, size in {"app.py": 1, "data.csv": 1000, "m/1/model": 10, "m/2/model": 100, "m/.git/copy": 1000}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(b"\n" * size)
    sources = Sources(SimpleNamespace(names=Names("test")), [str(tmp_path)], [f"{tmp_path}/app.py:price"], None)
    assert [sources.bytes_in(sources.in_place(model), model, 1) for model in ("m", "price")] == [10, 0]


def test_pinning_is_a_switch_like_any_other():
    words = {"true": True, "True": True, "yes": True, "1": True, "false": False, "OFF": False}
    assert {word: is_pinned({"parameters": {PINNED: {"string_value": word}}}) for word in words} == words


def test_a_budget_above_the_machines_memory_logs_the_limit(monkeypatch):
    said = []
    monkeypatch.setattr(account, "memory_bytes", lambda: 512 * MIB)
    monkeypatch.setattr(account, "log", SimpleNamespace(warning=lambda _, limit: said.append(limit)))
    monkeypatch.setattr(account, "Alarm", id)
    for budget in (400 * MIB, 900 * MIB):
        account.MemoryAccount(None, {"host": budget}, None, None)
    assert said == ["at most 416 MiB, less what other processes take"]


def test_a_models_own_files_are_no_change_and_another_hosts_times_are_none_either():
    files = {"1/model.py": File(1, "file:1"), **dict.fromkeys(["1/cache", "1/calls.log", "calls"], File(1, "file:1"))}
    spec, known = ModelSpec("m", [1], fingerprints=[version_fingerprint(files, 1)]), KnownFiles()
    known.desired = DesiredState("explicit", wanted={"m": spec}, serving={"m": spec})
    known.check(spec, 1, files)
    known.note_first_load(spec, 1, files | {"1/cache": File(2, "file:2")})
    known.check(
        spec,
        1,
        files | dict.fromkeys(["1/cache", "1/calls.log", "calls", "1/new", "1/__pycache__/m.pyc"], File(3, "file:3")),
    )
    with pytest.raises(FilesReplaced, match=r"1/model\.py.* load it again"):
        known.check(spec, 1, other := files | {"1/model.py": File(1, "file:2")})
    known.keep_only(set())
    known.check(spec, 1, other)

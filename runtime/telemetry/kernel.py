"""What Linux says about this process and its host. Elsewhere, and where a file is hidden, the figures are 0."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from functools import cache
from math import ceil
from typing import NamedTuple


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall().decode(errors="replace")
    except OSError:
        return ""


class ThreadClock:
    """How long one thread has run, and how long it has waited for a core. Any thread may read it."""

    def __init__(self, native_id: int) -> None:
        self._descriptor = -1
        with contextlib.suppress(OSError):
            self._descriptor = os.open(f"/proc/self/task/{native_id}/schedstat", os.O_RDONLY)

    def read(self) -> tuple[float, float]:
        try:
            ran, waited, _ = os.pread(self._descriptor, 128, 0).split()
        except (OSError, ValueError):
            return 0.0, 0.0
        return int(ran) / 1e9, int(waited) / 1e9


def resident_bytes() -> int:
    """This process's resident memory, without mapped files and shared memory, which come and go and are not leaks."""
    pages = _read("/proc/self/statm").split()
    return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE if pages else 0


class CoreTimes(NamedTuple):
    """Clock ticks of the cores that this process may use, added up."""

    cores: int = 0
    total: int = 0
    idle: int = 0
    stolen: int = 0


def core_times() -> CoreTimes:
    if not (text := _read("/proc/stat")):
        return CoreTimes()
    allowed = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    lines = [line.split() for line in text.partition("\nintr")[0].splitlines()]
    # User, nice, system, idle, iowait, irq, softirq, steal.
    rows = [list(map(int, line[1:9])) for line in lines if line and line[0] in allowed and len(line) > 8]
    return CoreTimes(len(rows), sum(map(sum, rows)), sum(r[3] + r[4] for r in rows), sum(r[7] for r in rows))


def count_cores() -> int:
    """Those that this process may use, within the CPU quota of its control group and of those above it."""
    cores = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups(_read("/proc/self/cgroup"), "cpu"):
        # Version 2 has both numbers in one file, and version 1 a file for each.
        limit = " ".join(_read(f"{group}/cpu.{name}") for name in ("max", "cfs_quota_us", "cfs_period_us")).split()
        if len(limit) == 2 and limit[0].isdigit():
            cores.append(ceil(int(limit[0]) / int(limit[1])))
    return min(cores)


def throttled_seconds() -> float:
    """For how long a CPU quota has held this process's control group, or one above it, back; summed over cores."""
    return max(map(_throttled_in, _statistics_files(_read("/proc/self/cgroup"))), default=0.0)


def _throttled_in(path: str) -> float:
    fields = dict(line.split()[:2] for line in _read(path).splitlines() if " " in line)
    return int(fields.get("throttled_usec", 0)) / 1e6 + int(fields.get("throttled_time", 0)) / 1e9


@cache
def _statistics_files(membership: str) -> list[str]:
    paths = (f"{group}/cpu.stat" for group in _groups(membership, "cpu"))
    return [path for path in paths if "throttled" in _read(path)]


def memory_bytes() -> int:
    """The host's memory, or the limit of this process's control group, or of one above it, if that is less."""
    groups = _groups(_read("/proc/self/cgroup"), "memory")
    limits = [_read(f"{group}/{name}").strip() for group in groups for name in ("memory.max", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, *(int(limit) for limit in limits if limit.isdigit())])


def free_memory_bytes() -> int:
    """What could still be taken, of the host and of this process's control groups. The kernel's caches give way."""
    free = [_numbers(_read("/proc/meminfo")).get("MemAvailable:", 1 << 40) << 10]
    for group, limit_file, usage_file, prefix in _limited_groups(_read("/proc/self/cgroup")):
        limit, usage = _read(f"{group}/{limit_file}").strip(), _read(f"{group}/{usage_file}").strip()
        if limit.isdigit() and usage.isdigit():
            figures = _numbers(_read(f"{group}/memory.stat"))
            cached = sum(figures.get(prefix + kind, 0) for kind in ("active_file", "inactive_file", "slab_reclaimable"))
            free.append(int(limit) - int(usage) + cached)
    return max(0, min(free))


@cache
def _limited_groups(membership: str) -> list[tuple[str, str, str, str]]:
    """The control groups that can limit memory, each with its version's names."""
    versions = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
    groups = [(group, *names) for group in _groups(membership, "memory") for names in versions]
    # Version 1 writes a huge number for no limit.
    return [group for group in groups if 0 < len(_read(f"{group[0]}/{group[1]}").strip()) < 18]


def memory_of(pid: int) -> tuple[int, int]:
    """A process's memory, with its share of the pages that it has in common with others (PSS): now, and at its peak."""
    shares, status = _numbers(_read(f"/proc/{pid}/smaps_rollup")), _numbers(_read(f"/proc/{pid}/status"))
    # A process can hide its pages, and some sandboxes have no such file.
    size = shares.get("Pss:", status.get("VmRSS:", 0)) + shares.get("SwapPss:", 0)
    return size << 10, (size + status.get("VmHWM:", 0) - status.get("VmRSS:", 0)) << 10


def parent_and_group(pid: int) -> tuple[int, int]:
    fields = _read(f"/proc/{pid}/stat").rpartition(") ")[2].split(maxsplit=3)
    return (int(fields[1]), int(fields[2])) if fields else (0, 0)


def _numbers(text: str) -> dict[str, int]:
    """Reads lines that start with a name and a number."""
    rows = [line.split(maxsplit=2) for line in text.splitlines()]
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _groups(membership: str, controller: str) -> Iterator[str]:
    """The folders of a process's control groups. A container sees its own as the root, whatever path it is told."""
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            parts = path.rstrip("/").split("/")
            for depth in range(len(parts)):
                yield f"/sys/fs/cgroup/{controllers}{'/'.join(parts[: depth + 1])}"

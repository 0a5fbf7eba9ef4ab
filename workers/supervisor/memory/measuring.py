"""Measures the memory that instances take, and what the machine has left. Every call blocks."""

import contextlib
import importlib
import os
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from ....runtime.logs import Throttle, log
from ....runtime.telemetry.kernel import free_memory_bytes, memory_of, parent_and_group
from ....scheduler.policy.memory.demand import Sizes

HOST = "host"


def gpu_pool(device: int) -> str:
    return f"gpu{device}"


class MemoryReading(NamedTuple):
    # By an instance's process id. A GPU is left out where NVML does not name the process, as in a container.
    sizes: dict[int, Sizes]
    # The most that each has taken of the host's memory so far.
    peaks: dict[int, int]
    # By pool, what nothing uses.
    free: Sizes


class MemoryReader:
    def __init__(self, gpus: list[str]) -> None:
        """`gpus` are the UUIDs of those to measure."""
        self._gpus, self._throttle = gpus, Throttle(3600)
        self._nvml: Any = None
        # Each process's parent and group when it was first seen, so one that leaves as a daemon does is still found.
        self._relatives: dict[int, tuple[int, int]] = {}

    def read(self, instances: Collection[int]) -> MemoryReading:
        """Measures these processes, each with all that it has started."""
        owners = self._owners(instances) if instances else {}
        sizes, peaks = {pid: Counter[str]() for pid in instances}, Counter[int]()
        for pid, owner in owners.items():
            size, peak = memory_of(pid)
            sizes[owner][HOST] += size
            peaks[owner] += peak
        free = {HOST: free_memory_bytes()}
        for device, uuid in enumerate(self._gpus):
            try:
                free[gpu_pool(device)], processes = self._read_gpu(uuid)
            except Exception as error:
                if self._throttle.allows(str(error)):
                    log.warning("cannot measure a GPU's memory with NVML, so sizes are estimated", reason=str(error))
                continue
            for process in processes:
                if process.pid in owners and process.usedGpuMemory:
                    sizes[owners[process.pid]][gpu_pool(device)] += process.usedGpuMemory
        return MemoryReading({pid: dict(own) for pid, own in sizes.items() if own[HOST]}, peaks, free)

    def _owners(self, instances: Collection[int]) -> dict[int, int]:
        """The instance that each of their processes belongs to."""
        known, owners = self._relatives, {pid: pid for pid in instances}
        with contextlib.suppress(OSError):
            pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()]
            known = self._relatives = {pid: known.get(pid) or parent_and_group(pid) for pid in pids}
        while found := {
            pid: owner
            for pid, (parent, group) in known.items()
            if pid not in owners and (owner := owners.get(parent) or owners.get(group))
        }:
            owners |= found
        return owners

    def _read_gpu(self, uuid: str) -> tuple[int, list[Any]]:
        if self._nvml is None:
            nvml = importlib.import_module("pynvml")
            nvml.nvmlInit()
            self._nvml = nvml
        gpu, processes = self._nvml.nvmlDeviceGetHandleByUUID(uuid), []
        with contextlib.suppress(self._nvml.NVMLError):
            processes = self._nvml.nvmlDeviceGetComputeRunningProcesses(gpu)
        return self._nvml.nvmlDeviceGetMemoryInfo(gpu).free, processes

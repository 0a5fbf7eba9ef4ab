"""Which instances a worker runs for a model, on which device, and with how many threads."""

import contextlib
import os
from itertools import takewhile
from math import ceil
from pathlib import Path
from typing import NamedTuple

from ..schemas.config import Config, is_ensemble


class Slot(NamedTuple):
    name: str
    # "CPU", "GPU" or "MODEL", as a Python model is told it.
    kind: str
    device: int = 0
    may_use_cpu: bool = True


class Placement(NamedTuple):
    slots: list[Slot]
    # Whether a KIND_GPU group found none of its devices here.
    lacks_gpu: bool


def place(config: Config, gpu_count: int, cpu_fallback: bool) -> Placement:
    slots: list[Slot] = []
    lacks_gpu = False
    for group in config["instance_group"]:
        kind = "KIND_CPU" if is_ensemble(config) else group["kind"]
        devices = [device for device in group["gpus"] or range(gpu_count) if device < gpu_count]
        if kind in ("KIND_GPU", "KIND_AUTO") and devices:
            targets = [("GPU", device) for device in devices]
        elif kind == "KIND_GPU":
            lacks_gpu = True
            targets = [("CPU", 0)] if cpu_fallback else []
        else:
            targets = [("MODEL" if kind == "KIND_MODEL" else "CPU", 0)]
        for index, (target, device) in enumerate(targets * group["count"]):
            slots.append(Slot(f"{group['name']}_{index}", target, device, cpu_fallback or kind != "KIND_GPU"))
    return Placement(slots, lacks_gpu)


def threads_each(cores: int, instances: int) -> int:
    return max(1, cores // max(1, instances))


def count_cores() -> int:
    """Those that this process may use, within a container's CPU limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, ceil(int(quota) / int(period)))
    return cores


def count_gpus() -> int:
    present = len(list(Path("/dev").glob("nvidia[0-9]*")))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return present if visible is None else count_visible(visible, present)


def count_visible(visible: str, present: int) -> int:
    """CUDA reads CUDA_VISIBLE_DEVICES up to the first entry that names no device."""

    def names_device(entry: str) -> bool:
        return int(entry) < present if entry.isdecimal() else entry.startswith(("GPU-", "MIG-"))

    return min(present, len(list(takewhile(names_device, map(str.strip, visible.split(","))))))

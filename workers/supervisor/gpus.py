"""Finds the GPUs that this process's children can use.

Only CUDA's driver knows: device files mislead under WSL, under MIG and in containers, and the driver applies
CUDA_VISIBLE_DEVICES itself. A child asks it, because starting CUDA costs memory for good, and can hang or crash.
"""

import ctypes
import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from ...runtime.logs import log
from ...runtime.process import describe_exit

_LIBRARY = "libcuda.so.1"
# Without persistence mode, the driver takes seconds to wake each GPU.
_PATIENCE_SECONDS = 60
# By CUDA's major version, from NVIDIA's table of minor version compatibility.
_OLDEST_DRIVERS = {12: "driver 525", 13: "driver 580"}


class VisibleGpu(NamedTuple):
    # As nvidia-smi writes it: GPU-… or MIG-….
    uuid: str
    name: str


class _DriverError(Exception):
    pass


def may_have_gpus() -> bool:
    """Whether there may be a GPU. It is quick, and starts nothing."""
    if sys.platform != "linux" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError as error:
        # One that is there and does not load is worth the child's report.
        return not (_LIBRARY in str(error) and "No such file" in str(error))
    return True


def find_gpus(patience: float = _PATIENCE_SECONDS) -> list[VisibleGpu]:
    """Lists the GPUs in the order of CUDA's device numbers. It blocks while the driver starts."""
    try:
        return _ask_driver(patience) if may_have_gpus() else []
    except (_DriverError, OSError) as error:
        log.error("NVIDIA's driver is installed but does not work, so no GPU is used", reason=str(error))
        return []


def _ask_driver(patience: float) -> list[VisibleGpu]:
    probe = Path(__file__).with_name("gpu_probe.py")
    command = [sys.executable, "-P", "-S", str(probe), _LIBRARY, str(int(patience) + 5)]
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, errors="replace"
    )
    try:
        output, complaints = child.communicate(timeout=patience)
    except subprocess.TimeoutExpired:
        # It is not waited for: a process that is stuck inside the driver does not die.
        child.kill()
        raise _DriverError(f"it did not answer in {patience:g} s") from None
    if child.returncode or not output.strip():
        last_words = complaints.strip().rpartition("\n")[2] if child.returncode > 0 else ""
        raise _DriverError(last_words or f"the process that asked it ended with {describe_exit(child.returncode)}")
    # Libraries that share GPUs between containers print lines of their own.
    answer = next((json.loads(line) for line in output.splitlines() if line.startswith('{"cuda": ')), None)
    if not answer or not answer["gpus"]:
        return []
    _report_old_driver(answer["cuda"])
    return [VisibleGpu(*fields) for fields in answer["gpus"]]


def _report_old_driver(supported: int) -> None:
    """Logs an error if the driver is too old for the installed CUDA. `supported` is 12040 for CUDA 12.4.

    The GPUs stay in use, since TensorFlow or a model's own environment may bring an older CUDA.
    """
    try:
        # Every extra that brings CUDA brings this, of the same major version.
        needed = int(importlib.metadata.version("cuda-bindings").partition(".")[0])
    except importlib.metadata.PackageNotFoundError:
        return
    major, minor = supported // 1000, supported % 1000 // 10
    if major < needed:
        driver = _OLDEST_DRIVERS.get(needed, f"a driver for CUDA {needed}")
        log.error(
            "NVIDIA's driver is too old, so PyTorch, ONNX Runtime and TensorRT cannot use the GPUs",
            reason=f"the driver supports CUDA {major}.{minor}, and the installed packages need CUDA {needed}",
            remedy=f"install {driver} or later, or set CUDA_VISIBLE_DEVICES to nothing to serve on the CPU",
        )

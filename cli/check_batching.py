"""Tells `inferfleet check` whether a model loads, and whether its requests would be joined, by loading it on the CPU.

The load has a process of its own, which this module is the program of, since a model can crash or hang.
"""

import dataclasses
import json
import os
import signal
import subprocess
import sys
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..runtime.process import describe_exit
from ..runtime.settings import Settings
from ..schemas.config.formats import FORMATS, Devices, choose_file, devices_of
from ..schemas.config.model_config import Config, is_ensemble, may_infer_batching
from ..schemas.errors import ConfigError, LoadError
from ..schemas.fleet.catalog import ModelSpec
from ..schemas.wire.generation import generates_text
from ..workers.backends.batching import joins, written_batching
from ..workers.launch import Launch
from ..workers.model.loaded import Model
from ..workers.placement import Slot, count_cores

_LOAD_SECONDS = 600


class Trial(NamedTuple):
    """What loading a model showed."""

    batching: str = ""
    # Why it cannot be served.
    error: str = ""
    # Why it did not load here, where it still may on a worker.
    note: str = ""


def try_load(spec: ModelSpec, folder: Path | None) -> Trial:
    """Loads each version whose file is there, until one fails. `folder` is None for a lone configuration."""
    config, trial = spec.config, Trial()
    if is_ensemble(config) or generates_text(config):
        return trial
    for version in spec.versions if _loads_alone(config) else ():
        if folder and _has_file(config, folder / str(version)):
            trial = _load_in_child(spec, folder, version)
            if trial.error or trial.note:
                break
    return trial._replace(batching=trial.batching or _expected_batching(config))


def _loads_alone(config: Config) -> bool:
    """Whether the model can load with no fleet and no GPU. Python code may call other models as it starts."""
    if config["backend"] in FORMATS:
        return config["backend"] != "python" and devices_of(config) is not Devices.GPU
    return config["backend"] in entry_points(group="inferfleet.backends").names


def _has_file(config: Config, files: Path) -> bool:
    return os.path.exists(files / choose_file(config, lambda name: os.path.exists(files / name)))


def _expected_batching(config: Config) -> str:
    if config["max_batch_size"] == 1 or joins(config) or not may_infer_batching(config):
        return str(written_batching(config))
    if config["backend"] == "python":
        return "the model's auto_complete_config decides"
    return "it is decided at load: requests are joined only if the model's rows prove to be independent"


def _load_in_child(spec: ModelSpec, folder: Path, version: int) -> Trial:
    order = json.dumps([dataclasses.asdict(spec), str(folder), version])
    command = [sys.executable, "-P", "-m", __name__]
    run = partial(subprocess.run, command, input=order, capture_output=True, errors="replace", timeout=_LOAD_SECONDS)
    try:
        # As in a worker, a process that the batching test ends is started again.
        if not (ended := run()).stdout:
            ended = run()
    except subprocess.TimeoutExpired:
        return _untried(f"it took over {_LOAD_SECONDS} s")
    if ended.stdout:
        return Trial(*json.loads(ended.stdout))
    reason = f"the process that loaded version {version} ended with {describe_exit(ended.returncode)}"
    # The kernel kills for want of memory, of which a worker may have more.
    return _untried(reason) if ended.returncode == -signal.SIGKILL else Trial(error=reason)


def _untried(reason: str) -> Trial:
    return Trial(note=f"it does not load here, so its file is not checked: {reason}")


def _load(spec: ModelSpec, folder: str, version: int) -> Trial:
    launch = Launch(Settings(), spec, version, folder, Slot(f"{spec.name}_0", "CPU"), count_cores(), "check")
    no_host: Any = SimpleNamespace()
    try:
        model = Model(launch, no_host)
    except Exception as error:
        reason = str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
        reason = " ".join((spec.locate(error) if isinstance(error, ConfigError) else reason).split())
        return _untried(reason) if _may_load_elsewhere(error, launch) else Trial(error=reason)
    model.close()
    return Trial(str(model.batching))


def _may_load_elsewhere(error: Exception, launch: Launch) -> bool:
    """Whether the load may have failed for want of a package, memory, the weights or a GPU."""
    if isinstance(error.__context__, ImportError) or isinstance(error, ImportError | MemoryError):
        return True
    if isinstance(error, ConfigError) and not error.field.startswith("model_warmup"):
        return False
    config, files = launch.spec.config, Path(launch.folder, str(launch.version))
    asks_for_gpu = any(group["kind"] in ("KIND_GPU", "KIND_MODEL") for group in config["instance_group"])
    uses_gpu = config["backend"] == "tensorrt" or (asks_for_gpu and devices_of(config) is not Devices.CPU)
    return uses_gpu or any(map(_is_lfs_pointer, files.rglob("*")))


def _is_lfs_pointer(path: Path) -> bool:
    is_small = path.is_file() and path.stat().st_size < 1024 and os.access(path, os.R_OK)
    return is_small and path.read_bytes().startswith(b"version https://git-lfs")


def _main() -> None:
    # Whatever the model or its framework prints goes to standard error instead.
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        fields, folder, version = json.load(sys.stdin)
        answer.write(json.dumps(_load(ModelSpec(**fields), folder, version)))


if __name__ == "__main__":
    _main()

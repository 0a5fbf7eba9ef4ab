"""Tells `inferfleet check` whether a model loads, and whether its requests would be joined, by loading it on the CPU.

The load has a process of its own, which this module is the program of, since a model can crash or hang.
"""

import contextlib
import dataclasses
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Coroutine
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ..runtime.process import describe_exit
from ..runtime.settings import Settings
from ..runtime.telemetry.kernel import count_cores
from ..schemas.config.formats import FORMATS, Devices, choose_file, devices_of
from ..schemas.config.model_config import (
    Config,
    backend_of,
    environment_of,
    is_ensemble,
    may_infer_batching,
    runs_python,
)
from ..schemas.errors import ConfigError, LoadError
from ..schemas.fleet.catalog import ModelSpec
from ..schemas.wire.generation import generates_text
from ..workers.backends.batching import joins, written_batching
from ..workers.launch import Launch
from ..workers.model.forks import exit_if_child
from ..workers.model.host import Host
from ..workers.model.loaded import Model
from ..workers.model.outcomes import MODEL_FAULTS
from ..workers.placement import Slot

_LOAD_SECONDS = 600
_NO_FLEET = "it calls the fleet, which check does not start"
# How libraries tell a Python model that a file or a device is missing, where they raise no OSError.
_IS_MISSING = re.compile(rf"not exist|n't exist|no.such.file|not found|cuda|gpu|{_NO_FLEET}", re.IGNORECASE)


class Trial(NamedTuple):
    """What loading a model showed."""

    batching: str = ""
    # Why it cannot be served.
    error: str = ""
    # Why it did not load here, where it still may on a worker.
    note: str = ""


def try_load(spec: ModelSpec, folder: Path | None, backend_directory: str) -> Trial:
    """Loads each version whose file is there, until one fails. Without a `folder`, nothing is loaded."""
    config, trial = spec.config, Trial()
    if is_ensemble(config) or generates_text(config):
        return trial
    if folder and runs_python(config) and (environment := environment_of(config, str(folder))):
        note = "it has its own environment, so its code was not run"
        return Trial(_expected_batching(config), note=note if os.path.exists(environment) else "")
    for version in spec.versions if _loads_alone(config) else ():
        if folder and _has_file(config, folder / str(version)):
            trial = _load_in_child(spec, folder, version, backend_directory)
            if trial.error or trial.note:
                break
    return trial._replace(batching=trial.batching or _expected_batching(config))


def _loads_alone(config: Config) -> bool:
    """Whether the model can load with no GPU."""
    if backend_of(config) in FORMATS:
        return devices_of(config) is not Devices.GPU
    return config["backend"] in entry_points(group="inferfleet.backends").names


def _has_file(config: Config, files: Path) -> bool:
    return os.path.exists(files / choose_file(config, lambda name: os.path.exists(files / name)))


def _expected_batching(config: Config) -> str:
    if config["max_batch_size"] == 1 or joins(config) or not may_infer_batching(config):
        return str(written_batching(config))
    if runs_python(config):
        return "the model's auto_complete_config decides"
    return "it is decided at load: requests are joined only if the model's rows prove to be independent"


def _load_in_child(spec: ModelSpec, folder: Path, version: int, backend_directory: str) -> Trial:
    order = json.dumps([dataclasses.asdict(spec), str(folder), version, backend_directory]).encode()
    try:
        answer, status = _run_child(order)
        # As in a worker, a process that the batching test ends is started again.
        if not answer:
            answer, status = _run_child(order)
    except subprocess.TimeoutExpired:
        return _untried(f"it took over {_LOAD_SECONDS} s")
    if answer:
        return Trial(*json.loads(answer))
    reason = f"the process that loaded version {version} ended with {describe_exit(status)}"
    # The kernel kills for want of memory, of which a worker may have more.
    return _untried(reason) if status == -signal.SIGKILL else Trial(error=reason)


def _run_child(order: bytes) -> tuple[bytes, int]:
    """Returns its answer and its exit status, and ends whatever the model has started."""
    # Not a pipe, which the model's children would keep open.
    with tempfile.TemporaryFile() as answer:
        command = [sys.executable, "-P", "-m", __name__]
        child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=answer, stderr=subprocess.DEVNULL, process_group=0
        )
        try:
            child.communicate(order, _LOAD_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        answer.seek(0)
        return answer.read(), child.wait()


def _untried(reason: str) -> Trial:
    return Trial(note=f"it does not load here, so it is not fully checked: {reason}")


class _HostWithoutFleet(Host):
    def submit(self, work: Coroutine[Any, Any, Any]) -> NoReturn:
        work.close()
        raise ConnectionError(_NO_FLEET)


def _load(spec: ModelSpec, folder: str, version: int, backend_directory: str) -> Trial:
    slot = Slot(f"{spec.config['instance_group'][0]['name']}_0", "CPU")
    launch = Launch(Settings(backend_directory=backend_directory), spec, version, folder, slot, count_cores(), "check")
    try:
        model = Model(launch, _HostWithoutFleet(launch, socket.socket()))
    except MODEL_FAULTS as error:
        exit_if_child(error)
        reason = str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
        reason = " ".join((spec.locate(error) if isinstance(error, ConfigError) else reason).split())
        return _untried(reason) if _may_load_elsewhere(error, launch) else Trial(error=reason)
    # A model that fails to finalize has served all the same.
    with contextlib.suppress(*MODEL_FAULTS):
        model.close()
    return Trial(str(model.batching))


def _may_load_elsewhere(error: BaseException, launch: Launch) -> bool:
    """Whether the load may have failed for want of a package, memory, the weights, a GPU or the fleet."""
    if isinstance(error.__context__, ImportError) or isinstance(error, ImportError | MemoryError):
        return True
    if isinstance(error, ConfigError) and not error.field.startswith("model_warmup"):
        return False
    config, files = launch.spec.config, Path(launch.folder, str(launch.version))
    if runs_python(config):
        if isinstance(error, NameError) or isinstance(error.__context__, SyntaxError):
            return False
        if isinstance(error, OSError) or _IS_MISSING.search(str(error)) or _lacks_variable(error):
            return True
    asks_for_gpu = any(group["kind"] in ("KIND_GPU", "KIND_MODEL") for group in config["instance_group"])
    uses_gpu = config["backend"] == "tensorrt" or (asks_for_gpu and devices_of(config) is not Devices.CPU)
    return uses_gpu or any(map(_is_lfs_pointer, files.rglob("*")))


def _lacks_variable(error: BaseException) -> bool:
    """Whether the error came from `os.environ[name]`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, KeyError) and frames[-1].f_globals is vars(os)


def _is_lfs_pointer(path: Path) -> bool:
    is_small = path.is_file() and path.stat().st_size < 1024 and os.access(path, os.R_OK)
    return is_small and path.read_bytes().startswith(b"version https://git-lfs")


def _main() -> None:
    # A check leaves nothing in the repository.
    sys.dont_write_bytecode = True
    # Whatever the model or its framework prints goes to standard error instead.
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        fields, *rest = json.load(sys.stdin)
        answer.write(json.dumps(_load(ModelSpec(**fields), *rest)))
    # The model's threads may never end.
    os._exit(0)


if __name__ == "__main__":
    _main()

"""Tells `inferfleet check` whether a model's requests would be joined. Where that is inferred, it loads the model.

The load has a process of its own, which this module is the program of, since a model can crash or hang.
"""

import dataclasses
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

from ..runtime.process import describe_exit
from ..schemas.config.formats import Devices, devices_of
from ..schemas.config.model_config import is_ensemble, may_infer_batching
from ..schemas.errors import ConfigError
from ..schemas.fleet.catalog import ModelSpec
from ..schemas.wire.generation import generates_text
from ..workers.backends.base import Context
from ..workers.backends.batching import joins, load_with_batching, written_batching
from ..workers.placement import Slot, count_cores

_LOAD_SECONDS = 600


def describe_batching(spec: ModelSpec, folder: Path | None) -> str:
    """Says whether a model's requests would be joined. `folder` is None where its files are not there."""
    config = spec.config
    if is_ensemble(config) or generates_text(config):
        return ""
    is_settled = config["max_batch_size"] == 1 or joins(config) or not may_infer_batching(config)
    if is_settled:
        return str(written_batching(config))
    if config["backend"] == "python":
        return "the model's auto_complete_config decides"
    if folder is None or devices_of(config) is Devices.GPU:
        return "it is decided at load: requests are joined only if the model's rows prove to be independent"
    order = json.dumps([dataclasses.asdict(spec), str(folder)])
    command = [sys.executable, "-P", "-m", __name__]
    run = partial(subprocess.run, command, input=order, capture_output=True, errors="replace", timeout=_LOAD_SECONDS)
    try:
        # As in a worker, a process that the test ends is started again.
        if (ended := run()).returncode:
            ended = run()
    except subprocess.TimeoutExpired:
        return _unknown(f"it took over {_LOAD_SECONDS} s")
    return _unknown(f"its process ended with {describe_exit(ended.returncode)}") if ended.returncode else ended.stdout


def _unknown(reason: str) -> str:
    return f"it is not known, since the model does not load here: {reason}"


def _load(spec: ModelSpec, folder: str) -> str:
    no_host: Any = None
    context = Context(Path(folder), spec.versions[-1], Slot(f"{spec.name}_0", "CPU"), count_cores(), no_host)
    try:
        backend, batching = load_with_batching(spec.config, context, "check")
    except Exception as error:
        return _unknown(spec.locate(error) if isinstance(error, ConfigError) else " ".join(str(error).split()))
    backend.close()
    return str(batching)


def _main() -> None:
    # Whatever the model or its framework prints goes to standard error instead.
    with os.fdopen(os.dup(1), "w", errors="backslashreplace") as answer:
        os.dup2(2, 1)
        fields, folder = json.load(sys.stdin)
        answer.write(_load(ModelSpec(**fields), folder))


if __name__ == "__main__":
    _main()

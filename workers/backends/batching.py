"""Loads a backend, and keeps the batching that it inferred only if the model's rows are shown to be independent."""

import contextlib
import copy
import faulthandler
import gc
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from ...schemas.config.model_config import (
    ANY_ROWS,
    DEFAULT_BATCH_SIZE,
    Config,
    drop_inference_limits,
    may_infer_batching,
    set_parameter,
)
from ...schemas.config.ragged import has_plain_rows
from ...schemas.config.rules import check_complete
from ...schemas.fleet.catalog import digest_of
from . import load_backend
from .base import Backend, Context
from .joined import JoinedBackend
from .probe import Doubt, probe_rows

_PROBE_SECONDS = 120


class Batching(NamedTuple):
    """Whether a model's requests are joined, and why."""

    joins: bool
    reason: str
    # The model was tested and did not pass, so one request's rows must not be run apart either.
    is_doubted: bool = False

    def __str__(self) -> str:
        return f"{'requests are joined into batches' if self.joins else 'each request runs alone'}: {self.reason}"


def joins(config: Config) -> bool:
    return config["max_batch_size"] > 1 and bool(config.keys() & {"dynamic_batching", "sequence_batching"})


def written_batching(config: Config) -> Batching:
    """The batching of a configuration that leaves nothing about it to be inferred."""
    if joins(config):
        return Batching(True, "the configuration says so")
    size = config["max_batch_size"]
    return Batching(False, "there is no dynamic_batching" if size > 1 else f"max_batch_size is {size}")


def load_with_batching(config: Config, context: Context, instance: str) -> tuple[Backend, Batching]:
    """Loads a backend, and completes `config` in place. `instance` is a name that survives a restart."""
    written = copy.deepcopy(config)
    backend = load_backend(config, context)
    drop_inference_limits(config)
    check_complete(config)
    infers_rows = bool(config["max_batch_size"]) and not written["max_batch_size"]
    # A Python model is given each request by itself.
    if not isinstance(backend, JoinedBackend):
        return backend, written_batching(config)
    if not config["max_batch_size"] and may_infer_batching(written):
        return backend, Batching(False, "the model's file and configuration show no batch dimension")
    # A ragged batch is one that its configuration describes.
    if not has_plain_rows(config) or not (infers_rows or joins(config) != joins(written)):
        return backend, written_batching(config)

    columns = _columns(config) if infers_rows else set()
    if doubt := _find_doubt(backend, config, context, instance):
        # Loading again also undoes whatever the test did to the model's state.
        backend.close()
        del backend
        gc.collect()
        backend = _load_unjoined(config, written, context, set() if doubt.is_proven else columns)
        batching = Batching(False, doubt.reason, is_doubted=True)
    else:
        reason = "its rows are independent" if backend.has_independent_rows else "a test found its rows independent"
        batching = Batching(True, reason) if joins(config) else written_batching(config)
        if infers_rows and "sequence_batching" not in config:
            set_parameter(config, ANY_ROWS, "true")
    if columns and "sequence_batching" not in config:
        # Only these shapes depend on the test. The fleet refuses an instance that differs from those that serve.
        backend.identity = f"tensors of shape {'[rows]' if doubt and doubt.is_proven else '[rows, 1]'}"
    return backend, batching


def _columns(config: Config) -> set[tuple[str, str]]:
    """The side and name of each tensor that has only rows, which callers see as [rows, 1], as in Triton."""
    return {
        (side, tensor["name"])
        for side in ("input", "output")
        for tensor in config[side]
        if (tensor["dims"], tensor.get("reshape")) == ([1], {"shape": []})
    }


def _load_unjoined(config: Config, written: Config, context: Context, columns: set[tuple[str, str]]) -> Backend:
    """Loads the model without the batching that it would infer. The `columns` keep their second dimension."""
    config.clear()
    config.update(written)
    # A sequence's step has one row anyway, and its state and control inputs keep their shapes.
    set_parameter(config, DEFAULT_BATCH_SIZE, "1" if "sequence_batching" in config else "0")
    backend = load_backend(config, context)
    drop_inference_limits(config)
    if joins(config):
        config.pop("dynamic_batching", None)
    for side in ("input", "output"):
        for tensor in config[side]:
            if (side, tensor["name"]) in columns and "reshape" not in tensor:
                tensor["dims"], tensor["reshape"] = [*tensor["dims"], 1], {"shape": tensor["dims"]}
    check_complete(config)
    return backend


def _find_doubt(backend: JoinedBackend, config: Config, context: Context, instance: str) -> Doubt | None:
    """Looks for a reason not to join the model's requests. None if they may be joined."""
    if backend.has_independent_rows:
        return None
    # Made-up inputs may crash the model, or keep it busy for ever. This file tells the process that is started next.
    name, mark = f"inferfleet-probe-{digest_of([os.getppid(), instance, ascii(context.folder)])}", None
    # A disk that is full or read-only must not keep a model from loading.
    with contextlib.suppress(OSError):
        if (file := Path(tempfile.gettempdir(), name)).exists():
            file.unlink()
            return Doubt(f"the test with made-up inputs ended its process, or took over {_PROBE_SECONDS} s")
        file.touch(exist_ok=False)
        mark = file
    faulthandler.dump_traceback_later(_PROBE_SECONDS, exit=True, file=2)
    try:
        doubt = probe_rows(backend, config, is_on_gpu=context.slot.kind != "CPU")
    finally:
        faulthandler.cancel_dump_traceback_later()
        if mark:
            mark.unlink(missing_ok=True)
    if not doubt and (selecting := backend.selecting_operators()):
        return Doubt(f"its graph has {', '.join(sorted(selecting))}, so other values may give another number of rows")
    return doubt

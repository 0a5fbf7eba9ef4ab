"""PyTorch, transformers and llguidance, imported quickly and kept quiet, and what backends that use them need."""

import contextlib
import gc
import importlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

from ....schemas.errors import LoadError, missing_extra
from ..base import Context


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Pauses the garbage collector, which would walk the millions of objects of these imports again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _library(name: str) -> Any:
    """Imports a library by name, so that the type checker does not read all of it."""
    try:
        with without_collections():
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise missing_extra(error.name or name, "llm") from None


os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")
torch = _library("torch")
transformers = _library("transformers")
llguidance = _library("llguidance")
transformers.logging.disable_progress_bar()
if "TRANSFORMERS_VERBOSITY" not in os.environ:
    transformers.logging.set_verbosity_error()


@contextlib.contextmanager
def loading(source: object) -> Iterator[None]:
    """Keeps a model's load quick and quiet, and turns whatever a library raises into a LoadError."""
    try:
        with without_collections(), warnings.catch_warnings(action="ignore"):
            yield
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"cannot load {source}: {type(error).__name__}: {error}") from error


def require_weights(report: dict[str, Any], what: str, unused: str = "") -> None:
    """Refuses weights that transformers has filled with random numbers, unless their names start with `unused`."""
    filled = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    if lacking := sorted(name for name in filled if not (unused and name.startswith(unused))):
        raise LoadError(
            f"the weights do not fit {what}: {len(lacking)} are missing or of another shape, such as {lacking[0]}"
        )


def choose_device(context: Context) -> Any:
    slot = context.slot
    if slot.kind != "CPU" and torch.cuda.is_available():
        device = torch.device("cuda", slot.device if slot.kind == "GPU" else 0)
        torch.cuda.set_device(device)
        return device
    if slot.kind == "GPU":
        what = f"a PyTorch that can use CUDA here, which {torch.__version__} cannot"
        context.fall_back_to_cpu(missing_extra(what, "llm"))
    return torch.device("cpu")

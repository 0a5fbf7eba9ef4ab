"""Downloads from the Hugging Face hub, with huggingface_hub's own cache, token and offline mode. Every call blocks."""

import glob
import importlib
import io
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...schemas.errors import LoadError, missing_extra
from ..logs import log
from .hub_format import TELLING_FILES, module_folders, safetensors_of
from .stores import StoreError

_PROGRESS_SECONDS = 2.0
_SETTINGS = ("*.json", "*.txt", "*.model", "*.jinja", "*.spm", "*.codes", "*.tiktoken")
_PICKLES = ("pytorch_model.bin", "pytorch_model-*-of-*.bin")


def describe(name: str, revision: str | None) -> Path:
    """Downloads the few files that tell a model's kind. Their folder is named after the commit."""
    return snapshot(name, revision, TELLING_FILES)


def download(name: str, commit: str, *, with_code: bool, with_pickles: bool) -> Path:
    """Downloads what a model needs, and none of the other formats that its repository may hold."""
    folder = describe(name, commit)
    modules = {path.relative_to(folder) for path in module_folders(folder)} - {Path()}

    def fetch(*patterns: str) -> None:
        # A pattern's * also matches slashes.
        snapshot(name, commit, patterns, ignored=["*/*"])
        if modules:
            snapshot(name, commit, [f"{module}/{pattern}" for module in modules for pattern in patterns])

    fetch(*_SETTINGS, "model.safetensors", *["*.py"] * with_code)
    for module in (Path(), *modules):
        names = [*map(glob.escape, safetensors_of(folder / module))] or _PICKLES * with_pickles
        if names:
            snapshot(name, commit, [str(module / one) for one in names])
    return folder


def snapshot(name: str, revision: str | None, patterns: Sequence[str], ignored: list[str] | None = None) -> Path:
    """Downloads the files that match, and returns their folder.

    Raises StoreError where trying again may help, and otherwise LoadError.
    """
    hub = _library()
    if _limit_waiting not in (hooks := hub.get_session().event_hooks["request"]):
        hooks.append(_limit_waiting)
    options = {"allow_patterns": list(patterns), "ignore_patterns": ignored, "tqdm_class": _progress_of(name)}
    try:
        return Path(hub.snapshot_download(name, revision=revision, **options))
    except Exception as error:
        raise _explain(hub, error, revision) from None


def _limit_waiting(request: Any) -> None:
    """huggingface_hub would wait for ever for a model's commit and its list of files, and so never try its cache."""
    limits, usual = request.extensions.get("timeout", {}), _library().constants.HF_HUB_DOWNLOAD_TIMEOUT
    request.extensions["timeout"] = {
        stage: limits.get(stage) or usual for stage in ("connect", "read", "write", "pool")
    }


def _progress_of(name: str) -> type:
    """A progress bar that writes to the log. The hub's own would break a log of JSON lines."""
    base: Any = importlib.import_module("tqdm").tqdm

    class Progress(base):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            self._told_at = time.monotonic()
            # There are also bars for the files, and for the bytes that have been put together.
            is_shown = str(options.get("desc")).startswith("Downloading")
            super().__init__(*arguments, **options | {"disable": not is_shown, "leave": False, "file": io.StringIO()})

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            # A message is how tqdm wipes a bar that has closed.
            if msg is None and 0 < self.n < self.total and time.monotonic() - self._told_at > _PROGRESS_SECONDS:
                self._told_at = time.monotonic()
                log.info("downloading", model=name, megabytes=self.n // 10**6, of=self.total // 10**6)

    return Progress


def _explain(hub: Any, error: Exception, revision: str | None) -> Exception:
    errors, login = importlib.import_module("huggingface_hub.errors"), "log in with `hf auth login`, or set HF_TOKEN"
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    if isinstance(cause, errors.GatedRepoError):
        return LoadError(f"it is gated: accept its terms on its page on the hub, and {login}")
    if isinstance(cause, errors.RevisionNotFoundError):
        return LoadError(f"it has no revision {revision!r} on the hub")
    if isinstance(cause, errors.RepositoryNotFoundError):
        return LoadError(f"there is no such folder, and the hub has no model of that name. If it is private, {login}")
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return LoadError("HF_HUB_OFFLINE is set, and the cache does not have all of its files")
    if isinstance(cause, OSError) and cause.errno and not isinstance(cause, ConnectionError | TimeoutError):
        return LoadError(f"cannot write to the hub's cache, {hub.constants.HF_HUB_CACHE}: {cause.strerror}")
    status, said = getattr(getattr(cause, "response", None), "status_code", 0), " ".join(str(cause).split())
    if isinstance(cause, ValueError) or (400 <= status < 500 and status != 429):
        return LoadError(f"the hub refuses it: {said}")
    return StoreError(f"cannot reach the hub, and the cache does not have all of its files: {said}")


def _library() -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        return importlib.import_module("huggingface_hub")
    except ModuleNotFoundError:
        raise missing_extra("huggingface_hub", "hub") from None

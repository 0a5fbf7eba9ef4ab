"""Keeps built engines on disk, since a build takes minutes. Nothing here needs TensorRT."""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ....runtime.logs import log
from ....runtime.storage.folders import user_cache
from ....schemas.errors import LoadError

T = TypeVar("T")

# An entry is the SHA-256 of a plan, then the plan. Another layout, or another way to build, needs another name.
_FOLDER = "tensorrt-v1"
_DIGEST_BYTES = 32


def cache_key(model: Path, *facts: object) -> str:
    """The key of a built engine. Every file in the model's folder counts, since any may hold external weights."""
    files = sorted(Path(folder, name) for folder, _, names in os.walk(model.parent, followlinks=True) for name in names)
    contents = {str(file.relative_to(model.parent)): _digest_of(file) for file in files if file.is_file()}
    return hashlib.sha256(json.dumps([model.name, contents, facts], sort_keys=True).encode()).hexdigest()


def cached(key: str, build: Callable[[], bytes], load: Callable[[bytes], T]) -> T:
    """Loads a cached plan, which one process builds if it is missing. `load` raises LoadError for a useless plan."""
    with contextlib.ExitStack() as stack:
        try:
            entry = user_cache() / _FOLDER / f"{key}.engine"
        except OSError as error:
            _warn_unkept(error)
            return load(build())
        # A cache that is read-only gives no lock, and may still hold the engine.
        with contextlib.suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(entry.with_suffix(".lock").open("a")), fcntl.LOCK_EX)
        try:
            if plan := _read(entry):
                return load(plan)
        except LoadError as error:
            log.warning("building the TensorRT engine again", path=str(entry), reason=str(error))
        plan = build()
        _write(entry, plan)
        return load(plan)


def _digest_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except PermissionError:
        # Then the parser cannot read it either, and says so if it needs it.
        return ""


def _read(entry: Path) -> bytes | None:
    try:
        with entry.open("rb") as file:
            digest, plan = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    # TensorRT would run with damaged weights.
    if hashlib.sha256(plan).digest() != digest:
        raise LoadError("the cached engine is damaged")
    return plan


def _write(entry: Path, plan: bytes) -> None:
    # Under the lock one name will do, and what a killed writer left is overwritten.
    partial = entry.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            file.writelines((hashlib.sha256(plan).digest(), plan))
        partial.replace(entry)
    except OSError as error:
        _warn_unkept(error)
        with contextlib.suppress(OSError):
            partial.unlink()


def _warn_unkept(error: OSError) -> None:
    log.warning("cannot cache the TensorRT engine, so each start builds it; set XDG_CACHE_HOME", reason=str(error))

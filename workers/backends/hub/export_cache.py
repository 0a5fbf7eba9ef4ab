"""Chooses the engine of an embedder or a reranker, and keeps exports so that each is made once.

    <user's cache>/exports-1/<model>.lock
    <user's cache>/exports-1/<model>/<version>/

`model` is a digest of the model's folder and precision, and `version` one of its files and the libraries.
"""

import contextlib
import fcntl
import shutil
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from typing import TYPE_CHECKING

from ....runtime.logs import log
from ....runtime.storage.folders import user_cache
from ....runtime.storage.stores import Folder
from ....schemas.config.model_config import Config
from ....schemas.errors import ConfigError
from ....schemas.fleet.catalog import digest_of
from ....schemas.fleet.listing import fingerprint
from ..base import Context
from ..settings import choice
from .engine import EncoderEngine
from .exported import Exported

if TYPE_CHECKING:
    from .original import Original

FORMAT = 1
_LIBRARIES = ("sentence-transformers", "transformers", "tokenizers", "torch")


def load_engine(config: Config, context: Context, *, takes_pairs: bool) -> EncoderEngine:
    as_int8 = choice(config, "precision", {"float32": False, "int8": True}, False)
    original = cache(partial(_load_original, config, context, takes_pairs))
    # int8 is for CPUs.
    if context.slot.kind == "GPU" and not as_int8 and original().model.device.type == "cuda":
        return original()
    try:
        return _open_export(config, context, original, takes_pairs, as_int8)
    except Exception as error:
        # A model that cannot be loaded at all raises its own error here.
        engine, reason = original(), f"{type(error).__name__}: {error}"[:500]
        if as_int8:
            raise ConfigError("parameters.precision", f"int8 needs an ONNX export, which failed: {reason}") from None
        log.warning("running on PyTorch, which is slower, since the ONNX export failed", reason=reason)
        return engine


def _load_original(config: Config, context: Context, takes_pairs: bool) -> "Original":
    from .original import Original

    return Original(config, context, takes_pairs=takes_pairs)


def _open_export(
    config: Config, context: Context, original: Callable[[], "Original"], takes_pairs: bool, as_int8: bool
) -> Exported:
    source = context.hub_folder(config).resolve()
    home = user_cache() / f"exports-{FORMAT}" / digest_of([ascii(source), takes_pairs, as_int8])
    listing = Folder(source.parent).files(source.name)
    files = fingerprint({path: file for path, file in listing.items() if not path.endswith((".md", "/"))})
    folder = home / digest_of([files, *map(version, _LIBRARIES)])
    home.parent.mkdir(0o700, parents=True, exist_ok=True)
    with home.with_suffix(".lock").open("w") as lock:
        # Other instances wait here, and then find the export.
        fcntl.flock(lock, fcntl.LOCK_EX)
        # One that is missing or damaged is made again.
        with contextlib.suppress(Exception):
            return Exported(folder, config, context.threads)
        from .exporting import export

        loaded = original()
        log.info("exporting the model to ONNX, once", folder=str(folder))
        shutil.rmtree(home, ignore_errors=True)
        (scratch := home / "part").mkdir(parents=True)
        try:
            export(loaded, scratch, config, context.threads, as_int8=as_int8)
            scratch.rename(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return Exported(folder, config, context.threads)

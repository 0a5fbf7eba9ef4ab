"""The repository agent `checksum`: compares a model's files with the hashes in its configuration. It blocks."""

import hashlib
import posixpath
import threading
from collections.abc import Iterator
from pathlib import Path

from ...runtime.storage.stores import Folder, Store, StoreError
from ...schemas.config.model_config import Config
from ...schemas.errors import ConfigError, LoadError, quoted


def verify_checksums(
    config: Config, store: Store, model: str, stop: threading.Event, *, may_lack: bool = False
) -> None:
    """Raises LoadError for a file that differs or, unless the model `may_lack` it, is missing.

    Raises StoreError where trying again may help.
    """
    if not (checksums := list(_checksums(config))):
        return
    try:
        files = store.files(model)
        for field, path, expected in checksums:
            # Only what the listing has is read, so no path leads out of the model's folder.
            if (file := files.get(path)) is None:
                if may_lack and not path.startswith("../"):
                    continue
                raise ConfigError(field, f"the model's folder has no file {quoted(path)} to verify")
            md5 = hashlib.md5(usedforsecurity=False)
            for chunk in store.read(model, path, file) if file.size else ():
                if stop.is_set():
                    raise StoreError("nobody waits for the checksum any more")
                md5.update(chunk)
            if (found := md5.hexdigest()) != expected.lower():
                # Up to the colon, these are Triton's words.
                raise ConfigError(field, f"Mismatched MD5 hash for file {path}: it is {found}, not {quoted(expected)}")
    except StoreError as error:
        if error.is_refusal or isinstance(store, Folder):
            raise LoadError(str(error)) from None
        raise


def preview_checksums(config: Config, folder: Path, version_folder: Path | None) -> None:
    """As `verify_checksums`, but files may be missing for as long as the model's own file is."""
    has_weights = version_folder and (version_folder / config["default_model_filename"]).exists()
    verify_checksums(config, Folder(folder.parent), folder.name, threading.Event(), may_lack=not has_weights)


def _checksums(config: Config) -> Iterator[tuple[str, str, str]]:
    """Each checksum's field, path and hash. A configuration with another agent or algorithm has been refused."""
    for index, agent in enumerate(config.get("model_repository_agents", {}).get("agents", ())):
        for key, expected in agent["parameters"].items():
            path = posixpath.normpath(key.partition(":")[2].lstrip("/"))
            yield f"model_repository_agents.agents[{index}]", path, expected

"""Unpacks a model's packed Python environment into the user's cache."""

import fcntl
import hashlib
import os
import shutil
import tarfile
import zlib
from pathlib import Path

from ..schemas.errors import LoadError

_FORMAT = 1


def unpacked(archive: Path) -> Path:
    """Once for each content, however many instances ask. The folder appears whole or not at all."""
    if not hasattr(tarfile, "data_filter"):
        raise LoadError(f"this Python cannot unpack {archive} safely; unpack it yourself, and name the folder")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "inferfleet")
    cache = cache.absolute() / f"environments-{_FORMAT}"
    try:
        with archive.open("rb") as file:
            folder = cache / hashlib.file_digest(file, "sha256").hexdigest()[:32]
            if folder.exists():
                return folder
            cache.mkdir(parents=True, exist_ok=True)
            with folder.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not folder.exists():
                    file.seek(0)
                    with tarfile.open(fileobj=file) as members:
                        _extract(members, folder)
    except (OSError, EOFError, KeyError, tarfile.TarError, zlib.error) as error:
        reason = "it is not a tar archive" if "could not be opened" in str(error) else error
        raise LoadError(f"cannot unpack {archive} into {cache}: {reason}") from None
    return folder


def _extract(members: tarfile.TarFile, folder: Path) -> None:
    partial = folder.with_suffix(".partial")
    # An instance may have been killed halfway.
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir()
        members.extractall(partial, filter=_keep_inside)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _keep_inside(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
    """A link may point outside, as a venv's interpreter does. Nothing is ever written through one."""
    return (tarfile.tar_filter if member.issym() else tarfile.data_filter)(member, folder)

"""Unpacks a model's packed Python environment into the user's cache, which all of a host's instances share.

environments-1/<digest>/...
              /<digest>.lock    Shared by the processes that use it. Holds the name of the last model to start.
              /unpacking        Locked by the one process that is adding or removing a folder.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tarfile
import time
import zlib
from pathlib import Path

from ...runtime.storage.folders import user_cache
from ...schemas.config.model_config import leaves_its_folder
from ...schemas.errors import LoadError

_FORMAT = 1
_KEPT_SECONDS = 7 * 24 * 3600


def unpacked(archive: Path, model: str) -> Path:
    """Once for each content. The folder appears whole or not at all, and stays for as long as this process runs."""
    try:
        cache = user_cache() / f"environments-{_FORMAT}"
        cache.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LoadError(f"cannot unpack {archive}: {error}. Set XDG_CACHE_HOME to a folder that is writable") from None
    try:
        with archive.open("rb") as file:
            folder = cache / hashlib.file_digest(file, "sha256").hexdigest()[:32]
            _hold(folder, model)
            if folder.exists():
                return folder
            with (cache / "unpacking").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not folder.exists():
                    _remove_the_outdated(cache, model)
                    file.seek(0)
                    with tarfile.open(fileobj=file) as members:
                        _extract(members, folder)
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error) as error:
        reason = "it is not a tar archive" if "could not be opened" in str(error) else error
        raise LoadError(f"cannot unpack {archive} into {cache}: {reason}") from None
    return folder


def _hold(folder: Path, model: str) -> None:
    path = folder.with_suffix(".lock")
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        # It may have been removed while this process waited for it.
        if path.exists() and os.path.samestat(path.stat(), os.fstat(descriptor)):
            break
        os.close(descriptor)
    # The instance is about to become the environment's Python.
    os.set_inheritable(descriptor, True)
    os.ftruncate(descriptor, os.write(descriptor, os.fsencode(model)))


def _remove_the_outdated(cache: Path, model: str) -> None:
    """Another model's may only be asleep, so that is kept for a while."""
    for path in list(cache.glob("*.lock")):
        with contextlib.suppress(OSError), path.open("r+b") as lock:
            if lock.read() != os.fsencode(model) and time.time() - path.stat().st_mtime < _KEPT_SECONDS:
                continue
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial = path.with_suffix(".partial")
            with contextlib.suppress(FileNotFoundError):
                path.with_suffix("").rename(partial)
            shutil.rmtree(partial, ignore_errors=True)
            path.unlink()


def _extract(members: tarfile.TarFile, folder: Path) -> None:
    partial = folder.with_suffix(".partial")
    # An instance may have been killed halfway.
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir()
        _write_members(members, partial)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_members(members: tarfile.TarFile, folder: Path) -> None:
    """Not by tarfile's filters, which Debian 12's Python lacks.

    A link may point outside, as a venv's interpreter does. Links are made last, so nothing is written through one.
    """
    links: dict[Path, str] = {}
    for member in members:
        path = _inside(folder, member.name)
        if member.issym():
            links[path] = member.linkname
            continue
        (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
        if member.islnk():
            os.link(_inside(folder, member.linkname), path)
        elif member.isfile() and (content := members.extractfile(member)):
            with path.open("wb") as file:
                shutil.copyfileobj(content, file)
            path.chmod(member.mode & 0o755 | 0o600)
            # Python's bytecode is valid only for a source of the same time.
            os.utime(path, (member.mtime, member.mtime))
        elif not member.isdir():
            raise tarfile.TarError(f"{member.name!r} is not a file, a folder or a link")
    # Folders first, so that a link cannot stand where another link's folder does.
    for path in links:
        path.parent.mkdir(parents=True, exist_ok=True)
    for path, target in links.items():
        path.symlink_to(target)


def _inside(folder: Path, name: str) -> Path:
    if leaves_its_folder(name):
        raise tarfile.TarError(f"{name!r} leads outside the archive")
    return folder / name

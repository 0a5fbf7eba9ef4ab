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
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error) as error:
        reason = "it is not a tar archive" if "could not be opened" in str(error) else error
        raise LoadError(f"cannot unpack {archive} into {cache}: {reason}") from None
    return folder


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
    if os.path.isabs(name) or ".." in Path(name).parts:
        raise tarfile.TarError(f"{name!r} leads outside the archive")
    return folder / name

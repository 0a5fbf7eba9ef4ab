"""Local copies of models. A copy appears whole or not at all, never changes, and shares unchanged files with others.

Each process locks a folder of the cache for itself, and finds its copies there again after a restart:

    <cache>/<namespace>-<role>-<n>.lock
    <cache>/<namespace>-<role>-<n>/<key>/.files.json
                                        /<model>/...
"""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import secrets
import shutil
import sys
import threading
from collections.abc import Iterable, Set
from functools import partial
from pathlib import Path

from ...schemas.errors import LoadError, quoted
from ...schemas.fleet.listing import File, Listing, is_safe_path
from ..logs import log
from ..process import StartError, start_thread
from .folders import user_cache
from .stores import Store, StoreError

FORMAT = 1
_MANIFEST = ".files.json"
_NOT_NEEDED = "nobody needs this copy any more"


class Copies:
    def __init__(self, cache: Path | None, owner: str) -> None:
        """Nothing is made on disk before `open`."""
        self._cache, self._owner = cache and cache.absolute(), owner
        self._root, self._is_open = Path(), False
        self.has_made_any = False
        self._kept: set[Path | str] | None = None

    def open(self) -> "Copies":
        try:
            if not self._is_open:
                cache = self._cache = self._cache or user_cache() / "models"
                cache.mkdir(parents=True, exist_ok=True)
                self._root = next(filter(_claim, (cache / f"{self._owner}-{n}" for n in itertools.count())))
        except OSError as error:
            raise StartError(
                f"--repository-cache: cannot use {self._cache or 'its default'}: {error.strerror}"
            ) from None
        self._is_open = True
        return self

    def find(self, key: str, model: str) -> Path | None:
        """The model's folder in that copy, unless someone has removed files from it."""
        assert self._is_open
        held, folder = _contents(self._root / key), self._root / key / _folder_name(model)
        return folder if held and all(_is_intact(folder / path, file) for (_, path), file in held.items()) else None

    def make(
        self, key: str, store: Store, model: str, files: Listing, stop: threading.Event, largest: int = sys.maxsize
    ) -> Path:
        """Copies a model from a store.

        A file above `largest` bytes is not fetched: a sparse file that is just too large stands in for it.
        """
        self.has_made_any = True
        if folder := self.find(key, model):
            return folder
        if unsafe := next((path for path in files if not is_safe_path(f"{model}/{path}")), None):
            raise LoadError(f"{store.place}/{model} holds {quoted(unsafe)}, which cannot be a file's path")
        scratch, source, self._kept = self._root / f"part-{secrets.token_hex(8)}", f"{store.place}/{model}", None
        files = {path: file if file.size <= largest else File(largest + 1, "") for path, file in files.items()}
        try:
            (folder := scratch / _folder_name(model)).mkdir(parents=True)
            fetched = self._fill(folder, store, model, files, stop)
            if stop.is_set():
                raise StoreError(_NOT_NEEDED)
            (scratch / _MANIFEST).write_text(json.dumps({"format": FORMAT, "source": source, "files": files}))
            shutil.rmtree(self._root / key, ignore_errors=True)
            scratch.rename(self._root / key)
        except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
            raise LoadError(f"{source} has both a file and a folder named {Path(error.filename).name}") from None
        except OSError as error:
            kind = LoadError if error.errno == errno.ENAMETOOLONG else StoreError
            raise kind(f"cannot copy {source} into {self._root}: {error.strerror}") from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        if fetched:
            log.info("fetched a model's files", model=model, files=len(fetched), bytes=sum(fetched))
        return self._root / key / folder.name

    def _fill(self, folder: Path, store: Store, model: str, files: Listing, stop: threading.Event) -> list[int]:
        """Puts the files in `folder`, and returns the sizes of those that had to be fetched."""
        fetched = []
        at_hand = {
            (path, file): copy / folder.name / path
            for copy in self._root.iterdir()
            for (source, path), file in _contents(copy).items()
            if source == f"{store.place}/{model}"
        }
        for path, file in files.items():
            target = folder / path
            (target if path.endswith("/") else target.parent).mkdir(parents=True, exist_ok=True)
            if path.endswith("/") or _link(at_hand.get((path, file)), target, file):
                continue
            is_fetched = bool(file.size and file.tag)
            with target.open("xb") as copy:
                for chunk in store.read(model, path, file) if is_fetched else ():
                    if stop.is_set():
                        raise StoreError(_NOT_NEEDED)
                    copy.write(chunk)
                if not is_fetched:
                    copy.truncate(file.size)
            # A store does not say which files are programs.
            target.chmod(0o755)
            fetched += [file.size] if is_fetched else []
        return fetched

    def keep_only(self, folders: Iterable[Path], digests: Set[str] = frozenset()) -> None:
        """Removes the copies that none of `folders` is in, and whose keys start with none of `digests`.

        Do not call it while a needed copy is being made.
        """
        kept: set[Path | str] = {*(folder.parent for folder in folders), *digests}
        if kept == self._kept or not self._is_open:
            return
        self._kept = kept
        # What cannot be removed now, for want of a descriptor or a thread, goes at the next change.
        with contextlib.suppress(OSError, RuntimeError):
            for copy in [c for c in self._root.iterdir() if kept.isdisjoint((c, c.name.partition("-")[0]))]:
                gone = copy.rename(self._root / f"gone-{secrets.token_hex(8)}")
                start_thread("remove a copy", partial(shutil.rmtree, gone, ignore_errors=True))


def _folder_name(model: str) -> str:
    """A name from the Hugging Face hub has a slash."""
    return model.replace("/", "~2F")


def _claim(folder: Path) -> bool:
    """Locks a cache folder for this process, which may then empty it. One without a lock file is not ours.

    The lock is not on the folder itself, since NFS would keep that from other hosts.
    """
    lock = folder.with_name(f"{folder.name}.lock")
    if os.path.lexists(folder) and not os.access(lock, os.W_OK):
        return False
    descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        # Held until this process ends.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return False
    folder.mkdir(mode=0o700, exist_ok=True)
    return True


def _contents(copy: Path) -> dict[tuple[str, str], File]:
    """The files of a copy, by source and path. Empty for what is not a whole copy."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((copy / _MANIFEST).read_bytes())
        if manifest["format"] == FORMAT:
            return {(manifest["source"], path): File(*file) for path, file in manifest["files"].items()}
    return {}


def _is_intact(path: Path, file: File) -> bool:
    with contextlib.suppress(OSError):
        return path.is_dir() or path.stat().st_size == file.size
    return False


def _link(earlier: Path | None, target: Path, file: File) -> bool:
    with contextlib.suppress(OSError):
        if earlier and _is_intact(earlier, file):
            target.hardlink_to(earlier)
            return True
    return False

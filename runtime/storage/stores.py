"""A model repository as a place to list and read files, whether a folder or a bucket. Every call blocks."""

import asyncio
import concurrent.futures
import os
import stat
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol, TypeVar

from ...schemas.fleet.listing import FOLDER, File, Listing

T = TypeVar("T")

CHUNK_BYTES = 4 << 20


class StoreError(Exception):
    """A repository cannot be read just now."""

    def __init__(self, message: str, *, is_refusal: bool = False) -> None:
        super().__init__(message)
        # The store answered, and said no.
        self.is_refusal = is_refusal


class Store(Protocol):
    # For messages.
    place: str

    def folders(self) -> list[str]: ...
    def files(self, model: str) -> Listing:
        """Lists a model's files. Empty if there is no such model."""
        ...

    def read(self, model: str, path: str, file: File) -> Iterator[bytes]:
        """Yields a file's bytes. Raises StoreError if the file is no longer as it was listed."""
        ...


class Folder:
    def __init__(self, root: Path) -> None:
        self.root, self.place = root, str(root)

    def folders(self) -> list[str]:
        try:
            return [path.name for path in self.root.iterdir() if path.is_dir()]
        except OSError as error:
            raise StoreError(f"cannot read {self.root}: {error.strerror}", is_refusal=True) from None

    def files(self, model: str) -> Listing:
        try:
            return dict(_walk(self.root / model, "", ())) if (self.root / model).is_dir() else {}
        except OSError as error:
            is_refusal = isinstance(error, PermissionError)
            raise StoreError(f"cannot read {error.filename}: {error.strerror}", is_refusal=is_refusal) from None

    def read(self, model: str, path: str, file: File) -> Iterator[bytes]:
        try:
            with (self.root / model / path).open("rb") as source:
                while chunk := source.read(CHUNK_BYTES):
                    yield chunk
                if _file_of(os.fstat(source.fileno())) != file:
                    raise StoreError(f"{self.root / model / path} changed while it was being copied")
        except OSError as error:
            raise StoreError(f"cannot read {self.root / model / path}: {error.strerror}") from None


def _file_of(status: os.stat_result) -> File:
    # Copying tools can keep the first of these times, and never the second.
    return File(status.st_size, f"file:{status.st_mtime_ns}:{status.st_ctime_ns}")


def _walk(folder: Path, prefix: str, parents: tuple[Path, ...]) -> Iterator[tuple[str, File]]:
    """Lists a folder recursively. It follows links, except round a loop."""
    if (real := folder.resolve()) in parents:
        return
    for path in folder.iterdir():
        try:
            status = path.stat()
        except OSError:
            # A link that leads nowhere, or a file that has just gone.
            continue
        if stat.S_ISREG(status.st_mode):
            yield prefix + path.name, _file_of(status)
        elif stat.S_ISDIR(status.st_mode) and path.name != "__pycache__":
            yield f"{prefix}{path.name}/", FOLDER
            if os.access(path, os.R_OK):
                yield from _walk(path, f"{prefix}{path.name}/", (*parents, real))


async def in_thread(work: Callable[[threading.Event], T]) -> T:
    """Runs `work` in a daemon thread, which never holds up the exit. Its event is set once nobody waits for it."""
    outcome, stop = concurrent.futures.Future[T](), threading.Event()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work(stop))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return await asyncio.wrap_future(outcome)
    finally:
        stop.set()

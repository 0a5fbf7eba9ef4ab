"""The results so far, in `OUT.checkpoint`. The output is made from it at the end, so it is whole or absent.

The file is only appended to, so any whole lines at its start are a valid checkpoint. Its lines are JSON:

    {"inferfleet": "batch checkpoint", "format": 1, "run": {...}, "token": "..."}
    ["model_version", "1"]           a note, which replaces an earlier one of its name
    {"id": "007", "y": 0.5}          each row's result, in the input's order
"""

import contextlib
import fcntl
import hashlib
import os
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ...runtime.process import StartError
from ...schemas.wire.messages import Body, dump_json
from .columns import ERROR
from .reading import Record, parse_json

FORMAT = 1
_START = b'{"inferfleet":"batch checkpoint",'


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class CheckpointFile:
    """Holds the file's lock while it is open. On leaving its `with`, one that has no results is removed."""

    def __init__(self, output: Path) -> None:
        self.output, self.path = output, output.with_name(f"{output.name}.checkpoint")
        self.done = self.failed = 0
        self.first_failure, self.notes, self._header = "", dict[str, Any](), dict[str, Any]()
        self._file = os.fdopen(os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o666), "a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._load()
        except BaseException as error:
            self._file.close()
            if isinstance(error, BlockingIOError):
                raise StartError(f"another `inferfleet batch` is writing {output}") from None
            raise

    def __enter__(self) -> "CheckpointFile":
        return self

    def __exit__(self, *_: Any) -> None:
        if not self.done:
            self.path.unlink(missing_ok=True)
        # A write that failed has been reported.
        with contextlib.suppress(OSError):
            self._file.close()

    def _load(self) -> None:
        file = self._file
        file.seek(0)
        if not _START.startswith(file.read(len(_START))):
            raise StartError(f"{self.path} is not a checkpoint of this command, and is not overwritten")
        file.seek(end := 0)
        for line in file:
            try:
                entry = parse_json(line if line.endswith(b"\n") else b"")
                if not end:
                    self._header = entry
                    if entry.get("format") != FORMAT:
                        raise StartError(f"{self.path} has format {entry.get('format')}; this release reads {FORMAT}")
                    if type(entry.get("run")) is not dict or not re.fullmatch("[0-9a-f]{16}", str(entry.get("token"))):
                        raise StartError(f"the first line of {self.path} is damaged; delete the file to start again")
                elif line.startswith(b"{"):
                    self._count(entry)
                elif line.startswith(b"["):
                    self.notes.update([entry])
                else:
                    break
            except (ValueError, TypeError):
                # The writer was killed in this line, or its host lost power.
                break
            end += len(line)
        file.truncate(end)

    def begin(self, run: Body) -> None:
        """Starts the file, or checks that it belongs to this run. `run` has what decides the results, by name."""
        if not self.done:
            self._file.truncate(0)
            self._header = {
                "inferfleet": "batch checkpoint",
                "format": FORMAT,
                "run": run,
                "token": secrets.token_hex(8),
            }
            self.notes.clear()
            self._write([self._header])
        elif changed := [name for name, value in run.items() if self._header["run"].get(name) != value]:
            raise StartError(
                f"the first {self.done:,} rows were scored with another {changed[0]}; "
                f"go back to that, or delete {self.path} to start again"
            )

    def note(self, name: str, value: Any) -> None:
        self.notes[name] = value
        self._write([[name, value]])

    def add(self, results: list[Record]) -> None:
        self._write(results)
        for result in results:
            self._count(result)

    def _count(self, result: Record) -> None:
        self.done += 1
        if ERROR in result:
            self.failed += 1
            self.first_failure = self.first_failure or f"row {self.done}: {result[ERROR]}"

    def _write(self, entries: list[Any]) -> None:
        self._file.write(b"\n".join([*map(dump_json, entries), b""]))
        self._file.flush()

    def lines(self) -> Iterator[bytes]:
        """Each result so far, as a line of JSON."""
        with self.path.open("rb") as file:
            file.readline()
            yield from (line for line in file if line.startswith(b"{"))

    def is_published(self) -> bool:
        """Whether an earlier run was ended just after it made the output. Any other file of that name is an error."""
        if not os.path.lexists(self.output):
            return False
        if (
            "output" not in self.notes
            or not self.output.is_file()
            or digest_of_file(self.output) != self.notes["output"]
        ):
            raise StartError(f"{self.output} exists, and is not overwritten; remove it, or name another output")
        return True

    def publish(self, write: Callable[[BinaryIO], None]) -> None:
        """Makes the output, and removes the checkpoint."""
        if not self.is_published():
            # What a killed run left under this name is replaced.
            draft = self.path.with_name(f".inferfleet-{self._header['token']}")
            try:
                draft.unlink(missing_ok=True)
                with draft.open("xb") as file:
                    write(file)
                    file.flush()
                    os.fsync(file.fileno())
                self.note("output", digest_of_file(draft))
                if not self.is_published():
                    draft.rename(self.output)
            finally:
                draft.unlink(missing_ok=True)
        self.path.unlink()

"""Reads the file of API keys at the start, and again when it has changed.

A file that is being written can look whole, with a key cut short or its limits missing. So a change counts only once
the file has been left alone for a while, and for longer if its last line has no end.
"""

import asyncio
import os
import stat
import time
from collections.abc import Callable, Mapping
from math import inf
from pathlib import Path

from ..runtime.logs import log
from ..runtime.process import StartError
from ..runtime.secret_files import read_secret_file
from .grants import Grant
from .keys_format import KeysError, parse_keys

_LOOK_SECONDS = 1.0
_QUIET_SECONDS, _QUIET_SECONDS_IF_UNENDED = 0.3, 5.0


class KeysFile:
    """The last good keys of a file, together with those of the variables. Without a file they never change."""

    def __init__(self, path: Path | None, environment: Mapping[str, str] = os.environ) -> None:
        self._path, self._environment = path and Path(os.path.expanduser(path)), environment
        self._stamp, self._changed_at = self._take_stamp(), inf
        self._fault = ""
        try:
            self.text = self._read() if path else ""
            self.grants = parse_keys(self.text if path else None, environment)
        except KeysError as error:
            raise StartError(str(error)) from None

    async def follow(self, on_change: Callable[[dict[str, Grant]], object]) -> None:
        """Reports each change, for ever. It returns at once where there is no file, or only a pipe."""
        if self._stamp is None:
            return
        while True:
            await asyncio.sleep(_LOOK_SECONDS if self._changed_at == inf else _QUIET_SECONDS)
            try:
                # A network file system can block.
                if await asyncio.to_thread(self.refresh, time.monotonic()):
                    on_change(self.grants)
            except KeysError as error:
                log.error("cannot use the changed API keys; the last good ones stay", reason=str(error))

    def refresh(self, now: float) -> bool:
        """Takes in a change that has settled, and says whether it did. Raises `KeysError` once for each fault."""
        if self._has_moved(now) or now < self._changed_at + _QUIET_SECONDS:
            return False
        try:
            text = self._read()
            is_unended = not text.endswith("\n") and now < self._changed_at + _QUIET_SECONDS_IF_UNENDED
            if self._has_moved(now) or is_unended:
                return False
            self._refuse_if_cut(text)
            grants = parse_keys(text, self._environment)
        except KeysError as error:
            is_known, self._fault, self._changed_at = self._fault == str(error), str(error), inf
            if is_known:
                return False
            raise
        self.text, self.grants, self._fault, self._changed_at = text, grants, "", inf
        return True

    def _has_moved(self, now: float) -> bool:
        if (stamp := self._take_stamp()) == self._stamp:
            return False
        self._stamp, self._changed_at = stamp, now
        return True

    def _take_stamp(self) -> tuple[int, ...] | None:
        """What any write, rename or swap of a link changes. None where there is no regular file."""
        try:
            found = self._path and self._path.stat()
        except OSError:
            return None
        if not (found and stat.S_ISREG(found.st_mode)):
            return None
        return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns

    def _read(self) -> str:
        assert self._path
        try:
            # A comment may be in any encoding.
            return read_secret_file(self._path, "--api-keys", "replace")
        except StartError as error:
            raise KeysError(str(error)) from None

    def _refuse_if_cut(self, text: str) -> None:
        last, known = text.rpartition("\n")[2], self.text.split("\n")
        if last.strip() and last not in known and any(line.startswith(last) for line in known):
            raise KeysError("--api-keys: the last line looks cut off. If it is whole, end it with a line break")

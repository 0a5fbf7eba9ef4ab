"""Ends the processes that a model has started, once its instance or its worker has ended, however that was.

Each instance leads a process group, and has a mark in its environment. Its descendants inherit both, so one that
leaves the group, as a daemon does, is still found by the mark. A parent-death signal would miss grandchildren, and
would kill a child as soon as the thread that started it ended.

A worker that is killed can do nothing, so the work is done by a small process beside it, which runs this file as a
script. It reads the lines `watch MARK GROUP` and `end MARK GROUP`, and ends all that is left when its input closes.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
import time

MARK_VARIABLE = "_INFERFLEET_INSTANCE"
# Between SIGTERM and SIGKILL. The resource tracker of multiprocessing removes its shared memory in this time.
_GRACE_SECONDS = 1.0
# A search for marks reads every process's environment, so instances that end within this time share one.
_SEARCH_SECONDS = 0.25
# The shell leaves at once, so the guardian is no child of the worker, and killing the worker's tree spares it.
_DETACHED = ["/bin/sh", "-c", 'exec 3<&0; "$@" <&3 3<&- &', "inferfleet-guardian"]


class Guardian:
    """The worker's handle on the guardian process."""

    def __init__(self) -> None:
        self._pipe: int | None = None
        self._groups: dict[str, int] = {}
        self._unsent: list[str] = []

    def start(self) -> None:
        """Starts the guardian unless it is running. Raises OSError or SubprocessError where it cannot."""
        if self._pipe is not None:
            (poller := select.poll()).register(self._pipe, select.POLLERR)
            if not poller.poll(0):
                return
            os.close(self._pipe)
            self._pipe = None
        theirs, ours = os.pipe()
        try:
            subprocess.run(
                [*_DETACHED, sys.executable, "-I", "-S", __file__],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                check=True,
            )
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        os.set_blocking(ours, False)
        self._pipe = ours
        self._unsent += [f"watch {mark} {group}\n" for mark, group in self._groups.items()]

    def watch(self, mark: str, group: int) -> None:
        self._groups[mark] = group
        self._unsent.append(f"watch {mark} {group}\n")
        self.check()

    def end(self, mark: str) -> None:
        self._unsent.append(f"end {mark} {self._groups.pop(mark)}\n")
        self.check()

    def check(self) -> None:
        """Replaces a guardian that has died, and sends what is unsent. What fails is left for the next call."""
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            if self._groups or self._unsent:
                self.start()
            while self._unsent and self._pipe is not None:
                os.write(self._pipe, self._unsent[0].encode())
                del self._unsent[0]


def _marked_groups(marks: set[bytes]) -> set[int]:
    groups = set[int]()
    for pid in filter(str.isdecimal, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as variables:
            if not marks.isdisjoint(variables.read().split(b"\0")):
                groups.add(os.getpgid(int(pid)))
    return groups


def _signal(groups: set[int], number: int) -> set[int]:
    """Signals process groups, and returns those that still had a member."""
    reached = set[int]()
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, number)
            reached.add(group)
    return reached


def _end(instances: dict[str, int]) -> None:
    marks = {f"{MARK_VARIABLE}={mark}".encode() for mark in instances}
    if not marks or not (groups := _signal({*instances.values(), *_marked_groups(marks)}, signal.SIGTERM)):
        return
    time.sleep(_GRACE_SECONDS)
    killed = set[int]()
    # One of them may start another at the last moment.
    while groups := (groups | _marked_groups(marks)) - killed:
        _signal(groups, signal.SIGKILL)
        killed |= groups


def _end_soon(ended: dict[str, int]) -> None:
    time.sleep(_SEARCH_SECONDS - time.monotonic() % _SEARCH_SECONDS)
    # Other threads wake with this one, and take from the same dictionary.
    _end({mark: group for mark in list(ended) if (group := ended.pop(mark, 0))})


def _guard() -> None:
    instances: dict[str, int] = {}
    ended: dict[str, int] = {}
    for verb, mark, group in map(str.split, sys.stdin):
        instances[mark] = int(group)
        if verb == "end":
            ended[mark] = instances.pop(mark)
            try:
                threading.Thread(target=_end_soon, args=[ended]).start()
            except RuntimeError:
                # The model's processes may be what has used up the host's.
                _end_soon(ended)
    _end(instances)


if __name__ == "__main__":
    _guard()

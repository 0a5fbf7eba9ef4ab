"""Keeps one instance's process running: starts it, hears its reports, and restarts it with back-off."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from typing import Any, Protocol

from ..runtime import stats
from ..runtime.logs import log
from ..runtime.process import Child, describe_exit, spawn, wait_for_event
from ..runtime.vitals import Vitals
from ..schemas.catalog import InstanceReport, State
from ..schemas.config import Config
from ..schemas.sequences import has_sequences
from .cuda.faults import LOST_GPU_STATUS
from .health import Health
from .launch import Launch
from .ledger import BUSY_SINCE, CAPACITY, Holdings, Ledger

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 10.0
_STEADY_SECONDS = 10.0
_TRIES_TO_FIRST_LOAD = 3
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")


class Owner(Protocol):
    def instance_changed(self) -> None: ...
    async def instance_loaded(self, launch: Launch, config: Config) -> None: ...
    def instance_starting(self, launch: Launch) -> None: ...
    def instance_called(self, model: str) -> None: ...
    def instance_ended(self, keeper: "Keeper", holdings: Holdings, cause: str) -> None: ...
    def instance_sampled(self, launch: Launch, pid: int, vitals: Vitals, notes: dict[str, Any]) -> None: ...
    def briefing(self, launch: Launch) -> dict[str, Any]: ...


def tell(writer: asyncio.StreamWriter, message: dict[str, Any]) -> None:
    """A dead instance's socket can close before its exit is heard, and uvloop then raises on a write."""
    if not writer.is_closing():
        writer.write(json.dumps(message).encode() + b"\n")


class Keeper:
    def __init__(self, launch: Launch, owner: Owner, hang_seconds: float) -> None:
        self.launch = launch
        self.ledger = Ledger.create()
        self.report = InstanceReport(launch.name, launch.spec.name, launch.version, State.LOADING, digest=launch.digest)
        # The models that it has called.
        self.callees: set[str] = set()
        # Its process's vitals so far.
        self.totals: dict[str, float] = {}
        self._owner = owner
        self._log = log.bind(model=launch.spec.name, instance=launch.name)
        self._health = Health(self.ledger, hang_seconds)
        self._child: Child | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._briefed: dict[str, Any] | None = None
        self._has_served = self._is_loaded = False
        self._last_trouble = self._killed_for = self._conflict = ""
        self._config: Config = {}
        self._stopping = asyncio.Event()
        self._task = spawn(self._keep())

    def brief(self) -> None:
        """Tell a loaded instance what has changed in the fleet."""
        if not self._writer:
            return
        briefing = self._owner.briefing(self.launch)
        if (conflict := briefing.pop("conflict", "")) != self._conflict and not self._stopping.is_set():
            self._follow_conflict(conflict)
            return
        briefing["is_paused"] |= self.report.state == State.TRIPPED or bool(conflict)
        if briefing != self._briefed:
            self._briefed = briefing
            tell(self._writer, briefing)

    def _follow_conflict(self, conflict: str) -> None:
        """It stays loaded, so that it takes over once the other model has gone, as at the end of a rolling update."""
        self._conflict = conflict
        if conflict:
            self._log.error("two different models have one name", reason=conflict)
        else:
            spawn(self._owner.instance_loaded(self.launch, self._config))
        if self._is_loaded:
            self._update_state()
            self._owner.instance_changed()
        self.brief()

    def drain(self) -> None:
        self.brief()
        self._stopping.set()
        self.report.state = State.DRAINING if self.report.state == State.READY else State.ABSENT
        self.report.error = ""
        if self._child:
            self._child.terminate()

    def kill_after(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, lambda: self._child and self._child.kill())
        self._task.add_done_callback(lambda _: timer.cancel())

    async def wait(self) -> None:
        await self._task

    def check(self, now: float) -> bool:
        """Called each second. Returns whether its report has changed."""
        if self._child and (problem := self._health.reason_to_kill(self._child.pid, now)):
            self._killed_for = problem
            self._child.kill()
        if self._stopping.is_set() or not self._has_served:
            return False
        self._health.count(now)
        before = (self.report.state, self.report.capacity)
        capacity = self.ledger.vitals[CAPACITY]
        if abs(capacity - self.report.capacity) > capacity / 10:
            self.report.capacity = capacity
        self._update_state()
        return (self.report.state, self.report.capacity) != before

    def _update_state(self) -> None:
        breaker, was_tripped = self._health.breaker, self.report.state == State.TRIPPED
        # An instance that holds sequences would lose them by pausing.
        is_paused = breaker.is_open(time.monotonic()) and not has_sequences(self.launch.spec.config)
        if self._conflict and self._is_loaded:
            self.report.state, self.report.error = State.FAILED, self._conflict
        elif is_paused if self._is_loaded else breaker.has_tripped:
            self.report.state, self.report.error = State.TRIPPED, self._last_trouble or "it raises for every request"
            if not was_tripped and self._health.throttle.allows("tripped"):
                self._log.error("the model keeps failing, so its breaker is open", reason=self.report.error)
        else:
            self.report.state = State.READY if self._is_loaded else State.LOADING
            self.report.error = "" if self._is_loaded else self._last_trouble
        if self._is_loaded and not breaker.is_failing:
            self._last_trouble = ""
        self.brief()

    async def _keep(self) -> None:
        pause, tries = _FIRST_PAUSE_SECONDS, 0
        while not self._stopping.is_set():
            started, served_before = time.monotonic(), self.ledger.stats.row[stats.SUCCESSES]
            self._owner.instance_starting(self.launch)
            load_error, cause = await self._run_once()
            was_loaded, self._is_loaded, self._child, tries = self._is_loaded, False, None, tries + 1
            cause, self._killed_for = self._killed_for or cause, ""
            holdings = self.ledger.read()
            self.ledger.write(Holdings([], [], []))
            self.ledger.vitals[BUSY_SINCE] = 0
            if self._stopping.is_set():
                self.report.state = State.ABSENT
                self._owner.instance_ended(self, Holdings([], holdings.everything, []), cause)
                return
            if not self._has_served and (load_error or tries == _TRIES_TO_FIRST_LOAD):
                self.report.state, self.report.identity = State.FAILED, ""
                self.report.error = load_error or f"its process ended with {cause} while loading"
                self._owner.instance_changed()
                self._log.error("model failed to load", reason=self.report.error)
                return
            # A model that has served may fail to load for a passing reason, so its requests keep waiting.
            self._last_trouble = load_error or f"restarting after {cause}"
            self._health.note_death(was_loaded)
            self.ledger.stats.row[stats.RESTARTS] += 1
            # Announced together with the suspects, so that no router moves one before it is known.
            self._update_state()
            self._owner.instance_ended(self, holdings, cause)
            made_progress = self.ledger.stats.row[stats.SUCCESSES] > served_before or holdings.running
            if was_loaded and (made_progress or time.monotonic() - started > _STEADY_SECONDS):
                pause = _FIRST_PAUSE_SECONDS
            self._log.warning("instance died", reason=load_error or cause, restart_in_seconds=pause)
            await wait_for_event(self._stopping, pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _run_once(self) -> tuple[str, str]:
        """Returns the load error, if there was one, and how the process ended."""
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = (theirs.fileno(), self.ledger.descriptor)
            threads = dict.fromkeys(_THREAD_VARIABLES, str(self.launch.threads))
            self._child = child = Child(
                [sys.executable, "-P", "-u", "-m", __package__ or "", *map(str, descriptors)],
                pass_fds=descriptors,
                env={**threads, **os.environ},
                stdin=subprocess.DEVNULL,
            )
        reader, writer = await asyncio.open_connection(sock=ours, limit=1 << 24)
        tell(writer, self.launch.as_fields())
        listening = spawn(self._listen(reader, writer))
        status = await child.wait()
        self._writer = self._briefed = None
        # Its last words may be unread, and a process that it forked may keep the socket open.
        done, _ = await asyncio.wait([listening], timeout=0.05)
        listening.cancel()
        writer.close()
        cause = "a CUDA error" if status == LOST_GPU_STATUS else describe_exit(status)
        return listening.result() if done else "", cause

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> str:
        with contextlib.suppress(ConnectionError):
            while line := await reader.readline():
                message = json.loads(line)
                if "error" in message:
                    return message["error"][:4096].encode(errors="replace").decode()
                if "config" in message:
                    self._writer, self._config = writer, message["config"]
                    if message["identity"] != self.report.identity:
                        self.report.identity, self.report.identified_at = message["identity"], time.time()
                    self.brief()
                    if not self._conflict:
                        await self._owner.instance_loaded(self.launch, self._config)
                elif "calls" in message:
                    self.callees.add(message["calls"])
                    self._owner.instance_called(message["calls"])
                elif "totals" in message:
                    self.totals = message["totals"]
                    if "vitals" in message and self._child:
                        vitals = Vitals(*message["vitals"])
                        self._owner.instance_sampled(self.launch, self._child.pid, vitals, message["notes"])
                else:
                    self._hear_ready(**message["ready"])
        return ""

    def _hear_ready(self, address: str = "", slots: int = 0, probe: str = "") -> None:
        self._has_served = self._is_loaded = True
        self.report.address, self.report.slots, self.report.probe = address, slots, probe
        if not self._stopping.is_set():
            self._update_state()
            self._owner.instance_changed()
            self._log.info("instance is ready", pid=self._child and self._child.pid, threads=self.launch.threads)
        elif self._child:
            # While it loaded, a handler of the model's own may have taken the signal.
            self._child.terminate()

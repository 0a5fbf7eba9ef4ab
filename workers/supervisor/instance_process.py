"""Keeps one instance's process running: starts it, hears its reports, and restarts it with back-off."""

import asyncio
import contextlib
import dataclasses
import json
import os
import socket
import time
from collections.abc import Callable
from math import inf
from typing import Any, Protocol

from ...runtime.logs import Throttle, log
from ...runtime.process import SPAWN_ERRORS, Child, cancel, describe_exit, spawn, unless_stopped, wait_for_event
from ...runtime.telemetry import stats
from ...runtime.telemetry.vitals import Vitals
from ...scheduler.policy.breaker import Breaker
from ...schemas.config.model_config import Config
from ...schemas.fleet.catalog import InstanceReport, State
from ..cuda.faults import LOST_GPU_STATUS
from ..launch import Launch
from ..ledger import BUSY_SINCE, CAPACITY, NO_LEDGER, OWN_SEQUENCES, REPLACED_STATUS, Holdings, Ledger
from .health import Health, TimeLimits
from .launcher import Launcher, instance_variables
from .replaced_files import FilesReplaced

_EXIT_CAUSES = {LOST_GPU_STATUS: "a CUDA error", REPLACED_STATUS: "failures that a fresh process may not have"}
_TRIES_TO_FIRST_LOAD = 3


class Owner(Protocol):
    def instance_changed(self) -> None: ...
    async def instance_loaded(self, launch: Launch, config: Config | None) -> None: ...
    async def check_files(self, launch: Launch) -> None: ...
    def instance_starting(self, launch: Launch) -> None: ...
    def instance_called(self, model: str) -> None: ...
    def instance_wants_turn(self, instance: "InstanceProcess", wants_turn: bool) -> None: ...
    def instance_ended(self, instance: "InstanceProcess", holdings: Holdings, cause: str) -> None: ...
    def instance_sampled(self, launch: Launch, pid: int, vitals: Vitals, notes: dict[str, Any]) -> None: ...
    def instance_metered(self, launch: Launch, usage: dict[str, list[Any]]) -> None: ...
    def briefing(self, launch: Launch) -> dict[str, Any]: ...


def tell(writer: asyncio.StreamWriter, message: dict[str, Any] | int) -> None:
    """Sends an instance a message, unless its socket has closed. uvloop raises on such a write."""
    if not writer.is_closing():
        writer.write(json.dumps(message).encode() + b"\n")


class InstanceProcess:
    def __init__(
        self, launch: Launch, owner: Owner, launcher: Launcher, limits: TimeLimits, refusal: str, has_served: bool
    ) -> None:
        """With a `refusal`, it fails to load for that reason, and starts no process.

        `has_served` says that an earlier instance of this version has, so that a failed load is tried again.
        """
        self.launch = launch
        self.ledger = NO_LEDGER
        self.report = InstanceReport(launch.name, launch.spec.name, launch.version, State.LOADING, digest=launch.digest)
        # The models that it has called.
        self.callees: set[str] = set()
        # Those that it has called in its present turn under the rate limiter.
        self.called_in_turn: set[str] = set()
        # Whether it starts no process, because its version's files have been replaced.
        self.lacks_files = False
        # Its process's vitals so far.
        self.totals: dict[str, float] = {}
        self._owner, self._launcher, self._limits = owner, launcher, limits
        self._log = log.bind(model=launch.spec.name, instance=launch.name)
        self._health, self._breaker, self._throttle = Health(limits.hang_seconds), Breaker(), Throttle(60)
        self._child: Child | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._briefed: dict[str, Any] | None = None
        self._has_served = has_served
        # Of the current process: when its model must have loaded, and when it became ready.
        self._load_by = inf
        self._loaded_at: float | None = None
        self._last_trouble = self._killed_for = self._load_error = self._conflict = ""
        self._config: Config = {}
        # The rate limiter's turn that the process has asked for, and since when it has had it.
        self._turn, self._turn_since = 0, 0.0
        self._stopping = asyncio.Event()
        self._task = spawn(self._fail(refusal) if refusal else self._keep())

    @property
    def pid(self) -> int:
        """0 while it has no process."""
        return self._child.pid if self._child else 0

    def brief(self) -> None:
        """Tell a loaded instance what has changed in the fleet."""
        if not self._writer:
            return
        briefing = self._owner.briefing(self.launch)
        if (conflict := briefing.pop("conflict", "")) != self._conflict and not self._stopping.is_set():
            self._follow_conflict(conflict)
            return
        briefing["is_paused"] |= bool(conflict)
        if briefing != self._briefed:
            self._briefed = briefing
            tell(self._writer, briefing)

    def _follow_conflict(self, conflict: str) -> None:
        """Notes that another model has this one's name, or no longer.

        The instance stays loaded, so that it takes over once the other has gone, as at the end of a rolling update.
        """
        self._conflict = conflict
        if conflict:
            self._log.error("two different models have one name", reason=conflict)
        else:
            spawn(self._owner.instance_loaded(self.launch, self._config))
        if self._loaded_at is not None:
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

    def kill(self) -> None:
        if self._child:
            self._child.kill()

    def kill_after(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, self.kill)
        self._task.add_done_callback(lambda _: timer.cancel())

    def grant_turn(self) -> None:
        self._turn_since = time.monotonic()
        if self._writer:
            tell(self._writer, self._turn)

    def _want_turn(self, number: int) -> None:
        self._turn, self._turn_since, self.called_in_turn = number, 0.0, set()
        self._owner.instance_wants_turn(self, bool(number))

    def when_done(self, callback: Callable[["InstanceProcess"], None]) -> None:
        """Calls back once it has been drained, or has failed for good."""
        self._task.add_done_callback(lambda _: callback(self))

    async def wait(self) -> None:
        await self._task

    def check(self, now: float) -> bool:
        """Checks the process's health, once a second. Returns whether its report has changed."""
        if self._child:
            # A turn counts as a call of the model, since others wait for it even if the process never uses it.
            busy_since = self.ledger.vitals[BUSY_SINCE] or self._turn_since
            self._killed_for = self._killed_for or self._health.reason_to_kill(self._child.pid, busy_since, now)
            if now > self._load_by:
                self._killed_for = self._load_error = self._limits.load_failure
            if self._killed_for:
                self._child.kill()
        capacity = self.ledger.vitals[CAPACITY]
        if has_changed := not self._stopping.is_set() and abs(capacity - self.report.capacity) > capacity / 10:
            self.report.capacity = capacity
        return has_changed

    def _update_state(self) -> None:
        if self._loaded_at is not None:
            self.report.state, self.report.error = State.FAILED if self._conflict else State.READY, self._conflict
        else:
            state = State.TRIPPED if self._breaker.is_open else State.LOADING
            if state is State.TRIPPED and self.report.state != state and self._throttle.allows(state):
                self._log.error("the model keeps failing, so its breaker is open", reason=self._last_trouble)
            self.report.state, self.report.error = state, self._last_trouble
        self.brief()

    async def _keep(self) -> None:
        tries = 0
        while not self._stopping.is_set():
            started, counted_before = time.monotonic(), sum(self.ledger.stats.row)
            try:
                process = await self._start_process()
            except FilesReplaced as error:
                await self._wait_for_files(error)
                continue
            except SPAWN_ERRORS as error:
                await self._wait_after_failed_start(started, error)
                continue
            if not process:
                return
            cause = await self._follow_process(*process)
            loaded_at, load_error, self._loaded_at, tries = self._loaded_at, self._load_error, None, tries + 1
            holdings = self.ledger.read()
            # A request that was cancelled as it ran is in no holdings, and only requests move the counters.
            has_counted = sum(self.ledger.stats.row) != counted_before
            ran = bool(holdings.everything or self.ledger.vitals[BUSY_SINCE] or has_counted)
            self.ledger.write(Holdings([], [], []))
            self.ledger.vitals[BUSY_SINCE] = self.ledger.vitals[OWN_SEQUENCES] = 0
            if self._stopping.is_set():
                if self._killed_for:
                    self._log.warning("killed an instance that was stopping", reason=cause)
                self.report.state = State.ABSENT
                self._owner.instance_ended(self, Holdings([], holdings.everything, []), cause)
                return
            if not self._has_served and (load_error or tries == _TRIES_TO_FIRST_LOAD):
                await self._fail(load_error or f"its process ended with {cause} while loading")
                return
            # A model that has served may fail to load for a passing reason, so its requests keep waiting.
            self._last_trouble = load_error or f"restarting after {cause}"
            self._breaker.note_end(started, time.monotonic(), loaded_at=loaded_at, ran_requests=ran)
            self.ledger.stats.row[stats.RESTARTS] += 1
            # Announced together with the quarantined requests, so that no router moves one before it is known.
            self._update_state()
            self._owner.instance_ended(self, holdings, cause)
            self._log.warning("instance died", reason=load_error or cause, restart_in_seconds=self._breaker.pause)
            await wait_for_event(self._stopping, self._breaker.pause)

    async def _fail(self, reason: str) -> None:
        self.report.state, self.report.identity, self.report.error = State.FAILED, "", reason
        self._owner.instance_changed()
        self._log.error("model failed to load", reason=reason)

    async def _wait_for_files(self, error: FilesReplaced) -> None:
        if not self._stopping.is_set() and self.report.error != str(error):
            self.report.state, self.report.error = State.TRIPPED if error.is_refusal else State.LOADING, str(error)
            self.lacks_files = True
            (self._log.error if error.is_refusal else self._log.info)("cannot start the instance", reason=str(error))
            self._owner.instance_changed()
        await wait_for_event(self._stopping, error.pause)

    async def _wait_after_failed_start(self, started: float, error: BaseException) -> None:
        self._last_trouble = f"its worker cannot start a process: {str(error) or type(error).__name__}"
        if self._throttle.allows(self._last_trouble):
            self._log.error("cannot start the instance yet; still trying", reason=self._last_trouble)
        self._breaker.note_end(started, time.monotonic(), loaded_at=None, ran_requests=False)
        self._update_state()
        self._owner.instance_changed()
        await wait_for_event(self._stopping, self._breaker.pause)

    async def _start_process(self) -> tuple[Child, socket.socket, str] | None:
        """Returns the process, the socket to it and its mark. None if it is drained while its template starts."""
        await self._owner.check_files(self.launch)
        if self._stopping.is_set():
            return None
        if self.ledger is NO_LEDGER:
            self.ledger = Ledger.create()
        starting = spawn(self._launcher.start(self.launch, self.ledger.descriptor))
        return starting.result() if await unless_stopped(starting, self._stopping) else None

    async def _follow_process(self, child: Child, control: socket.socket, mark: str) -> str:
        """Handles the process's reports until it ends, and returns how it ended."""
        self._child, self._killed_for, self._load_error = child, "", ""
        self.lacks_files = False
        self._load_by = time.monotonic() + self._limits.load_seconds
        if self._stopping.is_set():
            child.terminate()
        self._owner.instance_starting(self.launch)
        reader, writer = await asyncio.open_connection(sock=control, limit=1 << 24)
        variables = instance_variables(self.launch, mark)
        tell(writer, {"launch": dataclasses.asdict(self.launch), "variables": variables, "worker": os.getpid()})
        listening = spawn(self._listen(reader, writer, child.pid))
        status = await child.wait()
        self._child, self.report.memory = None, {}
        # Its last words may be unread.
        await asyncio.wait([listening], timeout=0.05)
        cancel(listening)
        writer.close()
        self._writer = self._briefed = None
        self._want_turn(0)
        self._launcher.cores.forget(self.ledger)
        return self._killed_for or _EXIT_CAUSES.get(status) or describe_exit(status)

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, pid: int) -> None:
        try:
            await self._hear_messages(reader, writer, pid)
        except Exception as error:
            # A model can write anything there, which must not end the worker and its other models.
            self._log.error("cannot use what the instance said", exc_info=error)
            self._killed_for = f"a message that its worker cannot use ({type(error).__name__})"

    async def _hear_messages(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, pid: int) -> None:
        with contextlib.suppress(ConnectionError):
            # A process that is killed may leave half a line.
            while (line := await reader.readline()).endswith(b"\n"):
                message = json.loads(line)
                if "error" in message:
                    self._load_error = message["error"][:4096].encode(errors="replace").decode()
                    return
                if "config" in message:
                    # From here on it waits only for the brokers.
                    self._writer, self._config, self._load_by = writer, message["config"], inf
                    if message["identity"] != self.report.identity:
                        self.report.identity, self.report.identified_at = message["identity"], time.time()
                    self.brief()
                    await self._owner.instance_loaded(self.launch, None if self._conflict else self._config)
                elif "wants_turn" in message:
                    self._want_turn(int(message["wants_turn"]))
                elif "waits_for" in message:
                    self.called_in_turn.add(message["waits_for"])
                    self._owner.instance_called(message["waits_for"])
                elif "calls" in message:
                    self.callees.add(message["calls"])
                    self._owner.instance_called(message["calls"])
                elif "usage" in message:
                    self._owner.instance_metered(self.launch, message["usage"])
                elif "totals" in message:
                    self.totals = message["totals"]
                    if "vitals" in message:
                        vitals = Vitals(*message["vitals"])
                        self._launcher.cores.note(self.ledger, vitals)
                        self._owner.instance_sampled(self.launch, pid, vitals, message["notes"])
                else:
                    self._hear_ready(**message["ready"])

    def _hear_ready(self, address: str = "", slots: int = 0, probe: str = "") -> None:
        self._has_served, self._loaded_at = True, time.monotonic()
        self.report.address, self.report.slots, self.report.probe = address, slots, probe
        if not self._stopping.is_set():
            self._update_state()
            self._owner.instance_changed()
            self._log.info("instance is ready", pid=self.pid, threads=self.launch.threads)
        elif self._child:
            # While it loaded, a handler of the model's own may have taken the signal.
            self._child.terminate()

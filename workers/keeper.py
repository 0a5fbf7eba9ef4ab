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
from ..schemas.catalog import InstanceReport, State
from ..schemas.config import Config
from .launch import Launch
from .ledger import Holdings, Ledger

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 10.0
_STEADY_SECONDS = 10.0
_TRIES_TO_FIRST_LOAD = 3
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")


class Owner(Protocol):
    def instance_changed(self) -> None: ...
    async def instance_loaded(self, launch: Launch, config: Config) -> None: ...
    def instance_ended(self, keeper: "Keeper", holdings: Holdings, cause: str) -> None: ...
    def briefing(self, launch: Launch) -> dict[str, Any]: ...


class Keeper:
    def __init__(self, launch: Launch, owner: Owner) -> None:
        self.launch = launch
        self.ledger = Ledger.create()
        self.report = InstanceReport(launch.name, launch.spec.name, launch.version, State.LOADING)
        self._owner = owner
        self._log = log.bind(model=launch.spec.name, instance=launch.name)
        self._child: Child | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._briefed: dict[str, Any] | None = None
        self._has_served = False
        self._stopping = asyncio.Event()
        self._task = spawn(self._keep())

    def brief(self) -> None:
        """Tell a loaded instance what has changed in the fleet."""
        if self._writer and (briefing := self._owner.briefing(self.launch)) != self._briefed:
            self._briefed = briefing
            self._writer.write(json.dumps(briefing).encode() + b"\n")

    async def stop(self, patience: float) -> None:
        self._stopping.set()
        if self._child:
            await self._child.stop(patience)
        await self._task
        self.ledger.close()

    async def _keep(self) -> None:
        pause, tries = _FIRST_PAUSE_SECONDS, 0
        while not self._stopping.is_set():
            started, served_before = time.monotonic(), self.ledger.stats.row[stats.SUCCESSES]
            load_error, cause = await self._run_once()
            was_ready, tries = self.report.state == State.READY, tries + 1
            holdings = self.ledger.read()
            self.ledger.write(Holdings([], [], []))
            if self._stopping.is_set():
                self.report.state = State.ABSENT
                self._owner.instance_ended(self, Holdings([], holdings.everything, []), cause)
                return
            if not self._has_served and (load_error or tries == _TRIES_TO_FIRST_LOAD):
                self._set_state(State.FAILED, load_error or f"its process ended with {cause} while loading")
                self._log.error("model failed to load", reason=self.report.error)
                return
            # A model that has served may fail to load for a passing reason, so its requests keep waiting.
            # Announced together with the suspects, so that no router moves one before it is known.
            self.report.state, self.report.error = State.LOADING, load_error or f"restarting after {cause}"
            self.ledger.stats.row[stats.RESTARTS] += 1
            self._owner.instance_ended(self, holdings, cause)
            made_progress = self.ledger.stats.row[stats.SUCCESSES] > served_before or holdings.running
            if was_ready and (made_progress or time.monotonic() - started > _STEADY_SECONDS):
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
        writer.write(json.dumps(self.launch.as_fields()).encode() + b"\n")
        listening = asyncio.ensure_future(self._listen(reader, writer))
        status = await child.wait()
        self._writer = self._briefed = None
        # Its last words may be unread, and a process that it forked may keep the socket open.
        done, _ = await asyncio.wait([listening], timeout=0.05)
        listening.cancel()
        writer.close()
        return listening.result() if done else "", describe_exit(status)

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> str:
        with contextlib.suppress(ConnectionError):
            while line := await reader.readline():
                message = json.loads(line)
                if "error" in message:
                    return message["error"][:4096].encode(errors="replace").decode()
                if "config" in message:
                    self._writer = writer
                    self.brief()
                    await self._owner.instance_loaded(self.launch, message["config"])
                else:
                    self._has_served = True
                    self.report.address, self.report.slots = (
                        message["ready"].get("address", ""),
                        message["ready"].get("slots", 0),
                    )
                    self._set_state(State.READY)
                    self._log.info(
                        "instance is ready", pid=self._child and self._child.pid, threads=self.launch.threads
                    )
        return ""

    def _set_state(self, state: State, error: str = "") -> None:
        self.report.state, self.report.error = state, error
        self._owner.instance_changed()

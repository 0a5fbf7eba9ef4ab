"""Starts instances' processes, by asking a template (`workers/template.py`) for each.

A template forks twice, so the instance is orphaned at once, and the worker adopts it. From then on it is a child like
any other: the worker sees how it ends, it cannot outlive the worker, and the template's death is nothing to it.
"""

import asyncio
import contextlib
import os
import re
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

from ...runtime.logs import Throttle, log
from ...runtime.process import Child, adopting_orphans, spawn
from ...schemas.config.model_config import Config, backend_of, is_ensemble
from ..launch import CAN_FORK, NO_MARK, PRELOADED, Launch
from .core_shares import CoreShares
from .guardian import MARK_VARIABLE, Guardian

UNUSED_SECONDS = 300.0
_IMPORT_SECONDS, _FORK_SECONDS = 300.0, 10.0
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")
_SECRET_NAME = re.compile(r"^INFERFLEET_|KEY|TOKEN(?!IZER)|SECRET|PASS|CREDENTIAL|AUTH|HEADERS|CONNECTION_STRING", re.I)
_URL_WITH_SECRET = re.compile(r"://.*[@?]")


def template_variables() -> dict[str, str]:
    """The worker's environment, which libraries read as they are imported, without what may be a secret."""
    kept = {n: v for n, v in os.environ.items() if not (_SECRET_NAME.search(n) or _URL_WITH_SECRET.search(v))}
    # OpenBLAS would start its threads as numpy is imported. An instance raises the number again.
    return kept | {"OPENBLAS_NUM_THREADS": "1", MARK_VARIABLE: NO_MARK}


def framework_of(config: Config) -> str:
    """Whose template a model's instances are forked from."""
    backend = backend_of(config)
    if backend == "llm":
        # The hub's library reads these as it is imported, such as HF_TOKEN_PATH or an HF_ENDPOINT with a password.
        withheld = os.environ.keys() - template_variables().keys() - {"HF_TOKEN"}
        return "python" if any(name.startswith("HF_") for name in withheld) else backend
    return backend if backend in PRELOADED and not is_ensemble(config) else "python"


def instance_variables(launch: Launch, mark: str) -> dict[str, str]:
    return {**dict.fromkeys(_THREAD_VARIABLES, str(launch.threads)), **os.environ, MARK_VARIABLE: mark}


@contextlib.contextmanager
def _socket_pair() -> Iterator[tuple[socket.socket, socket.socket]]:
    """Our end and another process's. Ours stays open afterwards, unless there was a failure."""
    ours, theirs = socket.socketpair()
    with theirs, contextlib.ExitStack() as on_failure:
        on_failure.enter_context(ours)
        yield ours, theirs
        on_failure.pop_all()


class _Template:
    """The template for one framework, whose process is started on need."""

    def __init__(self, framework: str) -> None:
        self.process: Child | None = None
        self.instances: set[Child] = set()
        self.used_at = time.monotonic()
        self.lock = asyncio.Lock()
        self._framework, self._throttle = framework, Throttle(3600)
        self._socket: socket.socket

    async def new_instance(self, scheme: str, ledger: int) -> tuple[Child, socket.socket]:
        async with self.lock:
            if self.process:
                # It may have died, or been frozen, since it was last asked.
                with contextlib.suppress(ConnectionError, TimeoutError):
                    return await self._fork(ledger)
            process = self._start(scheme)
            try:
                verdict = await self._hear(_IMPORT_SECONDS)
            except ConnectionError:
                # A framework that crashes as it is imported has crashed the instance.
                with _socket_pair() as (control, _):
                    return process, control
            if verdict == CAN_FORK:
                return await self._fork(ledger)
            if self._throttle.allows(verdict):
                log.info("instances start slowly, without forking", framework=self._framework, reason=verdict)
            self.process = None
            with self._socket, self._request(ledger) as control:
                return process, control

    @contextlib.contextmanager
    def _request(self, ledger: int) -> Iterator[socket.socket]:
        """Asks for an instance, and gives the socket to it. A failure closes that, which ends one that is half born."""
        with _socket_pair() as (ours, theirs):
            socket.send_fds(self._socket, [b"."], [theirs.fileno(), ledger])
            yield ours

    def _start(self, scheme: str) -> Child:
        self.end()
        with _socket_pair() as (ours, theirs):
            arguments = ["template", self._framework, scheme, str(theirs.fileno())]
            self.process = Child(
                [sys.executable, "-P", "-u", "-m", "inferfleet.workers", *arguments],
                pass_fds=[theirs.fileno()],
                env=template_variables(),
                stdin=subprocess.DEVNULL,
                process_group=0,
            )
        ours.setblocking(False)
        self._socket = ours
        return self.process

    async def _fork(self, ledger: int) -> tuple[Child, socket.socket]:
        with adopting_orphans(), self._request(ledger) as control:
            if (answer := int(await self._hear(_FORK_SECONDS))) < 0:
                raise OSError(-answer, os.strerror(-answer))
            return Child(answer), control

    async def _hear(self, seconds: float) -> str:
        try:
            async with asyncio.timeout(seconds):
                if not (answer := await asyncio.get_running_loop().sock_recv(self._socket, 4096)):
                    raise ConnectionError("its template has ended")
        except BaseException:
            # Or a late answer would be taken for the next.
            self.end()
            raise
        return answer.decode()

    def end(self) -> None:
        if self.process:
            self._socket.close()
            self.process.kill()
            self.process = None


class Launcher:
    """What a worker's instances have in common: the templates, the guardian and the cores."""

    def __init__(self) -> None:
        self.guardian, self.cores = Guardian(), CoreShares()
        self._templates: dict[str, _Template] = {}

    async def start(self, launch: Launch, ledger: int) -> tuple[Child, socket.socket, str]:
        """Returns a process that waits for its launch, the socket to it, and its mark. Raises one of `SPAWN_ERRORS`."""
        self.guardian.start()
        framework = framework_of(launch.spec.config)
        template = self._templates.get(framework) or self._templates.setdefault(framework, _Template(framework))
        scheme = "ws" if launch.settings.nats_url.startswith("ws") else "nats"
        child, control = await template.new_instance(scheme, ledger)
        # Before it hears which model to load, and so before it can start anything.
        self.guardian.watch(mark := secrets.token_hex(len(NO_MARK) // 2), child.pid)
        template.instances.add(child)
        spawn(self._see_out(template, child, mark))
        return child, control, mark

    async def _see_out(self, template: _Template, child: Child, mark: str) -> None:
        await child.wait()
        self.guardian.end(mark)
        template.instances.remove(child)
        template.used_at = time.monotonic()

    def check(self) -> None:
        """Replaces a dead guardian, and ends templates that have long had no instance. Called once a second."""
        self.guardian.check()
        if any(template.lock.locked() for template in self._templates.values()):
            return
        for template in self._templates.values():
            if not template.instances and time.monotonic() > template.used_at + UNUSED_SECONDS:
                template.end()
        self._reap_orphans()

    def _reap_orphans(self) -> None:
        """Collects the ended among those orphans of models that were adopted because an instance was being born."""
        with contextlib.suppress(AttributeError, OSError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                instances = [child.pid for template in self._templates.values() for child in template.instances]
                if ended.si_pid in instances or os.getpgid(ended.si_pid) == os.getpgrp():
                    return
                os.waitpid(ended.si_pid, 0)

"""The parent of a gateway's processes: starts and replaces them, and keeps what they have in common."""

import asyncio
import contextlib
import os
import pickle
import secrets
import socket
import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ...runtime.catalog import Catalog, new_member
from ...runtime.log_settings import follow_log_settings
from ...runtime.logs import log
from ...runtime.nats.bus import Bus
from ...runtime.process import (
    SPAWN_ERRORS,
    Child,
    StartError,
    cancel,
    describe_exit,
    first_of,
    require_free_port,
    restart_pause,
    spawn,
)
from ...runtime.settings import Settings
from ...runtime.tally import SharedTally
from ...runtime.telemetry.survey import Survey
from ..extensions.regions import Region, Regions
from ..grants import Grant
from ..http.server.listening import listening_socket
from ..jobs.webhooks.rules import WebhookRules
from ..keys_file import KeysFile
from ..options import GatewayOptions
from ..service import check_options, log_ready
from ..tls import server_context
from .child import Start
from .dealing import Recipient, deal
from .pipe import Pipe

_Given = TypeVar("_Given", Settings, GatewayOptions)
_STOP_GRACE_SECONDS, _PING_SECONDS = 10.0, 30.0
# A process that is stuck still gets every change, in order, when it goes on.
_ANSWER_SECONDS = 3.0
_GATEWAY_FILES = ("tls_cert", "tls_key", "tls_client_ca", "webhook_secret_file")
_NATS_FILES = ("nats_password_file", "nats_token_file", "nats_nkey", "nats_creds", "nats_ca", "nats_cert", "nats_key")


class _Process(Recipient):
    """Its methods are for the process to call."""

    def __init__(self, parent: "GatewayParent", tally: SharedTally, row: int) -> None:
        super().__init__(tally, row)
        self.has_joined = self.is_primary = False
        self.change_regions, self.spread_changes = parent.change_regions, parent.spread_changes
        self._parent = parent

    def note_joined(self) -> None:
        self.has_joined = True
        self._parent.assign_work()

    def note_leaving(self) -> None:
        self.has_joined = self.is_serving = self.is_primary = False
        self._parent.assign_work()


class GatewayParent:
    def __init__(self, settings: Settings, options: GatewayOptions, count: int) -> None:
        if sys.platform != "linux":
            raise StartError("--gateway-processes above 1 needs Linux")
        self._ports = check_options(settings, options)
        self._keys, self._regions = KeysFile(options.api_keys), Regions(options.allow_client_shm)
        self._count, self._tally, self._name = count, SharedTally.create(count), secrets.token_hex(8)
        self._inherited = [self._tally.descriptor]
        # A replacement must serve as the others do. But it needs NATS's credentials of today, if they can be read.
        self._options = self._with_copies(options, _GATEWAY_FILES)
        self._settings = self._with_copies(settings, (n for n in _NATS_FILES if _is_private(getattr(settings, n))))
        # So that a mistake is reported once, and not by every process.
        server_context(self._options, "h2")
        WebhookRules(self._options)
        self._bus = Bus(self._settings, "inferfleet gateway's parent", quiet=True)
        self._catalog = Catalog(self._bus, new_member("reader"), only_watches=True)
        self._survey = Survey(self._bus, self._catalog)
        if settings.metrics_port:
            from ...runtime.telemetry.metrics import MetricsServer  # Most gateways serve none, and save the import.

            require_free_port(settings.host, settings.metrics_port, "--metrics-port")
            MetricsServer(self._survey, self._bus).listen(settings.host, settings.metrics_port)
        self._processes: list[_Process] = []
        self._children: dict[int, Child] = {}
        self._dealers: list[asyncio.Task[None]] = []
        self._has_started = self._is_stopping = False

    def _with_copies(self, given: _Given, names: Iterable[str]) -> _Given:
        """Copies the files that these settings name into memory. One that cannot be read is left for its reader."""
        copies: dict[str, Any] = {}
        for name in names:
            if path := getattr(given, name):
                with contextlib.suppress(OSError):
                    self._inherited.append(copy := _in_memory(Path(os.path.expanduser(path)).read_bytes()))
                    copies[name] = type(path)(f"/proc/self/fd/{copy}")
        return replace(given, **copies)

    async def run(self) -> None:
        settings, most = self._settings, self._options.max_connections
        for protocol, port in self._ports.items():
            listener = listening_socket(settings.host, port, settings.stall_timeout, keeps_alive=protocol == "grpc")
            self._dealers.append(dealer := spawn(deal(listener, protocol, self._processes, most)))
            dealer.add_done_callback(lambda _, listener=listener: listener.close())
        spawn(self._keys.follow(self._pass_keys_on))
        await first_of(self._watch_fleet(), *map(self._keep, range(self._count)))

    async def stop(self) -> None:
        self._is_stopping = True
        self._stop_listening_if_all_left()
        patience = self._options.drain_timeout + _STOP_GRACE_SECONDS
        await asyncio.gather(*(child.stop(patience) for child in self._children.values()))
        await self._bus.close()

    def _stop_listening_if_all_left(self) -> None:
        """They take a while to exit. A caller who is refused can safely try elsewhere, and one who is reset cannot."""
        if self._is_stopping and not self._processes:
            for dealer in self._dealers:
                cancel(dealer)

    async def _watch_fleet(self) -> None:
        await self._bus.connect()
        await self._survey.listen()
        if self._settings.metrics_port:
            await self._catalog.start()
        await follow_log_settings(self._bus)
        await asyncio.Future()

    async def _keep(self, row: int) -> None:
        pause = 0.0
        while True:
            started = time.monotonic()
            try:
                cause = describe_exit(await self._run_once(row))
            except SPAWN_ERRORS as error:
                cause = f"an error ({error})"
            if not self._has_started:
                raise StartError(f"a gateway process ended with {cause} while starting")
            log.warning("a gateway process ended; restarting it", process=row, cause=cause)
            await asyncio.sleep(pause := restart_pause(pause, time.monotonic() - started))

    async def _run_once(self, row: int) -> int:
        settings, reports = replace(self._settings, metrics_port=0), self._survey.last_reports()
        start = Start(settings, self._options, self._keys.grants, self._name, self._tally.descriptor, row, reports)
        process, (ours, theirs) = _Process(self, self._tally, row), socket.socketpair()
        process.pipe = Pipe(ours, process, lambda: self._forget(process))
        self._processes.append(process)
        with theirs, open(_in_memory(pickle.dumps(start)), "rb") as given:
            for tenant, region in self._regions:
                _send_region(process, tenant, region)
            scheme = "ws" if settings.nats_url.startswith("ws") else "nats"
            command = [sys.executable, "-P", "-m", __package__, "gateway", scheme, str(theirs.fileno())]
            child = self._children[row] = Child(command, stdin=given, pass_fds=[theirs.fileno(), *self._inherited])
        await first_of(child.wait(), _kill_when_stuck(process, child))
        process.pipe.close()
        self._tally.clear(row)
        return await child.wait()

    def _forget(self, process: _Process) -> None:
        self._processes.remove(process)
        self._stop_listening_if_all_left()
        self.assign_work()

    def assign_work(self) -> None:
        """Has the processes that have joined the fleet serve, and one of them be the primary.

        At the start they wait for each other, so that the first connections do not all go to the quickest.
        """
        joined = [process for process in self._processes if process.has_joined]
        if self._is_stopping or len(joined) < (1 if self._has_started else self._count):
            return
        if not any(process.is_primary for process in joined):
            joined[0].is_primary, joined[0].is_serving = True, False
        for process in joined:
            if not process.is_serving:
                process.is_serving = True
                process.pipe.tell("serve", process.is_primary)
        if not self._has_started:
            self._has_started = True
            log_ready(self._settings.host, self._ports, processes=self._count)

    def _pass_keys_on(self, grants: dict[str, Grant]) -> None:
        for process in list(self._processes):
            process.pipe.tell("replace_keys", grants)

    async def change_regions(self, verb: str, tenant: str, name: str, *details: Any) -> None:
        """Registers or unregisters a region, and returns once every process knows. Raises InferenceError."""
        processes = list(self._processes)
        if verb == "register":
            region = self._regions.register(tenant, name, *details)
            await _wait_for([_send_region(process, tenant, region) for process in processes])
        else:
            self._regions.unregister(tenant, name)
            await _wait_for([process.pipe.ask("remove_regions", tenant, name) for process in processes])

    async def spread_changes(self) -> None:
        await _wait_for([process.pipe.ask("catch_up") for process in list(self._processes) if process.is_serving])


async def _kill_when_stuck(process: _Process, child: Child) -> None:
    """Kills a process that hangs. Health checks reach the others, so nobody else would, and it may be the primary."""
    while True:
        answer = process.pipe.ask("ping")
        # Two waits, since the whole gateway may be suspended through one.
        await asyncio.sleep(_PING_SECONDS)
        await asyncio.wait([answer], timeout=_PING_SECONDS)
        if process.has_joined and not answer.done():
            log.error("a gateway process does not answer; killing it", process=process.row)
            child.kill()


def _is_private(path: str) -> bool:
    """Whether another process could not read the same there: it names a pipe, or one of this one's descriptors."""
    try:
        return path.startswith(("/dev/fd/", "/dev/stdin", "/proc/self/")) or Path(os.path.expanduser(path)).is_fifo()
    except OSError:
        return False


def _send_region(process: _Process, tenant: str, region: Region) -> asyncio.Future[Any]:
    """Sends the open file, since its name may have been removed or given to another."""
    fields = (tenant, region.name, region.key, region.offset, region.byte_size)
    return process.pipe.ask("add_region", *fields, descriptor=os.dup(region.descriptor))


async def _wait_for(answers: list[asyncio.Future[Any]]) -> None:
    if answers:
        await asyncio.wait(answers, timeout=_ANSWER_SECONDS)


def _in_memory(data: bytes) -> int:
    """The descriptor of an anonymous file with this content."""
    with open(descriptor := os.memfd_create("inferfleet-gateway"), "wb", closefd=False) as file:
        file.write(data)
        file.seek(0)
    return descriptor

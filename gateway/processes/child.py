"""One of a gateway's processes. It is a whole gateway, except that its parent listens for it."""

import asyncio
import contextlib
import functools
import os
import socket
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...runtime.jobs.service import Jobs
from ...runtime.nats.bus import BROKER_ERRORS
from ...runtime.process import spawn
from ...runtime.role import Role
from ...runtime.settings import Settings
from ...runtime.tally import SharedTally
from ..core import Core
from ..grants import Grant
from ..options import GatewayOptions
from ..service import Gateway
from .limits import CountedSet, SharedBudget, SharedQuotas
from .pipe import Pipe

_FLUSH_SECONDS = 2.0


class Start(NamedTuple):
    """What a process is told as it starts."""

    settings: Settings
    options: GatewayOptions
    grants: Mapping[str, Grant]
    # The same for all its processes.
    gateway: str
    tally_descriptor: int
    row: int
    reports: dict[str, Any]


class SharedCore(Core):
    def __init__(self, role: Role, start: Start, tally: SharedTally, parent: Pipe) -> None:
        super().__init__(role, start.options, start.grants)
        self._parent, me = parent, role.catalog.me
        self.budget = SharedBudget(role.settings.max_buffered_bytes, tally)
        self.quotas = SharedQuotas(role.bus, self.keys, tally, start.gateway, lambda: not me.is_secondary)
        self.jobs = Jobs(role.bus, self._storage, self.jobs.limits, tally)
        self._has_settled = tally.common(tally.slot("settled"))

    def _follow_catalog(self) -> None:
        # A process that replaces another must not call the gateway unready because some model is loading.
        self._readiness.has_settled |= bool(self._has_settled[0])
        super()._follow_catalog()
        if self._readiness.has_settled:
            self._has_settled[0] = 1

    async def change_regions(self, verb: str, *arguments: Any) -> None:
        if error := await self._parent.ask("change_regions", verb, *arguments):
            raise error

    async def spread_changes(self) -> None:
        await self._parent.ask("spread_changes")


class GatewayProcess(Gateway):
    """Its public methods, apart from `run` and `stop`, are for its parent to call."""

    def __init__(self, start: Start, end: socket.socket, stop: Callable[[], object]) -> None:
        """It calls `stop` if its pipe breaks, since it would miss changed keys and stay a second primary."""
        self._tally = tally = SharedTally(start.tally_descriptor, start.row)
        self._parent = Pipe(end, self, stop)
        self._is_to_be_primary = asyncio.Queue[bool]()
        role = Role(start.settings, "gateway")
        role.catalog.me.is_secondary = True
        role.survey.inherit(start.reports)
        self._assemble(SharedCore(role, start, tally, self._parent))
        self._listeners = {"http": self._http} | ({"grpc": self._rpc.listener} if self._rpc else {})
        for protocol, listener in self._listeners.items():
            slot = tally.slot("open", protocol)
            listener.count_together(CountedSet(tally, slot), functools.partial(tally.elsewhere, slot))

    async def run(self) -> None:
        await self._join()
        self._parent.tell("note_joined")
        # Here, where a stop cancels it, so that it cannot begin to serve during a drain.
        while True:
            is_primary = await self._is_to_be_primary.get()
            self._role.catalog.me.is_secondary = not is_primary
            self._role.catalog.announce()
            await self._serve(is_primary)

    async def stop(self) -> None:
        self._parent.tell("note_leaving")
        await self._drain()
        # Until now it was dealt connections, so that health checks could say why it refuses.
        self._parent.close()
        await self._close()

    def serve(self, is_primary: bool) -> None:
        self._is_to_be_primary.put_nowait(is_primary)

    def ping(self) -> None:
        """Shows, by being answered, that the event loop runs."""

    def take_connection(self, descriptor: int, protocol: str) -> None:
        self._tally.own[self._tally.slot("received")] += 1
        spawn(self._adopt(descriptor, protocol), is_vital=False)

    async def _adopt(self, descriptor: int, protocol: str) -> None:
        try:
            # The caller may have left, or fail the TLS handshake.
            with contextlib.suppress(OSError, ValueError):
                await self._listeners[protocol].adopt(socket.socket(fileno=descriptor))
        finally:
            self._tally.own[self._tally.slot("adopted", protocol)] += 1

    def evict_the_idle(self, protocol: str) -> None:
        self._listeners[protocol].evict_the_idle()

    def replace_keys(self, grants: Mapping[str, Grant]) -> None:
        self._core.keys.replace(grants)

    def add_region(self, descriptor: int, *fields: Any) -> None:
        if descriptor < 0:
            # It is out of descriptors. Its replacement will have every region.
            os._exit(1)
        self._core.regions.add(descriptor, *fields)

    def remove_regions(self, tenant: str, name: str) -> None:
        self._core.regions.unregister(tenant, name)

    async def catch_up(self) -> None:
        """Returns once this process has heard what NATS has told the others."""
        with contextlib.suppress(*BROKER_ERRORS):
            if self._role.bus.is_connected:
                await asyncio.wait_for(self._role.bus.flush(), _FLUSH_SECONDS)

"""Writes the desired state, one change at a time, while its scheduler is the newest."""

import asyncio
import time
from collections.abc import Callable
from math import inf

from ...runtime.logs import log
from ...runtime.nats.bus import BROKER_ERRORS, retry
from ...runtime.nats.stream_setup import Storage
from ...runtime.role import Role
from ...schemas.errors import Code, InferenceError
from ...schemas.fleet.catalog import DesiredState, ModelSpec, fields_of
from ...schemas.wire.messages import pack
from ..policy import rollout
from .declaring import declare
from .reading import log_problems

Change = Callable[[DesiredState], DesiredState]

# For what a record holds besides its spec.
_SPARE_BYTES = 8192
_ORDER_SECONDS = 5.0


class Registrar:
    def __init__(self, role: Role, storage: Storage, wish: Change) -> None:
        """`wish` puts what this scheduler wants into a desired state."""
        # Held while queues are made or removed.
        self.lock = asyncio.Lock()
        self.has_started = asyncio.Event()
        self._role, self._catalog, self._storage, self._wish = role, role.catalog, storage, wish
        self._work = asyncio.Event()
        # The desired state that the broker is known to hold, with every queue for it.
        self._stored: DesiredState | None = None
        self._knew_workers = False

    @property
    def is_writer(self) -> bool:
        me = self._catalog.me
        return all((other.started_at, other.id) <= (me.started_at, me.id) for other in self._catalog.view.schedulers)

    async def start(self, change: Change | None) -> None:
        # The broker may have come back empty.
        self._role.bus.on_reconnect.append(self._doubt_the_broker)
        await self._keep_writing(change, is_starting=True)
        self._catalog.on_change.append(self._follow_catalog)
        self._catalog.on_heartbeat.append(self._beat)
        self.has_started.set()
        self.wake()

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            if self.is_writer:
                await self._keep_writing(None)

    def wake(self) -> None:
        self._work.set()

    def _follow_catalog(self) -> None:
        """Instances come and go all the time, and matter only to a model with a change that has not gone through."""
        changed, desired = self._catalog.changed, self._catalog.view.desired
        if changed is None or desired.candidates or changed & desired.rejections.keys():
            self.wake()

    def _beat(self) -> None:
        if self._catalog.has_heard_everyone and not self._knew_workers:
            self._knew_workers = True
            self.wake()

    def _doubt_the_broker(self) -> None:
        self._stored = None
        self.wake()

    async def change(self, change: Change) -> None:
        """Applies a change, and returns once the catalog shows it. Raises InferenceError if NATS keeps refusing it."""
        await self._keep_writing(change, _ORDER_SECONDS)

    async def _keep_writing(self, change: Change | None, patience: float = inf, *, is_starting: bool = False) -> None:
        gives_up_at = time.monotonic() + patience

        async def write() -> None:
            try:
                # Not held between tries, since an unload may be what lets the next one through.
                async with self.lock:
                    await self._write(change, is_starting)
            except BROKER_ERRORS as error:
                if time.monotonic() < gives_up_at:
                    raise
                self.wake()
                reason = str(error) or "it does not answer"
                raise InferenceError(Code.UNAVAILABLE, f"NATS did not confirm the change: {reason}") from None

        await retry(write, "create the queues")

    async def _write(self, change: Change | None, is_starting: bool) -> None:
        view, epoch = self._catalog.view, self._role.bus.epoch
        before, desired = view.desired, self._wish(view.desired)
        desired = change(desired) if change else desired
        if _digests(desired.wanted) != _digests(before.wanted):
            desired = rollout.want(desired, {name: self._fitted(spec) for name, spec in desired.wanted.items()})
        desired = rollout.advance(
            desired, view, knows_workers=self._catalog.has_heard_everyone, is_starting=is_starting
        )
        stored = self._stored if self._stored and self._stored.revision == before.revision else None
        if stored and _essence(desired) == _essence(before):
            return
        # By the clock too, so that it still grows after a broker has forgotten the last one.
        desired.revision, self._stored = max(before.revision + 1, time.time_ns() // 1000), None
        await declare(self._role, self._storage, desired, stored)
        self._stored = desired if epoch == self._role.bus.epoch else None
        _log_changes(DesiredState() if is_starting else before, desired, is_starting)

    def _fitted(self, spec: ModelSpec) -> ModelSpec:
        """Marks a spec as failed if it is too large for the broker, so that it does not hold up the others."""
        if (size := len(pack(fields_of(spec)))) + _SPARE_BYTES <= self._role.bus.max_payload:
            return spec
        return ModelSpec(spec.name, error=f"its configuration and labels take {size} bytes, over NATS's max_payload")


def _digests(specs: dict[str, ModelSpec]) -> dict[str, str]:
    return {name: spec.digest for name, spec in specs.items()}


def _essence(desired: DesiredState) -> object:
    tables = [_digests(table) for table in (desired.wanted, desired.serving, desired.candidates)]
    return tables, desired.mode, desired.rejections, desired.available, desired.unloaded, desired.named


def _log_changes(before: DesiredState, after: DesiredState, is_starting: bool) -> None:
    for name in before.serving.keys() - after.serving.keys():
        log.info("unloaded a model", model=name)
    for name, spec in _news(before.serving, after.serving):
        log_problems(spec)
        if not spec.error and not is_starting:
            log.info(
                "switched a model over" if name in before.serving else "loading a model",
                model=name,
                versions=spec.versions,
            )
    for name, spec in _news(before.candidates, after.candidates):
        log.info("loading a change beside what serves", model=name, versions=spec.versions)
    for name, rejection in after.rejections.items():
        if rejection != before.rejections.get(name):
            log.error("a change failed to load, so the model stays as it was", model=name, reason=rejection.reason)


def _news(before: dict[str, ModelSpec], after: dict[str, ModelSpec]) -> list[tuple[str, ModelSpec]]:
    return [(name, spec) for name, spec in after.items() if name not in before or before[name].digest != spec.digest]

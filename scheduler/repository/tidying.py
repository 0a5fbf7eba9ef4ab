"""Removes what unloaded models and versions leave behind, once their last instances have gone."""

import asyncio
import contextlib
import time

from ...runtime.catalog_records import RECORD_KINDS
from ...runtime.logs import log
from ...runtime.nats import jetstream
from ...runtime.nats.bus import retry
from ...runtime.nats.clock import BrokerClock
from ...runtime.process import cancel, spawn
from ...runtime.queue import queues
from ...runtime.role import Role
from ...runtime.storage import uploads
from ...schemas.fleet.catalog import ModelSpec
from ...schemas.wire.names import unescape
from ..policy.cancellations import Cancellations
from ..sweeper.sweeper import Sweeper
from .registrar import Registrar

_REDIS_PATIENCE_SECONDS = 1.0
_LAST_SWEEP_SECONDS = 5.0
# An upload comes before the desired state that names it.
_UPLOAD_SECONDS = 600.0


class Tidier:
    def __init__(self, role: Role, registrar: Registrar) -> None:
        self._role, self._bus, self._catalog, self._registrar = role, role.bus, role.catalog, registrar
        self._changed = asyncio.Event()
        self._retiring: dict[str, asyncio.Task[None]] = {}
        # The last state of the fleet that called for a round; None while this scheduler may not tidy.
        self._seen: object = None
        self._tidy_lanes: set[str] = set()
        # Subjects that a desired state has named, and that have not been removed yet.
        self._uploads: set[str] = set()

    async def run(self) -> None:
        self._catalog.on_change.append(self._review)
        self._catalog.on_heartbeat.append(self._review)
        self._review()
        try:
            while True:
                await self._changed.wait()
                self._changed.clear()
                await retry(self._tidy, "remove what is no longer used")
        finally:
            for task in self._retiring.values():
                cancel(task)

    def _review(self) -> None:
        view = self._catalog.view
        # Another scheduler may want the very queue that is being removed.
        all_agree = all(other.repository == self._catalog.me.repository for other in view.schedulers)
        state = None
        if self._catalog.has_heard_everyone and self._registrar.is_writer and all_agree:
            state = (view.desired.revision, view.workers_are_current, self._left_over())
        for model in list(self._retiring):
            if state is None or model in view.desired.serving:
                cancel(self._retiring.pop(model))
        if state != self._seen:
            self._seen, self._uploads = state, self._uploads | self._used_uploads() if state else set()
            self._changed.set()

    def _left_over(self) -> set[tuple[str, str]]:
        """The model and digest of each version that has instances and does not serve."""
        view = self._catalog.view
        serving, running = view.desired.serving, {(report.model, report.digest) for report in view.reports()}
        return {
            (model, digest) for model, digest in running if model not in serving or digest not in serving[model].digests
        }

    async def _tidy(self) -> None:
        if self._seen is None:
            return
        async with self._registrar.lock:
            view = self._catalog.view
            queued = await queues.queued_models(self._bus)
            for model in queued - view.desired.serving.keys() - self._retiring.keys():
                self._retiring[model] = spawn(self._retire(model))
            self._review()
            if view.workers_are_current:
                await self._remove_lanes(queued)
                await self._remove_records()
                await self._remove_uploads()

    def _used_uploads(self) -> set[str]:
        specs = self._catalog.view.desired.specs()
        return {subject for spec in specs for subject in uploads.subjects_of(self._bus.names, spec.uploaded)}

    async def _subjects_in(self, stream: str) -> set[str]:
        info = await jetstream.look_into(self._bus, stream, "STREAM.INFO", {"subjects_filter": ">"})
        return set((info and info["state"].get("subjects")) or ())

    async def _remove_uploads(self) -> None:
        stream, used = self._bus.names.upload_stream, self._used_uploads()
        for subject in await self._subjects_in(stream) - used:
            last = None if subject in self._uploads else await jetstream.read(self._bus, stream, last_by_subj=subject)
            if last is None or time.time() - last.stored_at > _UPLOAD_SECONDS:
                await uploads.discard(self._bus, subject)
        self._uploads &= used

    async def _remove_lanes(self, queued: set[str]) -> None:
        serving = self._catalog.view.desired.serving
        self._tidy_lanes &= {spec.digest for spec in serving.values()}
        for spec in [serving[model] for model in queued & serving.keys()]:
            if spec.digest not in self._tidy_lanes and spec.name not in dict(self._left_over()):
                await queues.remove_unused_lanes(self._bus, spec)
                self._tidy_lanes.add(spec.digest)

    async def _remove_records(self) -> None:
        names, view = self._bus.names, self._catalog.view
        stream = names.catalog_stream
        stored = await self._subjects_in(stream)
        used = {names.internal("catalog", key) for key in self._catalog.records.used_keys()}
        running = {(report.model, report.version) for report in view.reports()}
        running |= {(spec.name, version) for spec in view.desired.serving.values() for version in spec.versions}
        used |= {names.checkpoint(*key) for key in running}
        own = (names.internal("witness", ""), *(names.internal("catalog", kind, "") for kind in RECORD_KINDS))
        for subject in {subject for subject in stored if subject.startswith(own)} - used:
            if subject.startswith(names.internal("witness", "")):
                *_, model, version = subject.split(".")
                await self._remove_sequences(unescape(model), int(version))
            await jetstream.find(self._bus, f"STREAM.PURGE.{stream}", {"filter": subject})

    async def _remove_sequences(self, model: str, version: int) -> None:
        from ...runtime.redis.access import connect
        from ...runtime.redis.sequence_table import RedisAway, delete_table

        # Where Redis is away, its keys expire by themselves.
        with contextlib.suppress(RedisAway):
            async with connect(self._role.settings, _REDIS_PATIENCE_SECONDS) as redis:
                await delete_table(redis, self._bus.names.sequence_table(model, version))

    async def _retire(self, model: str) -> None:
        """Fails what is still queued for an unloaded model, and deletes its queue."""

        async def sweep() -> None:
            await Sweeper(self._role, BrokerClock(self._bus), ModelSpec(model), Cancellations()).sweep_until_empty()

        async def remove() -> None:
            await sweep()
            async with self._registrar.lock, asyncio.timeout(_LAST_SWEEP_SECONDS):
                if model not in self._catalog.view.desired.serving:
                    # A request that it accepted between the last look and the removal would never be answered.
                    await queues.close_queue(self._bus, model)
                    await sweep()
                    await queues.delete_queue(self._bus, model)
                    log.info("removed the queue of a model that is not loaded", model=model)

        try:
            await retry(remove, "remove an unused queue")
        finally:
            if self._retiring.get(model) is asyncio.current_task():
                del self._retiring[model]

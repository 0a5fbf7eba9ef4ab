"""The process of one model instance. The model has the main thread, and the connection to NATS has another."""

import asyncio
import contextlib
import ctypes
import gc
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

import msgspec

from ...runtime.log_settings import follow_log_settings
from ...runtime.logs import configure_logs, log
from ...runtime.process import die, spawn, unless_stopped
from ...schemas.config.model_config import backend_of, is_ensemble
from ...schemas.errors import ConfigError, LoadError
from ..launch import Launch
from ..ledger import BUSY_SINCE, MOST_THREADS, NEIGHBOURS, Ledger
from ..model.forks import exit_if_child, handle_sigterm
from ..model.host import Host
from ..model.loaded import Model
from ..model.overlap import Overlap
from .assembly import assemble
from .loop import Briefing, Work
from .monitoring.custom_metrics import serve_custom_metrics
from .monitoring.readiness import serve_readiness
from .threads import ThreadPools, restore_blas_threads

_decode_briefing = msgspec.json.Decoder(Briefing).decode
# Or the number of a turn that the rate limiter grants.
_decode_message = msgspec.json.Decoder(Briefing | int).decode


class Instance:
    def __init__(self, launch: Launch, model: Model, ledger: Ledger, control: socket.socket) -> None:
        self._launch, self._model, self._ledger, self._control = launch, model, ledger, control
        self._batches: SimpleQueue[Work | None] = SimpleQueue()
        self._host, self._loop = model.host, model.host.loop
        self._stop = asyncio.Event()
        self._report_metrics: Callable[[], None] = lambda: None

    def run(self) -> None:
        handle_sigterm(lambda: self._loop.call_soon_threadsafe(self._stop.set))
        # A model that computes in Python would otherwise keep the loop waiting 5 ms at each turn.
        sys.setswitchinterval(0.001)
        gc.freeze()
        self._host.submit(self._serve()).add_done_callback(self._end)
        pools = ThreadPools(self._launch.threads)
        while (work := self._batches.get()) is not None:
            if (limit := self._ledger.vitals[MOST_THREADS]) != pools.limit:
                pools.follow(limit)
            if self._model.overlaps and callable(work):
                work()  # Only a launch. `Overlap` watches the whole batch.
            else:
                self._do_watched(work)
            del work  # Or the last batch's tensors would stay until the next one.
        self._ledger.vitals[BUSY_SINCE] = time.monotonic()
        self._model.close()

    def _do_watched(self, work: Work) -> None:
        self._ledger.vitals[BUSY_SINCE] = time.monotonic()
        if isinstance(work, list):
            executions = self._model.execute(work)
            exit_if_child()
            self._loop.call_soon_threadsafe(self._requests.end_batch, executions)
        else:
            work()
        self._ledger.vitals[BUSY_SINCE] = 0

    def _end(self, serving: Future[None]) -> None:
        if error := serving.exception():
            die("the instance's loop failed", error)
        self._batches.put(None)

    def _executor(self) -> Callable[[Work], None]:
        if self._model.only_forwards:
            return self._execute_here
        if self._model.overlaps:
            return partial(self._execute_beside, Overlap(self._model, self._ledger, self._batches.put))
        return self._batches.put

    def _execute_here(self, work: Work) -> None:
        if isinstance(work, list):
            self._requests.end_batch(self._model.execute(work))

    def _execute_beside(self, overlap: Overlap, work: Work) -> None:
        if isinstance(work, list):
            overlap.start(work, self._requests.end_batch)

    async def _serve(self) -> None:
        bus = self._host.bus
        self._requests = assemble(self._model, self._ledger, self._executor())
        self._requests.replies.sampler.monitor.count_neighbours = lambda: self._ledger.vitals[NEIGHBOURS]
        reader, writer = await asyncio.open_connection(sock=self._control, limit=1 << 24)
        self._host.control = writer
        # The supervisor answers with the state of the fleet, which must be known before the first pull.
        self._host.tell_supervisor({"config": self._model.config, "identity": self._model.backend.identity})
        self._requests.follow(_decode_briefing(await reader.readline()))
        spawn(self._follow_supervisor(reader))

        async def start() -> None:
            await self._host.connect()
            await follow_log_settings(bus)
            self._report_metrics = await serve_custom_metrics(bus, self._launch)
            probe = await serve_readiness(bus, is_ready) if (is_ready := self._model.is_ready) else ""
            self._host.tell_supervisor({"ready": {**await self._requests.start(), "probe": probe}})

        if await unless_stopped(start(), self._stop):
            await self._stop.wait()
            if self._host.link:
                self._host.link.announce_again()
            await self._requests.drain()
            self._report_metrics()
        if self._host.link:
            self._host.link.producer.cancel_all()
        await bus.close()

    async def _follow_supervisor(self, reader: asyncio.StreamReader) -> None:
        while line := await reader.readline():
            if isinstance(message := _decode_message(line), Briefing):
                self._requests.follow(message)
            elif self._requests.permit:
                self._requests.permit.hear_grant(message)
        # Without a supervisor, nobody vouches for this instance or would stop it.
        os._exit(1)


def _explain(error: BaseException, launch: Launch) -> str:
    if isinstance(error, ConfigError):
        return launch.spec.locate(error)
    if isinstance(error, LoadError):
        return str(error)
    log.error("the model raised while loading", exc_info=error)
    own_frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(launch.folder)
    ]
    place = f"{own_frames[-1].filename}:{own_frames[-1].lineno}: " if own_frames else ""
    return f"{place}{type(error).__name__}: {error}"


def serve(launch: Launch, control: socket.socket, ledger: Ledger) -> None:
    configure_logs(launch.settings, role="instance", model=launch.spec.name, instance=launch.name)
    # These have pools of their own, and new BLAS threads spin for longer than a small model takes to load.
    if backend_of(launch.spec.config) not in ("onnxruntime", "openvino") and not is_ensemble(launch.spec.config):
        restore_blas_threads()
    host = Host(launch, control)
    try:
        model = Model(launch, host)
    except (Exception, SystemExit) as error:
        exit_if_child(error)
        host.tell_supervisor({"error": _explain(error, launch)})
        return
    exit_if_child()
    # Loading often leaves a freed copy of the weights behind.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    Instance(launch, model, ledger, control).run()

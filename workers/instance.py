"""The process of one model instance. The model has the main thread, and the connection to NATS has another."""

import asyncio
import gc
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from queue import SimpleQueue
from typing import Any

import uvloop

from ..runtime.bus import Bus
from ..runtime.log_settings import follow_log_settings
from ..runtime.logs import configure_logs, log
from ..runtime.process import spawn, unless_stopped
from ..schemas.errors import ConfigError, LoadError
from ..schemas.sequences import has_sequences
from .batcher import Batcher, Work
from .custom_metrics import serve_custom_metrics
from .launch import Launch
from .ledger import BUSY_SINCE, Ledger
from .model import Model
from .queue_batcher import QueueBatcher


class Instance:
    def __init__(self, launch: Launch, model: Model, ledger: Ledger, control: socket.socket) -> None:
        self._launch, self._model, self._ledger, self._control = launch, model, ledger, control
        self._batches: SimpleQueue[Work | None] = SimpleQueue()
        self._loop = uvloop.new_event_loop()
        self._loop.set_exception_handler(_die)
        self._stop = asyncio.Event()

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: self._loop.call_soon_threadsafe(self._stop.set))
        # A model that computes in Python would otherwise keep the loop waiting 5 ms at each turn.
        sys.setswitchinterval(0.001)
        gc.freeze()
        threading.Thread(target=self._run_loop, name="nats", daemon=True).start()
        while (work := self._batches.get()) is not None:
            self._ledger.vitals[BUSY_SINCE] = time.monotonic()
            if isinstance(work, list):
                self._loop.call_soon_threadsafe(self._batcher.finish, self._model.execute(work))
            else:
                work()
            self._ledger.vitals[BUSY_SINCE] = 0
            del work  # Or the last batch's tensors would stay until the next one.
        self._model.close()

    def _run_loop(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
        except Exception as error:
            _die(self._loop, {"exception": error})
        self._batches.put(None)

    async def _serve(self) -> None:
        bus = Bus(self._launch.settings, f"inferfleet instance {self._launch.name}", quiet=True)
        self._batcher = self._make_batcher(bus)
        reader, writer = await asyncio.open_connection(sock=self._control, limit=1 << 24)
        # The supervisor answers with the state of the fleet, which must be known before the first pull.
        writer.write(_line({"config": self._model.config}))
        self._batcher.hear_from_supervisor(**json.loads(await reader.readline()))
        spawn(self._follow_supervisor(reader, writer))

        async def start() -> None:
            await bus.connect()
            await follow_log_settings(bus)
            await serve_custom_metrics(bus, self._launch)
            writer.write(_line({"ready": await self._batcher.start()}))

        if await unless_stopped(start(), self._stop):
            await self._stop.wait()
            await self._batcher.drain()
        await bus.close()

    def _make_batcher(self, bus: Bus) -> Batcher:
        arguments = (bus, self._launch, self._model, self._ledger, self._batches.put)
        # These two bring in the Redis client.
        if has_sequences(self._model.config):
            from .sequences.batcher import SequenceBatcher

            return SequenceBatcher(*arguments)
        if self._model.config.get("response_cache", {}).get("enable") and bus.settings.cache_bytes:
            from .cache import CachingBatcher

            return CachingBatcher(*arguments)
        return QueueBatcher(*arguments)

    async def _follow_supervisor(self, reader: asyncio.StreamReader, _writer: asyncio.StreamWriter) -> None:
        """Keeps the writer, since dropping it would close the socket before the model is finalized."""
        while line := await reader.readline():
            self._batcher.hear_from_supervisor(**json.loads(line))
        # Without a supervisor, nobody vouches for this instance or would stop it.
        os._exit(1)


def _die(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """A loop in an unknown state could hold requests for ever. Dying hands them back."""
    log.error("the instance failed", detail=context.get("message"), exc_info=context.get("exception"))
    os._exit(1)


def _line(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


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
    try:
        model = Model(launch)
    except (Exception, SystemExit) as error:
        control.sendall(_line({"error": _explain(error, launch)}))
        return
    Instance(launch, model, ledger, control).run()

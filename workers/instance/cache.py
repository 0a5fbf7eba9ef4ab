"""`response_cache`: answers that every instance of a model shares through Redis."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from ...runtime.nats.bus import Bus
from ...runtime.process import spawn
from ...runtime.queue.tickets import total_bytes
from ...runtime.redis.response_cache import PATIENCE_SECONDS, Found, ResponseCache
from ...runtime.telemetry import stats
from ...scheduler.policy import pulling
from ...schemas.errors import InferenceError, cancelled
from ...schemas.fleet.view import FleetView
from ...schemas.wire.messages import Request, pack, parse_parameters, tensors_as_bytes
from ...schemas.wire.tensor import parse_tensors
from ..launch import Launch
from ..ledger import Ledger
from ..model.loaded import Model
from ..model.outcomes import Result
from .batcher import Work
from .cache_keys import digest_of_files, digest_of_fleet, key_of
from .padding_batcher import PaddingBatcher
from .queue_batcher import QueueBatcher
from .record import Record

# Entries of format 1 may hold another caller's result, from batching that was inferred without a test.
_FORMAT = 2
# Of a request's tensors, and of an answer's. Hashing more would stall the instance, and storing more would stall Redis.
_MOST_BYTES = 16 << 20
# How many misses a model's only instance holds, to reach the hits that are queued behind them.
_MOST_HELD = 32


class _Miss(NamedTuple):
    key: str
    callees: bytes
    lookup_us: int


class CachingBatcher(QueueBatcher):
    """A record that is being looked up is among the intake's `fetching`, so it can be cancelled or handed back."""

    def __init__(self, bus: Bus, launch: Launch, model: Model, ledger: Ledger, execute: Callable[[Work], None]) -> None:
        super().__init__(bus, launch, model, ledger, execute)
        self._cache = ResponseCache(launch.settings)
        self._misses: dict[Record, _Miss] = {}
        self._has_missed_during_batch = False
        self._responder.on_result = self._store
        self._host, self._identity = model.host, b""
        self._fleet: tuple[FleetView | None, bytes] = (None, b"")

    async def start(self) -> dict[str, Any]:
        spec, version, folder = self._launch.spec, self._launch.version, Path(self._launch.folder)
        files = b"" if spec.fingerprints else await asyncio.to_thread(digest_of_files, folder, version)
        self._identity = pack([_FORMAT, spec.name, version, spec.digest_for(version), files])
        return await super().start()

    def _enqueue(self, records: list[Record]) -> None:
        if records[0] in self._intake.fetching:
            # Its ticket has just been fetched, and the intake is about to take it off that list.
            self._loop.call_soon(self._look_up, records)
        else:
            self._look_up(records)

    def _look_up(self, records: list[Record]) -> None:
        started, asked, unasked = time.monotonic(), list[tuple[Record, str, Found]](), list[Record]()
        callees = self._callees()
        for record in records:
            if record.envelope.reply in self._intake.cancellations:
                self._responder.fail(record, cancelled())
            elif self._is_draining or not _may_be_cached(record.request):
                unasked.append(record)
            elif (found := self._cache.look_up(key := key_of(record.request, self._identity + callees))) is None:
                self._misses[record] = _Miss(key, callees, 0)
                unasked.append(record)
            else:
                self._intake.fetching[record] = True
                asked.append((record, key, found))
        if asked:
            spawn(self._hear_from_cache(asked, callees, started))
        self._pass_to_model(unasked)

    async def _hear_from_cache(self, asked: list[tuple[Record, str, Found]], callees: bytes, started: float) -> None:
        # A request in a hurry keeps most of its time for the model.
        first = asked[0][0]
        patience = min(PATIENCE_SECONDS, (min(first.deadline, first.start_by) - started) / 4)
        await asyncio.wait([found for _, _, found in asked], timeout=patience)
        now, missed = time.monotonic(), list[Record]()
        for record, key, found in asked:
            self._intake.fetching.pop(record, None)
            # After an outage the broker delivers it again.
            if record.is_ended or record.epoch != self._bus.epoch:
                continue
            if (result := _decode(found.result() if found.done() else None)) is None:
                self._misses[record] = _Miss(key, callees, int((now - started) * 1e6))
                missed.append(record)
            else:
                self._answer_hit(record, result, started, now)
        self._pass_to_model(missed)

    def _pass_to_model(self, records: list[Record]) -> None:
        if records:
            self._has_missed_during_batch = True
            super()._enqueue(records)
        self._wake()

    def _answer_hit(self, record: Record, result: Result, asked_at: float, now: float) -> None:
        """Counted as in Triton: a success, but no rows and no execution."""
        totals, queue_us = self._ledger.stats, int((asked_at - record.stored_at) * 1e6)
        self._sampler.monitor.stir()
        served = {"instance": self._launch.name, "batch_size": 0, "queue_us": queue_us}
        served |= {"compute_input_us": 0, "compute_infer_us": 0, "compute_output_us": 0}
        if self._responder.send_alone(record, result, served):
            totals.row[stats.SUCCESSES] += 1
            totals.row[stats.CACHE_HITS] += 1
            totals.row[stats.LAST_INFERENCE_MS] = int(time.time() * 1000)
            totals.row[stats.CACHE_HIT_US] += int((now - asked_at) * 1e6)
            totals.observe(stats.STAGES["queue"], queue_us)
            totals.observe(stats.STAGES["request"], int((now - record.stored_at) * 1e6))

    def _store(self, record: Record, result: Result) -> None:
        if (miss := self._misses.pop(record, None)) is None:
            return
        self._ledger.stats.row[stats.CACHE_MISSES] += 1
        self._ledger.stats.row[stats.CACHE_MISS_US] += miss.lookup_us
        if total_bytes(result.outputs) <= _MOST_BYTES and miss.callees == self._callees():
            entry = {"format": _FORMAT, "outputs": tensors_as_bytes(result.outputs), "parameters": result.parameters}
            self._cache.store(miss.key, pack(entry))

    def _callees(self) -> bytes:
        if (link := self._host.link) is None:
            return b""
        if link.catalog.view is not self._fleet[0]:
            self._fleet = (link.catalog.view, digest_of_fleet(link.catalog.view))
        return self._fleet[1]

    def _step(self) -> None:
        for record in [record for record in self._misses if record.is_ended or record.epoch != self._bus.epoch]:
            del self._misses[record]
        super()._step()

    def _requests_for(self, batch: list[Record]) -> list[Request]:
        self._has_missed_during_batch = False
        return super()._requests_for(batch)

    def _pull(self, now: float, window_ends: float | None) -> None:
        """Goes on pulling while the model is busy, since hits do not need it."""
        super()._pull(now, window_ends)
        if not self._running:
            return
        if self._pace.is_alone:
            room = _MOST_HELD - len(self._waiting) - len(self._intake.fetching)
        else:
            # A miss goes back for whichever instance is free, and would be pulled again and again.
            room = int(not self._has_missed_during_batch and not self._intake.fetching and not self._rule.window)
        for feed in self._feeds:
            if room > 0 and now >= feed.free_at():
                feed.pull(pulling.Pull(room, pulling.STANDING_SECONDS), now)
                self._next_step.set(feed.free_at())


class CachingPaddingBatcher(CachingBatcher, PaddingBatcher):
    """Its misses are batched by length."""


def _may_be_cached(request: Request) -> bool:
    # An ensemble may pass it to a sequence model, whose answer depends on the steps before.
    return not request.parameters.get("sequence_id") and total_bytes(request.inputs) <= _MOST_BYTES


def _decode(entry: bytes | None) -> Result | None:
    """What cannot be read is a miss."""
    try:
        fields = msgpack.unpackb(entry) if entry else None
        if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
            return None
        return Result(parse_tensors(fields["outputs"], "outputs", None), parse_parameters(fields["parameters"] or {}))
    except (ValueError, KeyError, InferenceError, msgpack.UnpackException):
        return None

"""The stage for `response_cache`: answers that every instance of a model shares through Redis."""

import asyncio
import time
from pathlib import Path
from typing import NamedTuple

import msgpack

from ...runtime.process import spawn
from ...runtime.queue.tickets import total_bytes
from ...runtime.redis.response_cache import PATIENCE_SECONDS, Found, ResponseCache
from ...runtime.telemetry import stats
from ...schemas.errors import InferenceError
from ...schemas.fleet.view import FleetView
from ...schemas.wire.messages import Request, pack, parse_parameters, tensors_as_bytes
from ...schemas.wire.tensor import parse_tensors
from ..model.outcomes import Result
from .cache_keys import digest_of_files, digest_of_fleet, key_of
from .loop import Loop, Stage
from .queue_source import QueueSource
from .record import PREPARING, Record

_FORMAT = 1
# Of a request's tensors, and of an answer's. Hashing more would stall the instance, and storing more would stall Redis.
_MOST_BYTES = 16 << 20
# How many misses a model's only instance holds, to reach the hits that are queued behind them.
_MOST_HELD = 32


class _Miss(NamedTuple):
    key: str
    callees: bytes
    lookup_us: int


class CacheStage:
    """Answers hits, passes misses on, and stores what the model makes of them."""

    def __init__(self, loop: Loop, source: QueueSource, next_stage: Stage) -> None:
        self._loop, self._table, self._pace, self._next_stage = loop, loop.table, source.pace, next_stage
        self._cache, self._totals = ResponseCache(loop.launch.settings), loop.ledger.stats
        self._misses: dict[Record, _Miss] = {}
        # The batch that was running when the latest miss came.
        self._missed_during: list[Record] | None = None
        self._identity = b""
        self._fleet: tuple[FleetView | None, bytes] = (None, b"")
        source.room_beside_batch, loop.replies.on_result = self._room, self._store
        loop.on_start.append(self._find_identity)
        loop.table.on_finish.append(self._forget)

    async def _find_identity(self) -> None:
        launch, model = self._loop.launch, self._loop.model
        spec, version = launch.spec, launch.version
        files = b"" if spec.fingerprints else await asyncio.to_thread(digest_of_files, Path(launch.folder), version)
        self._identity = pack([_FORMAT, spec.name, version, spec.digest_for(version), files])
        if model.batching.is_doubted:
            # Releases that did not test for it joined this model's requests, and stored some under the wrong one.
            self._identity += b"alone"

    def look_up(self, records: list[Record]) -> None:
        started, asked, unasked = time.monotonic(), list[tuple[Record, str, Found]](), list[Record]()
        callees = self._callees()
        for record in records:
            if not _may_be_cached(record.request):
                unasked.append(record)
            elif (found := self._cache.look_up(key := key_of(record.request, self._identity + callees))) is None:
                self._misses[record] = _Miss(key, callees, 0)
                unasked.append(record)
            else:
                asked.append((record, key, found))
        if asked:
            spawn(self._hear_from_cache(asked, callees, started))
        self._pass_on(unasked)

    async def _hear_from_cache(self, asked: list[tuple[Record, str, Found]], callees: bytes, started: float) -> None:
        # A request in a hurry keeps most of its time for the model.
        first = asked[0][0]
        patience = min(PATIENCE_SECONDS, (min(first.deadline, first.start_by) - started) / 4)
        await asyncio.wait([found for _, _, found in asked], timeout=patience)
        now, missed = time.monotonic(), list[Record]()
        for record, key, found in asked:
            if record.is_ended:
                continue
            if (result := _decode(found.result() if found.done() else None)) is None:
                self._misses[record] = _Miss(key, callees, int((now - started) * 1e6))
                missed.append(record)
            else:
                self._answer_hit(record, result, started, now)
        self._pass_on(missed)

    def _pass_on(self, records: list[Record]) -> None:
        if records:
            self._missed_during = self._loop.batches[-1] if self._loop.batches else None
            self._next_stage(records)
            self._loop.wake()

    def _answer_hit(self, record: Record, result: Result, asked_at: float, now: float) -> None:
        """Counted as in Triton: a success, but no rows and no execution."""
        totals, replies, queue_us = self._totals, self._loop.replies, int((asked_at - record.stored_at) * 1e6)
        replies.sampler.monitor.stir()
        served = {"instance": self._loop.launch.name, "batch_size": 0, "queue_us": queue_us}
        served |= {"compute_input_us": 0, "compute_infer_us": 0, "compute_output_us": 0}
        if replies.send_alone(record, result, served):
            totals.row[stats.SUCCESSES] += 1
            totals.row[stats.CACHE_HITS] += 1
            totals.row[stats.LAST_INFERENCE_MS] = int(time.time() * 1000)
            totals.row[stats.CACHE_HIT_US] += int((now - asked_at) * 1e6)
            own = replies.meter.counts_of(record.request.tenant)
            own.cache_hits += 1
            own.cache_hit_us += int((now - asked_at) * 1e6)
            own.queue_us += queue_us
            totals.count_waits([queue_us], int((now - asked_at) * 1e6), is_background=record.is_background)
        self._loop.wake()

    def _store(self, record: Record, result: Result) -> None:
        if (miss := self._misses.pop(record, None)) is None:
            return
        self._totals.row[stats.CACHE_MISSES] += 1
        self._totals.row[stats.CACHE_MISS_US] += miss.lookup_us
        own = self._loop.meter.counts_of(record.request.tenant)
        own.cache_misses += 1
        own.cache_miss_us += miss.lookup_us
        if total_bytes(result.outputs) <= _MOST_BYTES and miss.callees == self._callees():
            entry = {"format": _FORMAT, "outputs": tensors_as_bytes(result.outputs), "parameters": result.parameters}
            self._cache.store(miss.key, pack(entry))

    def _forget(self, records: list[Record], *_: object) -> None:
        for record in records:
            self._misses.pop(record, None)
        if not self._loop.batches:
            self._missed_during = None

    def _callees(self) -> bytes:
        if (link := self._loop.model.host.link) is None:
            return b""
        if link.catalog.view is not self._fleet[0]:
            self._fleet = (link.catalog.view, digest_of_fleet(link.catalog.view))
        return self._fleet[1]

    def _room(self) -> int:
        """How many requests to pull while the model is busy, since hits do not need it."""
        looked_up = self._table.counts[PREPARING]
        if self._pace.is_alone:
            return _MOST_HELD - len(self._table.waiting) - looked_up
        # A miss goes back for whichever instance is free, and would be pulled again and again.
        return self._missed_during is not self._loop.batches[-1] and not looked_up and not self._pace.rule.window


def _may_be_cached(request: Request) -> bool:
    # An ensemble may pass it to a sequence model, whose answer depends on the steps before.
    return not request.parameters.get("sequence_id") and total_bytes(request.inputs) <= _MOST_BYTES


def _decode(entry: bytes | None) -> Result | None:
    """What cannot be read is a miss."""
    try:
        fields = msgpack.unpackb(entry) if entry else None
        if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
            return None
        return Result(parse_tensors(fields["outputs"]), parse_parameters(fields["parameters"] or {}))
    except (ValueError, KeyError, InferenceError, msgpack.UnpackException):
        return None
